/* The entry points of the operations that begin with a short convolution. */
#include <string.h>

#include "kernel/check.h"

static hx_status check_batch(const hx_conv_batch *batch) {
    HX_TRY(hx_check_range(batch->tokens, 1, HX_MAX_LENGTH, "tokens"));
    HX_TRY(hx_check_range(batch->sequences, 1, batch->tokens, "sequences"));
    HX_REQUIRE(batch->token_starts && batch->positions && batch->state_indices,
               "a convolution needs token_starts, positions and state_indices");
    return HX_OK;
}

static hx_status check_conv(const hx_queue *queue, const hx_conv_batch *batch,
                            const hx_short_conv *conv) {
    HX_TRY(hx_check_range(conv->columns, 1, batch->state_stride / HX_CONV_HISTORY, "columns"));
    HX_TRY(hx_check_quads(queue, conv->input, conv->stride, "input"));
    HX_TRY(hx_check_quads(queue, conv->taps, conv->columns, "taps"));
    return hx_check_quads(queue, conv->history, batch->state_stride, "history");
}

static hx_status check_mix(const hx_queue *queue, const hx_depth_mix *mix, int64_t least_sources) {
    HX_TRY(hx_check_range(mix->source_count, least_sources, HX_MAX_DEPTH, "source_count"));
    HX_TRY(hx_check_range(mix->query_count, 1, HX_DEPTH_QUERIES, "query_count"));
    for (int64_t i = 0; i < mix->source_count; i++) {
        HX_TRY(hx_check_quads(queue, mix->sources[i], 0, "a source"));
    }
    for (int64_t i = 0; i < mix->query_count; i++) {
        HX_TRY(hx_check_quads(queue, mix->queries[i], 0, "a query"));
        HX_TRY(hx_check_quads(queue, mix->outputs[i], mix->output_stride, "an output"));
    }
    return HX_OK;
}

hx_status hx_depth_attention(hx_queue *queue, const hx_depth_attention_args *args) {
    hx_depth_attention_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_depth_attention_args"));
    if (own.batch.tokens == 0) {
        return HX_OK;
    }
    HX_TRY(check_batch(&own.batch));
    HX_TRY(hx_check_range(own.result.columns, 1, HX_MAX_DEPTH_WIDTH, "result.columns"));
    HX_TRY(check_conv(queue, &own.batch, &own.result));
    HX_TRY(hx_check_quads(queue, own.sum, 0, "sum"));
    HX_TRY(check_mix(queue, &own.inputs, 0));
    HX_TRY(own.others.query_count != 0 ? check_mix(queue, &own.others, 1) : HX_OK);
    return queue->measured ? HX_OK : queue->backend->depth_attention(queue, &own);
}

static hx_status check_part(const hx_queue *queue, const hx_clip_heads_args *args,
                            hx_clipped_part *part) {
    HX_TRY(hx_check_range(part->heads, 1, UINT16_MAX, "heads"));
    HX_TRY(hx_check_range(part->head_size, 4, HX_MAX_CLIPPED_HEAD_SIZE, "head_size"));
    HX_REQUIRE(part->head_size % 4 == 0, "head_size must be a multiple of 4");
    HX_TRY(hx_check_quads(queue, part->values, args->stride, "values"));
    HX_TRY(part->weights ? hx_check_quads(queue, part->weights, 0, "weights") : HX_OK);
    HX_TRY(part->token_taps ? hx_check_quads(queue, part->token_taps, 0, "token_taps") : HX_OK);
    if (part->conv.input) {
        HX_REQUIRE(part->conv.columns == part->heads * part->head_size,
                   "a convolution must span its part's heads");
        HX_TRY(check_conv(queue, &args->batch, &part->conv));
    }
    return hx_check_scale(&part->gain, 1, "gain");
}

hx_status hx_clip_heads(hx_queue *queue, const hx_clip_heads_args *args) {
    hx_clip_heads_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_clip_heads_args"));
    if (own.batch.tokens == 0) {
        return HX_OK;
    }
    HX_TRY(check_batch(&own.batch));
    HX_TRY(hx_check_range(own.log_from, 1, INT32_MAX, "log_from"));
    for (int i = 0; i < HX_CLIPPED_PARTS; i++) {
        HX_TRY(check_part(queue, &own, &own.parts[i]));
    }
    return queue->measured ? HX_OK : queue->backend->clip_heads(queue, &own);
}

/* The oldest row goes first, since a short feed moves the others down in place. */
static void keep_after(const hx_conv_batch *batch, const hx_short_conv *conv, int32_t row,
                       int32_t state) {
    const hx_conv_token token = hx_conv_token_at(batch, row);
    const size_t bytes = (size_t)conv->columns * sizeof(float);
    for (int32_t lag = HX_CONV_HISTORY - 1; lag >= 0; lag--) {
        float *kept = hx_conv_history(batch, conv, state, lag);
        if (lag > token.position) {
            memset(kept, 0, bytes);
        } else {
            memcpy(kept, hx_conv_input(batch, conv, token, lag), bytes);
        }
    }
}

void hx_host_keep_history(const hx_conv_batch *batch, const hx_short_conv *conv) {
    for (int32_t row = 0; batch->checkpoint_indices && row < batch->tokens; row++) {
        if (batch->checkpoint_indices[row] >= 0) {
            keep_after(batch, conv, row, batch->checkpoint_indices[row]);
        }
    }
    for (int64_t i = 0; i < batch->sequences; i++) {
        keep_after(batch, conv, batch->token_starts[i + 1] - 1, batch->state_indices[i]);
    }
}
