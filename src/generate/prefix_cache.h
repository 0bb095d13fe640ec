/* Which tokens each of an engine's sequences holds. A sequence that no job is using keeps them, so
 * that a later prompt with the same start can share its pages and state. */
#ifndef HX_GENERATE_PREFIX_CACHE_H
#define HX_GENERATE_PREFIX_CACHE_H

#include "generate/runner.h"

typedef struct hx_cached_sequence {
    int32_t *tokens; /* [context] */
    int64_t length;
    bool busy;
    bool is_snapshot; /* of a prompt's boundary, and not the end of a reply */
    int64_t last_use;
} hx_cached_sequence;

typedef struct hx_prefix_cache {
    hx_runner runner;
    hx_cached_sequence *sequences; /* all of the engine's */
    int64_t clock;
} hx_prefix_cache;

/* Call hx_prefix_cache_free also after a failure. */
hx_status hx_prefix_cache_init(hx_prefix_cache *cache, const hx_runner *runner);
void hx_prefix_cache_free(hx_prefix_cache *cache);

int64_t hx_common_length(const int32_t *a, const int32_t *b, int64_t most);

typedef struct hx_match {
    int64_t sequence; /* -1 if nothing can be reused */
    int64_t length;   /* that can be reused */
    int64_t common; /* the most that any sequence has in common, which may be past going back to */
} hx_match;

hx_match hx_prefix_find(const hx_prefix_cache *cache, const int32_t *tokens, int64_t length);

/* Gives a busy sequence that holds the match. There must be a sequence that is not busy. */
int64_t hx_prefix_claim(hx_prefix_cache *cache, hx_match match);

void hx_prefix_append(hx_prefix_cache *cache, int64_t sequence, const int32_t *tokens,
                      int64_t count);

/* Keeps a busy sequence's present state in another sequence, if one is not busy. */
void hx_prefix_snapshot(hx_prefix_cache *cache, int64_t sequence);

void hx_prefix_release(hx_prefix_cache *cache, int64_t sequence, bool keeps_tokens);

/* Frees the least recently used pages until the engine has `room`, and says whether it has. It
 * leaves the sequence `spared` alone. */
bool hx_prefix_make_room(hx_prefix_cache *cache, int64_t room, int64_t spared);

#endif
