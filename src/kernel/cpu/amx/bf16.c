/* BF16 weights on tiles. Their sums round in a way of their own, so one token comes here too. */
#include "kernel/cpu/amx/tiles.h"

enum { STRETCH_BYTES = 512 }; /* of each row */

typedef char padded_row[STRETCH_BYTES];

/* Zeros follow what is left of a row. */
static void copy_stretch(padded_row copy, const char *source, int64_t bytes) {
    if (bytes == STRETCH_BYTES) {
        memcpy(copy, source, STRETCH_BYTES);
    } else {
        memset(copy, 0, STRETCH_BYTES);
        memcpy(copy, source, (size_t)bytes);
    }
}

/* Gives each of TILE rows a lane, with two columns in it. */
static void turn_weights(const hx_tile *tile, int64_t row, int64_t start, int64_t bytes,
                         words *pairs) {
    padded_row copies[TILE];
    const char *rows[TILE];
    for (int i = 0; i < TILE; i++) {
        rows[i] = row_or_last(tile, row + i) + start;
        if (bytes < STRETCH_BYTES) {
            copy_stretch(copies[i], rows[i], bytes);
            rows[i] = copies[i];
        }
    }
    for (int at = 0; at < STRETCH_BYTES; at += HX_CACHE_LINE) {
        floats square[TILE];
        UNROLLED for (int i = 0; i < TILE; i++) {
            __builtin_prefetch(rows[i] + at + STRETCH_BYTES, 0, 2);
            square[i] = (floats)_mm512_loadu_si512(rows[i] + at);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < TILE; i++) {
            pairs[at / 4 + i] = (words)square[i];
        }
    }
}

static void add_products(const words *pairs, const char *inputs, float *sums) {
    settle(pairs);
    settle(inputs);
    _tile_loadd(0, sums, HX_TILE_ROWS * sizeof *sums);
    UNROLLED for (int at = 0; at < STRETCH_BYTES; at += 2 * TILE_BYTES) {
        _tile_loadd(4, pairs + at / 4, sizeof *pairs);
        _tile_loadd(6, inputs + at, STRETCH_BYTES);
        _tile_dpbf16ps(0, 6, 4);
        _tile_loadd(5, pairs + (at + TILE_BYTES) / 4, sizeof *pairs);
        _tile_loadd(7, inputs + at + TILE_BYTES, STRETCH_BYTES);
        _tile_dpbf16ps(0, 7, 5);
    }
    _tile_stored(0, sums, HX_TILE_ROWS * sizeof *sums);
    settle(sums);
}

static void multiply_rows(const hx_tile *tile, int64_t first_row, int64_t end_row) {
    _Alignas(HX_CACHE_LINE) padded_row inputs[HX_TILE_TOKENS];
    for (int64_t start = 0; start < tile->row_bytes; start += STRETCH_BYTES) {
        const int64_t bytes = hx_min(tile->row_bytes - start, STRETCH_BYTES);
        for (int64_t t = 0; t < tile->tokens; t++) {
            copy_stretch(inputs[t], (const char *)tile->inputs[t] + start, bytes);
        }
        for (int64_t row = first_row; row < end_row; row += TILE) {
            words pairs[STRETCH_BYTES / 4];
            turn_weights(tile, row, start, bytes, pairs);
            /* The last tile may run on past the tokens, into results that nobody reads. */
            for (int64_t t = 0; t < tile->tokens; t += TILE) {
                add_products(pairs, inputs[t], tile->results + t * HX_TILE_ROWS + row);
            }
        }
    }
}

void hx_amx_matmul_bf16(const hx_tile *tile) {
    /* Many tokens are collected once for all rows. One token lets each row be read to its end. */
    const int64_t together = tile->tokens == 1 ? TILE : HX_TILE_ROWS;
    const int64_t results = (tile->tokens - 1) * HX_TILE_ROWS + hx_round_up(tile->rows, TILE);
    memset(tile->results, 0, (size_t)results * sizeof *tile->results);
    configure_tiles((int)hx_min(tile->tokens, TILE), TILE_BYTES);
    for (int64_t row = 0; row < tile->rows; row += together) {
        multiply_rows(tile, row, hx_min(row + together, tile->rows));
    }
    _tile_release();
}
