/* The loader's part in attention: it copies tiles of cached keys and values. The step's own tokens
 * make one more tile, the first, which the consumers fill from the mailboxes, so that nothing is
 * read from the cache that this launch writes. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_KEY_TILES_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_KEY_TILES_CUH

#include "kernel/cuda/attention/decode_tile.cuh"
#include "kernel/cuda/matmul/strip.cuh"
#include "kernel/cuda/megakernel/ring.cuh"

namespace hx {
namespace mega {

template <int SIZE>
using KeyTile = DecodeTile<HX_F16, SIZE>;

/* Sixteen of MLA's keys, whole. A row that isn't seen repeats one that is, so that it is finite. */
struct LatentTile {
    static constexpr int ROW_BYTES = 2 * (LATENT_SIZE + ROTARY_SIZE);
    alignas(16) char rows[TILE_KEYS][padded_head_bytes(LATENT_SIZE + ROTARY_SIZE)];

    static HX_DEVICE const char *source_of(const char *keys, int row, uint32_t seen) {
        return keys + (seen >> row & 1 ? row : __ffs((int)seen) - 1) * ROW_BYTES;
    }

    /* The whole warp calls either. */
    HX_DEVICE void fetch(const char *keys, uint32_t seen) {
#pragma unroll 1
        for (int row = 0; seen && row < TILE_KEYS; row++) {
            Span(source_of(keys, row, seen), ROW_BYTES, false)
                .copy_together(rows[row], lane_id(), WARP);
        }
    }

    HX_DEVICE void fetch_by_tma(const char *keys, uint32_t seen, Mbarrier &full) {
        if (lane_id() == 0) {
            full.arrive_expecting(seen ? TILE_KEYS * ROW_BYTES : 0);
        }
        __syncwarp();
        if (seen && lane_id() < TILE_KEYS) {
            full.start_copy(rows[lane_id()], source_of(keys, lane_id(), seen), ROW_BYTES);
        }
        __syncwarp();
    }
};

/* The keys that the team's token sees. */
struct SeenKeys {
    int sequence, first_token;
    int first, cached, end;
    int tiles;

    HX_DEVICE explicit SeenKeys(const Attend &op) {
        const int start = __ldg(op.query_starts + min(lane_id(), op.sequences));
        const int count = __ldg(op.key_counts + min(lane_id(), op.sequences - 1));
        sequence =
            __popc(__ballot_sync(ALL_LANES, lane_id() < op.sequences && start <= control().token)) -
            1;
        first_token = __shfl_sync(ALL_LANES, start, sequence);
        cached = __shfl_sync(ALL_LANES, count, sequence) -
                 (__shfl_sync(ALL_LANES, start, sequence + 1) - first_token);
        end = cached + control().token - first_token + 1;
        first = op.window ? max(end - op.window, 0) : 0;
        tiles = 1 + (first < cached ? (cached - 1) / TILE_KEYS - first / TILE_KEYS + 1 : 0);
    }

    HX_DEVICE int first_key_of(int tile) const {
        return tile == 0 ? cached : (first / TILE_KEYS + tile - 1) * TILE_KEYS;
    }

    HX_DEVICE uint32_t seen_in(int tile) const {
        const int key = first_key_of(tile);
        return first_keys((tile == 0 ? end : cached) - key) & ~first_keys(first - key);
    }
};

/* Merging splits takes one more exchange, so a short context has just one. */
HX_DEVICE Share share_of(const Attend &op, const SeenKeys &keys) {
    const int splits = keys.tiles <= UNSPLIT_TILES
                           ? 1
                           : min((keys.tiles + SPLIT_TILES - 1) / SPLIT_TILES, op.most_splits);
    int split = control().rank, kv_head = op.units.split_off(split);
    const int head_tile = op.head_tiles.split_off(kv_head);
    return {
        .tasks = split < splits ? (keys.tiles - split + splits - 1) / splits : 0,
        .split = split,
        .splits = splits,
        .kv_head = kv_head,
        .first_head = kv_head * op.group + head_tile * DECODE_HEADS,
        .last_head = (kv_head + 1) * op.group - 1,
        .first_token = keys.first_token,
    };
}

HX_DEVICE void prefetch_constants(const Attend &op, const SeenKeys &keys) {
    prefetch_floats(op.bias_profiles, min(op.bias_extent, keys.end) * HX_BIAS_RANK);
    for (const hx_norm &norm : {op.rope.q_norm, op.rope.k_norm, op.rope.v_norm}) {
        if (norm.weight) {
            prefetch(norm.weight + 8 * lane_id() % op.head_size);
        }
    }
}

