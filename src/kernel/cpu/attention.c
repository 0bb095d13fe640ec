/* Attention's tasks. Each takes a query block through its segments of keys. Where blocks are too
 * few to keep the threads busy, as in decode, the keys are split (flash-decoding): a first round of
 * tasks takes one segment each. */
#include <string.h>

#include "kernel/cpu/attention.h"

enum {
    BLOCKS_PER_THREAD = 6,  /* with so many, there is no need to split */
    SPLIT_BYTES = 32 << 20, /* the room for split results, unless one query needs more */
};

typedef struct attention {
    const hx_cpu_table *table;
    const hx_attention_args *args;
    const hx_distance_bias *bias;
    int64_t average_bytes;
    int64_t head_blocks; /* for each KV head; some may be empty */
    int64_t blocks;

    int64_t split_segments; /* 0 if the keys are not split */
    char *split_results;    /* averages [kv_heads, segments, all queries, group size] */

    hx_per_thread q;
    hx_per_thread scores;
    hx_per_thread tile;
    hx_per_thread latest; /* averages over one segment */
    hx_per_thread totals; /* and over all so far */
} attention;

/* ---- Averages ------------------------------------------------------------------------------- */

static void start_average(hx_average *mean, float sink, int64_t size) {
    mean->largest = sink;
    mean->total = sink == -INFINITY ? 0 : 1;
    memset(mean->sums, 0, (size_t)size * sizeof(float));
}

static void fold(const hx_cpu_table *table, hx_average *mean, const hx_average *more,
                 int64_t size) {
    if (more->largest == -INFINITY) {
        return;
    }
    const bool rises = more->largest > mean->largest;
    const float kept = rises ? expf(mean->largest - more->largest) : 1;
    const float added = rises ? 1 : expf(more->largest - mean->largest);
    mean->largest = rises ? more->largest : mean->largest;
    mean->total = kept * mean->total + added * more->total;
    table->mix(mean->sums, kept, more->sums, added, size);
}

static void finish_average(const hx_cpu_table *table, hx_average *mean, int64_t size, hx_type type,
                           void *output, float *log_sum_exp) {
    table->scale(mean->sums, mean->sums, mean->total == 0 ? 0 : 1 / mean->total, NULL, size);
    table->encode(type, mean->sums, output, size);
    if (log_sum_exp) {
        *log_sum_exp = mean->largest + logf(mean->total);
    }
}

static void merge_row(const hx_cpu_table *table, const void *context, int64_t row, int32_t thread) {
    (void)thread;
    const hx_attention_merge_args *args = context;
    union {
        hx_average average;
        char room[sizeof(hx_average) + HX_MAX_VALUE_SIZE * sizeof(float)];
    } mean, part;
    start_average(&mean.average, -INFINITY, args->value_size);
    for (int64_t source = row; source < args->parts * args->rows; source += args->rows) {
        part.average.largest = args->part_log_sum_exp[source];
        part.average.total = 1;
        table->decode(args->part_outputs.type, hx_matrix_row(&args->part_outputs, source),
                      part.average.sums, args->value_size);
        fold(table, &mean.average, &part.average, args->value_size);
    }
    finish_average(table, &mean.average, args->value_size, args->output.type,
                   hx_matrix_row(&args->output, row),
                   args->log_sum_exp ? args->log_sum_exp + row : NULL);
}

hx_status hx_cpu_attention_merge(hx_queue *queue, const hx_attention_merge_args *args) {
    hx_cpu_for_rows(queue, args->rows, args->parts * args->value_size, merge_row, args);
    return HX_OK;
}

/* ---- Query blocks --------------------------------------------------------------------------- */

static int64_t first_query_of(const hx_attention_args *args, int64_t sequence) {
    return args->query_starts ? args->query_starts[sequence] : sequence * args->max_queries;
}

static int64_t keys_of(const hx_attention_args *args, int64_t sequence) {
    return args->key_counts ? args->key_counts[sequence] : args->max_keys;
}

/* Numbers the query blocks of a ragged batch without a table, at the price of a few empty ones. */
static int64_t first_block_of(const hx_attention_args *args, int64_t sequence) {
    const int64_t rows_before = first_query_of(args, sequence) * (args->heads / args->kv_heads);
    return rows_before / HX_QUERY_BLOCK_ROWS + sequence;
}

