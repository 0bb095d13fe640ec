/* The gated feed-forward block: dense, as a routed mixture of experts, or both side by side. */
#include <inttypes.h>

#include "model/blocks.h"

enum { MAX_EXPERTS = 1 << 14, MAX_RANKED_EXPERTS = 1024, MAX_GROUPS = 32 };

/* ---- Keys ----------------------------------------------------------------------------------- */

void hx_read_feed_forward_keys(hx_loader *loader) {
    hx_key_check(loader, hx_key_int(loader, "expert_count", 0, 0, MAX_EXPERTS) == 0, "expert_count",
                 "must be 0 in this architecture");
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
    loader->model->routing = (hx_route_args){
        .experts = info->experts,
        .top_k = info->experts_used,
        .renormalize = hx_key_int(loader, "expert_weights_norm", 1, 0, 1),
    };
}

static void read_groups(hx_loader *loader, hx_route_args *routing) {
    const int64_t groups = hx_key_int(loader, "expert_group_count", 0, 0, MAX_GROUPS);
    if (groups <= 1) {
        return;
    }
    const int64_t size = routing->experts / groups;
    hx_key_check(loader, size >= 2 && routing->experts % groups == 0, "expert_group_count",
                 "is %" PRId64 ", which does not divide expert_count into groups of two or more",
                 groups);
    routing->groups = groups;
    routing->groups_used = hx_key_int(loader, "expert_group_used_count", groups, 1, groups);
    hx_key_check(loader, routing->groups_used * size >= routing->top_k, "expert_group_used_count",
                 "leaves fewer experts than expert_used_count");
    routing->groups_by_best_two = routing->scoring == HX_SCORING_SIGMOID;
}

void hx_read_routing_keys(hx_loader *loader) {
    enum { UNSTATED, SOFTMAX, SIGMOID };
    hx_route_args *routing = &loader->model->routing;
    hx_key_check(loader, routing->experts <= MAX_RANKED_EXPERTS, "expert_count",
                 "is over %d, the limit of this architecture", MAX_RANKED_EXPERTS);
    /* Early files of GLM-4.7-Flash leave the function out, but only the sigmoid has a bias. */
    hx_loader last = *loader;
    last.layer = loader->model->info.layers - 1;
    const int64_t function = hx_key_int(loader, "expert_gating_func", UNSTATED, UNSTATED, SIGMOID);
    const bool is_sigmoid = function == SIGMOID ||
                            (function == UNSTATED && hx_peek_tensor(&last, "exp_probs_b", "bias"));
    routing->scoring = is_sigmoid ? HX_SCORING_SIGMOID : HX_SCORING_SOFTMAX;
    routing->renormalize = hx_key_int(loader, "expert_weights_norm", 0, 0, 1);
    routing->weight_scale = (float)hx_key_real(loader, "expert_weights_scale", 0, 0, 1e6);
    read_groups(loader, routing);
}

/* ---- Tensors -------------------------------------------------------------------------------- */

void hx_load_feed_forward(hx_loader *loader, hx_feed_forward_block *block, const char *norm) {
    hx_model *model = loader->model;
    const hx_extent width = hx_model_width(loader);
    const hx_extent hidden = {
        hx_layer_key_int(loader, "feed_forward_length", HX_NO_DEFAULT, 1, HX_MAX_WIDTH),
        "feed_forward_length"};
    block->dense.norm = hx_load_vector(loader, norm, width);
    block->dense.gate = hx_load_linear(loader, "ffn_gate", width, hidden);
    block->dense.up = hx_load_linear(loader, "ffn_up", width, hidden);
    block->dense.down = hx_load_linear(loader, "ffn_down", hidden, width);
    hx_raise(&model->row_widths.dense_hidden, hidden.length);
    hx_raise(&model->info.hidden_width, model->info.experts ? 0 : hidden.length);
}

/* Each expert's rows are those of its gate, then those of its up. */
static void load_fused_gate_and_up(hx_loader *loader, hx_gated_unit *unit, hx_extent hidden) {
    const hx_extent experts = {loader->model->info.experts, "expert_count"};
    const hx_extent both = {2 * hidden.length, "expert_feed_forward_length, twice,"};
    const hx_shape shape = {{hx_model_width(loader), both, experts}};
    unit->gate = (hx_linear){
        .weight = hx_load_weight(loader, "ffn_gate_up_exps", shape, HX_USE_SOME_EXPERTS),
        .rows = hidden.length,
        .expert_rows = both.length,
    };
    unit->up = unit->gate;
    unit->up.first_row = hidden.length;
}

