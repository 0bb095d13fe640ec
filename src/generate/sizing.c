#include "generate/sizing.h"

#include <inttypes.h>

#include "kernel/device.h"

enum {
    USUAL_PARALLEL = 8,
    SERVER_PARALLEL = 32,
    MOST_PARALLEL = 1024,

    /* Spare sequences hold the prefix cache. A model that can't go back needs two for a chat. */
    SPARES_PER_REQUEST = 2,
    SERVER_SPARES = 96,

    USUAL_CACHE_TOKENS = 16384,
    SERVER_CPU_CONTEXTS = 4, /* on the CPU the cache is RAM that others want too */

    CPU_CHUNK = 64,
    GPU_CHUNK = 512,
    GPU_CHUNK_PER_REQUEST = 8,

    /* A step that streams weights takes as long as its uploads, so a smaller one is no quicker. */
    STREAMED_CHUNK = 1024,
};

/* What the caller left open, from the least that would do to what would be nice. */
typedef struct range {
    int64_t least;
    int64_t wished;
} range;

static range sequences_for(const hx_generator_args *args, const hx_engine_args *engine,
                           int64_t parallel) {
    if (engine->sequences > 0) {
        return (range){engine->sequences, engine->sequences};
    }
    return (range){hx_max(args->parallel, 1) + SPARES_PER_REQUEST,
                   parallel + (args->for_server ? SERVER_SPARES : SPARES_PER_REQUEST * parallel)};
}

static range cache_tokens_for(const hx_generator_args *args, const hx_engine_args *engine,
                              int64_t parallel) {
    const int64_t context = engine->context;
    if (engine->cache_tokens > 0) {
        return (range){engine->cache_tokens, engine->cache_tokens};
    }
    if (args->for_server) {
        const int64_t contexts = hx_queue_is_gpu(engine->queue) ? parallel : SERVER_CPU_CONTEXTS;
        return (range){context,
                       hx_min(hx_max(contexts * context, USUAL_CACHE_TOKENS), HX_MAX_CACHE_TOKENS)};
    }
    /* Each spare sequence may have a last page of its own. */
    const int64_t shared = hx_max(context, hx_min(parallel * context, USUAL_CACHE_TOKENS));
    return (range){context, shared + (engine->sequences - 1) * HX_PAGE_TOKENS};
}

static bool fits(const hx_memory_plan *plan, const hx_engine_info *least) {
    const hx_engine_info *info = &plan->info;
    if (!hx_plan_has_gpu(plan)) {
        return info->cache_bytes <= (plan->available - info->weight_bytes - info->buffer_bytes) / 2;
    }
    return hx_plan_is_as_fast(plan, least);
}

static bool is_all_in_vram(const hx_memory_plan *plan) {
    return hx_plan_has_gpu(plan) && hx_is_all_in_vram(&plan->info);
}

/* Shrinks whichever takes more, the sequences' own states or the shared pages, until they fit or
 * are at their least. The context grows with the cache, up to `most_context`. */
static hx_status shrink_to_fit(hx_engine_args args, int64_t least_sequences, int64_t least_tokens,
                               int64_t most_context, hx_memory_plan *plan) {
    hx_engine_args smallest = args;
    smallest.sequences = least_sequences;
    smallest.cache_tokens = least_tokens;
    HX_TRY(hx_plan_memory(&smallest, plan->extras, plan));
    const hx_memory_plan least = *plan;
    while (args.sequences > least_sequences || args.cache_tokens > least_tokens) {
        args.context = hx_min(most_context, args.cache_tokens);
        const hx_status status = hx_plan_memory(&args, plan->extras, plan);
        HX_TRY(status == HX_ERROR_MEMORY ? HX_OK : status); /* it may pass the cap on RAM */
        const hx_engine_info *info = &plan->info;
        if (status == HX_OK && fits(plan, &least.info)) {
            return HX_OK;
        }
        const bool states_take_more =
            2 * info->sequences * info->sequence_bytes > info->cache_bytes;
        if (args.sequences > least_sequences &&
            (args.cache_tokens == least_tokens || states_take_more)) {
            args.sequences = hx_max(args.sequences * 7 / 8, least_sequences);
        } else {
            args.cache_tokens = hx_max(args.cache_tokens * 7 / 8, least_tokens);
        }
    }
    *plan = least;
    return HX_OK;
}

/* The usual context is what one sequence alone would get. */
static hx_status settle_context(const hx_generator_args *args, hx_engine_args *engine,
                                int64_t *most, hx_memory_plan *alone) {
    hx_engine_args one = *engine;
    one.sequences = 1;
    one.cache_tokens = 0;
    HX_TRY(hx_plan_memory(&one, alone->extras, alone));
    *most = alone->info.context;
    if (engine->context == 0) {
        *most = args->for_server ? hx_min(engine->model->info.context, HX_MAX_CONTEXT) : *most;
        *most = engine->cache_tokens > 0 ? hx_min(*most, engine->cache_tokens) : *most;
    }
    engine->context = engine->cache_tokens > 0 ? *most : alone->info.context;
    HX_REQUIRE(engine->cache_tokens == 0 || engine->cache_tokens >= engine->context,
               "`cache_tokens` must be at least `context`, so that one request always fits");
    return HX_OK;
}

