/* The consumers' part in attention, up to each warp's softmax over its tiles. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_HEADS_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_HEADS_CUH

#include "kernel/cuda/attention/decode_rope.cuh"
#include "kernel/cuda/attention/decode_warp.cuh"
#include "kernel/cuda/megakernel/key_tiles.cuh"

namespace hx {
namespace mega {

static_assert(2 * DECODE_HEADS == CONSUMER_WARPS && 2 * MOST_TOKENS == TILE_KEYS);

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

/* A warp of a block that attends to one split of the keys. */
struct SplitWarp {
    const Attend &op;
    const Share &share;
    const RingConsumer ring;
    const int warp;

    HX_DEVICE SplitWarp(const Attend &op, const Share &share, int warp)
        : op(op), share(share), ring(share), warp(warp) {}

    HX_DEVICE int head_at(int index) const {
        return min(share.first_head + index, share.last_head);
    }

    HX_DEVICE float query_gain() const {
        const hx_temperature &temperature = op.rope.temperature;
        return temperature.scale != 0
                   ? hx_query_gain(temperature, op.rope.positions[control().token])
                   : 1;
    }

    template <int SIZE, int SLABS>
    HX_DEVICE auto rotator_for(int token) const {
        const Quad *cosines = shared_at<Quad>(this_launch().layout.turns_at) +
                              head_column<SIZE>() / 4 +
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

    /* Of the blocks that have a token's key, one stores it. */
    HX_DEVICE bool stores(int token, int kv_position) const {
        return token == control().token && kv_position >= 0 &&
               share.first_head == share.kv_head * op.group;
    }

    HX_DEVICE int64_t cache_offset(int kv_position) const {
        return (kv_position >> op.page_bits) * op.page_stride + share.kv_head * op.head_stride +
               (kv_position & ((1 << op.page_bits) - 1)) * op.row_bytes;
    }

    /* Waits for the other warps that take the same tiles, one for each slab. */
    template <int SLABS>
    static HX_DEVICE void sync_slabs(int tile_warp) {
        if constexpr (SLABS > 1) {
            asm volatile("bar.sync %0, %1;" ::"r"(2 + tile_warp), "n"(SLABS * WARP) : "memory");
        }
    }
};

/* Heads with keys and values of their own. Each half of the warps takes a slab of the values. */
template <int SIZE_, int SLABS_, bool MAY_BE_BIASED_>
class GroupedHeads : public SplitWarp {
  public:
    static constexpr int SIZE = SIZE_, SLABS = SLABS_;
    static constexpr bool MAY_BE_BIASED = MAY_BE_BIASED_;
    using SplitWarp::SplitWarp;

  private:
    using Tile = KeyTile<SIZE>;
    using Head = NewHead<SIZE, SLABS>;
    static_assert(sizeof(Tile) == TILE_KEYS * padded_head_bytes(SIZE));

    static HX_DEVICE Queries<SIZE> *queries() {
        return reinterpret_cast<Queries<SIZE> *>(scratch());
    }

    static HX_DEVICE void clear_row(Tile *tiles, int row) {
#pragma unroll
        for (int i = 0; i < 2 * SLABS; i++) {
            reinterpret_cast<uint2 *>(tiles[i].rows[row])[head_column<SIZE>() / 4] = {};
        }
    }

    /* The bias by distance is one more step of the product of queries and keys. */
    HX_DEVICE void add_bias(const Task &task, float (&products)[4]) const {
        const int term = lane_id() % 4 * 4, row = lane_id() / 4;
        Mail<Quad> weights;
        weights.ask(op.bias_weights.row + head_at(row) * HX_BIAS_RANK + term);
        Quad profiles[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            if (const unsigned distance = task.distance - row - 8 * i; distance < op.bias_extent) {
                peek(profiles[i], op.bias_profiles + distance * HX_BIAS_RANK + term);
            }
        }
        const uint2 own = pack_quad<false>(await(weights, op.bias_weights.is_mail));
        const uint2 early = pack_quad<false>(profiles[0]), late = pack_quad<false>(profiles[1]);
        multiply_add<false>(products, {early.x, late.x, early.y, late.y}, own.x, own.y);
    }

