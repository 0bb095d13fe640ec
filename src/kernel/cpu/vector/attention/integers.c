/* Attention's products in 16-bit integers, of which x86 multiplies twice as many as of floats.
 *
 * Every query, key and value is scaled by a power of two to a length just under 2^15. So no sum
 * passes 2^31, and the rounding is about that of float16. A word holds two neighbours in a sum. */
#include "kernel/cpu/vector/attention/tiles.h"

enum {
    BLOCK_ROWS = REGISTERS / 4,
    BLOCK_VECTORS = 2,
    BLOCK_COLUMNS = BLOCK_VECTORS * LANES,
    TILE_VECTORS = HX_KEY_TILE / LANES,
    KEY_PAIRS = HX_KEY_TILE / 2,
    QUERY_UNIT = HX_QUERY_STRIDE / 2, /* where a prepared query keeps its unit */
};

/* Leaves room for rounding up. */
static const float MARGIN = 1 + 0x1p-9F;

/* ---- Rounding ------------------------------------------------------------------------------- */

/* What the integer 1 stands for, and its inverse, in each key of a tile. */
typedef struct tile_units {
    _Alignas(HX_CACHE_LINE) float units[HX_KEY_TILE];
    float factors[HX_KEY_TILE];
} tile_units;

/* 2^exponent, or NaN where `witness` is not finite. */
INLINE floats power_of_two(ints exponent, floats witness) {
    return multiply_add(witness, splat(0), (floats)((exponent + 127) << 23));
}

/* From a sum of squares under 2^(e + 1), the length is under 2^(e / 2 + 1). */
INLINE void units_for_length(floats squares, floats *units, floats *factors) {
    const floats padded = squares * MARGIN;
    const ints exponent = (((((ints)padded >> 23) & 255) - 127) >> 1) - 14;
    *units = power_of_two(exponent, padded);
    *factors = power_of_two(-exponent, padded);
}

/* Floats of the rounder's size are spaced by 1, so the addition rounds into the low bits. */
INLINE words round_pairs(floats first, float first_factor, floats second, float second_factor) {
    const floats rounder = splat(0x1.8p23F);
    return join_halves((words)multiply_add(first, splat(first_factor), rounder),
                       (words)multiply_add(second, splat(second_factor), rounder));
}

static void prepare_query(float *query, int64_t size) {
    floats squares = {0};
    for (int64_t at = 0; at < size; at += LANES) {
        squares = multiply_add(load(query + at), load(query + at), squares);
    }
    floats unit;
    floats factor;
    units_for_length(splat(sum_lanes(squares)), &unit, &factor);
    for (int64_t at = 0; at < size; at += 2 * LANES) {
        store(query + at / 2, (floats)round_pairs(load(query + at), factor[0],
                                                  load(query + at + LANES), factor[0]));
    }
    query[QUERY_UNIT] = unit[0];
}

INLINE floats sum_squares(hx_type type, const char *row, int64_t size) {
    floats sums[2] = {0};
    for (size_t start = 0; start < (size_t)size; start += HX_GROUP) {
        UNROLLED for (size_t i = 0; i < HX_GROUP / LANES; i++) {
            const floats values = load_as(type, row, start / HX_GROUP * HX_GROUP + i * LANES);
            sums[i % 2] = multiply_add(values, values, sums[i % 2]);
        }
    }
    return sums[0] + sums[1];
}

INLINE void measure(hx_type type, cache_tile *tile, tile_units *out) {
    for (int first = 0; first < HX_KEY_TILE; first += LANES) {
        floats squares[LANES];
        ROLLED for (int i = 0; i < LANES; i++) {
            squares[i] = sum_squares(type, tile->rows[first + i], tile->size);
            if (i % 4 == 0) {
                prefetch_row(tile);
            }
        }
        transpose(squares);
        UNROLLED for (int i = 1; i < LANES; i++) {
            squares[0] += squares[i];
        }
        units_for_length(squares[0], (floats *)(out->units + first),
                         (floats *)(out->factors + first));
    }
}

