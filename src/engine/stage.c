/* A stage's memory, and its life. */
#include "engine/stage.h"

#include <stdlib.h>

enum { LEAST_LOGIT_ROWS = 64 };

/* There are enough rows for every sequence and draft to sample at once. More outputs than that take
 * turns, since a whole batch of logits can run to gigabytes. */
void hx_stage_init(hx_stage *stage, const hx_stage_plan *plan, const hx_model *part) {
    static const atomic_bool NEVER;
    const hx_engine_info *sizes = &plan->needs.info;
    const int64_t rows = hx_max(sizes->sequences + sizes->draft_tokens, LEAST_LOGIT_ROWS);
    stage->model = part;
    stage->queue = stage->own_queue ? stage->own_queue : plan->args.queue;
    stage->plan = *sizes;
    stage->exact = plan->task.exact;
    stage->logit_rows = part->layers_after == 0 ? hx_min(sizes->batch, rows) : 0;
    stage->cache_pages = hx_pool_pages(&part->info, sizes, HX_PAGE_FULL);
    stage->head = (hx_head){plan->extras.head, .step_rows = sizes->batch,
                            .rows = sizes->batch + sizes->sequences};
    stage->launcher.queue = stage->queue;
    stage->launcher.workspace_limit = (size_t)plan->needs.workspace_limit;
    stage->cancelled = &NEVER;
}

/* ---- Layout --------------------------------------------------------------------------------- */

static hx_exchange lay_out_exchange(const hx_stage *stage, hx_arena *arena) {
    const hx_model_info *info = &stage->model->info;
    const int64_t rows = stage->logit_rows;
    const hx_batch_shape largest = hx_largest_shape(&stage->plan);
    hx_exchange exchange = {.memory = arena->base, .input.base = arena->base};
    hx_lay_out_input(stage->model, &largest, arena);
    exchange.input.capacity = arena->used;
    exchange.history = HX_ARENA_ARRAY(arena, int32_t, rows * HX_MAX_HISTORY);
    exchange.biases = HX_ARENA_ARRAY(arena, hx_logit_bias, rows > 0 ? info->vocabulary : 0);
    exchange.masked_rows = HX_ARENA_ARRAY(arena, int32_t, rows);
    exchange.masks = HX_ARENA_ARRAY(arena, uint32_t, rows * hx_mask_words(info->vocabulary));
    exchange.scored_rows = HX_ARENA_ARRAY(arena, hx_scored_row, rows);
    exchange.sampled = HX_ARENA_ARRAY(arena, int32_t, rows);
    exchange.scores = HX_ARENA_ARRAY(arena, hx_row_scores, rows);
    exchange.logits = HX_ARENA_ARRAY(arena, float, rows * info->vocabulary);
    exchange.hidden_states = HX_ARENA_ARRAY(arena, float, rows * info->width);
    return exchange;
}

void hx_stage_lay_out(hx_stage *stage, hx_arena *arena) {
    const hx_engine_info *plan = &stage->plan;
    stage->device = lay_out_exchange(stage, arena);
    stage->raw_logits =
        HX_ARENA_ARRAY(arena, float, stage->logit_rows * stage->model->info.vocabulary);
    stage->activations = hx_lay_out_activations(stage->model, stage->head.model, plan, arena);
    hx_head *head = &stage->head;
    if (head->model) {
        head->residual = HX_ARENA_ARRAY(arena, float, plan->batch * head->model->info.width);
        head->states = HX_ARENA_ARRAY(arena, float, head->rows *hx_state_size(stage->model));
    }
}

static size_t device_bytes(hx_stage *stage) {
    hx_arena arena = {0};
    hx_stage_lay_out(stage, &arena);
    return arena.used;
}

int64_t hx_stage_buffer_bytes(const hx_stage_plan *plan, const hx_model *part) {
    hx_stage stage = {0};
    hx_stage_init(&stage, plan, part);
    return (int64_t)device_bytes(&stage);
}

/* ---- Life ----------------------------------------------------------------------------------- */

static hx_status allocate_on_host(hx_stage *stage) {
    hx_arena needed = {0};
    void *memory = NULL;
    lay_out_exchange(stage, &needed);
    HX_TRY(hx_alloc_pinned(stage->queue, needed.used, &memory));
    stage->host = lay_out_exchange(stage, &(hx_arena){.base = memory, .capacity = needed.used});
    stage->bias_indices = calloc((size_t)stage->model->info.vocabulary, sizeof(int32_t));
    return stage->bias_indices ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
}

