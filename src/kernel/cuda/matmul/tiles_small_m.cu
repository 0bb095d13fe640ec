/* Small-M tiles, of up to 16 token-expert pairs, which should be bound by memory.
 *
 * Each warp has one slice of the columns, and keeps that slice of the input in registers from first
 * to last. It works through the tile's rows in strips of 16, unpacking weights to F16 as the tensor
 * cores' A operand. The warps meet only at the end, to add their sums. Any instruction that the
 * loop spends on something else shows in the time, so each format has a loop of its own. */
#include "kernel/cuda/matmul/slice.cuh"
#include "kernel/cuda/matmul/strip.cuh"
#include "kernel/cuda/matmul/tiles.cuh"

namespace hx {
namespace {

constexpr int MOST_WARPS = 16;
constexpr int STRIP_ROWS = 16;

/* The tensor cores take pairs eight at a time, and each such octet takes registers. */
__host__ __device__ constexpr int resident_warps(int octets) {
    return octets == 1 ? 24 : 16;
}

constexpr int STAGES = 2; /* strips that shared memory holds at once */

/* How a part's strips lie in shared memory: as pieces, each of which is one copy. A piece is eight
 * whole rows, or else one row or a split of it. */
struct Pieces {
    int bits; /* a strip has 2^bits */
    int stride;
    int slice_bytes;
    Divisor copiers; /* the threads that copy one, if TMA doesn't */

    HX_DEVICE int rows() const {
        return STRIP_ROWS >> bits;
    }
};

struct SmallM {
    Tiled tiled;
    Pieces pieces[HX_MATMUL_MAX_PARTS];
    int warps;
    int strips; /* of a whole tile */
    int octets;
    bool tma;
    int stage_bytes;
    int partials_at, stages_at; /* in shared memory; the table of sums replaces the stages */
};

/* The start of shared memory. A Span follows for each piece of each strip. */
struct alignas(16) Notes {
    PairInfo info[SMALL_M_TILE];
    Mbarrier filled[STAGES];
    Mbarrier emptied[STAGES];
    unsigned readers[STAGES];
};

/* A warp's sums for one strip and one octet. */
struct Partial {
    float4 sums[WARP];
};

constexpr int TABLE_BYTES = SMALL_M_TILE * SUMS_STRIDE * sizeof(float);

extern __shared__ Notes shared[];

HX_DEVICE Span *spans() {
    return reinterpret_cast<Span *>(shared + 1);
}

HX_DEVICE Partial *partials_of(const SmallM &small_m, int warp) {
    return reinterpret_cast<Partial *>(reinterpret_cast<char *>(shared) + small_m.partials_at) +
           warp * small_m.strips * small_m.octets;
}

HX_DEVICE char *stage_of(const SmallM &small_m, unsigned strip) {
    return reinterpret_cast<char *>(shared) + small_m.stages_at +
           strip % STAGES * small_m.stage_bytes;
}

/* A strip is two halves of eight rows: neighbours, or the same rows of gate and up. */
HX_DEVICE int strip_step(const Tiled &job) {
    return job.fused_gate ? STRIP_ROWS / 2 : STRIP_ROWS;
}

/* A tile, with its slices of the columns. */
struct SmallMTile : Tile {
    int first_slice, slices, strips;

    HX_DEVICE explicit SmallMTile(const Tiled &job)
        : Tile(job, blockIdx.x), first_slice(split_bound(job, job.padded_columns / SLICE, 0)),
          slices(split_bound(job, job.padded_columns / SLICE, 1) - first_slice) {
        const int rows = min(job.tile_rows, (int)job.args.weights[part].rows - first_row);
        strips = job.fused_gate ? (rows + 7) / 8 : (rows + STRIP_ROWS - 1) / STRIP_ROWS;
    }

