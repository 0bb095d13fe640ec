/* Grouped GEMM, for many pairs: the plan, and the kernel that comes after the tiles. */
#include "kernel/cuda/formats/unpack.cuh"
#include "kernel/cuda/matmul/tiles.cuh"

namespace hx {
namespace {

constexpr int THREADS = 128;

HX_DEVICE Quad part_result(const Tiled &job, int pair, int expert, int part, int row) {
    Quad sum = bias_quad(job.args, part, expert, row);
#pragma unroll 1
    for (int split = 0; split < job.splits.value; split++) {
        sum = sum + load_quad(products_of(job, split, pair, part), job.product_type, row,
                              (int)job.args.weights[part].rows);
    }
    return sum;
}

/* The general way to an output: any number of pairs and splits, with biases and an activation. */
HX_DEVICE Quad sum_results(const Tiled &job, int first_pair, int pairs, int part, int row) {
    const hx_matmul_args &args = job.args;
    Quad sum = {};
    for (int pair = first_pair; pair < first_pair + pairs; pair++) {
        const int expert = place_of(args, pair);
        if (expert == args.local_experts) {
            continue;
        }
        Quad result = part_result(job, pair, expert, part, row);
        if (args.activation != HX_ACTIVATION_NONE) {
            result = activate(args.activation, result, part_result(job, pair, expert, 1, row));
        }
        sum = sum + result * (args.slot_weights ? args.slot_weights[pair] : 1);
    }
    return sum;
}

/* Sums `count` aligned quads, `stride` bytes apart, with eight loads in flight. */
template <hx_type TYPE, typename WeightOf>
HX_DEVICE Quad sum_products(const char *first, int row, int64_t stride, int count,
                            WeightOf weight_of) {
    constexpr int BATCH = 8;
    Quad sum = {};
    for (int start = 0; start < count; start += BATCH) {
        Quad quads[BATCH];
        float weights[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int own = min(start + i, count - 1);
            quads[i] = load_aligned_quad(first + own * stride, TYPE, row);
            weights[i] = weight_of(own);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (start + i < count) {
                sum = sum + quads[i] * weights[i];
            }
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
    pdl_wait(job, clock);
    if (part == HX_MATMUL_MAX_PARTS) {
        return;
    }

    const int summed = args.slot_weights ? (int)args.top_k : 1;
    const int pair = output_row * summed, row = 4 * quad;
    const bool bare =
        job.whole_quads && args.activation == HX_ACTIVATION_NONE && !args.weights[part].bias;
    const char *products = static_cast<const char *>(products_of(job, 0, pair, part));
    const int64_t stride = job.product_rows;
    Quad sum;
    if (bare && !args.slot_weights) {
        sum = sum_products<HX_F32>(products, row, 4 * stride * job.pairs, job.splits.value,
                                   [](int) { return 1.0F; });
    } else if (bare && job.splits.value == 1 && !args.expert_map) {
        const auto weight_of = [&](int i) {
            const float weight = args.slot_weights[pair + i];
            return (unsigned)args.expert_ids[pair + i] < (unsigned)args.experts ? weight : 0;
        };
        sum = job.product_type == HX_F32
                  ? sum_products<HX_F32>(products, row, 4 * stride, summed, weight_of)
                  : sum_products<HX_BF16>(products, row, 2 * stride, summed, weight_of);
    } else {
        sum = sum_results(job, pair, summed, part, row);
    }
    write_output(args, output_row, part, row, sum);
}

/* ---- Planning ------------------------------------------------------------------------------- */

bool uses_tensor_cores(const hx_matmul_args &args) {
    return suits_tensor_cores(args, 0) || suits_tensor_cores(args, 1) ||
           suits_tensor_cores(args, 2);
}

/* Those formats are left out of the kernel for eight pairs, whose registers they would overflow. */
bool uses_codebooks(const hx_matmul_args &args) {
    bool uses = false;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        uses |= codebook_of(args.weights[part].type).end > 0;
    }
    return uses;
}

/* Split-K: splits the columns when there are too few tiles to fill the card. */
int choose_splits(const Tiled &job, const Gpu &gpu) {
    const int multiprocessors = gpu.multiprocessors;
    const hx_matmul_args &args = job.args;
    const int64_t tiles = hx_ceil_div(job.product_rows, TILE_ROWS) * job.most_tiles;
    if (!uses_tensor_cores(args)) {
        const int64_t wanted = args.exact ? 4 : 2 * multiprocessors / (tiles * float_pieces(job));
        return (int)hx_max(1, hx_min(hx_min(wanted, 32), args.columns / 64));
    }
    if (job.kernel == TileKernel::SMALL_M) {
        return fewest_small_m_splits(job, gpu);
    }
    const int64_t wanted = (job.tile_pairs == WIDE_TILE ? 2 : 3) * multiprocessors / tiles;
    return (int)hx_max(1, hx_min(hx_min(wanted, 16), args.columns / HX_MAX_BLOCK_VALUES));
}

/* The smallest tile that most experts' pairs fit in. A dense matrix too small to fill the card
 * does better with a few small-M tiles than with splits. */
int choose_tile_pairs(const Tiled &job, const Gpu &gpu) {
    const hx_matmul_args &args = job.args;
    const bool small = job.product_rows < TILE_ROWS * gpu.multiprocessors / 2;
    const int64_t small_m = args.expert_ids                    ? SMALL_M_TILE * 3 / 4
                            : small && uses_tensor_cores(args) ? 3 * SMALL_M_TILE
                                                               : SMALL_M_TILE;
    const int64_t smallest_m = uses_codebooks(args) ? 0
                               : args.expert_ids    ? SMALL_M_TILE / 4
                                                    : SMALL_M_TILE / 2;
    return job.pairs <= smallest_m * args.experts    ? SMALL_M_TILE / 2
           : job.pairs <= small_m * args.experts     ? SMALL_M_TILE
           : job.pairs <= NARROW_TILE * args.experts ? NARROW_TILE
                                                     : WIDE_TILE;
}

/* Small-M tiles of eight pairs are as fast: they read whole rows, and fill the card more evenly. */
bool prefers_ring(const Tiled &job, const Gpu &gpu) {
    const hx_matmul_args &args = job.args;
    if (!gpu.has.wgmma || args.exact || !uses_tensor_cores(args) || !suits_ring(job)) {
        return false;
    }
    return job.kernel == TileKernel::WARPS ||
           (args.expert_ids && job.tile_pairs == SMALL_M_TILE && job.pairs >= gpu.multiprocessors &&
            suits_narrow_ring(args));
}

void choose_shape(Tiled &job, const Gpu &gpu) {
    const hx_matmul_args &args = job.args;
    job.tile_pairs = args.exact ? SMALL_M_TILE : choose_tile_pairs(job, gpu);
    job.kernel = job.tile_pairs <= SMALL_M_TILE ? TileKernel::SMALL_M : TileKernel::WARPS;
    if (prefers_ring(job, gpu)) {
        shape_ring_tiles(job, gpu);
    }
    const bool whole_slices =
        job.kernel == TileKernel::SMALL_M || job.kernel == TileKernel::NARROW_RING;
    job.padded_columns = uses_tensor_cores(args)
                             ? (int)hx_round_up(args.columns, whole_slices ? SLICE : TILE_DEPTH)
                             : 0;
    job.most_tiles = (int)hx_ceil_div(job.pairs, job.tile_pairs);
    if (args.expert_ids) {
        job.most_tiles = (int)hx_min(job.pairs, job.most_tiles + args.experts);
    }
    if (!job.in_ring()) {
        job.splits = Divisor::of(choose_splits(job, gpu));
    }
}

void place_grouping(Tiled &job, const Tiled *earlier, hx_arena *arena) {
    if (earlier && earlier->tile_pairs == job.tile_pairs) {
        job.order = earlier->order;
        job.places = earlier->places;
        job.tiles = earlier->tiles;
        job.counters = earlier->counters;
        return;
    }
    const int64_t experts = job.args.experts;
    job.sorters = count_sorters(job);
    job.order = HX_ARENA_ARRAY(arena, int, (int64_t)job.most_tiles *job.tile_pairs);
    job.places = HX_ARENA_ARRAY(arena, int, job.pairs);
    job.tiles = HX_ARENA_ARRAY(arena, PairTile, job.most_tiles);
    job.counters = HX_ARENA_ARRAY(arena, int, experts < SHARED_COUNTERS ? 0 : experts + 1);
}

/* Once the products outgrow L2, writing and reading them is much of the time. Rounding them to BF16
 * adds little to the error of quantized weights. */
bool suits_bf16_products(const Tiled &job) {
    const hx_matmul_args &args = job.args;
    return job.kernel != TileKernel::SMALL_M && args.slot_weights && job.splits.value == 1 &&
           hx_matmul_parts(&args) == 1 && !hx_type_is_float(args.weights[0].type) &&
           (int64_t)job.pairs * job.product_rows >= 4 << 20;
}

Tiled plan(hx_matmul_plan &matmul, const Tiled *earlier, const Gpu &gpu, hx_arena *arena) {
    const hx_matmul_args &args = matmul.args;
    Tiled job = {args};
    job.pairs = (int)(args.tokens * args.top_k);
    job.pairs_per_input = Divisor::of(args.input_per_slot ? 1 : args.top_k);
    job.whole_quads = true;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        job.product_rows += (int)args.weights[part].rows;
        job.row_bytes[part] = (int)hx_type_bytes(args.weights[part].type, args.columns);
        job.whole_quads &= args.weights[part].rows % 4 == 0;
    }
    job.plain = job.whole_quads &&
                (args.output.type == HX_F32 || (args.output.type == HX_BF16 && !args.accumulate)) &&
                (reinterpret_cast<uintptr_t>(args.output.data) | args.output.row_stride) % 16 == 0;
    choose_shape(job, gpu);
    if (args.expert_ids) {
        place_grouping(job, earlier, arena);
        matmul.lasting_bytes = arena->used;
    }
    job.staged_input = job.in_ring() && input_rows(job) == job.pairs && job.sorters == 0;
    job.places_per_tile = Divisor::of(job.tile_pairs);
    const int64_t half_rows =
        job.staged_input ? (int64_t)job.most_tiles * job.tile_pairs : input_rows(job);
    job.halves = HX_ARENA_ARRAY(arena, __half, half_rows * job.padded_columns);
    job.factors = HX_ARENA_ARRAY(arena, float, input_rows(job));
    job.float_factors = HX_ARENA_ARRAY(arena, float, input_rows(job));

    const int splits = job.splits.value;
    const bool gated = args.activation != HX_ACTIVATION_NONE;
    if (args.slot_weights || splits > 1 ||
        (gated && args.weights[0].type != args.weights[1].type)) {
        job.product_type = suits_bf16_products(job) ? HX_BF16 : HX_F32;
        job.products = hx_arena_take(
            arena, hx_type_bytes(job.product_type, (int64_t)splits * job.pairs * job.product_rows));
    } else {
        job.fused_gate = gated;
    }
    return job;
}

/* A part with a launch of its own may be too small to fill the card with tiles like the others'. */
void narrow_dense_tiles(Tiled &job, const Gpu &gpu) {
    constexpr int LEAST_PAIRS = NARROW_TILE / 4; /* the kernel multiplies no fewer */
    const int64_t blocks_per_tile = (int64_t)job.row_tiles.value * job.splits.value;
    while (job.tile_pairs > LEAST_PAIRS &&
           2 * job.most_tiles * blocks_per_tile <= gpu.multiprocessors) {
        job.tile_pairs /= 2;
        job.most_tiles = (int)hx_ceil_div(job.pairs, job.tile_pairs);
    }
}

/* Multiplies all the parts that share a launch with `first`. */
hx_status multiply_parts_like(hx_queue *queue, Tiled job, int first) {
    const hx_matmul_args &args = job.args;
    const bool in_float = !suits_tensor_cores(args, first);
    const bool small_m = !in_float && job.kernel == TileKernel::SMALL_M;
    const bool ring = !in_float && job.in_ring();
    job.tile_rows = small_m ? small_m_tile_rows(job, gpu_of(queue)) : ring ? RING_ROWS : TILE_ROWS;
    job.tile_rows /= job.fused_gate ? 2 : 1;
    int row_tiles = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        if (share_a_launch(job, part, first) && (part == 0 || !job.fused_gate)) {
            row_tiles += (int)hx_ceil_div(args.weights[part].rows, job.tile_rows);
        }
        job.end_tile[part] = row_tiles;
    }
    job.row_tiles = Divisor::of(row_tiles);
    if (!in_float && job.kernel == TileKernel::WARPS && !args.expert_ids) {
        narrow_dense_tiles(job, gpu_of(queue));
    }
    return in_float  ? multiply_in_float(queue, job)
           : small_m ? multiply_small_m_tiles(queue, job)
           : ring    ? multiply_in_ring(queue, job, first)
                     : multiply_by_warps(queue, job, args.weights[first].type);
}

/* The megakernel groups nothing, and may have taken the matmul whose grouping was to serve. */
bool may_lack_grouping(const hx_queue *queue, const Tiled &job) {
    return job.order && job.args.tokens <= HX_MOST_FUSED_TOKENS && queue->fused_operations > 0;
}

hx_status run_tiles(hx_queue *queue, const PlannedMatmul &planned) {
    Tiled job = planned.kept<Tiled>();
    const hx_matmul_args &args = job.args;
    if (may_lack_grouping(queue, job)) {
        job.sorters = count_sorters(job);
        job.staged_input = false;
    }
    HX_TRY(prepare_tiles(queue, job));
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        HX_TRY(leads_a_launch(job, part) ? multiply_parts_like(queue, job, part) : HX_OK);
    }
    if (!job.products) {
        return HX_OK;
    }
    const int64_t output_rows = args.slot_weights ? args.tokens : job.pairs;
    return launch(queue, finish_kernel, {output_rows * blocks_per_output_row(args), THREADS}, job);
}

} // namespace

void plan_tiles(const Gpu &gpu, hx_matmul_plan &matmul, hx_arena *arena, PlannedMatmul *planned) {
    PlannedMatmul earlier = {};
    if (matmul.routed_like) {
        memcpy(&earlier, matmul.routed_like->job, sizeof earlier);
    }
    const Tiled earlier_job = earlier.kept<Tiled>();
    planned->run = run_tiles;
    planned->keep(plan(matmul, earlier.run == run_tiles ? &earlier_job : nullptr, gpu, arena));
}

} // namespace hx
