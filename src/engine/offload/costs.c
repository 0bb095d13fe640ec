#include "engine/offload/costs.h"

#include <math.h>

/* A streamed layer has a wait, and launches that no graph makes. */
static const double LAYER_SECONDS = 150e-6;

/* The GPU fetches after it has computed its own experts, and then computes again. */
static const double FETCHING_SECONDS = 25e-6;

/* Interpolates linearly between the measured tokens per expert, and is proportional beyond them. */
static double cpu_cost(const hx_expert_costs *costs, double group_size) {
    int below = 0;
    for (; below + 1 < costs->count && group_size >= 2; below++) {
        group_size /= 2;
    }
    const double next = below + 1 < costs->count ? costs->cpu[below + 1] : 2 * costs->cpu[below];
    return costs->cpu[below] + (group_size - 1) * (next - costs->cpu[below]);
}

int64_t hx_break_even(const hx_model_info *model, const hx_expert_costs *costs, double absent,
                      int64_t capacity, int64_t batch) {
    const double guessed = fmin(absent, (double)capacity);
    for (int64_t tokens = 2; tokens <= batch; tokens++) {
        const double used = hx_expert_share(model, tokens);
        const double picks = (double)(tokens * model->experts_used) / (double)model->experts;
        const double streamed = guessed + (absent - guessed) * used;
        if (absent * used * cpu_cost(costs, picks / used) >
            streamed * costs->upload + LAYER_SECONDS) {
            return tokens;
        }
    }
    return 0;
}

int64_t hx_count_to_fetch(const hx_expert_costs *costs, double absent) {
    const double alone = absent * costs->cpu[0] - FETCHING_SECONDS;
    return costs->fetch > 0 && alone > 0 ? (int64_t)(alone / (costs->fetch + costs->cpu[0])) : 0;
}
