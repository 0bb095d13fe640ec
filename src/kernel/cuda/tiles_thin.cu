/* Thin tiles, of up to 16 slots, whose speed is that of the memory.
 *
 * A block works through its rows in strips of 16, which it copies whole and so in long runs. Each
 * warp has one slice of the columns, and keeps that slice of the input in registers from first to
 * last. It unpacks its weights to F16 as the tensor cores' A operand, and the warps' sums meet in
 * shared memory. */
#include "kernel/cuda/lane_weights.cuh"
#include "kernel/cuda/tiles.cuh"

namespace hx {
namespace {

constexpr int MOST_WARPS = 16; /* of a block, and as many as a multiprocessor has registers for */
constexpr int STRIP_ROWS = 16;
constexpr int OCTETS = THIN_TILE / 8; /* the tensor cores take slots eight at a time */
constexpr int LANE_GROUPS = SLICE / GROUP / 4;

struct Thin {
    Tiled tiled;
    int slice_bytes[HX_MATMUL_MAX_PARTS];
    int warps;
    Divisor row_threads; /* that copy one row */
    bool prefetches;
    int row_stride; /* in shared memory: an odd number of chunks, to spread rows over the banks */
    int stages;     /* strips that shared memory holds */
};

/* Shared memory has these, then two sets of each warp's partial sums, and then the strips. */
struct Results {
    float table[THIN_TILE][SUMS_STRIDE];
    SlotInfo info[THIN_TILE];
};

struct alignas(16) Partial {
    float sums[OCTETS][WARP][4];
};

/* A strip is two halves of eight rows: neighbours, or the same rows of gate and up. */
HX_DEVICE int strip_step(const Tiled &job) {
    return job.fused_gate ? STRIP_ROWS / 2 : STRIP_ROWS;
}

/* One of the 16 rows, through all the strips of a tile. Past the matrix it repeats the last. */
struct StripRow {
    const char *matrix; /* at this split's first column */
    int first, last, row_bytes;

    HX_DEVICE StripRow(const Thin &thin, const Tile &tile, int first_slice, int row) {
        const Tiled &job = thin.tiled;
        const hx_weights &weights = job.args.weights[job.fused_gate ? row / 8 : tile.part];
        matrix =
            expert_weights(weights, tile.slots.expert) + first_slice * thin.slice_bytes[tile.part];
        first = tile.first_row + (job.fused_gate ? row % 8 : row);
        last = (int)weights.rows - 1;
        row_bytes = job.row_bytes[tile.part];
    }

    HX_DEVICE const char *source(int rows_on) const {
        return matrix + (int64_t)min(first + rows_on, last) * row_bytes;
    }

    /* A copy keeps its offset from a multiple of 16. */
    HX_DEVICE int skew(int rows_on) const {
        return (int)(reinterpret_cast<uintptr_t>(source(rows_on)) & 15);
    }
};

/* Each thread copies every so many chunks of one row. */
class StripLoader {
    int index;
    StripRow row;
    int bytes;
    int own_offset;

  public:
    HX_DEVICE StripLoader(const Thin &thin, const Tile &tile, int first_slice, int slices)
        : index(thin.row_threads.divide(threadIdx.x)), row(thin, tile, first_slice, index),
          bytes(min(slices * thin.slice_bytes[tile.part],
                    row.row_bytes - first_slice * thin.slice_bytes[tile.part])),
          own_offset(16 * (threadIdx.x - index * thin.row_threads.value)) {}

    HX_DEVICE void start_copy(const Thin &thin, int rows_on, char *strip) const {
        const int skew = row.skew(rows_on);
        const char *source = row.source(rows_on) - skew;
        const int end = (skew + bytes + (row.first + rows_on < row.last ? 15 : 0)) & ~15;
        char *target = strip + index * thin.row_stride;
#pragma unroll 1
        for (int offset = own_offset; offset < end; offset += (int)blockDim.x) {
            copy_async(target + offset, source + offset);
        }
        if (end < skew + bytes && own_offset == 0) {
            copy_last_bytes(target + end, source + end, skew + bytes - end);
        }
    }
};

/* A warp's slice of every strip. Lane 4g + q has a quarter of it: in rows g and g + 8, and in the
 * input of slots g and g + 8. */
class Slice {
    uint4 input[OCTETS][4 * LANE_GROUPS];
    StripRow rows[2];
    int groups; /* from the slice's start to the matrix's end */
    int own_at; /* in a strip */

