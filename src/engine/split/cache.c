#include "engine/split/cache.h"

#include <math.h>

enum {
    /* A long prompt hints at the reply's routing, but the reply itself soon knows better. */
    MOST_TOKENS_THAT_COUNT = 32,
    /* A move reads RAM as a miss does, so this keeps moves to a small share of its bandwidth. */
    MISSES_PER_MOVE = 16,
};

static const float HALF_LIFE = 64; /* in tokens */
static const float LEAD = 2;       /* in picks; without it, equals would keep changing places */
static const float NEGLIGIBLE = 1e-6F;

void hx_cache_stock_shelf(hx_expert_cache *cache, int32_t shelf, int64_t places) {
    int64_t layers_left = 0;
    for (int64_t layer = 0; layer < cache->layers; layer++) {
        layers_left += cache->shelves[layer] == shelf;
    }
    for (int64_t layer = 0, taken = 0; layers_left > 0; layer++) {
        if (cache->shelves[layer] != shelf) {
            continue;
        }
        const int64_t count = (places - taken) / layers_left--;
        for (int64_t expert = 0; expert < cache->experts; expert++) {
            cache->places[layer * cache->experts + expert] =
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
    for (int64_t slot = 0; slot < tokens * top_k; slot++) {
        const int64_t index = layer * cache->experts + ids[slot];
        cache->scores[index] += weight;
        misses += cache->places[index] == HX_ABSENT;
    }
    cache->misses += misses;
    return misses;
}

/* ---- Moves ---------------------------------------------------------------------------------- */

/* The few experts with the highest keys, the highest first. */
typedef struct ranking {
    int64_t room;
    int64_t count;
    float keys[HX_MOST_MOVES];
    int64_t indices[HX_MOST_MOVES];
} ranking;

static void rank(ranking *r, int64_t index, float key) {
    if (r->count == r->room && key <= r->keys[r->count - 1]) {
        return;
    }
    r->count = hx_min(r->count + 1, r->room);
    int64_t at = r->count - 1;
    for (; at > 0 && r->keys[at - 1] < key; at--) {
        r->keys[at] = r->keys[at - 1];
        r->indices[at] = r->indices[at - 1];
    }
    r->keys[at] = key;
    r->indices[at] = index;
}

/* Two experts, as indices of the scores. */
typedef struct exchange {
    int64_t comer;
    int64_t leaver;
} exchange;

/* Pairs a shelf's best absent experts with its worst present ones, while that is worth a move. */
static int64_t list_exchanges(const hx_expert_cache *cache, int32_t shelf, int64_t most,
                              exchange *found) {
    ranking comers = {.room = most};
    ranking leavers = {.room = most};
    for (int64_t layer = shelf; layer < cache->layers; layer++) {
        const int64_t first = layer * cache->experts;
        for (int64_t i = first; cache->shelves[layer] == shelf && i < first + cache->experts; i++) {
            if (cache->places[i] == HX_ABSENT) {
                rank(&comers, i, cache->scores[i]);
            } else {
                rank(&leavers, i, -cache->scores[i]);
            }
        }
    }
    int64_t count = 0;
    for (; count < hx_min(comers.count, leavers.count) &&
           comers.keys[count] + leavers.keys[count] > LEAD;
         count++) {
        found[count] = (exchange){comers.indices[count], leavers.indices[count]};
    }
    return count;
}

/* The shelves take turns to go first, so that each gets its share of the moves. */
void hx_cache_start_moves(hx_expert_cache *cache, int64_t most) {
    most = hx_min(hx_min(most, HX_MOST_MOVES), cache->misses / MISSES_PER_MOVE);
    cache->misses = most > 0 ? 0 : cache->misses;
    for (int64_t i = 0; i < cache->layers && cache->move_count < most; i++) {
        const int32_t shelf = (int32_t)((cache->last_shelf + 1) % cache->layers);
        cache->last_shelf = shelf;
        if (cache->shelves[shelf] != shelf) {
            continue;
        }
        exchange found[HX_MOST_MOVES];
        const int64_t count = list_exchanges(cache, shelf, most - cache->move_count, found);
        for (const exchange *e = found; e < found + count; e++) {
            cache->moves[cache->move_count++] =
                (hx_move){(int32_t)(e->comer / cache->experts),
                          (int32_t)(e->comer % cache->experts), cache->places[e->leaver]};
            cache->places[e->leaver] = HX_ABSENT;
        }
    }
}

void hx_cache_end_moves(hx_expert_cache *cache) {
    for (const hx_move *move = cache->moves; move < cache->moves + cache->move_count; move++) {
        cache->places[move->layer * cache->experts + move->expert] = move->place;
    }
    cache->move_count = 0;
}
