/* The small operations on whole rows, which work on one piece at a time in a stack buffer. */
#include <string.h>

#include "kernel/cpu/cpu.h"
#include "kernel/cpu/hadamard.h"

enum { PIECE = 4 * HX_MAX_BLOCK_VALUES };

static char *piece_in(const hx_matrix *matrix, int64_t row, int64_t start) {
    return hx_matrix_row(matrix, row) + start * hx_float_size(matrix->type);
}

static void gather_row(const hx_cpu_table *table, const void *context, int64_t row,
                       int32_t thread) {
    (void)thread;
    const hx_gather_args *args = context;
    const hx_type type = args->table.type;
    const int64_t id = args->row_ids ? args->row_ids[row] : row;
    if (id < 0 || id >= args->table.rows) {
        memset(hx_matrix_row(&args->output, row), 0,
               (size_t)(args->columns * hx_float_size(args->output.type)));
        return;
    }
    for (int64_t start = 0; start < args->columns; start += PIECE) {
        const int64_t count = hx_min(args->columns - start, PIECE);
        const int64_t offset = hx_type_bytes(type, id * args->columns + start);
        float values[PIECE];
        table->decode(type, (const char *)args->table.data + offset, values, count);
        table->scale(values, values, args->scale, NULL, count);
        table->encode(args->output.type, values, piece_in(&args->output, row, start), count);
    }
}

hx_status hx_cpu_gather(hx_queue *queue, const hx_gather_args *args) {
    hx_cpu_for_rows(queue, args->count, args->columns, gather_row, args);
    return HX_OK;
}

/* One row of an hx_add_norm, and the factors of its RMSNorms. */
typedef struct norm_row {
    const hx_cpu_table *table;
    const hx_add_norm_args *args;
    int64_t row;
    float addend_factor;
    float second_factor;
} norm_row;

static int64_t read_piece(const norm_row *job, const hx_matrix *matrix, int64_t start,
                          float *values) {
    const int64_t count = hx_min(job->args->columns - start, PIECE);
    job->table->decode(matrix->type, piece_in(matrix, job->row, start), values, count);
    return count;
}

static float factor_of(const norm_row *job, const hx_matrix *matrix, const hx_norm *norm) {
    double squares = 0;
    for (int64_t start = 0; norm->weight && start < job->args->columns; start += PIECE) {
        float values[PIECE];
        squares += job->table->sum_squares(values, read_piece(job, matrix, start, values));
    }
    return norm->weight ? hx_norm_factor(norm, squares, job->args->columns) : 1;
}

static int64_t read_normalized(const norm_row *job, const hx_matrix *matrix, const hx_norm *norm,
                               float factor, int64_t start, float *values) {
    const int64_t count = read_piece(job, matrix, start, values);
    if (norm->weight) {
        job->table->scale(values, values, factor, norm->weight + start, count);
    }
    return count;
}

static int64_t read_sum(const norm_row *job, int64_t start, float *sum) {
    const hx_add_norm_args *args = job->args;
    const int64_t count =
        read_normalized(job, &args->addend, &args->addend_norm, job->addend_factor, start, sum);
    if (args->second_addend.data) {
        float second[PIECE];
        read_normalized(job, &args->second_addend, &args->second_norm, job->second_factor, start,
                        second);
        job->table->mix(sum, 1, second, 1, count);
    }
    return count;
}

static void add_row(norm_row *job) {
    const hx_add_norm_args *args = job->args;
    const hx_norm *norm = &args->sum_norm;
    job->addend_factor = factor_of(job, &args->addend, &args->addend_norm);
    job->second_factor = factor_of(job, &args->second_addend, &args->second_norm);
    float sum[PIECE];
    double squares = 0;
    for (int64_t start = 0; norm->weight && start < args->columns; start += PIECE) {
        squares += job->table->sum_squares(sum, read_sum(job, start, sum));
    }
    for (int64_t start = 0; start < args->columns; start += PIECE) {
        const int64_t count = read_sum(job, start, sum);
        if (norm->weight) {
            job->table->scale(sum, sum, hx_norm_factor(norm, squares, args->columns),
                              norm->weight + start, count);
        }
        float values[PIECE];
        read_piece(job, &args->input, start, values);
        job->table->mix(values, args->scale, sum, args->scale, count);
        job->table->encode(args->input.type, values, piece_in(&args->input, job->row, start),
                           count);
    }
}

static void add_norm_row(const hx_cpu_table *table, const void *context, int64_t row,
                         int32_t thread) {
    (void)thread;
    const hx_add_norm_args *args = context;
    norm_row job = {.table = table, .args = args, .row = row};
    if (args->addend.data) {
        add_row(&job);
    }
    const float factor = factor_of(&job, &args->input, &args->norm);
    for (int64_t start = 0; args->norm.weight && start < args->columns; start += PIECE) {
        float values[PIECE];
        const int64_t count =
            read_normalized(&job, &args->input, &args->norm, factor, start, values);
        table->encode(args->output.type, values, piece_in(&args->output, row, start), count);
    }
}

hx_status hx_cpu_add_norm(hx_queue *queue, const hx_add_norm_args *args) {
    hx_cpu_for_rows(queue, args->rows, args->columns, add_norm_row, args);
    return HX_OK;
}

static void read_gates(const hx_cpu_table *table, const hx_elementwise_args *args, const char *head,
                       int64_t start, float *gates, int64_t count) {
    const hx_type type = args->gates.type;
    if (!args->one_gate_per_head) {
        table->decode(type, head + start * hx_float_size(type), gates, count);
        return;
    }
    table->decode(type, head, gates, 1);
    for (int64_t i = 1; i < count; i++) {
        gates[i] = gates[0];
    }
}

/* Each piece of a head is a row of its own, so that threads can share one token's logits. */
static void change_piece(const hx_cpu_table *table, const void *context, int64_t piece,
                         int32_t thread) {
    (void)thread;
    const hx_elementwise_args *args = context;
    const int64_t pieces = hx_ceil_div(args->head_size, PIECE);
    const int64_t token = piece / pieces / args->heads;
    const int64_t head = piece / pieces % args->heads;
    const int64_t start = piece % pieces * PIECE;
    const int64_t count = hx_min(args->head_size - start, PIECE);
    const hx_type type = args->values.type;
    char *own = hx_tensor_head(&args->values, 0, token, head) + start * hx_float_size(type);
    float values[PIECE];
    float gated[PIECE];
    float *results = values;
    table->decode(type, own, values, count);
    hx_cpu_hadamard(args->hadamard, values, count);
    if (args->activation != HX_ACTIVATION_NONE) {
        read_gates(table, args, hx_tensor_head(&args->gates, 0, token, head), start, gated, count);
        table->activate(args->activation, gated, values, count);
        results = gated;
    }
    if (args->soft_cap > 0) {
        table->soft_cap(results, args->soft_cap, count);
    }
    table->encode(type, results, own, count);
}

hx_status hx_cpu_elementwise(hx_queue *queue, const hx_elementwise_args *args) {
    hx_cpu_for_rows(queue, args->tokens * args->heads * hx_ceil_div(args->head_size, PIECE),
                    hx_min(args->head_size, PIECE), change_piece, args);
    return HX_OK;
}
