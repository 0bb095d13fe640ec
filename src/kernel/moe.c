/* A whole mixture-of-experts layer, made of the other operations. */
#include <inttypes.h>

#include "format/format.h"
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
    HX_TRY(hx_check_range(args->activation, HX_ACTIVATION_SILU, HX_LAST_ACTIVATION, "activation"));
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

/* ---- Planning ------------------------------------------------------------------------------- */

typedef struct scratch {
    float *logits;
    float *hidden;
    float *shared_hidden;
    float *shared_gates;
} scratch;

/* Planning refuses NULL and follows no address, so a stand-in serves where the arena is short. */
static float *take_floats(hx_arena *arena, int64_t count) {
    static _Alignas(HX_ALIGNMENT) float stand_in;
    float *taken = HX_ARENA_ARRAY(arena, float, count);
    return taken ? taken : &stand_in;
}

/* One token's logits have no stride to keep, so the shared expert's gate can follow them. */
static bool gates_with_router(const hx_moe_args *args) {
    return args->tokens == 1 && !args->exact && args->router.rows != 0 &&
           args->shared_gate.rows != 0;
}

static scratch lay_out(const hx_moe_args *args, hx_arena *arena) {
    scratch taken;
    taken.logits = take_floats(arena, args->tokens * args->router.rows + gates_with_router(args));
    taken.hidden = take_floats(arena, args->tokens * args->top_k * args->routed.gate.rows);
    taken.shared_hidden = take_floats(arena, args->tokens * args->shared.gate.rows);
    taken.shared_gates = take_floats(arena, args->tokens * args->shared_gate.rows);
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
        .exact = args->exact,
    };
}

static const float *const *scales_of(const hx_moe_args *args, const hx_experts *experts) {
    return experts == &args->shared ? args->shared_scales : args->routed_scales;
}

static hx_matmul_args gate_and_up(const hx_moe_args *args, const hx_experts *experts,
                                  void *hidden) {
    hx_matmul_args call = from_input(args, experts->gate, hidden);
    call.weights[1] = experts->up;
    call.weight_scales[0] = scales_of(args, experts)[0];
    call.weight_scales[1] = scales_of(args, experts)[1];
    call.activation = args->activation;
    return call;
}

static hx_matmul_args down(const hx_moe_args *args, const hx_experts *experts, void *hidden) {
    return (hx_matmul_args){
        .size = sizeof(hx_matmul_args),
        .weights = {experts->down},
        .weight_scales = {scales_of(args, experts)[2]},
        .columns = experts->gate.rows,
        .tokens = args->tokens,
        .input = {.data = hidden},
        .output = args->output,
        .output_scale = args->output_scale,
        .accumulate = args->accumulate,
        .exact = args->exact,
    };
}

static hx_matmul_args routed(const hx_moe_args *args, hx_matmul_args call) {
    call.experts = args->experts;
    call.expert_ids = args->expert_ids;
    call.top_k = args->top_k;
    call.expert_map = args->expert_map;
    call.local_experts = args->local_experts;
    return call;
}

/* The layer's matmuls, in the order in which they run. Whatever reads the input comes before
 * whatever writes the output, which may be the same. */
enum { ROUTER, SHARED_GATE_UP, SHARED_GATE, GATE_UP, SHARED_DOWN, DOWN, MATMULS };

typedef struct layer {
    scratch memory;
    hx_matmul_plan matmuls[MATMULS]; /* one without rows is left out */
} layer;

/* Once the routed experts' hidden values outgrow a GPU's L2, writing and reading them takes time.
 * Rounding them to BF16 adds little to the error of quantized weights. */
static hx_type hidden_type(const hx_queue *queue, const hx_moe_args *args) {
    const bool is_large = args->tokens * args->top_k * args->routed.gate.rows >= 4 << 20;
    return is_large && hx_queue_is_gpu(queue) && !args->exact &&
                   !hx_type_is_float(args->routed.down.type)
               ? HX_BF16
               : HX_F32;
}

static void describe_matmuls(const hx_queue *queue, const hx_moe_args *args, layer *plan) {
    const scratch *memory = &plan->memory;
    hx_matmul_plan *matmuls = plan->matmuls;
    matmuls[ROUTER].args = from_input(args, args->router, memory->logits);
    matmuls[SHARED_GATE_UP].args = gate_and_up(args, &args->shared, memory->shared_hidden);
    matmuls[SHARED_GATE].args = from_input(args, args->shared_gate, memory->shared_gates);
    matmuls[GATE_UP].args = routed(args, gate_and_up(args, &args->routed, memory->hidden));
    matmuls[SHARED_DOWN].args = down(args, &args->shared, memory->shared_hidden);
    matmuls[DOWN].args = routed(args, down(args, &args->routed, memory->hidden));
    matmuls[DOWN].args.input.type = matmuls[GATE_UP].args.output.type = hidden_type(queue, args);
    matmuls[DOWN].args.input_per_slot = true;
    matmuls[DOWN].args.slot_weights = args->slot_weights;
    matmuls[DOWN].args.accumulate |= args->shared.gate.rows != 0;
    if (gates_with_router(args)) {
        matmuls[ROUTER].args.weights[1] = args->shared_gate;
        matmuls[SHARED_GATE].args.weights[0].rows = 0;
        plan->memory.shared_gates = memory->logits + args->experts;
    }
}

