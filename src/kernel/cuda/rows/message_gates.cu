/* Message gates. For a few tokens, two kernels run all of a call's gates, and load their weights
 * before the PDL wait. For more, matmuls do the work up to the last step. */
#include "kernel/cuda/block_sums.cuh"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/rows/message_gates.cuh"

namespace hx {
namespace {

constexpr int THREADS = 256;
constexpr int MOST_THREADS = 1024;
constexpr int COLUMN_LANES = 16; /* that share a row of `forget` and `gain` */

struct Blend {
    hx_blend_args args;
    Divisor blocks_per_token;
};

__global__ void __launch_bounds__(THREADS)
    blend_kernel(const __grid_constant__ Blend job, uint64_t *clock) {
    const hx_blend_args &args = job.args;
    int token = blockIdx.x;
    const int column = 4 * (job.blocks_per_token.split_off(token) * THREADS + threadIdx.x);
    const int width = (int)args.width;
    pdl_wait(job, clock);
    if (column >= width) {
        return;
    }
    Quad pair[2], drives[2], output;
    load_aligned_quads(pair, args.pairs + 2 * token * args.width, HX_F32, column, width);
    load_aligned_quads(drives, args.drives + 2 * token * args.width, HX_F32, column, width);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        output.at[i] = blended(pair[0].at[i], pair[1].at[i], drives[0].at[i], drives[1].at[i]);
    }
    *reinterpret_cast<Quad *>(args.output + token * args.width + column) = output;
}

/* The scratch memory holds g, as [gates, tokens, rank]. */
struct FewGates {
    hx_gate_messages_args args;
    Divisor blocks; /* for one gate and token */
    Divisor tokens;
};

/* What a block works on. */
struct Place {
    int block, token, gate;
    float *g;

    HX_DEVICE explicit Place(const FewGates &job) : gate(blockIdx.x) {
        block = job.blocks.split_off(gate);
        g = job.args.scratch + gate * job.args.rank;
        token = job.tokens.split_off(gate);
    }
};

/* A block for each value of g. The norms' factors wait for the sums. */
__global__ void __launch_bounds__(MOST_THREADS)
    down_kernel(const __grid_constant__ FewGates job, uint64_t *clock) {
    __shared__ float partials[4 * WARP];
    const hx_gate_messages_args &args = job.args;
    const Place place(job);
    const hx_message_gate &gate = args.gates[place.gate];
    const int width = (int)args.width, column = 4 * threadIdx.x;
    Quad weights[2] = {}, pair[2] = {};
    if (column < width) {
        const Quad scales = load_aligned_quad(args.norm.weight, HX_F32, column);
        load_aligned_quads(weights, gate.down.data, HX_F32, 2 * place.block * width + column,
                           width);
        weights[0] = weights[0] * scales;
        weights[1] = weights[1] * scales;
    }
    pdl_wait(job, clock);
    if (column < width) {
        load_aligned_quads(pair, gate.pairs, HX_F32, 2 * place.token * width + column, width);
    }
    const Quad sums = sum_over_block({dot(pair[0], weights[0]), dot(pair[0], pair[0]),
                                      dot(pair[1], weights[1]), dot(pair[1], pair[1])},
                                     partials);
    if (threadIdx.x == 0) {
        place.g[place.block] = sums.at[0] * norm_factor(args.norm, sums.at[1], width) +
                               sums.at[2] * norm_factor(args.norm, sums.at[3], width);
    }
}

__global__ void __launch_bounds__(THREADS)
    up_kernel(const __grid_constant__ FewGates job, uint64_t *clock) {
    const hx_gate_messages_args &args = job.args;
    const Place place(job);
    const hx_message_gate &gate = args.gates[place.gate];
    const int width = (int)args.width, rank = (int)args.rank;
    const int column = (place.block * THREADS + threadIdx.x) / COLUMN_LANES;
    const int first = threadIdx.x % COLUMN_LANES * 4;
    const bool has_terms = column < width && first < rank;
    Quad forget = {}, gain = {}, g = {};
    if (has_terms) {
        forget = load_aligned_quad(gate.forget.data, HX_F32, column * rank + first);
        gain = load_aligned_quad(gate.gain.data, HX_F32, column * rank + first);
    }
    pdl_wait(job, clock);
    float input = 0, message = 0;
    if (has_terms) {
        g = load_aligned_quad(place.g, HX_F32, first);
        input = gate.pairs[2 * place.token * width + column];
        message = gate.pairs[(2 * place.token + 1) * width + column];
    }
    const float output = blended(input, message, sum_lanes(dot(forget, g), COLUMN_LANES),
                                 sum_lanes(dot(gain, g), COLUMN_LANES));
    if (has_terms && first == 0) {
        gate.output[place.token * width + column] = output;
    }
}

} // namespace

hx_status blend(hx_queue *queue, const hx_blend_args *args) {
    const int64_t blocks = hx_ceil_div(args->width, 4 * THREADS);
    const Blend job = {*args, Divisor::of(blocks)};
    return launch(queue, blend_kernel, {args->tokens * blocks, THREADS}, job);
}

hx_status gate_few_messages(hx_queue *queue, const hx_gate_messages_args *args) {
    const int64_t runs = args->count * args->tokens;
    FewGates job = {*args, Divisor::of(args->rank), Divisor::of(args->tokens)};
    HX_TRY(launch(queue, down_kernel, {runs * args->rank, (int)hx_round_up(args->width / 4, WARP)},
                  job));
    job.blocks = Divisor::of(hx_ceil_div(args->width * COLUMN_LANES, THREADS));
    return launch(queue, up_kernel, {runs * job.blocks.value, THREADS}, job);
}

} // namespace hx
