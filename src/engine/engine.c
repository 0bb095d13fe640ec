/* An engine's memory, and its making. */
#include <stdlib.h>

#include "engine/plan.h"
#include "engine/state.h"

enum { LEAST_LOGIT_ROWS = 64 };

/* ---- Layout --------------------------------------------------------------------------------- */

static hx_page_map lay_out_page_map(const hx_batch_shape *shape, hx_arena *arena) {
    hx_page_map map;
    map.kv_positions = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
    map.table = HX_ARENA_ARRAY(arena, int32_t, shape->sequences * hx_pages_for(shape->max_keys));
    return map;
}

hx_step_input hx_lay_out_input(const hx_model *model, const hx_batch_shape *shape,
                               hx_arena *arena) {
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

/* Enough for every sequence to sample in one launch. More outputs than this take turns, since a
 * whole batch of logits can run to gigabytes. */
static int64_t logit_rows(const hx_engine_info *plan) {
    return hx_min(plan->batch, hx_max(plan->sequences, LEAST_LOGIT_ROWS));
}

static hx_exchange lay_out_exchange(const hx_model *model, const hx_engine_info *plan,
                                    hx_arena *arena) {
    const hx_batch_shape largest = {
        .tokens = plan->batch,
        .sequences = plan->sequences,
        .max_keys = hx_round_up(plan->context, HX_PAGE_TOKENS),
        .outputs = plan->batch,
    };
    hx_exchange exchange = {.memory = arena->base, .input.base = arena->base};
    hx_lay_out_input(model, &largest, arena);
    exchange.input.capacity = arena->used;
    exchange.sampled = HX_ARENA_ARRAY(arena, int32_t, logit_rows(plan));
    const int64_t logits = hx_padded_logits(logit_rows(plan), model->info.vocabulary);
    exchange.logits = HX_ARENA_ARRAY(arena, float, logits);
    exchange.biases = HX_ARENA_ARRAY(arena, float, logits);
    exchange.history = HX_ARENA_ARRAY(arena, int32_t, logit_rows(plan) * HX_MAX_HISTORY);
    return exchange;
}

static void lay_out_buffers(hx_engine *engine, hx_arena *arena) {
    engine->device = lay_out_exchange(engine->model, &engine->plan, arena);
    engine->activations = hx_lay_out_activations(engine->model, &engine->plan, arena);
}

int64_t hx_buffer_bytes(const hx_model *model, const hx_engine_info *plan) {
    hx_arena arena = {0};
    lay_out_buffers(&(hx_engine){.model = model, .plan = *plan}, &arena);
    return (int64_t)arena.used;
}

static void settle(hx_engine *engine, const hx_engine_args *args, const hx_engine_info *plan) {
    engine->model = args->model;
    engine->queue = engine->launcher.queue = args->queue;
    engine->plan = *plan;
    engine->no_graphs = args->no_graphs;
    engine->exact = args->exact;
    engine->logit_rows = logit_rows(plan);
}

/* ---- Estimating the workspace --------------------------------------------------------------- */

/* Measuring checks addresses and follows none, so one place can stand for all memory. */
static void give_phantom_memory(hx_engine *engine, void *phantom) {
    const hx_model *model = engine->model;
    lay_out_buffers(engine, &(hx_arena){.base = phantom, .capacity = SIZE_MAX});
    for (int64_t i = 0; i < model->weight_count; i++) {
        engine->placement.addresses[i] = phantom;
    }
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        engine->placement.caches[layer] =
            hx_view_cache(&model->layers[layer].cache, engine->plan.cache_type, phantom);
    }
    engine->pages.pools[HX_PAGE_FULL].count =
        hx_pool_pages(&model->info, &engine->plan, HX_PAGE_FULL);
}

static hx_status measure_full_step(hx_engine *engine, int64_t tokens, int64_t sequences) {
    const int64_t context = engine->plan.context;
    tokens = hx_min(tokens, sequences * context);
    const hx_work_shape shape = {
        .batch = {tokens, sequences, hx_min(tokens - sequences + 1, context),
                  hx_round_up(context, HX_PAGE_TOKENS), tokens},
        .samples = true,
        .history = HX_MAX_HISTORY,
    };
    return hx_measure_step(engine, &shape);
}

static hx_status measure_full_steps(hx_engine *engine) {
    for (int64_t tokens = engine->plan.batch; tokens > 0; tokens /= 2) {
        HX_TRY(measure_full_step(engine, tokens, 1));
        HX_TRY(measure_full_step(engine, tokens, hx_min(tokens, engine->plan.sequences)));
    }
    return HX_OK;
}

