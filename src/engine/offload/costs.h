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
} hx_expert_costs;

/* The fewest tokens for which streaming is quicker than the CPU, or 0 if up to `batch` it never is.
 * A layer lacks `absent` experts, and an upload holds `capacity`. */
int64_t hx_break_even(const hx_model_info *model, const hx_expert_costs *costs, double absent,
                      int64_t capacity, int64_t batch);

/* A CPU seldom draws all that RAM can give, so the GPU fetches some absent experts on
 * demand while the CPU computes the rest. This gives how many of them it can finish first. */
int64_t hx_count_to_fetch(const hx_expert_costs *costs, double absent);

#endif
