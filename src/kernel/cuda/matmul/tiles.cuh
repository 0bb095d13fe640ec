/* Grouped GEMM, for many pairs: the description that its kernels share, and how a tile is written
 * out. */
#ifndef HX_KERNEL_CUDA_MATMUL_TILES_CUH
#define HX_KERNEL_CUDA_MATMUL_TILES_CUH

#include "kernel/cuda/matmul/matmul.cuh"

namespace hx {

constexpr int TILE_ROWS = 128; /* of weights, in two halves */
constexpr int HALF_ROWS = TILE_ROWS / 2;
constexpr int TILE_DEPTH = 128;  /* columns that one step multiplies */
constexpr int SLICE = 256;       /* columns that one warp of a small-M tile multiplies */
constexpr int SMALL_M_TILE = 16; /* pairs */
constexpr int NARROW_TILE = 64;
constexpr int WIDE_TILE = 128;
constexpr int FLOAT_TILE = 32; /* the piece of a tile that one block of the float kernel takes */
constexpr int RING_ROWS = 192;
/* In the ring, a step of the input is eight pairs after eight, each time as a swizzled() tile. */
constexpr int OCTET_BYTES = 8 * TILE_DEPTH * sizeof(__half);

/* Which kernel takes the parts that suit the tensor cores. */
enum class TileKernel { SMALL_M, WARPS, NARROW_RING, WIDE_RING };

/* An expert group, or a tile's worth of one. */
struct alignas(8) PairTile {
    int expert; /* its place in the weights */
    int count;
};

struct Tiled {
    hx_matmul_args args;
    TileKernel kernel;
    int pairs;
    int tile_pairs;
    int most_tiles;

    /* The grouping; NULL for a dense matmul. Tiles past the last have no pairs. */
    int *order;  /* [most_tiles, tile_pairs] */
    int *places; /* [pairs], in that order */
    PairTile *tiles;
    int *counters; /* for more experts than shared memory holds */
    int sorters;   /* blocks that group the pairs; none if an earlier matmul's grouping serves */

    /* The input as F16 for the tensor cores, each row scaled to fit, with the factor that undoes
     * the scaling and completes the norm. Rows are padded to whole steps. */
    __half *halves;
    float *factors;
    float *float_factors; /* the norm's alone, for tiles that read the input as it is */
    int padded_columns;
    /* If each pair has a row of its own and a known place, the rows are written as the ring's
     * stages hold them, [most_tiles, steps, tile_pairs / 8, OCTET_BYTES], and TMA copies them. */
    bool staged_input;
    Divisor places_per_tile;

    /* If set, tiles write plain products here, [splits, pairs, all parts' rows], and a last kernel
     * makes outputs of them. That serves sums over pairs, sums over splits of the columns, and a
     * gate and up of different types. */
    void *products;
    hx_type product_type; /* F32 or BF16 */
    int product_rows;
    Divisor splits;

    bool whole_quads; /* every part's rows are a multiple of 4 */
    bool plain;       /* also, the output is aligned F32, or BF16 that does not accumulate */

    bool fused_gate; /* the halves of a tile are the same rows of gate and up */
    int row_bytes[HX_MATMUL_MAX_PARTS];

    /* A launch handles the parts that one kernel suits. */
    int tile_rows; /* of a part; small-M tiles may have fewer than they could hold */
    Divisor row_tiles;
    int end_tile[HX_MATMUL_MAX_PARTS];

    __host__ __device__ bool in_ring() const {
        return kernel == TileKernel::NARROW_RING || kernel == TileKernel::WIDE_RING;
    }

    Divisor pairs_per_input;
    HX_DEVICE int input_row(int pair) const {
        return pairs_per_input.divide(pair);
    }
};

__host__ __device__ inline int float_pieces(const Tiled &job) {
    return (job.tile_pairs + FLOAT_TILE - 1) / FLOAT_TILE;
}

__host__ __device__ inline int input_rows(const Tiled &job) {
    return job.args.input_per_slot ? job.pairs : (int)job.args.tokens;
}

int count_sorters(const Tiled &job);
/* Groups the pairs and converts the input. */
hx_status prepare_tiles(hx_queue *queue, const Tiled &job);

/* A small-M tile holds all its columns at once, so long rows must be split. */
int fewest_small_m_splits(const Tiled &job, const Gpu &gpu);
int small_m_tile_rows(const Tiled &job, const Gpu &gpu);
hx_status multiply_small_m_tiles(hx_queue *queue, const Tiled &job);

hx_status multiply_by_warps(hx_queue *queue, const Tiled &job, hx_type type);
bool suits_ring(const Tiled &job);
bool suits_narrow_ring(const hx_matmul_args &args);
/* Chooses `kernel`, `tile_pairs` and `splits`. */
void shape_ring_tiles(Tiled &job, const Gpu &gpu);
hx_status multiply_in_ring(hx_queue *queue, const Tiled &job, int first_part);
hx_status multiply_in_float(hx_queue *queue, const Tiled &job);

inline bool suits_tensor_cores(const hx_matmul_args &args, int part) {
    return part < hx_matmul_parts(&args) && args.weights[part].type != HX_F32 &&
           args.columns % 32 == 0;
}

/* Whether one launch can take both parts. The wide ring's slabs are shorter for F16 and BF16. */
inline bool share_a_launch(const Tiled &job, int part, int other) {
    const hx_matmul_args &args = job.args;
    const hx_type type = args.weights[part].type, other_type = args.weights[other].type;
    const bool mixes = job.kernel == TileKernel::SMALL_M ||
                       (job.kernel == TileKernel::WIDE_RING &&
                        hx_type_is_float(type) == hx_type_is_float(other_type));
    return part < hx_matmul_parts(&args) &&
           (type == other_type ||
            (mixes && suits_tensor_cores(args, part) && suits_tensor_cores(args, other)));
}

/* No earlier part takes this one along. */
inline bool leads_a_launch(const Tiled &job, int part) {
    return !(part > 0 && share_a_launch(job, 0, part)) &&
           !(part > 1 && share_a_launch(job, 1, part));
}

/* The most experts whose counters fit in shared memory. */
constexpr int SHARED_COUNTERS = 4096;

/* Without a branch, so that a run of these shares its arithmetic. */
HX_DEVICE void copy_async_if(bool wanted, void *target, const void *source) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
        "@wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(shared_address(target)),
        "l"(source), "r"((int)wanted)
        : "memory");
}

