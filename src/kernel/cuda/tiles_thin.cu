/* Thin tiles, of up to 16 slots, whose speed should be that of the memory.
 *
 * Each warp has one slice of the columns, and keeps that slice of the input in registers from first
 * to last. It works through the tile's rows in strips of 16, unpacking weights to F16 as the tensor
 * cores' A operand. The warps meet only at the end, to add their sums. Any instruction that the
 * loop spends on something else shows in the time, so each format has its own. */
#include "kernel/cuda/lane_weights.cuh"
#include "kernel/cuda/strip.cuh"
#include "kernel/cuda/tiles.cuh"

namespace hx {
namespace {

constexpr int MOST_WARPS = 16;
constexpr int STRIP_ROWS = 16;

/* The tensor cores take slots eight at a time, and each such octet takes registers. */
__host__ __device__ constexpr int resident_warps(int octets) {
    return octets == 1 ? 24 : 16;
}

constexpr int LANE_GROUPS = SLICE / GROUP / 4;

constexpr int STAGES = 2; /* strips that shared memory holds at once */

/* How a part's strips lie in shared memory: as pieces, each of which is one copy and keeps its
 * offset from a multiple of 16. A piece is eight whole rows, or else one row or a split of it. */
struct Pieces {
    int row_bits;
    int stride;
    int slice_bytes;
};

struct Thin {
    Tiled tiled;
    Pieces pieces[HX_MATMUL_MAX_PARTS];
    int warps;
    int strips; /* of a whole tile */
    int octets;
    int stage_bytes;
    bool bulk;
    bool prefetches;
};

/* Shared memory has these, then each warp's sums for each strip, and then the stages, which the
 * table of sums replaces at the end. */
struct alignas(16) Notes {
    SlotInfo info[THIN_TILE];
    Signal filled[STAGES];
    Signal emptied[STAGES];
    unsigned readers[STAGES];

