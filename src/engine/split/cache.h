/* Which experts a GPU should hold. This is bookkeeping alone: it touches no device.
 *
 * Each expert has a score: how often it was picked, with old picks fading. An absent one takes the
 * place of the lowest on its shelf once it scores clearly higher. */
#ifndef HX_ENGINE_SPLIT_CACHE_H
#define HX_ENGINE_SPLIT_CACHE_H

#include "engine/split/shelves.h"

enum { HX_ABSENT = -1, HX_MOST_MOVES = 64 };

/* An expert on its way to a place, which its earlier holder has already left. */
typedef struct hx_move {
    int32_t layer;
    int32_t expert;
    int32_t place;
} hx_move;

/* The arrays are the caller's. */
typedef struct hx_expert_cache {
    int64_t layers;
    int64_t experts;
    int32_t *shelves; /* [layers] */
    int32_t *places;  /* [layers, experts]: on the layer's shelf, or HX_ABSENT */
    float *scores;    /* [layers, experts] */

    int64_t misses;     /* that no move has been charged to */
    int32_t last_shelf; /* that was offered moves */
    hx_move moves[HX_MOST_MOVES];
    int64_t move_count;
} hx_expert_cache;

/* Shares a shelf's places out evenly. Each of its layers gets its first experts, side by side. */
void hx_cache_stock_shelf(hx_expert_cache *cache, int32_t shelf, int64_t places);

/* Has earlier picks fade as a step of so many tokens begins. */
void hx_cache_age(hx_expert_cache *cache, int64_t tokens);

/* Scores a layer's picks, [tokens, top_k], and gives how many were absent. */
int64_t hx_cache_note(hx_expert_cache *cache, int64_t layer, const int32_t *ids, int64_t tokens,
                      int64_t top_k);

/* Lists up to `most` moves, and makes those that they displace absent. None may be under way. */
void hx_cache_start_moves(hx_expert_cache *cache, int64_t most);

/* Makes the experts that moved present. */
void hx_cache_end_moves(hx_expert_cache *cache);

#endif
