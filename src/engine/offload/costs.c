#include "engine/offload/costs.h"

#include <math.h>

/* A streamed layer has a wait, and launches that no graph makes. */
static const double LAYER_SECONDS = 150e-6;

/* The GPU fetches after it has computed its own experts, and then computes again. */
static const double FETCHING_SECONDS = 25e-6;

static const double LEAST_CPU_SHARE = 0.2;

/* Interpolates linearly between the measured tokens per expert, and is proportional beyond them. */
double hx_cpu_cost(const hx_expert_costs *costs, double group_size) {
    int below = 0;
    for (; below + 1 < costs->count && group_size >= 2; below++) {
        group_size /= 2;
    }
    const double next = below + 1 < costs->count ? costs->cpu[below + 1] : 2 * costs->cpu[below];
    return costs->cpu[below] + (group_size - 1) * (next - costs->cpu[below]);
}

static double mean_cpu_cost(const hx_model_info *model, const hx_expert_costs *costs,
                            int64_t tokens) {
    const double picks = (double)(tokens * model->experts_used) / (double)model->experts;
    return hx_cpu_cost(costs, picks / hx_expert_share(model, tokens));
}

double hx_cpu_share(const hx_model_info *model, const hx_expert_costs *costs, int64_t tokens) {
    const double share = costs->upload / (costs->upload + mean_cpu_cost(model, costs, tokens));
    return costs->together > 0 && share >= LEAST_CPU_SHARE ? share : 0;
}

bool hx_suits_fetching(const hx_model_info *model, int64_t tokens) {
    return tokens == 1 || 2 * tokens * model->experts_used <= model->experts;
}

/* A guessed expert costs its upload whether it is used or not. */
static double streaming_seconds(const hx_model_info *model, const hx_expert_costs *costs,
                                double absent, int64_t capacity, int64_t tokens) {
    const double used = hx_expert_share(model, tokens);
    const double cpu_share = hx_cpu_share(model, costs, tokens);
    const double wanted =
        cpu_share > 0 ? absent * used * (1 - cpu_share) * HX_GUESSED_SHARE : absent;
    const double guessed = fmin(wanted, (double)capacity);
    const double each = fmax(costs->upload * (1 - cpu_share), fmin(costs->together, costs->upload));
    return (guessed + (absent - guessed) * used) * each + LAYER_SECONDS;
}

/* A hand-off that fetches uses PCIe too, and stays in a graph. */
int64_t hx_break_even(const hx_model_info *model, const hx_expert_costs *costs, double absent,
                      int64_t capacity, int64_t batch) {
    for (int64_t tokens = 2; tokens <= batch; tokens++) {
        const bool fetches = costs->fetch > 0 && hx_suits_fetching(model, tokens);
        const double on_cpu =
            absent * hx_expert_share(model, tokens) * mean_cpu_cost(model, costs, tokens);
        if (!fetches && on_cpu > streaming_seconds(model, costs, absent, capacity, tokens)) {
            return tokens;
        }
    }
    return 0;
}

int64_t hx_count_to_fetch(const hx_expert_costs *costs, double absent) {
    const double alone = absent * costs->cpu[0] - FETCHING_SECONDS;
    return costs->fetch > 0 && alone > 0 ? (int64_t)(alone / (costs->fetch + costs->cpu[0])) : 0;
}
