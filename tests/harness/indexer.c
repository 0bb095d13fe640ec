/* The cases of the indexer. Rounding may rightly swap blocks whose scores are close, so a judge
 * looks at the picks. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/ref/reference.h"
#include "trial.h"

enum { PAGE_SIZE = 64, MOST_SEQUENCES = 5, COPIES = 3 };

typedef struct index_case {
    int64_t heads;
    int64_t size;
    int64_t rotary_dim;
    int64_t block_size;
    int64_t top_blocks; /* 0 only stores */
    struct {
        int32_t cached, fed;
    } sequences[MOST_SEQUENCES];
    int64_t max_keys; /* if it is a loose bound */
} index_case;

/* The last one's scores take a GPU several rounds. */
static const index_case CASES[] = {
    {4, 128, 64, 4, 0, {{0, 70}, {63, 1}, {2, 3}}},
    {4, 128, 64, 4, 8, {{0, 100}}},
    {4, 128, 64, 4, 16, {{66, 1}, {67, 1}, {0, 1}, {1499, 1}, {301, 1}}},
    {3, 32, 32, 2, 5, {{125, 37}, {1, 2}, {700, 5}}},
    {20, 256, 16, 16, 3, {{630, 20}}},
    {1, 96, 48, 1, 40, {{30, 40}, {300, 2}}},
    {4, 128, 64, 4, 512, {{131070, 2}, {2050, 3}}},
    {2, 32, 8, 4, 1100, {{5000, 70}}, 1 << 20},
};

static int32_t length_of(const index_case *shape, int sequence) {
    return shape->sequences[sequence].cached + shape->sequences[sequence].fed;
}

static void make_batch(hx_trial *trial, const index_case *shape, hx_index_blocks_args *args) {
    int32_t starts[MOST_SEQUENCES + 1] = {0};
    for (int i = 0; i < MOST_SEQUENCES && shape->sequences[i].fed > 0; i++, args->sequences++) {
        starts[i + 1] = starts[i] + shape->sequences[i].fed;
        args->max_queries = hx_max(args->max_queries, shape->sequences[i].fed);
        args->max_keys = hx_max(args->max_keys, length_of(shape, i));
    }
    args->rope.tokens = starts[args->sequences];
    args->query_starts = hx_trial_copy(trial, "query_starts", HX_INPUT, starts,
                                       sizeof *starts * (size_t)(args->sequences + 1));
    int32_t *positions = HX_TRIAL_ARRAY(trial, "positions", HX_INPUT, int32_t, args->rope.tokens);
    for (int32_t token = 0; token < args->rope.tokens; token++) {
        const int32_t sequence = hx_sequence_of(starts, args->sequences, token);
        positions[token] = shape->sequences[sequence].cached + token - starts[sequence];
    }
    args->rope.positions = positions;
}

/* Only what a call may read is filled in. Blocks come in runs of copies, so that there are ties. */
static void make_cache(hx_trial *trial, const index_case *shape, hx_index_blocks_args *args) {
    const int32_t members = (int32_t)shape->block_size;
    args->pages_per_sequence = hx_ceil_div(args->max_keys, PAGE_SIZE);
    const int64_t pages = args->sequences * args->pages_per_sequence;
    int32_t *table = HX_TRIAL_ARRAY(trial, "page_table", HX_INPUT, int32_t, pages);
    hx_fill_shuffled(&trial->dice, table, pages);
    args->page_table = table;
    args->page_stride = hx_index_page_bytes(PAGE_SIZE, members, shape->size) + 32;
    args->cache = hx_trial_buffer(trial, "cache", HX_OUTPUT, pages * args->page_stride);
    for (int32_t i = 0; i < args->sequences; i++) {
        const int32_t cached = shape->sequences[i].cached;
        hx_dice dice = trial->dice;
        for (int32_t block = 0; block < cached / members; block++) {
            dice = block % COPIES == 0 ? trial->dice : dice;
            trial->dice = dice;
            hx_fill_normal(&trial->dice, HX_F16, hx_block_key(args, i, block), shape->size, 1);
        }
        for (int32_t position = cached / members * members; position < cached; position++) {
            hx_fill_normal(&trial->dice, HX_F16, hx_token_key(args, i, position), shape->size, 1);
        }
    }
}

static void make_args(hx_trial *trial, const index_case *shape, hx_index_blocks_args *args) {
    hx_rope_args *rope = &args->rope;
    *args =
        (hx_index_blocks_args){.block_size = shape->block_size, .top_blocks = shape->top_blocks};
    *rope = (hx_rope_args){.batch = 1, .q_heads = shape->heads, .k_heads = 1, .magnitude = 1.1F};
    rope->head_size = shape->size;
    rope->rotary_dim = shape->rotary_dim;
    rope->pairing = HX_ROPE_NEOX;
    rope->page_size = PAGE_SIZE;
    make_batch(trial, shape, args);
    make_cache(trial, shape, args);
    args->max_keys = hx_max(args->max_keys, shape->max_keys);
    const hx_shape heads = {1, rope->tokens, shape->heads + 1, shape->size};
    rope->k = rope->q = hx_trial_tensor(trial, "qk", HX_OUTPUT, HX_F32, heads, HX_PADDED);
    hx_trial_fill_tensor(trial, &rope->q, heads, 1);
    rope->k.data = hx_tensor_head(&rope->q, 0, 0, shape->heads);
    rope->q_norm = (hx_norm){hx_trial_floats(trial, "q_norm", shape->size, 0.5, 1.2), 0.1F};
    rope->k_norm = (hx_norm){hx_trial_floats(trial, "k_norm", shape->size, 0.5, 1.2), 0.2F};
    if (shape->top_blocks > 0) {
        args->page_step = PAGE_SIZE / shape->block_size + 3;
        args->block_table = HX_TRIAL_ARRAY(trial, "block_table", HX_OUTPUT, int32_t,
                                           rope->tokens * (shape->top_blocks + 1));
        args->key_counts = HX_TRIAL_ARRAY(trial, "key_counts", HX_OUTPUT, int32_t, rope->tokens);
    }
}

