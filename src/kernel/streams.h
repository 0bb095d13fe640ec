/* Hyper-connections: several residual streams in place of one, as in Qwen4. The operations are
 * private, and trust the addresses and sizes of a loaded model. All arrays are packed F32, aligned
 * to 16 bytes. */
#ifndef HX_KERNEL_STREAMS_H
#define HX_KERNEL_STREAMS_H

#include "kernel/shapes.h"

HX_BEGIN_C

enum { HX_MAX_STREAMS = 16, HX_MAX_NGRAM_TAPS = 8 };

/* Adds a block's result to every stream, and then normalizes each. Both steps are optional.
 *     stream s += result * 2 sigmoid(injection[s])
 *     normalized = norm(stream) / count */
typedef struct hx_inject_streams_args {
    size_t size;
    int64_t tokens;
    int64_t count;  /* of streams */
    int64_t width;  /* of one; a multiple of 4 */
    float *streams; /* [tokens, count, width] */

    const float *result;      /* [tokens, width] */
    const float *injection;   /* [tokens, count]; if NULL, every stream becomes the result */
    int64_t injection_stride; /* in floats */

    hx_norm norm;      /* with weights of its own for each stream */
    float *normalized; /* like `streams` */
} hx_inject_streams_args;

HX_INTERNAL hx_status hx_inject_streams(hx_queue *queue, const hx_inject_streams_args *args);

/* output = the sum over streams of sigmoid(gates) * normalized */
typedef struct hx_blend_streams_args {
    size_t size;
    int64_t tokens;
    int64_t count;
    int64_t width;
    const float *normalized; /* [tokens, count, width] */
    float *gates;            /* likewise; they may be overwritten */
    float *output;           /* [tokens, width] */
    float *cleared;          /* like `output`, and optional: becomes 0 */
} hx_blend_streams_args;

hx_status hx_blend_streams(hx_queue *queue, const hx_blend_streams_args *args);

/* All that happens between two blocks: the one's result joins the streams, and the streams are
 * mixed into the other's input.
 *     n = hx_inject_streams(...)
 *     low, the next injection = down n
 *     output = hx_blend_streams(n, gates = up silu(low))
 * `output` or `cleared` may be the result. A GPU does it in two kernels if the tokens are few. */
typedef struct hx_mix_streams_args {
    size_t size;
    hx_inject_streams_args first; /* its `normalized` is scratch memory */

    /* Parts as hx_matmul has them, of `rank` rows, and `count` more unless no block follows. */
    hx_weights down[2];
    hx_weights up;                 /* [count * width, rank] */
    const float *weight_scales[3]; /* optional, for those three */
    int64_t rank;

    /* [tokens, rank + count]: scratch memory, and after it the next injection, which may replace
     * the last. */
    float *low;
    float *gates;   /* scratch memory, like the streams */
    float *output;  /* [tokens, width] */
    float *cleared; /* as in hx_blend_streams_args */
    bool exact;
} hx_mix_streams_args;

HX_INTERNAL hx_status hx_mix_streams(hx_queue *queue, const hx_mix_streams_args *args);

/* Adds a token's n-gram embedding to its streams, over sequences that stand end to end. Each stream
 * has a key, and all share a value:
 *     d = key_norm(key) . query_norm(stream) / sqrt(width)
 *     u = sigmoid(sign(d) sqrt(max(|d|, 1e-6))) * value
 *     stream += u + silu(the dilated causal convolution of convolution_norm(u)) */
typedef struct hx_add_ngrams_args {
    size_t size;
    int64_t tokens;
    int64_t count;
    int64_t width;
    float *streams; /* [tokens, count, width] */
    float
        *projected; /* [tokens, count + 1, width]: the keys, which are overwritten, and the value */
    hx_norm key_norm; /* all three have weights of their own for each stream */
    hx_norm query_norm;
    hx_norm convolution_norm;
    const float *convolution; /* [count * width, taps]; the last tap meets the token itself */
    int64_t taps;
    int64_t dilation;

    /* As in hx_delta_net_args, where only the checkpoints are optional and no sequence is empty. A
     * slot holds the convolution's last hx_ngram_history inputs, the oldest first. */
    int64_t sequences;
    const int32_t *token_starts;
    const int32_t *lengths;
    void *states;
    int64_t state_stride;
    const int32_t *state_slots;
    const int32_t *checkpoint_slots;
} hx_add_ngrams_args;

HX_INTERNAL hx_status hx_add_ngrams(hx_queue *queue, const hx_add_ngrams_args *args);

HX_SHARED int64_t hx_ngram_history(int64_t taps, int64_t dilation) {
    return (taps - 1) * dilation;
}

HX_END_C

#endif
