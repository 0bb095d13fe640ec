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
    hx_raise(&model->row_widths.hidden, hidden.length);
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
    unit->norm = hx_load_vector(loader, norm, width);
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
}

void hx_load_shared_expert(hx_loader *loader, hx_feed_forward_block *block, hx_extent hidden) {
    const hx_extent width = hx_model_width(loader);
    block->dense.gate = hx_load_linear(loader, "ffn_gate_shexp", width, hidden);
    block->dense.up = hx_load_linear(loader, "ffn_up_shexp", width, hidden);
    block->dense.down = hx_load_linear(loader, "ffn_down_shexp", hidden, width);
}

/* ---- Running -------------------------------------------------------------------------------- */

static double gate_and_up_bytes(const hx_gated_unit *unit) {
    return hx_linear_bytes(unit->gate) + hx_linear_bytes(unit->up);
}

static double unit_bytes(const hx_gated_unit *unit) {
    return gate_and_up_bytes(unit) + hx_linear_bytes(unit->down);
}

static hx_experts unit_view(const hx_pass *pass, const hx_gated_unit *unit) {
    return (hx_experts){hx_linear_view(pass, unit->gate), hx_linear_view(pass, unit->up),
                        hx_linear_view(pass, unit->down)};
}

static hx_matmul_args gate_and_up(const hx_pass *pass, const hx_gated_unit *unit) {
    return (hx_matmul_args){
        .weights = {hx_linear_view(pass, unit->gate), hx_linear_view(pass, unit->up)},
        .activation = pass->model->activation,
        .columns = pass->model->info.width,
        .tokens = pass->rows,
        .input = hx_rows(pass->residual),
        .input_norm = hx_norm_view(pass, unit->norm),
        .output = hx_rows(pass->activations.hidden),
    };
}

/* Adds to the residual stream, or replaces any other target. */
static hx_matmul_args down(const hx_pass *pass, const hx_gated_unit *unit, float *target) {
    return (hx_matmul_args){
        .weights = {hx_linear_view(pass, unit->down)},
        .columns = unit->down.weight->columns,
        .tokens = pass->rows,
        .input = hx_rows(pass->activations.hidden),
        .output = hx_rows(target),
        .output_scale = pass->model->scales.residual,
        .accumulate = target == pass->residual,
    };
}

static void run_dense(hx_pass *pass, const hx_gated_unit *unit, float *target) {
    hx_profile_mark(pass->profile, "gate and up", gate_and_up_bytes(unit));
    hx_multiply(pass, gate_and_up(pass, unit));
    hx_profile_mark(pass->profile, "down", hx_linear_bytes(unit->down));
    hx_multiply(pass, down(pass, unit, target));
}

static hx_route_args routing_of(const hx_pass *pass, const hx_feed_forward_block *block) {
    hx_route_args args = pass->model->routing;
    args.size = sizeof args;
    args.selection_bias = hx_address(pass, block->selection_bias);
    args.expert_scales = hx_address(pass, block->expert_scales);
    return args;
}

hx_moe_args hx_routed_experts(const hx_pass *pass, float *target) {
    const hx_model *model = pass->model;
    const hx_feed_forward_block *block = &model->layers[pass->layer].feed_forward;
    return (hx_moe_args){
        .size = sizeof(hx_moe_args),
        .tokens = pass->rows,
        .width = model->info.width,
        .input = hx_rows(pass->residual),
        .input_norm = hx_norm_view(pass, block->experts.norm),
        .routed = unit_view(pass, &block->experts),
        .experts = model->info.experts,
        .top_k = model->info.experts_used,
        .activation = model->activation,
        .expert_ids = pass->activations.expert_ids,
        .slot_weights = pass->activations.slot_weights,
        .output = hx_rows(target),
        .output_scale = model->scales.residual,
        .accumulate = target == pass->residual,
        .exact = pass->exact,
    };
}

