/* Settles a generator's drafts: their kind, their lengths, and the memory that they may take. */
#ifndef HX_GENERATE_DRAFTS_PLAN_H
#define HX_GENERATE_DRAFTS_PLAN_H

#include "engine/plan.h"
#include "hexpert/generate.h"

typedef struct hx_draft_plan {
    hx_draft_kind kind; /* never HX_DRAFT_AUTO */
    bool looks_up;      /* also beside a head or a draft model, if the kind was left open */
    int64_t most;       /* for one request in a round */
    int64_t budget;     /* for all */
    bool is_fixed;      /* every round takes the most, whether that pays or not */
    bool follows_clock; /* whether measured times may choose the lengths */
    const hx_model *head;
} hx_draft_plan;

/* `engine` has the caller's sizes. */
hx_status hx_plan_drafts(const hx_generator_args *args, const hx_engine_args *engine,
                         const hx_ranks *ranks, int64_t parallel, hx_draft_plan *drafts);

/* Plans the engine of a draft model, for a generator whose own engine is `target`. */
hx_status hx_plan_draft_engine(const hx_model *draft_model, const hx_memory_plan *target,
                               int64_t parallel, hx_memory_plan *plan);

#endif