    /* For each half of a strip, the first one's first byte. */
    const char *sources[2];
    int rows_left[2]; /* from there to the matrix's end */
    int row_bytes;
    int split_bytes;
};

/* Of one strip and one octet. */
struct Partial {
    float4 sums[WARP];
};

constexpr int TABLE_BYTES = THIN_TILE * SUMS_STRIDE * sizeof(float);

extern __shared__ Notes shared[];

HX_DEVICE Partial *partials_of(const Thin &thin, int warp) {
    return reinterpret_cast<Partial *>(shared + 1) + warp * thin.strips * thin.octets;
}

HX_DEVICE char *stage_of(const Thin &thin, int stage) {
    return reinterpret_cast<char *>(partials_of(thin, thin.warps)) + stage * thin.stage_bytes;
}

/* A strip is two halves of eight rows: neighbours, or the same rows of gate and up. */
HX_DEVICE int strip_step(const Tiled &job) {
    return job.fused_gate ? STRIP_ROWS / 2 : STRIP_ROWS;
}

/* ---- Copying -------------------------------------------------------------------------------- */

/* Rows past the matrix are left as they are: they spoil only their own sums, which are never
 * written. */
HX_DEVICE Span span_of_piece(const Pieces &pieces, int index, int rows_on) {
    const int row = index << pieces.row_bits, half = row / 8;
    rows_on += row % 8;
    const int rows_left = shared->rows_left[half] - rows_on;
    const int rows = min(rows_left, 1 << pieces.row_bits);
    return {shared->sources[half] + (int64_t)rows_on * shared->row_bytes,
            max(rows, 0) * shared->split_bytes, rows >= rows_left};
}

/* Either one warp has the copy engine copy a strip, or all of the `slices` warps copy it. */
HX_DEVICE void start_copy(const Thin &thin, int part, int slices, int rows_on, int stage) {
    const Pieces &pieces = thin.pieces[part];
#if __CUDA_ARCH__ >= 900
    if (thin.bulk) {
        if (lane_id() < STRIP_ROWS >> pieces.row_bits) {
            span_of_piece(pieces, lane_id(), rows_on)
                .copy_in_bulk(stage_of(thin, stage) + lane_id() * pieces.stride,
                              shared->filled[stage]);
        }
        return;
    }
#endif
    const unsigned crew = slices * WARP / STRIP_ROWS << pieces.row_bits, piece = threadIdx.x / crew;
    span_of_piece(pieces, piece, rows_on)
        .copy_together(stage_of(thin, stage) + piece * pieces.stride, threadIdx.x % crew, crew);
    shared->filled[stage].arrive_after_copies();
}

HX_DEVICE void prepare_signals(const Thin &thin, const Tile &tile, int slices) {
    if (threadIdx.x < STAGES) {
        shared->filled[threadIdx.x].expect(thin.bulk ? STRIP_ROWS >> thin.pieces[tile.part].row_bits
                                                     : slices * WARP);
        shared->emptied[threadIdx.x].expect(slices);
        shared->readers[threadIdx.x] = 0;
    }
}

HX_DEVICE void locate_strips(const Thin &thin, const Tile &tile, int first_slice, int slices) {
    const Tiled &job = thin.tiled;
    if (threadIdx.x < 2) {
        const hx_weights &weights = job.args.weights[job.fused_gate ? threadIdx.x : tile.part];
        const int row = tile.first_row + (job.fused_gate ? 0 : 8 * threadIdx.x);
        const int row_bytes = job.row_bytes[tile.part],
                  slice_bytes = thin.pieces[tile.part].slice_bytes;
        shared->sources[threadIdx.x] = expert_weights(weights, tile.slots.expert) +
                                       (int64_t)row * row_bytes + first_slice * slice_bytes;
        shared->rows_left[threadIdx.x] = (int)weights.rows - row;
        if (threadIdx.x == 0) {
            shared->row_bytes = row_bytes;
            shared->split_bytes = min(slices * slice_bytes, row_bytes - first_slice * slice_bytes);
        }
    }
}

/* Tells whether this warp has a part in filling the stage that `strip` leaves, and if so waits
 * until all have left it. The copy engine needs just one warp: the last, which has no one to wait
 * for. */
HX_DEVICE bool claim_stage(const Thin &thin, int strip, int slices) {
    if (strip < 0) {
        return !thin.bulk || warp_id() == (strip == -1 ? slices - 1 : 0);
    }
    const unsigned stage = strip % STAGES, last = slices - 1;
    shared->emptied[stage].arrive_as_warp();
    if (thin.bulk && !__any_sync(ALL_LANES, lane_id() == 0 &&
                                                atomicInc(shared->readers + stage, last) == last)) {
        return false;
    }
    shared->emptied[stage].await(strip / STAGES);
    return true;
}

/* ---- Multiplying ---------------------------------------------------------------------------- */

/* Lane 4g + q has a quarter of the warp's slice: in rows g and g + 8 of each strip, and in the
 * input of slots g and g + 8. */
template <int OCTETS>
class Slice {
    uint4 input[OCTETS][4 * LANE_GROUPS];
    int groups; /* from its start to the row's end */
    int quarter = lane_id() % 4;
    int rows_at[2]; /* in a stage, but for their skews */
    int skews[2];   /* in the first strip */

    template <typename F>
    HX_DEVICE void multiply_strip(const char *stage, int bytes_on, Partial *partials) const {
        constexpr bool ALIGNED = F::BLOCK_VALUES == 1 || sizeof(typename F::Block) % 16 == 0;
        float sums[OCTETS][4] = {};
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++) {
            /* Past the end of a row the input is 0, so any finite weights will do. */
            const int index = LANE_GROUPS * (quarter & 3) + group;
            LaneWeights<F> weights[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                weights[half].load(stage + rows_at[half] +
                                       (ALIGNED ? 0 : (skews[half] + bytes_on) & 15),
                                   F::BLOCK_VALUES == SLICE ? index : min(index, groups - 1));
            }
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
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            partials[octet].sums[lane_id()] = {sums[octet][0], sums[octet][1], sums[octet][2],
                                               sums[octet][3]};
        }
    }

  public:
    HX_DEVICE void load_input(const Tiled &job, const Tile &tile, int index,
                              const int (&slots)[OCTETS]) {
        groups = ((int)job.args.columns - index * SLICE) / GROUP;
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const bool exists = 8 * octet + lane_id() / 4 < tile.slots.count && groups > 0;
            const int64_t row = job.input_row(exists ? slots[octet] : 0);
            const uint4 *source = reinterpret_cast<const uint4 *>(
                job.halves + row * job.padded_columns + index * SLICE);
#pragma unroll
            for (int i = 0; i < 4 * LANE_GROUPS; i++) {
                input[octet][i] = exists ? __ldcg(source + 4 * i + lane_id() % 4) : uint4{};
            }
        }
    }

