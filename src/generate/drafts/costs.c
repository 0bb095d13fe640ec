#include "generate/drafts/costs.h"

#include <math.h>

#include "model/pass.h"

static const double CPU_TOKEN_COST = 0.2;
static const double GPU_TOKEN_COST = 0.04;
static const double RAM_OVER_VRAM_COST = 8;

/* A timing moves a factor only part of the way, and one that is far off no further than one that is
 * a little off: the first use of a shape, or another program, can make a step take any time. */
static const double TIMING_WEIGHT = 0.25;
static const double LARGEST_SURPRISE = 1.4;

/* A count of tokens that looks costly is not timed again, so what was learnt of it has to fade. */
static const double FADING_WEIGHT = 0.001;

hx_draft_costs hx_estimate_draft_costs(const hx_model *target, const hx_model *drafter,
                                       const hx_engine_info *plan, bool is_on_gpu) {
    const double in_ram =
        (double)(plan->ram_experts - plan->gpu_experts) / (double)hx_max(plan->ram_experts, 1);
    hx_draft_costs costs = {
        .target = hx_info_as_read(target),
        .token_cost = is_on_gpu ? GPU_TOKEN_COST : CPU_TOKEN_COST,
        .state_bytes = target->info.recurrent ? (double)plan->sequence_bytes : 0,
        .expert_cost = 1 + in_ram * RAM_OVER_VRAM_COST,
        .pass_factor = 1,
    };
    if (drafter) {
        costs.drafter = hx_info_as_read(drafter);
        costs.drafter.dense_bytes += drafter->output.weight ? 0 : target->output.weight->bytes;
    }
    for (int i = 0; i < HX_COST_CLASSES; i++) {
        costs.step_factors[i] = 1;
    }
    return costs;
}

static double bytes_read(const hx_model_info *model, int64_t tokens, double expert_cost) {
    return (double)model->dense_bytes +
           expert_cost * hx_expert_share(model, tokens) * (double)model->expert_bytes;
}

static double estimate(const hx_draft_costs *costs, const hx_model_info *model, int64_t tokens,
                       double expert_cost) {
    return bytes_read(model, tokens, expert_cost) +
           (double)(tokens - 1) * costs->token_cost * bytes_read(model, 1, expert_cost);
}

/* Kernels change with the count of tokens, most of all at the smallest. */
static int class_of(int64_t tokens) {
    enum { SINGLE_CLASSES = 8, CLASSES_PER_DOUBLING = 2 };
    const double above = ceil(CLASSES_PER_DOUBLING * log2((double)tokens / SINGLE_CLASSES));
    const int64_t index = tokens <= SINGLE_CLASSES ? tokens : SINGLE_CLASSES + (int64_t)above;
    return (int)hx_min(index, HX_COST_CLASSES) - 1;
}

double hx_step_cost(const hx_draft_costs *costs, int64_t tokens) {
    return costs->step_factors[class_of(tokens)] *
           (estimate(costs, &costs->target, tokens, costs->expert_cost) +
            (double)tokens * costs->state_bytes);
}

double hx_pass_cost(const hx_draft_costs *costs, int64_t sequences) {
    return costs->pass_factor * estimate(costs, &costs->drafter, sequences, 1);
}

/* The correction for work of some cost that took `seconds`, judged by the latest step. */
static double correction(const hx_draft_costs *costs, double cost, double seconds) {
    const double expected = costs->seconds * cost / hx_step_cost(costs, costs->tokens);
    const double surprise = fmin(fmax(seconds / expected, 1 / LARGEST_SURPRISE), LARGEST_SURPRISE);
    return pow(surprise, TIMING_WEIGHT);
}

/* Only neighbouring steps are compared, since times drift as the sequences grow. */
void hx_time_step(hx_draft_costs *costs, int64_t sequences, int64_t tokens, double seconds) {
    double *factors = costs->step_factors;
    const int own = class_of(tokens);
    if (sequences == costs->sequences && own != class_of(costs->tokens)) {
        const double change = sqrt(correction(costs, hx_step_cost(costs, tokens), seconds));
        factors[own] *= change;
        factors[class_of(costs->tokens)] /= change;
    }
    for (int i = 0; i < HX_COST_CLASSES; i++) {
        factors[i] += (factors[own] - factors[i]) * FADING_WEIGHT;
    }
    costs->pass_factor += (factors[own] - costs->pass_factor) * FADING_WEIGHT;
    costs->sequences = sequences;
    costs->tokens = tokens;
    costs->seconds = seconds;
}

void hx_time_pass(hx_draft_costs *costs, int64_t sequences, double seconds) {
    costs->pass_factor *= correction(costs, hx_pass_cost(costs, sequences), seconds);
}
