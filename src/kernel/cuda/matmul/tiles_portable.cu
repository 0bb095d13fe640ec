/* Tiles on the tensor cores, with mma.sync, for every quantized format, F16 and BF16.
 *
 * Weights are the A operand. Their blocks go to shared memory as the file stores them, and each
 * lane unpacks its own groups to F16 in registers. Pairs are the N dimension, so a tile with
 * few of them skips most of the arithmetic. A warp has 16 rows in each half of the tile. */
#include "kernel/cuda/matmul/lane_weights.cuh"
#include "kernel/cuda/matmul/tiles.cuh"

namespace hx {
namespace {

constexpr int THREADS = 4 * WARP;
constexpr int LANE_ROWS = 4; /* g and g + 8, in each half */
constexpr int FRAGMENTS = TILE_DEPTH / 16;

/* The piece of a row that is in shared memory at a time: one step's worth, or one whole block. */
template <typename F>
struct Slab {
    static constexpr int VALUES = F::BLOCK_VALUES > TILE_DEPTH ? F::BLOCK_VALUES : TILE_DEPTH;
    static constexpr int STEPS = VALUES / TILE_DEPTH;
    static constexpr int BYTES = VALUES / F::BLOCK_VALUES * sizeof(typename F::Block);
    static constexpr bool ALIGNED = F::BLOCK_VALUES == 1 || sizeof(typename F::Block) % 16 == 0;
    static constexpr int CHUNKS =
        (BYTES + (ALIGNED ? 0 : 14 + sizeof(typename F::Block) % 2) + 15) / 16;
    static constexpr int STRIDE = (CHUNKS | 1) * 16; /* odd, to spread rows over the banks */

    static HX_DEVICE int skew(const char *source) {
        return ALIGNED ? 0 : (int)(reinterpret_cast<uintptr_t>(source) & 15);
    }
};

/* The four rows that a lane unpacks. The four lanes that share them also copy them, so weights
 * need no barrier beyond the warp, and registers serve as their second buffer. */
template <typename F>
class WeightRows {
    using S = Slab<F>;
    const char *sources[LANE_ROWS];
    char *staged;
    int row_bytes;
    unsigned last_rows = 0; /* a bit for each that ends its matrix */

    HX_DEVICE char *staged_row(int row) const {
        return staged + row * 8 * S::STRIDE;
    }

    /* Past the end of a row come zeros, which every format reads as weights of 0. */
    HX_DEVICE void copy_row_ends(int start, int own) const {
#pragma unroll
        for (int row = 0; row < LANE_ROWS; row++) {
            const int first = start - S::skew(sources[row] + start);
#pragma unroll 1
            for (int offset = own; offset < 16 * S::CHUNKS; offset += 64) {
                const int bytes = min(row_bytes - first - offset, 16);
                char *target = staged_row(row) + offset;
                if (bytes <= 0) {
                    *reinterpret_cast<uint4 *>(target) = {};
                } else if (bytes < 16 && last_rows >> row & 1) {
                    copy_last_bytes(target, sources[row] + first + offset, bytes);
                } else {
                    copy_async(target, sources[row] + first + offset, bytes);
                }
            }
        }
    }

  public:
    HX_DEVICE WeightRows(const Tiled &job, const Tile &tile, char *shared)
        : staged(shared + (warp_id() * 32 + lane_id() / 4) * S::STRIDE),
          row_bytes(job.row_bytes[tile.part]) {
#pragma unroll
        for (int row = 0; row < LANE_ROWS; row++) {
            const int index = warp_id() * 16 + row % 2 * 8 + lane_id() / 4;
            sources[row] = tile.weight_row(job, row / 2, index);
            last_rows |=
                (tile.row_index(job, row / 2, index) == job.args.weights[tile.part].rows - 1)
                << row;
        }
    }

    HX_DEVICE void start_copy(int step) const {
        const int start = step / S::STEPS * S::BYTES;
        const int own = 16 * (lane_id() % 4);
        if (!(S::ALIGNED && F::BLOCK_VALUES == S::VALUES) && start + 16 * S::CHUNKS > row_bytes) {
            return copy_row_ends(start, own);
        }
#pragma unroll
        for (int row = 0; row < LANE_ROWS; row++) {
            const char *source = sources[row] + (start - S::skew(sources[row] + start) + own);
#pragma unroll
            for (int offset = 0; offset < 16 * S::CHUNKS; offset += 64) {
                if (offset + 64 <= 16 * S::CHUNKS || offset + own < 16 * S::CHUNKS) {
                    copy_async(staged_row(row) + own + offset, source + offset);
                }
            }
        }
    }

