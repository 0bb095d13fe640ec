#include "engine/stage.h"

#include <stdlib.h>

#include "kernel/device.h"

enum { LEAST_LOGIT_ROWS = 64 };

/* There are enough rows for every sequence and draft to sample at once. More outputs than that take
 * turns, since a whole batch of logits can run to gigabytes. */
void hx_stage_init(hx_stage *stage, const hx_engine_args *args, const hx_model *head,
                   const hx_engine_info *plan) {
    stage->model = args->model;
    stage->queue = args->queue;
    stage->exact = args->exact;
    stage->logit_rows =
        hx_min(plan->batch, hx_max(plan->sequences + plan->draft_tokens, LEAST_LOGIT_ROWS));
    stage->cache_pages = hx_pool_pages(&args->model->info, plan, HX_PAGE_FULL);
    stage->head = (hx_head){head, .step_rows = plan->batch, .rows = plan->batch + plan->sequences};
}

/* ---- Layout --------------------------------------------------------------------------------- */

static hx_page_map lay_out_page_map(const hx_batch_shape *shape, hx_arena *arena) {
    hx_page_map map;
    map.kv_positions = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
    map.table = HX_ARENA_ARRAY(arena, int32_t, shape->sequences * hx_pages_for(shape->max_keys));
    return map;
}

static hx_step_input lay_out_input(const hx_stage *stage, const hx_batch_shape *shape,
                                   hx_arena *arena) {
    const hx_model *model = stage->model;
    hx_step_input input = {0};
    input.batch.tokens = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
    input.batch.positions = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
    input.batch.query_starts = HX_ARENA_ARRAY(arena, int32_t, shape->sequences + 1);
    input.batch.key_counts = HX_ARENA_ARRAY(arena, int32_t, shape->sequences);
    input.batch.output_rows = HX_ARENA_ARRAY(arena, int32_t, shape->outputs);
    input.batch.pages = lay_out_page_map(shape, arena);
    if (model->info.window > 0) {
        input.batch.window_pages = lay_out_page_map(shape, arena);
    }
    if (model->info.recurrent) {
        input.batch.state_indices = HX_ARENA_ARRAY(arena, int32_t, shape->sequences);
    }
    if (stage->head.model) {
        input.batch.carried_rows = HX_ARENA_ARRAY(arena, int32_t, shape->sequences);
        input.batch.previous_rows = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
    }
    if (model->info.recurrent && shape->has_drafts) {
        input.batch.checkpoint_indices = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
    }
    input.temperature = HX_ARENA_ARRAY(arena, float, shape->outputs);
    input.top_k = HX_ARENA_ARRAY(arena, int32_t, shape->outputs);
    input.top_p = HX_ARENA_ARRAY(arena, float, shape->outputs);
    input.min_p = HX_ARENA_ARRAY(arena, float, shape->outputs);
    input.repetition_penalty = HX_ARENA_ARRAY(arena, float, shape->outputs);
    input.presence_penalty = HX_ARENA_ARRAY(arena, float, shape->outputs);
    input.frequency_penalty = HX_ARENA_ARRAY(arena, float, shape->outputs);
    input.seeds = HX_ARENA_ARRAY(arena, uint64_t, shape->outputs);
    input.offsets = HX_ARENA_ARRAY(arena, uint64_t, shape->outputs);
    return input;
}

static hx_exchange lay_out_exchange(const hx_stage *stage, const hx_engine_info *plan,
                                    hx_arena *arena) {
    const hx_model_info *info = &stage->model->info;
    const int64_t rows = stage->logit_rows;
    const hx_batch_shape largest = {
        .tokens = plan->batch,
        .sequences = plan->sequences,
        .max_keys = hx_round_up(plan->context, HX_PAGE_TOKENS),
        .outputs = plan->batch,
        .has_drafts = true,
    };
    hx_exchange exchange = {.memory = arena->base, .input.base = arena->base};
    lay_out_input(stage, &largest, arena);
    exchange.input.capacity = arena->used;
    exchange.history = HX_ARENA_ARRAY(arena, int32_t, rows * HX_MAX_HISTORY);
    exchange.biases = HX_ARENA_ARRAY(arena, hx_logit_bias, info->vocabulary);
    exchange.masked_rows = HX_ARENA_ARRAY(arena, int32_t, rows);
    exchange.masks = HX_ARENA_ARRAY(arena, uint32_t, rows * hx_mask_words(info->vocabulary));
    exchange.scored_rows = HX_ARENA_ARRAY(arena, hx_scored_row, rows);
    exchange.sampled = HX_ARENA_ARRAY(arena, int32_t, rows);
    exchange.scores = HX_ARENA_ARRAY(arena, hx_row_scores, rows);
    exchange.logits = HX_ARENA_ARRAY(arena, float, rows * info->vocabulary);
    exchange.hidden_states = HX_ARENA_ARRAY(arena, float, rows * info->width);
    return exchange;
}

