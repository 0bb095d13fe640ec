/* A small F32 matrix times up to a few dozen tokens, in one kernel: a router in decode. That is too
 * little work for the matvec kernel's staging, or for tiles and their extra launches. A block makes
 * a patch of the outputs, and its threads divide the columns. */
#include "kernel/cuda/matmul/matmul.cuh"

namespace hx {
namespace {

constexpr int LEAST_THREADS = 256, MOST_THREADS = 512;
constexpr int SUM_LANES = 8; /* that add up one sum */

struct Small {
    hx_matmul_args args;
    Divisor row_patches;
    int first_patch[HX_MATMUL_MAX_PARTS];
    int shape;
};

/* Rows and tokens past the last repeat it. A token's sums end with that of its squares. */
template <int ROWS, int TOKENS>
struct Patch {
    const float *rows[ROWS];
    const char *inputs[TOKENS];
    float sums[TOKENS][ROWS + 1] = {};

    HX_DEVICE Patch(const hx_matmul_args &args, const hx_weights &weights, int first_row,
                    int first_token) {
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            rows[i] = static_cast<const float *>(weights.data) +
                      min(first_row + i, (int)weights.rows - 1) * (int)args.columns;
            compute_now(rows[i]);
        }
        if (first_token == 0 && warp_id() == 0) {
            prefetch_by_warp(rows[0],
                             min(ROWS, (int)weights.rows - first_row) * (int)args.columns * 4);
        }
#pragma unroll
        for (int i = 0; i < TOKENS; i++) {
            inputs[i] = hx_matrix_row(&args.input, min(first_token + i, (int)args.tokens - 1));
            compute_now(inputs[i]);
        }
    }

    /* Four columns of everything. */
    struct Columns {
        Quad scales = {1, 1, 1, 1};
        Quad rows[ROWS] = {}, inputs[TOKENS] = {};
    };

    HX_DEVICE Columns load(const hx_matmul_args &args, int column) const {
        Columns loaded;
        if (column < (int)args.columns) {
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                loaded.rows[i] = load_aligned_quad(rows[i], HX_F32, column);
            }
#pragma unroll
            for (int i = 0; i < TOKENS; i++) {
                loaded.inputs[i] = load_aligned_quad(inputs[i], HX_F32, column);
            }
            if (args.input_norm.weight) {
                loaded.scales = load_aligned_quad(args.input_norm.weight, HX_F32, column);
            }
        }
        return loaded;
    }

    HX_DEVICE void add(const Columns &loaded) {
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            const Quad &input = loaded.inputs[token];
#pragma unroll
            for (int i = 0; i <= ROWS; i++) {
                sums[token][i] =
                    dot(input, i == ROWS ? input : loaded.rows[i] * loaded.scales, sums[token][i]);
            }
        }
    }

    /* A small patch has registers for two steps' loads in flight. */
    HX_DEVICE void multiply(const hx_matmul_args &args) {
        constexpr int STEPS = TOKENS <= 2 ? 2 : 1;
        const int step = 4 * blockDim.x;
#pragma unroll 1
        for (int column = 4 * threadIdx.x; column < (int)args.columns; column += STEPS * step) {
            Columns loaded[STEPS];
#pragma unroll
            for (int i = 0; i < STEPS; i++) {
                loaded[i] = load(args, column + i * step);
            }
#pragma unroll
            for (const Columns &each : loaded) {
                add(each);
            }
        }
    }
};

/* A sum over the block's threads, and another of the same token's squares. */
HX_DEVICE float2 sum_parts(const float *products, const float *squares) {
    Quad sums[2] = {};
#pragma unroll 8
    for (int first = threadIdx.x % SUM_LANES * 4; first < blockDim.x; first += 4 * SUM_LANES) {
        sums[0] = sums[0] + load_aligned_quad(products, HX_F32, first);
        sums[1] = sums[1] + load_aligned_quad(squares, HX_F32, first);
    }
    return {sum_lanes(dot(sums[0], {1, 1, 1, 1}), SUM_LANES),
            sum_lanes(dot(sums[1], {1, 1, 1, 1}), SUM_LANES)};
}

