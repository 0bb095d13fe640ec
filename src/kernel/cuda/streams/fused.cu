/* hx_mix_streams for a few tokens, in two kernels where its steps would take five. Each warp holds
 * a tile of weights in registers from before the PDL wait, and multiplies it on the tensor cores.
 *
 * The first kernel leaves each stream's part of `low` in the gates' memory, and the new streams in
 * that of the normalized ones, since its other blocks still read the old. */
#include "format/format.h"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/matmul/lane_weights.cuh"
#include "kernel/cuda/streams/streams.cuh"

namespace hx {
namespace {

constexpr int TILE_ROWS = 8;
constexpr int TILE_COLUMNS = 4 * GROUP;
constexpr int MOST_TOKENS = 8;
constexpr int MOST_STREAMS = WARP / TILE_ROWS;
constexpr int MOST_WARPS = 24;         /* two such blocks must fit, or a mixer takes two waves */
constexpr int MOST_INPUTS = 20 * 1024; /* in F16; with the static arrays, under 48 KiB */

struct Mix {
    hx_mix_streams_args args;
    int row_bytes[3]; /* of down's two parts, and of up */
    int low_rows;
    int part_stride; /* a stream's part of `low` is followed by its norm's factor */
    int rank_tiles;

    HX_DEVICE float *part(int token, int stream) const {
        return args.gates + (token * (int)args.first.count + stream) * part_stride;
    }

    HX_DEVICE Quad sum_of_parts(int token, int quad) const {
        Quad sum = {};
#pragma unroll
        for (int stream = 0; stream < MOST_STREAMS; stream++) {
            sum = sum + (stream < args.first.count ? quads_of(part(token, stream))[quad] : Quad{});
        }
        return sum;
    }
};

/* The other formats read past the end of their last block. */
template <typename F>
constexpr bool IS_HELD = !F::HAS_CODEBOOK && (sizeof(typename F::Block) % 2 == 0);

bool is_held(const hx_weights &weights) {
    const bool is_even = hx_format_of(weights.type)->block_bytes % 2 == 0;
    return weights.rows == 0 || (!weights.bias && is_even && codebook_of(weights.type).end == 0);
}

/* Lane 4g + q holds group q of row g, in F16. */
class WeightTile {
    uint32_t halves[GROUP / 2] = {};

  public:
    HX_DEVICE void load(const hx_weights &weights, int row_bytes, int row, int group) {
        const char *blocks = static_cast<const char *>(weights.data) + (int64_t)row * row_bytes;
        if (weights.type == HX_F32) {
#pragma unroll
            for (int i = 0; i < GROUP / 4; i++) {
                const uint2 pairs =
                    pack_quad<false>(load_aligned_quad(blocks, HX_F32, group * GROUP + 4 * i));
                halves[2 * i] = pairs.x, halves[2 * i + 1] = pairs.y;
            }
            return;
        }
        with_tensor_format(weights.type, [&](auto format) {
            if constexpr (IS_HELD<decltype(format)>) {
                LaneWeights<decltype(format)> lane;
                lane.load(blocks, group);
#pragma unroll
                for (int i = 0; i < GROUP / 2; i++) {
                    halves[i] = lane.two_halves(i);
                }
            }
        });
    }

