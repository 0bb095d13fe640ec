/* The SwiGLU feed-forward block, alone or as a routed mixture of experts. */
#include "model/blocks.h"

enum { MAX_EXPERTS = 1 << 14 };

void hx_read_feed_forward_keys(hx_loader *loader) {
    hx_key_check(loader, hx_key_int(loader, "expert_count", 0, 0, MAX_EXPERTS) == 0, "expert_count",
                 "must be 0 in this architecture");
    loader->model->info.hidden_width =
        hx_key_int(loader, "feed_forward_length", HX_NO_DEFAULT, 1, HX_MAX_WIDTH);
}

void hx_read_expert_keys(hx_loader *loader) {
    hx_model_info *info = &loader->model->info;
    info->experts = hx_key_int(loader, "expert_count", HX_NO_DEFAULT, 1, MAX_EXPERTS);
    info->experts_used = hx_key_int(loader, "expert_used_count", HX_NO_DEFAULT, 1, info->experts);
    info->hidden_width = hx_key_int(loader, "expert_feed_forward_length", 0, 0, HX_MAX_WIDTH);
    if (info->hidden_width == 0) {
        info->hidden_width =
            hx_key_int(loader, "feed_forward_length", HX_NO_DEFAULT, 1, HX_MAX_WIDTH);
    }
    loader->model->renormalizes_experts = hx_key_int(loader, "expert_weights_norm", 1, 0, 1);
}

void hx_load_feed_forward(hx_loader *loader, hx_feed_forward_block *block) {
    const hx_extent width = hx_model_width(loader);
    const hx_extent hidden = {loader->model->info.hidden_width, "feed_forward_length"};
    block->norm = hx_load_vector(loader, "ffn_norm", width);
    block->gate = hx_load_linear(loader, "ffn_gate", width, hidden);
    block->up = hx_load_linear(loader, "ffn_up", width, hidden);
    block->down = hx_load_linear(loader, "ffn_down", hidden, width);
}

void hx_load_experts(hx_loader *loader, hx_feed_forward_block *block) {
    const hx_model_info *info = &loader->model->info;
    const hx_extent width = hx_model_width(loader);
    const hx_extent experts = {info->experts, "expert_count"};
    const hx_extent hidden = {info->hidden_width,
                              "expert_feed_forward_length (by default feed_forward_length)"};
    block->norm = hx_load_vector(loader, "ffn_norm", width);
    block->router = hx_load_linear(loader, "ffn_gate_inp", width, experts);
    block->gate = hx_load_expert_linear(loader, "ffn_gate", width, hidden);
    block->up = hx_load_expert_linear(loader, "ffn_up", width, hidden);
    block->down = hx_load_expert_linear(loader, "ffn_down", hidden, width);
}

/* Without `expert_ids` and `slot_weights`, this is the dense block. */
static void swiglu(hx_pass *pass, const hx_feed_forward_block *block, const int32_t *expert_ids,
                   const float *slot_weights) {
    const hx_model_info *info = &pass->model->info;
    const int64_t experts = expert_ids ? info->experts : 1;
    const int64_t top_k = expert_ids ? info->experts_used : 1;
    const double share = hx_expert_share(info, pass->rows);
    hx_profile_mark(pass->profile, "gate and up",
                    share * (hx_linear_bytes(block->gate) + hx_linear_bytes(block->up)));
    HX_RUN(pass, hx_matmul,
           {
               .weights = {hx_linear_view(pass, block->gate), hx_linear_view(pass, block->up)},
               .activation = HX_ACTIVATION_SILU,
               .columns = info->width,
               .experts = experts,
               .tokens = pass->rows,
               .input = hx_rows(pass->residual),
               .input_norm = hx_norm_view(pass, block->norm),
               .expert_ids = expert_ids,
               .top_k = top_k,
               .output = hx_rows(pass->activations.hidden),
           });
    hx_profile_mark(pass->profile, "down", share * hx_linear_bytes(block->down));
    HX_RUN(pass, hx_matmul,
           {
               .weights = {hx_linear_view(pass, block->down)},
               .columns = block->down.weight->columns,
               .experts = experts,
               .tokens = pass->rows,
               .input = hx_rows(pass->activations.hidden),
               .input_per_slot = expert_ids != NULL,
               .expert_ids = expert_ids,
               .top_k = top_k,
               .slot_weights = slot_weights,
               .output = hx_rows(pass->residual),
               .output_scale = pass->model->scales.residual,
               .accumulate = true,
           });
}

void hx_gated_feed_forward(hx_pass *pass, const hx_feed_forward_block *block) {
    swiglu(pass, block, NULL, NULL);
}

void hx_mixture_of_experts(hx_pass *pass, const hx_feed_forward_block *block) {
    const hx_model *model = pass->model;
    const hx_activations *buffers = &pass->activations;
    hx_profile_mark(pass->profile, "router", hx_linear_bytes(block->router));
    HX_RUN(pass, hx_matmul,
           {
               .weights = {hx_linear_view(pass, block->router)},
               .columns = model->info.width,
               .tokens = pass->rows,
               .input = hx_rows(pass->residual),
               .input_norm = hx_norm_view(pass, block->norm),
               .output = hx_rows(buffers->router_logits),
           });
    hx_profile_mark(pass->profile, "route", 0);
    HX_RUN(pass, hx_route,
           {
               .logits = buffers->router_logits,
               .tokens = pass->rows,
               .experts = model->info.experts,
               .top_k = model->info.experts_used,
               .scoring = HX_SCORING_SOFTMAX,
               .renormalize = model->renormalizes_experts,
               .expert_ids = buffers->expert_ids,
               .slot_weights = buffers->slot_weights,
           });
    swiglu(pass, block, buffers->expert_ids, buffers->slot_weights);
}
