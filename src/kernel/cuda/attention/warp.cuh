/* One warp's online softmax on the tensor cores. Scores are kept in base 2. */
#ifndef HX_KERNEL_CUDA_ATTENTION_WARP_CUH
#define HX_KERNEL_CUDA_ATTENTION_WARP_CUH

#include "kernel/cuda/attention/output.cuh"

namespace hx {

template <typename Shape, bool BFLOAT>
class WarpAttention {
  protected:
    static constexpr int ROW_TILES = Shape::WARP_ROWS / 16;
    static constexpr int LANE_ROWS = 2 * ROW_TILES;
    static constexpr int KEY_TILES = Shape::WARP_KEYS / 8;
    static constexpr int VALUE_TILES = Shape::WARP_VALUES / 8;
    static constexpr int LANE_KEYS = 2 * KEY_TILES;
    static constexpr int LANE_VALUES = 2 * VALUE_TILES;

    const Attention &job;
    const AttentionBlock &block;
    float scores[ROW_TILES][KEY_TILES][4];
    float outputs[ROW_TILES][VALUE_TILES][4] = {};
    float tops[LANE_ROWS];
    float shrinks[LANE_ROWS];   /* what the outputs still have to be multiplied by */
    float sums[LANE_ROWS] = {}; /* this lane's share; four lanes hold a row */

    static HX_DEVICE int key_warp() {
        return Shape::KEY_WARPS == 1 ? 0 : warp_id() / Shape::VALUE_WARPS;
    }
    /* The warps take turns at 16 rows, as those of a warpgroup do. */
    static HX_DEVICE int first_row(int tile) {
        return (tile * Shape::ROW_WARPS + warp_id() % Shape::ROW_WARPS) * 16;
    }
    static HX_DEVICE int first_key() {
        return key_warp() * Shape::WARP_KEYS;
    }
    static HX_DEVICE int first_value() {
        return warp_id() % Shape::VALUE_WARPS * Shape::WARP_VALUES;
    }

    /* A lane's i-th key, or value, among its warp's. */
    static HX_DEVICE int column_of(int i) {
        return i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
    }
    HX_DEVICE QueryRow row_of(int r) const {
        return QueryRow(job, block, first_row(r / 2) + r % 2 * 8 + lane_id() / 4);
    }
    HX_DEVICE float &score(int r, int i) {
        return scores[r / 2][i / 2][r % 2 * 2 + i % 2];
    }
    HX_DEVICE float &output(int r, int i) {
        return outputs[r / 2][i / 2][r % 2 * 2 + i % 2];
    }