    template <typename F>
    HX_DEVICE void multiply_as(const char *upper, const char *lower, int rows_on,
                               float (&sums)[OCTETS][4]) const {
        if (F::BLOCK_VALUES > 1 && sizeof(typename F::Block) % 16 != 0) {
            upper += rows[0].skew(rows_on);
            lower += rows[1].skew(rows_on);
        }
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++) {
            /* Past the end of a row the input is 0, so any finite weights will do. */
            const int own = LANE_GROUPS * (threadIdx.x % 4) + group;
            const int index = F::BLOCK_VALUES < SLICE ? min(own, groups - 1) : own;
            LaneWeights<F> weights[2];
            weights[0].load(upper, index);
            weights[1].load(lower, index);
#pragma unroll
            for (int i = 0; i < GROUP / 4; i++) {
                const uint32_t a[4] = {weights[0].pair(2 * i), weights[1].pair(2 * i),
                                       weights[0].pair(2 * i + 1), weights[1].pair(2 * i + 1)};
#pragma unroll
                for (int octet = 0; octet < OCTETS; octet++) {
                    const uint4 &b = input[octet][4 * group + i / 2];
                    multiply_add<false>(sums[octet], a, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
                }
            }
        }
    }

  public:
    HX_DEVICE Slice(const Thin &thin, const Tile &tile, int first_slice)
        : rows{{thin, tile, first_slice, lane_id() / 4},
               {thin, tile, first_slice, 8 + lane_id() / 4}},
          own_at(lane_id() / 4 * thin.row_stride + warp_id() * thin.slice_bytes[tile.part]) {
        const Tiled &job = thin.tiled;
        const int column = min((first_slice + warp_id()) * SLICE, job.padded_columns - SLICE);
        groups = ((int)job.args.columns - column) / GROUP;
        int slots[OCTETS];
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            slots[octet] = tile.slot(job, min(8 * octet + lane_id() / 4, tile.slots.count - 1));
        }
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const uint4 *source = reinterpret_cast<const uint4 *>(
                job.halves + (int64_t)job.input_row(slots[octet]) * job.padded_columns + column);
            const bool exists = 8 * octet + lane_id() / 4 < tile.slots.count;
#pragma unroll
            for (int i = 0; i < 4 * LANE_GROUPS; i++) {
                input[octet][i] = exists ? __ldcg(source + 4 * i + lane_id() % 4) : uint4{};
            }
        }
    }

    HX_DEVICE void multiply(const Thin &thin, hx_type type, const char *strip, int rows_on,
                            Partial &partial) const {
        const char *upper = strip + own_at, *lower = upper + 8 * thin.row_stride;
        float sums[OCTETS][4] = {};
        with_tensor_format(
            type, [&](auto format) { multiply_as<decltype(format)>(upper, lower, rows_on, sums); });
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            reinterpret_cast<float4 &>(partial.sums[octet][lane_id()]) = {
                sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
        }
    }
};

/* Adds up the warps' sums of one strip. */
HX_DEVICE void tabulate(const Tiled &job, Results &results, const Partial *partials, int slices,
                        int count, int rows_on) {
    const int half_step = job.fused_gate ? HALF_ROWS : 8;
#pragma unroll 1
    for (int i = threadIdx.x; i < (count > 8 ? 2 : 1) * 4 * WARP; i += (int)blockDim.x) {
        float sum = 0;
#pragma unroll 4
        for (int warp = 0; warp < slices; warp++) {
            sum += (&partials[warp].sums[0][0][0])[i];
        }
        const int slot = (i >> 7) * 8 + (i >> 1 & 6) + (i & 1);
        results.table[slot][rows_on + (i >> 1 & 1) * half_step + (i >> 4 & 7)] = sum;
    }
}

HX_DEVICE void multiply(const Thin &thin, const Tile &tile, Results &results, char *memory) {
    const Tiled &job = thin.tiled;
    const int first_slice = tile.split_bound(job, job.padded_columns / SLICE, 0);
    const int slices = tile.split_bound(job, job.padded_columns / SLICE, 1) - first_slice;
    const hx_weights &weights = job.args.weights[tile.part];
    const int rows = min(job.tile_rows, (int)weights.rows - tile.first_row);
    const int step = strip_step(job), strip_bytes = STRIP_ROWS * thin.row_stride;
    const StripLoader loader(thin, tile, first_slice, slices);
    Partial *partials = reinterpret_cast<Partial *>(memory);
    char *strips = memory + 2 * thin.warps * sizeof(Partial);

    int rows_copied = 0, free_stage = 0;
    const auto copy_next = [&] {
        if (rows_copied < rows) {
            loader.start_copy(thin, rows_copied, strips + free_stage * strip_bytes);
        }
        commit_copies();
        rows_copied += step;
        free_stage = free_stage + 1 < thin.stages ? free_stage + 1 : 0;
    };
#pragma unroll 1
    for (int stage = 1; stage < thin.stages; stage++) {
        copy_next();
    }
    const Slice slice(thin, tile, first_slice);
#pragma unroll 1
    for (int rows_on = 0, set = 0;; rows_on += step, set = thin.warps - set) {
        thin.stages == 2 ? await_older_copies<0>() : await_older_copies<1>();
        __syncthreads();
        copy_next(); /* which leaves free_stage at this strip's */
        if (rows_on > 0) {
            tabulate(job, results, partials + thin.warps - set, slices, tile.slots.count,
                     rows_on - step);
        }
        if (rows_on >= rows) {
            break;
        }
        if (warp_id() < slices) {
            slice.multiply(thin, weights.type, strips + free_stage * strip_bytes, rows_on,
                           partials[set + warp_id()]);
        }
    }
}

