/* Writes a short convolution's histories and checkpoints, after a step of several tokens. */
#include "kernel/cuda/short_conv/short_conv.cuh"

namespace hx {
namespace {

constexpr int THREADS = 128;

struct History {
    hx_conv_batch batch;
    hx_short_conv conv;
    Divisor blocks_per_sequence;
};

HX_DEVICE void keep_after(const History &job, const hx_conv_token &token, int state, int column) {
    Quad inputs[HX_CONV_HISTORY];
#pragma unroll
    for (int lag = 0; lag < HX_CONV_HISTORY; lag++) {
        inputs[lag] = load_input(job.batch, job.conv, token, lag, column);
    }
#pragma unroll
    for (int lag = 0; lag < HX_CONV_HISTORY; lag++) {
        quad_at(hx_conv_history(&job.batch, &job.conv, state, lag) + column) = inputs[lag];
    }
}

/* A thread takes four columns of one sequence. Its checkpoints come first, since they may need the
 * old history. */
__global__ void __launch_bounds__(THREADS)
    history_kernel(const __grid_constant__ History job, uint64_t *clock) {
    const hx_conv_batch &batch = job.batch;
    int sequence = blockIdx.x;
    const int column = 4 * (job.blocks_per_sequence.split_off(sequence) * THREADS + threadIdx.x);
    const int first = batch.token_starts[sequence], end = batch.token_starts[sequence + 1];
    const int position = batch.positions[first], state = batch.state_indices[sequence];
    pdl_wait(job, clock);
    if (column >= job.conv.columns) {
        return;
    }
    const auto token_at = [=](int row) {
        return hx_conv_token{row, position + row - first, row - first, state};
    };
    for (int row = first; batch.checkpoint_indices && row < end; row++) {
        if (batch.checkpoint_indices[row] >= 0) {
            keep_after(job, token_at(row), batch.checkpoint_indices[row], column);
        }
    }
    keep_after(job, token_at(end - 1), state, column);
}

} // namespace

hx_status keep_history(hx_queue *queue, const hx_conv_batch &batch, const hx_short_conv &conv) {
    if (!conv.input || keeps_own_history(batch)) {
        return HX_OK;
    }
    const int64_t blocks = hx_ceil_div(conv.columns, 4 * THREADS);
    const History job = {batch, conv, Divisor::of(blocks)};
    return launch(queue, history_kernel, {batch.sequences * blocks, THREADS}, job);
}

} // namespace hx
