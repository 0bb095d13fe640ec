/* What an absent expert costs on the CPU and on PCIe, and the choices that follow from that. */
#ifndef HX_ENGINE_OFFLOAD_COSTS_H
#define HX_ENGINE_OFFLOAD_COSTS_H

#include "model/pass.h"

enum { HX_MOST_CPU_COSTS = 8 };

/* Seconds for one expert. */
typedef struct hx_expert_costs {
    double upload;                 /* when it streams */
    double fetch;                  /* when it is fetched; 0 if none can be */
    double cpu[HX_MOST_CPU_COSTS]; /* for 1, 2, 4, ... tokens, which may take different kernels */
    int count;
    double together; /* when both work at once, and share RAM's bandwidth; 0 if they can't */
} hx_expert_costs;

/* Of the uploads that a layer shared with the CPU can expect, this many leave before its routing.
 */
static const double HX_GUESSED_SHARE = 0.25;

/* For one expert with so many tokens. */
double hx_cpu_cost(const hx_expert_costs *costs, double group_size);

/* The share of the absent experts that the CPU can expect in a streamed step. It is 0 where that
 * would not repay sending the step's activations to and fro. */
double hx_cpu_share(const hx_model_info *model, const hx_expert_costs *costs, int64_t tokens);

/* Whether a step is so small that its pairs seldom share an expert. */
bool hx_suits_fetching(const hx_model_info *model, int64_t tokens);

/* The fewest tokens for which streaming is quicker than the CPU alone, or 0 if up to `batch` it
 * never is. A layer lacks `absent` experts, and an upload holds `capacity`. */
int64_t hx_break_even(const hx_model_info *model, const hx_expert_costs *costs, double absent,
                      int64_t capacity, int64_t batch);

/* A CPU seldom draws all that RAM can give, so the GPU fetches some absent experts on
 * demand while the CPU computes the rest. This gives how many of them it can finish first. */
int64_t hx_count_to_fetch(const hx_expert_costs *costs, double absent);

#endif
