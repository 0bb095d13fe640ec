/* The indexer. It scores blocks with attention's own product, for a round of tokens at a time. */
#include <string.h>

#include "kernel/cpu/cpu.h"

enum { ROUND_TOKENS = 64 };

typedef struct scratch {
    float queries[HX_MAX_INDEX_HEADS * HX_QUERY_STRIDE];
    float scores[HX_MAX_INDEX_HEADS * HX_SCORE_STRIDE];
    _Alignas(HX_CACHE_LINE) char tile[];
} scratch;

typedef struct indexer {
    const hx_index_blocks_args *args;
    float *means;             /* [tokens, head_size]: of the blocks that end in the batch */
    int32_t *first_positions; /* [tokens]: of those blocks */
    hx_per_thread scratch;
    int64_t segments;
    float *scores; /* [ROUND_TOKENS, segments, HX_SEGMENT_KEYS] */
    int64_t first_token;
} indexer;

static int32_t sequence_of(const hx_index_blocks_args *args, int64_t token) {
    return hx_sequence_of(args->query_starts, args->sequences, token);
}

/* ---- Keys ----------------------------------------------------------------------------------- */

static bool ends_block(const hx_index_blocks_args *args, int64_t token) {
    return (args->rope.positions[token] + 1) % args->block_size == 0;
}

static void average_block(const hx_cpu_table *table, const hx_index_blocks_args *args,
                          int32_t sequence, int32_t first, float *mean) {
    const int64_t size = args->rope.head_size;
    memset(mean, 0, (size_t)size * sizeof *mean);
    for (int32_t member = 0; member < args->block_size; member++) {
        float key[HX_MAX_INDEX_SIZE];
        table->decode(HX_F16, hx_token_key(args, sequence, first + member), key, size);
        table->mix(mean, 1, key, 1 / (float)args->block_size, size);
    }
}

static hx_status store_keys(hx_queue *queue, const indexer *job) {
    const hx_cpu_table *table = &((const hx_cpu *)queue->state)->table;
    const hx_index_blocks_args *args = job->args;
    const int64_t size = args->rope.head_size;
    hx_rope_args rope = args->rope;
    rope.k = (hx_tensor){job->means, .token_stride = size * (int64_t)sizeof(float)};
    rope.positions = job->first_positions;
    rope.q_heads = rope.tokens = 0;
    for (int64_t token = 0; token < args->rope.tokens; token++) {
        const int32_t sequence = sequence_of(args, token);
        const int32_t position = args->rope.positions[token];
        table->encode(HX_F16, (const float *)hx_tensor_head(&args->rope.k, 0, token, 0),
                      hx_token_key(args, sequence, position), size);
        if (ends_block(args, token)) {
            const int32_t first = position + 1 - (int32_t)args->block_size;
            average_block(table, args, sequence, first, job->means + rope.tokens * size);
            job->first_positions[rope.tokens++] = first;
        }
    }
    HX_TRY(rope.tokens > 0 ? hx_cpu_rope(queue, &rope) : HX_OK);
    for (int64_t token = 0, ended = 0; ended < rope.tokens; token++) {
        if (ends_block(args, token)) {
            const int32_t block = hx_whole_blocks(args, token) - 1;
            table->encode(HX_F16, job->means + ended++ * size,
                          hx_block_key(args, sequence_of(args, token), block), size);
        }
    }
    return HX_OK;
}

/* ---- Picking -------------------------------------------------------------------------------- */

static void prepare_queries(const hx_cpu_table *table, const hx_rope_args *rope, int64_t token,
                            float *queries) {
    for (int64_t head = 0; head < rope->q_heads; head++, queries += HX_QUERY_STRIDE) {
        memcpy(queries, hx_tensor_head(&rope->q, 0, token, head),
               (size_t)rope->head_size * sizeof *queries);
        if (table->prepare_query) {
            table->prepare_query(queries, rope->head_size);
        }
    }
}

