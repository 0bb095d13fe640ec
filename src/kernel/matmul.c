/* The entry points of matmul and routing. */
#include "kernel/check.h"
#include "kernel/shapes.h"

hx_status hx_check_slots(int64_t tokens, int64_t top_k) {
    HX_TRY(hx_check_range(tokens, 0, HX_MAX_COUNT, "tokens"));
    HX_TRY(hx_check_range(top_k, 1, HX_MAX_LENGTH, "top_k"));
    return hx_check_range(tokens * top_k, 0, HX_MAX_COUNT, "tokens * top_k");
}

hx_status hx_check_expert_map(const int32_t *map, int64_t local_experts) {
    HX_REQUIRE(map || local_experts == 0, "local_experts needs an expert_map");
    return map ? hx_check_range(local_experts, 1, HX_MAX_COUNT, "local_experts") : HX_OK;
}

static hx_status check_parts(const hx_queue *queue, hx_matmul_args *args) {
    static const char *const NAMES[HX_MATMUL_MAX_PARTS] = {"weights[0]", "weights[1]",
                                                           "weights[2]"};
    const int parts = hx_matmul_parts(args);
    HX_REQUIRE(parts > 0, "weights[0].rows is 0; a matmul needs weights");
    for (int part = 0; part < parts; part++) {
        HX_TRY(hx_check_weights(queue, &args->weights[part], args->columns, NAMES[part]));
    }
    HX_TRY(hx_check_range(args->activation, HX_ACTIVATION_NONE, HX_LAST_ACTIVATION, "activation"));
    HX_REQUIRE(args->activation == HX_ACTIVATION_NONE ||
                   (parts == 2 && args->weights[0].rows == args->weights[1].rows),
               "an activation needs two weights with equal rows: gate, then up");
    return HX_OK;
}

static hx_status check_matmul(const hx_queue *queue, hx_matmul_args *args) {
    HX_TRY(hx_check_range(args->columns, 1, HX_MAX_LENGTH, "columns"));
    HX_TRY(hx_check_range(args->experts, 1, HX_MAX_LENGTH, "experts"));
    HX_REQUIRE(args->expert_ids || (args->experts == 1 && args->top_k == 1 && !args->slot_weights),
               "expert_ids is NULL, which rules out several experts, top_k and slot_weights");
    HX_REQUIRE(args->expert_ids || !args->expert_map, "expert_map needs expert_ids");
    HX_TRY(hx_check_expert_map(args->expert_map, args->local_experts));
    args->local_experts = args->expert_map ? args->local_experts : args->experts;
    HX_TRY(check_parts(queue, args));
    HX_TRY(hx_check_norm(&args->input_norm, "input_norm"));
    HX_TRY(hx_check_scale(&args->output_scale, 1, "output_scale"));
    HX_TRY(hx_check_matrix(&args->input, args->columns, "input"));
    HX_TRY(hx_check_matrix(&args->output, hx_matmul_width(args), "output"));
    HX_REQUIRE(args->input.data != args->output.data, "the output must be apart from the input");
    return HX_OK;
}

hx_status hx_plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena) {
    hx_matmul_args *args = &plan->args;
    args->experts = args->experts == 0 ? 1 : args->experts;
    args->top_k = args->top_k == 0 && !args->expert_ids ? 1 : args->top_k;
    HX_TRY(hx_check_slots(args->tokens, args->top_k));
    HX_TRY(check_matmul(queue, args));
    queue->backend->plan_matmul(queue, plan, arena);
    return HX_OK;
}

hx_status hx_run_matmul(hx_queue *queue, const hx_matmul_args *args, bool overlaps,
                        bool constant_weights) {
    hx_matmul_plan plan = {.overlaps = overlaps, .constant_weights = constant_weights};
    HX_TRY(hx_begin_call(queue, &plan.args, sizeof plan.args, args, "hx_matmul_args"));
    if (plan.args.tokens == 0) {
        return HX_OK;
    }
    hx_arena arena = queue->workspace;
    HX_TRY(hx_plan_matmul(queue, &plan, &arena));
    const hx_status claimed = hx_queue_claim(queue, &arena);
    return claimed == HX_OK ? queue->backend->run_matmul(queue, &plan)
                            : hx_end_call(queue, claimed);
}

hx_status hx_matmul(hx_queue *queue, const hx_matmul_args *args) {
    return hx_run_matmul(queue, args, false, false);
}

hx_status hx_matmul_of_constants(hx_queue *queue, const hx_matmul_args *args) {
    return hx_run_matmul(queue, args, false, true);
}

static hx_status check_selection(hx_route_args *args) {
    args->groups = args->groups == 0 ? 1 : args->groups;
    HX_TRY(hx_check_range(args->groups, 1, HX_MAX_GROUPS, "groups"));
    if (hx_ranks_by_score(args)) {
        HX_TRY(hx_check_range(args->experts, 1, HX_MAX_SCORED_EXPERTS,
                              "experts, with a selection bias or groups,"));
    }
    if (args->groups == 1) {
        return HX_OK;
    }
    const int64_t size = args->experts / args->groups;
    HX_REQUIRE(args->experts % args->groups == 0, "groups must divide experts");
    HX_REQUIRE(size >= 2 || !args->groups_by_best_two,
               "groups_by_best_two needs two experts in each group");
    return hx_check_range(args->groups_used, hx_ceil_div(args->top_k, size), args->groups,
                          "groups_used");
}

hx_status hx_check_route_settings(hx_route_args *args) {
    HX_TRY(hx_check_range(args->top_k, 1, args->experts, "top_k"));
    HX_TRY(hx_check_slots(args->tokens, args->top_k));
    HX_TRY(hx_check_range(args->scoring, HX_SCORING_SOFTMAX, HX_SCORING_SIGMOID, "scoring"));
    HX_TRY(check_selection(args));
    return hx_check_scale(&args->weight_scale, 1, "weight_scale");
}

hx_status hx_route(hx_queue *queue, const hx_route_args *args) {
    hx_route_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_route_args"));
    if (own.tokens == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_range(own.experts, 1, HX_MAX_LENGTH, "experts"));
    HX_TRY(hx_check_route_settings(&own));
    HX_REQUIRE(own.logits && own.expert_ids && own.slot_weights,
               "routing needs logits, expert_ids and slot_weights");
    return queue->measured ? HX_OK : queue->backend->route(queue, &own);
}