    /* Rows past the matrix are left as they are: they spoil only their own sums, which are never
     * written. */
    HX_DEVICE Span span_of(const SmallM &small_m, int strip, int piece) const {
        const Tiled &job = small_m.tiled;
        const Pieces &pieces = small_m.pieces[part];
        const int own_row = piece * pieces.rows(), row_bytes = job.row_bytes[part];
        const hx_weights &weights = job.args.weights[job.fused_gate ? own_row / 8 : part];
        const int row = first_row + strip * strip_step(job) + (own_row & (strip_step(job) - 1));
        const int rows_left = (int)weights.rows - row,
                  first_byte = first_slice * pieces.slice_bytes;
        return {expert_weights(weights, pairs.expert) + (int64_t)row * row_bytes + first_byte,
                max(min(rows_left, pieces.rows()), 0) *
                    min(slices * pieces.slice_bytes, row_bytes - first_byte),
                rows_left <= pieces.rows()};
    }
};

/* ---- Copying -------------------------------------------------------------------------------- */

/* Without TMA, the whole block copies. Past the last strip, it commits an empty group. */
HX_DEVICE void copy_together(const SmallM &small_m, const Pieces &pieces, int strip, int strips) {
    if (strip < strips) {
        int piece = threadIdx.x;
        compute_now(
            piece); /* compiler barrier: what follows from it would hold registers all along */
        const int thread = pieces.copiers.split_off(piece);
        Span(spans()[(strip << pieces.bits) + piece])
            .copy_together(stage_of(small_m, strip) + piece * pieces.stride, thread,
                           pieces.copiers.value);
    }
    commit_copies();
}

HX_DEVICE void copy_by_tma([[maybe_unused]] const SmallM &small_m,
                           [[maybe_unused]] const Pieces &pieces, [[maybe_unused]] unsigned strip,
                           [[maybe_unused]] int piece) {
#if __CUDA_ARCH__ >= 900
    Span(spans()[(strip << pieces.bits) + piece])
        .copy_by_tma(stage_of(small_m, strip) + piece * pieces.stride,
                     shared->filled[strip % STAGES]);
#endif
}

/* The whole block lists the copies, and starts the first. */
HX_DEVICE void fill_stages(const SmallM &small_m, const SmallMTile &tile) {
    const Pieces &pieces = small_m.pieces[tile.part];
#pragma unroll 1
    for (int i = threadIdx.x; i < tile.strips << pieces.bits; i += (int)blockDim.x) {
        const int strip = i >> pieces.bits, piece = i - (strip << pieces.bits);
        spans()[i] = tile.span_of(small_m, strip, piece);
        if (small_m.tma && strip < STAGES) {
            copy_by_tma(small_m, pieces, strip, piece);
        }
    }
    __syncthreads();
#pragma unroll 1
    for (int strip = 0; strip < STAGES && !small_m.tma; strip++) {
        copy_together(small_m, pieces, strip, tile.strips);
    }
}

HX_DEVICE void prepare_barriers([[maybe_unused]] const SmallM &small_m, [[maybe_unused]] int part) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x < STAGES) {
        shared->filled[threadIdx.x].expect(1 << small_m.pieces[part].bits);
        shared->emptied[threadIdx.x].expect(blockDim.x);
        shared->readers[threadIdx.x] = 0;
    }
    __syncthreads();
#endif
}

HX_DEVICE void await_strip([[maybe_unused]] const SmallM &small_m,
                           [[maybe_unused]] unsigned strip) {
#if __CUDA_ARCH__ >= 900
    if (small_m.tma) {
        return shared->filled[strip % STAGES].await(strip / STAGES);
    }
#endif
    await_older_copies<STAGES - 1>();
    __syncthreads();
}

/* Has a later strip take this one's stage. TMA needs just one warp for that: the last
 * to leave, which has no one to wait for. */
HX_DEVICE void replace_strip(const SmallM &small_m, const Pieces &pieces, unsigned strip,
                             int strips) {
#if __CUDA_ARCH__ >= 900
    if (small_m.tma) {
        const unsigned stage = strip % STAGES, last = small_m.warps - 1;
        if (strip + STAGES < strips) {
            shared->emptied[stage].arrive();
            const bool is_last = lane_id() == 0 && atomicInc(shared->readers + stage, last) == last;
            if (__any_sync(ALL_LANES, is_last) && lane_id() >> pieces.bits == 0) {
                shared->emptied[stage].await(strip / STAGES);
                copy_by_tma(small_m, pieces, strip + STAGES, lane_id());
            }
            __syncwarp();
        }
        return;
    }
#endif
    __syncthreads();
    copy_together(small_m, pieces, strip + STAGES, strips);
}

/* ---- Multiplying ---------------------------------------------------------------------------- */

/* A lane's part in its warp's slice. */
template <int OCTETS>
class Slice {
    LaneInput input[OCTETS];
    int groups;     /* from its start to the row's end */
    int rows_at[2]; /* in a stage, but for their skews */

