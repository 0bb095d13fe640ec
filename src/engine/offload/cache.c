#include "engine/offload/cache.h"

#include <math.h>

#include "engine/offload/ranking.h"

enum {
    /* A long prompt hints at the reply's routing, but the reply itself soon knows better. */
    MOST_TOKENS_THAT_COUNT = 32,
    /* A promotion reads RAM as a miss does, so this keeps promotions to a small share of its
       bandwidth. */
    MISSES_PER_PROMOTION = 16,
};

_Static_assert((int)HX_MOST_PROMOTIONS <= HX_MOST_RANKED, "one ranking lists them all");

static const float HALF_LIFE = 64; /* in tokens */
static const float NEGLIGIBLE = 1e-6F;

void hx_cache_fill_class(hx_expert_cache *cache, int32_t size_class, int64_t slots) {
    int64_t layers_left = 0;
    for (int64_t layer = 0; layer < cache->layers; layer++) {
        layers_left += cache->size_classes[layer] == size_class;
    }
    for (int64_t layer = 0, taken = 0; layers_left > 0; layer++) {
        if (cache->size_classes[layer] != size_class) {
            continue;
        }
        const int64_t count = (slots - taken) / layers_left--;
        for (int64_t expert = 0; expert < cache->experts; expert++) {
            cache->slots[layer * cache->experts + expert] =
                expert < count ? (int32_t)(taken + expert) : HX_ABSENT;
        }
        taken += count;
    }
}

/* Scores stop short of the subnormal numbers, on which arithmetic is slow. */
void hx_cache_age(hx_expert_cache *cache, int64_t tokens) {
    const float factor = exp2f(-(float)hx_min(tokens, MOST_TOKENS_THAT_COUNT) / HALF_LIFE);
    for (int64_t i = 0; i < cache->layers * cache->experts; i++) {
        cache->scores[i] = cache->scores[i] > NEGLIGIBLE ? cache->scores[i] * factor : 0;
    }
}

int64_t hx_cache_note(hx_expert_cache *cache, int64_t layer, const int32_t *ids, int64_t tokens,
                      int64_t top_k) {
    const float weight = (float)hx_min(tokens, MOST_TOKENS_THAT_COUNT) / (float)tokens;
    int64_t misses = 0;
    for (int64_t pair = 0; pair < tokens * top_k; pair++) {
        if (ids[pair] >= 0) {
            const int64_t index = layer * cache->experts + ids[pair];
            cache->scores[index] += weight;
            misses += cache->slots[index] == HX_ABSENT;
        }
    }
    cache->misses += misses;
    return misses;
}

/* ---- Promotions ----------------------------------------------------------------------------- */

/* Two experts, as indices of the scores. */
typedef struct exchange {
    int64_t incoming;
    int64_t evicted;
} exchange;

/* Pairs a size class's best absent experts with its worst present ones, while that is worth a
 * promotion. */
static int64_t list_exchanges(const hx_expert_cache *cache, int32_t size_class, int64_t most,
                              exchange *found) {
    hx_ranking incoming = {.room = most};
    hx_ranking evicted = {.room = most};
    for (int64_t layer = size_class; layer < cache->layers; layer++) {
        const int64_t first = layer * cache->experts;
        for (int64_t i = first;
             cache->size_classes[layer] == size_class && i < first + cache->experts; i++) {
            if (cache->slots[i] == HX_ABSENT) {
                hx_rank(&incoming, i, cache->scores[i]);
            } else {
                hx_rank(&evicted, i, -cache->scores[i]);
            }
        }
    }
    int64_t count = 0;
    for (; count < hx_min(incoming.count, evicted.count) &&
           incoming.keys[count] + evicted.keys[count] > HX_LEAD;
         count++) {
        found[count] = (exchange){incoming.indices[count], evicted.indices[count]};
    }
    return count;
}

/* The size classes take turns to go first, so that each gets its share of the promotions. */
void hx_cache_start_promotions(hx_expert_cache *cache, int64_t most) {
    most = hx_min(hx_min(most, HX_MOST_PROMOTIONS), cache->misses / MISSES_PER_PROMOTION);
    cache->misses = most > 0 ? 0 : cache->misses;
    for (int64_t i = 0; i < cache->layers && cache->promotion_count < most; i++) {
        const int32_t size_class = (int32_t)((cache->last_size_class + 1) % cache->layers);
        cache->last_size_class = size_class;
        if (cache->size_classes[size_class] != size_class) {
            continue;
        }
        exchange found[HX_MOST_PROMOTIONS];
        const int64_t count =
            list_exchanges(cache, size_class, most - cache->promotion_count, found);
        for (const exchange *e = found; e < found + count; e++) {
            cache->promotions[cache->promotion_count++] =
                (hx_promotion){(int32_t)(e->incoming / cache->experts),
                               (int32_t)(e->incoming % cache->experts), cache->slots[e->evicted]};
            cache->slots[e->evicted] = HX_ABSENT;
        }
    }
}

void hx_cache_end_promotions(hx_expert_cache *cache) {
    for (const hx_promotion *promotion = cache->promotions;
         promotion < cache->promotions + cache->promotion_count; promotion++) {
        cache->slots[promotion->layer * cache->experts + promotion->expert] = promotion->slot;
    }
    cache->promotion_count = 0;
}