template <int ROWS, int TOKENS>
__global__ void __launch_bounds__(MOST_THREADS)
    small_kernel(const __grid_constant__ Small job, uint64_t *clock) {
    static_assert(ROWS * TOKENS * SUM_LANES <= LEAST_THREADS);
    extern __shared__ __align__(16) float parts[]; /* [TOKENS, ROWS + 1, threads] */
    const hx_matmul_args &args = job.args;
    int token_patch = blockIdx.x;
    const int row_patch = job.row_patches.split_off(token_patch);
    const int part = (row_patch >= job.first_patch[1]) + (row_patch >= job.first_patch[2]);
    const hx_weights &weights = args.weights[part];
    const int first_row = (row_patch - job.first_patch[part]) * ROWS;
    Patch<ROWS, TOKENS> patch(args, weights, first_row, token_patch * TOKENS);
    if (args.input_norm.weight && blockIdx.x == 0 && warp_id() == 1) {
        prefetch_by_warp(args.input_norm.weight, (int)args.columns * 4);
    }
    const int own_row = threadIdx.x / SUM_LANES % ROWS, own_token = threadIdx.x / SUM_LANES / ROWS;
    const int row = first_row + own_row, token = token_patch * TOKENS + own_token;
    int writes = own_token < TOKENS && token < args.tokens && row < weights.rows &&
                 threadIdx.x % SUM_LANES == 0;
    float *output = reinterpret_cast<float *>(hx_matrix_row(&args.output, token)) +
                    first_column_of(args, part) + row;
    compute_now(writes, output);
    pdl_wait(job, clock);

    const float bias = writes && weights.bias ? weights.bias[row] : 0;
    patch.multiply(args);
#pragma unroll
    for (int i = 0; i < TOKENS * (ROWS + 1); i++) {
        parts[i * blockDim.x + threadIdx.x] = patch.sums[i / (ROWS + 1)][i % (ROWS + 1)];
    }
    __syncthreads();
    if (warp_id() * WARP >= ROWS * TOKENS * SUM_LANES) {
        return;
    }
    const float *own = parts + min(own_token, TOKENS - 1) * (ROWS + 1) * blockDim.x;
    const float2 sums = sum_parts(own + own_row * blockDim.x, own + ROWS * blockDim.x);
    if (writes) {
        const float result =
            sums.x * norm_factor(args.input_norm, sums.y, (int)args.columns) + bias;
        *output = result * args.output_scale + (args.accumulate ? *output : 0);
    }
}

struct Shape {
    int rows, tokens;
    void (*kernel)(Small, uint64_t *);
};

template <int ROWS, int TOKENS>
constexpr Shape SHAPE = {ROWS, TOKENS, small_kernel<ROWS, TOKENS>};

constexpr Shape SHAPES[] = {SHAPE<1, 1>, SHAPE<2, 1>, SHAPE<4, 2>, SHAPE<4, 8>};
constexpr int LARGEST_SHAPE = HX_COUNT_OF(SHAPES) - 1;

hx_status run_small_matmul(hx_queue *queue, const PlannedMatmul &planned) {
    const Small job = planned.kept<Small>();
    return launch(queue, SHAPES[job.shape].kernel, planned.grid, job);
}

/* Gives the number of blocks. */
int64_t cut_patches(Small &job) {
    const Shape &shape = SHAPES[job.shape];
    int64_t patches = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        job.first_patch[part] = (int)patches;
        if (part < hx_matmul_parts(&job.args)) {
            patches += hx_ceil_div(job.args.weights[part].rows, shape.rows);
        }
    }
    job.row_patches = Divisor::of(patches);
    return patches * hx_ceil_div(job.args.tokens, shape.tokens);
}

bool fits(const hx_matmul_args &args) {
    constexpr int64_t MOST_ROWS = 4096, MOST_COLUMNS = 16384;
    bool all = !args.expert_ids && args.activation == HX_ACTIVATION_NONE &&
               has_aligned_floats(args) && args.columns % 4 == 0 && args.columns <= MOST_COLUMNS &&
               hx_matmul_width(&args) <= MOST_ROWS;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        all &= args.weights[part].type == HX_F32 && !args.weight_scales[part];
    }
    return all;
}

} // namespace

/* Takes the smallest patch of which the card holds all at once. */
bool plan_small_matmul(const Gpu &gpu, const hx_matmul_args &args, PlannedMatmul *planned) {
    if (!fits(args)) {
        return false;
    }
    Small job = {.args = args, .shape = args.exact ? LARGEST_SHAPE : 0};
    int64_t blocks = cut_patches(job);
    while (job.shape < LARGEST_SHAPE && blocks > gpu.multiprocessors &&
           SHAPES[job.shape + 1].tokens < 2 * args.tokens) {
        job.shape++;
        blocks = cut_patches(job);
    }
    if (blocks > 4 * gpu.multiprocessors && !args.exact) {
        return false;
    }
    const Shape &shape = SHAPES[job.shape];
    const int64_t thread_bytes = shape.tokens * (shape.rows + 1) * sizeof(float);
    const int64_t most = hx_min(MOST_THREADS, shared_limit(gpu) / thread_bytes / WARP * WARP);
    const int64_t threads =
        hx_min(hx_max(hx_round_up(args.columns / 8, WARP), LEAST_THREADS), most);
    planned->run = run_small_matmul;
    planned->grid = spread_out({blocks, (int)threads, (size_t)(threads * thread_bytes)});
    planned->keep(job);
    return true;
}

} // namespace hx
