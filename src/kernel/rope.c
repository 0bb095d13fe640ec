/* The entry point of RoPE. */
#include <math.h>

#include "kernel/check.h"
#include "kernel/shapes.h"

static hx_status check_heads(hx_rope_args *args) {
    HX_TRY(hx_check_range(args->q_heads, 0, UINT16_MAX, "q_heads"));
    HX_TRY(hx_check_range(args->k_heads, 0, UINT16_MAX, "k_heads"));
    HX_TRY(hx_check_range(args->head_size, 2, HX_MAX_ROPE_HEAD_SIZE, "head_size"));
    args->rotary_dim = args->rotary_dim == 0 ? args->head_size : args->rotary_dim;
    HX_TRY(hx_check_range(args->rotary_dim, 2, hx_min(args->head_size, HX_MAX_ROTARY_DIM),
                          "rotary_dim"));
    HX_REQUIRE(args->head_size % 2 == 0 && args->rotary_dim % 2 == 0,
               "head_size and rotary_dim must be even");
    HX_TRY(hx_check_range(args->pairing, HX_ROPE_INTERLEAVED, HX_ROPE_NEOX, "pairing"));
    if (args->q_heads > 0) {
        HX_TRY(hx_check_float_tensor(&args->q, "q"));
    }
    if (args->q_heads > 0 && args->q_output.data) {
        HX_REQUIRE(args->q_output.type == args->q.type, "q_output must have the type of q");
        HX_TRY(hx_check_float_tensor(&args->q_output, "q_output"));
    }
    if (args->k_heads > 0) {
        HX_TRY(hx_check_float_tensor(&args->k, "k"));
    }
    HX_TRY(hx_check_hadamard(args->hadamard, args->head_size));
    HX_TRY(hx_check_norm(&args->q_norm, "q_norm"));
    return hx_check_norm(&args->k_norm, "k_norm");
}

static hx_status check_within(double value, double low, double high, const char *name) {
    HX_REQUIRE(value >= low && value <= high, "%s is %g; it must be from %g to %g", name, value,
               low, high);
    return HX_OK;
}

static hx_status check_blending(hx_rope_args *args) {
    HX_TRY(hx_check_range(args->original_context, 1, INT32_MAX, "original_context"));
    if (args->fast_turns == 0) {
        args->fast_turns = args->scaling == HX_ROPE_YARN ? 32 : 4;
    }
    args->slow_turns = args->slow_turns == 0 ? 1 : args->slow_turns;
    HX_TRY(check_within(args->slow_turns, 1e-6, 1e9, "slow_turns"));
    return check_within(args->fast_turns, args->slow_turns, 1e9, "fast_turns");
}

static hx_status check_speeds(hx_rope_args *args) {
    args->base = args->base == 0 ? 10000 : args->base;
    HX_TRY(check_within(args->base, 1.001, 1e30, "base"));
    HX_TRY(hx_check_range(args->scaling, HX_ROPE_UNSCALED, HX_ROPE_LLAMA3, "scaling"));
    args->factor = args->scaling == HX_ROPE_UNSCALED ? 1 : args->factor;
    HX_TRY(check_within(args->factor, 1e-6, 1e9, "factor"));
    if (args->scaling == HX_ROPE_YARN || args->scaling == HX_ROPE_LLAMA3) {
        HX_TRY(check_blending(args));
    }
    for (int64_t i = 0; args->frequency_divisors && i < args->rotary_dim / 2; i++) {
        HX_TRY(check_within(args->frequency_divisors[i], 1e-6, INFINITY, "a frequency divisor"));
    }
    HX_TRY(check_within(args->temperature_scale, -1e9, 1e9, "temperature_scale"));
    if (args->temperature_scale != 0) {
        HX_TRY(hx_check_range(args->original_context, 1, INT32_MAX, "original_context"));
    }
    const bool magnified = args->scaling == HX_ROPE_YARN && args->factor > 1;
    return hx_check_scale(&args->magnitude, magnified ? (float)(1 + 0.1 * log(args->factor)) : 1,
                          "magnitude");
}

static hx_status check_cache(const hx_rope_args *args) {
    HX_TRY(hx_check_page_size(args->page_size));
    HX_TRY(hx_check_cache_tensor(&args->k_cache, args->head_size, "k_cache"));
    HX_TRY(hx_check_range(args->value_size, 0, HX_MAX_ROPE_HEAD_SIZE, "value_size"));
    if (args->value_size == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_float_tensor(&args->v, "v"));
    HX_TRY(hx_check_hadamard(args->hadamard, args->value_size));
    HX_TRY(hx_check_norm(&args->v_norm, "v_norm"));
    return hx_check_cache_tensor(&args->v_cache, args->value_size, "v_cache");
}

hx_status hx_read_rope(const hx_queue *queue, const hx_rope_args *given, hx_rope_args *args) {
    HX_TRY(hx_begin_call(queue, args, sizeof *args, given, "hx_rope_args"));
    HX_TRY(hx_check_range(args->batch, 0, HX_MAX_COUNT, "batch"));
    HX_TRY(hx_check_range(args->tokens, 0, HX_MAX_COUNT, "tokens"));
    if (args->batch * args->tokens == 0 || (args->q_heads == 0 && args->k_heads == 0)) {
        args->tokens = 0;
        return HX_OK;
    }
    HX_TRY(hx_check_range(args->batch * args->tokens, 0, HX_MAX_COUNT, "batch * tokens"));
    HX_TRY(hx_check_range(args->start_position, INT32_MIN, INT32_MAX, "start_position"));
    HX_TRY(check_heads(args));
    HX_TRY(check_speeds(args));
    return args->cache_slots ? check_cache(args) : HX_OK;
}

hx_status hx_rope(hx_queue *queue, const hx_rope_args *args) {
    hx_rope_args own;
    HX_TRY(hx_read_rope(queue, args, &own));
    return own.tokens == 0 || queue->measured ? HX_OK : queue->backend->rope(queue, &own);
}
