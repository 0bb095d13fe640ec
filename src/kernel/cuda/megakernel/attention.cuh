/* The megakernel's attention. The loader copies tiles of cached keys and values. The step's own
 * tokens make one more tile, the first, which the consumers fill from the mailboxes, so that
 * nothing is read from the cache that this launch writes. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_ATTENTION_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_ATTENTION_CUH

#include "kernel/cuda/attention/decode_rope.cuh"
#include "kernel/cuda/attention/decode_warp.cuh"
#include "kernel/cuda/megakernel/ring.cuh"
#include "kernel/cuda/ranking.cuh"

namespace hx {
namespace mega {

static_assert(2 * DECODE_HEADS == CONSUMER_WARPS && 2 * MOST_TOKENS == TILE_KEYS);

template <int SIZE>
using KeyTile = DecodeTile<HX_F16, SIZE>;

/* ---- The loader ----------------------------------------------------------------------------- */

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

HX_DEVICE void prefetch_head_constants(const Attend &op) {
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

HX_DEVICE void load(const Attend &op, const SeenKeys &keys, const Share &share, RingLoader &ring) {
    const int head_size = op.head_size, row_bytes = 2 * head_size;
    const char *key_cache = op.keys, *value_cache = op.values;
    const int32_t *pages = op.page_table + keys.sequence * op.pages_per_sequence;
    if (control().rank == 0) {
        prefetch_head_constants(op);
    }
#pragma unroll 1
    for (int first = 0; first < share.tasks; first += WARP) {
        const int count = min(share.tasks - first, WARP);
        const int tile =
            share.split + (first + min(ring.place_in_line(), count - 1)) * share.splits;
        const int key = keys.first_key_of(tile);
        const Task task = {.seen = keys.seen_in(tile)};
        const int page = tile == 0 ? 0 : __ldg(pages + (key >> op.page_bits));
        const int64_t offset = page * op.page_stride + share.kv_head * op.head_stride +
                               (key & ((1 << op.page_bits) - 1)) * row_bytes;
        const uint32_t cached = tile == 0 ? 0 : task.seen;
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

/* ---- The consumers -------------------------------------------------------------------------- */

/* A new token's head, of which a lane has four columns in each slab. */
template <int SIZE, int SLABS>
class NewHead {
    Mail<Quad> raw[SLABS];
    Quad slabs[SLABS]; /* the norm's weights, until finish() */
    const hx_norm norm;
    float factor;

  public:
    HX_DEVICE NewHead(const float *source, const hx_norm &norm, float gain = 1)
        : norm(norm), factor(gain) {
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++) {
            const int column = slab * SIZE + head_column<SIZE>();
            raw[slab].ask(source + column);
            slabs[slab] =
                norm.weight
                    ? bit_cast<Quad>(__ldcg(reinterpret_cast<const float4 *>(norm.weight + column)))
                    : Quad{1, 1, 1, 1};
        }
    }

    template <typename Rotate>
    HX_DEVICE void finish(bool is_mail, Rotate rotate) {
        await(raw, is_mail);
        float squares = 0;
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++) {
            squares = dot(raw[slab].value, raw[slab].value, squares);
            slabs[slab] = slabs[slab] * raw[slab].value;
        }
        rotate(slabs);
        factor *= norm_factor(norm, sum_lanes(squares, SIZE / 4), SLABS * SIZE);
    }

    /* In F16, with the slabs `step` bytes apart. */
    HX_DEVICE void store(char *row, int step) const {
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++) {
            reinterpret_cast<uint2 *>(row + slab * step)[head_column<SIZE>() / 4] =
                pack_quad<false>(slabs[slab] * factor);
        }
    }
};

template <int SIZE, int SLABS>
class Attender {
    using Tile = KeyTile<SIZE>;
    using Head = NewHead<SIZE, SLABS>;
    static_assert(sizeof(Tile) == TILE_KEYS * padded_head_bytes(SIZE));
    static constexpr int PART_FLOATS = sizeof(Part<SIZE>) / sizeof(float);
    static constexpr int SPLITS_AT_ONCE = 4 * WARP / MERGED_COLUMNS;

    const Attend &op;
    const Share &share;
    const RingConsumer ring;
    const int warp;

    static HX_DEVICE int column() {
        return head_column<SIZE>();
    }

    static HX_DEVICE Queries<SIZE> *queries() {
        return reinterpret_cast<Queries<SIZE> *>(scratch());
    }

    HX_DEVICE auto rotator_for(int token) const {
        const Quad *cosines = shared_at<Quad>(this_launch().layout.turns_at) + column() / 4 +
                              (op.rotation * this_launch().tokens + token) * Rotation::COLUMNS / 2;
        const HeadTurns turns = {cosines[0], cosines[Rotation::COLUMNS / 4]};
        return [turns, rope = op.rope](Quad(&slabs)[SLABS]) {
            const Quad first = slabs[0], last = slabs[SLABS - 1];
            if (SLABS > 1 && rope.rotary_dim > SIZE) { /* a column's partner is in the other slab */
                slabs[0] = first * turns.cosines + last * turns.sines;
                slabs[SLABS - 1] = last * turns.cosines + first * turns.sines * -1;
            } else {
                slabs[0] = turns.rotated(rope, first);
            }
        };
    }