/* What the back end may overlap or fuse. Nothing in the layer writes weights. */
static void offer_shortcuts(const hx_moe_args *args, layer *plan) {
    hx_matmul_plan *matmuls = plan->matmuls;
    matmuls[SHARED_GATE_UP].overlaps = args->router.rows != 0;
    matmuls[SHARED_DOWN].overlaps = args->accumulate;
    matmuls[SHARED_DOWN].output_gates = args->shared_gate.rows ? plan->memory.shared_gates : NULL;
    matmuls[DOWN].routed_like = &matmuls[GATE_UP];
    matmuls[SHARED_DOWN].constant_weights = matmuls[DOWN].constant_weights = true;
}

static bool is_left_out(const hx_matmul_plan *matmul) {
    return matmul->args.weights[0].rows == 0;
}

/* The matmuls take turns with the workspace that follows the layer's own, except that down may
 * use what gate and up leave there. */
static hx_status plan_layer(const hx_queue *queue, const hx_moe_args *args, layer *plan) {
    /* While measuring, the workspace may have been freed, and its address may be the input's. */
    hx_arena own = queue->measured ? (hx_arena){0} : queue->workspace;
    plan->memory = lay_out(args, &own);
    describe_matmuls(queue, args, plan);
    offer_shortcuts(args, plan);
    hx_arena most = own;
    for (hx_matmul_plan *matmul = plan->matmuls; matmul < plan->matmuls + MATMULS; matmul++) {
        hx_arena arena = own;
        HX_TRY(is_left_out(matmul) ? HX_OK : hx_plan_matmul(queue, matmul, &arena));
        most = arena.used > most.used ? arena : most;
        own.used = matmul->lasting_bytes > own.used ? matmul->lasting_bytes : own.used;
    }
    return hx_queue_claim(queue, &most);
}

/* ---- Running -------------------------------------------------------------------------------- */

static hx_status multiply(hx_queue *queue, const hx_matmul_plan *matmul) {
    return is_left_out(matmul) ? HX_OK : queue->backend->run_matmul(queue, matmul);
}

static hx_status route(hx_queue *queue, const hx_moe_args *args, const scratch *memory) {
    hx_route_args routing = *args->routing;
    routing.logits = memory->logits;
    return hx_route(queue, &routing);
}

static hx_status gate_shared(hx_queue *queue, const hx_moe_args *args, const scratch *memory) {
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

static hx_status run_layer(hx_queue *queue, const hx_moe_args *args,
                           const hx_weight_source *source) {
    layer plan = {.matmuls = {[GATE_UP].source = source, [DOWN].source = source}};
    HX_TRY(plan_layer(queue, args, &plan));
    const bool gates_separately =
        args->shared_gate.rows != 0 && !plan.matmuls[SHARED_DOWN].applies_gates;
    HX_TRY(multiply(queue, &plan.matmuls[ROUTER]));
    HX_TRY(args->router.rows != 0 ? route(queue, args, &plan.memory) : HX_OK);
    HX_TRY(multiply(queue, &plan.matmuls[SHARED_GATE_UP]));
    HX_TRY(multiply(queue, &plan.matmuls[SHARED_GATE]));
    HX_TRY(gates_separately ? gate_shared(queue, args, &plan.memory) : HX_OK);
    HX_TRY(multiply(queue, &plan.matmuls[GATE_UP]));
    HX_TRY(multiply(queue, &plan.matmuls[SHARED_DOWN]));
    return multiply(queue, &plan.matmuls[DOWN]);
}

hx_status hx_moe_from(hx_queue *queue, const hx_moe_args *args, const hx_weight_source *source) {
    hx_moe_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_moe_args"));
    if (own.tokens == 0) {
        return HX_OK;
    }
    hx_route_args routing;
    HX_TRY(check_moe(queue, &own));
    HX_TRY(settle_routing(&own, &routing));
    own.routing = &routing;
    return hx_end_call(queue, run_layer(queue, &own, source));
}

hx_status hx_moe(hx_queue *queue, const hx_moe_args *args) {
    return hx_moe_from(queue, args, NULL);
}
