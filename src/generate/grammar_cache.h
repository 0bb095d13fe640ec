/* Keeps compiled grammars for later requests. Any number of threads may use it at once. It has a
 * lock of its own, which is not held while a grammar compiles. */
#ifndef HX_GENERATE_GRAMMAR_CACHE_H
#define HX_GENERATE_GRAMMAR_CACHE_H

#include <pthread.h>
#include <stdatomic.h>

#include "chat/reply_grammar.h"

typedef struct hx_cached_grammar {
    hx_grammar *grammar;
    atomic_int references;
    struct hx_grammar_cache *cache;
    struct hx_cached_grammar *older;
    char *key;
} hx_cached_grammar;

/* Start it zeroed, but for the model and the lock. */
typedef struct hx_grammar_cache {
    const hx_model *model;
    pthread_mutex_t lock;
    hx_lexicon *lexicon; /* made for the first grammar */
    hx_cached_grammar *newest;
    _Atomic int64_t live_bytes; /* of grammars that are cached or in use */
} hx_grammar_cache;

/* Release all grammars first. */
void hx_grammar_cache_free(hx_grammar_cache *cache);

/* Finds or compiles the grammar of a form's demands, and gives a reference to it. */
hx_status hx_grammar_cache_get(hx_grammar_cache *cache, const hx_reply_form *form,
                               hx_cached_grammar **entry);
void hx_grammar_release(hx_cached_grammar *entry);

#endif
