/* The indexer of block-sparse attention, in three kernels: one stores the keys and turns the
 * queries, one scores blocks on the tensor cores, and one picks the best by radix selection. */
#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/rope/rope.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {
namespace {

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int MOST_GROUPS = HX_MAX_INDEX_SIZE / HX_INDEX_GROUP;

/* ---- Keys and queries ----------------------------------------------------------------------- */

struct Prepare {
    hx_index_blocks_args args;
    int heads; /* of a token: its key, and then any queries */
    uint64_t speeds[HX_MAX_INDEX_SIZE / 2];
};

/* A warp normalizes and rotates a head in shared memory. */
HX_DEVICE void turn_head(const Prepare &job, float *head, const hx_norm &norm, int position) {
    const hx_rope_args &rope = job.args.rope;
    const int size = (int)rope.head_size, pairs = (int)rope.rotary_dim / 2;
    float squares = 0;
    for (int i = lane_id(); i < size; i += WARP) {
        squares = fmaf(head[i], head[i], squares);
    }
    const float factor = norm_factor(norm, sum_lanes(squares), size);
    for (int i = lane_id(); norm.weight && i < size; i += WARP) {
        head[i] *= factor * norm.weight[i];
    }
    __syncwarp();
    for (int pair = lane_id(); pair < pairs; pair += WARP) {
        rotate_pair(head[pair], head[pair + pairs],
                    turn_of(job.speeds[pair], position, rope.magnitude));
    }
    __syncwarp();
}

HX_DEVICE void turn_query(const Prepare &job, int token, int index, float *head) {
    const hx_rope_args &rope = job.args.rope;
    float *query = reinterpret_cast<float *>(hx_tensor_head(&rope.q, 0, token, index));
    for (int i = lane_id(); i < rope.head_size; i += WARP) {
        head[i] = query[i];
    }
    turn_head(job, head, rope.q_norm, rope.positions[token]);
    for (int i = lane_id(); i < rope.head_size; i += WARP) {
        query[i] = head[i];
    }
}

/* Other warps are only now storing the batch's keys, so those are rounded here again. */
HX_DEVICE void store_keys(const Prepare &job, int token, float *head) {
    const hx_index_blocks_args &args = job.args;
    const int size = (int)args.rope.head_size, members = (int)args.block_size;
    const int sequence = hx_sequence_of(args.query_starts, args.sequences, token);
    const int position = args.rope.positions[token];
    const int last_back = (position + 1) % members == 0 ? members - 1 : 0;
    for (int back = last_back; back >= 0; back--) {
        const bool is_new = token - back >= args.query_starts[sequence];
        const void *given = hx_tensor_head(&args.rope.k, 0, token - back, 0);
        uint16_t *stored = hx_token_key(&args, sequence, position - back);
        for (int i = lane_id(); i < size; i += WARP) {
            const uint16_t bits =
                is_new ? pack_pair<false>(load_value(given, HX_F32, i), 0) : stored[i];
            head[i] =
                (back < last_back ? head[i] : 0) + unpack_pair<false>(bits).x / (float)members;
            if (back == 0) {
                stored[i] = bits;
            }
        }
    }
    if (last_back == members - 1) {
        turn_head(job, head, args.rope.k_norm, position - last_back);
        uint16_t *key = hx_block_key(&args, sequence, position / members);
        for (int i = lane_id(); i < size; i += WARP) {
            store_value(key, HX_F16, i, head[i]);
        }
    }
}

__global__ void __launch_bounds__(THREADS)
    prepare_kernel(const __grid_constant__ Prepare job, uint64_t *clock) {
    __shared__ float heads[WARPS][HX_MAX_INDEX_SIZE];
    const int number = blockIdx.x * WARPS + warp_id();
    const int token = number / job.heads, index = number % job.heads;
    pdl_wait(job, clock);
    if (token < job.args.rope.tokens) {
        index == 0 ? store_keys(job, token, heads[warp_id()])
                   : turn_query(job, token, index - 1, heads[warp_id()]);
    }
}

/* ---- Scores --------------------------------------------------------------------------------- */

constexpr int WARP_KEYS = 16;
constexpr int BLOCK_KEYS = WARPS * WARP_KEYS;

/* Some of the batch's tokens, whose scores fit the workspace together. */
struct Round {
    hx_index_blocks_args args;
    int first_token, end_token;
    int tile_tokens; /* that a warp takes with the same keys */
    int key_tiles;
    float *scores; /* [tokens, key_tiles * BLOCK_KEYS] */

