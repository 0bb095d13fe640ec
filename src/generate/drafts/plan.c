#include "generate/drafts/plan.h"

#include <inttypes.h>

#include "generate/drafts/draft_model.h"
#include "model/head.h"

enum {
    USUAL_DRAFTS = 15,
    USUAL_BUDGET = 48,
    /* Each draft takes a recurrent state, of 60 MiB in a large model. */
    RECURRENT_DRAFTS = 7,
    RECURRENT_BUDGET = 16,

    LONGEST_DRAFTED_CONTEXT = 32768,
};

static hx_status choose_head(const hx_generator_args *args, const hx_model *model,
                             hx_draft_plan *drafts) {
    const hx_model *holder = args->draft_model ? args->draft_model : model;
    HX_REQUIRE(holder->head_failure.status == HX_OK,
               "`draft` is mtp, but the head can't be used: %s", holder->head_failure.message);
    HX_REQUIRE(holder->head, "`draft` is mtp, but %s has no multi-token prediction head",
               args->draft_model ? "`draft_model`" : "the model");
    drafts->kind = HX_DRAFT_MTP;
    drafts->head = holder->head;
    return hx_check_head(model, drafts->head);
}

static hx_status choose_kind(const hx_generator_args *args, const hx_model *model,
                             hx_draft_plan *drafts) {
    const hx_model *other = args->draft_model;
    const bool is_open = args->draft == HX_DRAFT_AUTO;
    drafts->kind = is_open ? HX_DRAFT_LOOKUP : args->draft;
    drafts->looks_up = drafts->kind == HX_DRAFT_LOOKUP;
    HX_REQUIRE(other || args->draft != HX_DRAFT_MODEL,
               "`draft` is model, which needs `draft_model`");
    HX_REQUIRE(!other || (args->draft != HX_DRAFT_NONE && args->draft != HX_DRAFT_LOOKUP),
               "`draft_model` needs a `draft` of auto, mtp or model");
    if (args->draft == HX_DRAFT_MTP || (other && hx_holds_only_head(other))) {
        return choose_head(args, model, drafts);
    }
    if (other) {
        drafts->kind = HX_DRAFT_MODEL;
        return hx_check_draft_model(model, other);
    }
    return is_open && model->head ? choose_head(args, model, drafts) : HX_OK;
}

static hx_status plan_one_sequence(hx_engine_args engine, const hx_ranks *ranks,
                                   const hx_draft_plan *drafts, hx_memory_plan *plan) {
    engine.sequences = 1;
    engine.cache_tokens = 0;
    engine.draft_tokens = drafts->budget;
    return hx_plan_memory(&engine, (hx_engine_extras){.head = drafts->head, .ranks = ranks}, plan);
}

/* Drafts that nobody asked for must not cost the engine its context or its experts' room. */
static hx_status shrink_to_fit(const hx_engine_args *engine, const hx_ranks *ranks,
                               hx_draft_plan *drafts) {
    hx_memory_plan bare;
    hx_memory_plan plan;
    HX_TRY(plan_one_sequence(*engine, ranks, &(hx_draft_plan){0}, &bare));
    while (drafts->budget > 0) {
        HX_TRY(plan_one_sequence(*engine, ranks, drafts, &plan));
        if (plan.info.context == bare.info.context && hx_plan_is_as_fast(&plan, &bare.info)) {
            return HX_OK;
        }
        const bool drops_head = drafts->head && drafts->budget < RECURRENT_DRAFTS;
        drafts->kind = drops_head ? HX_DRAFT_LOOKUP : drafts->kind;
        drafts->head = drops_head ? NULL : drafts->head;
        drafts->budget = drops_head ? drafts->most : drafts->budget / 2;
    }
    *drafts = (hx_draft_plan){.kind = HX_DRAFT_NONE};
    return HX_OK;
}

hx_status hx_plan_drafts(const hx_generator_args *args, const hx_engine_args *engine,
                         const hx_ranks *ranks, int64_t parallel, hx_draft_plan *drafts) {
    bool uses_gpu = false;
    HX_TRY(hx_will_use_gpu(engine, ranks, &uses_gpu));
    HX_REQUIRE(args->draft >= HX_DRAFT_AUTO && args->draft <= HX_DRAFT_MODEL,
               "`draft` is %d, which is no kind of draft", (int)args->draft);
    HX_REQUIRE(args->draft_tokens >= 0 && args->draft_tokens <= HX_MAX_DRAFTS,
               "`draft_tokens` is %" PRId64 "; it must be from 0 to %d", args->draft_tokens,
               HX_MAX_DRAFTS);
    const bool is_recurrent = engine->model->info.recurrent;
    const int64_t usual = is_recurrent ? RECURRENT_DRAFTS : USUAL_DRAFTS;
    *drafts = (hx_draft_plan){
        .most = args->draft_tokens ? args->draft_tokens : usual,
        .is_fixed = args->draft_tokens > 0 && args->draft != HX_DRAFT_AUTO,
        /* Where a token's bits depend on its step, the clock would make one seed give two texts.
         * A server's steps depend on it in any case. */
        .follows_clock = !uses_gpu || engine->exact || args->for_server,
    };
    HX_TRY(choose_kind(args, engine->model, drafts));
    const int64_t shared = hx_max(is_recurrent ? RECURRENT_BUDGET : USUAL_BUDGET, drafts->most);
    drafts->most = drafts->kind == HX_DRAFT_NONE ? 0 : drafts->most;
    drafts->budget = hx_min(parallel * drafts->most, shared);
    const bool may_shrink = args->draft == HX_DRAFT_AUTO && drafts->kind != HX_DRAFT_MODEL;
    return may_shrink && uses_gpu ? shrink_to_fit(engine, ranks, drafts) : HX_OK;
}

hx_status hx_plan_draft_engine(const hx_model *draft_model, const hx_memory_plan *target,
                               int64_t parallel, hx_memory_plan *plan) {
    const int64_t texts = hx_min(parallel, HX_MOST_DRAFTED_TEXTS);
    const int64_t context = hx_min(target->info.context, LONGEST_DRAFTED_CONTEXT);
    const hx_engine_args args = {
        .size = sizeof args,
        .model = draft_model,
        .queue = target->args.queue,
        .sequences = 2 * texts,
        .context = context,
        .cache_tokens = hx_min(texts, 2) * context + texts * HX_DRAFT_SPARE_TOKENS,
        .batch = HX_DRAFT_MODEL_BATCH,
        .no_graphs = target->args.no_graphs,
        .experts = HX_EXPERTS_GPU,
    };
    return hx_plan_memory(&args, (hx_engine_extras){0}, plan);
}
