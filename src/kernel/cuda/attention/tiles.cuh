/* How the queries, keys and values of a block of the attention kernel reach shared memory. */
#ifndef HX_KERNEL_CUDA_ATTENTION_TILES_CUH
#define HX_KERNEL_CUDA_ATTENTION_TILES_CUH

#include "kernel/cuda/attention/block.cuh"
#include "kernel/cuda/formats/unpack.cuh"

namespace hx {

constexpr int ATTENTION_THREADS = 4 * WARP;

/* The geometry of a block. Its warps divide the rows, or else the keys and the values. Heads
 * smaller than KEY_SIZE or VALUE_SIZE are padded with zeros. */
template <int KEY_SIZE_, int VALUE_SIZE_, int ROWS_, int KEYS_, int VALUE_WARPS_ = 1, int WARPS = 4>
struct AttentionShape {
    static constexpr int KEY_SIZE = KEY_SIZE_;
    static constexpr int VALUE_SIZE = VALUE_SIZE_;
    static constexpr int ROWS = ROWS_;
    static constexpr int KEYS = KEYS_;
    static constexpr int ROW_WARPS = ROWS == 16 ? 1 : WARPS;
    static constexpr int VALUE_WARPS = VALUE_WARPS_;
    static constexpr int KEY_WARPS = WARPS / ROW_WARPS / VALUE_WARPS;
    static constexpr int WARP_ROWS = ROWS / ROW_WARPS;
    static constexpr int WARP_KEYS = KEYS / KEY_WARPS;
    static constexpr int WARP_VALUES = VALUE_SIZE / VALUE_WARPS;

    static constexpr int QUERY_BYTES = 2 * ROWS * KEY_SIZE;
    static constexpr int TILE_BYTES = 2 * KEYS * KEY_SIZE;
    static constexpr int BUFFERS = QUERY_BYTES + 3 * TILE_BYTES <= PORTABLE_SHARED_BYTES ? 3 : 2;
    static constexpr int SHARED_BYTES = QUERY_BYTES + BUFFERS * TILE_BYTES;
    static constexpr bool BIASED = false;
    static constexpr bool PLAIN = false;
};

/* The bias by distance gets kernels of its own, since it would cost the others registers. */
template <typename Shape>
struct Biased : Shape {
    static constexpr bool BIASED = true;
};

/* Without the code for options on the scores, the largest shapes spill no registers. */
template <typename Shape>
struct Plain : Shape {
    static constexpr bool PLAIN = true;
};

constexpr int ROW_LOADERS = 8; /* threads that copy one row */
constexpr int ROWS_AT_ONCE = ATTENTION_THREADS / ROW_LOADERS;

template <typename Shape, bool BFLOAT>
HX_DEVICE void load_queries(char *tile, const Attention &job, const AttentionBlock &block) {
    const hx_attention_args &args = job.args;
    constexpr int QUADS = Shape::KEY_SIZE / 4 / ROW_LOADERS;
    const int own = threadIdx.x % ROW_LOADERS;
#pragma unroll 2
    for (int first = 0; first < Shape::ROWS; first += ROWS_AT_ONCE) {
        const int row = first + threadIdx.x / ROW_LOADERS;
        const char *query = QueryRow(job, block, row).in(args.q, block);
        const auto store = [&](int quad, const Quad &values) {
            reinterpret_cast<uint2 *>(tile + swizzled<Shape::ROWS>(row, quad >> 1))[quad & 1] =
                pack_quad<BFLOAT>(values);
        };
        if (args.key_size == Shape::KEY_SIZE && holds_aligned_quads(query, args.q.type)) {
            Quad quads[QUADS];
            load_aligned_quads(quads, query, args.q.type, 4 * own, 4 * ROW_LOADERS);
#pragma unroll
            for (int i = 0; i < QUADS; i++) {
                store(own + i * ROW_LOADERS, quads[i]);
            }
        } else {
#pragma unroll 1
            for (int quad = own; quad < Shape::KEY_SIZE / 4; quad += ROW_LOADERS) {
                store(quad, load_quad(query, args.q.type, 4 * quad, (int)args.key_size));
            }
        }
    }
}

/* Converts 32 values of a cached head to the tensor cores' type, and hands them to
 * store(chunk, eight values). A NULL head gives zeros. */
template <bool BFLOAT, typename Store>
HX_DEVICE void convert_group(const char *head, hx_type type, int index, int size, Store store) {
    const auto convert_block = [&](const auto &group) {
        const auto pair = [&](int i) {
            return pack_pair<BFLOAT>(group.value(2 * i), group.value(2 * i + 1));
        };
#pragma unroll
        for (int i = 0; i < 4; i++) {
            store(4 * index + i,
                  uint4{pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3)});
        }
    };
    const bool inside = head && index * GROUP < size;
    if (inside && type == HX_Q8_0) {
        convert_block(unpack(reinterpret_cast<const hx_block_q8_0 *>(head)[index], 0));
    } else if (inside && type == HX_Q4_0) {
        convert_block(unpack(reinterpret_cast<const hx_block_q4_0 *>(head)[index], 0));
    } else {
        const auto four = [&](int first) {
            return inside ? pack_quad<BFLOAT>(load_quad(head, type, first, size)) : uint2{};
        };
#pragma unroll 1
        for (int chunk = 4 * index; chunk < 4 * index + 4; chunk++) {
            const uint2 low = four(8 * chunk), high = four(8 * chunk + 4);
            store(chunk, uint4{low.x, low.y, high.x, high.y});
        }
    }
}

