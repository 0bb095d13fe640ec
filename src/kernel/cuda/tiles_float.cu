/* Tiles in plain float32 arithmetic: for F32 weights, which tensor cores would round, and for F16
 * and BF16 rows that are no multiple of 32. */
#include "kernel/cuda/tiles.cuh"

namespace hx {
namespace {

constexpr int THREADS = 256;
constexpr int SLOTS = 32; /* of a tile that one block takes */
constexpr int DEPTH = 32;
constexpr int STRIDE = DEPTH + 4;
constexpr int LOADERS = DEPTH / 4; /* threads that load one row */
constexpr int EACH = 4;            /* rows, and slots, that a thread sums */

struct Staged {
    float weights[TILE_ROWS][STRIDE];
    float input[SLOTS][STRIDE];
};

/* A thread's share of one step, on its way to shared memory. */
struct Fetched {
    Quad weights[EACH];
    Quad input;
};

HX_DEVICE Fetched fetch(const Tiled &job, const Tile &tile, int input_row, int column) {
    const hx_matmul_args &args = job.args;
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        const int row = threadIdx.x / LOADERS + i * SLOTS;
        fetched.weights[i] = load_quad(tile.weight_row(job, row / HALF_ROWS, row % HALF_ROWS),
                                       args.weights[tile.part].type, column, (int)args.columns);
    }
    fetched.input = load_quad(hx_matrix_row(&args.input, input_row), args.input.type, column,
                              (int)args.columns);
    return fetched;
}

/* A warp takes EACH slots, and its lanes every 32nd row. */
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

/* Gives the thread's share of the sum of squares of the input row that it loads. */
HX_DEVICE float multiply(const Tiled &job, const Tile &tile, int input_row, Staged &staged,
                         float (&sums)[EACH][EACH]) {
    const int columns = (int)job.args.columns;
    const int row = threadIdx.x / LOADERS;
    const int offset = threadIdx.x % LOADERS * 4;
    float squares = 0;
    Fetched next = fetch(job, tile, input_row, offset);
    for (int column = offset; column - offset < columns; column += DEPTH) {
        squares = dot(next.input, next.input, squares);
        reinterpret_cast<Quad &>(staged.input[row][offset]) =
            apply_norm_weights(job.args.input_norm, next.input, column, columns);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            reinterpret_cast<Quad &>(staged.weights[row + i * SLOTS][offset]) = next.weights[i];
        }
        __syncthreads();
        next = fetch(job, tile, input_row, column + DEPTH);
        multiply_step(staged, sums);
        __syncthreads();
    }
    return squares;
}

__global__ void __launch_bounds__(THREADS)
    float_tile_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    __shared__ __align__(16) Staged staged;
    __shared__ SlotInfo info[SLOTS];
    static_assert(sizeof staged >= SLOTS * SUMS_STRIDE * sizeof(float));
    await_inputs(clock);
    const int pieces = job.tile_slots / SLOTS;
    const Tile tile(job, blockIdx.x / pieces);
    const int first = blockIdx.x % pieces * SLOTS;
    const int count = min(tile.slots.count - first, SLOTS);
    if (count <= 0) {
        return;
    }

    const int slot = tile.slot(job, first + min((int)threadIdx.x / LOADERS, count - 1));
    const int input_row = job.input_row(slot);
    float sums[EACH][EACH] = {};
    float factor = 0;
    if (tile.used(job)) {
        const float squares = sum_lanes(multiply(job, tile, input_row, staged, sums), LOADERS);
        factor = norm_factor(job.args.input_norm, squares, (int)job.args.columns);
    }
    if (threadIdx.x % LOADERS == 0) {
        info[threadIdx.x / LOADERS] = {slot, factor};
    }
    float *table = reinterpret_cast<float *>(&staged);
#pragma unroll
    for (int i = 0; i < EACH * EACH; i++) {
        table[(warp_id() * EACH + i / EACH) * SUMS_STRIDE + lane_id() + i % EACH * WARP] =
            sums[i / EACH][i % EACH];
    }
    __syncthreads();
    write_tile(job, tile, table, info, count);
}

} // namespace

hx_status multiply_in_float(hx_queue *queue, const Tiled &job) {
    const int64_t blocks = (int64_t)job.most_tiles * job.row_tiles * (job.tile_slots / SLOTS);
    return launch(queue, float_tile_kernel, {blocks, THREADS}, job);
}

} // namespace hx