static hx_query_block block_at(const attention *job, int64_t index) {
    const hx_attention_args *args = job->args;
    /* Later queries see more keys, so they go first. */
    const int64_t number = job->head_blocks - 1 - index % job->head_blocks;
    int64_t sequence = 0;
    for (int64_t end = args->sequences; end - sequence > 1;) {
        const int64_t middle = (sequence + end) / 2;
        *(first_block_of(args, middle) <= number ? &sequence : &end) = middle;
    }
    hx_query_block block = {
        .table = job->table,
        .args = args,
        .bias = job->bias,
        .sequence = sequence,
        .first_query = first_query_of(args, sequence),
        .queries = first_query_of(args, sequence + 1) - first_query_of(args, sequence),
        .keys = keys_of(args, sequence),
        .kv_head = index / job->head_blocks,
        .group_size = args->heads / args->kv_heads,
        .first_row = (number - first_block_of(args, sequence)) * HX_QUERY_BLOCK_ROWS,
    };
    block.rows = hx_min(block.queries * block.group_size - block.first_row, HX_QUERY_BLOCK_ROWS);
    return block;
}

static hx_key_range within_segment(hx_key_range keys, int64_t segment) {
    return (hx_key_range){hx_max(keys.first, segment * HX_SEGMENT_KEYS),
                          hx_min(keys.end, (segment + 1) * HX_SEGMENT_KEYS)};
}

static hx_attention_scratch load_queries(const attention *job, const hx_query_block *block,
                                         int32_t thread) {
    const hx_attention_args *args = job->args;
    const hx_attention_scratch scratch = {
        hx_piece_of(job->q, thread),
        hx_piece_of(job->scores, thread),
        hx_piece_of(job->tile, thread),
    };
    static const float ZEROS[HX_GROUP];
    const int64_t padded = hx_round_up(args->key_size, HX_GROUP);
    for (int64_t row = 0; row < block->rows; row++) {
        float *q = scratch.q + row * HX_QUERY_STRIDE;
        job->table->decode(args->q.type, hx_row_in(&args->q, block, row), q, args->key_size);
        job->table->scale(q, q, args->scale, NULL, args->key_size);
        job->table->decode(HX_F32, ZEROS, q + args->key_size, padded - args->key_size);
        if (job->table->prepare_query) {
            job->table->prepare_query(q, padded);
        }
    }
    return scratch;
}

static hx_averages split_results_of(const attention *job, const hx_query_block *block,
                                    int64_t segment) {
    const int64_t plane = block->kv_head * job->split_segments + segment;
    const int64_t query = plane * job->args->total_queries + block->first_query;
    const int64_t row = query * block->group_size + block->first_row;
    return (hx_averages){job->split_results + row * job->average_bytes, job->average_bytes};
}

static void run_segment(void *context, int64_t index, int32_t thread) {
    const attention *job = context;
    const hx_query_block block = block_at(job, index % job->blocks);
    if (block.rows <= 0) {
        return;
    }
    const int64_t segment = index / job->blocks;
    const hx_key_range keys = within_segment(hx_visible_keys(&block), segment);
    if (keys.first < keys.end) {
        const hx_attention_scratch scratch = load_queries(job, &block, thread);
        hx_attend_segment(&block, keys, &scratch, split_results_of(job, &block, segment));
    }
}

static void fold_segments(const attention *job, const hx_query_block *block, hx_averages totals,
                          int32_t thread) {
    const bool split = job->split_segments > 0;
    const hx_key_range keys = hx_visible_keys(block);
    const hx_attention_scratch scratch =
        split ? (hx_attention_scratch){0} : load_queries(job, block, thread);
    for (int64_t segment = keys.first / HX_SEGMENT_KEYS; segment * HX_SEGMENT_KEYS < keys.end;
         segment++) {
        hx_averages latest = {hx_piece_of(job->latest, thread), job->average_bytes};
        if (split) {
            latest = split_results_of(job, block, segment);
        } else {
            hx_attend_segment(block, within_segment(keys, segment), &scratch, latest);
        }
        for (int64_t row = 0; row < block->rows; row++) {
            fold(job->table, hx_average_at(totals, row), hx_average_at(latest, row),
                 job->args->value_size);
        }
    }
}

static float sink_of(const hx_query_block *block, int64_t row) {
    const int64_t head = hx_head_of(block, row);
    if (block->bias) {
        return hx_bias_sink(block->bias, block->first_query + hx_query_of(block, row), head);
    }
    return block->args->sinks ? block->args->sinks[head] : -INFINITY;
}