/* What one block multiplies. */
struct Tile {
    PairTile pairs;
    int number; /* of the pairs' tile */
    int first;  /* of its places in the order */
    int split;
    int part;
    int first_row;

    /* Row tiles vary fastest, so that the blocks that run together share their input in L2. */
    HX_DEVICE Tile(const Tiled &job, int block) : number(block) {
        const int row_tile = job.row_tiles.split_off(number);
        split = job.splits.split_off(number);
        first = number * job.tile_pairs;
        pairs = {0, min(job.tile_pairs, job.pairs - first)};
        part = (row_tile >= job.end_tile[0]) + (row_tile >= job.end_tile[1]);
        first_row = (row_tile - (part ? job.end_tile[part - 1] : 0)) * job.tile_rows;
    }

    /* After the PDL wait, if the pairs are grouped. */
    HX_DEVICE void find_pairs(const Tiled &job) {
        if (job.tiles) {
            pairs = job.tiles[number];
        }
    }

    /* Unused pairs have tiles too, which multiply nothing and write zeros. */
    HX_DEVICE bool used(const Tiled &job) const {
        return pairs.expert < job.args.local_experts;
    }

    /* Where this tile's split starts (which = 0) or ends (1) among `count` pieces of a row. */
    HX_DEVICE int split_bound(const Tiled &job, int count, int which) const {
        return job.splits.divide(count * (split + which));
    }

    HX_DEVICE int pair(const Tiled &job, int index) const {
        return job.order ? job.order[first + index] : first + index;
    }

    /* Row `row` of a half. Rows past the matrix repeat its last, and are never written. */
    HX_DEVICE int row_index(const Tiled &job, int half, int row) const {
        return min(first_row + row + (job.fused_gate ? 0 : half * HALF_ROWS),
                   (int)job.args.weights[part].rows - 1);
    }

    HX_DEVICE const char *weight_row(const Tiled &job, int half, int row) const {
        const hx_weights &weights = job.args.weights[job.fused_gate ? half : part];
        return expert_weights(weights, pairs.expert) +
               (int64_t)row_index(job, half, row) * job.row_bytes[part];
    }
};

/* A tile's sums pass through shared memory, [pairs, SUMS_STRIDE], to be written in whole lines. */
constexpr int SUMS_STRIDE = TILE_ROWS + 4;

/* What a block knows of each of its pairs. */
struct alignas(8) PairInfo {
    int pair;
    float factor;
};

HX_DEVICE Quad bias_quad(const hx_matmul_args &args, int part, int expert, int row) {
    const hx_weights &weights = args.weights[part];
    return weights.bias && expert < args.local_experts
               ? load_quad(weights.bias + expert * weights.rows, HX_F32, row, (int)weights.rows)
               : Quad{};
}

/* Writes four of a part's results to an output row. */
HX_DEVICE void write_output(const hx_matmul_args &args, int output_row, int part, int row,
                            const Quad &result) {
    const hx_type type = args.output.type;
    char *output = hx_matrix_row(&args.output, output_row) +
                   first_column_of(args, part) * (type == HX_F32 ? 4 : 2);
    const int end = (int)args.weights[part].rows;
    const Quad scaled = result * args.output_scale;
    store_quad(output, type, row, end,
               args.accumulate ? scaled + load_quad(output, type, row, end) : scaled);
}

HX_DEVICE void *products_of(const Tiled &job, int split, int pair, int part) {
    const int64_t first =
        ((int64_t)split * job.pairs + pair) * job.product_rows + first_column_of(job.args, part);
    return static_cast<char *>(job.products) + first * (job.product_type == HX_F32 ? 4 : 2);
}