void hx_load_experts(hx_loader *loader, hx_feed_forward_block *block, const char *norm) {
    const hx_model_info *info = &loader->model->info;
    const hx_extent width = hx_model_width(loader);
    const hx_extent experts = {info->experts, "expert_count"};
    const hx_extent hidden = {info->hidden_width,
                              "expert_feed_forward_length (by default feed_forward_length)"};
    hx_gated_unit *unit = &block->experts;
    unit->norm = block->router_norm = hx_load_vector(loader, norm, width);
    block->router = hx_load_linear(loader, "ffn_gate_inp", width, experts);
    if (hx_peek_tensor(loader, "exp_probs_b", "bias")) {
        block->selection_bias =
            hx_load_floats(loader, "exp_probs_b", "bias", (hx_shape){{experts}});
    }
    if (hx_peek_tensor(loader, "ffn_gate_up_exps", "weight")) {
        load_fused_gate_and_up(loader, unit, hidden);
    } else {
        unit->gate = hx_load_expert_linear(loader, "ffn_gate", width, hidden);
        unit->up = hx_load_expert_linear(loader, "ffn_up", width, hidden);
    }
    unit->down = hx_load_expert_linear(loader, "ffn_down", hidden, width);
    if (hx_peek_tensor(loader, "ffn_down_exps", "scale")) {
        block->expert_scales =
            hx_load_floats(loader, "ffn_down_exps", "scale", (hx_shape){{experts}});
    }
    hx_raise(&loader->model->row_widths.expert_hidden, info->experts_used * hidden.length);
}

void hx_load_shared_expert(hx_loader *loader, hx_feed_forward_block *block, hx_extent hidden) {
    const hx_extent width = hx_model_width(loader);
    block->dense.norm = block->experts.norm;
    block->dense.gate = hx_load_linear(loader, "ffn_gate_shexp", width, hidden);
    block->dense.up = hx_load_linear(loader, "ffn_up_shexp", width, hidden);
    block->dense.down = hx_load_linear(loader, "ffn_down_shexp", hidden, width);
    hx_raise(&loader->model->row_widths.dense_hidden, hidden.length);
}

/* ---- Running -------------------------------------------------------------------------------- */

static void route(hx_pass *pass, const hx_feed_forward_block *block) {
    const hx_model *model = pass->model;
    const hx_activations *buffers = &pass->activations;
    hx_profile_mark(pass->profile, "router", hx_linear_bytes(block->router));
    HX_RUN(pass, hx_matmul,
           {
               .weights = {hx_linear_view(pass, block->router)},
               .columns = model->info.width,
               .tokens = pass->rows,
               .input = hx_rows(pass->residual),
               .input_norm = hx_norm_view(pass, block->router_norm),
               .output = hx_rows(buffers->router_logits),
               .output_scale = model->scales.router,
           });
    hx_route_args args = model->routing;
    args.logits = buffers->router_logits;
    args.tokens = pass->rows;
    args.selection_bias = hx_address(pass, block->selection_bias);
    args.expert_scales = hx_address(pass, block->expert_scales);
    args.expert_ids = buffers->expert_ids;
    args.slot_weights = buffers->slot_weights;
    hx_profile_mark(pass->profile, "route", 0);
    HX_RUN(pass, hx_route, args);
}

/* One of a block's two units, as it runs. */
typedef struct branch {
    const hx_gated_unit *unit;
    const char *stages[2];
    double share; /* of the weights, that the batch is expected to read */
    float *hidden;
    hx_matmul_args slots; /* with the fields that both matmuls have in common */
} branch;

static branch dense_branch(const hx_pass *pass, const hx_feed_forward_block *block) {
    const bool is_alone = pass->model->info.experts == 0;
    return (branch){
        .unit = &block->dense,
        .stages = {is_alone ? "gate and up" : "dense gate, up", is_alone ? "down" : "dense down"},
        .share = 1,
        .hidden = pass->activations.dense_hidden,
        .slots.tokens = pass->rows,
    };
}

