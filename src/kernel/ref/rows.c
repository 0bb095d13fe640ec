/* The small operations on whole rows. */
#include <math.h>

#include "format/format.h"
#include "kernel/ref/reference.h"

static void gather_row(const hx_gather_args *args, int64_t id, char *output) {
    const hx_weights *table = &args->table;
    for (int64_t start = 0; start < args->columns; start += HX_MAX_BLOCK_VALUES) {
        const int64_t length = hx_min(args->columns - start, HX_MAX_BLOCK_VALUES);
        double values[HX_MAX_BLOCK_VALUES] = {0};
        if (id >= 0 && id < table->rows) {
            const int64_t offset = hx_type_bytes(table->type, id * args->columns + start);
            hx_ref_read(table->type, (const char *)table->data + offset, values, length);
            for (int64_t i = 0; i < length; i++) {
                values[i] *= args->scale;
            }
        }
        hx_ref_write(args->output.type, values, output + hx_type_bytes(args->output.type, start),
                     length);
    }
}

hx_status hx_ref_gather(hx_queue *queue, const hx_gather_args *args) {
    (void)queue;
    for (int64_t row = 0; row < args->count; row++) {
        gather_row(args, args->row_ids ? args->row_ids[row] : row,
                   hx_matrix_row(&args->output, row));
    }
    return HX_OK;
}

static double element(const hx_matrix *matrix, int64_t row, int64_t column) {
    return hx_ref_get(matrix->type, hx_matrix_row(matrix, row), column);
}

static void add_norm_row(const hx_add_norm_args *args, int64_t row) {
    double squares = 0;
    for (int64_t i = 0; i < args->columns; i++) {
        if (args->addend.data) {
            hx_ref_set(args->input.type, hx_matrix_row(&args->input, row), i,
                       element(&args->input, row, i) + element(&args->addend, row, i));
        }
        const double value = element(&args->input, row, i);
        squares += value * value;
    }
    const double root = sqrt(squares / (double)args->columns + args->norm.epsilon);
    for (int64_t i = 0; i < args->columns; i++) {
        hx_ref_set(args->output.type, hx_matrix_row(&args->output, row), i,
                   element(&args->input, row, i) * args->norm.weight[i] / root);
    }
}

hx_status hx_ref_add_norm(hx_queue *queue, const hx_add_norm_args *args) {
    (void)queue;
    for (int64_t row = 0; row < args->rows; row++) {
        add_norm_row(args, row);
    }
    return HX_OK;
}