    /* `inputs` are token 0's under the tile, in F16. Lane 4g + q gets token g's results for rows 2q
     * and 2q + 1. */
    HX_DEVICE float2 times(const uint2 *inputs, int token_stride, int tokens) const {
        const int token = lane_id() / 4;
        const uint4 *own = reinterpret_cast<const uint4 *>(inputs + token * token_stride) +
                           lane_id() % 4 * GROUP / 8;
        float even[4] = {}, odd[4] = {};
#pragma unroll
        for (int i = 0; i < GROUP / 8; i++) {
            const uint4 eight = token < tokens ? own[i] : uint4{};
            multiply_add<false>(even, {eight.x, 0, eight.y, 0}, halves[4 * i], halves[4 * i + 1]);
            multiply_add<false>(odd, {eight.z, 0, eight.w, 0}, halves[4 * i + 2],
                                halves[4 * i + 3]);
        }
        return {even[0] + odd[0], even[1] + odd[1]};
    }
};

/* Each warp's results. Lane 4g + q has the float2 of that number. */
using TileResults = float[MOST_WARPS][MOST_TOKENS][TILE_ROWS];

HX_DEVICE void keep(TileResults &results, float2 own) {
    reinterpret_cast<float2 *>(results[warp_id()])[lane_id()] = own;
}

/* A block takes eight rows over one stream's columns. A warp scales its inputs to fit F16. */
__global__ void __launch_bounds__(MOST_WARPS *WARP, 2)
    down_kernel(const __grid_constant__ Mix job, uint64_t *clock) {
    __shared__ __align__(8) TileResults results;
    __shared__ float squares[MOST_WARPS][MOST_TOKENS];
    extern __shared__ __align__(16) uint2 inputs[]; /* [tokens, threads] */
    const hx_inject_streams_args &args = job.args.first;
    const int count = (int)args.count, tokens = (int)args.tokens, quads = (int)args.width / 4;
    const int stream = blockIdx.x % count, first_row = blockIdx.x / count * TILE_ROWS;
    const int row = first_row + lane_id() / 4, group = 4 * warp_id() + lane_id() % 4;
    const int part = row >= job.args.down[0].rows;
    WeightTile tile;
    if (row < job.low_rows && group < quads / 8) {
        tile.load(job.args.down[part], job.row_bytes[part], row - part * (int)job.args.down[0].rows,
                  stream * quads / 8 + group);
    }
    const bool has_quad = threadIdx.x < quads;
    const Quad weights =
        has_quad ? quads_of(args.norm.weight)[stream * quads + threadIdx.x] : Quad{};
    pdl_wait(job, clock);

    float own_unit = 0;
    for (int token = 0; token < tokens; token++) {
        const Quad values = has_quad ? injected_quad(args, token, stream, threadIdx.x) : Quad{};
        if (has_quad && first_row == 0) {
            quads_of(args.normalized)[(token * count + stream) * quads + threadIdx.x] = values;
        }
        const float sum = sum_lanes(dot(values, values));
        const float inverse_unit = rsqrtf(fmaf(sum, 1.0F / TILE_COLUMNS, 1e-30F));
        inputs[token * blockDim.x + threadIdx.x] =
            pack_quad<false>(values * weights * inverse_unit);
        own_unit = token == lane_id() / 4 ? __fdividef(1, inverse_unit) : own_unit;
        squares[warp_id()][token] = sum;
    }
    __syncwarp();
    const float2 own = tile.times(inputs + warp_id() * WARP, blockDim.x, tokens);
    keep(results, {own.x * own_unit, own.y * own_unit});
    __syncthreads();

    for (int token = warp_id(); token < tokens; token += blockDim.x / WARP) {
        float total_squares = 0, total = 0;
        for (int warp = lane_id() % 4; warp < blockDim.x / WARP; warp += 4) {
            total_squares += squares[warp][token];
            total += results[warp][token][lane_id() / 4];
        }
        const float factor =
            norm_factor(args.norm, sum_lanes(total_squares, 4), 4 * quads) / (float)count;
        job.part(token, stream)[row] = sum_lanes(total, 4) * factor;
        if (first_row == 0) {
            job.part(token, stream)[job.part_stride - 1] = factor;
        }
    }
}

/* The whole block calls this. */
HX_DEVICE void gather_low(const Mix &job, uint2 *inputs) {
    const int rank = (int)job.args.rank, stride = job.rank_tiles * WARP;
    for (int i = threadIdx.x; i < job.args.first.tokens * stride; i += blockDim.x) {
        const Quad low = i % stride < rank / 4 ? job.sum_of_parts(i / stride, i % stride) : Quad{};
        inputs[i] = pack_quad<false>(activate(HX_ACTIVATION_SIGMOID, low, low));
    }
    __syncthreads();
}

HX_DEVICE void write_injection(const Mix &job, int token) {
    const int rank = (int)job.args.rank, count = (int)job.args.first.count;
    store_quad(job.args.low + token * (rank + count), HX_F32, rank, rank + count,
               job.sum_of_parts(token, rank / 4));
}

/* A block takes eight columns of every stream. At the end a warp has a token, and lane 8s + c has
 * column c of stream s. */
__global__ void __launch_bounds__(MOST_WARPS *WARP, 2)
    up_kernel(const __grid_constant__ Mix job, uint64_t *clock) {
    __shared__ __align__(8) TileResults results;
    extern __shared__ __align__(16) uint2 inputs[]; /* [tokens, rank_tiles, WARP] */
    const hx_inject_streams_args &args = job.args.first;
    const int count = (int)args.count, tokens = (int)args.tokens, width = (int)args.width;
    const int tile_stream = warp_id() / job.rank_tiles, tile_index = warp_id() % job.rank_tiles;
    const int group = 4 * tile_index + lane_id() % 4;
    WeightTile tile;
    if (tile_stream < count && group < job.args.rank / GROUP) {
        tile.load(job.args.up, job.row_bytes[2],
                  tile_stream * width + blockIdx.x * TILE_ROWS + lane_id() / 4, group);
    }
    const int token = warp_id(), stream = lane_id() / TILE_ROWS;
    const int column = blockIdx.x * TILE_ROWS + lane_id() % TILE_ROWS;
    const int place = (token * count + stream) * width + column;
    const bool has_value = token < tokens && stream < count;
    const float weight = has_value ? args.norm.weight[stream * width + column] : 0;
    pdl_wait(job, clock);

    const float value = has_value ? args.normalized[place] : 0;
    const float factor = has_value ? job.part(token, stream)[job.part_stride - 1] : 0;
    gather_low(job, inputs);
    keep(results, tile.times(inputs + tile_index * WARP, job.rank_tiles * WARP, tokens));
    __syncthreads();
    if (token >= tokens) {
        return;
    }
    float gate = 0;
    for (int i = 0; has_value && i < job.rank_tiles; i++) {
        gate += results[stream * job.rank_tiles + i][token][lane_id() % TILE_ROWS];
    }
    float mixed = activate(HX_ACTIVATION_SIGMOID, gate, value * weight * factor);
    mixed += __shfl_xor_sync(ALL_LANES, mixed, TILE_ROWS);
    mixed += __shfl_xor_sync(ALL_LANES, mixed, 2 * TILE_ROWS);
    if (has_value) {
        args.streams[place] = value;
    }
    if (stream == 0) {
        job.args.output[token * width + column] = mixed;
    }
    if (stream == 0 && job.args.cleared) {
        job.args.cleared[token * width + column] = 0;
    }
    if (blockIdx.x == 0 && lane_id() == 0 && job.low_rows > job.args.rank) {
        write_injection(job, token);
    }
}

int64_t part_stride_of(const hx_mix_streams_args &args) {
    return args.rank + TILE_ROWS + 4;
}

} // namespace

bool can_mix_streams(const hx_mix_streams_args *args) {
    const hx_inject_streams_args &first = args->first;
    const float *const *scales = args->weight_scales;
    return !args->exact && !scales[0] && !scales[1] && !scales[2] && first.tokens <= MOST_TOKENS &&
           first.tokens * hx_round_up(first.width, TILE_COLUMNS) <= MOST_INPUTS &&
           first.count <= MOST_STREAMS && first.width % GROUP == 0 &&
           first.width <= MOST_WARPS * TILE_COLUMNS && args->rank % GROUP == 0 &&
           first.count * hx_ceil_div(args->rank, TILE_COLUMNS) <= MOST_WARPS &&
           part_stride_of(*args) <= first.width && is_held(args->down[0]) &&
           is_held(args->down[1]) && is_held(args->up);
}

hx_status mix_streams(hx_queue *queue, const hx_mix_streams_args *args) {
    const hx_inject_streams_args &first = args->first;
    const int64_t columns = first.count * first.width;
    const Mix job = {
        *args,
        {(int)hx_type_bytes(args->down[0].type, columns),
         (int)hx_type_bytes(args->down[1].type, columns),
         (int)hx_type_bytes(args->up.type, args->rank)},
        (int)(args->down[0].rows + args->down[1].rows),
        (int)part_stride_of(*args),
        (int)hx_ceil_div(args->rank, TILE_COLUMNS),
    };
    const size_t tile_bytes = first.tokens * WARP * sizeof(uint2);
    const int down_warps = (int)hx_ceil_div(first.width, TILE_COLUMNS);
    const int up_warps = (int)hx_max(first.count * job.rank_tiles, first.tokens);
    HX_TRY(launch(queue, down_kernel,
                  {first.count * hx_ceil_div(job.low_rows, TILE_ROWS), down_warps * WARP,
                   down_warps * tile_bytes},
                  job));
    return launch(queue, up_kernel,
                  {first.width / TILE_ROWS, up_warps * WARP, job.rank_tiles * tile_bytes}, job);
}

} // namespace hx
