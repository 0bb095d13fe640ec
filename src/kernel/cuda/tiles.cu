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

/* Sixteen columns of an input row, with the norm's weights in them: four from each group of a step.
 *
 * A lane of the tile kernel unpacks 32 neighbouring weights, where the tensor cores expect it to
 * hold 4 scattered columns of every 16. The order of a sum is free, so the input is permuted to
 * suit: column 32q + 4s + e of a step goes to 16s + 8(e / 2) + 2q + e % 2. */
struct Sixteen {
    Quad quads[4];
    float squares = 0;
    float largest = 0;

    static HX_DEVICE void read(Quad (&quads)[4], const void *row, hx_type type, int index,
                               int columns) {
        const int first = (index >> 3) * TILE_DEPTH + 4 * (index & 7);
        if (first + 3 * GROUP + 4 <= columns && holds_aligned_quads(row, type)) {
            return load_aligned_quads(quads, row, type, first, GROUP);
        }
#pragma unroll
        for (int q = 0; q < 4; q++) {
            quads[q] = load_quad(row, type, first + q * GROUP, columns);
        }
    }

    HX_DEVICE void load(const hx_matmul_args &args, const char *row, int index) {
        Quad weights[4];
        read(quads, row, args.input.type, index, (int)args.columns);
        if (args.input_norm.weight) {
            read(weights, args.input_norm.weight, HX_F32, index, (int)args.columns);
        }
#pragma unroll
        for (int q = 0; q < 4; q++) {
            if (args.input_norm.weight) {
                squares += dot(quads[q], quads[q]);
                quads[q] = quads[q] * weights[q];
            }
            largest = fmaxf(largest, largest_magnitude(quads[q]));
        }
    }

    HX_DEVICE void store(uint4 *target, float scale) const {
        const auto pairs = [&](int e) {
            const auto pair = [&](int q) {
                return pack_pair<false>(quads[q].at[e] * scale, quads[q].at[e + 1] * scale);
            };
            return uint4{pair(0), pair(1), pair(2), pair(3)};
        };
        target[0] = pairs(0);
        target[1] = pairs(2);
    }
};

constexpr int MAX_INPUT_THREADS = 512;

/* Converts input rows to F16, one block for each. Only rows too long for that are read twice. */
__global__ void __launch_bounds__(MAX_INPUT_THREADS)
    narrow_input_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    __shared__ float2 warp_totals[MAX_INPUT_THREADS / WARP];
    const hx_matmul_args &args = job.args;
    const char *input = hx_matrix_row(&args.input, blockIdx.x);
    uint4 *halves =
        reinterpret_cast<uint4 *>(job.halves + (int64_t)blockIdx.x * job.padded_columns);
    await_inputs(job, clock);

    Sixteen own;
    int held = -1;
    for (int index = threadIdx.x; (index >> 3) * TILE_DEPTH < args.columns; index += blockDim.x) {
        own.load(args, input, held = index);
    }
    const float2 warp_total = {sum_lanes(own.squares), max_lanes(own.largest)};
    if (lane_id() == 0) {
        warp_totals[warp_id()] = warp_total;
    }
    __syncthreads();
    const int warp = lane_id() % (MAX_INPUT_THREADS / WARP);
    const float2 totals = warp * WARP < blockDim.x ? warp_totals[warp] : float2{};
    const float factor = norm_factor(args.input_norm, sum_lanes(totals.x, MAX_INPUT_THREADS / WARP),
                                     (int)args.columns);
    const float scale = fitting_scale(max_lanes(totals.y, MAX_INPUT_THREADS / WARP));
    if (threadIdx.x == 0) {
        job.float_factors[blockIdx.x] = factor;
        job.factors[blockIdx.x] = factor / scale;
    }
    for (int index = held; index >= 0 && job.padded_columns > 0; index -= (int)blockDim.x) {
        if (index != held) {
            own.load(args, input, index);
        }
        own.store(halves + 2 * index, scale);
    }
}

HX_DEVICE Quad part_result(const Tiled &job, int slot, int expert, int part, int row) {
    Quad sum = bias_quad(job.args, part, expert, row);
#pragma unroll 1
    for (int split = 0; split < job.splits.value; split++) {
        sum = sum + load_quad(products_of(job, split, slot, part), HX_F32, row,
                              (int)job.args.weights[part].rows);
    }
    return sum;
}

/* The general way to an output: any number of slots and splits, with biases and an activation. */
HX_DEVICE Quad sum_results(const Tiled &job, int first_slot, int slots, int part, int row) {
    const hx_matmul_args &args = job.args;
    Quad sum = {};
    for (int slot = first_slot; slot < first_slot + slots; slot++) {
        const int expert = expert_of(args, slot);
        if (expert == args.experts) {
            continue;
        }
        Quad result = part_result(job, slot, expert, part, row);
        if (args.activation != HX_ACTIVATION_NONE) {
            result = activate(args.activation, result, part_result(job, slot, expert, 1, row));
        }
        sum = sum + result * (args.slot_weights ? args.slot_weights[slot] : 1);
    }
    return sum;
}

