/* Gated DeltaNet. A task is one value head of one sequence, whose tokens it takes in chunks.
 *
 * A chunk is only a unit of caching: each strip of the memory stays in the first-level cache while
 * the chunk's tokens pass over it one by one. Solving a chunk as matrices would cost as many
 * multiplications, and would make a token's bits depend on where its chunk starts. */
#include "kernel/delta_net.h"

#include <string.h>

#include "kernel/cpu/cpu.h"

enum { CHUNK = 16, MOST_CHANNELS = HX_DELTA_PARTS * HX_DELTA_MAX_SIZE };

/* Rows are packed, with a head's q, k and v side by side. */
typedef struct head_scratch {
    float taps[HX_DELTA_TAPS * MOST_CHANNELS];
    float inputs[(HX_DELTA_HISTORY + CHUNK) * MOST_CHANNELS];
    float mixed[CHUNK * MOST_CHANNELS];
    float outputs[CHUNK * HX_DELTA_MAX_SIZE];
    float ones[MOST_CHANNELS];
    float decays[CHUNK];
    float betas[CHUNK];
} head_scratch;

typedef struct delta_net {
    const hx_cpu_table *table;
    const hx_delta_net_args *args;
    hx_per_thread scratch;
} delta_net;

static char *address_in(const hx_matrix *matrix, int64_t row, int64_t column) {
    return hx_matrix_row(matrix, row) + column * hx_float_size(matrix->type);
}

static void read_values(const delta_net *job, const hx_matrix *matrix, int64_t row, int64_t column,
                        float *values, int64_t count) {
    job->table->decode(matrix->type, address_in(matrix, row, column), values, count);
}

static void gather_taps(const hx_delta_net_args *args, int32_t head, head_scratch *scratch) {
    const int32_t size = (int32_t)args->head_size;
    for (int part = 0; part < HX_DELTA_PARTS; part++) {
        const int32_t first = hx_delta_first_column(args, head, part);
        for (int tap = 0; tap < HX_DELTA_TAPS; tap++) {
            float *row = scratch->taps + (int64_t)(tap * HX_DELTA_PARTS + part) * size;
            for (int32_t i = 0; i < size; i++) {
                row[i] = hx_delta_tap(args, first + i, tap);
            }
        }
    }
    for (int i = 0; i < HX_DELTA_PARTS * size; i++) {
        scratch->ones[i] = 1;
    }
}

static void set_length(const hx_cpu_table *table, float *x, int64_t size, float length) {
    table->scale(x, x, length / sqrtf(table->sum_squares(x, size) + HX_DELTA_EPSILON), NULL, size);
}

/* All that the delta rule needs of a token, at `place` in its chunk. */
static void prepare_token(const delta_net *job, head_scratch *scratch, int32_t head, int64_t token,
                          int64_t place) {
    const hx_delta_net_args *args = job->args;
    const int64_t size = args->head_size;
    const int64_t channels = HX_DELTA_PARTS * size;
    float *window = scratch->inputs + place * channels;
    float *mixed = scratch->mixed + place * channels;
    for (int part = 0; part < HX_DELTA_PARTS; part++) {
        read_values(job, &args->qkv, token, hx_delta_first_column(args, head, part),
                    window + HX_DELTA_HISTORY * channels + part * size, size);
    }
    job->table->convolve(mixed, window, scratch->taps, channels);
    job->table->activate(HX_ACTIVATION_SILU, mixed, scratch->ones, channels);
    set_length(job->table, mixed + HX_DELTA_Q * size, size, 1 / sqrtf((float)size));
    set_length(job->table, mixed + HX_DELTA_K * size, size, 1);

    float alpha = 0;
    float beta = 0;
    read_values(job, &args->alpha, token, head, &alpha, 1);
    read_values(job, &args->beta, token, head, &beta, 1);
    const float drive = alpha + args->decay_biases[head];
    scratch->decays[place] =
        expf(args->decay_rates[head] * (drive > 20 ? drive : log1pf(expf(drive))));
    scratch->betas[place] = 1 / (1 + expf(-beta));
}

