/* Tiles on the tensor cores, for every quantized format, F16 and BF16.
 *
 * Weights are the A operand. Their blocks go to shared memory as the file stores them, and each
 * lane unpacks its own groups to F16 in registers. Slots are on the narrow side, so a tile with
 * few of them skips most of the arithmetic. A warp has 16 rows in each half of the tile.
 *
 * A tier supplies `Cores`, which multiplies one step. */
#ifndef HX_KERNEL_CUDA_MATMUL_TILES_TENSOR_CUH
#define HX_KERNEL_CUDA_MATMUL_TILES_TENSOR_CUH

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
            weights[row].load(staged_row(row) + skew, step % S::STEPS * 4 + lane_id() % 4);
        }
    }
};

/* The tile's slots. A step of their input is a swizzled tile of [SLOTS, TILE_DEPTH] F16, of which
 * each thread copies one chunk of every eighth row. */
template <int SLOTS>
struct TileInput {
    static constexpr int BYTES = SLOTS * TILE_DEPTH * 2;
    static constexpr int BATCH = 4;

    struct alignas(4 * BATCH) Rows {
        int at[BATCH];
    } rows[SLOTS / BATCH]; /* of the input, in the order that threads need them */

    HX_DEVICE void set_row(int index, int input_row) {
        rows[index / (8 * BATCH) * 8 + index % 8].at[index / 8 % BATCH] = input_row;
    }

    HX_DEVICE void start_copy(char *target, const Tiled &job, int count, int step) const {
        const int own_row = threadIdx.x / 16, chunk = threadIdx.x % 16;
        const __half *source = job.halves + (step * TILE_DEPTH + chunk * 8);
        target += swizzled<SLOTS>(own_row, chunk);
#pragma unroll
        for (int first = 0; first < SLOTS; first += 8 * BATCH) {
            if (first > 0 && first >= count) {
                break;
            }
            const Rows own = rows[first / BATCH + own_row];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (SLOTS == WIDE_TILE || first + 8 * i + own_row < count) {
                    copy_async(target + (first + 8 * i) * 128,
                               source + (int64_t)own.at[i] * job.padded_columns);
                }
            }
        }
    }
};

template <int SLOTS>
using Sums = float[2][SLOTS / 8][4];

/* The A operands of one half for columns 16 * fragment onward. */
template <typename F>
HX_DEVICE void make_fragment(uint32_t (&a)[4], const LaneWeights<F> (&weights)[LANE_ROWS], int half,
                             int fragment) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        a[i] = weights[2 * half + i % 2].pair(2 * fragment + i / 2);
    }
}

template <typename F>
HX_DEVICE int step_bound(const Tiled &job, const Tile &tile, int which) {
    return tile.split_bound(job, job.padded_columns / Slab<F>::VALUES, which) * Slab<F>::STEPS;
}

template <typename Cores, typename F, int SLOTS>
HX_DEVICE void multiply(Sums<SLOTS> &sums, const Tiled &job, const Tile &tile,
                        const WeightRows<F> &rows, const TileInput<SLOTS> &input, char *shared) {
    const int end_step = step_bound<F>(job, tile, 1);
    const int count = tile.slots.count;
    const auto buffer_of = [shared](int step) {
        return shared + (step & 1) * TileInput<SLOTS>::BYTES;
    };

    int step = step_bound<F>(job, tile, 0);
    input.start_copy(buffer_of(step), job, count, step);
    for (; step < end_step; step++) {
        await_copies();
        Cores::publish_input();
        __syncthreads();
        const int next = step + 1;
        LaneWeights<F> weights[LANE_ROWS];
        rows.unpack(step, weights);
        __syncwarp();
        if (next < end_step) {
            if (next % Slab<F>::STEPS == 0) {
                rows.start_copy(next);
            }
            input.start_copy(buffer_of(next), job, count, next);
        }
        Cores::template multiply_step<F, SLOTS>(sums, weights, buffer_of(step), count);
    }
}

template <int SLOTS>
HX_DEVICE void tabulate(float *table, const Sums<SLOTS> &sums) {
    float *own = table + lane_id() % 4 * 2 * SUMS_STRIDE + warp_id() * 16 + lane_id() / 4;
#pragma unroll
    for (int n = 0; n < SLOTS / 8; n++) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int half = i / 4, lower_row = i / 2 % 2, odd_slot = i % 2;
            own[(8 * n + odd_slot) * SUMS_STRIDE + half * HALF_ROWS + 8 * lower_row] =
                sums[half][n][i % 4];
        }
    }
}