    HX_DEVICE float *scores_of(int token) const {
        return scores + (int64_t)(token - first_token) * key_tiles * BLOCK_KEYS;
    }
};

/* Lane 4g + q holds values 8q to 8q + 7 of each group, of keys g and g + 8. The order of a sum's
 * terms is free, so the queries are simply read in the same way. */
struct KeyTile {
    uint4 keys[2][MOST_GROUPS];

    HX_DEVICE void load(const hx_index_blocks_args &args, int sequence, int first, int end) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int block = min(first + 8 * half + lane_id() / 4, end - 1);
            const uint4 *key =
                reinterpret_cast<const uint4 *>(hx_block_key(&args, sequence, block));
#pragma unroll
            for (int group = 0; group < MOST_GROUPS; group++) {
                if (group * HX_INDEX_GROUP < args.rope.head_size) {
                    keys[half][group] = key[4 * group + lane_id() % 4];
                }
            }
        }
    }

    /* The scores of keys g and g + 8 under eight heads. */
#ifdef HX_BASIC
    HX_DEVICE float2 score(const hx_rope_args &rope, int token, int first_head) const {
        float2 scores = {};
        for (int head = first_head; head < min(first_head + 8, (int)rope.q_heads); head++) {
            const void *query = hx_tensor_head(&rope.q, 0, token, head);
            float sums[2] = {};
#pragma unroll
            for (int i = 0; i < 2 * MOST_GROUPS; i++) {
                const int first = i / 2 * HX_INDEX_GROUP + lane_id() % 4 * 8;
                if (i / 2 * HX_INDEX_GROUP < rope.head_size) {
                    const uint4 &key = keys[i % 2][i / 2];
                    sums[i % 2] += dot(unpack_quad<false>({key.x, key.y}),
                                       load_aligned_quad(query, HX_F32, first)) +
                                   dot(unpack_quad<false>({key.z, key.w}),
                                       load_aligned_quad(query, HX_F32, first + 4));
                }
            }
            scores.x += fmaxf(sum_lanes(sums[0], 4), 0);
            scores.y += fmaxf(sum_lanes(sums[1], 4), 0);
        }
        return scores;
    }
#else
    HX_DEVICE float2 score(const hx_rope_args &rope, int token, int first_head) const {
        const int head = first_head + lane_id() / 4;
        const void *query = hx_tensor_head(&rope.q, 0, token, head);
        const auto pairs_at = [&](int first) {
            return head < rope.q_heads ? pack_quad<false>(load_aligned_quad(query, HX_F32, first))
                                       : uint2{};
        };
        float sums[4] = {};
#pragma unroll
        for (int group = 0; group < MOST_GROUPS; group++) {
            if (group * HX_INDEX_GROUP < rope.head_size) {
                const int first = group * HX_INDEX_GROUP + lane_id() % 4 * 8;
                const uint2 low = pairs_at(first), high = pairs_at(first + 4);
                const uint4 &a = keys[0][group], &b = keys[1][group];
                multiply_add<false>(sums, {a.x, b.x, a.y, b.y}, low.x, low.y);
                multiply_add<false>(sums, {a.z, b.z, a.w, b.w}, high.x, high.y);
            }
        }
        return {sum_lanes(fmaxf(sums[0], 0) + fmaxf(sums[1], 0), 4),
                sum_lanes(fmaxf(sums[2], 0) + fmaxf(sums[3], 0), 4)};
    }