static void finish_token(const delta_net *job, int32_t head, int64_t token, float *output) {
    const hx_delta_net_args *args = job->args;
    const int64_t size = args->head_size;
    float gated[HX_DELTA_MAX_SIZE];
    hx_cpu_rms_norm(job->table, &args->norm, output, size);
    read_values(job, &args->gate, token, head * size, gated, size);
    job->table->activate(job->args->gate_activation, gated, output, size);
    job->table->encode(args->output.type, gated, address_in(&args->output, token, head * size),
                       size);
}

/* A chunk ends early at a checkpoint. */
static int64_t chunk_length(const hx_delta_net_args *args, const hx_delta_run *run, int64_t first) {
    const int64_t most = hx_min(run->first + run->tokens - first, CHUNK);
    int64_t tokens = 1;
    while (tokens < most && !hx_delta_checkpoint(args, *run, first + tokens - 1, 0).memory) {
        tokens++;
    }
    return tokens;
}

static void run_chunks(const delta_net *job, head_scratch *scratch, const hx_delta_run *run,
                       int32_t head) {
    const int64_t size = job->args->head_size;
    const size_t history_bytes = sizeof(float) * HX_DELTA_HISTORY * HX_DELTA_PARTS * (size_t)size;
    gather_taps(job->args, head, scratch);
    for (int64_t first = run->first, tokens; first < run->first + run->tokens; first += tokens) {
        tokens = chunk_length(job->args, run, first);
        memcpy(scratch->inputs, run->history, history_bytes);
        for (int64_t place = 0; place < tokens; place++) {
            prepare_token(job, scratch, head, first + place, place);
        }
        memcpy(run->history, scratch->inputs + tokens * HX_DELTA_PARTS * size, history_bytes);
        job->table->delta_rule(&(hx_delta_chunk){
            .memory = run->memory,
            .mixed = scratch->mixed,
            .decays = scratch->decays,
            .betas = scratch->betas,
            .outputs = scratch->outputs,
            .size = size,
            .tokens = tokens,
        });
        for (int64_t place = 0; place < tokens; place++) {
            finish_token(job, head, first + place, scratch->outputs + place * size);
        }
        float *checkpoint = hx_delta_checkpoint(job->args, *run, first + tokens - 1, head).memory;
        if (checkpoint) {
            memcpy(checkpoint, run->memory, sizeof(float) * (size_t)hx_delta_head_floats(size));
        }
    }
}

static void run_head(void *context, int64_t task, int32_t thread) {
    const delta_net *job = context;
    const hx_delta_net_args *args = job->args;
    const int32_t head = (int32_t)(task % args->value_heads);
    const hx_delta_run run = hx_delta_run_of(args, (int32_t)(task / args->value_heads), head);
    if (!run.memory) {
        for (int64_t token = run.first; token < run.first + run.tokens; token++) {
            memset(address_in(&args->output, token, head * args->head_size), 0,
                   (size_t)(args->head_size * hx_float_size(args->output.type)));
        }
    } else if (run.tokens > 0) {
        if (run.fresh) {
            memset(run.memory, 0, sizeof(float) * (size_t)hx_delta_head_floats(args->head_size));
        }
        run_chunks(job, hx_piece_of(job->scratch, thread), &run, head);
    }
}

hx_status hx_cpu_delta_net(hx_queue *queue, const hx_delta_net_args *args) {
    const hx_cpu *cpu = queue->state;
    hx_arena arena = queue->workspace;
    delta_net job = {&cpu->table, args,
                     hx_take_per_thread(&arena, queue->threads, sizeof(head_scratch))};
    HX_TRY(hx_queue_claim(queue, &arena));
    hx_pool_for(cpu->pool, args->sequences * args->value_heads, run_head, &job);
    return HX_OK;
}