    HX_DEVICE void locate_rows(const Pieces &pieces) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = 8 * half + lane_id() / 4, within = row & ((1 << pieces.row_bits) - 1);
            rows_at[half] = (row >> pieces.row_bits) * pieces.stride + within * shared->row_bytes +
                            warp_id() * pieces.slice_bytes;
            skews[half] = (int)reinterpret_cast<uintptr_t>(shared->sources[half]) +
                          (row % 8 - within) * shared->row_bytes;
        }
    }

    HX_DEVICE void multiply(const Thin &thin, int part, unsigned strip) {
        const Tiled &job = thin.tiled;
        /* Or every format's addresses would be worked out once, and hold registers all along. */
        settle(groups, rows_at[0], rows_at[1], quarter);
        with_tensor_format(job.args.weights[part].type, [&](auto format) {
            using F = decltype(format);
            if constexpr (OCTETS > 1 || !F::HAS_CODEBOOK) {
                multiply_strip<F>(stage_of(thin, strip % STAGES),
                                  strip * strip_step(job) * job.row_bytes[part],
                                  partials_of(thin, warp_id()) + strip * OCTETS);
            }
        });
    }
};

/* Adds up the sums of the first `slices` warps. */
HX_DEVICE void tabulate(const Thin &thin, float *table, int slices, int count) {
    const Tiled &job = thin.tiled;
    const int lower = job.fused_gate ? HALF_ROWS : 8;
    const int octet_bits = count > 8;
#pragma unroll 1
    for (int piece = warp_id(); piece < thin.strips << octet_bits; piece += thin.warps) {
        const int strip = piece >> octet_bits, octet = piece & octet_bits;
        Quad sum = {};
#pragma unroll 4
        for (int warp = 0; warp < slices; warp++) {
            sum = sum + bit_cast<Quad>(
                            partials_of(thin, warp)[strip * thin.octets + octet].sums[lane_id()]);
        }
        float *own = table + (8 * octet + lane_id() % 4 * 2) * SUMS_STRIDE +
                     strip * strip_step(job) + lane_id() / 4;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            own[i % 2 * SUMS_STRIDE + i / 2 * lower] = sum.at[i];
        }
    }
}

HX_DEVICE int rows_of(const Tiled &job, const Tile &tile) {
    return min(job.tile_rows, (int)job.args.weights[tile.part].rows - tile.first_row);
}

/* Leaves the sums of the block's warps in shared memory, and the slots' factors. */
template <int OCTETS>
HX_DEVICE void multiply(const Thin &thin, const Tile &tile, int first_slice, int slices,
                        const int (&slots)[OCTETS]) {
    const Tiled &job = thin.tiled;
    Slice<OCTETS> slice;
    slice.load_input(job, tile, first_slice + warp_id(), slots);
    locate_strips(thin, tile, first_slice, slices);
    __syncthreads();
    if (warp_id() >= slices) {
        return;
    }
    slice.locate_rows(thin.pieces[tile.part]);
    const int rows = rows_of(job, tile), step = strip_step(job);
#pragma unroll 1
    for (int strip = -STAGES; strip * step < rows; strip++) { /* the first turns only copy */
        const int stage = strip & (STAGES - 1);
        if (strip >= 0) {
            shared->filled[stage].await(strip / STAGES);
            slice.multiply(thin, tile.part, strip);
        }
        if ((strip + STAGES) * step < rows && claim_stage(thin, strip, slices)) {
            start_copy(thin, tile.part, slices, (strip + STAGES) * step, stage);
        }
    }
}

template <int OCTETS>
__global__ void __launch_bounds__(resident_warps(OCTETS) * WARP, 1)
    thin_tile_kernel(const __grid_constant__ Thin thin, uint64_t *clock) {
    const Tiled &job = thin.tiled;
    Tile tile(job, blockIdx.x);
    if (thin.prefetches && tile.first == 0 && tile.split == 0 && warp_id() <= job.fused_gate) {
        prefetch_by_warp(tile.weight_row(job, warp_id(), 0),
                         rows_of(job, tile) * job.row_bytes[tile.part]);
    }
    const int first_slice = tile.split_bound(job, job.padded_columns / SLICE, 0);
    const int slices = tile.split_bound(job, job.padded_columns / SLICE, 1) - first_slice;
    prepare_signals(thin, tile, slices);
    await_inputs(thin, clock);
    int slots[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        slots[octet] = tile.slot(job, 8 * octet + lane_id() / 4);
    }
    const int slot = tile.slot(job, lane_id() % (8 * OCTETS));
    tile.find_slots(job);
    const int count = tile.slots.count;
    if (count == 0) {
        return;
    }
    if (threadIdx.x < count) {
        shared->info[threadIdx.x].slot = slot;
        copy_word_async(&shared->info[threadIdx.x].factor, job.factors + job.input_row(slot),
                        tile.used(job));
    }
    if (tile.used(job)) {
        multiply(thin, tile, first_slice, slices, slots);
    }
    await_copies();
    __syncthreads();
    float *table = reinterpret_cast<float *>(stage_of(thin, 0));
    tabulate(thin, table, tile.used(job) ? slices : 0, count);
    __syncthreads();
    write_tile<0>(job, tile, table, shared->info, count);
}