  public:
    HX_DEVICE void prepare_query(int index) const {
        Head query(op.q.row + head_at(index) * op.q_step, op.rope.q_norm, query_gain());
        query.finish(op.q.is_mail, rotator_for<SIZE, SLABS>(control().token));
        query.store(queries()[0][index], sizeof(Queries<SIZE>));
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
        key.finish(op.k.is_mail, rotator_for<SIZE, SLABS>(token));
        key.store(tiles[0].rows[row], sizeof(Tile));
        value.finish(op.v.is_mail, [](Quad(&)[SLABS]) {});
        value.store(tiles[SLABS].rows[row], sizeof(Tile));
        if (stores(token, kv_position)) {
            key.store(op.keys + cache_offset(kv_position), 2 * SIZE);
            value.store(op.values + cache_offset(kv_position), 2 * SIZE);
        }
    }

    static HX_DEVICE Part<SIZE> *parts_in(const Task &task, int slab) {
        return reinterpret_cast<Part<SIZE> *>(at_address<Tile>(task.piece) + SLABS + slab);
    }

    /* A warp takes every `tile_warps`-th task. It keeps the last, and leaves its results in the
     * place of its slab of the values. */
    HX_DEVICE void visit_tiles(int tile_warps) const {
        const int own_slab = warp / DECODE_HEADS, tile_warp = warp % DECODE_HEADS;
        if (own_slab >= SLABS || tile_warp >= tile_warps) {
            return;
        }
        WarpDecode<Tile> softmax;
        const float scale = op.scale * LOG2_E;
        const int tasks = share.tasks;
#pragma unroll 1
        for (int index = tile_warp;; index += tile_warps) {
            const Task &task = ring.await(index);
            const Tile *tiles = at_address<Tile>(task.piece);
            float chains[2][4] = {};
            if (MAY_BE_BIASED && op.bias_profiles) {
                add_bias(task, chains[0]);
            }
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
            sync_slabs<SLABS>(tile_warp);
            if (own_slab == 0) {
                ring.release(index);
            }
        }
    }
};

/* MLA's heads. Four warps share a tile: each scores its slab and a quarter of the rotary part, they
 * add their scores up, and then each weighs its slab. */
class LatentHeads : public SplitWarp {
  public:
    static constexpr int SIZE = SLAB_SIZE, SLABS = LATENT_SIZE / SLAB_SIZE;
    static constexpr bool MAY_BE_BIASED = false;
    using SplitWarp::SplitWarp;

  private:
    using Latent = NewHead<SIZE, SLABS>;
    using Rotary = NewHead<ROTARY_SIZE, 1>;
    static_assert(sizeof(LatentTile) == LATENT_TILE_BYTES && ROTARY_SIZE == 16 * SLABS);

    /* Some columns of a tile, as WarpDecode takes them. */
    struct Slab {
        static constexpr int SIZE = SLAB_SIZE;
        static constexpr bool BFLOAT = false;
        const LatentTile &tile;
        int number;

        template <bool TRANSPOSE>
        HX_DEVICE void load(uint32_t (&a)[4], int index) const {
            load_sixteen_columns<TRANSPOSE>(a, tile.rows, number * SIZE / 16 + index);
        }
    };

    struct Scratch {
        Queries<SIZE> queries[SLABS];
        Queries<ROTARY_SIZE> rotary_queries;
        Quad products[CONSUMER_WARPS / SLABS][SLABS][WARP];
    };
    static_assert(sizeof(Scratch) == LATENT_SCRATCH_BYTES);

    static HX_DEVICE Scratch &shared() {
        return *reinterpret_cast<Scratch *>(scratch());
    }

    static HX_DEVICE void clear_row(LatentTile &tile, int row) {
#pragma unroll
        for (int first = 0; first < LatentTile::ROW_BYTES / 16; first += WARP) {
            reinterpret_cast<uint4 *>(
                tile.rows[row])[min(first + lane_id(), LatentTile::ROW_BYTES / 16)] = {};
        }
    }