template <typename F, int SLOTS>
constexpr int OPERAND_BYTES = 2 * TileInput<SLOTS>::BYTES + TILE_ROWS *Slab<F>::STRIDE;

/* Warps here wait on their own instructions, so as many as registers and shared memory allow. */
template <typename Cores, typename F, int SLOTS>
__global__ void __launch_bounds__(THREADS, SLOTS == WIDE_TILE ? 2 : 3)
    tensor_tile_kernel(const __grid_constant__ Tiled job, uint64_t *clock) {
    extern __shared__ __align__(1024) char shared[];
    static_assert(OPERAND_BYTES<F, SLOTS> >=
                  SLOTS * (SUMS_STRIDE * sizeof(float) + sizeof(SlotInfo)));
    auto &input = *reinterpret_cast<TileInput<SLOTS> *>(shared + OPERAND_BYTES<F, SLOTS>);
    Tile tile(job, blockIdx.x);
    await_inputs(job, clock);
    tile.find_slots(job);
    const int count = tile.slots.count;
    if (count == 0) {
        return;
    }
    const int slot = tile.slot(job, min((int)threadIdx.x, count - 1));
    float factor = 0;
    Sums<SLOTS> sums = {};
    if (tile.used(job)) {
        const WeightRows<F> rows(job, tile, shared + 2 * TileInput<SLOTS>::BYTES);
        rows.start_copy(step_bound<F>(job, tile, 0));
        factor = job.factors[job.input_row(slot)];
        if (threadIdx.x < SLOTS) {
            input.set_row(threadIdx.x, job.input_row(slot));
        }
        __syncthreads();
        multiply<Cores, F, SLOTS>(sums, job, tile, rows, input, shared);
        __syncthreads();
    }
    float *table = reinterpret_cast<float *>(shared);
    SlotInfo *info = reinterpret_cast<SlotInfo *>(table + SLOTS * SUMS_STRIDE);
    if (threadIdx.x < SLOTS) {
        info[threadIdx.x] = {slot, factor};
    }
    tabulate<SLOTS>(table, sums);
    __syncthreads();
    write_tile<THREADS>(job, tile, table, info, count);
}

template <typename Cores, typename F, int SLOTS>
hx_status launch_tiles(hx_queue *queue, const Tiled &job) {
    constexpr size_t SHARED_BYTES = OPERAND_BYTES<F, SLOTS> + sizeof(TileInput<SLOTS>);
    static_assert(SHARED_BYTES <= PORTABLE_SHARED_BYTES);
    const int64_t blocks = (int64_t)job.most_tiles * job.splits.value * job.row_tiles.value;
    return launch(queue, tensor_tile_kernel<Cores, F, SLOTS>, {blocks, THREADS, SHARED_BYTES}, job);
}

template <typename Cores, typename F>
hx_status launch_format(hx_queue *queue, const Tiled &job) {
    if constexpr (F::TYPE == HX_F32) {
        return multiply_in_float(queue, job);
    } else if constexpr (F::HAS_CODEBOOK) {
        /* The wide kernel also takes narrow tiles, and each instance takes seconds to compile. */
        return launch_tiles<Cores, F, WIDE_TILE>(queue, job);
    } else {
        return job.tile_slots == WIDE_TILE ? launch_tiles<Cores, F, WIDE_TILE>(queue, job)
                                           : launch_tiles<Cores, F, NARROW_TILE>(queue, job);
    }
}

template <typename Cores>
hx_status launch_type(hx_queue *queue, const Tiled &job, hx_type type) {
#define HX_LAUNCH_CASE(NAME, name, values)                                                         \
    case HX_##NAME:                                                                                \
        return launch_format<Cores, HX_FORMAT_TYPE(NAME, name, values)>(queue, job);
    switch (type) { HX_FORMATS(HX_LAUNCH_CASE) }
#undef HX_LAUNCH_CASE
    return HX_FAIL(HX_ERROR_ARGUMENT, "type %d is not supported", type);
}

} // namespace
} // namespace hx

#endif