hx_status hx_estimate_workspace(const hx_engine_args *args, const hx_engine_info *plan,
                                int64_t *bytes) {
    static _Alignas(HX_ALIGNMENT) char phantom;
    hx_engine engine = {0};
    hx_placement *placement = &engine.placement;
    settle(&engine, args, plan);
    placement->addresses = calloc((size_t)args->model->weight_count, sizeof *placement->addresses);
    placement->caches = calloc((size_t)args->model->info.layers, sizeof *placement->caches);
    size_t needed = 0;
    hx_status status = HX_OK;
    if (placement->addresses && placement->caches) {
        give_phantom_memory(&engine, &phantom);
        hx_queue_measure(args->queue, &needed);
        status = measure_full_steps(&engine);
        hx_queue_measure(args->queue, NULL);
    } else {
        status = HX_FAIL(HX_ERROR_MEMORY, "no memory to plan an engine");
    }
    free(placement->addresses);
    free(placement->caches);
    *bytes = hx_round_up((int64_t)needed, HX_WORKSPACE_STEP);
    return status;
}

/* ---- Building ------------------------------------------------------------------------------- */

static hx_status allocate_buffers(hx_engine *engine) {
    const hx_engine_info *plan = &engine->plan;
    const size_t bytes = (size_t)hx_buffer_bytes(engine->model, plan);
    void *memory = NULL;
    HX_TRY(hx_alloc(engine->queue, bytes, &memory));
    lay_out_buffers(engine, &(hx_arena){.base = memory, .capacity = bytes});
    HX_TRY(hx_prepare_activations(engine->model, plan, &engine->activations, engine->queue));

    hx_arena staging = {0};
    lay_out_exchange(engine->model, plan, &staging);
    staging = (hx_arena){.capacity = staging.used};
    HX_TRY(hx_alloc_pinned(engine->queue, staging.capacity, &memory));
    staging.base = memory;
    engine->host = lay_out_exchange(engine->model, plan, &staging);

    engine->feeds = calloc((size_t)plan->sequences, sizeof *engine->feeds);
    engine->is_fed = calloc((size_t)plan->sequences, sizeof *engine->is_fed);
    engine->outputs = calloc((size_t)plan->batch, sizeof *engine->outputs);
    return engine->feeds && engine->is_fed && engine->outputs ? HX_OK : HX_ERROR_MEMORY;
}

static hx_status place_all_but_experts_in_ram(hx_engine *engine, const hx_memory_plan *plan) {
    const bool offloads = plan->info.ram_experts > 0;
    HX_TRY(allocate_buffers(engine));
    HX_TRY(hx_place_cache(&engine->placement, engine->model, engine->queue, &engine->plan));
    HX_TRY(hx_pages_init(&engine->pages, &engine->model->info, &engine->plan));
    HX_TRY(offloads ? hx_offload_create(&plan->args, &plan->offload, &engine->offload) : HX_OK);
    return hx_place_weights(&engine->placement, engine->model, engine->queue, offloads);
}

/* The weights come last, since only they take long: a shortage shows before the wait. Without a cap
 * the device has the last word, since the plan's reserve is an estimate. */
static hx_status build(hx_engine *engine, const hx_memory_plan *plan) {
    if (plan->args.gpu_memory > 0 && plan->info.spare_bytes < 0) {
        return hx_report_shortage(plan);
    }
    const hx_status status = place_all_but_experts_in_ram(engine, plan);
    HX_TRY(status == HX_ERROR_MEMORY ? hx_report_shortage(plan) : status);
    return engine->offload
               ? hx_offload_load(engine->offload, engine->placement.addresses, &engine->plan)
               : HX_OK;
}

hx_status hx_engine_create(const hx_engine_args *args, hx_engine **engine) {
    hx_memory_plan plan;
    HX_REQUIRE(engine, "hx_engine_create needs somewhere to put the engine");
    *engine = NULL;
    HX_TRY(hx_plan_memory(args, &plan));

    hx_engine *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    settle(created, &plan.args, &plan.info);
    created->launcher.workspace_limit = (size_t)plan.workspace_limit;
    const hx_status status = build(created, &plan);
    if (status != HX_OK) {
        hx_engine_destroy(created);
        return status;
    }
    *engine = created;
    return HX_OK;
}

void hx_engine_destroy(hx_engine *engine) {
    if (!engine) {
        return;
    }
    hx_launcher_free(&engine->launcher);
    hx_offload_destroy(engine->offload);
    hx_placement_free(&engine->placement, engine->model, engine->queue);
    hx_pages_free(&engine->pages);
    hx_free(engine->queue, engine->device.memory);
    if (engine->host.memory) {
        hx_free_pinned(engine->queue, engine->host.memory);
    }
    free(engine->feeds);
    free(engine->is_fed);
    free(engine->outputs);
    free(engine);
}

hx_status hx_engine_describe(const hx_engine *engine, hx_engine_info *info) {
    HX_REQUIRE(engine, "the engine is NULL");
    return hx_write_result(info, &engine->plan, sizeof engine->plan, "hx_engine_info");
}
