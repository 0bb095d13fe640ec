/* Sizes a generator's engine: how many requests run at once, and how much is cached. */
#ifndef HX_GENERATE_SIZING_H
#define HX_GENERATE_SIZING_H

#include "generate/drafts/plan.h"
#include "generate/scheduler.h"

typedef struct hx_generator_plan {
    hx_memory_plan engine;
    int64_t parallel;
    int64_t chunk; /* 0 if it is left to the engine's speed of prefill */
    hx_draft_plan drafts;
    hx_memory_plan draft_engine; /* zeroed if there is no draft model */
} hx_generator_plan;

/* `ranks` is NULL in a single process. */
hx_status hx_plan_generator(const hx_generator_args *args, const hx_ranks *ranks,
                            hx_generator_plan *plan);

/* The chunk for an engine that has been built. */
hx_chunk_size hx_chunk_for(const hx_generator_plan *plan, const hx_engine_info *engine);

#endif