    /* Replaces every score s by change_for(row)(s, key). */
    template <typename ChangeFor>
    HX_DEVICE void change_scores(int tile_key, ChangeFor change_for) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const auto change = change_for(row_of(r));
#pragma unroll
            for (int i = 0; i < LANE_KEYS; i++) {
                score(r, i) = change(score(r, i), tile_key + first_key() + column_of(i));
            }
        }
    }

    /* The rows of one query share their distances to the keys, so each query in a tile of rows
     * takes a product of its own, with zeros in the other rows. */
    HX_DEVICE void add_bias(int tile_key) {
        const int first_query = QueryRow(job, block, first_row(0)).query;
        const int last_query = QueryRow(job, block, first_row(0) + 15).query;
        const int behind = block.first_position - tile_key - first_key();
        if (behind + first_query - (Shape::WARP_KEYS - 1) >= job.bias.extent) {
            return;
        }
        const QueryRow rows[] = {row_of(0), row_of(1)};
        const uint2 weights[] = {
            bias_weights(job, block.first_query + rows[0].query, rows[0].head),
            bias_weights(job, block.first_query + rows[1].query, rows[1].head)};
#pragma unroll 1
        for (int query = first_query; query <= last_query; query++) {
            const uint2 low = rows[0].query == query ? weights[0] : uint2{};
            const uint2 high = rows[1].query == query ? weights[1] : uint2{};
#pragma unroll
            for (int n = 0; n < KEY_TILES; n++) {
                const uint2 profile = bias_profile(job, behind + query - 8 * n - lane_id() / 4);
                multiply_add<false>(scores[0][n], {low.x, high.x, low.y, high.y}, profile.x,
                                    profile.y);
            }
        }
    }

    HX_DEVICE void apply_soft_cap(int tile_key) {
        const float cap = job.args.soft_cap * LOG2_E;
        const float steepness = 2 / job.args.soft_cap;
        change_scores(tile_key, [=](const QueryRow &) {
            return [=](float s, int) {
                return cap - __fdividef(2 * cap, fast_exp2(s * steepness) + 1);
            };
        });
    }

    HX_DEVICE void apply_alibi(int tile_key) {
        change_scores(tile_key, [this](const QueryRow &row) {
            const float slope = job.args.alibi_slopes[row.head] * LOG2_E;
            const int position = block.first_position + row.query;
            return [=](float s, int key) { return s - slope * (float)abs(position - key); };
        });
    }

    HX_DEVICE void apply_mask(int tile_key) {
        change_scores(tile_key, [this](const QueryRow &row) {
            const char *mask = row.in(job.args.mask, block);
            const int last = block.end_key - 1;
            return [=](float s, int key) {
                const float added = load_value(mask, HX_F16, min(key, last));
                return added == -INFINITY ? added : s + added * LOG2_E;
            };
        });
    }

    HX_DEVICE void hide_unseen_keys(int tile_key) {
        change_scores(tile_key, [this](const QueryRow &row) {
            const int first = block.first_seen(job, row.query);
            const int end = block.end_seen(job, row.query);
            return [=](float s, int key) { return key >= first && key < end ? s : -INFINITY; };
        });
    }

    HX_DEVICE void apply_options(int tile_key, float scale) {
        change_scores(tile_key,
                      [=](const QueryRow &) { return [=](float s, int) { return s * scale; }; });
        if (job.args.soft_cap != 0) {
            apply_soft_cap(tile_key);
        }
        if (job.args.alibi_slopes) {
            apply_alibi(tile_key);
        }
        if (job.args.mask.data) {
            apply_mask(tile_key);
        }
    }

    /* Lazy rescaling: raises a row's top score, and gives what to subtract from its scores. Weights
     * of up to 2^4 do no harm, and with that slack the outputs seldom need rescaling. */
    HX_DEVICE float raise_top(int r, float candidate) {
        constexpr float SLACK = 4;
        const bool raised = candidate > tops[r] + SLACK;
        shrinks[r] = raised ? fast_exp2(tops[r] - candidate) : 1;
        tops[r] = raised ? candidate : tops[r];
        sums[r] *= shrinks[r];
        return softmax_base(tops[r]);
    }

    /* Two tiles of scores, from `first` on, have just the layout of one A operand. */
    HX_DEVICE void pack_weights(uint32_t (&weights)[ROW_TILES][4], int first) const {
#pragma unroll
        for (int i = 0; i < 4 * ROW_TILES; i++) {
            const float *pair = &scores[i / 4][first + i / 2 % 2][i % 2 * 2];
            weights[i / 4][i % 4] = pack_pair<BFLOAT>(pair[0], pair[1]);
        }
    }

  public:
    HX_DEVICE WarpAttention(const Attention &job, const AttentionBlock &block)
        : job(job), block(block) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            tops[r] = -INFINITY;
        }
    }

    HX_DEVICE void multiply_keys(const char *queries, const char *keys) {
        const int key = first_key() + lane_id() / 16 * 8 + lane_id() % 8;
#pragma unroll
        for (int i = 0; i < LANE_ROWS * LANE_KEYS; i++) {
            score(i / LANE_KEYS, i % LANE_KEYS) = 0;
        }
#pragma unroll
        for (int chunk = 0; chunk < Shape::KEY_SIZE / 8; chunk += 2) {
            uint32_t q[ROW_TILES][4];
#pragma unroll
            for (int m = 0; m < ROW_TILES; m++) {
                load_matrices(q[m], queries + swizzled<Shape::ROWS>(first_row(m) + lane_id() % 16,
                                                                    chunk | lane_id() / 16));
            }
#pragma unroll
            for (int n = 0; n < KEY_TILES; n += 2) {
                uint32_t k[4];
                load_matrices(k, keys + swizzled<Shape::KEYS>(key, chunk | lane_id() / 8 % 2) +
                                     8 * n * 128);
#pragma unroll
                for (int m = 0; m < ROW_TILES; m++) {
                    multiply_add<BFLOAT>(scores[m][n], q[m], k[0], k[1]);
                    multiply_add<BFLOAT>(scores[m][n + 1], q[m], k[2], k[3]);
                }
            }
        }
    }

    /* Turns the products with the tile that starts at `tile_key` into weights. */
    HX_DEVICE void weigh(int tile_key) {
        if constexpr (Shape::BIASED) {
            static_assert(ROW_TILES == 1);
            add_bias(tile_key);
        }
        float scale = job.args.scale * LOG2_E;
        if (!Shape::PLAIN && !job.plain_scores) {
            apply_options(tile_key, scale);
            scale = 1;
        }
        if (tile_key < block.open_from || tile_key + Shape::KEYS > block.open_to) {
            hide_unseen_keys(tile_key);
        }
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float top[2] = {score(r, 0), score(r, 1)};
#pragma unroll
            for (int i = 2; i < LANE_KEYS; i++) {
                top[i % 2] = fmaxf(top[i % 2], score(r, i));
            }
            const float base = raise_top(r, max_lanes(fmaxf(top[0], top[1]), 4) * scale);
#pragma unroll
            for (int i = 0; i < LANE_KEYS; i++) {
                score(r, i) = fast_exp2(fmaf(score(r, i), scale, -base));
                sums[r] += score(r, i);
            }
        }
    }

    /* Comes between weigh() and the product with its weights. */
    HX_DEVICE void shrink_outputs() {
        bool needed = false;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            needed |= shrinks[r] != 1;
        }
        if (__any_sync(ALL_LANES, needed)) {
#pragma unroll
            for (int i = 0; i < LANE_ROWS * LANE_VALUES; i++) {
                output(i / LANE_VALUES, i % LANE_VALUES) *= shrinks[i / LANE_VALUES];
            }
        }
    }

    HX_DEVICE void multiply_values(const char *values) {
        const int key = first_key() + lane_id() % 16;
        values += swizzled<Shape::KEYS>(0, first_value() / 8);
#pragma unroll
        for (int k = 0; k < KEY_TILES; k += 2) {
            uint32_t weights[ROW_TILES][4];
            pack_weights(weights, k);
#pragma unroll
            for (int n = 0; n < VALUE_TILES; n += 2) {
                uint32_t v[4];
                load_matrices_transposed(
                    v, values + swizzled<Shape::KEYS>(key, n | lane_id() / 16) + 8 * k * 128);
#pragma unroll
                for (int m = 0; m < ROW_TILES; m++) {
                    multiply_add<BFLOAT>(outputs[m][n], weights[m], v[0], v[1]);
                    multiply_add<BFLOAT>(outputs[m][n + 1], weights[m], v[2], v[3]);
                }
            }
        }
    }

    /* Leaves the state of the real rows in shared memory. */
    HX_DEVICE void tabulate(AttentionTable<Shape> &table) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            const int first = first_row(r / 2) + r % 2 * 8;
            if (block.first_row + first >= block.rows) {
                break;
            }
            const int row = first + lane_id() / 4;
            const float sum = sum_lanes(sums[r], 4);
            if (lane_id() % 4 == 0 && first_value() == 0) {
                table.softmax[key_warp()][row] = {tops[r], sum};
            }
#pragma unroll
            for (int i = 0; i < LANE_VALUES; i += 2) {
                reinterpret_cast<float2 &>(
                    table.values[key_warp()][row][first_value() + column_of(i)]) = {
                    output(r, i), output(r, i + 1)};
            }
        }
    }
};

} // namespace hx

#endif