static hx_status allocate_buffers_and_cache(hx_stage *stage) {
    const hx_engine_info *plan = &stage->plan;
    const size_t bytes = device_bytes(stage);
    void *memory = NULL;
    HX_TRY(hx_alloc(stage->queue, bytes, &memory));
    hx_stage_lay_out(stage, &(hx_arena){.base = memory, .capacity = bytes});
    HX_TRY(hx_prepare_activations(stage->model, plan, &stage->activations, stage->queue));
    HX_TRY(allocate_on_host(stage));
    hx_head *head = &stage->head;
    HX_TRY(head->model ? hx_place_cache(&head->placement, head->model, stage->queue, plan) : HX_OK);
    return hx_place_cache(&stage->placement, stage->model, stage->queue, plan);
}

static hx_status allocate(hx_stage *stage, const hx_stage_plan *plan, hx_stage *before) {
    HX_TRY(allocate_buffers_and_cache(stage));
    if (plan->needs.streams_layers) {
        HX_TRY(hx_streamer_create(plan->args.model, stage->model, stage->queue, &stage->plan,
                                  &stage->streamer));
        before->streamer = stage->streamer;
    }
    hx_engine_args args = plan->args;
    args.model = stage->model;
    args.exact = stage->exact;
    return stage->plan.ram_experts > 0
               ? hx_offload_create(&args, &plan->needs.offload, &stage->offload)
               : HX_OK;
}

/* Without a cap the device has the last word, since the plan's reserve is an estimate. */
static hx_status explain(const hx_stage_plan *plan, hx_status status) {
    if (status != HX_ERROR_MEMORY) {
        return status;
    }
    return plan->needs.info.spare_bytes < 0
               ? hx_report_shortage(plan)
               : HX_FAIL(status, "%s; use a smaller `context` or `batch`", hx_last_error());
}

/* In a graph the GPU waits for the CPU, and a disk could keep it waiting past its watchdog. */
hx_status hx_stage_allocate(hx_stage *stage, const hx_stage_plan *plan, hx_stage *before) {
    const hx_queue_args cpu = {.size = sizeof cpu, .device = HX_DEVICE_CPU};
    hx_model *part = NULL;
    if (plan->device.is_gpu && plan->args.gpu_memory > 0 && plan->needs.info.spare_bytes < 0) {
        return hx_report_shortage(plan);
    }
    HX_TRY(plan->args.queue ? HX_OK : hx_queue_create(&cpu, &stage->own_queue));
    HX_TRY(hx_make_part(plan->args.model, plan->task.layers, plan->extras.head, &part));
    if (plan->needs.streams_layers) {
        hx_leave_to_streamer(part);
    }
    hx_stage_init(stage, plan, part);
    stage->no_graphs = plan->task.no_graphs || !plan->device.is_gpu ||
                       (stage->plan.paged && hx_gpu_traits_of(stage->queue).has_watchdog);
    return explain(plan, allocate(stage, plan, before));
}

static hx_status prepare_file(hx_stage *stage) {
    const int64_t disk_bytes = stage->plan.disk_bytes;
    if (hx_queue_is_gpu(stage->queue)) {
        return HX_OK;
    }
    if (!stage->plan.paged) {
        hx_gguf_want_huge_pages(stage->model->file);
    }
    return disk_bytes > 0 ? hx_disk_create(stage->model, disk_bytes, &stage->disk) : HX_OK;
}

static hx_status place_all_but_experts_in_ram(hx_stage *stage) {
    hx_head *head = &stage->head;
    HX_TRY(prepare_file(stage));
    HX_TRY(head->model ? hx_place_weights(&head->placement, head->model, stage->queue, false)
                       : HX_OK);
    return hx_place_weights(&stage->placement, stage->model, stage->queue, stage->offload);
}

hx_status hx_stage_load(hx_stage *stage, const hx_stage_plan *plan) {
    HX_TRY(explain(plan, place_all_but_experts_in_ram(stage)));
    stage->head.trunk = hx_stage_pass(stage, &(hx_batch_shape){0});
    if (stage->streamer) {
        return plan->device.is_gpu
                   ? hx_streamer_load_gpu(stage->streamer, &stage->placement)
                   : hx_streamer_load_ram(stage->streamer, stage->queue, &stage->placement);
    }
    return stage->offload
               ? hx_offload_load(stage->offload, stage->placement.addresses, &stage->plan)
               : HX_OK;
}

void hx_stage_free(hx_stage *stage) {
    if (stage->model) {
        hx_launcher_free(&stage->launcher);
        hx_streamer_destroy(hx_queue_is_gpu(stage->queue) ? stage->streamer : NULL);
    }
    hx_offload_destroy(stage->offload);
    hx_disk_destroy(stage->disk);
    hx_placement_free(&stage->placement, stage->model, stage->queue);
    hx_placement_free(&stage->head.placement, stage->head.model, stage->queue);
    hx_free(stage->queue, stage->device.memory);
    hx_free_pinned(stage->queue, stage->host.memory);
    free(stage->bias_indices);
    hx_free_part((hx_model *)stage->model);
    hx_queue_destroy(stage->own_queue);
}
