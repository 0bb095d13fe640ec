/* Float weights times tokens. Lanes run along a row, and a block of sums stays in registers. */
#ifndef HX_KERNEL_CPU_VECTOR_DOTS_H
#define HX_KERNEL_CPU_VECTOR_DOTS_H

#include "kernel/cpu/vector/vector.h"

enum { DOT_ROWS = 4, DOT_TOKENS = REGISTERS > 16 ? 4 : 3 };

/* How one step along the rows is taken. Kernels take one as a constant. */
typedef struct dot_step {
    hx_type type;
    hx_type input_type;
    int columns;
    floats (*load)(hx_type type, const void *row, size_t at);
    floats (*multiply_add)(floats weights, floats inputs, floats sums);
} dot_step;

INLINE float value_as(hx_type type, const char *row, int64_t at) {
    if (type == HX_F32) {
        return ((const float *)row)[at];
    }
    const uint16_t half = ((const uint16_t *)row)[at];
    return type == HX_F16 ? half_to_float(half) : hx_bf16_to_float(half);
}

INLINE void dot_block(const dot_step *step, const hx_tile *tile, int64_t row, int64_t first,
                      int tokens) {
    const int value_bytes = step->type == HX_F32 ? 4 : 2;
    const char *ahead = rows_ahead(tile, row, DOT_ROWS);
    const char *rows[DOT_ROWS];
    const void *inputs[DOT_TOKENS];
    UNROLLED for (int r = 0; r < DOT_ROWS; r++) {
        rows[r] = row_or_last(tile, row + r);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        inputs[t] = tile->inputs[first + t];
    }
    floats sums[DOT_TOKENS][DOT_ROWS] = {0};
    const int64_t whole = tile->columns / step->columns * step->columns;
    for (int64_t at = 0; at < whole; at += step->columns) {
        if (tokens == 1) {
            prefetch(ahead + at * DOT_ROWS * value_bytes, DOT_ROWS * step->columns * value_bytes);
        }
        UNROLLED for (int r = 0; r < DOT_ROWS; r++) {
            const floats weights = step->load(step->type, rows[r], (size_t)at);
            UNROLLED for (int t = 0; t < tokens; t++) {
                sums[t][r] = step->multiply_add(
                    weights, step->load(step->input_type, inputs[t], (size_t)at), sums[t][r]);
            }
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int r = 0; r < DOT_ROWS; r++) {
            tile->results[(first + t) * HX_TILE_ROWS + row + r] = sum_lanes(sums[t][r]);
        }
    }
}

INLINE void add_last_columns(const dot_step *step, const hx_tile *tile) {
    for (int64_t at = tile->columns / step->columns * step->columns; at < tile->columns; at++) {
        for (int64_t row = 0; row < tile->rows; row++) {
            const float weight = value_as(step->type, tile->weights + row * tile->row_bytes, at);
            for (int64_t token = 0; token < tile->tokens; token++) {
                tile->results[token * HX_TILE_ROWS + row] +=
                    weight * value_as(step->input_type, tile->inputs[token], at);
            }
        }
    }
}

INLINE void dot_tile(const dot_step *step, const hx_tile *tile) {
    for (int64_t row = 0; row < tile->rows; row += DOT_ROWS) {
        int64_t token = 0;
        for (; token + DOT_TOKENS <= tile->tokens; token += DOT_TOKENS) {
            dot_block(step, tile, row, token, DOT_TOKENS);
        }
        for (; token < tile->tokens; token++) {
            dot_block(step, tile, row, token, 1);
        }
    }
    add_last_columns(step, tile);
}

#endif