    static HX_DEVICE Quad add_up(const float (&chains)[2][4], int tile_warp, int own_slab) {
        Quad(&products)[SLABS][WARP] = shared().products[tile_warp];
        const auto chain = [&](int i) {
            return Quad{chains[i][0], chains[i][1], chains[i][2], chains[i][3]};
        };
        products[own_slab][lane_id()] = chain(0) + chain(1);
        sync_slabs<SLABS>(tile_warp);
        return (products[0][lane_id()] + products[1][lane_id()]) +
               (products[2][lane_id()] + products[3][lane_id()]);
    }

  public:
    HX_DEVICE void prepare_query(int index) const {
        Rotary rotary(op.rotary_q.row + head_at(index) * op.rotary_step, op.rope.q_norm,
                      query_gain());
        Latent absorbed(op.q.row + head_at(index) * op.q_step, {});
        rotary.finish(op.rotary_q.is_mail, rotator_for<ROTARY_SIZE, 1>(control().token));
        rotary.store(shared().rotary_queries[index], 0);
        absorbed.finish(op.q.is_mail, [](Quad(&)[SLABS]) {});
        absorbed.store(shared().queries[0][index], sizeof(Queries<SIZE>));
    }

    HX_DEVICE void prepare_key_and_value(int row) const {
        const int token = share.first_token + row;
        LatentTile &tile = *at_address<LatentTile>(ring.await(0).piece);
        clear_row(tile, MOST_TOKENS + row);
        if (token > control().token) {
            return clear_row(tile, row);
        }
        Rotary rotary(row_of(op.k, token), op.rope.k_norm);
        Latent latent(row_of(op.v, token), op.rope.v_norm);
        const int kv_position = __ldg(op.rope.cache_slots + token);
        rotary.finish(op.k.is_mail, rotator_for<ROTARY_SIZE, 1>(token));
        rotary.store(tile.rows[row] + 2 * LATENT_SIZE, 0);
        latent.finish(op.v.is_mail, [](Quad(&)[SLABS]) {});
        latent.store(tile.rows[row], 2 * SIZE);
        if (stores(token, kv_position)) {
            latent.store(op.keys + cache_offset(kv_position), 2 * SIZE);
            rotary.store(op.keys + cache_offset(kv_position) + 2 * LATENT_SIZE, 0);
        }
    }

    static HX_DEVICE Part<SIZE> *parts_in(const Task &task, int slab) {
        return at_address<Part<SIZE>>(task.piece) + slab * DECODE_HEADS;
    }

    HX_DEVICE void visit_tiles(int tile_warps) const {
        const int own_slab = warp % SLABS, tile_warp = warp / SLABS;
        if (tile_warp >= tile_warps) {
            return;
        }
        WarpDecode<Slab> softmax;
        softmax.load_queries(shared().queries[own_slab]);
        const auto *pairs =
            reinterpret_cast<const uint32_t *>(shared().rotary_queries[lane_id() / 4]);
        const uint32_t early = pairs[8 * own_slab + lane_id() % 4];
        const uint32_t late = pairs[8 * own_slab + lane_id() % 4 + 4];
#pragma unroll 1
        for (int index = tile_warp;; index += tile_warps) {
            const Task &task = ring.await(index);
            const LatentTile &tile = *at_address<LatentTile>(task.piece);
            float chains[2][4] = {};
            uint32_t rotary_keys[4];
            Slab{tile, SLABS}.load<false>(rotary_keys, own_slab);
            multiply_add<false>(chains[1], rotary_keys, early, late);
            softmax.multiply_keys({tile, own_slab}, 1, chains);
            softmax.set_scores(add_up(chains, tile_warp, own_slab) * (op.scale * LOG2_E));
            softmax.weigh(task.seen);
            softmax.multiply_values({tile, own_slab});
            sync_slabs<SLABS>(tile_warp);
            if (index + tile_warps >= share.tasks) {
                return softmax.tabulate(parts_in(task, own_slab));
            }
            if (own_slab == 0) {
                ring.release(index);
            }
        }
    }
};

} // namespace mega
} // namespace hx

#endif
