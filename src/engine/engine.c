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
               : HX_ERROR_MEMORY;
}

static hx_status prepare_file(hx_stage *stage, const hx_memory_plan *plan) {
    const int64_t disk_bytes = plan->info.disk_bytes;
    if (hx_queue_is_gpu(stage->queue)) {
        return HX_OK;
    }
    if (!plan->info.paged) {
        hx_gguf_want_huge_pages(stage->model->file);
    }
    return disk_bytes > 0
               ? hx_disk_create(stage->model, disk_bytes, plan->args.ram > 0, &stage->disk)
               : HX_OK;
}

static hx_status place_all_but_experts_in_ram(hx_engine *engine, const hx_memory_plan *plan) {
    const bool offloads = plan->info.ram_experts > 0;
    hx_stage *stage = &engine->stage;
    HX_TRY(allocate_step(&engine->step, &engine->plan));
    HX_TRY(hx_stage_allocate(stage, &engine->plan));
    HX_TRY(hx_pages_init(&engine->pages, &stage->model->info, &engine->plan));
    HX_TRY(offloads ? hx_offload_create(&plan->args, &plan->offload, &stage->offload) : HX_OK);
    HX_TRY(prepare_file(stage, plan));
    HX_TRY(stage->head.model
               ? hx_place_weights(&stage->head.placement, stage->head.model, stage->queue, false)
               : HX_OK);
    return hx_place_weights(&stage->placement, stage->model, stage->queue, offloads);
}

/* The weights come last, since only they take long: a shortage shows before the wait. Without a cap
 * the device has the last word, since the plan's reserve is an estimate. */
static hx_status load(hx_engine *engine, const hx_memory_plan *plan) {
    hx_stage *stage = &engine->stage;
    if (plan->args.gpu_memory > 0 && plan->info.spare_bytes < 0) {
        return hx_report_shortage(plan);
    }
    const hx_status status = place_all_but_experts_in_ram(engine, plan);
    if (status == HX_ERROR_MEMORY) {
        return plan->info.spare_bytes < 0
                   ? hx_report_shortage(plan)
                   : HX_FAIL(status, "%s; use a smaller `context` or `batch`", hx_last_error());
    }
    HX_TRY(status);
    stage->head.trunk = hx_stage_pass(stage, &(hx_batch_shape){0});
    return stage->offload
               ? hx_offload_load(stage->offload, stage->placement.addresses, &engine->plan)
               : HX_OK;
}

hx_status hx_engine_build(const hx_memory_plan *plan, hx_engine **engine) {
    hx_engine *created = calloc(1, sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    created->plan = plan->info;
    created->no_graphs = plan->args.no_graphs;
    created->launcher.queue = plan->args.queue;
    created->launcher.workspace_limit = (size_t)plan->workspace_limit;
    hx_stage_init(&created->stage, &plan->args, plan->extras.head, &plan->info);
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
    if (engine->step.is_pending) {
        hx_queue_wait(engine->stage.queue);
    }
    hx_launcher_free(&engine->launcher);
    hx_stage_free(&engine->stage);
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
    return hx_write_result(info, &engine->plan, sizeof engine->plan, "hx_engine_info");
}

void hx_engine_set_profile(hx_engine *engine, hx_profile *profile) {
    engine->stage.profile = profile;
    hx_launcher_drop_graphs(&engine->launcher);
}
