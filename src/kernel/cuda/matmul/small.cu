/* A small F32 matrix times a few dozen tokens, in one kernel: a router in batched decode. That is
 * too little work for tiles and their extra launches. A block makes a patch of the outputs, and its
 * threads divide the columns. */
#include "kernel/cuda/matmul/matmul.cuh"

namespace hx {
namespace {

constexpr int THREADS = 256;
constexpr int ROWS = 4;
constexpr int TOKENS = 8;
constexpr int SQUARES = ROWS; /* a token's sums end with that of its squares */
constexpr int SUM_LANES = 8;  /* lanes that add up one sum */

struct Small {
    hx_matmul_args args;
    Divisor row_patches;
};

/* Rows and tokens past the last repeat it. */
HX_DEVICE void multiply(const hx_matmul_args &args, int first_row, int first_token,
                        float (&sums)[TOKENS][ROWS + 1]) {
    const hx_weights &weights = args.weights[0];
#pragma unroll 2
    for (int column = 4 * threadIdx.x; column < (int)args.columns; column += 4 * THREADS) {
        const Quad scales = args.input_norm.weight
                                ? load_aligned_quad(args.input_norm.weight, HX_F32, column)
                                : Quad{1, 1, 1, 1};
        Quad rows[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const int first = min(first_row + row, (int)weights.rows - 1) * (int)args.columns;
            rows[row] = load_aligned_quad(weights.data, HX_F32, first + column) * scales;
        }
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            const char *row =
                hx_matrix_row(&args.input, min(first_token + token, (int)args.tokens - 1));
            const Quad input = load_aligned_quad(row, HX_F32, column);
#pragma unroll
            for (int i = 0; i <= ROWS; i++) {
                sums[token][i] = dot(input, i == SQUARES ? input : rows[i], sums[token][i]);
            }
        }
    }
}

HX_DEVICE float sum_parts(const float (&parts)[THREADS]) {
    Quad sum = {};
#pragma unroll
    for (int first = 0; first < THREADS; first += 4 * SUM_LANES) {
        sum = sum + load_aligned_quad(parts, HX_F32, first + threadIdx.x % SUM_LANES * 4);
    }
    return sum_lanes(dot(sum, {1, 1, 1, 1}), SUM_LANES);
}

__global__ void __launch_bounds__(THREADS, 2)
    small_kernel(const __grid_constant__ Small job, uint64_t *clock) {
    extern __shared__ __align__(16) float parts[][ROWS + 1][THREADS];
    const hx_matmul_args &args = job.args;
    const hx_weights &weights = args.weights[0];
    int patch = blockIdx.x;
    const int first_row = job.row_patches.split_off(patch) * ROWS, first_token = patch * TOKENS;
    if (first_token == 0 && warp_id() == 0) {
        prefetch_by_warp(static_cast<const float *>(weights.data) + first_row * args.columns,
                         min(ROWS, (int)weights.rows - first_row) * (int)args.columns * 4);
    }
    pdl_wait(job, clock);

    float sums[TOKENS][ROWS + 1] = {};
    multiply(args, first_row, first_token, sums);
#pragma unroll
    for (int i = 0; i < TOKENS * (ROWS + 1); i++) {
        parts[i / (ROWS + 1)][i % (ROWS + 1)][threadIdx.x] = sums[i / (ROWS + 1)][i % (ROWS + 1)];
    }
    __syncthreads();

    static_assert(THREADS == TOKENS * WARP && WARP == ROWS * SUM_LANES);
    const int token = first_token + warp_id(), row = first_row + lane_id() / SUM_LANES;
    const float sum = sum_parts(parts[warp_id()][lane_id() / SUM_LANES]);
    const float squares = sum_parts(parts[warp_id()][SQUARES]);
    if (token < args.tokens && row < weights.rows && lane_id() % SUM_LANES == 0) {
        float *output = reinterpret_cast<float *>(hx_matrix_row(&args.output, token)) + row;
        const float result = sum * norm_factor(args.input_norm, squares, (int)args.columns) +
                             (weights.bias ? weights.bias[row] : 0);
        *output = result * args.output_scale + (args.accumulate ? *output : 0);
    }
}

hx_status run_small_matmul(hx_queue *queue, const PlannedMatmul &planned) {
    return launch(queue, small_kernel, planned.grid, planned.kept<Small>());
}

} // namespace

bool plan_small_matmul(const Gpu &gpu, const hx_matmul_args &args, PlannedMatmul *planned) {
    constexpr int64_t MOST_ROWS = 4096, MOST_COLUMNS = 16384;
    const int64_t row_patches = hx_ceil_div(args.weights[0].rows, ROWS);
    const int64_t blocks = row_patches * hx_ceil_div(args.tokens, TOKENS);
    const bool is_quickest = args.tokens > 1 && blocks <= 4 * gpu.multiprocessors;
    const bool fits = !args.expert_ids && hx_matmul_parts(&args) == 1 &&
                      args.weights[0].type == HX_F32 && has_aligned_floats(args) &&
                      args.columns % 4 == 0 && args.columns <= MOST_COLUMNS &&
                      args.weights[0].rows <= MOST_ROWS;
    if (!fits || !(is_quickest || args.exact)) {
        return false;
    }
    planned->run = run_small_matmul;
    planned->grid =
        spread_out({blocks, THREADS, TOKENS * (ROWS + 1) * THREADS * sizeof(float)}, gpu);
    planned->keep(Small{args, Divisor::of(row_patches)});
    return true;
}

} // namespace hx
