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

/* The root mean squares that a row's RMSNorms divide by. */
typedef struct roots {
    double addend;
    double second;
    double sum;
} roots;

static double root_of(const hx_norm *norm, double squares, int64_t count) {
    return sqrt(squares / (double)count + norm->epsilon);
}

static double root_of_row(const hx_norm *norm, const hx_matrix *matrix, int64_t row,
                          int64_t columns) {
    double squares = 0;
    for (int64_t i = 0; norm->weight && i < columns; i++) {
        squares += pow(hx_ref_element(matrix, row, i), 2);
    }
    return root_of(norm, squares, columns);
}

static double normalized(const hx_norm *norm, double root, double value, int64_t column) {
    return norm->weight ? value * norm->weight[column] / root : value;
}

static double sum_of_addends(const hx_add_norm_args *args, const roots *root, int64_t row,
                             int64_t i) {
    const double first = hx_ref_element(&args->addend, row, i);
    const double second =
        args->second_addend.data ? hx_ref_element(&args->second_addend, row, i) : 0;
    return normalized(&args->addend_norm, root->addend, first, i) +
           normalized(&args->second_norm, root->second, second, i);
}

static void add_row(const hx_add_norm_args *args, int64_t row) {
    roots root = {
        .addend = root_of_row(&args->addend_norm, &args->addend, row, args->columns),
        .second = root_of_row(&args->second_norm, &args->second_addend, row, args->columns),
    };
    double squares = 0;
    for (int64_t i = 0; args->sum_norm.weight && i < args->columns; i++) {
        squares += pow(sum_of_addends(args, &root, row, i), 2);
    }
    root.sum = root_of(&args->sum_norm, squares, args->columns);
    for (int64_t i = 0; i < args->columns; i++) {
        const double added =
            normalized(&args->sum_norm, root.sum, sum_of_addends(args, &root, row, i), i);
        hx_ref_set(args->input.type, hx_matrix_row(&args->input, row), i,
                   args->scale * (hx_ref_element(&args->input, row, i) + added));
    }
}

static void add_norm_row(const hx_add_norm_args *args, int64_t row) {
    if (args->addend.data) {
        add_row(args, row);
    }
    const double root = root_of_row(&args->norm, &args->input, row, args->columns);
    for (int64_t i = 0; args->norm.weight && i < args->columns; i++) {
        hx_ref_set(args->output.type, hx_matrix_row(&args->output, row), i,
                   normalized(&args->norm, root, hx_ref_element(&args->input, row, i), i));
    }
}

hx_status hx_ref_add_norm(hx_queue *queue, const hx_add_norm_args *args) {
    (void)queue;
    for (int64_t row = 0; row < args->rows; row++) {
        add_norm_row(args, row);
    }
    return HX_OK;
}

static void change_head(const hx_elementwise_args *args, int64_t token, int64_t head) {
    char *values = hx_tensor_head(&args->values, 0, token, head);
    const int64_t run = hx_max(args->hadamard, 1);
    double transformed[HX_MAX_HADAMARD];
    for (int64_t i = 0; i < args->head_size; i++) {
        if (i % run == 0) {
            const hx_type type = args->values.type;
            hx_ref_read(type, values + hx_type_bytes(type, i), transformed, run);
            hx_ref_hadamard(args->hadamard, transformed, run);
        }
        double value = transformed[i % run];
        if (args->activation != HX_ACTIVATION_NONE) {
            const char *gates = hx_tensor_head(&args->gates, 0, token, head);
            const double gate =
                hx_ref_get(args->gates.type, gates, args->one_gate_per_head ? 0 : i);
            value = hx_ref_activate(args->activation, gate, value);
        }
        hx_ref_set(args->values.type, values, i,
                   args->soft_cap > 0 ? args->soft_cap * tanh(value / args->soft_cap) : value);
    }
}

hx_status hx_ref_elementwise(hx_queue *queue, const hx_elementwise_args *args) {
    (void)queue;
    for (int64_t row = 0; row < args->tokens * args->heads; row++) {
        change_head(args, row / args->heads, row % args->heads);
    }
    return HX_OK;
}
