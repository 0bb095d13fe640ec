/* The basic tier's attention, for any job: flash attention in float32. Scores are in base 2.
 *
 * A team of lanes shares a few rows. It divides the keys to score them, and then the values. Heads
 * pass through shared memory in pieces, so any size fits. */
#include "kernel/cuda/attention/block.cuh"
#include "kernel/cuda/basic/float_tile.cuh"

namespace hx {
namespace {

template <int TEAM_LANES, int TEAM_ROWS_, int KEYS_, int DEPTH_, int VALUES_>
struct Geometry {
    static constexpr int LANES = TEAM_LANES;
    static constexpr int TEAM_ROWS = TEAM_ROWS_;
    static constexpr int ROWS = TILE_THREADS / LANES * TEAM_ROWS;
    static constexpr int KEYS = KEYS_;     /* in a tile */
    static constexpr int DEPTH = DEPTH_;   /* of a piece of the queries and keys */
    static constexpr int VALUES = VALUES_; /* the most in a head */
    static constexpr int PIECE_KEYS = 4096 / VALUES;
    static constexpr int LANE_KEYS = KEYS / LANES;
    static constexpr int LANE_QUADS = VALUES / 4 / LANES;
};

template <typename G>
struct Staged {
    union {
        struct {
            FloatTile<G::ROWS, G::DEPTH> queries;
            FloatTile<G::KEYS, G::DEPTH> keys;
        } scored;
        FloatTile<G::PIECE_KEYS, G::VALUES> values;
    };
    FloatTile<G::ROWS, G::KEYS> scores; /* and then their weights */
    const char *query_rows[G::ROWS];
    const char *key_rows[G::KEYS];
    const char *value_rows[G::KEYS];
};

HX_DEVICE TileSource source_of(const char *const *rows, const hx_tensor &tensor, int64_t size) {
    const uintptr_t placement = reinterpret_cast<uintptr_t>(tensor.data) | tensor.batch_stride |
                                tensor.token_stride | tensor.head_stride;
    return {rows, tensor.type, (int)size,
            hx_type_is_float(tensor.type) &&
                holds_aligned_quads(reinterpret_cast<const void *>(placement), tensor.type)};
}

HX_DEVICE float distance_bias(const Attention &job, int query, int head, int distance) {
    float sum = 0;
    for (int i = 0; i < HX_BIAS_RANK && distance < job.bias.extent; i += 4) {
        sum = dot(load_aligned_quad(hx_bias_weights(&job.bias, query, head), HX_F32, i),
                  load_aligned_quad(job.bias.profiles, HX_F32, distance * HX_BIAS_RANK + i), sum);
    }
    return sum;
}

/* A scaled product with all the job's options, or -infinity if the row doesn't see the key. */
HX_DEVICE float full_score(const Attention &job, const AttentionBlock &block, const QueryRow &row,
                           int key, float score) {
    const hx_attention_args &args = job.args;
    if (key < block.first_seen(job, row.query) || key >= block.end_seen(job, row.query)) {
        return -INFINITY;
    }
    const int distance = block.first_position + row.query - key;
    if (job.bias.weights) {
        score += args.scale * LOG2_E *
                 distance_bias(job, block.first_query + row.query, row.head, distance);
    }
    if (args.soft_cap != 0) {
        score = capped(score, args.soft_cap * LOG2_E);
    }
    if (args.alibi_slopes) {
        score -= args.alibi_slopes[row.head] * LOG2_E * (float)abs(distance);
    }
    if (args.mask.data) {
        const float added = load_value(row.in(args.mask, block), HX_F16, key);
        score = added == -INFINITY ? added : score + added * LOG2_E;
    }
    return score;
}

/* One lane's part of its team's online softmax. The whole block calls each public function. */
template <typename G>
class Team {
    const Attention &job;
    const AttentionBlock &block;
    Staged<G> &staged;
    const int lane = threadIdx.x % G::LANES;
    const int first_row = threadIdx.x / G::LANES * G::TEAM_ROWS;
    Quad outputs[G::TEAM_ROWS][G::LANE_QUADS] = {};
    float tops[G::TEAM_ROWS];
    float sums[G::TEAM_ROWS] = {};

