/* Which experts a GPU should hold, or RAM if it can't hold all. This is bookkeeping alone: it
 * touches no device.
 *
 * Each expert has a score: how often it was picked, with old picks fading. An absent one takes the
 * slot of the lowest in its size class once it scores clearly higher. */
#ifndef HX_ENGINE_OFFLOAD_CACHE_H
#define HX_ENGINE_OFFLOAD_CACHE_H

#include "engine/offload/size_classes.h"

enum { HX_ABSENT = -1, HX_MOST_PROMOTIONS = 64 };

/* By how many picks an expert must outscore another to take its place. Without a lead, equals would
 * keep changing places. */
static const float HX_LEAD = 2;

/* An expert on its way from RAM to a cache slot, whose earlier expert has been evicted. */
typedef struct hx_promotion {
    int32_t layer;
    int32_t expert;
    int32_t slot;
} hx_promotion;

/* The arrays are the caller's. */
typedef struct hx_expert_cache {
    int64_t layers;
    int64_t experts;
    int32_t *size_classes; /* [layers] */
    int32_t *slots;        /* [layers, experts]: in the layer's size class, or HX_ABSENT */
    float *scores;         /* [layers, experts] */

    int64_t misses;          /* that no promotion has been charged to */
    int32_t last_size_class; /* that was offered promotions */
    hx_promotion promotions[HX_MOST_PROMOTIONS];
    int64_t promotion_count;
} hx_expert_cache;

/* Shares a size class's slots out evenly. Each of its layers gets its first experts, side by side.
 */
void hx_cache_fill_class(hx_expert_cache *cache, int32_t size_class, int64_t slots);

/* Has earlier picks fade as a step of so many tokens begins. */
void hx_cache_age(hx_expert_cache *cache, int64_t tokens);

/* Scores a layer's picks, [tokens, top_k], and gives how many were absent. A negative id is no
 * pick.
 */
int64_t hx_cache_note(hx_expert_cache *cache, int64_t layer, const int32_t *ids, int64_t tokens,
                      int64_t top_k);

/* Lists up to `most` promotions, and makes those that they displace absent. None may be under way.
 */
void hx_cache_start_promotions(hx_expert_cache *cache, int64_t most);

/* Makes the experts that moved present. */
void hx_cache_end_promotions(hx_expert_cache *cache);

#endif