static branch expert_branch(const hx_pass *pass, const hx_feed_forward_block *block) {
    const hx_model_info *info = &pass->model->info;
    return (branch){
        .unit = &block->experts,
        .stages = {"gate and up", "down"},
        .share = hx_expert_share(info, pass->rows),
        .hidden = pass->activations.expert_hidden,
        .slots = {.tokens = pass->rows,
                  .experts = info->experts,
                  .expert_ids = pass->activations.expert_ids,
                  .top_k = info->experts_used},
    };
}

static void gate_and_up(hx_pass *pass, const branch *b) {
    hx_matmul_args args = b->slots;
    args.weights[0] = hx_linear_view(pass, b->unit->gate);
    args.weights[1] = hx_linear_view(pass, b->unit->up);
    args.activation = pass->model->activation;
    args.columns = pass->model->info.width;
    args.input = hx_rows(pass->residual);
    args.input_norm = hx_norm_view(pass, b->unit->norm);
    args.output = hx_rows(b->hidden);
    hx_profile_mark(pass->profile, b->stages[0],
                    b->share * (hx_linear_bytes(b->unit->gate) + hx_linear_bytes(b->unit->up)));
    HX_RUN(pass, hx_matmul, args);
}

/* Adds to the residual stream, or replaces any other target. */
static void down(hx_pass *pass, const branch *b, float *target) {
    hx_matmul_args args = b->slots;
    args.weights[0] = hx_linear_view(pass, b->unit->down);
    args.columns = b->unit->down.weight->columns;
    args.input = hx_rows(b->hidden);
    args.input_per_slot = args.expert_ids != NULL;
    args.slot_weights = args.expert_ids ? pass->activations.slot_weights : NULL;
    args.output = hx_rows(target);
    args.output_scale = pass->model->scales.residual;
    args.accumulate = target == pass->residual;
    hx_profile_mark(pass->profile, b->stages[1], b->share * hx_linear_bytes(b->unit->down));
    HX_RUN(pass, hx_matmul, args);
}

static void weigh_shared_expert(hx_pass *pass, const hx_feed_forward_block *block) {
    const hx_activations *buffers = &pass->activations;
    const int64_t width = block->dense.down.weight->columns;
    hx_project(pass, "dense weight", block->dense.norm,
               (hx_linear[HX_MATMUL_MAX_PARTS]){block->dense_gate}, buffers->dense_gates);
    HX_RUN(pass, hx_elementwise,
           {
               .tokens = pass->rows,
               .head_size = width,
               .values = hx_heads(buffers->dense_hidden, width, 0),
               .activation = HX_ACTIVATION_SIGMOID,
               .gates = hx_heads(buffers->dense_gates, 1, 0),
               .one_gate_per_head = true,
           });
}

void hx_gated_feed_forward(hx_pass *pass, const hx_feed_forward_block *block) {
    const branch dense = dense_branch(pass, block);
    gate_and_up(pass, &dense);
    down(pass, &dense, pass->residual);
}

/* Both units read the residual stream before either adds to it. */
void hx_mixture_of_experts(hx_pass *pass, const hx_feed_forward_block *block) {
    const branch shared = dense_branch(pass, block);
    const branch experts = expert_branch(pass, block);
    route(pass, block);
    gate_and_up(pass, &experts);
    if (block->dense.down.weight) {
        gate_and_up(pass, &shared);
        if (block->dense_gate.weight) {
            weigh_shared_expert(pass, block);
        }
        down(pass, &shared, pass->residual);
    }
    down(pass, &experts, pass->residual);
}

void hx_normed_feed_forward(hx_pass *pass, const hx_feed_forward_block *block, float scale) {
    float *const *results = pass->activations.branches;
    const branch dense = dense_branch(pass, block);
    const branch experts = expert_branch(pass, block);
    gate_and_up(pass, &dense);
    down(pass, &dense, results[0]);
    if (block->router.weight) {
        route(pass, block);
        gate_and_up(pass, &experts);
        down(pass, &experts, results[1]);
    }
    hx_profile_mark(pass->profile, "norm and add", 0);
    HX_RUN(pass, hx_add_norm,
           {
               .rows = pass->rows,
               .columns = pass->model->info.width,
               .input = hx_rows(pass->residual),
               .addend = hx_rows(results[0]),
               .addend_norm = hx_norm_view(pass, block->dense.output_norm),
               .second_addend = hx_rows(block->router.weight ? results[1] : NULL),
               .second_norm = hx_norm_view(pass, block->experts.output_norm),
               .sum_norm = hx_norm_view(pass, block->output_norm),
               .scale = scale,
           });
}
