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

/* A block has two threads for each of a head's values: one mixes q and k, and the other v. */
class Mixer {
    static constexpr int OWN = 2;
    Channel channels[OWN];
    float inputs[OWN];

  public:
    HX_DEVICE Mixer(const hx_delta_net_args &args, int head, int size) {
        const bool has_value = threadIdx.x >= size;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            channels[i].locate(args, head, has_value ? HX_DELTA_V : i,
                               threadIdx.x - has_value * size);
            prefetch(args.convolution + channels[i].column * args.taps);
        }
    }

    HX_DEVICE void seek(const hx_delta_net_args &args, const hx_delta_run &run) {
#pragma unroll
        for (Channel &channel : channels) {
            channel.seek(args, run, 0);
        }
    }

    HX_DEVICE void load(const hx_delta_net_args &args, int token) {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            inputs[i] = element(args.qkv, token, channels[i].column);
        }
    }

    HX_DEVICE void mix(Mixed &mixed, int size) {
        const bool has_value = threadIdx.x >= size;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            mixed[has_value ? HX_DELTA_V : i][threadIdx.x - has_value * size] =
                channels[i].mix(inputs[i]);
        }
    }

    HX_DEVICE void remember(const hx_delta_net_args &args, const hx_delta_run &run) const {
#pragma unroll
        for (const Channel &channel : channels) {
            channel.remember(args, run);
        }
    }
};

/* Two blocks share a multiprocessor, so that one computes while the other waits for memory. SIZE is
 * the heads', or 0 for any. */
template <int SIZE>
__global__ void __launch_bounds__(MOST_WARPS *WARP, SIZE ? 2 : 1)
    step_kernel(const __grid_constant__ hx_delta_net_args args, uint64_t *clock) {
    __shared__ __align__(16) Mixed mixed;
    __shared__ float squares[MOST_WARPS];
    const int size = SIZE ? SIZE : (int)args.head_size, heads = (int)args.value_heads;
    const int sequence = blockIdx.x / heads, head = blockIdx.x % heads;
    const int first_value = Cells<ROW_LANES>::first_value();
    Mixer mixer(args, head, size);
    prefetch(args.decay_rates + head);
    prefetch(args.decay_biases + head);
    if (args.norm.weight) {
        prefetch(args.norm.weight + first_value);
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
    Cells<ROW_LANES> cells;
    cells.load(run, size);
    mixer.seek(args, run);
#pragma unroll 1
    for (int token = run.first; token < run.first + run.tokens; token++) {
        mixer.load(args, token);
        const Gates gates(args, token, head);
        const OutputFactors factors(args, token, head, first_value);
        mixer.mix(mixed, size);
        const Quad gating = factors.product();
        __syncthreads();
        const Quad outputs = cells.step(mixed, size, gates.decay(), gates.beta());
        const float factor = norm_factor(args.norm, sum_strips(squares, outputs, size), size);
        if (lane_id() < ROW_LANES) {
            store_outputs(args, token, head, first_value, outputs * gating * factor);
        }
        if (const hx_delta_run copy = hx_delta_checkpoint(&args, run, token, head); copy.memory) {
            cells.store(copy, size);
            mixer.remember(args, copy);
        }
    }
    cells.store(run, size);
    mixer.remember(args, run);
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
    const auto kernel =
        args->head_size == HX_DELTA_MAX_SIZE ? step_kernel<HX_DELTA_MAX_SIZE> : step_kernel<0>;
    return launch(queue, kernel, {args->sequences * args->value_heads, warps * WARP}, *args);
}

} // namespace hx
