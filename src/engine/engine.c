/* The life of an engine. */
#include "engine/engine.h"

#include <stdlib.h>

#include "engine/state.h"

static hx_status allocate_step(hx_step *step, const hx_engine_info *plan) {
    step->feeds = calloc((size_t)plan->sequences, sizeof *step->feeds);
    step->is_fed = calloc((size_t)plan->sequences, sizeof *step->is_fed);
    step->outputs = calloc((size_t)plan->batch, sizeof *step->outputs);
    step->states = calloc((size_t)plan->sequences, sizeof *step->states);
    step->head_feeds = calloc((size_t)plan->sequences, sizeof *step->head_feeds);
    return step->feeds && step->is_fed && step->outputs && step->states && step->head_feeds
               ? HX_OK
               : HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
}

static hx_status load(hx_engine *engine, const hx_memory_plan *plan) {
    HX_TRY(allocate_step(&engine->step, &engine->plan));
    HX_TRY(hx_pages_init(&engine->pages, &engine->model->info, &engine->plan));
    HX_TRY(hx_ngram_reader_init(&engine->ngrams, &plan->args, engine->plan.batch));
    HX_TRY(hx_pipeline_init(&engine->pipeline, plan, &engine->plan));
    engine->last = hx_last_stage(&engine->pipeline);
    return HX_OK;
}

hx_status hx_engine_build(const hx_memory_plan *plan, hx_engine **engine) {
    hx_engine *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    created->plan = plan->info;
    created->model = plan->args.model;
    created->has_gpu = hx_plan_has_gpu(plan);
    const hx_status status = load(created, plan);
    if (status != HX_OK) {
        hx_engine_destroy(created);
        return status;
    }
    *engine = created;
    return HX_OK;
}

hx_status hx_engine_create(const hx_engine_args *args, hx_engine **engine) {
    hx_memory_plan plan;
    HX_REQUIRE(engine, "hx_engine_create needs somewhere to put the engine");
    *engine = NULL;
    HX_TRY(hx_plan_memory(args, (hx_engine_extras){0}, &plan));
    return hx_engine_build(&plan, engine);
}

void hx_engine_destroy(hx_engine *engine) {
    if (!engine) {
        return;
    }
    hx_pipeline_free(&engine->pipeline);
    hx_ngram_reader_free(&engine->ngrams);
    hx_pages_free(&engine->pages);
    free(engine->step.feeds);
    free(engine->step.is_fed);
    free(engine->step.outputs);
    free(engine->step.states);
    free(engine->step.head_feeds);
    free(engine);
}

hx_status hx_engine_describe(const hx_engine *engine, hx_engine_info *info) {
    HX_REQUIRE(engine, "the engine is NULL");
    hx_engine_info own = engine->plan;
    for (const hx_stage *stage = engine->pipeline.stages; stage <= engine->last; stage++) {
        own.picks += stage->plan.picks;
        own.hits += stage->plan.hits;
    }
    return hx_write_result(info, &own, sizeof own, "hx_engine_info");
}

hx_status hx_engine_drain(hx_engine *engine) {
    return hx_pipeline_drain(&engine->pipeline);
}

void hx_engine_set_profile(hx_engine *engine, hx_profile *profile) {
    engine->last->profile = profile;
    hx_launcher_drop_graphs(&engine->last->launcher);
}