    /* A warp without rows only helps to fill the tiles. */
    HX_DEVICE bool warp_has_rows() const {
        return block.first_row + warp_id() * (WARP / G::LANES * G::TEAM_ROWS) < block.rows;
    }

    HX_DEVICE float &score(int r, int k) const {
        return staged.scores.value(first_row + r, lane + k * G::LANES);
    }

    HX_DEVICE void apply_options(int tile_key) const {
#pragma unroll 1
        for (int r = 0; r < G::TEAM_ROWS; r++) {
            const QueryRow row(job, block, first_row + r);
#pragma unroll 1
            for (int k = 0; k < G::LANE_KEYS; k++) {
                score(r, k) =
                    full_score(job, block, row, tile_key + lane + k * G::LANES, score(r, k));
            }
        }
    }

    HX_DEVICE void weigh_row(int r) {
        float top = tops[r];
#pragma unroll
        for (int k = 0; k < G::LANE_KEYS; k++) {
            top = fmaxf(top, score(r, k));
        }
        top = max_lanes(top, G::LANES);
        const float base = softmax_base(top), shrink = fast_exp2(tops[r] - base);
        tops[r] = top;
        sums[r] *= shrink;
#pragma unroll
        for (int k = 0; k < G::LANE_KEYS; k++) {
            sums[r] += score(r, k) = fast_exp2(score(r, k) - base);
        }
#pragma unroll
        for (Quad &output : outputs[r]) {
            output = output * shrink;
        }
    }

    /* Four keys of the piece, from `key` on. `first` is the piece's place in the tile. */
    HX_DEVICE void add_four_values(int first, int key) {
        Quad weights[G::TEAM_ROWS];
#pragma unroll
        for (int r = 0; r < G::TEAM_ROWS; r++) {
            weights[r] = staged.scores.at[first_row + r][(first + key) / 4];
        }
#pragma unroll
        for (int i = 0; i < 4 * G::LANE_QUADS; i++) {
            const int k = i / G::LANE_QUADS, q = i % G::LANE_QUADS;
            const Quad values = staged.values.at[key + k][lane + q * G::LANES];
#pragma unroll
            for (int r = 0; r < G::TEAM_ROWS; r++) {
                outputs[r][q] = outputs[r][q] + values * weights[r].at[k];
            }
        }
    }

  public:
    HX_DEVICE Team(const Attention &job, const AttentionBlock &block, Staged<G> &staged)
        : job(job), block(block), staged(staged) {
#pragma unroll
        for (float &top : tops) {
            top = -INFINITY;
        }
        if (threadIdx.x < G::ROWS) {
            staged.query_rows[threadIdx.x] =
                QueryRow(job, block, threadIdx.x).in(job.args.q, block);
        }
    }

    /* Keys past the block's last repeat it, and get no weight. */
    HX_DEVICE void find_keys(int tile_key) const {
        if (threadIdx.x < G::KEYS) {
            const int key = min(tile_key + (int)threadIdx.x, block.end_key - 1);
            const char *keys = cached_head(job.args.k, job, block, key);
            const char *values = cached_head(job.args.v, job, block, key);
            staged.key_rows[threadIdx.x] = keys;
            staged.value_rows[threadIdx.x] = values;
        }
        __syncthreads();
    }

    HX_DEVICE void multiply_keys() const {
        const hx_attention_args &args = job.args;
        float products[G::TEAM_ROWS][G::LANE_KEYS] = {};
#pragma unroll 1
        for (int first = 0; first < args.key_size; first += G::DEPTH) {
            staged.scored.queries.fill(source_of(staged.query_rows, args.q, args.key_size), first);
            staged.scored.keys.fill(source_of(staged.key_rows, args.k, args.key_size), first);
            __syncthreads();
            if (warp_has_rows()) {
                multiply_rows<G::LANES>(products, staged.scored.queries, first_row,
                                        staged.scored.keys, lane);
            }
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < G::TEAM_ROWS * G::LANE_KEYS; i++) {
            const int r = i / G::LANE_KEYS, k = i % G::LANE_KEYS;
            score(r, k) = products[r][k] * (args.scale * LOG2_E);
        }
    }

