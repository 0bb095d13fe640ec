/* Float weights, multiplied in float32. Lanes run along a row, and a block of sums stays in
 * registers. */
#include "format/float8.h"
#include "kernel/cpu/vector/vector.h"

enum { DOT_ROWS = 4, DOT_TOKENS = REGISTERS > 16 ? 4 : 3 };

INLINE float value_as(hx_type type, const char *row, int64_t at) {
    if (type == HX_F32) {
        return ((const float *)row)[at];
    }
    const uint16_t half = ((const uint16_t *)row)[at];
    return type == HX_F16 ? half_to_float(half) : hx_bf16_to_float(half);
}

INLINE void dot_block(hx_type type, const hx_tile *tile, int64_t row, int64_t first, int tokens) {
    const int value_bytes = type == HX_F32 ? 4 : type == HX_F8_E4M3 ? 1 : 2;
    const float factor = type == HX_F8_E4M3 ? HX_E4M3_OVER_F16 : 1;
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
            const floats weights = type == HX_F8_E4M3 ? load_e4m3((const int8_t *)rows[r] + at)
                                                      : load_as(type, rows[r], (size_t)at);
            UNROLLED for (int t = 0; t < tokens; t++) {
                sums[t][r] = multiply_add(weights, load(inputs[t] + at), sums[t][r]);
            }
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int r = 0; r < DOT_ROWS; r++) {
            tile->results[(first + t) * HX_TILE_ROWS + row + r] = factor * sum_lanes(sums[t][r]);
        }
    }
}

INLINE void add_last_columns(hx_type type, const hx_tile *tile) {
    for (int64_t at = tile->columns / LANES * LANES; at < tile->columns; at++) {
        for (int64_t row = 0; row < tile->rows; row++) {
            const float weight = value_as(type, tile->weights + row * tile->row_bytes, at);
            for (int64_t token = 0; token < tile->tokens; token++) {
                tile->results[token * HX_TILE_ROWS + row] +=
                    weight * value_as(HX_F32, tile->inputs[token], at);
            }
        }
    }
}

INLINE void dot_tile(hx_type type, const hx_tile *tile) {
    for (int64_t row = 0; row < tile->rows; row += DOT_ROWS) {
        int64_t token = 0;
        for (; token + DOT_TOKENS <= tile->tokens; token += DOT_TOKENS) {
            dot_block(type, tile, row, token, DOT_TOKENS);
        }
        for (; token < tile->tokens; token++) {
            dot_block(type, tile, row, token, 1);
        }
    }
    if (type != HX_F8_E4M3) {
        add_last_columns(type, tile);
    }
}

#define FORMATS(X) HX_FLOAT_FORMATS(X) X(F8_E4M3, f8_e4m3, 32)

#define DEFINE_MATMUL(NAME, name, block_values)                                                    \
    static void matmul_##name(const hx_tile *tile) {                                               \
        dot_tile(HX_##NAME, tile);                                                                 \
    }
FORMATS(DEFINE_MATMUL)

void TIER(fill_float_matmul)(hx_cpu_table *table) {
#define FILL_MATMUL(NAME, name, block_values)                                                      \
    table->matmul[HX_##NAME] = table->matmul_one_token[HX_##NAME] = matmul_##name;
    FORMATS(FILL_MATMUL)
}