/* ---- Checking ------------------------------------------------------------------------------- */

static void expect_integers(hx_trial *trial, const int32_t *where, int64_t count, double bound) {
    if (count > 0) {
        hx_trial_expect(trial, (hx_expectation){where, HX_F32, count, bound, .integers = true});
    }
}

static void expect_token(hx_trial *trial, const hx_index_blocks_args *args, int64_t token) {
    const int32_t sequence = hx_sequence_of(args->query_starts, args->sequences, token);
    const int32_t position = args->rope.positions[token];
    const int32_t blocks = hx_whole_blocks(args, token);
    const bool ends_block = (position + 1) % args->block_size == 0;
    const int64_t size = args->rope.head_size;
    hx_trial_expect_row(trial, hx_token_key(args, sequence, position), HX_F16, size, 0);
    if (ends_block) {
        hx_trial_expect_row(trial, hx_block_key(args, sequence, blocks - 1), HX_F16, size, 1e-5);
    }
    if (!args->block_table) {
        return;
    }
    for (int64_t head = 0; head < args->rope.q_heads; head++) {
        hx_trial_expect_row(trial, hx_tensor_head(&args->rope.q, 0, token, head), HX_F32, size,
                            1e-5);
    }
    const int32_t *entries = args->block_table + token * (args->top_blocks + 1);
    const int64_t picked = hx_min(blocks, args->top_blocks);
    expect_integers(trial, entries, picked, INFINITY);
    expect_integers(trial, entries + picked, !ends_block, 0);
    expect_integers(trial, args->key_counts + token, 1, 0);
}

static double true_score(const hx_trial *trial, int64_t token, const void *key) {
    const hx_rope_args *rope = &trial->call.index_blocks.rope;
    double score = 0;
    for (int64_t head = 0; head < rope->q_heads; head++) {
        const float *query = hx_trial_expected(trial, hx_tensor_head(&rope->q, 0, token, head));
        double product = 0;
        for (int64_t i = 0; i < rope->head_size; i++) {
            product += query[i] * hx_ref_get(HX_F16, key, i);
        }
        score += fmax(product, 0);
    }
    return score;
}

static void judge_token(const hx_trial *trial, const hx_index_blocks_args *args, int64_t token) {
    const int32_t sequence = hx_sequence_of(args->query_starts, args->sequences, token);
    const int32_t blocks = hx_whole_blocks(args, token);
    const int32_t *next =
        hx_trial_actual(trial, args->block_table + token * (args->top_blocks + 1));
    const int32_t *end = next + hx_min(blocks, args->top_blocks);
    double worst_picked = INFINITY;
    double best_left = 0;
    const void *left_key = NULL;
    for (int32_t block = 0; block < blocks; block++) {
        const void *key = hx_trial_expected(trial, hx_block_key(args, sequence, block));
        const double score = true_score(trial, token, key);
        if (next == end || *next != hx_block_entry(args, sequence, block)) {
            best_left = fmax(best_left, score);
            left_key = key;
            continue;
        }
        next++;
        worst_picked = fmin(worst_picked, score);
        if (left_key && memcmp(key, left_key, 2 * (size_t)args->rope.head_size) == 0) {
            hx_complain("token %" PRId64 " has block %d, and not its earlier equal", token, block);
        }
    }
    const double spread = sqrt((double)(args->rope.head_size * args->rope.q_heads));
    if (next != end || !(best_left <= worst_picked + 2e-3 * spread)) {
        hx_complain("token %" PRId64 " has %d blocks out of order, and leaves %g for %g", token,
                    (int)(end - next), best_left, worst_picked);
    }
}

static void judge(const hx_trial *trial, const void *context) {
    (void)context;
    const hx_index_blocks_args *args = &trial->call.index_blocks;
    hx_trial predictable = *trial;
    predictable.judge = NULL;
    hx_trial_compare(&predictable);
    for (int64_t token = 0; args->block_table && token < args->rope.tokens; token++) {
        judge_token(trial, args, token);
    }
}

void hx_check_indexer(const hx_session *session) {
    for (const index_case *shape = CASES; shape < CASES + HX_COUNT_OF(CASES); shape++) {
        hx_trial trial;
        if (!hx_trial_begin(&trial, session, shape->top_blocks < 100,
                            "small/indexer/%" PRId64 "x%" PRId64 "/top=%" PRId64 "x%" PRId64,
                            shape->heads, shape->size, shape->top_blocks, shape->block_size)) {
            continue;
        }
        hx_index_blocks_args *args = &trial.call.index_blocks;
        trial.call.operation = HX_CALL_INDEX_BLOCKS;
        make_args(&trial, shape, args);
        hx_trial_solve(&trial);
        for (int64_t token = 0; token < args->rope.tokens; token++) {
            expect_token(&trial, args, token);
        }
        trial.judge = judge;
        hx_trial_finish(&trial);
    }
}
