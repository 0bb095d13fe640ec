#include "api/store.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/allocation.h"

typedef struct hx_stored {
    struct hx_stored *newer;
    char id[HX_ID_BYTES];
    size_t length;
    char text[];
} stored;

static void forget_oldest(hx_response_store *store) {
    stored *oldest = store->oldest;
    store->oldest = oldest->newer;
    store->bytes -= sizeof *oldest + oldest->length;
    free(oldest);
}

void hx_store_put(hx_response_store *store, const char *id, struct evbuffer *text) {
    const size_t length = evbuffer_get_length(text);
    stored *entry = hx_watched_alloc(sizeof *entry + length);
    if (!entry) {
        return;
    }
    snprintf(entry->id, sizeof entry->id, "%s", id);
    entry->length = length;
    evbuffer_remove(text, entry->text, length);
    pthread_mutex_lock(&store->lock);
    *(store->oldest ? &store->newest->newer : &store->oldest) = entry;
    store->newest = entry;
    store->bytes += sizeof *entry + length;
    while (store->oldest && store->bytes > HX_STORE_BYTES) {
        forget_oldest(store);
    }
    pthread_mutex_unlock(&store->lock);
}

size_t hx_store_get(hx_response_store *store, const char *id, struct evbuffer *text) {
    pthread_mutex_lock(&store->lock);
    const stored *entry = store->oldest;
    while (entry && strcmp(entry->id, id) != 0) {
        entry = entry->newer;
    }
    const size_t length = entry ? entry->length : 0;
    if (entry && text) {
        evbuffer_add(text, entry->text, length);
    }
    pthread_mutex_unlock(&store->lock);
    return length;
}

void hx_store_free(hx_response_store *store) {
    while (store->oldest) {
        forget_oldest(store);
    }
}
