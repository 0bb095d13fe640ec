/* Tiles in plain float32 arithmetic: for F32 weights, which tensor cores would round, and for F16
 * and BF16 rows that are no multiple of 32. */
#include "kernel/cuda/matmul/tiles.cuh"

namespace hx {
namespace {

constexpr int THREADS = 256;
constexpr int PAIRS = FLOAT_TILE;
constexpr int DEPTH = 32;
constexpr int STRIDE = DEPTH + 4;
constexpr int LOADERS = DEPTH / 4; /* threads that load one row */
constexpr int EACH = 4;            /* rows, and pairs, that a thread sums */

struct Staged {
    float weights[TILE_ROWS][STRIDE];
    float input[PAIRS][STRIDE];
};

/* The rows that a thread loads, and its share of one step of them on the way to shared memory. */
struct Fetcher {
    const char *weight_rows[EACH];
    const char *input_row;
    hx_type type;
    bool plain; /* all is aligned F32, in whole steps */
    Quad weights[EACH];
    Quad input;

    HX_DEVICE Fetcher(const Tiled &job, const Tile &tile, const char *input_row)
        : input_row(input_row), type(job.args.weights[tile.part].type) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int row = threadIdx.x / LOADERS + i * PAIRS;
            weight_rows[i] = tile.weight_row(job, row / HALF_ROWS, row % HALF_ROWS);
        }
        plain = type == HX_F32 && job.args.input.type == HX_F32 && job.args.columns % DEPTH == 0 &&
                holds_aligned_quads(input_row, HX_F32);
    }

    HX_DEVICE void fetch(const hx_matmul_args &args, int column) {
        const int columns = (int)args.columns;
        if (plain) {
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                weights[i] = load_aligned_quad(weight_rows[i], HX_F32, column);
            }
            input = load_aligned_quad(input_row, HX_F32, column);
        } else {
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                weights[i] = load_quad(weight_rows[i], type, column, columns);
            }
            input = load_quad(input_row, args.input.type, column, columns);
        }
        input = apply_norm_weights(args.input_norm, input, column, columns);
    }
};

/* A warp takes EACH pairs, and its lanes every 32nd row. */
HX_DEVICE void multiply_step(const Staged &staged, float (&sums)[EACH][EACH]) {
#pragma unroll
    for (int column = 0; column < DEPTH; column += 4) {
#pragma unroll
        for (int r = 0; r < EACH; r++) {
            const Quad weights =
                load_aligned_quad(staged.weights[lane_id() + r * WARP], HX_F32, column);
#pragma unroll
            for (int s = 0; s < EACH; s++) {
                const Quad input =
                    load_aligned_quad(staged.input[warp_id() * EACH + s], HX_F32, column);
                sums[s][r] = dot(weights, input, sums[s][r]);
            }
        }
    }
}

HX_DEVICE void multiply(const Tiled &job, const Tile &tile, const char *input_row, Staged &staged,
                        float (&sums)[EACH][EACH]) {
    const int steps = ((int)job.args.columns + DEPTH - 1) / DEPTH;
    const int end_step = tile.split_bound(job, steps, 1);
    const int row = threadIdx.x / LOADERS;
    const int offset = threadIdx.x % LOADERS * 4;
    Fetcher next(job, tile, input_row);
    int step = tile.split_bound(job, steps, 0);
    next.fetch(job.args, step * DEPTH + offset);
    while (step < end_step) {
        reinterpret_cast<Quad &>(staged.input[row][offset]) = next.input;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            reinterpret_cast<Quad &>(staged.weights[row + i * PAIRS][offset]) = next.weights[i];
        }
        __syncthreads();
        if (++step < end_step) {
            next.fetch(job.args, step * DEPTH + offset);
        }
        multiply_step(staged, sums);
        __syncthreads();
    }
}

__global__ void __launch_bounds__(THREADS)
    float_tile_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    __shared__ __align__(16) Staged staged;
    __shared__ PairInfo info[PAIRS];
    static_assert(sizeof staged >= PAIRS * SUMS_STRIDE * sizeof(float));
    pdl_wait(job, clock);
    const int pieces = float_pieces(job);
    Tile tile(job, blockIdx.x / pieces);
    tile.find_pairs(job);
    const int first = blockIdx.x % pieces * PAIRS;
    const int count = min(tile.pairs.count - first, PAIRS);
    if (count <= 0) {
        return;
    }

    const int pair = tile.pair(job, first + min((int)threadIdx.x / LOADERS, count - 1));
    const int input_row = job.input_row(pair);
    if (threadIdx.x % LOADERS == 0) {
        info[threadIdx.x / LOADERS] = {pair, tile.used(job) ? job.float_factors[input_row] : 0};
    }
    float sums[EACH][EACH] = {};
    if (tile.used(job)) {
        multiply(job, tile, hx_matrix_row(&job.args.input, input_row), staged, sums);
    }
    float *table = reinterpret_cast<float *>(&staged);
#pragma unroll
    for (int i = 0; i < EACH * EACH; i++) {
        table[(warp_id() * EACH + i / EACH) * SUMS_STRIDE + lane_id() + i % EACH * WARP] =
            sums[i / EACH][i % EACH];
    }
    __syncthreads();
    write_tile<THREADS>(job, tile, table, info, count);
}

} // namespace

hx_status multiply_in_float(hx_queue *queue, const Tiled &job) {
    const int64_t blocks =
        (int64_t)job.most_tiles * job.splits.value * job.row_tiles.value * float_pieces(job);
    return launch(queue, float_tile_kernel, {blocks, THREADS}, job);
}

} // namespace hx
