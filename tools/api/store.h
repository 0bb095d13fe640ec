/* The conversations that `previous_response_id` can go on from. They are kept in memory, and the
 * oldest are forgotten first. Threads may share it. */
#ifndef HX_API_STORE_H
#define HX_API_STORE_H

#include <pthread.h>

#include "api/json.h"

enum { HX_STORE_BYTES = 64 << 20 };

typedef struct hx_response_store {
    pthread_mutex_t lock;
    struct hx_stored *oldest, *newest;
    size_t bytes;
} hx_response_store;

#define HX_EMPTY_STORE                                                                             \
    { .lock = PTHREAD_MUTEX_INITIALIZER }

/* Takes the bytes out of `text`. */
void hx_store_put(hx_response_store *store, const char *id, struct evbuffer *text);

/* Adds a copy to `text`, unless that is NULL. Gives its length, or 0 if there is none. */
size_t hx_store_get(hx_response_store *store, const char *id, struct evbuffer *text);

void hx_store_free(hx_response_store *store);

#endif