/* Inlined, this would have its many addresses hoisted, and take the loader's registers. A piece has
 * a tile for each slab of the keys, and then of the values. */
static __device__ __noinline__ void fetch_tiles(uint32_t piece, const char *keys,
                                                const char *values, int head_size, uint32_t seen) {
    if (head_size < SLAB_SIZE) {
        auto *tiles = at_address<KeyTile<SLAB_SIZE / 2>>(piece);
        tiles[0].fetch(keys, SLAB_SIZE, seen);
        return tiles[1].fetch(values, SLAB_SIZE, seen);
    }
    auto *tiles = at_address<KeyTile<SLAB_SIZE>>(piece);
    const int slabs = head_size / SLAB_SIZE;
#pragma unroll 1
    for (int slab = 0; slab < slabs; slab++) {
        tiles[slab].fetch(keys + slab * 2 * SLAB_SIZE, 2 * head_size, seen);
        tiles[slabs + slab].fetch(values + slab * 2 * SLAB_SIZE, 2 * head_size, seen);
    }
}

/* Each lane names its own task's. */
HX_DEVICE void fetch_latents(bool starts, uint32_t piece, const char *keys, uint32_t seen) {
    const auto tile_of = [=](int lane) { return at_address<LatentTile>(from_lane(piece, lane)); };
#if __CUDA_ARCH__ >= 900
    if (this_launch().tma) {
        return visit_lanes(starts, [&](int lane) {
            tile_of(lane)->fetch_by_tma(from_lane(keys, lane), from_lane(seen, lane),
                                        control().tasks[lane].full);
        });
    }
#endif
    copy_in_turns(starts, [&](int lane) {
        tile_of(lane)->fetch(from_lane(keys, lane), from_lane(seen, lane));
    });
}

template <Edition EDITION>
HX_DEVICE void load(const Attend &op, const SeenKeys &keys, const Share &share, RingLoader &ring) {
    const int head_size = op.head_size, row_bytes = op.row_bytes;
    const char *key_cache = op.keys, *value_cache = op.values;
    const int32_t *pages = op.page_table + keys.sequence * op.pages_per_sequence;
    if (control().rank == 0) {
        prefetch_constants(op, keys);
    }
#pragma unroll 1
    for (int first = 0; first < share.tasks; first += WARP) {
        const int count = min(share.tasks - first, WARP);
        const int tile =
            share.split + (first + min(ring.place_in_line(), count - 1)) * share.splits;
        const int key = keys.first_key_of(tile);
        const Task task = {.seen = keys.seen_in(tile), .distance = keys.end - 1 - key};
        const int page = tile == 0 ? 0 : __ldg(pages + (key >> op.page_bits));
        const int64_t offset = page * op.page_stride + share.kv_head * op.head_stride +
                               (key & ((1 << op.page_bits) - 1)) * row_bytes;
        const uint32_t cached = tile == 0 ? 0 : task.seen;
        if (EDITION == Edition::SECOND && head_size == LATENT_SIZE) {
            const auto copy = [&](bool starts, uint32_t piece, Mbarrier &) {
                fetch_latents(starts, piece, key_cache + offset, cached);
            };
            ring.issue(count, op.task_bytes, task, copy, op.more_in_flight);
            continue;
        }
        const auto fetch = [&](uint32_t piece, int lane) {
            const int64_t from = from_lane(offset, lane);
            const uint32_t target = from_lane(piece, lane), seen = from_lane(cached, lane);
            if (head_size == SLAB_SIZE && seen == first_keys(TILE_KEYS)) { /* all is constant */
                at_address<KeyTile<SLAB_SIZE>>(target)[0].fetch(key_cache + from, 2 * SLAB_SIZE,
                                                                UINT32_MAX);
                at_address<KeyTile<SLAB_SIZE>>(target)[1].fetch(value_cache + from, 2 * SLAB_SIZE,
                                                                UINT32_MAX);
            } else if (seen) {
                fetch_tiles(target, key_cache + from, value_cache + from, head_size, seen);
            }
        };
        ring.issue(count, op.task_bytes, task, [&](bool starts, uint32_t piece, Mbarrier &) {
            copy_in_turns(starts, [&](int lane) { fetch(piece, lane); });
        });
    }
}

} // namespace mega
} // namespace hx

#endif
