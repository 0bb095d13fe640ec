#include "engine/workspace.h"

#include <stdlib.h>

#include "engine/stage.h"

/* Measuring checks addresses and follows none, so one place can stand for all memory. */
static void give_phantom_memory(hx_stage *stage) {
    static _Alignas(HX_ALIGNMENT) char phantom;
    const hx_model *model = stage->model;
    hx_stage_lay_out(stage, &(hx_arena){.base = &phantom, .capacity = SIZE_MAX});
    for (int64_t i = 0; i < model->weight_count; i++) {
        stage->placement.addresses[i] = &phantom;
    }
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        stage->placement.caches[layer] = hx_view_cache(model, layer, &stage->plan, &phantom);
    }
}

/* Every token is an output, and every draw has penalties. */
static hx_status measure_full_step(const hx_stage *stage, int64_t context, int64_t tokens,
                                   int64_t sequences) {
    tokens = hx_min(tokens, sequences * context);
    const hx_batch_shape shape = {tokens, sequences, hx_min(tokens - sequences + 1, context),
                                  hx_round_up(context, HX_PAGE_TOKENS), .outputs = tokens};
    const hx_sample_logits_args sampling = {
        .size = sizeof sampling,
        .logits = stage->device.logits,
        .rows = hx_min(tokens, stage->logit_rows),
        .vocabulary = stage->model->info.vocabulary,
        .history = stage->device.history,
        .history_length = HX_MAX_HISTORY,
        .tokens = stage->device.sampled,
    };
    hx_pass pass = hx_stage_pass(stage, &shape);
    HX_TRY(hx_model_forward(&pass));
    if (sampling.rows == 0) {
        return HX_OK;
    }
    HX_TRY(hx_model_logits(&pass, 0, sampling.rows, stage->device.logits));
    return hx_sample_logits(stage->queue, &sampling);
}

static hx_status measure_full_steps(const hx_stage *stage) {
    const hx_engine_info *plan = &stage->plan;
    for (int64_t tokens = plan->batch; tokens > 0; tokens /= 2) {
        HX_TRY(measure_full_step(stage, plan->context, tokens, 1));
        HX_TRY(measure_full_step(stage, plan->context, tokens, hx_min(tokens, plan->sequences)));
    }
    return HX_OK;
}

hx_status hx_estimate_workspace(const hx_stage_plan *plan, const hx_model *part, int64_t *bytes) {
    hx_stage stage = {0};
    hx_placement *placement = &stage.placement;
    hx_stage_init(&stage, plan, part);
    placement->addresses = calloc((size_t)part->weight_count, sizeof *placement->addresses);
    placement->caches = calloc((size_t)part->info.layers, sizeof *placement->caches);
    size_t needed = 0;
    hx_status status = HX_OK;
    if (placement->addresses && placement->caches) {
        give_phantom_memory(&stage);
        hx_queue_measure(stage.queue, &needed);
        status = measure_full_steps(&stage);
        hx_queue_measure(stage.queue, NULL);
    } else {
        status = HX_FAIL(HX_ERROR_MEMORY, "no memory to plan an engine");
    }
    free(placement->addresses);
    free(placement->caches);
    *bytes = hx_round_up((int64_t)needed, HX_WORKSPACE_STEP);
    return status;
}
