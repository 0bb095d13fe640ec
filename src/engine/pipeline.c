#include "engine/pipeline.h"

#include <stdlib.h>

/* ---- Life ----------------------------------------------------------------------------------- */

static hx_status allocate_stages(hx_pipeline *pipeline, const hx_memory_plan *plan,
                                 const hx_stage_plan *own, int64_t count) {
    const size_t bytes = hx_largest_microbatch_bytes(plan->args.model, &plan->info);
    pipeline->stages = calloc((size_t)count, sizeof *pipeline->stages);
    for (int64_t i = 0; i < count; i++) {
        pipeline->slots[i] = calloc(1, bytes);
        if (!pipeline->stages || !pipeline->slots[i]) {
            return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
        }
        hx_stage *stage = &pipeline->stages[pipeline->count++];
        HX_TRY(hx_stage_allocate(stage, &own[i], i > 0 ? stage - 1 : NULL));
    }
    return plan->extras.ranks ? hx_inbox_allocate(&pipeline->inbox, pipeline->stages) : HX_OK;
}

/* The weights come last, since only they take long: a shortage shows before the wait. */
hx_status hx_pipeline_init(hx_pipeline *pipeline, const hx_memory_plan *plan,
                           hx_engine_info *info) {
    const hx_ranks *ranks = plan->extras.ranks;
    const int32_t remote = ranks ? ranks->count - 1 : 0;
    const hx_stage_plan *own = plan->stages + remote;
    HX_TRY(allocate_stages(pipeline, plan, own, plan->info.stages - remote));
    for (int32_t i = 0; i < remote; i++) {
        HX_TRY(hx_start_on_rank(ranks, &plan->stages[i]));
    }
    for (int64_t i = 0; i < pipeline->count; i++) {
        HX_TRY(hx_stage_load(&pipeline->stages[i], &own[i]));
        info->stream_from = hx_max(info->stream_from, pipeline->stages[i].plan.stream_from);
    }
    for (int32_t rank = 1; rank <= remote; rank++) {
        hx_engine_info loaded;
        HX_TRY(hx_await_rank(ranks, rank, &loaded));
        info->stream_from = hx_max(info->stream_from, loaded.stream_from);
    }
    pipeline->ranks = ranks;
    return HX_OK;
}

/* The last stage goes first, since it may have borrowed from the one before. */
void hx_pipeline_free(hx_pipeline *pipeline) {
    if (pipeline->ranks) {
        *hx_next_microbatch(pipeline) = (hx_microbatch){.is_end = true};
        hx_pipeline_push(pipeline);
        hx_pipeline_drain(pipeline);
    }
    for (int64_t i = 0; i < pipeline->count; i++) {
        hx_stage_wait(&pipeline->stages[i]);
    }
    for (int64_t i = pipeline->count - 1; i >= 0; i--) {
        hx_free_pinned(pipeline->stages[i].queue, pipeline->inbox.microbatch);
        hx_stage_free(&pipeline->stages[i]);
    }
    for (int64_t i = 0; i < HX_MAX_STAGES; i++) {
        free(pipeline->slots[i]);
    }
    free(pipeline->stages);
}

/* ---- Moving on ------------------------------------------------------------------------------ */

static hx_microbatch *microbatch_at(const hx_pipeline *pipeline, int64_t number) {
    return pipeline->slots[number % pipeline->count];
}

static bool has_failed(const hx_pipeline *pipeline) {
    return pipeline->failure.status != HX_OK;
}

/* A microbatch that has failed goes on without its tokens, since every stage needs its copies. */
static void note(hx_pipeline *pipeline, int64_t number, hx_status status) {
    if (status == HX_OK) {
        return;
    }
    if (number < pipeline->settled) {
        hx_set_error("an earlier step failed, and the model must be loaded again: %s",
                     hx_last_error());
        hx_keep_failure(&pipeline->damage, status);
    }
    hx_keep_failure(&pipeline->failure, status);
    microbatch_at(pipeline, pipeline->pushed - 1)->shape.tokens = 0;
}

static void wait_for(hx_pipeline *pipeline, int64_t stage) {
    note(pipeline, pipeline->started[stage] - 1, hx_stage_wait(&pipeline->stages[stage]));
}

/* The copy runs on the giver's stream, behind its layers. A GPU need not be waited for by another.
 */
static hx_status hand_over(hx_stage *giver, hx_stage *taker, int64_t tokens) {
    const hx_crossing given = hx_crossing_of(giver->model, &giver->activations, tokens);
    const hx_crossing taken = hx_crossing_of(taker->model, &taker->activations, tokens);
    const bool leaves_gpu = hx_queue_is_gpu(giver->queue);
    hx_queue *queue = leaves_gpu ? giver->queue : taker->queue;
    for (int i = 0; i < HX_MOST_CROSSING_ARRAYS; i++) {
        HX_TRY(hx_copy(queue, taken.arrays[i].values, given.arrays[i].values,
                       (size_t)given.arrays[i].count * sizeof(float)));
    }
    return leaves_gpu && hx_queue_is_gpu(taker->queue) ? hx_queue_follow(taker->queue, queue)
                                                       : hx_queue_wait(queue);
}

