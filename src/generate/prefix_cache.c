#include "generate/prefix_cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

/* Of one conversation. More would push out other conversations' last ones. */
enum { MAX_SNAPSHOTS = 6 };

hx_status hx_prefix_cache_init(hx_prefix_cache *cache, const hx_runner *runner) {
    *cache = (hx_prefix_cache){*runner,
                               calloc((size_t)runner->sequences, sizeof(hx_cached_sequence)), 0};
    bool complete = cache->sequences != NULL;
    for (int64_t i = 0; complete && i < runner->sequences; i++) {
        cache->sequences[i].tokens = malloc((size_t)runner->context * sizeof(int32_t));
        complete = cache->sequences[i].tokens != NULL;
    }
    return complete ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "no memory for the prefix cache");
}

void hx_prefix_cache_free(hx_prefix_cache *cache) {
    for (int64_t i = 0; cache->sequences && i < cache->runner.sequences; i++) {
        free(cache->sequences[i].tokens);
    }
    free(cache->sequences);
}

/* ---- Finding -------------------------------------------------------------------------------- */

int64_t hx_common_length(const int32_t *a, const int32_t *b, int64_t most) {
    int64_t same = 0;
    while (same + HX_PAGE_TOKENS <= most &&
           memcmp(a + same, b + same, HX_PAGE_TOKENS * sizeof *a) == 0) {
        same += HX_PAGE_TOKENS;
    }
    while (same < most && a[same] == b[same]) {
        same++;
    }
    return same;
}

/* Of equal matches it takes the shortest sequence, which is likeliest to be taken over. */
hx_match hx_prefix_find(const hx_prefix_cache *cache, const int32_t *tokens, int64_t length) {
    const hx_runner *runner = &cache->runner;
    hx_match best = {.sequence = -1};
    for (int64_t i = 0; i < runner->sequences; i++) {
        const hx_cached_sequence *sequence = &cache->sequences[i];
        const int64_t common =
            hx_common_length(sequence->tokens, tokens, hx_min(sequence->length, length));
        const int64_t usable = common > 0 ? runner->reusable(runner->engine, i, common) : 0;
        best.common = hx_max(best.common, common);
        if (usable > best.length || (usable == best.length && usable > 0 &&
                                     sequence->length < cache->sequences[best.sequence].length)) {
            best.sequence = i;
            best.length = usable;
        }
    }
    return best;
}

/* ---- Moving --------------------------------------------------------------------------------- */

/* It can't fail, since `length` is 0 or has been found reusable. */
static void copy(hx_prefix_cache *cache, int64_t target, int64_t source, int64_t length) {
    hx_cached_sequence *sequence = &cache->sequences[target];
    (void)cache->runner.copy(cache->runner.engine, target, source, length);
    if (target != source) {
        memcpy(sequence->tokens, cache->sequences[source].tokens, (size_t)length * sizeof(int32_t));
    }
    sequence->length = length;
}

/* The idle sequence that has waited longest, or -1. An empty one comes first, or does not count. */
static int64_t least_recent(const hx_prefix_cache *cache, bool counts_empty, int64_t spared) {
    int64_t found = -1;
    for (int64_t i = 0; i < cache->runner.sequences; i++) {
        const hx_cached_sequence *sequence = &cache->sequences[i];
        if (sequence->length == 0 && !sequence->busy && counts_empty) {
            return i;
        }
        if (sequence->length > 0 && !sequence->busy && i != spared &&
            (found < 0 || sequence->last_use < cache->sequences[found].last_use)) {
            found = i;
        }
    }
    return found;
}

/* A sequence that the new text merely carries on has no further use, unless it is a snapshot. */
static bool is_superseded(const hx_cached_sequence *sequence, int64_t reused) {
    return !sequence->busy && !sequence->is_snapshot && sequence->length - reused <= reused / 16 &&
           sequence->length - reused < HX_PAGE_TOKENS;
}

