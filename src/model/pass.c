/* What the passes of all architectures share: their buffers, the embedding and the logits. */
#include <math.h>
#include <stdlib.h>

#include "model/blocks.h"

double hx_expert_share(const hx_model_info *info, int64_t tokens) {
    const double chance = info->experts ? (double)info->experts_used / (double)info->experts : 1;
    return 1 - pow(1 - chance, (double)tokens);
}

hx_status hx_check_cancelled(const atomic_bool *cancelled) {
    return atomic_load(cancelled) ? HX_FAIL(HX_ERROR_CANCELLED, "the step was cancelled") : HX_OK;
}

hx_sub_batch hx_sub_batch_at(const hx_batch_shape *shape, int index) {
    return hx_is_mixed(shape) ? shape->phases[index]
                              : (hx_sub_batch){.tokens = shape->tokens,
                                               .sequences = shape->sequences,
                                               .max_queries = shape->max_queries,
                                               .max_keys = shape->max_keys,
                                               .has_drafts = shape->has_drafts};
}

int64_t hx_feed_forward_rows(const hx_model *model, const hx_batch_shape *shape, int64_t layer) {
    const bool is_convolved = model->depth.groups > 0; /* which needs every token's result */
    const bool narrows = layer == model->info.layers - 1 && !shape->keeps_rows && !is_convolved;
    return narrows ? shape->outputs : shape->tokens;
}

static int64_t head_id_count(const hx_model *model, const hx_engine_info *plan) {
    return model->latent.kv_rank > 0 ? plan->batch * model->info.heads : 0;
}

static hx_row_sizes larger_of(hx_row_sizes a, hx_row_sizes b) {
    return (hx_row_sizes){hx_max(a.qkv, b.qkv),
                          hx_max(a.absorbed, b.absorbed),
                          hx_max(a.attended, b.attended),
                          hx_max(a.intermediate, b.intermediate),
                          hx_max(a.branch, b.branch),
                          hx_max(a.block_table, b.block_table),
                          hx_max(a.depth_sums, b.depth_sums)};
}

hx_activations hx_lay_out_activations(const hx_model *model, const hx_model *head,
                                      const hx_engine_info *plan, hx_arena *arena) {
    const hx_model_info *info = &model->info;
    const hx_row_sizes widths = larger_of(model->row_sizes, (head ? head : model)->row_sizes);
    const int64_t rows = plan->batch;
    hx_activations taken;
    taken.residual = HX_ARENA_ARRAY(arena, float, rows * info->width);
    taken.output_residual = HX_ARENA_ARRAY(arena, float, rows * info->width);
    taken.qkv = HX_ARENA_ARRAY(arena, float, rows *widths.qkv);
    taken.absorbed = HX_ARENA_ARRAY(arena, float, rows *widths.absorbed);
    taken.attended = HX_ARENA_ARRAY(arena, float, rows *widths.attended);
    taken.hidden = HX_ARENA_ARRAY(arena, float, rows *widths.intermediate);
    taken.router_logits = HX_ARENA_ARRAY(arena, float, rows * info->experts);
    taken.expert_ids = HX_ARENA_ARRAY(arena, int32_t, rows * info->experts_used);
    taken.slot_weights = HX_ARENA_ARRAY(arena, float, rows * info->experts_used);
    taken.branches[0] = HX_ARENA_ARRAY(arena, float, rows *widths.branch);
    taken.branches[1] = HX_ARENA_ARRAY(arena, float, rows *widths.branch);
    taken.layer_inputs =
        HX_ARENA_ARRAY(arena, float, rows * info->layers * model->layer_embedding.size);
    taken.depth_sums = HX_ARENA_ARRAY(arena, float, rows *widths.depth_sums);
    taken.head_ids = HX_ARENA_ARRAY(arena, int32_t, head_id_count(model, plan));
    taken.expansion = hx_lay_out_expansion(model, plan->context, arena);
    const int64_t stream_values = rows * model->streams.count * info->width;
    taken.streams = HX_ARENA_ARRAY(arena, float, stream_values);
    taken.normalized_streams = HX_ARENA_ARRAY(arena, float, stream_values);
    taken.low = HX_ARENA_ARRAY(arena, float, hx_low_size(model) * rows);
    taken.mixed = stream_values > 0 ? HX_ARENA_ARRAY(arena, float, info->width *rows) : NULL;
    taken.block_table = HX_ARENA_ARRAY(arena, int32_t, widths.block_table * rows);
    taken.picked_key_counts = HX_ARENA_ARRAY(arena, int32_t, widths.block_table > 0 ? rows : 0);
    return taken;
}

hx_status hx_prepare_activations(const hx_model *model, const hx_engine_info *plan,
                                 const hx_activations *activations, hx_queue *queue) {
    const int64_t count = head_id_count(model, plan);
    if (count == 0) {
        return HX_OK;
    }
    int32_t *ids = malloc((size_t)count * sizeof *ids);
    if (!ids) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a list of heads");
    }
    for (int64_t i = 0; i < count; i++) {
        ids[i] = (int32_t)(i % model->info.heads);
    }
    hx_status status = hx_copy(queue, activations->head_ids, ids, (size_t)count * sizeof *ids);
    status = status == HX_OK ? hx_queue_wait(queue) : status;
    free(ids);
    return status;
}