static double expected_bytes(const hx_pass *pass, const hx_feed_forward_block *block) {
    return hx_expert_share(&pass->model->info, pass->rows) * unit_bytes(&block->experts);
}

void hx_gated_feed_forward(hx_pass *pass, const hx_feed_forward_block *block) {
    run_dense(pass, &block->dense, pass->residual);
}

/* These two serve where hx_moe can't route: with a norm of the router's own, or offloaded experts.
 */
static hx_matmul_args router(const hx_pass *pass, const hx_feed_forward_block *block) {
    return (hx_matmul_args){
        .weights = {hx_linear_view(pass, block->router)},
        .columns = pass->model->info.width,
        .tokens = pass->rows,
        .input = hx_rows(pass->residual),
        .input_norm =
            hx_norm_view(pass, block->router_norm ? block->router_norm : block->experts.norm),
        .output = hx_rows(pass->activations.router_logits),
        .output_scale = pass->model->scales.router,
    };
}

static hx_route_args top_k(const hx_pass *pass, const hx_feed_forward_block *block) {
    const hx_activations *buffers = &pass->activations;
    hx_route_args args = routing_of(pass, block);
    args.logits = buffers->router_logits;
    args.tokens = pass->rows;
    args.expert_ids = buffers->expert_ids;
    args.slot_weights = buffers->slot_weights;
    return args;
}

/* Routing leaves most of a GPU idle, so the dense unit overlaps it. */
static void route_and_run_dense(hx_pass *pass, const hx_feed_forward_block *block, float *target) {
    const hx_matmul_args scoring = router(pass, block);
    const hx_route_args picking = top_k(pass, block);
    hx_profile_mark(pass->profile, "router, gate and up",
                    hx_linear_bytes(block->router) + gate_and_up_bytes(&block->dense));
    hx_multiply_overlapped(pass, (hx_leading_operation){.matmul = &scoring},
                           gate_and_up(pass, &block->dense));
    hx_profile_mark(pass->profile, "route and down", hx_linear_bytes(block->dense.down));
    hx_multiply_overlapped(pass, (hx_leading_operation){.route = &picking},
                           down(pass, &block->dense, target));
}

static void run_experts(hx_pass *pass, const hx_moe_args *args) {
    if (pass->status == HX_OK) {
        pass->status = pass->offload ? pass->run_experts(pass->offload, pass, args)
                                     : hx_moe(pass->queue, args);
    }
}

void hx_mixture_of_experts(hx_pass *pass, const hx_feed_forward_block *block) {
    const hx_route_args routing = routing_of(pass, block);
    hx_moe_args args = hx_routed_experts(pass, pass->residual);
    args.shared = unit_view(pass, &block->dense);
    args.shared_gate = hx_linear_view(pass, block->dense_gate);
    double bytes = expected_bytes(pass, block) + unit_bytes(&block->dense);
    if (pass->offload) {
        hx_profile_mark(pass->profile, "router", hx_linear_bytes(block->router));
        hx_multiply(pass, router(pass, block));
        hx_profile_mark(pass->profile, "route", 0);
        HX_RUN(pass, hx_route, top_k(pass, block));
    } else {
        args.router = hx_linear_view(pass, block->router);
        args.routing = &routing;
        bytes += hx_linear_bytes(block->router);
    }
    hx_profile_mark(pass->profile, "experts", bytes);
    run_experts(pass, &args);
}

void hx_normed_feed_forward(hx_pass *pass, const hx_feed_forward_block *block, float scale) {
    float *const *results = pass->activations.branches;
    if (!block->router.weight) {
        run_dense(pass, &block->dense, results[0]);
    } else {
        route_and_run_dense(pass, block, results[0]);
        hx_profile_mark(pass->profile, "experts", expected_bytes(pass, block));
        const hx_moe_args args = hx_routed_experts(pass, results[1]);
        run_experts(pass, &args);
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