    HX_DEVICE void unpack(int step, LaneWeights<F> (&weights)[LANE_ROWS]) const {
#pragma unroll
        for (int row = 0; row < LANE_ROWS; row++) {
            const int skew = S::skew(sources[row] + step / S::STEPS * S::BYTES);
            weights[row].load(staged_row(row) + skew,
                              (unsigned)step % S::STEPS * 4 + threadIdx.x % 4);
        }
    }
};

/* The tile's pairs. A step of their input is a swizzled tile of [PAIRS, TILE_DEPTH] F16, of which
 * each thread copies one chunk of every eighth row. Quarters without pairs are skipped. */
template <int PAIRS>
struct TileInput {
    static constexpr int BYTES = PAIRS * TILE_DEPTH * 2;
    static constexpr int QUARTER = PAIRS / 4, OCTETS = QUARTER / 8;

    struct alignas(4 * OCTETS) Rows {
        int at[OCTETS];
    } rows[4][8]; /* of the input, in the order that threads need them */

    HX_DEVICE void set_row(int index, int input_row) {
        rows[index / QUARTER][index % 8].at[index % QUARTER / 8] = input_row;
    }

    HX_DEVICE void start_copy(char *target, const Tiled &job, int quarter, int step,
                              bool wanted) const {
        const int own_row = threadIdx.x / 16, chunk = threadIdx.x % 16;
        const char *source =
            reinterpret_cast<const char *>(job.halves + (step * TILE_DEPTH + chunk * 8));
        const unsigned row_bytes = job.padded_columns * sizeof(__half);
        const Rows own = rows[quarter][own_row];
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            copy_async_if(
                wanted, target + swizzled<PAIRS>(own_row, chunk) + (quarter * OCTETS + i) * 8 * 128,
                source + (uint64_t)(unsigned)own.at[i] * row_bytes);
        }
    }
};

template <int PAIRS>
using Sums = float[2][PAIRS / 8][4];

/* The A operands of a step, for each half of the tile. */
struct StepWeights {
    uint32_t at[FRAGMENTS][2][4];

    template <typename F>
    HX_DEVICE explicit StepWeights(const LaneWeights<F> (&weights)[LANE_ROWS]) {
#pragma unroll
        for (int i = 0; i < 8 * FRAGMENTS; i++) {
            const int fragment = i / 8, half = i / 4 % 2;
            at[fragment][half][i % 4] =
                weights[2 * half + i % 2].two_halves(2 * fragment + i / 2 % 2);
        }
    }

    /* It has no branch, so that the compiler can put all else between the products. */
    template <int PAIRS>
    HX_DEVICE void multiply_quarter(Sums<PAIRS> &sums, const char *input, int quarter) const {
        constexpr int OCTETS = TileInput<PAIRS>::OCTETS;
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; fragment += 2) {
            const char *own = input + swizzled<PAIRS>(lane_id() % 8, 2 * fragment + lane_id() / 8);
            uint32_t b[OCTETS][4];
#pragma unroll
            for (int n = 0; n < OCTETS; n++) {
                load_matrices(b[n], own + (quarter * OCTETS + n) * 8 * 128);
            }
#pragma unroll
            for (int i = 0; i < 4 * OCTETS; i++) {
                const int k = i / (2 * OCTETS), n = i / 2 % OCTETS, half = i % 2;
                multiply_add<false>(sums[half][quarter * OCTETS + n], at[fragment + k][half],
                                    b[n][2 * k], b[n][2 * k + 1]);
            }
        }
    }
};

template <typename F>
HX_DEVICE int step_bound(const Tiled &job, const Tile &tile, int which) {
    return tile.split_bound(job, job.padded_columns / Slab<F>::VALUES, which) * Slab<F>::STEPS;
}

template <typename F, int PAIRS>
HX_DEVICE void multiply(Sums<PAIRS> &sums, const Tiled &job, const Tile &tile,
                        const WeightRows<F> &rows, const TileInput<PAIRS> &input, char *shared) {
    constexpr int QUARTER = TileInput<PAIRS>::QUARTER;
    const int end_step = step_bound<F>(job, tile, 1);
    const int count = tile.pairs.count;
    const auto buffer_of = [shared](int step) {
        return shared + (step & 1) * TileInput<PAIRS>::BYTES;
    };

    int step = step_bound<F>(job, tile, 0);
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
        input.start_copy(buffer_of(step), job, quarter, step, quarter * QUARTER < count);
    }
    for (; step < end_step; step++) {
        await_copies();
        __syncthreads();
        const int next = step + 1;
        LaneWeights<F> weights[LANE_ROWS];
        rows.unpack(step, weights);
        __syncwarp();
        if (next < end_step && next % Slab<F>::STEPS == 0) {
            rows.start_copy(next);
        }
        const StepWeights operands(weights);
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            if (quarter > 0 && quarter * QUARTER >= count) {
                break;
            }
            input.start_copy(buffer_of(next), job, quarter, next, next < end_step);
            operands.multiply_quarter<PAIRS>(sums, buffer_of(step), quarter);
        }
    }
}