/* Has four warps fill a tile of K or V, from `first_key` on, once await_room() returns. Whatever
 * lies past the keys or past a head becomes zeros, without being read. Each lane finds one row, for
 * all of its warp. */
template <int KEYS, int SIZE, bool BFLOAT, typename AwaitRoom>
HX_DEVICE void fill_tile(char *tile, const Attention &job, const AttentionBlock &block,
                         bool of_values, int first_key, AwaitRoom await_room) {
    constexpr int WARP_ROWS = KEYS / 4;
    const hx_tensor &cache = of_values ? job.args.v : job.args.k;
    const int size = (int)(of_values ? job.args.value_size : job.args.key_size);
    const int first_row = warp_id() % 4 * WARP_ROWS;
    const int rows = block.end_key - first_key - first_row;
    const char *own_head = cached_head(
        cache, job, block, min(first_key + first_row + lane_id() % WARP_ROWS, block.end_key - 1));
    await_room();
    const auto head_of = [=](int row) {
        return reinterpret_cast<const char *>(
            __shfl_sync(ALL_LANES, reinterpret_cast<uint64_t>(own_head), row));
    };
    tile += swizzled<KEYS>(first_row, 0);
    if (of_values ? job.plain_v : job.plain_k) {
#pragma unroll
        for (int first = 0; first < WARP_ROWS; first += WARP / ROW_LOADERS) {
            const int row = first + lane_id() / ROW_LOADERS, chunk = lane_id() % ROW_LOADERS;
            const char *source = head_of(row) + 16 * chunk;
            char *target = tile + swizzled<KEYS>(row % 8, chunk) + swizzled<KEYS>(first & -8, 0);
#pragma unroll
            for (int panel = 0; panel < SIZE / 8; panel += ROW_LOADERS) {
                copy_or_clear<16>(target + swizzled<KEYS>(0, panel), source + 16 * panel,
                                  row < rows && 8 * (panel + chunk) < size);
            }
        }
        return;
    }
    constexpr int GROUPS = SIZE / GROUP;
#pragma unroll 1
    for (int first = 0; first < WARP_ROWS * GROUPS; first += WARP) {
        const int row = (first + lane_id()) / GROUPS;
        const char *head = head_of(row);
        if (row < WARP_ROWS) {
            convert_group<BFLOAT>(row < rows ? head : nullptr, cache.type,
                                  (first + lane_id()) % GROUPS, size, [&](int chunk, uint4 values) {
                                      *reinterpret_cast<uint4 *>(
                                          tile + swizzled<KEYS>(row, chunk)) = values;
                                  });
        }
    }
}

/* The block's tiles of K and V, in the order that they are used, passing through a ring of buffers.
 */
template <typename Shape, bool BFLOAT>
class CacheRing {
    const Attention &job;
    const AttentionBlock &block;
    char *buffers;
    int next_key;
    bool values_next = false;
    int newest = Shape::BUFFERS - 1; /* the buffer that was filled last */

  public:
    HX_DEVICE CacheRing(const Attention &job, const AttentionBlock &block, char *buffers)
        : job(job), block(block), buffers(buffers), next_key(block.first_key) {
#pragma unroll 1
        for (int i = 1; i < Shape::BUFFERS; i++) {
            refill();
        }
    }

    /* Waits for the next tile, and for the block to be done with the one before. */
    HX_DEVICE const char *take() const {
        await_older_copies<Shape::BUFFERS - 2>();
        __syncthreads();
        return buffers + (newest + 2) % Shape::BUFFERS * Shape::TILE_BYTES;
    }

    /* Starts filling the buffer that the last take() freed. */
    HX_DEVICE void refill() {
        newest = newest + 1 == Shape::BUFFERS ? 0 : newest + 1;
        if (next_key < block.end_key) {
            fill_tile<Shape::KEYS, Shape::KEY_SIZE, BFLOAT>(
                buffers + newest * Shape::TILE_BYTES, job, block, values_next, next_key, [] {});
        }
        commit_copies();
        values_next = !values_next && !job.v_is_k;
        next_key += values_next ? 0 : Shape::KEYS;
    }
};

} // namespace hx

#endif
