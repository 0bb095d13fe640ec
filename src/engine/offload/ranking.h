/* The few experts with the highest keys among many, found in one pass. */
#ifndef HX_ENGINE_OFFLOAD_RANKING_H
#define HX_ENGINE_OFFLOAD_RANKING_H

#include "base/common.h"

enum { HX_MOST_RANKED = 64 };

/* Start it with `room`, from 1 to HX_MOST_RANKED. The highest comes first. */
typedef struct hx_ranking {
    int64_t room;
    int64_t count;
    float keys[HX_MOST_RANKED];
    int64_t indices[HX_MOST_RANKED];
} hx_ranking;

static inline void hx_rank(hx_ranking *r, int64_t index, float key) {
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

#endif
