/* What an absent expert costs on the CPU and on the bus, and the choices that follow from that. */
#ifndef HX_ENGINE_SPLIT_COSTS_H
#define HX_ENGINE_SPLIT_COSTS_H

#include "model/pass.h"

enum { HX_MOST_CROWDS = 8 };

/* Seconds for one expert. */
typedef struct hx_expert_costs {
    double bus;
    double cpu[HX_MOST_CROWDS]; /* for 1, 2, 4, ... tokens, which may take different kernels */
    int count;
} hx_expert_costs;

/* The fewest tokens for which streaming is quicker than the CPU, or 0 if up to `batch` it never is.
 * A layer lacks `absent` experts, and a wave holds `capacity`. */
int64_t hx_break_even(const hx_model_info *model, const hx_expert_costs *costs, double absent,
                      int64_t capacity, int64_t batch);

/* A CPU seldom draws all that RAM can give, so the GPU borrows some absent experts: it reads them
 * over the bus while the CPU computes the rest. This tells whether it would borrow any, out of so
 * many that have a token each. */
bool hx_borrowing_pays(const hx_expert_costs *costs, double experts);

/* Moves as many experts' slots from `ids` to `borrowed` as the GPU can finish no later than the
 * CPU. Both have -1 for a slot that is not theirs. `crowds`, [experts], is zeros before and after.
 */
void hx_choose_borrowed(const hx_expert_costs *costs, int32_t *ids, int32_t *borrowed,
                        int64_t slots, int32_t *crowds);

#endif