static float *final_residual(const hx_pass *pass) {
    const bool all = pass->shape.outputs == pass->shape.tokens;
    return all ? pass->activations.residual : pass->activations.output_residual;
}

void hx_pick_outputs(hx_pass *pass, const float *source, int64_t columns, float *target) {
    HX_RUN(pass, hx_gather,
           {
               .table = {.data = source, .type = HX_F32, .rows = pass->shape.tokens},
               .columns = columns,
               .row_ids = pass->batch.output_rows,
               .count = pass->shape.outputs,
               .output = hx_rows(target),
           });
}

void hx_copy_rows(hx_pass *pass, const float *source, int64_t rows, int64_t columns,
                  float *target) {
    HX_RUN(pass, hx_gather,
           {
               .table = {.data = source, .type = HX_F32, .rows = rows},
               .columns = columns,
               .count = rows,
               .output = hx_rows(target),
           });
}

void hx_keep_only_outputs(hx_pass *pass) {
    if (pass->residual != final_residual(pass)) {
        hx_pick_outputs(pass, pass->residual, pass->model->info.width, final_residual(pass));
        pass->residual = final_residual(pass);
        pass->rows = pass->shape.outputs;
    }
}

void hx_embed(hx_pass *pass, hx_matrix output) {
    const hx_pass *owner = pass->trunk ? pass->trunk : pass;
    hx_profile_mark(pass->profile, "embedding", 0);
    HX_RUN(pass, hx_gather,
           {
               .table = hx_linear_view(owner, (hx_linear){.weight = owner->model->embedding}),
               .columns = owner->model->info.width,
               .row_ids = pass->batch.tokens,
               .count = pass->shape.tokens,
               .output = output,
               .scale = owner->model->scales.embedding,
           });
}

static void start_with_all_rows(hx_pass *pass) {
    pass->residual = pass->activations.residual;
    pass->rows = pass->shape.tokens;
}

hx_status hx_model_embed(hx_pass *pass) {
    start_with_all_rows(pass);
    hx_embed(pass, hx_rows(pass->residual));
    if (pass->model->layer_embedding.table) {
        hx_embed_for_layers(pass);
    }
    return pass->status;
}

hx_status hx_model_layers(hx_pass *pass, int64_t first, int64_t end) {
    const hx_model *model = pass->model;
    start_with_all_rows(pass);
    for (pass->layer = first; pass->status == HX_OK && pass->layer < end; pass->layer++) {
        pass->status = hx_check_cancelled(pass->cancelled);
        model->architecture->run_layer(pass, &model->layers[pass->layer]);
    }
    if (end == model->info.layers) {
        hx_keep_only_outputs(pass);
    }
    return pass->status;
}

hx_status hx_model_forward(hx_pass *pass) {
    const hx_model *model = pass->model;
    pass->status = HX_OK;
    HX_TRY(model->layers_before == 0 ? hx_model_embed(pass) : HX_OK);
    return hx_model_layers(pass, model->layers_before, hx_end_layer(model));
}

static hx_norm output_norm_of(const hx_pass *pass) {
    const hx_pass *owner = pass->model->output_norm || !pass->trunk ? pass : pass->trunk;
    return hx_norm_view(owner, owner->model->output_norm);
}

hx_status hx_model_logits(hx_pass *pass, int64_t first, int64_t count, float *logits) {
    const hx_pass *owner = pass->model->output.weight ? pass : pass->trunk;
    const hx_model *model = owner->model;
    hx_profile_mark(pass->profile, "logits", hx_linear_bytes(model->output));
    hx_multiply(pass, (hx_matmul_args){
                          HX_PART(0, owner, model->output),
                          .columns = model->info.width,
                          .tokens = count,
                          .input = hx_rows(final_residual(pass) + first * model->info.width),
                          .input_norm = output_norm_of(pass),
                          .output = hx_rows(logits),
                          .output_scale = model->scales.logits,
                      });
    if (model->scales.logit_cap != 0) {
        HX_RUN(pass, hx_elementwise,
               {
                   .tokens = count,
                   .head_size = model->info.vocabulary,
                   .values = hx_heads(logits, model->info.vocabulary, 0),
                   .soft_cap = model->scales.logit_cap,
               });
    }
    return pass->status;
}

hx_status hx_model_hidden_states(hx_pass *pass, int64_t first, int64_t count, float *states) {
    const hx_model *model = pass->model;
    if (model->streams.count > 0) { /* their last mixer has normalized them */
        hx_copy_rows(pass, final_residual(pass) + first * model->info.width, count,
                     model->info.width, states);
        return pass->status;
    }
    HX_RUN(pass, hx_add_norm,
           {
               .rows = count,
               .columns = model->info.width,
               .input = hx_rows(final_residual(pass) + first * model->info.width),
               .norm = output_norm_of(pass),
               .output = hx_rows(states),
           });
    return pass->status;
}

hx_status hx_model_states(hx_pass *pass, int64_t count, float *states) {
    if (pass->model->streams.count == 0) {
        return hx_model_hidden_states(pass, 0, count, states);
    }
    hx_copy_rows(pass, pass->activations.streams, count, hx_state_size(pass->model), states);
    return pass->status;
}
