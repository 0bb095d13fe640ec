/* Plans an engine's sizes, and builds it. */
#include <inttypes.h>
#include <stdlib.h>

#include "engine/state.h"

enum {
    CPU_BATCH = 512,
    GPU_BATCH = 4096,
    DEFAULT_CONTEXT = 32768,
    LEAST_DEFAULT_CONTEXT = 2048,
    LEAST_LOGIT_ROWS = 64,
    WORKSPACE_ALLOWANCE = 512 << 20,
    MAX_SEQUENCES = 4096,
    MAX_BATCH = 1 << 16,
    MAX_CONTEXT = 1 << 24,
    MAX_CACHE_TOKENS = 1 << 30,
};

/* ---- Layout --------------------------------------------------------------------------------- */

static hx_page_map lay_out_page_map(const hx_batch_shape *shape, hx_arena *arena) {
    hx_page_map map;
    map.slots = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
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
        input.batch.state_slots = HX_ARENA_ARRAY(arena, int32_t, shape->sequences);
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

/* ---- Planning ------------------------------------------------------------------------------- */

static hx_status check_count(int64_t value, int64_t most, const char *name) {
    HX_REQUIRE(value >= 0 && value <= most, "%s is %" PRId64 "; the limit is %" PRId64, name, value,
               most);
    return HX_OK;
}

static hx_status read_engine_args(const hx_engine_args *given, hx_engine_args *args) {
    HX_TRY(hx_read_args(args, sizeof *args, given, "hx_engine_args"));
    HX_REQUIRE(args->model && args->queue, "an engine needs a model and a queue");
    HX_TRY(check_count(args->sequences, MAX_SEQUENCES, "the number of sequences"));
    HX_TRY(check_count(args->context, MAX_CONTEXT, "the context"));
    HX_TRY(check_count(args->cache_tokens, MAX_CACHE_TOKENS, "the number of cached tokens"));
    HX_TRY(check_count(args->batch, MAX_BATCH, "the batch"));
    args->sequences = hx_max(args->sequences, 1);
    args->cache_type = args->cache_type == 0 ? HX_F16 : args->cache_type;
    if (args->batch == 0) {
        args->batch = args->queue->device == HX_DEVICE_CPU ? CPU_BATCH : GPU_BATCH;
    }
    return hx_check_cache_type(args->model, args->cache_type);
}

static hx_engine_info plan_for_context(const hx_engine_args *args, int64_t context) {
    const int64_t all_full = args->sequences * hx_round_up(context, HX_PAGE_TOKENS);
    const int64_t asked = hx_round_up(args->cache_tokens, HX_PAGE_TOKENS);
    hx_engine_info plan = {
        .sequences = args->sequences,
        .context = context,
        .cache_tokens = asked ? hx_min(asked, all_full) : all_full,
        .cache_type = args->cache_type,
        .batch = hx_min(args->batch, args->sequences * context),
        .weight_bytes = hx_weight_bytes(args->model),
    };
    for (hx_stock_kind kind = 0; kind < HX_STOCK_KINDS; kind++) {
        const hx_model_info *model = &args->model->info;
        const int64_t bytes = hx_page_bytes(args->model, plan.cache_type, kind);
        const int64_t pages = hx_stock_count(model, &plan, kind);
        plan.cache_bytes += hx_min(pages, hx_pages_for(MAX_CACHE_TOKENS)) * bytes;
        plan.sequence_bytes += hx_min(hx_stock_per_sequence(model, kind), pages) * bytes;
    }
    hx_arena buffers = {0};
    lay_out_exchange(args->model, &plan, &buffers);
    hx_lay_out_activations(args->model, &plan, &buffers);
    plan.buffer_bytes = (int64_t)buffers.used;
    return plan;
}

static int64_t total_bytes(const hx_engine_info *plan) {
    return plan->weight_bytes + plan->cache_bytes + plan->buffer_bytes;
}

static hx_status make_plan(const hx_engine_args *args, hx_engine_info *plan,
                           hx_queue_info *device) {
    *device = (hx_queue_info){.size = sizeof *device};
    HX_TRY(hx_queue_describe(args->queue, device));
    const int64_t usual = hx_min(args->model->info.context, DEFAULT_CONTEXT);
    *plan = plan_for_context(args, args->context ? args->context : usual);
    while (!args->context && plan->context / 2 >= LEAST_DEFAULT_CONTEXT &&
           total_bytes(plan) + WORKSPACE_ALLOWANCE > (int64_t)device->free_memory) {
        *plan = plan_for_context(args, plan->context / 2);
    }
    return check_count(plan->cache_tokens, MAX_CACHE_TOKENS, "sequences times context");
}

hx_status hx_engine_plan(const hx_engine_args *args, hx_engine_info *info) {
    hx_engine_args own;
    hx_engine_info plan;
    hx_queue_info device;
    HX_TRY(read_engine_args(args, &own));
    HX_TRY(make_plan(&own, &plan, &device));
    return hx_write_result(info, &plan, sizeof plan, "hx_engine_info");
}

/* ---- Building ------------------------------------------------------------------------------- */

static hx_status report_shortage(const hx_engine_info *plan, const hx_queue_info *device) {
    const bool hopeless =
        device->device != HX_DEVICE_CPU && plan->weight_bytes >= (int64_t)device->free_memory;
    return HX_FAIL(HX_ERROR_MEMORY,
                   "the model needs %" PRId64 " MiB (weights %" PRId64 ", cache %" PRId64
                   ", buffers %" PRId64 ") and %s has %" PRIu64 " MiB free; use %s",
                   total_bytes(plan) >> 20, plan->weight_bytes >> 20, plan->cache_bytes >> 20,
                   plan->buffer_bytes >> 20, device->name, device->free_memory >> 20,
                   hopeless ? "--device cpu, or a smaller quantization"
                            : "a smaller --ctx or --batch, or --kv q8_0");
}

static hx_status allocate_buffers(hx_engine *engine) {
    const hx_engine_info *plan = &engine->plan;
    hx_arena arena = {.capacity = (size_t)plan->buffer_bytes};
    void *memory = NULL;
    HX_TRY(hx_alloc(engine->queue, arena.capacity, &memory));
    arena.base = memory;
    engine->device = lay_out_exchange(engine->model, plan, &arena);
    hx_arena staging = {.capacity = arena.used};
    engine->activations = hx_lay_out_activations(engine->model, plan, &arena);
    HX_TRY(hx_prepare_activations(engine->model, plan, &engine->activations, engine->queue));

    HX_TRY(engine->queue->backend->device->alloc_staging(engine->queue, staging.capacity, &memory));
    staging.base = memory;
    engine->host = lay_out_exchange(engine->model, plan, &staging);

    engine->feeds = calloc((size_t)plan->sequences, sizeof *engine->feeds);
    engine->is_fed = calloc((size_t)plan->sequences, sizeof *engine->is_fed);
    engine->outputs = calloc((size_t)plan->batch, sizeof *engine->outputs);
    return engine->feeds && engine->is_fed && engine->outputs ? HX_OK : HX_ERROR_MEMORY;
}

/* The weights come last, since only they take long: a shortage shows before the wait. */
static hx_status build(hx_engine *engine) {
    const hx_engine_info *plan = &engine->plan;
    HX_TRY(allocate_buffers(engine));
    HX_TRY(hx_place_cache(&engine->placement, engine->model, engine->queue, plan));
    HX_TRY(hx_pages_init(&engine->pages, &engine->model->info, plan));
    return hx_place_weights(&engine->placement, engine->model, engine->queue);
}

hx_status hx_engine_create(const hx_engine_args *args, hx_engine **engine) {
    hx_engine_args own;
    hx_engine_info plan;
    hx_queue_info device;
    HX_REQUIRE(engine, "hx_engine_create needs somewhere to put the engine");
    *engine = NULL;
    HX_TRY(read_engine_args(args, &own));
    HX_TRY(make_plan(&own, &plan, &device));

    hx_engine *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    created->model = own.model;
    created->queue = created->launcher.queue = own.queue;
    created->plan = plan;
    created->no_graphs = own.no_graphs;
    created->exact = own.exact;
    created->logit_rows = logit_rows(&plan);
    const hx_status status = build(created);
    if (status != HX_OK) {
        hx_engine_destroy(created);
        return status == HX_ERROR_MEMORY ? report_shortage(&plan, &device) : status;
    }
    *engine = created;
    return HX_OK;
}

void hx_engine_destroy(hx_engine *engine) {
    if (!engine) {
        return;
    }
    hx_launcher_free(&engine->launcher);
    hx_placement_free(&engine->placement, engine->model, engine->queue);
    hx_pages_free(&engine->pages);
    hx_free(engine->queue, engine->device.memory);
    if (engine->host.memory) {
        engine->queue->backend->device->free_staging(engine->queue, engine->host.memory);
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