    template <typename F>
    HX_DEVICE void multiply_strip(const char *stage, const int (&skews)[2],
                                  Partial *partials) const {
        float sums[OCTETS][4] = {};
        const int quarter = threadIdx.x % 4;
        const LaneQuarter<F> rows[2] = {{stage + rows_at[0] + skews[0], quarter, groups - 1},
                                        {stage + rows_at[1] + skews[1], quarter, groups - 1}};
        multiply_slice(sums, rows, input);
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            partials[octet].sums[lane_id()] = {sums[octet][0], sums[octet][1], sums[octet][2],
                                               sums[octet][3]};
        }
    }

  public:
    HX_DEVICE void load_input(const Tiled &job, const Tile &tile, int index,
                              const int (&pairs)[OCTETS]) {
        groups = ((int)job.args.columns - index * SLICE) / GROUP;
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const bool exists = 8 * octet + lane_id() / 4 < tile.pairs.count;
            const int64_t row = job.input_row(exists ? pairs[octet] : 0);
            const uint4 *source = reinterpret_cast<const uint4 *>(
                job.halves + row * job.padded_columns + index * SLICE);
#pragma unroll
            for (int i = 0; i < 2 * GROUP / 8; i++) {
                const uint4 eight = exists ? __ldcg(source + 4 * i + lane_id() % 4) : uint4{};
                input[octet].at[i / 4][i % 4 * 2] = {eight.x, eight.y};
                input[octet].at[i / 4][i % 4 * 2 + 1] = {eight.z, eight.w};
            }
        }
    }

    HX_DEVICE void locate_rows(const Pieces &pieces, int row_bytes, int index) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = 8 * half + lane_id() / 4;
            rows_at[half] = (row << pieces.bits) / STRIP_ROWS * pieces.stride +
                            (row & (pieces.rows() - 1)) * row_bytes + index * pieces.slice_bytes;
        }
    }

    template <typename F>
    HX_DEVICE void multiply(const SmallM &small_m, const Pieces &pieces, int strips) {
        if constexpr (F::TYPE == HX_Q4_K) {
            arrange_for_q4_k(input);
        }
        constexpr bool ALIGNED = F::BLOCK_VALUES == 1 || sizeof(typename F::Block) % 16 == 0;
#pragma unroll 1
        for (int strip = 0; strip < strips; strip++) {
            int skews[2] = {};
#pragma unroll
            for (int half = 0; half < 2 && !ALIGNED; half++) {
                skews[half] = spans()[((strip * STRIP_ROWS + 8 * half + threadIdx.x % WARP / 4)
                                       << pieces.bits) /
                                      STRIP_ROWS]
                                  .skew;
            }
            await_strip(small_m, strip);
            multiply_strip<F>(stage_of(small_m, strip), skews,
                              partials_of(small_m, warp_id()) + strip * OCTETS);
            replace_strip(small_m, pieces, strip, strips);
        }
    }
};

/* Adds up the sums of the first `slices` warps. */
HX_DEVICE void tabulate(const SmallM &small_m, float *table, int slices, int count) {
    const Tiled &job = small_m.tiled;
    const int lower = job.fused_gate ? HALF_ROWS : 8;
    const int octet_bits = count > 8;
#pragma unroll 1
    for (int piece = warp_id(); piece < small_m.strips << octet_bits; piece += small_m.warps) {
        const int strip = piece >> octet_bits, octet = piece & octet_bits;
        Quad sum = {};
#pragma unroll 4
        for (int warp = 0; warp < slices; warp++) {
            sum = sum +
                  bit_cast<Quad>(
                      partials_of(small_m, warp)[strip * small_m.octets + octet].sums[lane_id()]);
        }
        float *own = table + (8 * octet + lane_id() % 4 * 2) * SUMS_STRIDE +
                     strip * strip_step(job) + lane_id() / 4;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            own[i % 2 * SUMS_STRIDE + i / 2 * lower] = sum.at[i];
        }
    }
}

/* In a split with fewer slices than the block has warps, the spare one repeats the last. */
template <int OCTETS>
HX_DEVICE void multiply(const SmallM &small_m, const SmallMTile &tile, const int (&pairs)[OCTETS]) {
    const Tiled &job = small_m.tiled;
    const int index = min(warp_id(), tile.slices - 1);
    Slice<OCTETS> slice;
    slice.load_input(job, tile, tile.first_slice + index, pairs);
    if (job.tiles) {
        fill_stages(small_m, tile);
    }
    slice.locate_rows(small_m.pieces[tile.part], job.row_bytes[tile.part], index);
    with_tensor_format(job.args.weights[tile.part].type, [&](auto format) {
        using F = decltype(format);
        if constexpr (OCTETS > 1 || !F::HAS_CODEBOOK) {
            slice.template multiply<F>(small_m, small_m.pieces[tile.part], tile.strips);
        }
    });
}

