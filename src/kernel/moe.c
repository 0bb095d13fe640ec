/* A whole mixture-of-experts layer, made of the other operations. */
#include <inttypes.h>

#include "kernel/check.h"

/* ---- Checking ------------------------------------------------------------------------------- */

static hx_status check_rows(const hx_queue *queue, hx_weights *weights, int64_t rows,
                            int64_t columns, const char *name) {
    HX_TRY(hx_check_weights(queue, weights, columns, name));
    HX_REQUIRE(weights->rows == rows, "%s.rows is %" PRId64 "; it must be %" PRId64, name,
               weights->rows, rows);
    return HX_OK;
}

static hx_status check_experts(const hx_queue *queue, hx_experts *experts, int64_t width,
                               const char *const names[3]) {
    HX_TRY(hx_check_weights(queue, &experts->gate, width, names[0]));
    HX_TRY(check_rows(queue, &experts->up, experts->gate.rows, width, names[1]));
    return check_rows(queue, &experts->down, width, experts->gate.rows, names[2]);
}

static hx_status check_all_weights(const hx_queue *queue, hx_moe_args *args) {
    static const char *const ROUTED[] = {"routed.gate", "routed.up", "routed.down"};
    static const char *const SHARED[] = {"shared.gate", "shared.up", "shared.down"};
    HX_TRY(check_experts(queue, &args->routed, args->width, ROUTED));
    if (args->router.rows != 0) {
        HX_TRY(check_rows(queue, &args->router, args->experts, args->width, "router"));
    }
    if (args->shared.gate.rows != 0) {
        HX_TRY(check_experts(queue, &args->shared, args->width, SHARED));
    }
    if (args->shared_gate.rows != 0) {
        HX_REQUIRE(args->shared.gate.rows != 0, "shared_gate needs a shared expert");
        HX_REQUIRE(!args->shared.down.bias, "with shared_gate, shared.down can have no bias");
        HX_TRY(check_rows(queue, &args->shared_gate, 1, args->width, "shared_gate"));
    }
    return HX_OK;
}

static hx_status check_moe(const hx_queue *queue, hx_moe_args *args) {
    HX_TRY(hx_check_slots(args->tokens, args->top_k));
    HX_TRY(hx_check_range(args->width, 1, HX_MAX_LENGTH, "width"));
    HX_TRY(hx_check_range(args->experts, 1, HX_MAX_LENGTH, "experts"));
    args->activation =
        args->activation == HX_ACTIVATION_NONE ? HX_ACTIVATION_SILU : args->activation;
    HX_TRY(
        hx_check_range(args->activation, HX_ACTIVATION_SILU, HX_ACTIVATION_SIGMOID, "activation"));
    HX_REQUIRE(args->expert_ids && args->slot_weights,
               "the layer needs expert_ids and slot_weights");
    HX_TRY(hx_check_expert_map(args->expert_map, args->local_experts));
    HX_TRY(check_all_weights(queue, args));
    HX_TRY(hx_check_norm(&args->input_norm, "input_norm"));
    HX_TRY(hx_check_scale(&args->output_scale, 1, "output_scale"));
    HX_TRY(hx_check_matrix(&args->input, args->width, "input"));
    return hx_check_matrix(&args->output, args->width, "output");
}

/* Fills in all but the logits. */
static hx_status settle_routing(const hx_moe_args *args, hx_route_args *route) {
    HX_REQUIRE(args->router.rows != 0 || !args->routing, "routing needs a router");
    *route = (hx_route_args){.size = sizeof *route};
    if (args->routing) {
        HX_TRY(hx_read_args(route, sizeof *route, args->routing, "hx_route_args"));
    }
    route->size = sizeof *route;
    route->tokens = args->tokens;
    route->experts = args->experts;
    route->top_k = args->top_k;
    route->expert_ids = args->expert_ids;
    route->slot_weights = args->slot_weights;
    return args->router.rows != 0 ? hx_check_route_settings(route) : HX_OK;
}

/* ---- Running -------------------------------------------------------------------------------- */

typedef struct scratch {
    float *logits;
    float *hidden;
    float *shared_hidden;
    float *shared_gates;
} scratch;

static scratch lay_out(const hx_moe_args *args, hx_arena *arena) {
    scratch taken;
    taken.logits =
        HX_ARENA_ARRAY(arena, float, args->tokens *(args->router.rows + args->shared_gate.rows));
    taken.hidden =
        HX_ARENA_ARRAY(arena, float, args->tokens * args->top_k * args->routed.gate.rows);
    taken.shared_hidden = HX_ARENA_ARRAY(arena, float, args->tokens * args->shared.gate.rows);
    taken.shared_gates = taken.logits ? taken.logits + args->tokens * args->router.rows : NULL;
    return taken;
}

static hx_matmul_args from_input(const hx_moe_args *args, hx_weights weights, void *output) {
    return (hx_matmul_args){
        .size = sizeof(hx_matmul_args),
        .weights = {weights},
        .columns = args->width,
        .tokens = args->tokens,
        .input = args->input,
        .input_norm = args->input_norm,
        .output = {.data = output},
    };
}