/* Sums `count` aligned quads, `stride` floats apart, with eight loads in flight. */
template <typename WeightOf>
HX_DEVICE Quad sum_products(const float *first, int64_t stride, int count, WeightOf weight_of) {
    constexpr int BATCH = 8;
    Quad sum = {};
    for (int start = 0; start < count; start += BATCH) {
        Quad quads[BATCH];
        float weights[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            quads[i] = start + i < count
                           ? load_aligned_quad(first + (start + i) * stride, HX_F32, 0)
                           : Quad{};
            weights[i] = weight_of(min(start + i, count - 1));
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            sum = sum + quads[i] * weights[i];
        }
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
    const int slot = output_row * summed, row = 4 * quad;
    const bool bare =
        job.plain && args.activation == HX_ACTIVATION_NONE && !args.weights[part].bias;
    const float *products = products_of(job, 0, slot, part) + row;
    Quad sum;
    if (bare && !args.slot_weights) {
        sum = sum_products(products, (int64_t)job.slots * job.product_width, job.splits.value,
                           [](int) { return 1.0F; });
    } else if (bare && job.splits.value == 1) {
        sum = sum_products(products, job.product_width, summed, [&](int i) {
            const float weight = args.slot_weights[slot + i];
            return (unsigned)args.expert_ids[slot + i] < (unsigned)args.experts ? weight : 0;
        });
    } else {
        sum = sum_results(job, slot, summed, part, row);
    }
    write_output(args, output_row, part, row, sum);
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
    if (count_tensor_parts(args) == 0) {
        const int64_t wanted = 2 * multiprocessors / (tiles * float_pieces(job));
        return (int)hx_max(1, hx_min(hx_min(wanted, 32), args.columns / 64));
    }
    const int64_t wanted = (job.tile_slots == WIDE_TILE ? 2 : 3) * multiprocessors / tiles;
    return (int)hx_max(1, hx_min(hx_min(wanted, 16), args.columns / HX_MAX_BLOCK_VALUES));
}

/* The smallest tile that most experts' slots fit in. */
int choose_tile_slots(const hx_matmul_args &args) {
    const int64_t slots = args.tokens * args.top_k;
    const int64_t thin = args.expert_ids ? THIN_TILE * 3 / 4 : THIN_TILE;
    return slots <= thin * args.experts          ? THIN_TILE
           : slots <= NARROW_TILE * args.experts ? NARROW_TILE
                                                 : WIDE_TILE;
}

bool is_plain(const hx_matmul_args &args) {
    uintptr_t placement = reinterpret_cast<uintptr_t>(args.output.data) | args.output.row_stride;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        placement |= args.weights[part].rows * sizeof(float);
    }
    return args.output.type == HX_F32 && placement % 16 == 0;
}

Tiled plan(const hx_matmul_args &args, int multiprocessors, hx_arena *arena) {
    Tiled job = {args};
    job.slots = (int)(args.tokens * args.top_k);
    job.slots_per_input = Divisor::of(args.input_per_slot ? 1 : args.top_k);
    job.tile_slots = choose_tile_slots(args);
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
    const int splits = choose_splits(job, multiprocessors);
    job.splits = Divisor::of(splits);
    job.plain = is_plain(args);

    const bool gated = args.activation != HX_ACTIVATION_NONE;
    if (args.slot_weights || splits > 1 ||
        (gated && args.weights[0].type != args.weights[1].type)) {
        job.products = HX_ARENA_ARRAY(arena, float, (int64_t)splits *job.slots *job.product_width);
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
    int row_tiles = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        const bool alike = part < hx_matmul_parts(&args) && args.weights[part].type == type;
        if (alike && part < first) {
            return HX_OK;
        }
        if (alike && (part == 0 || !job.fused_gate)) {
            row_tiles +=
                (int)hx_ceil_div(args.weights[part].rows, job.fused_gate ? HALF_ROWS : TILE_ROWS);
        }
        job.end_tile[part] = row_tiles;
    }
    job.row_tiles = Divisor::of(row_tiles);
    if (!suits_tensor_cores(args, type)) {
        return multiply_in_float(queue, job);
    }
    return gpu_of(queue).hopper && job.tile_slots > THIN_TILE
               ? multiply_by_warpgroups(queue, job, type)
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
    const int input_threads =
        (int)hx_min(hx_ceil_div(args.columns, 16 * WARP) * WARP, MAX_INPUT_THREADS);
    HX_TRY(launch(queue, narrow_input_kernel, {input_rows(job), input_threads}, job));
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
