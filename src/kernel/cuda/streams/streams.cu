/* The small steps of hyper-connections, for any number of tokens, and the n-gram embedding. */
#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/streams/streams.cuh"
#include "kernel/ngram_rows.h"

namespace hx {
namespace {

constexpr int THREADS = 256;

/* A block takes one stream of one token. */
__global__ void __launch_bounds__(THREADS)
    inject_kernel(const __grid_constant__ hx_inject_streams_args args, uint64_t *clock) {
    const int token = blockIdx.x / (int)args.count, stream = blockIdx.x % (int)args.count;
    const int quads = (int)args.width / 4;
    const int64_t first = (int64_t)blockIdx.x * quads;
    Quad *values = quads_of(args.streams) + first;
    pdl_wait(args, clock);
    float squares = 0;
    for (int i = threadIdx.x; i < quads; i += THREADS) {
        const Quad injected = injected_quad(args, token, stream, i);
        squares = dot(injected, injected, squares);
        values[i] = injected;
    }
    if (!args.norm.weight) {
        return;
    }
    const float factor =
        norm_factor(args.norm, scan_block(squares).total, (int)args.width) / (float)args.count;
    for (int i = threadIdx.x; i < quads; i += THREADS) {
        quads_of(args.normalized)[first + i] =
            values[i] * quads_of(args.norm.weight)[stream * quads + i] * factor;
    }
}

__global__ void __launch_bounds__(THREADS)
    blend_kernel(const __grid_constant__ hx_blend_streams_args args, uint64_t *clock) {
    const int64_t quads = args.width / 4, index = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    const int64_t token = index / quads;
    pdl_wait(args, clock);
    if (token >= args.tokens) {
        return;
    }
    Quad sum = {};
#pragma unroll 4
    for (int stream = 0; stream < (int)args.count; stream++) {
        const int64_t at = index + (token * (args.count - 1) + stream) * quads;
        sum = sum + activate(HX_ACTIVATION_SIGMOID, quads_of(args.gates)[at],
                             quads_of(args.normalized)[at]);
    }
    quads_of(args.output)[index] = sum;
    if (args.cleared) {
        quads_of(args.cleared)[index] = {};
    }
}

/* ---- N-grams -------------------------------------------------------------------------------- */

/* A block takes one stream of one token, and leaves the convolution's input in place of its key. */
__global__ void __launch_bounds__(THREADS)
    gate_kernel(const __grid_constant__ hx_add_ngrams_args args, uint64_t *clock) {
    const int64_t token = blockIdx.x / (int)args.count;
    const int width = (int)args.width, quads = width / 4;
    const int first = blockIdx.x % (int)args.count * quads;
    Quad *query = quads_of(args.streams) + (int64_t)blockIdx.x * quads;
    Quad *key = quads_of(args.projected) + token * (args.count + 1) * quads + first;
    const Quad *value = key - first + args.count * quads;
    pdl_wait(args, clock);
    float key_squares = 0, query_squares = 0, value_squares = 0, product = 0;
    for (int i = threadIdx.x; i < quads; i += THREADS) {
        key_squares = dot(key[i], key[i], key_squares);
        query_squares = dot(query[i], query[i], query_squares);
        value_squares = dot(value[i], value[i], value_squares);
        product = dot(key[i] * quads_of(args.key_norm.weight)[first + i],
                      query[i] * quads_of(args.query_norm.weight)[first + i], product);
    }
    product = scan_block(product).total;
    product *= norm_factor(args.key_norm, scan_block(key_squares).total, width);
    product *= norm_factor(args.query_norm, scan_block(query_squares).total, width);
    const float gate = hx_ngram_gate(product, width);
    const float factor =
        norm_factor(args.convolution_norm, gate * gate * scan_block(value_squares).total, width);
    for (int i = threadIdx.x; i < quads; i += THREADS) {
        const Quad gated = value[i] * gate;
        query[i] = query[i] + gated;
        key[i] = gated * quads_of(args.convolution_norm.weight)[first + i] * factor;
    }
}

/* In these two a thread takes one channel of a row, which is a token or a sequence. */
struct Channel {
    int row, index;
    bool exists;

    HX_DEVICE explicit Channel(const hx_add_ngrams_args &args) {
        const int channels = (int)(args.count * args.width);
        const int blocks = (channels + THREADS - 1) / THREADS;
        row = blockIdx.x / blocks;
        index = blockIdx.x % blocks * THREADS + threadIdx.x;
        exists = index < channels;
    }

    HX_DEVICE float input(const hx_add_ngrams_args &args, int sequence, int token, int back) const {
        const float *inputs = hx_ngram_input(&args, sequence, token, back);
        return inputs ? inputs[index] : 0;
    }

    /* Writes the history as it stands after a token. The slot may be the sequence's own. */
    HX_DEVICE void remember(const hx_add_ngrams_args &args, int sequence, int token,
                            int slot) const {
        float *target = hx_ngram_slot(&args, slot) + index;
        for (int back = (int)hx_ngram_history(args.taps, args.dilation) - 1; back >= 0; back--) {
            *target = input(args, sequence, token, back);
            target += args.count * args.width;
        }
    }
};

__global__ void __launch_bounds__(THREADS)
    convolve_kernel(const __grid_constant__ hx_add_ngrams_args args, uint64_t *clock) {
    const Channel channel(args);
    const int token = channel.row, taps = (int)args.taps;
    pdl_wait(args, clock);
    if (!channel.exists) {
        return;
    }
    const int sequence = hx_sequence_of(args.token_starts, args.sequences, token);
    float sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < taps; tap++) {
        const int back = (taps - 1 - tap) * (int)args.dilation;
        sum = fmaf(args.convolution[channel.index * taps + tap],
                   channel.input(args, sequence, token, back), sum);
    }
    args.streams[token * args.count * args.width + channel.index] +=
        activate(HX_ACTIVATION_SILU, sum, 1);
    if (args.checkpoint_slots && args.checkpoint_slots[token] >= 0) {
        channel.remember(args, sequence, token, args.checkpoint_slots[token]);
    }
}

__global__ void __launch_bounds__(THREADS)
    history_kernel(const __grid_constant__ hx_add_ngrams_args args, uint64_t *clock) {
    const Channel channel(args);
    const int sequence = channel.row;
    pdl_wait(args, clock);
    if (channel.exists) {
        channel.remember(args, sequence, args.token_starts[sequence + 1] - 1,
                         args.state_slots[sequence]);
    }
}

} // namespace

hx_status inject_streams(hx_queue *queue, const hx_inject_streams_args *args) {
    return launch(queue, inject_kernel, {args->tokens * args->count, THREADS}, *args);
}

hx_status blend_streams(hx_queue *queue, const hx_blend_streams_args *args) {
    return launch(queue, blend_kernel,
                  {hx_ceil_div(args->tokens * args->width / 4, THREADS), THREADS}, *args);
}

hx_status add_ngrams(hx_queue *queue, const hx_add_ngrams_args *args) {
    const int64_t row_blocks = hx_ceil_div(args->count * args->width, THREADS);
    HX_TRY(launch(queue, gate_kernel, {args->tokens * args->count, THREADS}, *args));
    HX_TRY(launch(queue, convolve_kernel, {args->tokens * row_blocks, THREADS}, *args));
    return launch(queue, history_kernel, {args->sequences * row_blocks, THREADS}, *args);
}

} // namespace hx
