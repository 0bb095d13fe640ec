/* Matmul for many slots: the plan, and the kernels that come before and after the tiles. */
#include "kernel/cuda/tiles.cuh"
#include "kernel/cuda/unpack.cuh"

namespace hx {
namespace {

constexpr int THREADS = 128;

__host__ __device__ int input_rows(const Tiled &job) {
    return job.args.input_per_slot ? job.slots : (int)job.args.tokens;
}

/* A power of two that brings `largest` to between 2^13 and 2^14, well inside F16. */
HX_DEVICE float fitting_scale(float largest) {
    const int exponent = (int)(__float_as_uint(largest) >> 23) - 127;
    return __uint_as_float((uint32_t)(127 + 13 - max(min(exponent, 127), -100)) << 23);
}

/* Converts input rows to F16, one block for each.
 *
 * A lane of the tile kernel unpacks 32 neighbouring weights, where the tensor cores expect it to
 * hold 4 scattered columns of every 16. The order of a sum is free, so the input is permuted to
 * suit: column 32q + 4s + e of a step goes to 16s + 8(e / 2) + 2q + e % 2. */
__global__ void __launch_bounds__(THREADS)
    narrow_input_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    __shared__ float2 warp_totals[THREADS / WARP];
    const hx_matmul_args &args = job.args;
    const int columns = (int)args.columns;
    const char *input = hx_matrix_row(&args.input, blockIdx.x);
    await_inputs(job, clock);

    float squares = 0;
    float largest = 0;
#pragma unroll 4
    for (int column = 4 * threadIdx.x; column < columns; column += 4 * THREADS) {
        const Quad values = load_quad(input, args.input.type, column, columns);
        squares = dot(values, values, squares);
        largest =
            fmaxf(largest,
                  largest_magnitude(apply_norm_weights(args.input_norm, values, column, columns)));
    }
    const float2 own = {sum_lanes(squares), max_lanes(largest)};
    if (lane_id() == 0) {
        warp_totals[warp_id()] = own;
    }
    __syncthreads();
    const float2 totals = warp_totals[lane_id() % (THREADS / WARP)];
    squares = sum_lanes(totals.x, THREADS / WARP);
    const float scale = fitting_scale(max_lanes(totals.y, THREADS / WARP));
    if (threadIdx.x == 0) {
        const float factor = norm_factor(args.input_norm, squares, columns);
        job.float_factors[blockIdx.x] = factor;
        job.factors[blockIdx.x] = factor / scale;
    }

    uint4 *halves =
        reinterpret_cast<uint4 *>(job.halves + (int64_t)blockIdx.x * job.padded_columns);
    for (int sixteen = threadIdx.x; sixteen < job.padded_columns / 16; sixteen += THREADS) {
        uint2 quads[4];
#pragma unroll
        for (int q = 0; q < 4; q++) {
            const int column = sixteen / 8 * TILE_DEPTH + GROUP * q + 4 * (sixteen % 8);
            const Quad values = load_quad(input, args.input.type, column, columns);
            quads[q] = pack_quad<false>(
                apply_norm_weights(args.input_norm, values, column, columns) * scale);
        }
        halves[2 * sixteen] = {quads[0].x, quads[1].x, quads[2].x, quads[3].x};
        halves[2 * sixteen + 1] = {quads[0].y, quads[1].y, quads[2].y, quads[3].y};
    }
}

HX_DEVICE Quad part_result(const Tiled &job, int slot, int expert, int part, int row) {
    Quad sum = bias_quad(job.args, part, expert, row);
#pragma unroll 4
    for (int split = 0; split < job.splits; split++) {
        sum = sum + load_quad(products_of(job, split, slot, part), HX_F32, row,
                              (int)job.args.weights[part].rows);
    }
    return sum;
}

__host__ __device__ int output_quads(const hx_matmul_args &args, int part) {
    const bool stands_alone =
        part == 0 || (args.activation == HX_ACTIVATION_NONE && part < hx_matmul_parts(&args));
    return stands_alone ? (int)(args.weights[part].rows + 3) / 4 : 0;
}

__host__ __device__ int blocks_per_output_row(const hx_matmul_args &args) {
    return (output_quads(args, 0) + output_quads(args, 1) + output_quads(args, 2) + THREADS - 1) /
           THREADS;
}

/* Makes outputs from plain products, four for each thread, always adding in the same order. */
__global__ void __launch_bounds__(THREADS)
    finish_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    const hx_matmul_args &args = job.args;
    const int blocks = blocks_per_output_row(args);
    const int output_row = blockIdx.x / blocks;
    int quad = blockIdx.x % blocks * THREADS + threadIdx.x;
    int part = 0;
    for (; part < HX_MATMUL_MAX_PARTS && quad >= output_quads(args, part); part++) {
        quad -= output_quads(args, part);
    }
    await_inputs(job, clock);
    if (part == HX_MATMUL_MAX_PARTS) {
        return;
    }