static hx_matmul_args gate_and_up(const hx_moe_args *args, const hx_experts *experts,
                                  void *hidden) {
    hx_matmul_args call = from_input(args, experts->gate, hidden);
    call.weights[1] = experts->up;
    call.activation = args->activation;
    return call;
}

static hx_matmul_args down(const hx_moe_args *args, const hx_experts *experts, void *hidden) {
    return (hx_matmul_args){
        .size = sizeof(hx_matmul_args),
        .weights = {experts->down},
        .columns = experts->gate.rows,
        .tokens = args->tokens,
        .input = {.data = hidden},
        .output = args->output,
        .output_scale = args->output_scale,
        .accumulate = args->accumulate,
    };
}

static hx_status run_routed(hx_queue *queue, const hx_moe_args *args, hx_matmul_args call) {
    call.experts = args->experts;
    call.expert_ids = args->expert_ids;
    call.top_k = args->top_k;
    call.expert_map = args->expert_map;
    call.local_experts = args->local_experts;
    return hx_matmul(queue, &call);
}

/* One token's logits have no stride to keep, so the shared expert's gate can follow them. */
static bool gates_with_router(const hx_queue *queue, const hx_moe_args *args) {
    return args->tokens == 1 && !queue->exact && args->router.rows != 0 &&
           args->shared_gate.rows != 0;
}

static hx_status run_router(hx_queue *queue, const hx_moe_args *args, float *logits) {
    hx_matmul_args router = from_input(args, args->router, logits);
    router.weights[1] = gates_with_router(queue, args) ? args->shared_gate : (hx_weights){0};
    HX_TRY(hx_matmul(queue, &router));
    hx_route_args route = *args->routing;
    route.logits = logits;
    return hx_route(queue, &route);
}

static hx_status start_shared(hx_queue *queue, const hx_moe_args *args, const scratch *memory) {
    const hx_matmul_args inward = gate_and_up(args, &args->shared, memory->shared_hidden);
    HX_TRY((args->router.rows != 0 ? hx_matmul_beside : hx_matmul)(queue, &inward));
    if (args->shared_gate.rows == 0) {
        return HX_OK;
    }
    const hx_matmul_args gate = from_input(args, args->shared_gate, memory->shared_gates);
    HX_TRY(gates_with_router(queue, args) ? HX_OK : hx_matmul(queue, &gate));
    const int64_t size = args->shared.gate.rows;
    const hx_elementwise_args gating = {
        .size = sizeof gating,
        .tokens = args->tokens,
        .head_size = size,
        .values = {.data = memory->shared_hidden, .token_stride = size * (int64_t)sizeof(float)},
        .activation = HX_ACTIVATION_SIGMOID,
        .gates = {.data = memory->shared_gates, .token_stride = sizeof(float)},
        .one_gate_per_head = true,
    };
    return hx_elementwise(queue, &gating);
}

/* Whatever reads the input comes before whatever writes the output, which may be the same. */
static hx_status run_steps(hx_queue *queue, const hx_moe_args *args, const scratch *memory) {
    const bool has_shared = args->shared.gate.rows != 0;
    HX_TRY(args->router.rows != 0 ? run_router(queue, args, memory->logits) : HX_OK);
    HX_TRY(has_shared ? start_shared(queue, args, memory) : HX_OK);
    HX_TRY(run_routed(queue, args, gate_and_up(args, &args->routed, memory->hidden)));

    hx_matmul_args outward = down(args, &args->routed, memory->hidden);
    outward.input_per_slot = true;
    outward.slot_weights = args->slot_weights;
    const hx_matmul_args shared = down(args, &args->shared, memory->shared_hidden);
    if (has_shared) {
        HX_TRY((args->accumulate ? hx_matmul_beside : hx_matmul)(queue, &shared));
        outward.accumulate = true;
    }
    return run_routed(queue, args, outward);
}

/* The steps are measured first, so that none runs if a later one would lack workspace. */
static hx_status claim_for_steps(hx_queue *queue, const hx_moe_args *args) {
    static _Alignas(HX_ALIGNMENT) float unread;
    size_t *measured = queue->measured;
    hx_arena needed = queue->workspace;
    queue->measured = &needed.used;
    const hx_status status = run_steps(queue, args, &(scratch){&unread, &unread, &unread, &unread});
    queue->measured = measured;
    return status == HX_OK ? hx_queue_claim(queue, &needed) : status;
}

static hx_status run_layer(hx_queue *queue, const hx_moe_args *args) {
    const hx_arena whole = queue->workspace;
    const scratch memory = lay_out(args, &queue->workspace);
    hx_status status = claim_for_steps(queue, args);
    if (status == HX_OK) {
        status = run_steps(queue, args, &memory);
    }
    queue->workspace = whole;
    return status;
}

hx_status hx_moe(hx_queue *queue, const hx_moe_args *args) {
    hx_moe_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_moe_args"));
    if (own.tokens == 0) {
        return HX_OK;
    }
    hx_route_args route;
    HX_TRY(check_moe(queue, &own));
    HX_TRY(settle_routing(&own, &route));
    own.routing = &route;
    return hx_end_call(queue, run_layer(queue, &own));
}
