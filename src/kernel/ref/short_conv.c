/* Attention over depth, and clipped heads. */
#include <math.h>

#include "kernel/ref/reference.h"

/* `more_taps` may be NULL. */
static double convolve(const hx_conv_batch *batch, const hx_short_conv *conv, hx_conv_token token,
                       int64_t column, const float *more_taps, double gain) {
    double sum = 0;
    for (int32_t lag = 0; lag < HX_CONV_TAPS; lag++) {
        const float *input = hx_conv_input(batch, conv, token, lag);
        const double more = more_taps ? gain * more_taps[lag] : 0;
        sum += input ? (conv->taps[lag * conv->columns + column] + more) * input[column] : 0;
    }
    return sum;
}

static double product(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += (double)a[i] * b[i];
    }
    return sum;
}

static void attend(const float *query, const float *const *sources, int64_t count, int64_t width,
                   float *output) {
    double factors[HX_MAX_DEPTH + 1];
    double scores[HX_MAX_DEPTH + 1];
    double largest = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        const double mean_square = product(sources[i], sources[i], width) / (double)width;
        factors[i] = 1 / sqrt(mean_square + HX_DEPTH_EPSILON);
        scores[i] = factors[i] * product(query, sources[i], width) / sqrt((double)width);
        largest = fmax(largest, scores[i]);
    }
    double total = 0;
    for (int64_t i = 0; i < count; i++) {
        total += exp(scores[i] - largest);
        factors[i] *= exp(scores[i] - largest);
    }
    for (int64_t column = 0; column < width; column++) {
        double sum = 0;
        for (int64_t i = 0; i < count; i++) {
            sum += factors[i] * sources[i][column];
        }
        output[column] = (float)(sum / total);
    }
}

/* `sum` is one more source, or NULL. */
static void mix_row(const hx_depth_mix *mix, int64_t row, int64_t width, const float *sum) {
    const float *sources[HX_MAX_DEPTH + 1];
    for (int64_t i = 0; i < mix->source_count; i++) {
        sources[i] = mix->sources[i] + row * width;
    }
    sources[mix->source_count] = sum;
    for (int64_t i = 0; i < mix->query_count; i++) {
        attend(mix->queries[i], sources, mix->source_count + (sum != NULL), width,
               mix->outputs[i] + row * mix->output_stride);
    }
}

hx_status hx_ref_depth_attention(hx_queue *queue, const hx_depth_attention_args *args) {
    (void)queue;
    const int64_t width = args->result.columns;
    for (int32_t row = 0; row < args->batch.tokens; row++) {
        const hx_conv_token token = hx_conv_token_at(&args->batch, row);
        float *sum = args->sum + row * width;
        for (int64_t i = 0; i < width; i++) {
            const double result = convolve(&args->batch, &args->result, token, i, NULL, 0);
            sum[i] = (float)(args->starts_sum ? result : sum[i] + result);
        }
        mix_row(&args->inputs, row, width, sum);
        mix_row(&args->others, row, width, NULL);
    }
    hx_host_keep_history(&args->batch, &args->result);
    return HX_OK;
}

static void clip_head(const hx_clip_heads_args *args, const hx_clipped_part *part,
                      hx_conv_token token, int64_t head) {
    const int64_t first = head * part->head_size;
    float *own = part->values + token.row * args->stride + first;
    const float *more_taps =
        part->token_taps ? part->token_taps + token.row * args->stride + head * HX_CONV_TAPS : NULL;
    double values[HX_MAX_CLIPPED_HEAD_SIZE];
    for (int64_t i = 0; i < part->head_size; i++) {
        values[i] = part->conv.input ? convolve(&args->batch, &part->conv, token, first + i,
                                                more_taps, args->token_tap_gain)
                                     : own[i];
        values[i] *= part->weights ? part->weights[first + i] : 1;
    }
    const double length = sqrt(hx_ref_dot(values, values, part->head_size));
    const double clip = part->longest > 0 ? fmin(part->longest / (length + HX_CLIP_EPSILON), 1) : 1;
    const double stretch = fmax((token.position + 1.0) / (double)args->log_from, 1);
    for (int64_t i = 0; i < part->head_size; i++) {
        own[i] = (float)(values[i] * clip * part->gain * (1 + part->log_gain * log(stretch)));
    }
}

hx_status hx_ref_clip_heads(hx_queue *queue, const hx_clip_heads_args *args) {
    (void)queue;
    for (const hx_clipped_part *part = args->parts; part < args->parts + HX_CLIPPED_PARTS; part++) {
        for (int64_t i = 0; i < args->batch.tokens * part->heads; i++) {
            clip_head(args, part, hx_conv_token_at(&args->batch, (int32_t)(i / part->heads)),
                      i % part->heads);
        }
        if (part->conv.input) {
            hx_host_keep_history(&args->batch, &part->conv);
        }
    }
    return HX_OK;
}
