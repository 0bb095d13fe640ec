/* The entry points of attention. */
#include <inttypes.h>
#include <math.h>

#include "kernel/check.h"
#include "kernel/shapes.h"

static hx_status check_heads(const hx_attention_args *args) {
    HX_TRY(hx_check_range(args->heads, 1, UINT16_MAX, "heads"));
    HX_TRY(hx_check_range(args->kv_heads, 1, args->heads, "kv_heads"));
    HX_REQUIRE(args->heads % args->kv_heads == 0,
               "kv_heads (%" PRId64 ") must divide heads (%" PRId64 ")", args->kv_heads,
               args->heads);
    HX_TRY(hx_check_range(args->key_size, 8, HX_MAX_KEY_SIZE, "key_size"));
    HX_TRY(hx_check_range(args->value_size, 8, HX_MAX_VALUE_SIZE, "value_size"));
    HX_REQUIRE(args->key_size % 8 == 0 && args->value_size % 8 == 0,
               "key_size and value_size must be multiples of 8");
    return HX_OK;
}

static hx_status check_keys(const hx_attention_args *args) {
    HX_TRY(hx_check_range(args->max_keys, 0, HX_MAX_COUNT, "max_keys"));
    if (args->max_keys == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_cache_tensor(&args->k, args->key_size, "k"));
    HX_TRY(hx_check_cache_tensor(&args->v, args->value_size, "v"));
    if (args->page_table) {
        HX_TRY(hx_check_page_size(args->page_size));
        HX_TRY(hx_check_range(args->pages_per_sequence,
                              hx_ceil_div(args->max_keys, args->page_size), HX_MAX_COUNT,
                              "pages_per_sequence"));
    }
    return HX_OK;
}

static hx_status check_scoring(hx_attention_args *args) {
    HX_TRY(hx_check_range(args->window, 0, HX_MAX_COUNT, "window"));
    HX_REQUIRE(args->window == 0 || args->causal, "a window needs causal attention");
    HX_REQUIRE(isfinite(args->soft_cap) && args->soft_cap >= 0,
               "soft_cap is %g; it must be finite and not negative", args->soft_cap);
    if (args->mask.data) {
        HX_REQUIRE(args->mask.type == HX_F16, "the mask must be F16");
        HX_TRY(hx_check_float_tensor(&args->mask, "mask"));
    }
    return hx_check_scale(&args->scale, 1 / sqrtf((float)args->key_size), "scale");
}

/* Leaves `total_queries` set for both kinds of batch, and 0 if there is nothing to do. */
static hx_status read_attention(const hx_queue *queue, const hx_attention_args *given,
                                hx_attention_args *args) {
    HX_TRY(hx_begin_call(queue, args, sizeof *args, given, "hx_attention_args"));
    HX_TRY(hx_check_range(args->sequences, 0, HX_MAX_LENGTH, "sequences"));
    HX_TRY(hx_check_range(args->max_queries, 0, HX_MAX_COUNT, "max_queries"));
    const int64_t most_queries = args->sequences * args->max_queries;
    if (!args->query_starts) {
        args->total_queries = most_queries;
    }
    HX_TRY(hx_check_range(args->total_queries, 0, hx_min(most_queries, HX_MAX_COUNT),
                          "total_queries"));
    if (args->total_queries == 0) {
        return HX_OK;
    }
    HX_TRY(check_heads(args));
    HX_TRY(hx_check_range(args->total_queries * args->heads, 0, HX_MAX_COUNT, "queries * heads"));
    HX_TRY(hx_check_float_tensor(&args->q, "q"));
    HX_TRY(hx_check_float_tensor(&args->output, "output"));
    HX_TRY(check_keys(args));
    return check_scoring(args);
}

static hx_status check_bias(const hx_queue *queue, const hx_attention_args *args,
                            const hx_distance_bias *bias) {
    HX_REQUIRE(args->causal && !args->sinks, "a bias needs causal attention without other sinks");
    HX_TRY(hx_check_range(args->key_size, 8, HX_MAX_BIASED_HEAD_SIZE, "key_size"));
    HX_TRY(hx_check_range(args->value_size, 8, HX_MAX_BIASED_HEAD_SIZE, "value_size"));
    HX_TRY(hx_check_range(bias->extent, 1, HX_MAX_LENGTH, "bias.extent"));
    HX_REQUIRE(bias->sinks, "bias.sinks is NULL");
    HX_TRY(hx_check_quads(queue, bias->weights, bias->stride, "bias.weights"));
    return hx_check_quads(queue, bias->profiles, HX_BIAS_RANK, "bias.profiles");
}

hx_status hx_biased_attention(hx_queue *queue, const hx_rope_args *rope,
                              const hx_attention_args *attention, const hx_distance_bias *bias) {
    hx_rope_args own_rope = {0};
    hx_attention_args own;
    HX_TRY(rope ? hx_read_rope(queue, rope, &own_rope) : HX_OK);
    HX_TRY(read_attention(queue, attention, &own));
    const bool attends = own.total_queries > 0;
    HX_TRY(bias && attends ? check_bias(queue, &own, bias) : HX_OK);
    if (queue->backend->rope_and_attention && own_rope.tokens > 0 && !own_rope.hadamard &&
        attends) {
        return hx_end_call(queue, queue->backend->rope_and_attention(queue, &own_rope, &own, bias));
    }
    HX_TRY(rope ? hx_rope(queue, rope) : HX_OK);
    return attends ? hx_end_call(queue, queue->backend->attention(queue, &own, bias)) : HX_OK;
}

hx_status hx_attention(hx_queue *queue, const hx_attention_args *args) {
    return hx_biased_attention(queue, NULL, args, NULL);
}

hx_status hx_rope_and_attention(hx_queue *queue, const hx_rope_args *rope,
                                const hx_attention_args *attention) {
    return hx_biased_attention(queue, rope, attention, NULL);
}

hx_status hx_attention_on_team(hx_queue *queue, const hx_attention_args *args,
                               const hx_team *team) {
    hx_attention_args own;
    HX_TRY(read_attention(queue, args, &own));
    HX_REQUIRE(queue->backend->attention_on_team, "only a CPU queue runs on the caller's threads");
    HX_REQUIRE(team, "the team is NULL");
    HX_TRY(hx_check_range(team->count, 1, HX_MAX_THREADS, "team.count"));
    HX_TRY(hx_check_range(team->index, 0, team->count - 1, "team.index"));
    HX_REQUIRE(team->barrier || team->count == 1, "a team of several threads needs a barrier");
    if (own.total_queries == 0) {
        return HX_OK;
    }
    return hx_end_call(queue, queue->backend->attention_on_team(queue, &own, team));
}

hx_status hx_attention_merge(hx_queue *queue, const hx_attention_merge_args *args) {
    hx_attention_merge_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_attention_merge_args"));
    if (own.rows == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_range(own.rows, 0, HX_MAX_COUNT, "rows"));
    HX_TRY(hx_check_range(own.parts, 1, HX_MAX_LENGTH, "parts"));
    HX_TRY(hx_check_range(own.value_size, 1, HX_MAX_VALUE_SIZE, "value_size"));
    HX_TRY(hx_check_matrix(&own.part_outputs, own.value_size, "part_outputs"));
    HX_TRY(hx_check_matrix(&own.output, own.value_size, "output"));
    HX_REQUIRE(own.part_log_sum_exp, "part_log_sum_exp is NULL");
    return queue->measured ? HX_OK : queue->backend->attention_merge(queue, &own);
}