static void run_block(void *context, int64_t index, int32_t thread) {
    const attention *job = context;
    const hx_attention_args *args = job->args;
    const hx_query_block block = block_at(job, index);
    if (block.rows <= 0) {
        return;
    }
    const hx_averages totals = {hx_piece_of(job->totals, thread), job->average_bytes};
    for (int64_t row = 0; row < block.rows; row++) {
        start_average(hx_average_at(totals, row), sink_of(&block, row), args->value_size);
    }
    fold_segments(job, &block, totals, thread);
    for (int64_t row = 0; row < block.rows; row++) {
        const int64_t query = block.first_query + hx_query_of(&block, row);
        const int64_t place = query * args->heads + hx_head_of(&block, row);
        finish_average(job->table, hx_average_at(totals, row), args->value_size, args->output.type,
                       hx_row_in(&args->output, &block, row),
                       args->log_sum_exp ? args->log_sum_exp + place : NULL);
    }
}

/* ---- Planning ------------------------------------------------------------------------------- */

/* The room grows with the batch and the context, so what suits the largest call suits them all. */
static int64_t split_room(const attention *job, int32_t threads) {
    const hx_attention_args *args = job->args;
    const int64_t query_bytes =
        hx_ceil_div(args->max_keys, HX_SEGMENT_KEYS) * args->heads * job->average_bytes;
    if (threads == 1 || args->max_keys <= HX_SEGMENT_KEYS) {
        return 0;
    }
    return args->total_queries > SPLIT_BYTES / query_bytes ? hx_max(SPLIT_BYTES, query_bytes)
                                                           : args->total_queries * query_bytes;
}

static int64_t segments_to_split(const attention *job, int32_t threads) {
    const hx_attention_args *args = job->args;
    if (job->blocks >= BLOCKS_PER_THREAD * threads) {
        return 0;
    }
    int64_t segments = 0;
    for (int64_t sequence = 0; sequence < args->sequences; sequence++) {
        segments = hx_max(segments, hx_ceil_div(keys_of(args, sequence), HX_SEGMENT_KEYS));
    }
    const int64_t bytes = segments * args->total_queries * args->heads * job->average_bytes;
    return segments > 1 && bytes <= split_room(job, threads) ? segments : 0;
}

static hx_status plan(const hx_queue *queue, const hx_attention_args *args, int32_t threads,
                      attention *job) {
    const hx_cpu *cpu = queue->state;
    *job = (attention){&cpu->table, args, .average_bytes = hx_average_bytes(args->value_size)};
    const size_t rows =
        (size_t)hx_min(args->max_queries * (args->heads / args->kv_heads), HX_QUERY_BLOCK_ROWS);
    const size_t tile_bytes = (size_t)hx_segment_scratch_bytes(args->key_size, args->value_size);
    hx_arena arena = queue->workspace;
    job->q = hx_take_per_thread(&arena, threads, rows * HX_QUERY_STRIDE * sizeof(float));
    job->scores = hx_take_per_thread(&arena, threads, rows * HX_SCORE_STRIDE * sizeof(float));
    job->tile = hx_take_per_thread(&arena, threads, tile_bytes);
    job->latest = hx_take_per_thread(&arena, threads, rows * (size_t)job->average_bytes);
    job->totals = hx_take_per_thread(&arena, threads, rows * (size_t)job->average_bytes);
    job->split_results = hx_arena_take(&arena, (size_t)split_room(job, threads));
    HX_TRY(hx_queue_claim(queue, &arena));

    job->head_blocks = first_block_of(args, args->sequences);
    job->blocks = job->head_blocks * args->kv_heads;
    job->split_segments = segments_to_split(job, threads);
    return HX_OK;
}

hx_status hx_cpu_attention(hx_queue *queue, const hx_attention_args *args,
                           const hx_distance_bias *bias) {
    const hx_cpu *cpu = queue->state;
    attention job;
    HX_TRY(plan(queue, args, queue->threads, &job));
    job.bias = bias;
    hx_pool_for(cpu->pool, job.blocks * job.split_segments, run_segment, &job);
    hx_pool_for(cpu->pool, job.blocks, run_block, &job);
    return HX_OK;
}

static void run_on_team(const hx_team *team, int64_t count, hx_task *task, attention *job) {
    for (int64_t index = team->index; index < count; index += team->count) {
        task(job, index, team->index);
    }
    if (count > 0 && team->count > 1) {
        team->barrier(team->context);
    }
}

hx_status hx_cpu_attention_on_team(hx_queue *queue, const hx_attention_args *args,
                                   const hx_team *team) {
    attention job;
    HX_TRY(plan(queue, args, team->count, &job));
    run_on_team(team, job.blocks * job.split_segments, run_segment, &job);
    run_on_team(team, job.blocks, run_block, &job);
    return HX_OK;
}