#endif
};

/* A warp scores its keys for the tokens of one sequence that lie before `end_token`. */
HX_DEVICE void score_run(const Round &job, int sequence, int token, int end_token, int first_key) {
    const hx_index_blocks_args &args = job.args;
    const int end_key = hx_whole_blocks(&args, end_token - 1);
    if (first_key >= end_key || end_key <= args.top_blocks) {
        return;
    }
    KeyTile tile;
    tile.load(args, sequence, first_key, end_key);
    for (; token < end_token; token++) {
        float2 scores = {};
        for (int head = 0; head < args.rope.q_heads; head += 8) {
            const float2 more = tile.score(args.rope, token, head);
            scores = {scores.x + more.x, scores.y + more.y};
        }
        if (lane_id() % 4 < 2) {
            job.scores_of(token)[first_key + lane_id() % 4 * 8 + lane_id() / 4] =
                lane_id() % 4 ? scores.y : scores.x;
        }
    }
}

__global__ void __launch_bounds__(THREADS, 2)
    score_kernel(const __grid_constant__ Round job, uint64_t *clock) {
    const int first_key = blockIdx.x % job.key_tiles * BLOCK_KEYS + warp_id() * WARP_KEYS;
    int token = job.first_token + blockIdx.x / job.key_tiles * job.tile_tokens;
    const int end_token = min(token + job.tile_tokens, job.end_token);
    pdl_wait(job, clock);
    int sequence = hx_sequence_of(job.args.query_starts, job.args.sequences, token);
    for (; token < end_token; sequence++) {
        const int end_of_run = min(end_token, job.args.query_starts[sequence + 1]);
        score_run(job, sequence, token, end_of_run, first_key);
        token = end_of_run;
    }
}

/* ---- Picking -------------------------------------------------------------------------------- */

constexpr int PICK_THREADS = 1024;
constexpr int DIGIT_BITS = 11;
constexpr int DIGITS = 1 << DIGIT_BITS;
static_assert(DIGITS == 2 * PICK_THREADS, "each thread sums two digits' counts");

/* Scores are not negative, so their bits order as they do. A thread takes four at every `step`. */
struct ScoreRun {
    const uint4 *scores;
    int first, end, step;

    template <typename Visit>
    HX_DEVICE void visit(Visit each) const {
#pragma unroll 4
        for (int block = first; block < end; block += step) {
            const uint4 four = scores[block / 4];
            const uint32_t bits[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (block + i < end) {
                    each(block + i, bits[i]);
                }
            }
        }
    }
};

/* The best are those above `least`, and the first `equals` that have it. */
struct Cut {
    uint32_t least;
    int equals;
};

HX_DEVICE Cut find_cut(const ScoreRun &run, int wanted) {
    __shared__ int counts[DIGITS];
    __shared__ Cut found;
    Cut cut = {0, wanted};
    for (int known = 31; known > 0;) { /* the bits from here up are settled */
        const int shift = max(known - DIGIT_BITS, 0);
        const int upper = DIGITS - 1 - 2 * threadIdx.x;
        counts[upper] = counts[upper - 1] = 0;
        __syncthreads();
        run.visit([&](int, uint32_t bits) {
            if ((bits ^ cut.least) >> known == 0) {
                atomicAdd(&counts[(bits ^ cut.least) >> shift], 1);
            }
        });
        __syncthreads();
        int above = scan_block(counts[upper] + counts[upper - 1]).before;
        for (int digit = upper; digit >= upper - 1; above += counts[digit--]) {
            if (above < cut.equals && cut.equals <= above + counts[digit]) {
                found = {cut.least | digit << shift, cut.equals - above};
            }
        }
        __syncthreads();
        cut = found;
        known = shift;
    }
    return cut;
}

