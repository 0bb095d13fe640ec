#include "scheduler/runner.h"

#include "base/status.h"

hx_status hx_runner_of(hx_engine *engine, const hx_model *model, hx_runner *runner) {
    hx_model_info shape = {.size = sizeof shape};
    hx_engine_info plan = {.size = sizeof plan};
    HX_TRY(hx_model_describe(model, &shape));
    HX_TRY(hx_engine_describe(engine, &plan));
    HX_REQUIRE(plan.cache_tokens >= plan.context, "the cache must hold at least one full context");
    *runner = (hx_runner){
        .engine = engine,
        .model = model,
        .sequences = plan.sequences,
        .context = plan.context,
        .batch = plan.batch,
        .rewinds = !shape.window && !shape.recurrent,
        .reusable = hx_sequence_reusable,
        .copy = hx_sequence_copy,
        .room = hx_cache_room,
        .cost = hx_sequence_cost,
        .step = hx_engine_step,
        .is_end = hx_token_is_end,
    };
    return HX_OK;
}