void hx_stage_lay_out(hx_stage *stage, const hx_engine_info *plan, hx_arena *arena) {
    stage->device = lay_out_exchange(stage, plan, arena);
    stage->raw_logits =
        HX_ARENA_ARRAY(arena, float, stage->logit_rows * stage->model->info.vocabulary);
    stage->activations = hx_lay_out_activations(stage->model, stage->head.model, plan, arena);
    hx_head *head = &stage->head;
    if (head->model) {
        head->residual = HX_ARENA_ARRAY(arena, float, plan->batch * head->model->info.width);
        head->states = HX_ARENA_ARRAY(arena, float, head->rows * stage->model->info.width);
    }
}

static size_t device_bytes(hx_stage *stage, const hx_engine_info *plan) {
    hx_arena arena = {0};
    hx_stage_lay_out(stage, plan, &arena);
    return arena.used;
}

int64_t hx_stage_buffer_bytes(const hx_engine_args *args, const hx_model *head,
                              const hx_engine_info *plan) {
    hx_stage stage = {0};
    hx_stage_init(&stage, args, head, plan);
    return (int64_t)device_bytes(&stage, plan);
}

/* ---- Life ----------------------------------------------------------------------------------- */

static hx_status allocate_on_host(hx_stage *stage, const hx_engine_info *plan) {
    hx_arena needed = {0};
    void *memory = NULL;
    lay_out_exchange(stage, plan, &needed);
    HX_TRY(hx_alloc_pinned(stage->queue, needed.used, &memory));
    stage->host =
        lay_out_exchange(stage, plan, &(hx_arena){.base = memory, .capacity = needed.used});
    stage->bias_indices = calloc((size_t)stage->model->info.vocabulary, sizeof(int32_t));
    return stage->bias_indices ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
}

hx_status hx_stage_allocate(hx_stage *stage, const hx_engine_info *plan) {
    const size_t bytes = device_bytes(stage, plan);
    void *memory = NULL;
    HX_TRY(hx_alloc(stage->queue, bytes, &memory));
    hx_stage_lay_out(stage, plan, &(hx_arena){.base = memory, .capacity = bytes});
    HX_TRY(hx_prepare_activations(stage->model, plan, &stage->activations, stage->queue));
    HX_TRY(allocate_on_host(stage, plan));
    hx_head *head = &stage->head;
    HX_TRY(head->model ? hx_place_cache(&head->placement, head->model, stage->queue, plan) : HX_OK);
    return hx_place_cache(&stage->placement, stage->model, stage->queue, plan);
}

void hx_stage_free(hx_stage *stage) {
    hx_offload_destroy(stage->offload);
    hx_disk_destroy(stage->disk);
    hx_placement_free(&stage->placement, stage->model, stage->queue);
    hx_placement_free(&stage->head.placement, stage->head.model, stage->queue);
    hx_free(stage->queue, stage->device.memory);
    hx_free_pinned(stage->queue, stage->host.memory);
    free(stage->bias_indices);
}

/* ---- Steps ---------------------------------------------------------------------------------- */

hx_step_input hx_stage_input(const hx_stage *stage, const hx_exchange *side,
                             const hx_batch_shape *shape, size_t *bytes) {
    hx_arena arena = side->input;
    const hx_step_input input = lay_out_input(stage, shape, &arena);
    if (bytes) {
        *bytes = arena.used;
    }
    return input;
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
        .batch = hx_stage_input(stage, &stage->device, shape, NULL).batch,
        .exact = stage->exact,
        .cancelled = &stage->cancelled,
        .run_experts = stage->disk ? hx_disk_run : hx_offload_run,
        .offload = stage->disk ? (void *)stage->disk : stage->offload,
        .profile = stage->profile,
    };
    return shape->is_for_head ? hx_head_pass(stage, trunk) : trunk;
}