/* Into [size / 2, HX_KEY_TILE], paired as the queries are. */
INLINE void round_keys(hx_type type, cache_tile *tile, const tile_units *units, words *out) {
    for (int first = 0; first < HX_KEY_TILE; first += LANES) {
        for (size_t at = 0; at < (size_t)tile->size; at += 2 * LANES) {
            floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                const char *row = tile->rows[first + i];
                const float factor = units->factors[first + i];
                square[i] = (floats)round_pairs(load_as(type, row, at), factor,
                                                load_as(type, row, at + LANES), factor);
            }
            transpose(square);
            UNROLLED for (size_t i = 0; i < LANES; i++) {
                out[(at / 2 + i) * TILE_VECTORS + first / LANES] = (words)square[i];
            }
            if (at % HX_GROUP == 0) {
                prefetch_row(tile);
            }
        }
    }
}

/* Into [size / BLOCK_COLUMNS, KEY_PAIRS, BLOCK_COLUMNS]. Key j is paired with j + KEY_PAIRS. */
INLINE void round_values(hx_type type, cache_tile *tile, const tile_units *units, words *out) {
    for (size_t pair = 0; pair < KEY_PAIRS; pair++) {
        const char *rows[2] = {tile->rows[pair], tile->rows[pair + KEY_PAIRS]};
        const float factors[2] = {units->factors[pair], units->factors[pair + KEY_PAIRS]};
        for (size_t start = 0; start < (size_t)tile->size; start += HX_GROUP) {
            UNROLLED for (size_t i = 0; i < HX_GROUP / LANES; i++) {
                const size_t at = start / HX_GROUP * HX_GROUP + i * LANES;
                out[(at / BLOCK_COLUMNS * KEY_PAIRS + pair) * BLOCK_VECTORS + i % BLOCK_VECTORS] =
                    round_pairs(load_as(type, rows[0], at), factors[0], load_as(type, rows[1], at),
                                factors[1]);
            }
        }
        if (pair % 2 == 0) {
            prefetch_row(tile);
        }
    }
}

/* Rounds a row's weights for a tile, times the values' units, and gives their own unit. Each stays
 * under 2^15, and their sum under 2^16. */
INLINE float round_weights(const float *scores, const tile_units *units, words *out) {
    floats weights[TILE_VECTORS];
    floats sum = {0};
    floats largest = {0};
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        weights[v] = load(scores + v * LANES) * load(units->units + v * LANES);
        sum = v == 0 ? weights[v] : sum + weights[v];
        largest = v == 0 ? weights[v] : larger(largest, weights[v]);
    }
    const float total = sum_lanes(sum);
    const float top = largest_lane(largest);
    const float bound = MARGIN * (top > total / 2 ? top : total / 2);
    const uint32_t exponent = (uint32_t)hx_max(hx_float_bits(bound) >> 23 & 255, 15) - 14;
    const float factor = hx_bits_float((254 - exponent) << 23);
    UNROLLED for (int v = 0; v < TILE_VECTORS / 2; v++) {
        out[v] = round_pairs(weights[v], factor, weights[v + TILE_VECTORS / 2], factor);
    }
    return hx_bits_float(exponent << 23) + 0 * bound;
}

/* ---- Products ------------------------------------------------------------------------------- */

INLINE void add_pairs(const void *a, int a_stride, const words *b, int rows,
                      ints sums[BLOCK_ROWS][BLOCK_VECTORS]) {
    UNROLLED for (int r = 0; r < rows; r++) {
        const shorts pair = (shorts)splat_word((const uint32_t *)a + r * a_stride);
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            sums[r][v] = (ints)pinned((words)dot_shorts(sums[r][v], (shorts)b[v], pair));
        }
    }
}

