/* Speculative decoding: adds drafts to the step that the scheduler has planned, and learns from how
 * they fare. The step draws a token in the place of each draft, by seed and position as ever, and
 * the scheduler keeps them up to the first that differs. So drafts decide only how many tokens a
 * step yields, and never which. */
#ifndef HX_GENERATE_DRAFTS_SPECULATOR_H
#define HX_GENERATE_DRAFTS_SPECULATOR_H

#include "generate/drafts/draft_model.h"
#include "generate/drafts/lengths.h"
#include "generate/scheduler.h"
#include "generate/sizing.h"

/* Only the thread that is stepping uses it. */
typedef struct hx_speculator {
    hx_draft_plan plan;
    hx_scheduler *scheduler;
    hx_draft_model draft_model; /* if the plan has one */
    hx_acceptance acceptance;
    hx_draft_costs costs;

    /* The round under way. */
    bool is_generating;     /* whether the step does nothing else */
    hx_draft_offer *offers; /* [parallel], by feed */
    hx_drafting *texts;     /* [parallel]: those that the head or the draft model continues */
    int64_t text_count;
    double pass_seconds;
    int64_t step_start;

    /* For benchmarks on random weights: if not 0, draws are changed so that a round yields this
     * many tokens in the mean. */
    double simulated_length;
    double simulated_debt;
} hx_speculator;

/* Start it zeroed, and free it also after a failure. */
hx_status hx_speculator_init(hx_speculator *speculator, const hx_generator_plan *plan,
                             hx_scheduler *scheduler);
void hx_speculator_free(hx_speculator *speculator);

/* Comes between hx_scheduler_plan and the step. What fails here only costs the step its drafts. */
void hx_add_drafts(hx_speculator *speculator);

/* Comes between a step that has succeeded and hx_scheduler_advance. */
void hx_review_drafts(hx_speculator *speculator);

#endif