    HX_DEVICE void prepare_query(int index) const {
        const int head = min(share.first_head + index, share.last_head), token = control().token;
        const hx_temperature &temperature = op.rope.temperature;
        Head query(op.q.row + head * op.q_step, op.rope.q_norm,
                   temperature.scale != 0 ? hx_query_gain(temperature, op.rope.positions[token])
                                          : 1);
        query.finish(op.q.is_mail, rotator_for(token));
        query.store(queries()[0][index], sizeof(Queries<SIZE>));
    }

    HX_DEVICE void write_cache(int kv_position, const Head &key, const Head &value) const {
        const int64_t offset = (kv_position >> op.page_bits) * op.page_stride +
                               share.kv_head * op.head_stride +
                               (kv_position & ((1 << op.page_bits) - 1)) * 2 * SLABS * SIZE;
        key.store(op.keys + offset, 2 * SIZE);
        value.store(op.values + offset, 2 * SIZE);
    }

    static HX_DEVICE void clear_row(Tile *tiles, int row) {
#pragma unroll
        for (int i = 0; i < 2 * SLABS; i++) {
            reinterpret_cast<uint2 *>(tiles[i].rows[row])[column() / 4] = {};
        }
    }

    /* Rows that the token doesn't see become zeros. */
    HX_DEVICE void prepare_key_and_value(int row) const {
        const int token = share.first_token + row;
        Tile *tiles = at_address<Tile>(ring.await(0).piece);
        clear_row(tiles, MOST_TOKENS + row);
        if (token > control().token) {
            return clear_row(tiles, row);
        }
        Head key(row_of(op.k, token) + share.kv_head * op.k_step, op.rope.k_norm);
        Head value(row_of(op.v, token) + share.kv_head * op.v_step, op.rope.v_norm);
        const int kv_position = __ldg(op.rope.cache_slots + token);
        key.finish(op.k.is_mail, rotator_for(token));
        key.store(tiles[0].rows[row], sizeof(Tile));
        value.finish(op.v.is_mail, [](Quad(&)[SLABS]) {});
        value.store(tiles[SLABS].rows[row], sizeof(Tile));
        if (token == control().token && kv_position >= 0 &&
            share.first_head == share.kv_head * op.group) {
            write_cache(kv_position, key, value);
        }
    }

    HX_DEVICE Part<SIZE> *parts_in(const Task &task, int slab) const {
        return reinterpret_cast<Part<SIZE> *>(at_address<Tile>(task.piece) + SLABS + slab);
    }