static void score_segment(const hx_cpu_table *table, const void *context, int64_t index,
                          int32_t thread) {
    const indexer *job = context;
    const hx_index_blocks_args *args = job->args;
    const int64_t token = job->first_token + index / job->segments;
    const int64_t first = index % job->segments * HX_SEGMENT_KEYS;
    const int64_t blocks = hx_whole_blocks(args, token);
    const int64_t count = hx_min(blocks - first, HX_SEGMENT_KEYS);
    if (count <= 0 || blocks <= args->top_blocks) {
        return;
    }
    scratch *own = hx_piece_of(job->scratch, thread);
    const char *keys[HX_SEGMENT_KEYS];
    const int64_t size = args->rope.head_size;
    const hx_cached cached = {HX_F16, size, hx_type_bytes(HX_F16, size), keys};
    const hx_segment segment = {
        .k = cached,
        .v = cached, /* which scoring prefetches */
        .keys = hx_round_up(count, HX_KEY_TILE),
        .rows = args->rope.q_heads,
        .queries = own->queries,
        .scores = own->scores,
        .scratch = own->tile,
    };
    const int32_t sequence = sequence_of(args, token);
    for (int64_t i = 0; i < segment.keys; i++) { /* the last key fills up its tile */
        keys[i] = (char *)hx_block_key(args, sequence, (int32_t)(first + hx_min(i, count - 1)));
    }
    prepare_queries(table, &args->rope, token, own->queries);
    table->score_keys(&segment);

    float *sums = memset(job->scores + index * HX_SEGMENT_KEYS, 0, (size_t)count * sizeof *sums);
    for (int64_t head = 0; head < segment.rows; head++) {
        const float *products = own->scores + head * HX_SCORE_STRIDE;
        for (int64_t i = 0; i < count; i++) {
            sums[i] += products[i] > 0 ? products[i] : 0;
        }
    }
}

/* The score of that rank, found a bit at a time: floats that are not negative order as integers. */
static float score_of_rank(const hx_cpu_table *table, const float *scores, int64_t count,
                           int64_t rank) {
    union {
        uint32_t bits;
        float score;
    } found = {0}, tried;
    for (uint32_t bit = 1U << 30; bit != 0; bit >>= 1) {
        tried.bits = found.bits | bit;
        found = table->count_at_least(scores, tried.score, count) >= rank ? tried : found;
    }
    return found.score;
}

static void pick_blocks(const hx_cpu_table *table, const void *context, int64_t index,
                        int32_t thread) {
    (void)thread;
    const indexer *job = context;
    const hx_index_blocks_args *args = job->args;
    const int64_t token = job->first_token + index;
    const int32_t sequence = sequence_of(args, token);
    const int32_t blocks = hx_whole_blocks(args, token);
    const float *scores = job->scores + index * job->segments * HX_SEGMENT_KEYS;
    const bool takes_all = blocks <= args->top_blocks;
    const float least = takes_all ? 0 : score_of_rank(table, scores, blocks, args->top_blocks);
    int64_t equals = args->top_blocks;
    for (int32_t block = 0; !takes_all && block < blocks; block++) {
        equals -= scores[block] > least;
    }
    int32_t *next = args->block_table + token * (args->top_blocks + 1);
    for (int32_t block = 0; block < blocks; block++) {
        if (takes_all || scores[block] > least || (scores[block] == least && equals-- > 0)) {
            *next++ = hx_block_entry(args, sequence, block);
        }
    }
    hx_finish_block_table(args, sequence, token);
}

hx_status hx_cpu_index_blocks(hx_queue *queue, const hx_index_blocks_args *args) {
    const int64_t tokens = args->rope.tokens;
    const int64_t size = args->rope.head_size;
    const int64_t most_blocks = args->block_table ? args->max_keys / args->block_size : 0;
    indexer job = {args, .segments = hx_ceil_div(most_blocks, HX_SEGMENT_KEYS)};
    const int64_t row_scores = job.segments * HX_SEGMENT_KEYS;
    hx_arena arena = queue->workspace;
    job.means = HX_ARENA_ARRAY(&arena, float, tokens *size);
    job.first_positions = HX_ARENA_ARRAY(&arena, int32_t, tokens);
    job.scratch = hx_take_per_thread(&arena, queue->threads,
                                     sizeof(scratch) + (size_t)hx_segment_scratch_bytes(size, 0));
    job.scores = HX_ARENA_ARRAY(&arena, float, hx_min(tokens, ROUND_TOKENS) * row_scores);
    HX_TRY(hx_queue_claim(queue, &arena));

    HX_TRY(store_keys(queue, &job));
    if (!args->block_table) {
        return HX_OK;
    }
    hx_rope_args queries = args->rope;
    queries.k_heads = 0;
    HX_TRY(hx_cpu_rope(queue, &queries));
    for (; job.first_token < tokens; job.first_token += ROUND_TOKENS) {
        const int64_t round = hx_min(tokens - job.first_token, ROUND_TOKENS);
        hx_cpu_for_rows(queue, round * job.segments, HX_SEGMENT_KEYS * size, score_segment, &job);
        hx_cpu_for_rows(queue, round, 8 * row_scores + args->top_blocks, pick_blocks, &job);
    }
    return HX_OK;
}