int64_t hx_prefix_claim(hx_prefix_cache *cache, hx_match match) {
    int64_t target = least_recent(cache, true, match.sequence);
    if (match.sequence >= 0) {
        hx_cached_sequence *source = &cache->sequences[match.sequence];
        target = target < 0 || is_superseded(source, match.length) ? match.sequence : target;
        /* A few shared tokens, such as the template's opening, don't make a text worth keeping. */
        source->last_use = 2 * match.length >= source->length ? ++cache->clock : source->last_use;
    }
    copy(cache, target, match.sequence >= 0 ? match.sequence : target, match.length);
    cache->sequences[target].busy = true;
    cache->sequences[target].is_snapshot = false;
    return target;
}

void hx_prefix_append(hx_prefix_cache *cache, int64_t sequence, const int32_t *tokens,
                      int64_t count) {
    hx_cached_sequence *own = &cache->sequences[sequence];
    memcpy(own->tokens + own->length, tokens, (size_t)count * sizeof *tokens);
    own->length += count;
}

void hx_prefix_release(hx_prefix_cache *cache, int64_t sequence, bool keeps_tokens) {
    if (!keeps_tokens) {
        copy(cache, sequence, sequence, 0);
    }
    cache->sequences[sequence].busy = false;
    cache->sequences[sequence].last_use = ++cache->clock;
}

bool hx_prefix_make_room(hx_prefix_cache *cache, int64_t room, int64_t spared) {
    const hx_runner *runner = &cache->runner;
    for (int64_t missing; (missing = room - runner->room(runner->engine)) > 0;) {
        const int64_t victim = least_recent(cache, false, spared);
        if (victim < 0) {
            return false;
        }
        const int64_t pages = hx_ceil_div(cache->sequences[victim].length, HX_PAGE_TOKENS) -
                              hx_ceil_div(missing, HX_PAGE_TOKENS);
        const int64_t kept = runner->rewinds ? hx_max(pages, 0) * HX_PAGE_TOKENS : 0;
        copy(cache, victim, victim, kept);
    }
    return true;
}

/* ---- Snapshots ------------------------------------------------------------------------------ */

/* Lists, by length, the snapshots that a sequence's text passes through. */
static int64_t list_ancestors(const hx_prefix_cache *cache, const hx_cached_sequence *own,
                              int64_t chain[MAX_SNAPSHOTS]) {
    int64_t count = 0;
    for (int64_t i = 0; i < cache->runner.sequences && count < MAX_SNAPSHOTS; i++) {
        const hx_cached_sequence *sequence = &cache->sequences[i];
        if (sequence->is_snapshot && sequence->length > 0 && sequence->length <= own->length &&
            hx_common_length(sequence->tokens, own->tokens, sequence->length) == sequence->length) {
            int64_t at = count++;
            for (; at > 0 && cache->sequences[chain[at - 1]].length > sequence->length; at--) {
                chain[at] = chain[at - 1];
            }
            chain[at] = i;
        }
    }
    return count;
}

/* The one whose loss leaves the smallest gap. The first, often a system prompt, and the last stay.
 */
static int64_t least_useful(const hx_prefix_cache *cache, const int64_t chain[MAX_SNAPSHOTS]) {
    int64_t found = chain[1];
    int64_t least = INT64_MAX;
    for (int i = 1; i < MAX_SNAPSHOTS - 1; i++) {
        const int64_t gap =
            cache->sequences[chain[i + 1]].length - cache->sequences[chain[i - 1]].length;
        found = gap < least ? chain[i] : found;
        least = hx_min(least, gap);
    }
    return found;
}

void hx_prefix_snapshot(hx_prefix_cache *cache, int64_t sequence) {
    const hx_cached_sequence *own = &cache->sequences[sequence];
    int64_t chain[MAX_SNAPSHOTS];
    const int64_t count = list_ancestors(cache, own, chain);
    const bool exists = count > 0 && cache->sequences[chain[count - 1]].length == own->length;
    const int64_t target = exists                   ? chain[count - 1]
                           : count == MAX_SNAPSHOTS ? least_useful(cache, chain)
                                                    : least_recent(cache, true, -1);
    if (target >= 0) {
        copy(cache, target, sequence, own->length);
        cache->sequences[target].is_snapshot = true;
        cache->sequences[target].last_use = ++cache->clock;
    }
}
