/* The two ends of a pass, which all architectures share: the embedding and the logits. */
#include <math.h>

#include "model/blocks.h"

double hx_expert_share(const hx_model_info *info, int64_t tokens) {
    const double chance = info->experts ? (double)info->experts_used / (double)info->experts : 1;
    return 1 - pow(1 - chance, (double)tokens);
}

hx_activations hx_lay_out_activations(const hx_model *model, int64_t tokens, hx_arena *arena) {
    const hx_model_info *info = &model->info;
    const int64_t all_heads = info->heads + 2 * info->kv_heads;
    const int64_t slots = tokens * hx_max(info->experts_used, 1);
    hx_activations taken;
    taken.residual = HX_ARENA_ARRAY(arena, float, tokens * info->width);
    taken.output_residual = HX_ARENA_ARRAY(arena, float, tokens * info->width);
    taken.qkv = HX_ARENA_ARRAY(arena, float, tokens *all_heads * info->head_size);
    taken.attended = HX_ARENA_ARRAY(arena, float, tokens * info->heads * info->head_size);
    taken.hidden = HX_ARENA_ARRAY(arena, float, slots * info->hidden_width);
    taken.router_logits = HX_ARENA_ARRAY(arena, float, tokens * info->experts);
    taken.expert_ids = HX_ARENA_ARRAY(arena, int32_t, slots);
    taken.slot_weights = HX_ARENA_ARRAY(arena, float, slots);
    return taken;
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

void hx_keep_only_outputs(hx_pass *pass) {
    if (pass->residual != final_residual(pass)) {
        hx_pick_outputs(pass, pass->residual, pass->model->info.width, final_residual(pass));
        pass->residual = final_residual(pass);
        pass->rows = pass->shape.outputs;
    }
}

hx_status hx_model_forward(hx_pass *pass) {
    const hx_model *model = pass->model;
    pass->residual = pass->activations.residual;
    pass->rows = pass->shape.tokens;
    pass->status = HX_OK;
    hx_profile_mark(pass->profile, "embedding", 0);
    HX_RUN(pass, hx_gather,
           {
               .table = hx_linear_view(pass, (hx_linear){.weight = model->embedding}),
               .columns = model->info.width,
               .row_ids = pass->batch.tokens,
               .count = pass->rows,
               .output = hx_rows(pass->residual),
               .scale = model->scales.embedding,
           });
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        model->architecture->run_layer(pass, &model->layers[layer]);
    }
    hx_keep_only_outputs(pass);
    return pass->status;
}

hx_status hx_model_logits(hx_pass *pass, int64_t first, int64_t count, float *logits) {
    const hx_model *model = pass->model;
    hx_profile_mark(pass->profile, "logits", hx_linear_bytes(model->output));
    HX_RUN(pass, hx_matmul,
           {
               .weights = {hx_linear_view(pass, model->output)},
               .columns = model->info.width,
               .tokens = count,
               .input = hx_rows(final_residual(pass) + first * model->info.width),
               .input_norm = hx_norm_view(pass, model->output_norm),
               .output = hx_rows(logits),
               .output_scale = model->scales.logits,
           });
    return pass->status;
}
