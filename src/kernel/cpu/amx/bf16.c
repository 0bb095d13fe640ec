/* BF16 weights on tiles. Their sums round in a way of their own, so one token comes here too.
 *
 * Tiles take only BF16 inputs, and rounding activations to its 8 bits moves a model's logits by
 * percents. So each is split into its nearest BF16 value and the remainder, which keeps 17 bits.
 * The two go through the tiles as two tokens would, and their sums are added last. */
#include "kernel/cpu/amx/tiles.h"

enum {
    CHUNK_BYTES = 512, /* of each row of weights */
    CHUNK_TILES = CHUNK_BYTES / TILE_BYTES,
    TILE_COLUMNS = TILE_BYTES / sizeof(uint16_t),
};

/* TILE_COLUMNS inputs, each of which is high + low. */
typedef struct split_inputs {
    __m512bh high;
    __m512bh low;
} split_inputs;

INLINE floats nearest_bf16(floats values) {
    return (floats)(((words)values + 0x8000) & 0xffff0000);
}

/* Zeros fill up the last tile. */
static void split_for_bf16(const float *values, int64_t count, void *target) {
    split_inputs *out = target;
    for (int64_t at = 0; at < count; at += TILE_COLUMNS, out++) {
        const floats first = load_up_to(values + at, count - at, 0);
        const floats second = load_up_to(values + at + LANES, count - at - LANES, 0);
        out->high = _mm512_cvtne2ps_pbh(nearest_bf16(second), nearest_bf16(first));
        out->low = _mm512_cvtne2ps_pbh(second - nearest_bf16(second), first - nearest_bf16(first));
    }
}

/* Gives each of TILE rows a lane, with two columns in it. */
static void transpose_weights(const hx_tile *tile, int64_t row, int64_t start, words *pairs) {
    char copies[TILE][CHUNK_BYTES];
    const char *rows[TILE];
    for (int i = 0; i < TILE; i++) {
        rows[i] = row_or_last(tile, row + i) + start;
        if (tile->row_bytes - start < CHUNK_BYTES) {
            memset(copies[i], 0, CHUNK_BYTES);
            memcpy(copies[i], rows[i], (size_t)(tile->row_bytes - start));
            rows[i] = copies[i];
        }
    }
    for (int at = 0; at < CHUNK_BYTES; at += HX_CACHE_LINE) {
        floats square[TILE];
        UNROLLED for (int i = 0; i < TILE; i++) {
            __builtin_prefetch(rows[i] + at + CHUNK_BYTES, 0, 2);
            square[i] = (floats)_mm512_loadu_si512(rows[i] + at);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < TILE; i++) {
            pairs[at / 4 + i] = (words)square[i];
        }
    }
}

static void add_products(const words *pairs, const __m512bh *inputs, float *sums) {
    settle(pairs);
    settle(inputs);
    _tile_loadd(0, sums, HX_TILE_ROWS * sizeof *sums);
    UNROLLED for (int i = 0; i < CHUNK_TILES; i += 2) {
        _tile_loadd(4, pairs + i * TILE, sizeof *pairs);
        _tile_loadd(6, inputs + i, CHUNK_BYTES);
        _tile_dpbf16ps(0, 6, 4);
        _tile_loadd(5, pairs + (i + 1) * TILE, sizeof *pairs);
        _tile_loadd(7, inputs + i + 1, CHUNK_BYTES);
        _tile_dpbf16ps(0, 7, 5);
    }
    _tile_stored(0, sums, HX_TILE_ROWS * sizeof *sums);
    settle(sums);
}

/* Copies a chunk of each token's inputs, from tile `first` on, as a high row and a low one. */
INLINE void collect_inputs(const hx_tile *tile, int64_t first, __m512bh inputs[][CHUNK_TILES]) {
    const int64_t tiles = hx_ceil_div(tile->columns, TILE_COLUMNS);
    for (int64_t t = 0; t < tile->tokens; t++) {
        const split_inputs *from = (const split_inputs *)tile->inputs[t] + first;
        UNROLLED for (int i = 0; i < CHUNK_TILES; i++) {
            const split_inputs both = first + i < tiles ? from[i] : (split_inputs){0};
            inputs[2 * t][i] = both.high;
            inputs[2 * t + 1][i] = both.low;
        }
    }
}

static void multiply_rows(const hx_tile *tile, int64_t first_row, int64_t end_row) {
    __m512bh inputs[2 * HX_TILE_TOKENS][CHUNK_TILES];
    _Alignas(HX_CACHE_LINE) float sums[2 * HX_TILE_TOKENS][HX_TILE_ROWS];
    memset(sums, 0, 2 * (size_t)tile->tokens * sizeof *sums);
    for (int64_t first = 0; first * TILE_COLUMNS < tile->columns; first += CHUNK_TILES) {
        collect_inputs(tile, first, inputs);
        for (int64_t row = first_row; row < end_row; row += TILE) {
            words pairs[CHUNK_TILES * TILE];
            transpose_weights(tile, row, first * TILE_BYTES, pairs);
            /* The last tile may run on past the tokens, into sums that nobody reads. */
            for (int64_t t = 0; t < 2 * tile->tokens; t += TILE) {
                add_products(pairs, inputs[t], sums[t] + (row - first_row));
            }
        }
    }
    for (int64_t t = 0; t < tile->tokens; t++) {
        for (int64_t at = 0; at < end_row - first_row; at += TILE) {
            store(tile->results + t * HX_TILE_ROWS + first_row + at,
                  load(sums[2 * t] + at) + load(sums[2 * t + 1] + at));
        }
    }
}

static void matmul_bf16(const hx_tile *tile) {
    /* Many tokens are collected once for all rows. One token lets each row be read to its end. */
    const int64_t together = tile->tokens == 1 ? TILE : HX_TILE_ROWS;
    configure_tiles((int)hx_min(2 * tile->tokens, TILE), TILE_BYTES);
    for (int64_t row = 0; row < tile->rows; row += together) {
        multiply_rows(tile, row, hx_min(row + together, tile->rows));
    }
    _tile_release();
}

void hx_amx_fill_bf16(hx_cpu_table *table) {
    table->matmul[HX_BF16] = table->matmul_one_token[HX_BF16] = matmul_bf16;
    table->split_for_bf16 = split_for_bf16;
}
