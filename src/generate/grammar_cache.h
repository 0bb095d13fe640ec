/* Keeps compiled grammars and refusals for later requests, and one budget for the memory of all
 * constraints. Any number of threads may use it at once. Its lock is not held while a grammar
 * compiles, and those who need the same grammar share one compilation. */
#ifndef HX_GENERATE_GRAMMAR_CACHE_H
#define HX_GENERATE_GRAMMAR_CACHE_H

#include <pthread.h>
#include <stdatomic.h>

#include "chat/reply_grammar.h"

typedef struct hx_cached_grammar hx_cached_grammar;

/* Start it zeroed, but for the model and the lock. */
typedef struct hx_grammar_cache {
    const hx_model *model;
    pthread_mutex_t lock;
    hx_lexicon *lexicon; /* made for the first grammar */
    hx_cached_grammar *newest;
    _Atomic int64_t live_bytes;   /* of entries that are cached or in use, and of matchers */
    _Atomic int64_t compilations; /* that gave a grammar or a refusal */
} hx_grammar_cache;

/* Release all entries first. */
void hx_grammar_cache_free(hx_grammar_cache *cache);

/* Gives a reference to the entry of a form's demands, which may not be compiled yet. */
hx_status hx_grammar_cache_find(hx_grammar_cache *cache, const hx_reply_form *form,
                                hx_cached_grammar **entry);
void hx_grammar_release(hx_cached_grammar *entry);

/* Gives the entry's grammar or its refusal, and compiles it if need be. `form` is the one that
 * found it, whose content is not read again. A `brief` call gives NULL for one that would take
 * long. */
hx_status hx_grammar_compile(hx_cached_grammar *entry, hx_reply_form form, bool brief,
                             const hx_grammar **grammar);

/* Counts a matcher's memory, of which `*counted` bytes have been so far. It fails only if a large
 * one has grown past the budget. Count 0 at the end. */
hx_status hx_grammar_count_matcher(const hx_cached_grammar *entry, int64_t bytes, int64_t *counted);

#endif
