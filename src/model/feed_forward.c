/* The gated feed-forward block: dense, as a routed mixture of experts, or both side by side. */
#include "model/blocks.h"

/* ---- Loading -------------------------------------------------------------------------------- */

static hx_route_args routing_from(const hx_hparams *h) {
    const bool is_sigmoid = h->gating == HX_GATING_SIGMOID;
    return (hx_route_args){
        .experts = h->experts,
        .top_k = h->experts_used,
        .scoring = is_sigmoid ? HX_SCORING_SIGMOID : HX_SCORING_SOFTMAX,
        .renormalize = h->renormalizes,
        .weight_scale = (float)h->routed_scale,
        .groups = h->groups > 1 ? h->groups : 0,
        .groups_used = h->groups_used,
        .groups_by_best_two = h->groups > 1 && is_sigmoid,
    };
}

static void bind_experts(hx_loader *loader, hx_feed_forward_block *block) {
    const hx_linear *loaded = loader->loaded;
    hx_gated_unit *unit = &block->experts;
    *unit = (hx_gated_unit){
        .norm = loaded[loaded[HX_EXPS_NORM].weight ? HX_EXPS_NORM : HX_FFN_NORM].weight,
        .gate = loaded[HX_GATE_EXPS],
        .up = loaded[HX_UP_EXPS],
        .down = loaded[HX_DOWN_EXPS],
        .output_norm = loaded[HX_POST_EXPS_NORM].weight,
    };
    const hx_weight *fused = loaded[HX_GATE_UP_EXPS].weight;
    if (fused) { /* each expert's rows are those of its gate, then those of its up */
        unit->gate = loaded[HX_GATE_UP_EXPS];
        unit->gate.rows = fused->rows / 2;
        unit->gate.expert_rows = fused->rows;
        unit->up = unit->gate;
        unit->up.first_row = fused->rows / 2;
    }
    block->router_norm = loaded[HX_ROUTER_NORM].weight;
    block->router = loaded[HX_ROUTER];
    block->selection_bias = loaded[HX_SELECTION_BIAS].weight;
    block->expert_scales = loaded[HX_EXPS_SCALE].weight;
    loader->model->routing = routing_from(&loader->hparams);
}

void hx_bind_feed_forward(hx_loader *loader, hx_feed_forward_block *block) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    const hx_linear *loaded = loader->loaded;
    const bool has_dense = loaded[HX_FFN_GATE].weight;
    block->dense = (hx_gated_unit){
        .norm = loaded[HX_FFN_NORM].weight,
        .gate = loaded[has_dense ? HX_FFN_GATE : HX_GATE_SHEXP],
        .up = loaded[has_dense ? HX_FFN_UP : HX_UP_SHEXP],
        .down = loaded[has_dense ? HX_FFN_DOWN : HX_DOWN_SHEXP],
        .output_norm = loaded[HX_POST_DENSE_NORM].weight,
    };
    block->dense_gate = loaded[HX_ROUTER_SHEXP];
    block->output_norm = loaded[HX_POST_FFN_NORM].weight;
    if (hx_is_moe(h)) {
        bind_experts(loader, block);
    }
    hx_raise(&model->row_sizes.intermediate, has_dense ? h->intermediate_size : 0);
    hx_raise(&model->row_sizes.branch, block->output_norm ? h->hidden_size : 0);
    hx_raise(&model->info.hidden_width, hx_has_experts(h) ? 0 : h->intermediate_size);
}

/* ---- Running -------------------------------------------------------------------------------- */

static double gate_and_up_bytes(const hx_gated_unit *unit) {
    return hx_linear_bytes(unit->gate) + hx_linear_bytes(unit->up);
}

static double unit_bytes(const hx_gated_unit *unit) {
    return gate_and_up_bytes(unit) + hx_linear_bytes(unit->down);
}

void hx_view_unit(const hx_pass *pass, const hx_gated_unit *unit, hx_experts *weights,
                  const float *scales[3]) {
    *weights = (hx_experts){hx_linear_view(pass, unit->gate), hx_linear_view(pass, unit->up),
                            hx_linear_view(pass, unit->down)};
    scales[0] = hx_address(pass, unit->gate.scale);
    scales[1] = hx_address(pass, unit->up.scale);
    scales[2] = hx_address(pass, unit->down.scale);
}

static hx_matmul_args gate_and_up(const hx_pass *pass, const hx_gated_unit *unit) {
    return (hx_matmul_args){
        HX_PART(0, pass, unit->gate),
        HX_PART(1, pass, unit->up),
        .activation = pass->model->activation,
        .columns = pass->model->info.width,
        .tokens = pass->rows,
        .input = hx_block_input(pass),
        .input_norm = hx_norm_view(pass, unit->norm),
        .output = hx_rows(pass->activations.hidden),
    };
}

/* Adds to the residual stream, or replaces any other target. */
static hx_matmul_args down(const hx_pass *pass, const hx_gated_unit *unit, float *target) {
    return (hx_matmul_args){
        HX_PART(0, pass, unit->down),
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
    hx_moe_args args = {
        .size = sizeof(hx_moe_args),
        .tokens = pass->rows,
        .width = model->info.width,
        .input = hx_block_input(pass),
        .input_norm = hx_norm_view(pass, block->experts.norm),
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
    hx_view_unit(pass, &block->experts, &args.routed, args.routed_scales);
    return args;
}

static double expected_bytes(const hx_pass *pass, const hx_feed_forward_block *block) {
    return hx_expert_share(&pass->model->info, pass->rows) * unit_bytes(&block->experts);
}

void hx_gated_feed_forward(hx_pass *pass, const hx_feed_forward_block *block) {
    run_dense(pass, &block->dense, pass->residual);
}

/* These two route where hx_moe can't: if the router has its own RMSNorm, or with expert offload. */
static hx_matmul_args router(const hx_pass *pass, const hx_feed_forward_block *block) {
    return (hx_matmul_args){
        HX_PART(0, pass, block->router),
        .columns = pass->model->info.width,
        .tokens = pass->rows,
        .input = hx_block_input(pass),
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

static void route_and_run(hx_pass *pass, const hx_feed_forward_block *block, float *target) {
    const hx_route_args routing = routing_of(pass, block);
    hx_moe_args args = hx_routed_experts(pass, target);
    hx_view_unit(pass, &block->dense, &args.shared, args.shared_scales);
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

void hx_mixture_of_experts(hx_pass *pass, const hx_feed_forward_block *block) {
    route_and_run(pass, block, pass->residual);
}

void hx_experts_of(hx_pass *pass, const hx_feed_forward_block *block, float *input) {
    float *target = pass->residual;
    pass->residual = input;
    route_and_run(pass, block, target);
    pass->residual = target;
}

void hx_dense_or_experts(hx_pass *pass, const hx_feed_forward_block *block) {
    (block->router.weight ? hx_mixture_of_experts : hx_gated_feed_forward)(pass, block);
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
