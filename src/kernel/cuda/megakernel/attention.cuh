/* The megakernel's attention: the order of a block's steps, and the merging of their results. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_ATTENTION_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_ATTENTION_CUH

#include "kernel/cuda/megakernel/heads.cuh"
#include "kernel/cuda/ranking.cuh"

namespace hx {
namespace mega {

template <typename Heads>
class Attender : Heads {
    static constexpr int SIZE = Heads::SIZE, SLABS = Heads::SLABS;
    static constexpr int PART_FLOATS = sizeof(Part<SIZE>) / sizeof(float);
    static constexpr int SPLITS_AT_ONCE = 4 * WARP / MERGED_COLUMNS;

    using Heads::op;
    using Heads::ring;
    using Heads::share;
    using Heads::warp;

    static HX_DEVICE int column() {
        return head_column<SIZE>();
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
                return Heads::parts_in(ring.task(share.tasks - tile_warps + i), own_slab)[index];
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

    /* The first half of the warps takes the new keys, and the second the queries. After the tiles,
     * each half takes every other slab, and in it a warp takes a head. */
    HX_DEVICE void attend() const {
        const int tile_warps = min(op.tile_warps, share.tasks);
        const int half = warp / DECODE_HEADS, index = warp % DECODE_HEADS;
        float sink = -INFINITY;
        if (op.sinks && share.split == 0) {
            sink = __ldg(op.sinks + Heads::head_at(index));
        } else if (Heads::MAY_BE_BIASED && op.bias_profiles && share.split == 0) {
            sink = fetch(op.bias_sinks, Heads::head_at(index));
        }
        if (half == 1) {
            Heads::prepare_query(index);
        } else if (share.split == 0) {
            Heads::prepare_key_and_value(index);
        }
        sync_consumers();
        Heads::visit_tiles(tile_warps);
        sync_consumers();
#pragma unroll
        for (int first = 0; first < SLABS; first += 2) {
            if (first + half < SLABS && share.first_head + index <= share.last_head) {
                merge_warps(index, first + half, tile_warps, sink * LOG2_E);
            }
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
    HX_DEVICE Attender(const Attend &op, const Share &share, int warp) : Heads(op, share, warp) {}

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

template <Edition EDITION>
HX_DEVICE void consume(const Attend &op, const Share &share, int warp) {
    constexpr bool IS_SECOND = EDITION == Edition::SECOND;
    if (op.head_size == SLAB_SIZE) {
        Attender<GroupedHeads<SLAB_SIZE, 1, IS_SECOND>>(op, share, warp).run();
    } else if (op.head_size < SLAB_SIZE) {
        Attender<GroupedHeads<SLAB_SIZE / 2, 1, IS_SECOND>>(op, share, warp).run();
    } else if constexpr (IS_SECOND) {
        Attender<LatentHeads>(op, share, warp).run();
    } else {
        Attender<GroupedHeads<SLAB_SIZE, 2, false>>(op, share, warp).run();
    }
}

} // namespace mega
} // namespace hx

#endif
