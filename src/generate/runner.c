#include "generate/runner.h"

hx_runner hx_runner_of(hx_engine *engine, const hx_memory_plan *plan) {
    const hx_model_info *model = &plan->args.model->info;
    return (hx_runner){
        .engine = engine,
        .sequences = plan->info.sequences,
        .context = plan->info.context,
        .batch = plan->info.batch,
        .hidden_size = model->width,
        .rewinds = !model->window && !model->recurrent,
        .reusable = hx_sequence_reusable,
        .copy = hx_sequence_copy,
        .room = hx_cache_room,
        .cost = hx_sequence_cost,
    };
}
