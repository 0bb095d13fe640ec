#include "engine/ngrams.h"

#include <stdlib.h>

#include "engine/state.h"

/* Enough that a step of a few tokens wakes no thread. */
enum { ROWS_PER_TASK = 256 };

hx_status hx_ngram_reader_init(hx_ngram_reader *reader, const hx_engine_args *args, int64_t batch) {
    const hx_ngram_table *table = &args->model->ngrams;
    if (!table->tensor) {
        return HX_OK;
    }
    reader->rows = calloc((size_t)(batch * hx_ngram_rows_per_token(table)), sizeof *reader->rows);
    if (!reader->rows) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    hx_queue *cpu = hx_queue_is_gpu(args->queue) ? args->cpu_queue : args->queue;
    hx_queue_info info = {.size = sizeof info};
    HX_TRY(cpu ? hx_queue_describe(cpu, &info) : HX_OK);
    return hx_pool_create(info.threads, &reader->pool);
}

void hx_ngram_reader_free(hx_ngram_reader *reader) {
    hx_pool_destroy(reader->pool);
    free((void *)reader->rows);
}

static void find_rows(hx_engine *engine, const hx_batch *batch, int64_t index) {
    const hx_ngram_table *table = &engine->model->ngrams;
    const hx_feed *feed = &engine->step.feeds[index];
    const int64_t start = batch->query_starts[index];
    const int64_t first = batch->positions[start];
    int32_t before[HX_MAX_NGRAM - 1];
    for (int64_t back = 1; back < HX_MAX_NGRAM; back++) {
        before[back - 1] = back <= first
                               ? *hx_token_at(&engine->pages, feed->sequence, first - back)
                               : (int32_t)table->hash.end_token;
    }
    for (int64_t i = 0; i < feed->count; i++) {
        *hx_token_at(&engine->pages, feed->sequence, first + i) = feed->tokens[i];
    }
    hx_find_ngram_rows(table, before, feed->tokens, feed->count,
                       engine->ngrams.rows + start * hx_ngram_rows_per_token(table));
}

typedef struct reading {
    const hx_ngram_table *table;
    const char *const *rows;
    int64_t count;
    float *embeddings;
} reading;

static void request_rows(void *context, int64_t task, int32_t thread) {
    (void)thread;
    const reading *job = context;
    const int64_t first = task * ROWS_PER_TASK;
    hx_request_ngram_rows(job->table, job->rows + first, hx_min(job->count - first, ROWS_PER_TASK));
}

static void decode_rows(void *context, int64_t task, int32_t thread) {
    (void)thread;
    const reading *job = context;
    const int64_t first = task * ROWS_PER_TASK;
    hx_decode_ngram_rows(job->table, job->rows + first, hx_min(job->count - first, ROWS_PER_TASK),
                         job->embeddings + first * job->table->tensor->shape[0]);
}

/* The rows of all sequences are requested before any is read, so the disk has them all at once. */
void hx_write_ngram_embeddings(hx_engine *engine, const hx_batch *batch) {
    const hx_ngram_table *table = &engine->model->ngrams;
    const hx_batch_shape *shape = &engine->step.shape;
    for (int64_t i = 0; i < shape->sequences; i++) {
        find_rows(engine, batch, i);
    }
    reading job = {table, engine->ngrams.rows, shape->tokens * hx_ngram_rows_per_token(table),
                   batch->ngram_embeddings};
    const int64_t tasks = hx_ceil_div(job.count, ROWS_PER_TASK);
    hx_pool_for(engine->ngrams.pool, tasks, request_rows, &job);
    hx_pool_for(engine->ngrams.pool, tasks, decode_rows, &job);
}