INLINE void score_rows(const hx_segment *segment, cache_tile *tile, const tile_units *units,
                       float *scores, int64_t row, int rows) {
    const float *queries = segment->queries + row * HX_QUERY_STRIDE;
    const int64_t pairs = tile->size / 2;
    ROLLED for (int key = 0; key < HX_KEY_TILE; key += BLOCK_COLUMNS) {
        const words *keys = (const words *)segment->scratch + key / LANES;
        ints sums[BLOCK_ROWS][BLOCK_VECTORS] = {0};
        prefetch_row(tile);
        prefetch_row(tile);
        for (int64_t pair = 0; pair < pairs; pair += 4) {
            UNROLLED for (int i = 0; i < 4; i++) {
                add_pairs(queries + pair + i, HX_QUERY_STRIDE, keys + (pair + i) * TILE_VECTORS,
                          rows, sums);
            }
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
                const floats unit = load(units->units + key + v * LANES) *
                                    queries[r * HX_QUERY_STRIDE + QUERY_UNIT];
                store(scores + (row + r) * HX_SCORE_STRIDE + key + v * LANES,
                      __builtin_convertvector(sums[r][v], floats) * unit);
            }
        }
    }
}

static void score_keys(const hx_segment *segment) {
    for (int64_t start = 0; start < segment->keys; start += HX_KEY_TILE) {
        cache_tile tile;
        tile_units units;
        open_tile(segment, &segment->k, start, &tile);
        BY_TYPE(measure, &tile, &units)
        BY_TYPE(round_keys, &tile, &units, segment->scratch)
        BY_ROWS(segment->rows, BLOCK_ROWS, score_rows, segment, &tile, &units,
                segment->scores + start)
        finish_prefetching(&tile);
    }
}

/* Every row's weights for one tile. */
typedef struct tile_weights {
    words pairs[HX_BUNDLE_ROWS][KEY_PAIRS / LANES];
    float units[HX_BUNDLE_ROWS];
} tile_weights;

INLINE void sum_rows(const hx_segment *segment, cache_tile *tile, const tile_weights *weights,
                     int64_t row, int rows) {
    const words *values = segment->scratch;
    const int64_t stride = segment->sum_stride;
    float *totals = segment->sums + row * stride;
    for (const float *end = totals + tile->size; totals < end; totals += BLOCK_COLUMNS) {
        ints sums[BLOCK_ROWS][BLOCK_VECTORS] = {0};
        prefetch_row(tile);
        const uint32_t *pairs = (const uint32_t *)weights->pairs[row];
        /* Or the compiler would broadcast them all ahead of the loop, onto the stack. */
        __asm__ volatile("" : "+r"(pairs));
        UNROLLED for (int pair = 0; pair < KEY_PAIRS; pair++, values += BLOCK_VECTORS) {
            add_pairs(pairs + pair, KEY_PAIRS, values, rows, sums);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
                float *total = totals + r * stride + v * LANES;
                store(total, multiply_add(__builtin_convertvector(sums[r][v], floats),
                                          splat(weights->units[row + r]), load(total)));
            }
        }
    }
}

static void sum_values(const hx_segment *segment) {
    for (int64_t row = 0; row < segment->rows; row++) {
        memset(segment->sums + row * segment->sum_stride, 0,
               (size_t)hx_round_up(segment->v.size, HX_GROUP) * sizeof(float));
    }
    for (int64_t start = 0; start < segment->keys; start += HX_KEY_TILE) {
        cache_tile tile;
        tile_units units;
        tile_weights weights;
        open_tile(segment, &segment->v, start, &tile);
        BY_TYPE(measure, &tile, &units)
        BY_TYPE(round_values, &tile, &units, segment->scratch)
        for (int64_t row = 0; row < segment->rows; row++) {
            weights.units[row] = round_weights(segment->scores + row * HX_SCORE_STRIDE + start,
                                               &units, weights.pairs[row]);
        }
        BY_ROWS(segment->rows, BLOCK_ROWS, sum_rows, segment, &tile, &weights)
        finish_prefetching(&tile);
    }
}

void TIER(fill_attention)(hx_cpu_table *table) {
    table->prepare_query = prepare_query;
    table->score_keys = score_keys;
    table->sum_values = sum_values;
}
