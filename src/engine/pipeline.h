/* An engine's stages, and the microbatches on their way through them: pipeline parallelism.
 *
 * Each push moves every microbatch on by one stage. A step with outputs is then flushed to the end.
 * One without, as are all of a prompt's but the last, stays in flight, so that the stages work on
 * successive steps at once. Steps are never cut up, so the stages compute what one would. */
#ifndef HX_ENGINE_PIPELINE_H
#define HX_ENGINE_PIPELINE_H

#include "engine/plan.h"
#include "engine/ranks.h"

/* Microbatches are numbered in the order of their pushes. */
typedef struct hx_pipeline {
    hx_stage *stages; /* those of this process */
    int64_t count;
    const hx_ranks *ranks; /* if the stages before are those of other ranks, once they run */
    hx_inbox inbox;

    hx_microbatch *slots[HX_MAX_STAGES]; /* by number, modulo `count` */
    int64_t pushed;
    int64_t settled;                /* so many have been reported as done */
    int64_t started[HX_MAX_STAGES]; /* how many each stage has started */

    atomic_bool cancelled;
    hx_failure failure; /* of the latest step */
    hx_failure damage;  /* of a settled one, which leaves the cache wrong for good */
} hx_pipeline;

/* Loads the stages into a zeroed pipeline, and completes `info`. Free it also after a failure. */
hx_status hx_pipeline_init(hx_pipeline *pipeline, const hx_memory_plan *plan, hx_engine_info *info);
void hx_pipeline_free(hx_pipeline *pipeline);

static inline hx_stage *hx_last_stage(const hx_pipeline *pipeline) {
    return &pipeline->stages[pipeline->count - 1];
}

/* The microbatch to fill in for the next push. */
static inline hx_microbatch *hx_next_microbatch(const hx_pipeline *pipeline) {
    return pipeline->slots[pipeline->pushed % pipeline->count];
}

/* ---- A step, in order ----------------------------------------------------------------------- */

/* Refuses the next microbatch, unless every stage here has the workspace for it. */
hx_status hx_pipeline_prepare(hx_pipeline *pipeline);

/* Starts it. If it has outputs, the last stage has been launched on it afterwards. A failure is
 * kept for hx_pipeline_settle too. */
hx_status hx_pipeline_push(hx_pipeline *pipeline);

/* Ends the step, and gives its outcome. It waits unless the step may stay in flight. */
hx_status hx_pipeline_settle(hx_pipeline *pipeline);

/* Between steps: waits for those in flight. */
hx_status hx_pipeline_drain(hx_pipeline *pipeline);

#endif
