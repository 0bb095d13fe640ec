/* What a step of some tokens costs, and a pass of the head or the draft model. Only ratios matter.
 * An estimate from the bytes that are read is corrected by the clock, where that is allowed. */
#ifndef HX_GENERATE_DRAFTS_COSTS_H
#define HX_GENERATE_DRAFTS_COSTS_H

#include "model/model.h"

enum { HX_COST_CLASSES = 24 };

typedef struct hx_draft_costs {
    hx_model_info target;
    hx_model_info drafter;
    double token_cost;  /* of one more token's arithmetic, over the bytes that it reads alone */
    double state_bytes; /* that each token leaves in a checkpoint */
    double expert_cost; /* of a byte of experts, which may have to come from RAM */

    double step_factors[HX_COST_CLASSES]; /* by the count of tokens */
    double pass_factor;

    /* The latest step that was timed. */
    int64_t sequences;
    int64_t tokens;
    double seconds;
} hx_draft_costs;

/* `drafter` is a head, a draft model or NULL. */
hx_draft_costs hx_estimate_draft_costs(const hx_model *target, const hx_model *drafter,
                                       const hx_engine_info *plan, bool is_on_gpu);

double hx_step_cost(const hx_draft_costs *costs, int64_t tokens);
double hx_pass_cost(const hx_draft_costs *costs, int64_t sequences);

/* These take the time of a step that only generates, and then that of each pass before it. */
void hx_time_step(hx_draft_costs *costs, int64_t sequences, int64_t tokens, double seconds);
void hx_time_pass(hx_draft_costs *costs, int64_t sequences, double seconds);

#endif