    HX_DEVICE void weigh(int tile_key) {
        if (!warp_has_rows()) {
            return;
        }
        if (!job.plain_scores || job.bias.weights || tile_key < block.open_from ||
            tile_key + G::KEYS > block.open_to) {
            apply_options(tile_key);
        }
#pragma unroll
        for (int r = 0; r < G::TEAM_ROWS; r++) {
            weigh_row(r);
        }
    }

    HX_DEVICE void multiply_values() {
        const hx_attention_args &args = job.args;
#pragma unroll 1
        for (int first = 0; first < G::KEYS; first += G::PIECE_KEYS) {
            staged.values.fill(source_of(staged.value_rows + first, args.v, args.value_size), 0);
            __syncthreads();
            if (warp_has_rows()) {
#pragma unroll 2
                for (int key = 0; key < G::PIECE_KEYS; key += 4) {
                    add_four_values(first, key);
                }
            }
            __syncthreads();
        }
    }

    /* Rows leave one by one from the first registers, which keeps this code short. */
    HX_DEVICE void write() {
#pragma unroll 1
        for (int row = first_row; row < first_row + G::TEAM_ROWS; row++) {
            const QueryRow place(job, block, row);
            const int query = block.first_query + place.query;
            const float sink = job.bias.weights
                                   ? sink_score<true>(job, block.split, query, place.head)
                                   : sink_score<false>(job, block.split, query, place.head);
            const float top = fmaxf(tops[0], sink), base = softmax_base(top);
            const float shrink = fast_exp2(tops[0] - base);
            const float sum = sum_lanes(sums[0], G::LANES) * shrink + fast_exp2(sink - base);
            if (block.first_row + row < block.rows) {
                const ResultRow result = place.result(job, block);
                if (lane == 0) {
                    result.set_log_sum_exp(top, sum);
                }
#pragma unroll
                for (int q = 0; q < G::LANE_QUADS; q++) {
                    store_quad(result.values, result.type, 4 * (lane + q * G::LANES),
                               (int)job.args.value_size,
                               outputs[0][q] * (shrink * mean_factor(sum)));
                }
            }
#pragma unroll
            for (int r = 1; r < G::TEAM_ROWS; r++) {
                tops[r - 1] = tops[r], sums[r - 1] = sums[r];
#pragma unroll
                for (int q = 0; q < G::LANE_QUADS; q++) {
                    outputs[r - 1][q] = outputs[r][q];
                }
            }
        }
    }
};

template <typename G>
__global__ void __launch_bounds__(TILE_THREADS, 3)
    attention_kernel(const __grid_constant__ Attention job, uint64_t *clock) {
    __shared__ Staged<G> staged;
    AttentionBlock block(job, G::ROWS);
    pdl_wait(job, clock);
    block.read_lengths(job);
    if (block.first_row >= block.rows) {
        return;
    }
    block.choose_keys(job, G::ROWS, G::KEYS);
    Team<G> team(job, block, staged);
    for (int key = block.first_key; key < block.end_key; key += G::KEYS) {
        team.find_keys(key);
        team.multiply_keys();
        team.weigh(key);
        team.multiply_values();
    }
    team.write();
}

template <typename G>
AttentionKernel offer() {
    return {.entry = attention_kernel<G>,
            .rows = G::ROWS,
            .keys = G::KEYS,
            .threads = TILE_THREADS,
            .residents = G::TEAM_ROWS == 2 ? 4 : 2};
}

} // namespace

AttentionKernel general_attention(const Attention &job) {
    const bool few = has_few_rows(job);
    if (job.args.value_size <= 128) {
        return few ? offer<Geometry<32, 2, 32, 128, 128>>() : offer<Geometry<16, 8, 64, 32, 128>>();
    }
    if (job.args.value_size <= 256) {
        return few ? offer<Geometry<32, 2, 32, 128, 256>>() : offer<Geometry<32, 8, 64, 64, 256>>();
    }
    return offer<Geometry<32, 4, 32, 128, HX_MAX_VALUE_SIZE>>();
}

/* The other families need tensor cores. */

AttentionKernel decode_attention(const Attention &) {
    return {};
}

AttentionKernel warpgroup_attention(const Attention &) {
    return {};
}

} // namespace hx
