#include "generate/runner.h"

#include "text/tokenizer.h"

hx_runner hx_runner_of(hx_engine *engine, const hx_memory_plan *plan) {
    const hx_model_info *model = &plan->args.model->info;
    const int32_t *suppressed = NULL;
    return (hx_runner){
        .engine = engine,
        .sequences = plan->info.sequences,
        .context = plan->info.context,
        .batch = plan->info.batch,
        .hidden_size = model->width,
        .rewinds = !model->window && !model->recurrent,
        .suppresses_tokens = hx_tokenizer_suppressed(plan->args.model->tokenizer, &suppressed) > 0,
        .reusable = hx_sequence_reusable,
        .copy = hx_sequence_copy,
        .room = hx_cache_room,
        .cost = hx_sequence_cost,
    };
}
