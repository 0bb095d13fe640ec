#include "engine/microbatch.h"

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
    input.batch.prompt_starts = HX_ARENA_ARRAY(arena, int32_t, shape->sequences + 1);
    input.batch.key_counts = HX_ARENA_ARRAY(arena, int32_t, shape->sequences);
    input.batch.output_rows = HX_ARENA_ARRAY(arena, int32_t, shape->outputs);
    input.batch.pages = lay_out_page_map(shape, arena);
    if (model->info.window > 0) {
        input.batch.window_pages = lay_out_page_map(shape, arena);
    }
    if (model->info.recurrent) {
        input.batch.state_indices = HX_ARENA_ARRAY(arena, int32_t, shape->sequences);
    }
    input.batch.carried_rows = HX_ARENA_ARRAY(arena, int32_t, shape->sequences);
    input.batch.previous_rows = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
    if (model->info.recurrent && shape->has_drafts) {
        input.batch.checkpoint_indices = HX_ARENA_ARRAY(arena, int32_t, shape->tokens);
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
    /* These come last: they are large, and only what lies before them is cleared. */
    if (model->ngrams.tensor && !shape->is_for_head) {
        input.batch.ngram_embeddings =
            HX_ARENA_ARRAY(arena, float, shape->tokens * model->ngrams.embedding_size);
    }
    return input;
}

hx_batch_shape hx_largest_shape(const hx_engine_info *plan) {
    return (hx_batch_shape){
        .tokens = plan->batch,
        .sequences = plan->sequences,
        .max_keys = hx_round_up(plan->context, HX_PAGE_TOKENS),
        .outputs = plan->batch,
        .has_drafts = true,
    };
}

size_t hx_input_bytes(const hx_model *model, const hx_batch_shape *shape) {
    hx_arena arena = {0};
    hx_lay_out_input(model, shape, &arena);
    return arena.used;
}

static size_t input_offset(int64_t copies) {
    const size_t bytes = sizeof(hx_microbatch) + (size_t)copies * sizeof(hx_page_copy);
    return (size_t)hx_round_up((int64_t)bytes, sizeof(uint64_t));
}

hx_arena hx_input_of(const hx_microbatch *microbatch) {
    return (hx_arena){.base = (char *)microbatch + input_offset(microbatch->copy_count),
                      .capacity = SIZE_MAX};
}

size_t hx_microbatch_bytes(const hx_model *model, const hx_microbatch *microbatch) {
    return input_offset(microbatch->copy_count) + hx_input_bytes(model, &microbatch->shape);
}

size_t hx_largest_microbatch_bytes(const hx_model *model, const hx_engine_info *plan) {
    const hx_batch_shape largest = hx_largest_shape(plan);
    return input_offset(plan->sequences * HX_PAGE_KINDS) + hx_input_bytes(model, &largest);
}
