/* Where hx_add_ngrams finds its convolution's inputs, for the CPU and CUDA. */
#ifndef HX_KERNEL_NGRAM_ROWS_H
#define HX_KERNEL_NGRAM_ROWS_H

#include <math.h>

#include "kernel/streams.h"

HX_SHARED float *hx_ngram_slot(const hx_add_ngrams_args *args, int32_t slot) {
    return (float *)((char *)args->states + slot * args->state_stride);
}

/* The input from `back` tokens before one of a sequence's, or NULL if that is before its start. */
HX_SHARED const float *hx_ngram_input(const hx_add_ngrams_args *args, int32_t sequence,
                                      int64_t token, int64_t back) {
    const int32_t first = args->token_starts[sequence];
    if (token - back >= first) {
        return args->projected + (token - back) * (args->count + 1) * args->width;
    }
    if (args->lengths[sequence] == args->token_starts[sequence + 1] - first) {
        return NULL;
    }
    const int64_t row = hx_ngram_history(args->taps, args->dilation) + token - back - first;
    return hx_ngram_slot(args, args->state_slots[sequence]) + row * args->count * args->width;
}

/* What multiplies the value, given the product of the normalized key and stream. */
HX_SHARED float hx_ngram_gate(float product, int64_t width) {
    const float root = sqrtf(fmaxf(fabsf(product) / sqrtf((float)width), 1e-6F));
    return 1 / (1 + expf(product > 0 ? -root : product < 0 ? root : product));
}

#endif
