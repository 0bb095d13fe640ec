#include "generate/grammar_cache.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model/model.h"
#include "text/tokenizer.h"

enum { MAX_GRAMMARS = 64, MAX_BYTES = 64 << 20, MAX_LIVE_BYTES = 256 << 20 };

void hx_grammar_release(hx_cached_grammar *entry) {
    if (entry && atomic_fetch_sub(&entry->references, 1) == 1) {
        entry->cache->live_bytes -= entry->grammar ? entry->grammar->heap.bytes : 0;
        hx_grammar_destroy(entry->grammar);
        free(entry->key);
        free(entry);
    }
}

static hx_status make_lexicon(const hx_model *model, hx_lexicon **lexicon) {
    const int32_t size = (int32_t)model->info.vocabulary;
    hx_spelling *tokens = calloc((size_t)size, sizeof *tokens);
    if (!tokens) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a trie of the vocabulary");
    }
    for (int32_t id = 0; id < size; id++) {
        tokens[id].bytes = hx_tokenizer_bytes(model->tokenizer, id, &tokens[id].length);
        tokens[id].role = hx_token_is_end(model, id)                      ? HX_LEXICON_END
                          : hx_tokenizer_is_control(model->tokenizer, id) ? HX_LEXICON_CONTROL
                                                                          : HX_LEXICON_TEXT;
    }
    const hx_status status = hx_lexicon_create(tokens, size, lexicon);
    free(tokens);
    return status;
}

/* All that a grammar depends on, or NULL if there is no memory. JSON holds no raw line end. */
static char *key_of(const hx_reply_form *form) {
    const hx_demands *d = &form->demands;
    char *key = NULL;
    const int length =
        asprintf(&key, "%s %d%d%d%d%d%d %s\n%s", form->convention ? form->convention->name : "",
                 form->starts_in_reasoning, form->one_call, form->continues, d->may_reason,
                 d->forces_call, d->form, d->tools ? d->tools : "", d->content ? d->content : "");
    return length < 0 ? NULL : key;
}

/* Drops the entries that don't fit, oldest first. One that is in use stays, since that would free
 * nothing, and another request may share it. */
static void trim(hx_grammar_cache *cache, int64_t most_bytes) {
    int64_t bytes = 0;
    int count = 0;
    for (hx_cached_grammar **link = &cache->newest, *entry; (entry = *link);) {
        bytes += entry->grammar->heap.bytes;
        if ((bytes > most_bytes || ++count > MAX_GRAMMARS) && entry->references == 1) {
            *link = entry->older;
            hx_grammar_release(entry);
        } else {
            link = &entry->older;
        }
    }
}

void hx_grammar_cache_free(hx_grammar_cache *cache) {
    trim(cache, 0);
    hx_lexicon_destroy(cache->lexicon);
}

/* Makes an entry the newest, and takes a reference to it. */
static void put_first(hx_grammar_cache *cache, hx_cached_grammar *entry) {
    atomic_fetch_add(&entry->references, 1);
    entry->older = cache->newest;
    cache->newest = entry;
    trim(cache, MAX_BYTES);
}

static hx_status look_up(hx_grammar_cache *cache, const char *key, hx_cached_grammar **entry) {
    pthread_mutex_lock(&cache->lock);
    const hx_status status = cache->lexicon ? HX_OK : make_lexicon(cache->model, &cache->lexicon);
    hx_cached_grammar **link = &cache->newest;
    while (*link && strcmp((*link)->key, key) != 0) {
        link = &(*link)->older;
    }
    *entry = *link;
    if (*entry) {
        *link = (*entry)->older;
        put_first(cache, *entry);
    }
    pthread_mutex_unlock(&cache->lock);
    return status;
}

/* Adds a new grammar, unless it is too much beside those that requests are using. */
static bool admit(hx_grammar_cache *cache, hx_cached_grammar *fresh) {
    pthread_mutex_lock(&cache->lock);
    cache->live_bytes += fresh->grammar->heap.bytes;
    if (cache->live_bytes > MAX_LIVE_BYTES) {
        trim(cache, 0);
    }
    const bool fits = cache->live_bytes <= MAX_LIVE_BYTES;
    if (fits) {
        put_first(cache, fresh);
    }
    pthread_mutex_unlock(&cache->lock);
    return fits;
}

hx_status hx_grammar_cache_get(hx_grammar_cache *cache, const hx_reply_form *form,
                               hx_cached_grammar **entry) {
    hx_cached_grammar *fresh = calloc(1, sizeof *fresh);
    if (!fresh || !(fresh->key = key_of(form))) {
        free(fresh);
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a grammar");
    }
    atomic_init(&fresh->references, 1);
    fresh->cache = cache;
    hx_status status = look_up(cache, fresh->key, entry);
    if (status == HX_OK && !*entry) {
        status = hx_reply_grammar(cache->lexicon, form, &fresh->grammar);
    }
    if (!fresh->grammar) {
        hx_grammar_release(fresh);
        return status;
    }
    if (!admit(cache, fresh)) {
        hx_grammar_release(fresh);
        return HX_FAIL(HX_ERROR_MEMORY,
                       "the constraints of other requests take all of the %d MiB that there are "
                       "for them; try again soon",
                       MAX_LIVE_BYTES >> 20);
    }
    *entry = fresh;
    return HX_OK;
}