/* `plan` comes with its extras. */
static hx_status plan_engine(const hx_generator_args *args, hx_engine_args engine, int64_t parallel,
                             hx_memory_plan *plan) {
    int64_t most_context = 0;
    HX_TRY(settle_context(args, &engine, &most_context, plan));
    if (engine.sequences == 1 && engine.cache_tokens == 0 && engine.context == most_context) {
        return HX_OK;
    }
    const hx_memory_plan alone = *plan;
    const bool may_be_alone =
        !args->for_server && args->parallel + engine.sequences + engine.cache_tokens == 0;
    /* Batch invariance costs the CPU little, and no request then changes another's text. */
    engine.exact |= !hx_plan_has_gpu(&alone) && (parallel > 1 || args->for_server);
    const range sequences = sequences_for(args, &engine, parallel);
    engine.sequences = sequences.wished;
    const range tokens = cache_tokens_for(args, &engine, parallel);
    engine.cache_tokens = hx_max(tokens.wished, most_context);
    const bool has_states = plan->info.sequence_bytes > 0;
    HX_TRY(shrink_to_fit(engine, has_states ? sequences.least : sequences.wished, tokens.least,
                         most_context, plan));
    if (may_be_alone && is_all_in_vram(&alone) && !is_all_in_vram(plan)) {
        *plan = alone; /* spare sequences are not worth that */
    }
    return HX_OK;
}

/* The draft model's size follows from the first plan, and the second leaves room for it. */
static hx_status add_draft_model(const hx_generator_args *args, hx_engine_args engine,
                                 int64_t parallel, hx_generator_plan *plan) {
    const hx_engine_info *draft = &plan->draft_engine.info;
    HX_TRY(hx_plan_draft_engine(args->draft_model, &plan->engine, parallel, &plan->draft_engine));
    const int64_t bytes = draft->weight_bytes + draft->cache_bytes + draft->buffer_bytes;
    plan->engine.extras.other_bytes = bytes;
    HX_TRY(plan_engine(args, engine, parallel, &plan->engine));
    const hx_engine_info *info = &plan->engine.info;
    const int64_t spare = hx_queue_is_gpu(engine.queue)
                              ? info->spare_bytes
                              : plan->engine.available - info->weight_bytes;
    if (spare < 0) {
        return HX_FAIL(HX_ERROR_MEMORY,
                       "`draft_model` needs %" PRId64 " MiB, and the model leaves %" PRId64
                       " MiB; use a smaller one, or a smaller `context`",
                       bytes >> 20, hx_max(bytes + spare, 0) >> 20);
    }
    return HX_OK;
}

hx_status hx_plan_generator(const hx_generator_args *given, const hx_ranks *ranks,
                            hx_generator_plan *plan) {
    hx_generator_args args;
    hx_engine_args engine;
    HX_TRY(hx_read_args(&args, sizeof args, given, "hx_generator_args"));
    HX_TRY(hx_read_args(&engine, sizeof engine, args.engine, "hx_engine_args"));
    engine.size = sizeof engine;
    HX_REQUIRE(args.parallel >= 0 && args.parallel <= MOST_PARALLEL,
               "`parallel` is %" PRId64 "; it must be from 0 to %d", args.parallel, MOST_PARALLEL);
    HX_REQUIRE(args.chunk >= 0 && engine.sequences >= 0,
               "`chunk` and `sequences` must not be negative");
    const int64_t usual = args.for_server ? SERVER_PARALLEL : USUAL_PARALLEL;
    const int64_t parallel = args.parallel ? args.parallel : usual;
    const int64_t running = engine.sequences ? hx_min(parallel, engine.sequences) : parallel;
    *plan = (hx_generator_plan){.engine.extras.ranks = ranks, .chunk = args.chunk};
    HX_TRY(hx_plan_drafts(&args, &engine, ranks, running, &plan->drafts));
    engine.draft_tokens = plan->drafts.budget;
    plan->engine.extras.head = plan->drafts.head;
    HX_TRY(plan_engine(&args, engine, parallel, &plan->engine));
    HX_TRY(plan->drafts.kind == HX_DRAFT_MODEL ? add_draft_model(&args, engine, parallel, plan)
                                               : HX_OK);
    const bool leaves_spares = args.parallel == 0 && engine.sequences == 0;
    plan->parallel =
        hx_max(hx_min(parallel, plan->engine.info.sequences / (leaves_spares ? 2 : 1)), 1);
    return HX_OK;
}

hx_chunk_size hx_chunk_for(const hx_generator_plan *plan, const hx_engine_info *engine) {
    const bool cpu_prefills = !hx_plan_has_gpu(&plan->engine) ||
                              ((engine->ram_experts || engine->cpu_layers) && !engine->stream_from);
    if (plan->chunk || cpu_prefills) {
        return (hx_chunk_size){.tokens = plan->chunk ? plan->chunk : CPU_CHUNK};
    }
    if (engine->stream_from) {
        return (hx_chunk_size){.tokens = STREAMED_CHUNK};
    }
    return (hx_chunk_size){GPU_CHUNK, GPU_CHUNK_PER_REQUEST};
}
