/* Matrix products in float32: those of float weights, and those inside attention. Each keeps a
 * block of 12 vectors in registers. */
#include "kernel/cpu/vector/vector.h"

/* ---- Float weights: lanes run along a row --------------------------------------------------- */

enum { DOT_ROWS = 4, DOT_TOKENS = 3 };

INLINE float value_as(hx_type type, const char *row, int64_t at) {
    if (type == HX_F32) {
        return ((const float *)row)[at];
    }
    const uint16_t half = ((const uint16_t *)row)[at];
    return type == HX_F16 ? half_to_float(half) : hx_bf16_to_float(half);
}

INLINE void dot_block(hx_type type, const hx_tile *tile, int64_t row, int64_t first, int tokens) {
    const int value_bytes = type == HX_F32 ? 4 : 2;
    const char *ahead = rows_ahead(tile, row, DOT_ROWS);
    const char *rows[DOT_ROWS];
    const float *inputs[DOT_TOKENS];
    UNROLLED for (int r = 0; r < DOT_ROWS; r++) {
        rows[r] = row_or_last(tile, row + r);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        inputs[t] = tile->inputs[first + t];
    }
    floats sums[DOT_TOKENS][DOT_ROWS] = {0};
    const int64_t whole = tile->columns / LANES * LANES;
    for (int64_t at = 0; at < whole; at += LANES) {
        if (tokens == 1) {
            prefetch(ahead + at * DOT_ROWS * value_bytes, DOT_ROWS * LANES * value_bytes);
        }
        UNROLLED for (int r = 0; r < DOT_ROWS; r++) {
            const floats weights = load_as(type, rows[r], (size_t)at);
            UNROLLED for (int t = 0; t < tokens; t++) {
                sums[t][r] = multiply_add(weights, load(inputs[t] + at), sums[t][r]);
            }
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int r = 0; r < DOT_ROWS; r++) {
            tile->results[first + t][row + r] = sum_lanes(sums[t][r]);
        }
    }
}

INLINE void add_last_columns(hx_type type, const hx_tile *tile) {
    for (int64_t at = tile->columns / LANES * LANES; at < tile->columns; at++) {
        for (int64_t row = 0; row < tile->rows; row++) {
            const float weight = value_as(type, tile->weights + row * tile->row_bytes, at);
            for (int64_t token = 0; token < tile->tokens; token++) {
                tile->results[token][row] += weight * ((const float *)tile->inputs[token])[at];
            }
        }
    }
}

INLINE void matmul(hx_type type, const hx_tile *tile) {
    for (int64_t row = 0; row < tile->rows; row += DOT_ROWS) {
        int64_t token = 0;
        for (; token + DOT_TOKENS <= tile->tokens; token += DOT_TOKENS) {
            dot_block(type, tile, row, token, DOT_TOKENS);
        }
        for (; token < tile->tokens; token++) {
            dot_block(type, tile, row, token, 1);
        }
    }
    add_last_columns(type, tile);
}

#define DEFINE_MATMUL(NAME, name, block_values)                                                    \
    static void matmul_##name(const hx_tile *tile) {                                               \
        matmul(HX_##NAME, tile);                                                                   \
    }
HX_FLOAT_FORMATS(DEFINE_MATMUL)

/* ---- Attention: one lane owns one result ---------------------------------------------------- */

enum {
    BLOCK_ROWS = 3,
    BLOCK_VECTORS = 4,
    RUN = 8, /* steps of depth between prefetches */
};

INLINE void prefetch_row(hx_upcoming *upcoming) {
    if (upcoming->count > 0) {
        const char *row = *upcoming->rows++;
        for (int64_t at = 0; at < upcoming->row_bytes; at += HX_CACHE_LINE) {
            __builtin_prefetch(row + at, 0, 2);
        }
        __builtin_prefetch(row + upcoming->row_bytes - 1, 0, 2);
        upcoming->count--;
    }
}

INLINE void multiply_step(const float *a, int64_t a_stride, const float *b, int rows,
                          floats sums[BLOCK_ROWS][BLOCK_VECTORS]) {
    UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
        const floats shared = load(b + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            sums[r][v] = multiply_add(splat(a[r * a_stride]), shared, sums[r][v]);
        }
    }
}

INLINE void multiply_block(const hx_product *product, int64_t row, int64_t column, int rows,
                           hx_upcoming *upcoming) {
    const float *a = product->a + row * product->a_stride;
    const float *b = product->b + column;
    float *c = product->c + row * product->c_stride + column;
    const int64_t c_stride = product->c_stride;
    floats sums[BLOCK_ROWS][BLOCK_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            sums[r][v] = product->accumulate ? load(c + r * c_stride + v * LANES) : splat(0);
        }
    }
    int64_t step = 0;
    while (step < product->depth) {
        const int64_t end =
            upcoming->count > 0 ? hx_min(step + RUN, product->depth) : product->depth;
        prefetch_row(upcoming);
        _Pragma("GCC unroll 2") for (; step < end; step++, b += product->b_stride) {
            multiply_step(a + step, product->a_stride, b, rows, sums);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            store(c + r * c_stride + v * LANES, sums[r][v]);
        }
    }
}

static void multiply(const hx_product *product) {
    hx_upcoming upcoming = product->upcoming;
    for (int64_t row = 0; row < product->rows; row += BLOCK_ROWS) {
        for (int64_t column = 0; column < product->columns; column += BLOCK_VECTORS * LANES) {
            if (product->rows - row >= BLOCK_ROWS) {
                multiply_block(product, row, column, BLOCK_ROWS, &upcoming);
            } else if (product->rows - row == 2) {
                multiply_block(product, row, column, 2, &upcoming);
            } else {
                multiply_block(product, row, column, 1, &upcoming);
            }
        }
    }
    while (upcoming.count > 0) {
        prefetch_row(&upcoming);
    }
}

void TIER(fill_float_matmul)(hx_cpu_table *table) {
#define FILL_MATMUL(NAME, name, block_values)                                                      \
    table->matmul[HX_##NAME] = table->matmul_one_token[HX_##NAME] = matmul_##name;
    HX_FLOAT_FORMATS(FILL_MATMUL)
    table->multiply = multiply;
}