template <int PAIRS>
HX_DEVICE void tabulate(float *table, const Sums<PAIRS> &sums) {
    float *own = table + lane_id() % 4 * 2 * SUMS_STRIDE + warp_id() * 16 + lane_id() / 4;
#pragma unroll
    for (int n = 0; n < PAIRS / 8; n++) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int half = i / 4, lower_row = i / 2 % 2, odd_pair = i % 2;
            own[(8 * n + odd_pair) * SUMS_STRIDE + half * HALF_ROWS + 8 * lower_row] =
                sums[half][n][i % 4];
        }
    }
}

template <typename F, int PAIRS>
constexpr int OPERAND_BYTES = 2 * TileInput<PAIRS>::BYTES + TILE_ROWS *Slab<F>::STRIDE;

/* Warps here wait on their own instructions, so as many as registers and shared memory allow. */
template <typename F, int PAIRS>
__global__ void __launch_bounds__(THREADS, PAIRS == WIDE_TILE ? 2 : 3)
    tensor_tile_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    extern __shared__ __align__(1024) char shared[];
    static_assert(OPERAND_BYTES<F, PAIRS> >=
                  PAIRS * (SUMS_STRIDE * sizeof(float) + sizeof(PairInfo)));
    auto &input = *reinterpret_cast<TileInput<PAIRS> *>(shared + OPERAND_BYTES<F, PAIRS>);
    Tile tile(job, blockIdx.x);
    pdl_wait(job, clock);
    tile.find_pairs(job);
    const int count = tile.pairs.count;
    if (count == 0) {
        return;
    }
    const int pair = tile.pair(job, min((int)threadIdx.x, count - 1));
    float factor = 0;
    Sums<PAIRS> sums = {};
    if (tile.used(job)) {
        const WeightRows<F> rows(job, tile, shared + 2 * TileInput<PAIRS>::BYTES);
        rows.start_copy(step_bound<F>(job, tile, 0));
        factor = job.factors[job.input_row(pair)];
        if (threadIdx.x < PAIRS) {
            input.set_row(threadIdx.x, job.input_row(pair));
        }
        __syncthreads();
        multiply<F, PAIRS>(sums, job, tile, rows, input, shared);
        __syncthreads();
    }
    float *table = reinterpret_cast<float *>(shared);
    PairInfo *info = reinterpret_cast<PairInfo *>(table + PAIRS * SUMS_STRIDE);
    if (threadIdx.x < PAIRS) {
        info[threadIdx.x] = {pair, factor};
    }
    tabulate<PAIRS>(table, sums);
    __syncthreads();
    write_tile<THREADS>(job, tile, table, info, count);
}

template <typename F, int PAIRS>
hx_status launch_tiles(hx_queue *queue, const Tiled &job) {
    constexpr size_t SHARED_BYTES = OPERAND_BYTES<F, PAIRS> + sizeof(TileInput<PAIRS>);
    static_assert(SHARED_BYTES <= PORTABLE_SHARED_BYTES);
    const int64_t blocks = (int64_t)job.most_tiles * job.splits.value * job.row_tiles.value;
    return launch(queue, tensor_tile_kernel<F, PAIRS>, Grid{blocks, THREADS, SHARED_BYTES}, job);
}

template <typename F>
hx_status launch_format(hx_queue *queue, const Tiled &job) {
    if constexpr (F::TYPE == HX_F32) {
        return multiply_in_float(queue, job);
    } else if constexpr (F::HAS_CODEBOOK) {
        /* The wide kernel also takes narrow tiles, and each instance takes seconds to compile. */
        return launch_tiles<F, WIDE_TILE>(queue, job);
    } else {
        return job.tile_pairs == WIDE_TILE ? launch_tiles<F, WIDE_TILE>(queue, job)
                                           : launch_tiles<F, NARROW_TILE>(queue, job);
    }
}

} // namespace

hx_status multiply_by_warps(hx_queue *queue, const Tiled &job, hx_type type) {
#define HX_LAUNCH_CASE(NAME, name, values)                                                         \
    case HX_##NAME:                                                                                \
        return launch_format<HX_FORMAT_TYPE(NAME, name, values)>(queue, job);
    switch (type) { HX_FORMATS(HX_LAUNCH_CASE) }
#undef HX_LAUNCH_CASE
    return HX_FAIL(HX_ERROR_ARGUMENT, "type %d is not supported", type);
}

} // namespace hx
