/* Message gates, made of the other operations unless the back end has a way for few tokens. */
#include "kernel/check.h"

static hx_status check_gate(const hx_queue *queue, const hx_gate_messages_args *args,
                            hx_message_gate gate) {
    HX_TRY(hx_check_weights(queue, &gate.down, 2 * args->width, "down"));
    HX_TRY(hx_check_weights(queue, &gate.forget, args->rank, "forget"));
    HX_TRY(hx_check_weights(queue, &gate.gain, args->rank, "gain"));
    HX_REQUIRE(gate.down.rows == args->rank && gate.forget.rows == args->width &&
                   gate.gain.rows == args->width,
               "down must have `rank` rows, and forget and gain `width`");
    HX_REQUIRE(!gate.down.bias && !gate.forget.bias && !gate.gain.bias, "a gate takes no biases");
    HX_TRY(hx_check_quads(queue, gate.pairs, args->width, "pairs"));
    return hx_check_quads(queue, gate.output, args->width, "output");
}

/* The drives take the place of the normalized pairs. */
static hx_status run_gate(hx_queue *queue, const hx_gate_messages_args *args,
                          const hx_message_gate *gate) {
    const hx_matrix wide = {.data = args->scratch};
    const hx_matrix narrow = {.data = args->scratch + 2 * args->tokens * args->width};
    const hx_add_norm_args norm = {sizeof norm,        2 * args->tokens,
                                   args->width,        .input = {.data = (void *)gate->pairs},
                                   .norm = args->norm, .output = wide};
    const hx_matmul_args down = {
        sizeof down,   {gate->down},     .columns = 2 * args->width, .tokens = args->tokens,
        .input = wide, .output = narrow, .exact = args->exact};
    const hx_matmul_args up = {sizeof up,
                               {gate->forget, gate->gain},
                               .columns = args->rank,
                               .tokens = args->tokens,
                               .input = narrow,
                               .output = wide,
                               .exact = args->exact};
    const hx_blend_args blend = {args->tokens, args->width, gate->pairs, wide.data, gate->output};
    HX_TRY(hx_add_norm(queue, &norm));
    HX_TRY(hx_matmul_of_constants(queue, &down));
    HX_TRY(hx_matmul_of_constants(queue, &up));
    return queue->measured ? HX_OK : queue->backend->blend(queue, &blend);
}

hx_status hx_gate_messages(hx_queue *queue, const hx_gate_messages_args *args) {
    hx_gate_messages_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_gate_messages_args"));
    if (own.tokens == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_range(own.tokens, 1, HX_MAX_LENGTH, "tokens"));
    HX_TRY(hx_check_range(own.count, 1, HX_MAX_MESSAGE_GATES, "count"));
    HX_TRY(hx_check_norm(&own.norm, "norm"));
    HX_TRY(hx_check_quads(queue, own.norm.weight, 0, "norm.weight"));
    HX_TRY(hx_check_quads(queue, own.scratch, own.rank, "scratch"));
    for (int64_t i = 0; i < own.count; i++) {
        HX_TRY(check_gate(queue, &own, own.gates[i]));
    }
    if (queue->backend->gate_few_messages && hx_has_few_messages(&own)) {
        return queue->measured ? HX_OK : queue->backend->gate_few_messages(queue, &own);
    }
    for (int64_t i = 0; i < own.count; i++) {
        HX_TRY(run_gate(queue, &own, &own.gates[i]));
    }
    return HX_OK;
}
