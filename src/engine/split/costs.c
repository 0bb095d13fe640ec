#include "engine/split/costs.h"

#include <math.h>

/* A streamed layer has a wait, and launches that no graph makes. */
static const double LAYER_SECONDS = 150e-6;

/* The GPU starts on what it borrows only after its own experts. */
static const double BORROWING_SECONDS = 20e-6;

/* Runs straight between the measured crowds, and beyond the last in proportion. */
static double cpu_cost(const hx_expert_costs *costs, double crowd) {
    int below = 0;
    for (; below + 1 < costs->count && crowd >= 2; below++) {
        crowd /= 2;
    }
    const double next = below + 1 < costs->count ? costs->cpu[below + 1] : 2 * costs->cpu[below];
    return costs->cpu[below] + (crowd - 1) * (next - costs->cpu[below]);
}

int64_t hx_break_even(const hx_model_info *model, const hx_expert_costs *costs, double absent,
                      int64_t capacity, int64_t batch) {
    const double guessed = fmin(absent, (double)capacity);
    for (int64_t tokens = 2; tokens <= batch; tokens++) {
        const double used = hx_expert_share(model, tokens);
        const double picks = (double)(tokens * model->experts_used) / (double)model->experts;
        const double streamed = guessed + (absent - guessed) * used;
        if (absent * used * cpu_cost(costs, picks / used) > streamed * costs->bus + LAYER_SECONDS) {
            return tokens;
        }
    }
    return 0;
}

bool hx_borrowing_pays(const hx_expert_costs *costs, double experts) {
    return costs->count > 0 && BORROWING_SECONDS + costs->bus <= (experts - 1) * costs->cpu[0];
}

void hx_choose_borrowed(const hx_expert_costs *costs, int32_t *ids, int32_t *borrowed,
                        int64_t slots, int32_t *crowds) {
    enum { BORROWED = -1, KEPT = 0 }; /* what a crowd becomes once it is decided */
    double on_cpu = 0;
    for (int64_t slot = 0; slot < slots; slot++) {
        if (ids[slot] >= 0) {
            const int32_t before = crowds[ids[slot]]++;
            on_cpu += cpu_cost(costs, before + 1) - (before > 0 ? cpu_cost(costs, before) : 0);
        }
    }
    double on_bus = BORROWING_SECONDS;
    for (int64_t slot = 0; slot < slots; slot++) {
        int32_t *crowd = ids[slot] >= 0 ? &crowds[ids[slot]] : &(int32_t){KEPT};
        if (*crowd > 0 && on_bus + costs->bus <= on_cpu - cpu_cost(costs, *crowd)) {
            on_bus += costs->bus;
            on_cpu -= cpu_cost(costs, *crowd);
            *crowd = BORROWED;
        }
        *crowd = *crowd == BORROWED ? BORROWED : KEPT;
        borrowed[slot] = *crowd == BORROWED ? ids[slot] : -1;
    }
    for (int64_t slot = 0; slot < slots; slot++) {
        if (borrowed[slot] >= 0) {
            crowds[borrowed[slot]] = 0;
            ids[slot] = -1;
        }
    }
}