/* A step that has been reported as done can't be cancelled any more. */
static void launch(hx_pipeline *pipeline, int64_t stage, const hx_microbatch *microbatch) {
    static const atomic_bool NEVER;
    const int64_t number = pipeline->started[stage]++;
    pipeline->stages[stage].cancelled = number < pipeline->settled ? &NEVER : &pipeline->cancelled;
    note(pipeline, number, hx_stage_launch(&pipeline->stages[stage], microbatch));
}

/* From the last stage back, so that each has given up its activations before it gets new ones. */
static void advance_here(hx_pipeline *pipeline) {
    for (int64_t stage = pipeline->count - 1; stage >= 0; stage--) {
        const int64_t number = pipeline->started[stage];
        if (number == (stage > 0 ? pipeline->started[stage - 1] : pipeline->pushed)) {
            continue;
        }
        const hx_microbatch *microbatch = microbatch_at(pipeline, number);
        hx_stage *taker = &pipeline->stages[stage];
        wait_for(pipeline, stage);
        if (stage > 0 && hx_passes_through_layers(&microbatch->shape)) {
            note(pipeline, number, hand_over(taker - 1, taker, microbatch->shape.tokens));
        }
        launch(pipeline, stage, microbatch);
    }
}

/* With `sent`, that microbatch enters the ring. One leaves it first if it is full, which lets every
 * send end, and runs afterwards, so that the other ranks don't wait for that. */
static void advance_ring(hx_pipeline *pipeline, const hx_microbatch *sent) {
    const hx_ranks *ranks = pipeline->ranks;
    const int64_t number = pipeline->started[0];
    const bool receives = !sent || pipeline->pushed - number >= ranks->count;
    hx_status received = HX_OK;
    if (receives) {
        wait_for(pipeline, 0);
        received = hx_receive_microbatch(ranks, &pipeline->inbox, pipeline->stages);
        note(pipeline, number, received);
    }
    if (sent) {
        note(pipeline, pipeline->pushed - 1,
             ranks->send(1, sent, hx_microbatch_bytes(pipeline->stages->model, sent)));
    }
    if (receives) {
        launch(pipeline, 0, received == HX_OK ? pipeline->inbox.microbatch : &(hx_microbatch){0});
    }
}

static void flush(hx_pipeline *pipeline) {
    while (pipeline->started[pipeline->count - 1] < pipeline->pushed) {
        if (pipeline->ranks) {
            advance_ring(pipeline, NULL);
        } else {
            advance_here(pipeline);
        }
    }
}

/* ---- Steps ---------------------------------------------------------------------------------- */

hx_status hx_pipeline_prepare(hx_pipeline *pipeline) {
    HX_TRY(hx_raise_failure(&pipeline->damage));
    for (hx_stage *stage = pipeline->stages; stage <= hx_last_stage(pipeline); stage++) {
        stage->cancelled = &pipeline->cancelled;
        HX_TRY(hx_stage_prepare(stage, hx_next_microbatch(pipeline)));
    }
    return HX_OK;
}

/* A GPU that streams layers writes to the CPU stage's cache, so those two can't overlap. */
static bool may_stay_in_flight(const hx_pipeline *pipeline) {
    return (pipeline->count > 1 || pipeline->ranks) && !pipeline->stages->streamer &&
           microbatch_at(pipeline, pipeline->pushed - 1)->shape.outputs == 0 &&
           !has_failed(pipeline);
}

hx_status hx_pipeline_push(hx_pipeline *pipeline) {
    const hx_microbatch *microbatch = hx_next_microbatch(pipeline);
    const bool skips_ring = microbatch->shape.is_for_head && microbatch->copy_count == 0 &&
                            pipeline->started[0] == pipeline->pushed;
    pipeline->failure.status = HX_OK;
    pipeline->pushed++;
    if (pipeline->ranks && !skips_ring) {
        advance_ring(pipeline, microbatch);
    } else {
        advance_here(pipeline);
    }
    if (!may_stay_in_flight(pipeline)) {
        flush(pipeline);
    }
    return hx_raise_failure(&pipeline->failure);
}

static void wait_for_all(hx_pipeline *pipeline) {
    flush(pipeline);
    for (int64_t stage = 0; stage < pipeline->count; stage++) {
        wait_for(pipeline, stage);
    }
}

hx_status hx_pipeline_settle(hx_pipeline *pipeline) {
    if (!may_stay_in_flight(pipeline)) {
        wait_for_all(pipeline);
    }
    pipeline->settled = pipeline->pushed;
    return hx_raise_failure(&pipeline->failure);
}

hx_status hx_pipeline_drain(hx_pipeline *pipeline) {
    wait_for_all(pipeline);
    return hx_raise_failure(&pipeline->damage);
}
