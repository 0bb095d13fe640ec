/* The small operations on whole rows, which pass through the stack a piece at a time. */
#include <string.h>

#include "kernel/cpu/cpu.h"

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

static void add_norm_row(const hx_cpu_table *table, const void *context, int64_t row,
                         int32_t thread) {
    (void)thread;
    const hx_add_norm_args *args = context;
    float values[PIECE];
    double squares = 0;
    for (int64_t start = 0; start < args->columns; start += PIECE) {
        const int64_t count = hx_min(args->columns - start, PIECE);
        char *input = piece_in(&args->input, row, start);
        if (args->addend.data) {
            float addend[PIECE];
            table->decode(args->addend.type, piece_in(&args->addend, row, start), addend, count);
            table->decode(args->input.type, input, values, count);
            table->mix(values, 1, addend, 1, count);
            table->encode(args->input.type, values, input, count);
        }
        table->decode(args->input.type, input, values, count); /* the sum as it was rounded */
        squares += table->sum_squares(values, count);
    }
    const float factor = hx_norm_factor(&args->norm, squares, args->columns);
    for (int64_t start = 0; start < args->columns; start += PIECE) {
        const int64_t count = hx_min(args->columns - start, PIECE);
        table->decode(args->input.type, piece_in(&args->input, row, start), values, count);
        table->scale(values, values, factor, args->norm.weight + start, count);
        table->encode(args->output.type, values, piece_in(&args->output, row, start), count);
    }
}

hx_status hx_cpu_add_norm(hx_queue *queue, const hx_add_norm_args *args) {
    hx_cpu_for_rows(queue, args->rows, args->columns, add_norm_row, args);
    return HX_OK;
}