/* A dense tile is known before the wait. */
HX_DEVICE void prefetch_rows(const Tiled &job) {
    const Tile tile(job, blockIdx.x);
    const int rows = min(job.tile_rows, (int)job.args.weights[tile.part].rows - tile.first_row);
    if (tile.slots.first == 0 && tile.split == 0 && warp_id() <= job.fused_gate) {
        prefetch_by_warp(tile.weight_row(job, warp_id(), 0), rows * job.row_bytes[tile.part]);
    }
}

__global__ void __launch_bounds__(MOST_WARPS *WARP, 1)
    thin_tile_kernel(const __grid_constant__ Thin thin, uint64_t *clock) {
    extern __shared__ __align__(16) char shared[];
    Results &results = *reinterpret_cast<Results *>(shared);
    const Tiled &job = thin.tiled;
    if (thin.prefetches) {
        prefetch_rows(job);
    }
    await_inputs(thin, clock);
    const Tile tile(job, blockIdx.x);
    const int count = tile.slots.count;
    if (count == 0) {
        return;
    }
    const int slot = tile.slot(job, min((int)threadIdx.x, count - 1));
    float factor = 0;
    if (tile.used(job)) {
        multiply(thin, tile, results, shared + sizeof results);
        factor = job.factors[job.input_row(slot)];
    } else {
        for (int i = threadIdx.x; i < THIN_TILE * SUMS_STRIDE; i += (int)blockDim.x) {
            (&results.table[0][0])[i] = 0;
        }
    }
    if (threadIdx.x < THIN_TILE) {
        results.info[threadIdx.x] = {slot, factor};
    }
    __syncthreads();
    write_tile<0>(job, tile, &results.table[0][0], results.info, count);
}

/* ---- Planning ------------------------------------------------------------------------------- */

size_t shared_bytes(const Thin &thin) {
    return sizeof(Results) + 2 * thin.warps * sizeof(Partial) +
           thin.stages * STRIP_ROWS * thin.row_stride;
}

/* A third stage is taken if it leaves room for as many blocks as the registers do. */
Thin plan(const Tiled &job, int splits, const Gpu &gpu) {
    Thin thin = {job};
    int widest = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        if (suits_tensor_cores(job.args, part)) {
            thin.slice_bytes[part] = (int)hx_type_bytes(job.args.weights[part].type, SLICE);
            widest = (int)hx_max(widest, thin.slice_bytes[part]);
        }
    }
    thin.warps = (int)hx_ceil_div(job.padded_columns / SLICE, splits);
    thin.row_threads = Divisor::of(thin.warps * WARP / STRIP_ROWS);
    thin.row_stride = (int)(hx_ceil_div((int64_t)thin.warps * widest + 15, 16) | 1) * 16;
    thin.stages = 3;
    const size_t room = shared_limit(gpu) / hx_max(MOST_WARPS / thin.warps, 1);
    thin.stages = shared_bytes(thin) <= room ? 3 : 2;
    return thin;
}

} // namespace

int fewest_thin_splits(const Tiled &job, const Gpu &gpu) {
    int splits = (int)hx_ceil_div(job.padded_columns, MOST_WARPS * SLICE);
    while (shared_bytes(plan(job, splits, gpu)) > shared_limit(gpu)) {
        splits++;
    }
    return splits;
}

/* Few enough that the blocks fill the card. */
int thin_tile_rows(const Tiled &job, const Gpu &gpu) {
    const int64_t slot_tiles = job.tiles ? hx_min(job.slots, job.args.experts) : job.most_tiles;
    const int64_t strips =
        hx_ceil_div(job.product_width, STRIP_ROWS) * slot_tiles * job.splits.value;
    const int room = gpu.multiprocessors * (MOST_WARPS / plan(job, job.splits.value, gpu).warps);
    return (int)hx_min(hx_ceil_div(strips, room) * STRIP_ROWS, TILE_ROWS);
}

hx_status multiply_thin_tiles(hx_queue *queue, const Tiled &job) {
    const Gpu &gpu = gpu_of(queue);
    Thin thin = plan(job, job.splits.value, gpu);
    const int64_t blocks = (int64_t)job.most_tiles * job.splits.value * job.row_tiles.value;
    thin.prefetches = !job.tiles && blocks <= 2 * gpu.multiprocessors;
    return launch(queue, thin_tile_kernel, {blocks, thin.warps * WARP, shared_bytes(thin)}, thin);
}

} // namespace hx