/* 2^this threads write the results of one pair. */
HX_DEVICE int quad_bits(const Tiled &job) {
    return job.fused_gate ? 4 : 5;
}

/* A thread's four rows of a tile: makes their results from the sums of a pair. */
struct TileQuad {
    int offset;
    int row;
    Quad bias = {};
    Quad up_bias = {};
    float scale;
    float up_scale = 1;

    HX_DEVICE TileQuad(const Tiled &job, const Tile &tile)
        : offset(4 * (threadIdx.x & ((1 << quad_bits(job)) - 1))), row(tile.first_row + offset),
          scale(weight_scale_of(job.args, tile.part, tile.pairs.expert)) {
        if (!job.products) {
            bias = bias_quad(job.args, tile.part, tile.pairs.expert, row);
        }
        if (job.fused_gate) {
            up_scale = weight_scale_of(job.args, 1, tile.pairs.expert);
            up_bias = bias_quad(job.args, 1, tile.pairs.expert, row);
        }
    }

    HX_DEVICE Quad result(const Tiled &job, bool gated, const float *sums, float factor) const {
        const Quad first = load_aligned_quad(sums, HX_F32, offset) * (factor * scale) + bias;
        if (!gated) {
            return first;
        }
        const Quad up =
            load_aligned_quad(sums + HALF_ROWS, HX_F32, offset) * (factor * up_scale) + up_bias;
        /* As a constant, the commonest activation needs no branch between the four values. */
        return job.args.activation == HX_ACTIVATION_SILU ? activate(HX_ACTIVATION_SILU, first, up)
                                                         : activate(job.args.activation, first, up);
    }
};

/* write_tile() without a branch between a batch's loads, for a fifth of the instructions. */
template <bool GATED, int THREADS>
HX_DEVICE void write_plain_tile(const Tiled &job, const Tile &tile, const TileQuad &quad,
                                const float *sums, const PairInfo *info, int count) {
    constexpr int QUADS = (GATED ? HALF_ROWS : TILE_ROWS) / 4;
    constexpr int STEP = THREADS / QUADS;
    constexpr int BATCH = FLOAT_TILE / STEP; /* every table has room for whole batches */
    const hx_matmul_args &args = job.args;
    const bool in_bf16 = (job.products ? job.product_type : args.output.type) == HX_BF16;
    char *start =
        static_cast<char *>(job.products ? products_of(job, tile.split, 0, 0) : args.output.data) +
        (first_column_of(args, tile.part) + quad.row) * (in_bf16 ? 2 : 4);
    const int64_t stride =
        job.products ? job.product_rows * (in_bf16 ? 2 : 4) : args.output.row_stride;
    const float scale = job.products ? 1 : args.output_scale;
    const bool accumulate = args.accumulate && !job.products;
#pragma unroll 1
    for (int first = threadIdx.x / QUADS; first < count; first += BATCH * STEP) {
        PairInfo own[BATCH];
        Quad earlier[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            own[i] = info[first + i * STEP < count ? first + i * STEP : first];
            if (accumulate) {
                earlier[i] = load_aligned_quad(start + own[i].pair * stride, HX_F32, 0);
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const Quad result =
                quad.result(job, GATED, sums + (first + i * STEP) * SUMS_STRIDE, own[i].factor);
            char *place = start + own[i].pair * stride;
            if (first + i * STEP < count && in_bf16) {
                *reinterpret_cast<uint2 *>(place) = pack_quad<true>(result * scale);
            } else if (first + i * STEP < count) {
                *reinterpret_cast<float4 *>(place) = bit_cast<float4>(result * scale + earlier[i]);
            }
        }
    }
}

HX_DEVICE void write_any_tile(const Tiled &job, const Tile &tile, const TileQuad &quad,
                              const float *sums, const PairInfo *info, int count) {
#pragma unroll 1
    for (int i = threadIdx.x >> quad_bits(job); i < count; i += blockDim.x >> quad_bits(job)) {
        const Quad result =
            quad.result(job, job.fused_gate, sums + i * SUMS_STRIDE, info[i].factor);
        if (job.products) {
            store_quad(products_of(job, tile.split, info[i].pair, tile.part), job.product_type,
                       quad.row, (int)job.args.weights[tile.part].rows, result);
        } else {
            write_output(job.args, info[i].pair, tile.part, quad.row, result);
        }
    }
}

/* Writes out the sums of `count` pairs. THREADS is 0 if the size of the block is not fixed. */
template <int THREADS>
HX_DEVICE void write_tile(const Tiled &job, const Tile &tile, const float *sums,
                          const PairInfo *info, int count) {
    const TileQuad quad(job, tile);
    if (quad.offset >= job.tile_rows || quad.row >= (int)job.args.weights[tile.part].rows) {
        return;
    }
    if constexpr (THREADS > 0) {
        if (job.plain) {
            return job.fused_gate
                       ? write_plain_tile<true, THREADS>(job, tile, quad, sums, info, count)
                       : write_plain_tile<false, THREADS>(job, tile, quad, sums, info, count);
        }
    }
    write_any_tile(job, tile, quad, sums, info, count);
}

} // namespace hx

#endif