/* ---- Planning ------------------------------------------------------------------------------- */

/* Whole rows go together unless they would start on the same banks, and are read a word at a time.
 */
Pieces pieces_of(const Tiled &job, int part, int splits, int warps) {
    const hx_format *format = hx_format_of(job.args.weights[part].type);
    const int slice_bytes = (int)hx_type_bytes(format->type, SLICE);
    const bool together =
        splits == 1 && (job.row_bytes[part] % 64 != 0 || format->block_bytes % 16 == 0);
    const int64_t bytes = together ? 8 * job.row_bytes[part] : warps * slice_bytes;
    return {together ? 3 : 0, (int)(hx_ceil_div(bytes + 15, 16) | 1) * 16, slice_bytes};
}

Thin plan(const Tiled &job, int splits, int strips) {
    Thin thin = {job};
    thin.warps = (int)hx_ceil_div(job.padded_columns / SLICE, splits);
    thin.strips = strips;
    thin.octets = job.tile_slots / 8;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        if (suits_tensor_cores(job.args, part)) {
            const Pieces &pieces = thin.pieces[part] = pieces_of(job, part, splits, thin.warps);
            thin.stage_bytes =
                (int)hx_max(thin.stage_bytes, (STRIP_ROWS >> pieces.row_bits) * pieces.stride);
        }
    }
    return thin;
}

size_t shared_bytes(const Thin &thin) {
    return sizeof(Notes) + thin.warps * thin.strips * thin.octets * sizeof(Partial) +
           hx_max(hx_min(STAGES, thin.strips) * thin.stage_bytes, TABLE_BYTES);
}

/* With fewer, too much of a block's time goes to starting and ending. */
constexpr int LEAST_STRIPS = 4;

} // namespace

int fewest_thin_splits(const Tiled &job, const Gpu &gpu) {
    int splits = (int)hx_ceil_div(job.padded_columns, MOST_WARPS * SLICE);
    while (shared_bytes(plan(job, splits, LEAST_STRIPS)) > shared_limit(gpu)) {
        splits++;
    }
    return splits;
}

/* As many as leave room for all the blocks that registers allow, unless the card wouldn't be full.
 */
int thin_tile_rows(const Tiled &job, const Gpu &gpu) {
    Thin thin = plan(job, job.splits.value, TILE_ROWS / STRIP_ROWS);
    const int residents = resident_warps(thin.octets) / thin.warps;
    while (thin.strips > LEAST_STRIPS &&
           residents * (shared_bytes(thin) + 1024) > shared_limit(gpu)) {
        thin.strips -= 2;
    }
    const int64_t slot_tiles = job.tiles ? hx_min(job.slots, job.args.experts) : job.most_tiles;
    const int64_t strips =
        hx_ceil_div(job.product_width, STRIP_ROWS) * slot_tiles * job.splits.value;
    return (int)hx_min(hx_ceil_div(strips, gpu.multiprocessors * residents), thin.strips) *
           STRIP_ROWS;
}

hx_status multiply_thin_tiles(hx_queue *queue, const Tiled &job) {
    Thin thin = plan(job, job.splits.value, job.tile_rows * (job.fused_gate ? 2 : 1) / STRIP_ROWS);
    const int64_t blocks = (int64_t)job.most_tiles * job.splits.value * job.row_tiles.value;
    thin.bulk = gpu_of(queue).hopper;
    thin.prefetches = !job.tiles && blocks <= 2 * gpu_of(queue).multiprocessors;
    return launch(queue, thin.octets == 1 ? thin_tile_kernel<1> : thin_tile_kernel<2>,
                  {blocks, thin.warps * WARP, shared_bytes(thin)}, thin);
}

} // namespace hx
