/* One stage's share of a step. */
#include <string.h>

#include "engine/head.h"

/* ---- Passes --------------------------------------------------------------------------------- */

hx_step_input hx_stage_input(const hx_stage *stage, const hx_exchange *side,
                             const hx_batch_shape *shape) {
    hx_arena arena = side->input;
    return hx_lay_out_input(stage->model, shape, &arena);
}

hx_pass hx_head_pass(const hx_stage *stage, hx_pass pass) {
    pass.model = stage->head.model;
    pass.trunk = &stage->head.trunk;
    pass.addresses = stage->head.placement.addresses;
    pass.caches = stage->head.placement.caches;
    pass.activations.residual = stage->head.residual;
    pass.offload = NULL;
    return pass;
}

hx_pass hx_stage_pass(const hx_stage *stage, const hx_batch_shape *shape) {
    const hx_pass trunk = {
        .model = stage->model,
        .queue = stage->queue,
        .addresses = stage->placement.addresses,
        .caches = stage->placement.caches,
        .cache_pages = stage->cache_pages,
        .activations = stage->activations,
        .shape = *shape,
        .batch = hx_stage_input(stage, &stage->device, shape).batch,
        .exact = stage->exact,
        .cancelled = stage->cancelled,
        .run_experts = stage->disk ? hx_disk_run : hx_offload_run,
        .offload = stage->disk ? (void *)stage->disk : stage->offload,
        .profile = stage->profile,
    };
    return shape->is_for_head ? hx_head_pass(stage, trunk) : trunk;
}

/* ---- The work ------------------------------------------------------------------------------- */

typedef struct run {
    hx_stage *stage;
    const hx_microbatch *microbatch;
} run;

static bool is_last(const hx_stage *stage) {
    return stage->model->layers_after == 0;
}

static bool has_work(const hx_stage *stage, const hx_batch_shape *shape) {
    return hx_passes_through_layers(shape) || (shape->tokens > 0 && is_last(stage));
}

/* In a step that streams, the CPU's stage only embeds, and the GPU's runs the layers of both. */
static hx_status enqueue_trunk(const hx_stage *stage, hx_pass *pass) {
    if (hx_streamer_streams(stage->streamer, &pass->shape)) {
        if (!hx_queue_is_gpu(stage->queue)) {
            return hx_model_embed(pass);
        }
        const hx_step_input on_host = hx_stage_input(stage, &stage->host, &pass->shape);
        HX_TRY(hx_stream_layers(stage->streamer, pass, &on_host.batch));
    }
    HX_TRY(hx_model_forward(pass));
    return stage->head.model ? hx_enqueue_after_trunk(stage, pass) : HX_OK;
}

/* It depends on the work's shape alone, so that a graph of it serves any step of that shape. */
static hx_status enqueue(void *context, bool for_graph) {
    const hx_stage *stage = ((const run *)context)->stage;
    const hx_microbatch *microbatch = ((const run *)context)->microbatch;
    hx_pass pass = hx_stage_pass(stage, &microbatch->shape);
    pass.for_graph = for_graph;
    pass.keys = microbatch->keys;
    pass.window_keys = microbatch->window_keys;
    HX_TRY(hx_profile_begin(stage->profile));
    HX_TRY(hx_copy(stage->queue, stage->device.input.base, stage->host.input.base,
                   hx_input_bytes(stage->model, &pass.shape)));
    HX_TRY(pass.trunk ? hx_enqueue_head_pass(stage, &pass) : enqueue_trunk(stage, &pass));
    return is_last(stage) ? hx_model_logits(&pass, 0, microbatch->logit_rows, stage->device.logits)
                          : HX_OK;
}

static hx_status accompany(void *context) {
    const hx_stage *stage = ((const run *)context)->stage;
    return stage->is_offloading ? hx_offload_accompany(stage->offload) : HX_OK;
}

/* A head's own passes leave the experts in RAM alone. */
static bool offloads(const hx_stage *stage, const hx_batch_shape *shape) {
    return stage->offload && !shape->is_for_head;
}

static hx_work work_of(run *r) {
    const hx_stage *stage = r->stage;
    const hx_batch_shape *shape = &r->microbatch->shape;
    const bool streams =
        hx_streamer_streams(stage->streamer, shape) ||
        (offloads(stage, shape) && hx_offload_streams(stage->offload, shape->tokens));
    return (hx_work){{*shape, r->microbatch->logit_rows},
                     !stage->no_graphs && hx_suits_graph(shape) && !streams,
                     !stage->exact,
                     enqueue,
                     accompany,
                     r};
}

/* ---- In order ------------------------------------------------------------------------------- */

hx_status hx_stage_prepare(hx_stage *stage, const hx_microbatch *microbatch) {
    run r = {stage, microbatch};
    const hx_work work = work_of(&r);
    return has_work(stage, &microbatch->shape) ? hx_launcher_prepare(&stage->launcher, &work)
                                               : HX_OK;
}

static hx_status copy_pages(const hx_stage *stage, const hx_microbatch *microbatch) {
    const hx_head *head = &stage->head;
    for (int64_t i = 0; i < microbatch->copy_count; i++) {
        const hx_page_copy copy = microbatch->copies[i];
        HX_TRY(hx_copy_page(&stage->placement, stage->model, stage->queue, copy.kind, copy.target,
                            copy.source));
        HX_TRY(head->model ? hx_copy_page(&head->placement, head->model, stage->queue, copy.kind,
                                          copy.target, copy.source)
                           : HX_OK);
    }
    return HX_OK;
}

hx_status hx_stage_launch(hx_stage *stage, const hx_microbatch *microbatch) {
    const hx_batch_shape *shape = &microbatch->shape;
    run r = {stage, microbatch};
    const hx_work work = work_of(&r);
    stage->is_running = has_work(stage, shape) || microbatch->copy_count > 0;
    HX_TRY(copy_pages(stage, microbatch));
    if (!has_work(stage, shape)) {
        return HX_OK;
    }
    HX_TRY(hx_launcher_prepare(&stage->launcher, &work));
    memcpy(stage->host.input.base, hx_input_of(microbatch).base,
           hx_input_bytes(stage->model, shape));
    stage->is_offloading = offloads(stage, shape);
    HX_TRY(stage->is_offloading ? hx_offload_begin(stage->offload, shape, stage->cancelled)
                                : HX_OK);
    return hx_launch(&stage->launcher, &work);
}

hx_status hx_stage_wait(hx_stage *stage) {
    const bool was_offloading = stage->is_offloading;
    const hx_status waited = stage->is_running ? hx_queue_wait(stage->queue) : HX_OK;
    stage->is_running = stage->is_offloading = false;
    HX_TRY(was_offloading ? hx_offload_end(stage->offload, &stage->plan) : HX_OK);
    return waited;
}
