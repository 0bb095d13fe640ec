/* Gated DeltaNet a token at a time, in one launch. A block takes one value head of one sequence,
 * and each of its warps holds a strip of the memory in registers. */
#include "kernel/cuda/delta_net/cells.cuh"

namespace hx {
namespace {

constexpr int MOST_STEPS = 12; /* of a sequence; more tokens go in chunks */
constexpr int MOST_WARPS = HX_DELTA_MAX_SIZE / HX_DELTA_STRIP;
constexpr int ROW_LANES = HX_DELTA_STRIP / 4; /* share a key's row of the strip */

/* A model's weights have pushed the state out of L2. Its index is a guess before the PDL wait. */
HX_DEVICE void prefetch_state(const hx_delta_net_args &args, int sequence, int head) {
    const int state_index = args.state_slots ? __ldcv(args.state_slots + sequence) : sequence;
    const int bytes = (int)(hx_delta_head_floats(args.head_size) * sizeof(float));
    const char *state =
        (char *)args.states + state_index * args.state_stride + (int64_t)head * bytes;
    for (int at = 128 * threadIdx.x; state_index >= 0 && at < bytes; at += 128 * blockDim.x) {
        prefetch(state + at);
    }
}

/* Over a head, whose strips each give the squares of their outputs. */
HX_DEVICE float sum_strips(float (&sums)[MOST_WARPS], const Quad &outputs, int size) {
    const float own = sum_lanes(dot(outputs, outputs), ROW_LANES);
    if (lane_id() == 0) {
        sums[warp_id()] = own;
    }
    __syncthreads();
    return sum_lanes(lane_id() % MOST_WARPS < size / HX_DELTA_STRIP ? sums[lane_id() % MOST_WARPS]
                                                                    : 0,
                     MOST_WARPS);
}

HX_DEVICE void store_state(const hx_delta_net_args &args, const hx_delta_run &run,
                           const Cells<ROW_LANES> &cells,
                           const Channel (&channels)[HX_DELTA_PARTS]) {
    const int size = (int)args.head_size;
    cells.store(run, size);
#pragma unroll
    for (int part = 0; part < HX_DELTA_PARTS && threadIdx.x < size; part++) {
        channels[part].remember(args, run);
    }
}

__global__ void __launch_bounds__(MOST_WARPS *WARP)
    step_kernel(const __grid_constant__ hx_delta_net_args args, uint64_t *clock) {
    __shared__ __align__(16) Mixed mixed;
    __shared__ float squares[MOST_WARPS];
    const int size = (int)args.head_size, heads = (int)args.value_heads;
    const int sequence = blockIdx.x / heads, head = blockIdx.x % heads;
    const int first_value = Cells<ROW_LANES>::first_value();
    const int index = threadIdx.x % size; /* two threads mix each channel, alike */
    Channel channels[HX_DELTA_PARTS];
#pragma unroll
    for (int part = 0; part < HX_DELTA_PARTS; part++) {
        channels[part].locate(args, head, part, index);
        prefetch(args.convolution + channels[part].column * args.taps);
    }
    prefetch(args.decay_rates + head);
    prefetch(args.decay_biases + head);
    if (args.norm.weight) {
        prefetch(args.norm.weight + index);
    }
    prefetch_state(args, sequence, head);
    pdl_wait(args, clock);

    const hx_delta_run run = hx_delta_run_of(&args, sequence, head);
    if (!run.memory || run.tokens == 0) {
        for (int i = threadIdx.x; i < run.tokens * size / 4; i += blockDim.x) {
            store_outputs(args, run.first + 4 * i / size, head, 4 * i % size, {});
        }
        return;
    }
#pragma unroll
    for (Channel &channel : channels) {
        channel.seek(args, run, 0);
    }
    Cells<ROW_LANES> cells;
    cells.load(run, size);
    for (int token = run.first; token < run.first + run.tokens; token++) {
        float inputs[HX_DELTA_PARTS];
#pragma unroll
        for (int part = 0; part < HX_DELTA_PARTS; part++) {
            inputs[part] = element(args.qkv, token, channels[part].column);
        }
        const Gates gates(args, token, head);
        const OutputFactors factors(args, token, head, first_value);
#pragma unroll
        for (int part = 0; part < HX_DELTA_PARTS; part++) {
            const float value = channels[part].mix(inputs[part]);
            if (threadIdx.x < size) {
                mixed[part][index] = value;
            }
        }
        __syncthreads();
        const Quad outputs = cells.step(mixed, size, gates.decay(), gates.beta());
        const float factor = norm_factor(args.norm, sum_strips(squares, outputs, size), size);
        if (lane_id() < ROW_LANES) {
            store_outputs(args, token, head, first_value, outputs * factors.product() * factor);
        }
        if (const hx_delta_run copy = hx_delta_checkpoint(&args, run, token, head); copy.memory) {
            store_state(args, copy, cells, channels);
        }
    }
    store_state(args, run, cells, channels);
}

} // namespace

hx_status delta_net(hx_queue *queue, const hx_delta_net_args *args) {
    /* The chunked form never has the state between two tokens of a chunk. */
    if (!IS_BASIC && args->max_tokens > MOST_STEPS && !args->exact && !args->checkpoint_slots) {
        return delta_net_in_chunks(queue, *args);
    }
    const hx_arena nothing_taken = queue->workspace;
    HX_TRY(hx_queue_claim(queue, &nothing_taken));
    const int warps = (int)args->head_size / HX_DELTA_STRIP;
    return launch(queue, step_kernel, {args->sequences * args->value_heads, warps * WARP}, *args);
}

} // namespace hx
