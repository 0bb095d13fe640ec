/* The basic tier's grouped GEMM: the plan, and the kernels before and after the tiles. Columns are
 * never split, so a pair's results are the same in any batch. */
#include "kernel/cuda/basic/gemm.cuh"

#include "kernel/cuda/block_scan.cuh"

namespace hx {
namespace {

constexpr int THREADS = 128;

/* No tile has them. */
HX_DEVICE void clear_unused_pairs(const Gemm &job, int input_row) {
    const hx_matmul_args &args = job.args;
    const int count = job.pairs_per_input.value;
    for (int pair = input_row * count; pair < (input_row + 1) * count; pair++) {
        const int end = place_of(args, pair) == args.local_experts ? job.width : 0;
        for (int column = threadIdx.x; column < end; column += THREADS) {
            write_output(args, pair, column, 0);
        }
    }
}

/* A block for each row of the input. */
__global__ void __launch_bounds__(THREADS)
    prepare_kernel(const __grid_constant__ Gemm job, uint64_t *clock) {
    const hx_matmul_args &args = job.args;
    const int columns = (int)args.columns;
    const char *input = hx_matrix_row(&args.input, blockIdx.x);
    pdl_wait(job, clock);
    float squares = 0;
    for (int first = 0; first < columns; first += 8 * THREADS) {
        const int column = first + 8 * threadIdx.x;
        Quad quads[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const Quad values = load_quad(input, args.input.type, column + 4 * i, columns);
            squares = dot(values, values, squares);
            quads[i] = apply_norm_weights(args.input_norm, values, column + 4 * i, columns);
        }
        if (job.groups) {
            quantize(job.groups[((int64_t)blockIdx.x * columns + column) / GROUP], column < columns,
                     quads);
        }
    }
    squares = scan_block(squares).total;
    if (threadIdx.x == 0) {
        job.factors[blockIdx.x] = norm_factor(args.input_norm, squares, columns);
    }
    if (!job.results) {
        clear_unused_pairs(job, blockIdx.x);
    }
}

/* A block for each token. */
__global__ void __launch_bounds__(THREADS)
    sum_kernel(const __grid_constant__ Gemm job, uint64_t *clock) {
    const hx_matmul_args &args = job.args;
    const int first_pair = blockIdx.x * (int)args.top_k;
    pdl_wait(job, clock);
    for (int column = 4 * threadIdx.x; column < job.width; column += 4 * THREADS) {
        Quad sum = {};
        for (int pair = first_pair; pair < first_pair + args.top_k; pair++) {
            if (place_of(args, pair) < args.local_experts) {
                const float *results = job.results + (int64_t)pair * job.width;
                sum = sum + load_quad(results, HX_F32, column, job.width) * args.slot_weights[pair];
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (column + i < job.width) {
                write_output(args, blockIdx.x, column + i, sum.at[i]);
            }
        }
    }
}

int64_t input_rows(const Gemm &job) {
    return job.pairs / job.pairs_per_input.value;
}

int64_t order_capacity(const Gemm &job) {
    return (int64_t)job.pair_tiles * job.tile_pairs;
}

void cut_rows(Gemm &job) {
    const hx_matmul_args &args = job.args;
    int tiles = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        job.first_tile[part] = tiles;
        if (part < hx_matmul_parts(&args)) {
            const hx_weights &weights = args.weights[part];
            job.row_bytes[part] = (int)hx_type_bytes(weights.type, args.columns);
            job.block_bytes[part] = hx_format_of(weights.type)->block_bytes;
            tiles += (int)(!job.gated  ? hx_ceil_div(weights.rows, 2 * HALF_ROWS)
                           : part == 0 ? hx_ceil_div(weights.rows, HALF_ROWS)
                                       : 0);
        }
    }
    job.row_tiles = Divisor::of(tiles);
}

/* Among more experts than can be grouped, pairs seldom meet, so each has a tile to itself. */
void cut_pairs(Gemm &job, const Gpu &gpu, hx_arena *arena) {
    const hx_matmul_args &args = job.args;
    const bool fills_card =
        hx_ceil_div(job.pairs, MANY_PAIRS) * job.row_tiles.value >= gpu.multiprocessors;
    job.tile_pairs = args.experts > HX_MAX_GROUPED_EXPERTS                ? 1
                     : fills_card && job.pairs > FEW_PAIRS * args.experts ? MANY_PAIRS
                                                                          : FEW_PAIRS;
    job.pair_tiles = (int)hx_ceil_div(job.pairs, job.tile_pairs);
    if (args.expert_ids && job.tile_pairs > 1) {
        job.pair_tiles = (int)hx_min(job.pairs, job.pair_tiles + args.experts);
        job.order = HX_ARENA_ARRAY(arena, int32_t, order_capacity(job));
        job.tile_experts = HX_ARENA_ARRAY(arena, int32_t, job.pair_tiles);
        job.order_length = HX_ARENA_ARRAY(arena, int32_t, 1);
    }
}

hx_status group_pairs(hx_queue *queue, const Gemm &job) {
    const hx_slot_blocks_args grouping = {
        .slots = job.pairs,
        .expert_ids = const_cast<int32_t *>(job.args.expert_ids),
        .experts = job.args.experts,
        .block_size = job.tile_pairs,
        .capacity = order_capacity(job),
        .list = job.order,
        .block_experts = job.tile_experts,
        .length = job.order_length,
    };
    return group_slots(queue, &grouping);
}

hx_status run_gemm(hx_queue *queue, const PlannedMatmul &planned) {
    const Gemm job = planned.kept<Gemm>();
    HX_TRY(launch(queue, prepare_kernel, {input_rows(job), THREADS}, job));
    HX_TRY(job.order ? group_pairs(queue, job) : HX_OK);
    HX_TRY(multiply_tiles(queue, job));
    return job.results ? launch(queue, sum_kernel, {job.args.tokens, THREADS}, job) : HX_OK;
}

} // namespace

void plan_tiles(const Gpu &gpu, hx_matmul_plan &matmul, hx_arena *arena, PlannedMatmul *planned) {
    const hx_matmul_args &args = matmul.args;
    Gemm job = {
        .args = args,
        .pairs = (int)(args.tokens * args.top_k),
        .width = (int)hx_matmul_width(&args),
        .gated = args.activation != HX_ACTIVATION_NONE,
        .pairs_per_input = Divisor::of(args.input_per_slot ? 1 : args.top_k),
    };
    cut_rows(job);
    cut_pairs(job, gpu, arena);
    bool has_codes = false;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        has_codes |= has_integer_codes(args.weights[part].type);
    }
    if (has_codes) {
        job.groups = HX_ARENA_ARRAY(arena, InputGroup, args.columns / GROUP * input_rows(job));
    }
    job.factors = HX_ARENA_ARRAY(arena, float, input_rows(job));
    if (args.slot_weights) {
        job.results = HX_ARENA_ARRAY(arena, float, (int64_t)job.pairs *job.width);
    }
    planned->run = run_gemm;
    planned->keep(job);
}

} // namespace hx