/* Lists the blocks by number, in rising order. */
HX_DEVICE void list_best(const float *scores, int blocks, int wanted, int32_t *list) {
    const int share = (int)hx_round_up(hx_ceil_div(blocks, PICK_THREADS), 4);
    const int first = threadIdx.x * share;
    const uint4 *all = reinterpret_cast<const uint4 *>(scores);
    const Cut cut = find_cut({all, 4 * (int)threadIdx.x, blocks, 4 * PICK_THREADS}, wanted);
    const ScoreRun run = {all, first, min(first + share, blocks), 4};
    int better = 0, equal = 0;
    run.visit([&](int, uint32_t bits) { better += bits > cut.least, equal += bits == cut.least; });
    better = scan_block(better).before;
    equal = scan_block(equal).before;
    int32_t *next = list + better + min(equal, cut.equals);
    run.visit([&](int block, uint32_t bits) {
        if (bits > cut.least || (bits == cut.least && equal++ < cut.equals)) {
            *next++ = block;
        }
    });
    __syncthreads();
}

__global__ void __launch_bounds__(PICK_THREADS)
    pick_kernel(const __grid_constant__ Round job, uint64_t *clock) {
    const hx_index_blocks_args &args = job.args;
    const int token = job.first_token + blockIdx.x, wanted = (int)args.top_blocks;
    int32_t *table = args.block_table + (int64_t)token * (wanted + 1);
    pdl_wait(job, clock);
    const int sequence = hx_sequence_of(args.query_starts, args.sequences, token);
    const int blocks = hx_whole_blocks(&args, token);
    if (blocks > wanted) {
        list_best(job.scores_of(token), blocks, wanted, table);
    }
    for (int i = threadIdx.x; i < min(blocks, wanted); i += PICK_THREADS) {
        table[i] = hx_block_entry(&args, sequence, blocks > wanted ? table[i] : i);
    }
    if (threadIdx.x == PICK_THREADS - 1) {
        hx_finish_block_table(&args, sequence, token);
    }
}

hx_status prepare(hx_queue *queue, const hx_index_blocks_args &args) {
    Prepare job = {args, 1 + (args.block_table ? (int)args.rope.q_heads : 0)};
    hx_rope_speeds speeds;
    hx_rope_speeds_of(&args.rope, &speeds);
    memcpy(job.speeds, speeds.turns, sizeof *job.speeds * args.rope.rotary_dim / 2);
    return launch(queue, prepare_kernel,
                  {hx_ceil_div(args.rope.tokens * job.heads, WARPS), THREADS}, job);
}

} // namespace

hx_status index_blocks(hx_queue *queue, const hx_index_blocks_args *args) {
    constexpr int64_t ROUND_SCORES = 16 << 20, MOST_TILE_TOKENS = 32;
    const int64_t tokens = args->block_table ? args->rope.tokens : 0;
    Round job = {*args};
    job.tile_tokens = (int)hx_min(args->max_queries, MOST_TILE_TOKENS);
    job.key_tiles = (int)hx_ceil_div(args->max_keys, args->block_size * BLOCK_KEYS);
    const int64_t row_scores = (int64_t)job.key_tiles * BLOCK_KEYS;
    const int64_t round_tokens = hx_min(hx_max(ROUND_SCORES / row_scores, 1), tokens);
    hx_arena arena = queue->workspace;
    job.scores = HX_ARENA_ARRAY(&arena, float, round_tokens *row_scores);
    HX_TRY(hx_queue_claim(queue, &arena));

    HX_TRY(prepare(queue, *args));
    for (; job.first_token < tokens; job.first_token = job.end_token) {
        job.end_token = (int)hx_min(job.first_token + round_tokens, tokens);
        const int count = job.end_token - job.first_token;
        HX_TRY(launch(queue, score_kernel,
                      {hx_ceil_div(count, job.tile_tokens) * job.key_tiles, THREADS}, job));
        HX_TRY(launch(queue, pick_kernel, {count, PICK_THREADS}, job));
    }
    return HX_OK;
}

} // namespace hx