    const int summed = args.slot_weights ? (int)args.top_k : 1;
    Quad sum = {};
    for (int slot = output_row * summed; slot < (output_row + 1) * summed; slot++) {
        const int expert = expert_of(args, slot);
        if (expert == args.experts) {
            continue;
        }
        Quad result = part_result(job, slot, expert, part, 4 * quad);
        if (args.activation != HX_ACTIVATION_NONE) {
            result = activate(args.activation, result, part_result(job, slot, expert, 1, 4 * quad));
        }
        sum = sum + result * (args.slot_weights ? args.slot_weights[slot] : 1);
    }
    write_output(args, output_row, part, 4 * quad, sum);
}

/* ---- Planning ------------------------------------------------------------------------------- */

bool suits_tensor_cores(const hx_matmul_args &args, hx_type type) {
    return type != HX_F32 && args.columns % GROUP == 0;
}

int count_tensor_parts(const hx_matmul_args &args) {
    int count = 0;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        count += suits_tensor_cores(args, args.weights[part].type);
    }
    return count;
}

/* Splits the columns when there are too few tiles to fill the card. */
int choose_splits(const Tiled &job, int multiprocessors) {
    const hx_matmul_args &args = job.args;
    const int64_t tiles = hx_ceil_div(job.product_width, TILE_ROWS) * job.most_tiles;
    const int64_t wanted = count_tensor_parts(args) > 0
                               ? 2 * multiprocessors / tiles
                               : 3 * multiprocessors * FLOAT_TILE / (tiles * job.tile_slots);
    return (int)hx_max(1, hx_min(hx_min(wanted, 16), args.columns / HX_MAX_BLOCK_VALUES));
}

Tiled plan(const hx_matmul_args &args, int multiprocessors, hx_arena *arena) {
    Tiled job = {args};
    job.slots = (int)(args.tokens * args.top_k);
    job.slots_per_input = Divisor::of(args.input_per_slot ? 1 : args.top_k);
    job.tile_slots = job.slots > NARROW_TILE * args.experts ? WIDE_TILE : NARROW_TILE;
    job.most_tiles = (int)hx_ceil_div(job.slots, job.tile_slots);
    if (args.expert_ids) {
        job.most_tiles = (int)hx_min(job.slots, job.most_tiles + args.experts);
        job.order = HX_ARENA_ARRAY(arena, int, job.slots);
        job.tiles = HX_ARENA_ARRAY(arena, SlotTile, job.most_tiles);
        job.counters =
            HX_ARENA_ARRAY(arena, int, args.experts < SHARED_COUNTERS ? 0 : args.experts + 1);
    }
    job.padded_columns =
        count_tensor_parts(args) > 0 ? (int)hx_round_up(args.columns, TILE_DEPTH) : 0;
    job.halves = HX_ARENA_ARRAY(arena, __half, (int64_t)input_rows(job) * job.padded_columns);
    job.factors = HX_ARENA_ARRAY(arena, float, input_rows(job));
    job.float_factors = HX_ARENA_ARRAY(arena, float, input_rows(job));
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        job.product_width += (int)args.weights[part].rows;
    }
    job.splits = choose_splits(job, multiprocessors);

    const bool gated = args.activation != HX_ACTIVATION_NONE;
    if (args.slot_weights || job.splits > 1 ||
        (gated && args.weights[0].type != args.weights[1].type)) {
        job.products =
            HX_ARENA_ARRAY(arena, float, (int64_t)job.splits *job.slots *job.product_width);
    } else {
        job.fused_gate = gated;
    }
    return job;
}

/* Multiplies all the parts that have the type of part `first`, unless an earlier one had it. */
hx_status multiply_parts_like(hx_queue *queue, Tiled job, int first) {
    const hx_matmul_args &args = job.args;
    const hx_type type = args.weights[first].type;
    job.row_bytes = (int)hx_type_bytes(type, args.columns);
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        const bool alike = part < hx_matmul_parts(&args) && args.weights[part].type == type;
        if (alike && part < first) {
            return HX_OK;
        }
        if (alike && (part == 0 || !job.fused_gate)) {
            job.row_tiles +=
                (int)hx_ceil_div(args.weights[part].rows, job.fused_gate ? HALF_ROWS : TILE_ROWS);
        }
        job.end_tile[part] = job.row_tiles;
    }
    if (!suits_tensor_cores(args, type)) {
        return multiply_in_float(queue, job);
    }
    return gpu_of(queue).hopper ? multiply_by_warpgroups(queue, job, type)
                                : multiply_by_warps(queue, job, type);
}

} // namespace

hx_status matmul_by_tiles(hx_queue *queue, const hx_matmul_args &args) {
    hx_arena arena = queue->workspace;
    const Tiled job = plan(args, gpu_of(queue).multiprocessors, &arena);
    HX_TRY(hx_queue_claim(queue, &arena));
    if (args.expert_ids) {
        HX_TRY(group_slots(queue, job));
    }
    HX_TRY(launch(queue, narrow_input_kernel, {input_rows(job), THREADS}, job));
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        HX_TRY(multiply_parts_like(queue, job, part));
    }
    if (!job.products) {
        return HX_OK;
    }
    const int64_t output_rows = args.slot_weights ? args.tokens : job.slots;
    return launch(queue, finish_kernel, {output_rows * blocks_per_output_row(args), THREADS}, job);
}

} // namespace hx