    /* Takes every `tile_warps`-th task, with a warp for each slab of the values. It keeps the last,
     * and leaves its results in the place of those values. */
    HX_DEVICE void visit_tiles(int tile_warp, int tile_warps, int own_slab) const {
        WarpDecode<Tile> softmax;
        const float scale = op.scale * LOG2_E;
        const int tasks = share.tasks;
#pragma unroll 1
        for (int index = tile_warp;; index += tile_warps) {
            const Task &task = ring.await(index);
            const Tile *tiles = at_address<Tile>(task.piece);
            float chains[2][4] = {};
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++) {
                softmax.load_queries(queries()[slab]);
                softmax.multiply_keys(tiles[slab], scale, chains);
            }
            softmax.weigh(task.seen);
            softmax.multiply_values(tiles[SLABS + own_slab]);
            if (index + tile_warps >= tasks) {
                __syncwarp();
                return softmax.tabulate(parts_in(task, own_slab));
            }
            if constexpr (SLABS > 1) {
                asm volatile("bar.sync %0, %1;" ::"r"(2 + tile_warp), "n"(SLABS * WARP) : "memory");
            }
            if (own_slab == 0) {
                ring.release(index);
            }
        }
    }

    /* From here on a slab counts as a head of its own. */
    HX_DEVICE Mail<Quad> ask_for_gates(int slab, int first_column) const {
        Mail<Quad> gates;
        if (op.gates.row) {
            gates.ask(op.gates.row + slab / SLABS * op.gate_step + slab % SLABS * SIZE +
                      first_column);
        }
        return gates;
    }

    HX_DEVICE Quad gated(const Mail<Quad> &gates, const Quad &values) const {
        return op.gates.row ? activate(HX_ACTIVATION_SIGMOID, await(gates), values) : values;
    }

    HX_DEVICE void merge_warps(int index, int own_slab, int tile_warps, float sink) const {
        const int slab = (share.first_head + index) * SLABS + own_slab;
        const bool is_final = share.splits == 1;
        const Mail<Quad> gates = is_final ? ask_for_gates(slab, column()) : Mail<Quad>{};
        const Merged merged(
            column(), sink, tile_warps, [&](int i) -> auto & {
                return parts_in(ring.task(share.tasks - tile_warps + i), own_slab)[index];
            });
        if (is_final) {
            return publish(op.output.row + slab * SIZE + column(),
                           gated(gates, merged.values * mean_factor(merged.sum)));
        }
        float *part = op.parts.row + (slab * op.most_splits + share.split) * PART_FLOATS;
        publish(part + column(), merged.values);
        if (lane_id() == 0) {
            publish(part + SIZE, Quad{merged.top, merged.sum});
        }
    }

    /* Each half of the warps takes a slab, and in it some tiles and then a head. Before that, the
     * first half takes the new keys, and the second the queries. */
    HX_DEVICE void attend() const {
        const int tile_warps = min(op.tile_warps, share.tasks);
        const int half = warp / DECODE_HEADS, index = warp % DECODE_HEADS;
        const int head = share.first_head + index;
        float sink = -INFINITY;
        if (op.sinks && share.split == 0) {
            sink = __ldg(op.sinks + min(head, share.last_head));
        }
        if (half == 1) {
            prepare_query(index);
        } else if (share.split == 0) {
            prepare_key_and_value(index);
        }
        sync_consumers();
        if (half < SLABS && index < tile_warps) {
            visit_tiles(index, tile_warps, half);
        }
        sync_consumers();
        if (half < SLABS && head <= share.last_head) {
            merge_warps(index, half, tile_warps, sink * LOG2_E);
        }
        fence_async_proxy();
        sync_consumers();
        if (warp < tile_warps) {
            ring.release(share.tasks - tile_warps + warp);
        }
    }

    /* A warp merges 16 columns of one slab. Four lanes take a split at a time. */
    template <int ROUNDS>
    HX_DEVICE void merge_splits(int slab, int first_column) const {
        constexpr int LANES = MERGED_COLUMNS / 4;
        const int splits = share.splits;
        float *output = op.output.row + slab * SIZE + first_column + 4 * lane_id();
        const int own_column = first_column + lane_id() % LANES * 4;
        const float *parts = op.parts.row + slab * op.most_splits * PART_FLOATS;
        const auto exists = [&](int round) {
            return round * SPLITS_AT_ONCE + lane_id() / LANES < splits;
        };
        Mail<Quad> mail[2 * ROUNDS];
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const float *part = parts + (round * SPLITS_AT_ONCE + lane_id() / LANES) * PART_FLOATS;
            if (exists(round)) {
                mail[2 * round].ask(part + own_column);
                mail[2 * round + 1].ask(part + SIZE);
            }
        }
        const Mail<Quad> gates = ask_for_gates(slab, own_column);
        compute_now(output);
        await(mail);
        float tops[ROUNDS], top = -INFINITY;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            tops[round] = exists(round) ? mail[2 * round + 1].value.at[0] : -INFINITY;
            top = fmaxf(top, tops[round]);
        }
        const float base =
            softmax_base(value_of_order(__reduce_max_sync(ALL_LANES, ranking_order(top))));
        Quad values = {};
        float sum = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; round++) {
            const float factor = fast_exp2(tops[round] - base);
            values = values + mail[2 * round].value * factor;
            sum += mail[2 * round + 1].value.at[1] * factor;
        }
        values = gated(gates, sum_rows<LANES>(values) * mean_factor(sum_rows<LANES>(sum)));
        if (lane_id() < LANES) {
            publish(output, values);
        }
    }

  public:
    HX_DEVICE Attender(const Attend &op, const Share &share, int warp)
        : op(op), share(share), ring(share), warp(warp) {}

    HX_DEVICE void run() const {
        if (share.tasks > 0) {
            attend();
        }
        if (share.splits == 1) {
            return;
        }
        constexpr int PIECES = SIZE / MERGED_COLUMNS;
        const int team = this_launch().team.value;
#pragma unroll 1
        for (int piece = warp * team + control().rank; piece < op.heads * SLABS * PIECES;
             piece += CONSUMER_WARPS * team) {
            const int slab = piece / PIECES, first_column = piece % PIECES * MERGED_COLUMNS;
            share.splits <= SPLITS_AT_ONCE
                ? merge_splits<1>(slab, first_column)
                : merge_splits<MOST_SPLITS / SPLITS_AT_ONCE>(slab, first_column);
        }
        sync_consumers(); /* or idle warps would crowd L2 with polls for the results */
    }
};

HX_DEVICE void consume(const Attend &op, const Share &share, int warp) {
    if (op.head_size == SLAB_SIZE) {
        Attender<SLAB_SIZE, 1>(op, share, warp).run();
    } else if (op.head_size < SLAB_SIZE) {
        Attender<SLAB_SIZE / 2, 1>(op, share, warp).run();
    } else {
        Attender<SLAB_SIZE, 2>(op, share, warp).run();
    }
}

} // namespace mega
} // namespace hx

#endif