template <int OCTETS>
__global__ void __launch_bounds__(resident_warps(OCTETS) * WARP, 1)
    small_m_tile_kernel(const __grid_constant__ SmallM small_m, uint64_t *clock) {
    const Tiled &job = small_m.tiled;
    SmallMTile tile(job);
    prepare_barriers(small_m, tile.part);
    if (!job.tiles) { /* the kernel ahead is ours, and has waited for whatever wrote the weights */
        fill_stages(small_m, tile);
    }
    pdl_wait(small_m, clock);
    int pairs[OCTETS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        pairs[octet] = tile.pair(job, 8 * octet + lane_id() / 4);
    }
    const int pair = tile.pair(job, lane_id() % (8 * OCTETS));
    tile.find_pairs(job);
    const int count = tile.pairs.count;
    if (count == 0) {
        return;
    }
    if (threadIdx.x < count) {
        shared->info[threadIdx.x].pair = pair;
        copy_word_async(&shared->info[threadIdx.x].factor, job.factors + job.input_row(pair),
                        tile.used(job));
    }
    if (tile.used(job)) {
        multiply(small_m, tile, pairs);
    }
    await_copies();
    __syncthreads();
    float *table = reinterpret_cast<float *>(stage_of(small_m, 0));
    tabulate(small_m, table, tile.used(job) ? tile.slices : 0, count);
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
    const int bits = together ? 1 : 4;
    return {bits, (int)(hx_ceil_div(bytes + 15, 16) | 1) * 16, slice_bytes,
            Divisor::of(warps * WARP >> bits)};
}

SmallM plan(const Tiled &job, int splits, int strips) {
    SmallM small_m = {job};
    small_m.warps = (int)hx_ceil_div(job.padded_columns / SLICE, splits);
    small_m.strips = strips;
    small_m.octets = job.tile_pairs / 8;
    int64_t most_pieces = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        if (suits_tensor_cores(job.args, part)) {
            const Pieces &pieces = small_m.pieces[part] =
                pieces_of(job, part, splits, small_m.warps);
            small_m.stage_bytes = (int)hx_max(small_m.stage_bytes, pieces.stride << pieces.bits);
            most_pieces = hx_max(most_pieces, strips << pieces.bits);
        }
    }
    small_m.partials_at = (int)(sizeof(Notes) + most_pieces * sizeof(Span));
    small_m.stages_at =
        small_m.partials_at + small_m.warps * strips * small_m.octets * (int)sizeof(Partial);
    return small_m;
}

size_t shared_bytes(const SmallM &small_m) {
    return small_m.stages_at +
           hx_max(hx_min(STAGES, small_m.strips) * small_m.stage_bytes, TABLE_BYTES);
}

/* With fewer, too much of a block's time goes to starting and ending. */
constexpr int LEAST_STRIPS = 4;

} // namespace

int fewest_small_m_splits(const Tiled &job, const Gpu &gpu) {
    int splits = (int)hx_ceil_div(job.padded_columns, MOST_WARPS * SLICE);
    while (shared_bytes(plan(job, splits, LEAST_STRIPS)) > shared_limit(gpu)) {
        splits++;
    }
    return splits;
}

/* As many as leave room for all the blocks that registers allow, unless the card wouldn't be full.
 */
int small_m_tile_rows(const Tiled &job, const Gpu &gpu) {
    SmallM small_m = plan(job, job.splits.value, TILE_ROWS / STRIP_ROWS);
    const int residents = resident_warps(small_m.octets) / small_m.warps;
    while (small_m.strips > LEAST_STRIPS &&
           residents * (shared_bytes(small_m) + 1024) > shared_limit(gpu)) {
        small_m.strips -= 2;
    }
    const int64_t pair_tiles = job.tiles ? hx_min(job.pairs, job.args.experts) : job.most_tiles;
    const int64_t strips =
        hx_ceil_div(job.product_rows, STRIP_ROWS) * pair_tiles * job.splits.value;
    return (int)hx_min(hx_ceil_div(strips, gpu.multiprocessors * residents), small_m.strips) *
           STRIP_ROWS;
}

hx_status multiply_small_m_tiles(hx_queue *queue, const Tiled &job) {
    SmallM small_m =
        plan(job, job.splits.value, job.tile_rows * (job.fused_gate ? 2 : 1) / STRIP_ROWS);
    const int64_t blocks = (int64_t)job.most_tiles * job.splits.value * job.row_tiles.value;
    small_m.tma = gpu_of(queue).has.tma;
    return launch(queue, small_m.octets == 1 ? small_m_tile_kernel<1> : small_m_tile_kernel<2>,
                  {blocks, small_m.warps * WARP, shared_bytes(small_m)}, small_m);
}

} // namespace hx
