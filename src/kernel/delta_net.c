/* The entry point of Gated DeltaNet. */
#include "kernel/delta_net.h"

#include <inttypes.h>

#include "kernel/check.h"

static bool is_head_size(int64_t size) {
    return size > 0 && size <= HX_DELTA_MAX_SIZE && size % HX_DELTA_STRIP == 0;
}

int64_t hx_delta_net_state_bytes(int64_t value_heads, int64_t head_size) {
    if (value_heads < 1 || value_heads > UINT16_MAX || !is_head_size(head_size)) {
        return -1;
    }
    return value_heads * hx_delta_head_floats(head_size) * (int64_t)sizeof(float);
}

static hx_status check_heads(const hx_delta_net_args *args) {
    HX_TRY(hx_check_range(args->value_heads, 1, UINT16_MAX, "value_heads"));
    HX_TRY(hx_check_range(args->key_heads, 1, args->value_heads, "key_heads"));
    HX_REQUIRE(args->value_heads % args->key_heads == 0, "key_heads must divide value_heads");
    HX_REQUIRE(is_head_size(args->head_size),
               "head_size is %" PRId64 "; it must be a multiple of %d, up to %d", args->head_size,
               HX_DELTA_STRIP, HX_DELTA_MAX_SIZE);
    return hx_check_range((args->total_tokens + args->sequences) * args->value_heads, 0,
                          HX_MAX_COUNT, "(tokens + sequences) * value_heads");
}

static hx_status check_activations(hx_delta_net_args *args) {
    const int64_t width = args->value_heads * args->head_size;
    HX_TRY(hx_check_matrix(&args->qkv, 2 * args->key_heads * args->head_size + width, "qkv"));
    HX_TRY(hx_check_matrix(&args->gate, width, "gate"));
    HX_TRY(hx_check_matrix(&args->alpha, args->value_heads, "alpha"));
    HX_TRY(hx_check_matrix(&args->beta, args->value_heads, "beta"));
    HX_TRY(hx_check_matrix(&args->output, width, "output"));
    HX_REQUIRE(args->output.data != args->qkv.data && args->output.data != args->gate.data,
               "the output must be apart from the inputs");
    return HX_OK;
}

static hx_status check_states(hx_delta_net_args *args) {
    const int64_t bytes = hx_delta_net_state_bytes(args->value_heads, args->head_size);
    args->state_stride = args->state_stride == 0 ? bytes : args->state_stride;
    HX_REQUIRE(args->states, "states is NULL");
    HX_TRY(hx_check_range(args->state_stride, bytes, INT64_MAX / INT32_MAX, "state_stride"));
    HX_REQUIRE(((uintptr_t)args->states | (uintptr_t)args->state_stride) % 16 == 0,
               "states and state_stride must be multiples of 16 bytes");
    return HX_OK;
}

hx_status hx_delta_net(hx_queue *queue, const hx_delta_net_args *args) {
    hx_delta_net_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_delta_net_args"));
    HX_TRY(hx_check_range(own.sequences, 0, HX_MAX_LENGTH, "sequences"));
    HX_TRY(hx_check_range(own.max_tokens, 0, HX_MAX_COUNT, "max_tokens"));
    const int64_t most_tokens = own.sequences * own.max_tokens;
    own.total_tokens = own.token_starts ? own.total_tokens : most_tokens;
    HX_TRY(hx_check_range(own.total_tokens, 0, hx_min(most_tokens, HX_MAX_COUNT), "total_tokens"));
    if (own.total_tokens == 0) {
        return HX_OK;
    }
    HX_TRY(check_heads(&own));
    HX_TRY(check_activations(&own));
    HX_TRY(hx_check_range(own.taps, 1, HX_DELTA_TAPS, "taps"));
    HX_REQUIRE(own.convolution && own.decay_rates && own.decay_biases,
               "Gated DeltaNet needs convolution, decay_rates and decay_biases");
    HX_TRY(hx_check_norm(&own.norm, "norm"));
    own.gate_activation = own.gate_activation ? own.gate_activation : HX_ACTIVATION_SILU;
    HX_REQUIRE(own.gate_activation == HX_ACTIVATION_SILU ||
                   own.gate_activation == HX_ACTIVATION_SIGMOID,
               "gate_activation must be SiLU or the sigmoid");
    HX_TRY(check_states(&own));
    return hx_end_call(queue, queue->backend->delta_net(queue, &own));
}
