/* Attention's products in 16-bit integers, of which x86 multiplies twice as many as of floats.
 *
 * Each key and value is scaled by a power of two, to at most 2^14, which leaves the larger float16
 * numbers exact. Queries and weights are scaled in groups of 32, so that a group's magnitudes sum
 * to under 2^17. No sum over a group can then overflow, and all the rounding together is about a
 * third of that in a float16 cache. A word holds places j and j + 16 of a group. */
#include "kernel/cpu/vector/attention/tiles.h"

enum {
    BLOCK_ROWS = REGISTERS / 4,
    BLOCK_VECTORS = 2,
    BLOCK_COLUMNS = BLOCK_VECTORS * LANES,
    PAIRS = HX_GROUP / 2,
    GROUP_VECTORS = HX_GROUP / LANES,
    QUERY_UNITS = HX_QUERY_STRIDE / 2, /* where a prepared query keeps its groups' units */
};

_Static_assert((int)HX_KEY_TILE == (int)HX_GROUP, "a tile's weights are rounded as one group");

/* ---- Queries and weights -------------------------------------------------------------------- */

/* Magic-number rounding: floats as large as the rounder are spaced by 1, so the addition rounds
 * into the low bits. */
INLINE words round_pairs(floats first, float first_factor, floats second, float second_factor) {
    const floats rounder = splat(0x1.8p23F);
    return join_halves((words)multiply_add(first, splat(first_factor), rounder),
                       (words)multiply_add(second, splat(second_factor), rounder));
}

/* Gives the scale, called the unit here: what the integer 1 stands for. It is NaN if any value is.
 */
INLINE float round_group(const floats values[GROUP_VECTORS], bool may_be_negative, float *pairs) {
    const float limit = 32752; /* a quarter of the most that the sum may be, less its rounding */
    floats sum = {0};
    floats largest = {0};
    UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
        const floats size = may_be_negative ? (floats)((words)values[v] & 0x7fffffffU) : values[v];
        sum = v == 0 ? size : sum + size;
        largest = v == 0 ? size : larger(largest, size);
    }
    const float quarter = sum_lanes(sum) / 4;
    const float top = largest_lane(larger(largest, splat(1e-30F)));
    const float bound = top > quarter ? top : quarter;
    const float factor = limit / bound;
    UNROLLED for (int v = 0; v < PAIRS / LANES; v++) {
        store(pairs + v * LANES,
              (floats)round_pairs(values[v], factor, values[v + PAIRS / LANES], factor));
    }
    return bound * (1 / limit);
}

static void prepare_query(float *query, int64_t size) {
    float units[HX_QUERY_STRIDE / HX_GROUP];
    for (int64_t group = 0; group < size / HX_GROUP; group++) {
        floats values[GROUP_VECTORS];
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
            values[v] = load(query + group * HX_GROUP + v * LANES);
        }
        units[group] = round_group(values, true, query + group * PAIRS);
    }
    memcpy(query + QUERY_UNITS, units, (size_t)(size / HX_GROUP) * sizeof *units);
}

/* ---- Keys and values ------------------------------------------------------------------------ */

/* The unit of each row of a tile, and its inverse. */
typedef struct tile_units {
    _Alignas(HX_CACHE_LINE) float units[HX_KEY_TILE];
    float factors[HX_KEY_TILE];
} tile_units;

INLINE shorts load_shorts(const char *source) {
    shorts loaded;
    memcpy(&loaded, source, sizeof loaded);
    return loaded;
}

/* The largest of the result is the row's largest 16-bit float, without its sign: a value, or the
 * scale of a block. Their bits are in the order of their sizes, with NaN on top. */
INLINE shorts largest_halves(hx_type type, const char *row, int64_t size) {
    shorts largest = {0};
    if (hx_type_is_float(type)) {
        for (int64_t at = 0; at < size; at += 2 * LANES) {
            largest = larger_shorts(largest, load_shorts(row + 2 * at) & 0x7fff);
        }
        return largest;
    }
    const size_t stride = type == HX_Q8_0 ? sizeof(hx_block_q8_0) : sizeof(hx_block_q4_0);
    for (size_t group = 0; group < (size_t)size / HX_GROUP; group++) {
        largest = larger_shorts(largest, (shorts)(splat_word(row + group * stride) & 0x7fff));
    }
    return largest;
}

/* 2^exponent, or NaN where `witness` is not finite. */
INLINE floats power_of_two(ints exponent, floats witness) {
    return multiply_add(witness, splat(0), (floats)((exponent + 127) << 23));
}

INLINE void measure(hx_type type, cache_tile *tile, tile_units *out) {
    const float largest_code = type == HX_Q8_0 ? 128.0F : type == HX_Q4_0 ? 8.0F : 1.0F;
    for (int first = 0; first < HX_KEY_TILE; first += LANES) {
        floats square[LANES];
        ROLLED for (int i = 0; i < LANES; i++) {
            square[i] = (floats)largest_halves(type, tile->rows[first + i], tile->size);
            if (i % 8 == 0) {
                prefetch_row(tile);
            }
        }
        transpose(square);
        shorts pairs = (shorts)square[0];
        UNROLLED for (int i = 1; i < LANES; i++) {
            pairs = larger_shorts(pairs, (shorts)square[i]);
        }
        const words halves = (words)larger_shorts(pairs, (shorts)((words)pairs >> 16));
        const floats bound =
            type == HX_BF16 ? (floats)(halves << 16) : widen_f16(halves, 0) * largest_code;
        const ints exponent = ((ints)larger(bound, splat(1e-20F)) >> 23) - 127 - 13;
        store(out->units + first, power_of_two(exponent, bound));
        store(out->factors + first, power_of_two(-exponent, bound));
    }
}

/* Into [size / 2, HX_KEY_TILE]. */
INLINE void round_keys(hx_type type, cache_tile *tile, const tile_units *units, words *out) {
    for (int first = 0; first < HX_KEY_TILE; first += LANES) {
        for (size_t pair = 0; pair < (size_t)tile->size / 2; pair += LANES) {
            const size_t at = pair / PAIRS * HX_GROUP + pair % PAIRS;
            floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                const char *row = tile->rows[first + i];
                const float factor = units->factors[first + i];
                square[i] = (floats)round_pairs(load_as(type, row, at), factor,
                                                load_as(type, row, at + PAIRS), factor);
            }
            transpose(square);
            UNROLLED for (size_t i = 0; i < LANES; i++) {
                out[(pair + i) * GROUP_VECTORS + first / LANES] = (words)square[i];
            }
            if (pair % PAIRS == 0) {
                prefetch_row(tile);
            }
        }
    }
}

/* Into [size / BLOCK_COLUMNS, PAIRS, BLOCK_COLUMNS]. */
INLINE void round_values(hx_type type, cache_tile *tile, const tile_units *units, words *out) {
    for (size_t pair = 0; pair < PAIRS; pair++) {
        const char *rows[2] = {tile->rows[pair], tile->rows[pair + PAIRS]};
        const float factors[2] = {units->factors[pair], units->factors[pair + PAIRS]};
        for (size_t start = 0; start < (size_t)tile->size; start += HX_GROUP) {
            UNROLLED for (size_t i = 0; i < HX_GROUP / LANES; i++) {
                const size_t at = start / HX_GROUP * HX_GROUP + i * LANES;
                out[(at / BLOCK_COLUMNS * PAIRS + pair) * BLOCK_VECTORS + i % BLOCK_VECTORS] =
                    round_pairs(load_as(type, rows[0], at), factors[0], load_as(type, rows[1], at),
                                factors[1]);
            }
        }
        prefetch_row(tile);
    }
}

/* ---- Products ------------------------------------------------------------------------------- */

/* A group from each of some rows. */
typedef struct rounded_rows {
    const float *pairs;
    const float *units;
    int pair_stride;
    int unit_stride;
} rounded_rows;

/* Adds the products of some rows and BLOCK_COLUMNS columns, over one group, to their totals. */
INLINE void add_group(rounded_rows a, int rows, const words *b, int b_stride, float *totals,
                      int64_t stride) {
    ints sums[BLOCK_ROWS][BLOCK_VECTORS] = {0};
    /* Compiler barrier: otherwise the broadcasts are hoisted out of the caller's loop, and spilled
     * to the stack. */
    __asm__ volatile("" : "+r"(a.pairs));
    UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
        UNROLLED for (int r = 0; r < rows; r++) {
            const shorts two = (shorts)splat_word(a.pairs + r * a.pair_stride + pair);
            UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
                sums[r][v] = (ints)pinned(
                    (words)dot_shorts(sums[r][v], (shorts)b[pair * b_stride + v], two));
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            float *total = totals + r * stride + v * LANES;
            store(total, multiply_add(__builtin_convertvector(sums[r][v], floats),
                                      splat(a.units[r * a.unit_stride]), load(total)));
        }
    }
}

INLINE void score_rows(const hx_segment *segment, cache_tile *tile, const tile_units *units,
                       float *scores, int64_t row, int rows) {
    const float *queries = segment->queries + row * HX_QUERY_STRIDE;
    const int64_t groups = tile->size / HX_GROUP;
    ROLLED for (int key = 0; key < HX_KEY_TILE; key += BLOCK_COLUMNS) {
        const words *keys = (const words *)segment->scratch + key / LANES;
        float *totals = scores + row * HX_SCORE_STRIDE + key;
        UNROLLED for (int i = 0; i < rows * BLOCK_VECTORS; i++) {
            store(totals + i / BLOCK_VECTORS * HX_SCORE_STRIDE + i % BLOCK_VECTORS * LANES,
                  splat(0));
        }
        ROLLED for (int64_t group = 0; group < groups; group++) {
            const rounded_rows a = {queries + group * PAIRS, queries + QUERY_UNITS + group,
                                    HX_QUERY_STRIDE, HX_QUERY_STRIDE};
            prefetch_row(tile);
            add_group(a, rows, keys + group * PAIRS * GROUP_VECTORS, GROUP_VECTORS, totals,
                      HX_SCORE_STRIDE);
        }
        UNROLLED for (int i = 0; i < rows * BLOCK_VECTORS; i++) {
            const int column = i % BLOCK_VECTORS * LANES;
            float *total = totals + i / BLOCK_VECTORS * HX_SCORE_STRIDE + column;
            store(total, load(total) * load(units->units + key + column));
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

/* Every row's weights for one tile, times the units of the values. */
typedef struct tile_weights {
    _Alignas(HX_CACHE_LINE) float pairs[HX_QUERY_BLOCK_ROWS * PAIRS];
    float units[HX_QUERY_BLOCK_ROWS];
} tile_weights;

INLINE void round_weights(const float *scores, int64_t rows, const tile_units *units,
                          tile_weights *out) {
    for (int64_t row = 0; row < rows; row++, scores += HX_SCORE_STRIDE) {
        floats weights[GROUP_VECTORS];
        UNROLLED for (int v = 0; v < GROUP_VECTORS; v++) {
            weights[v] = load(scores + v * LANES) * load(units->units + v * LANES);
        }
        out->units[row] = round_group(weights, false, out->pairs + row * PAIRS);
    }
}

INLINE void sum_rows(const hx_segment *segment, cache_tile *tile, const tile_weights *weights,
                     int64_t row, int rows) {
    const rounded_rows a = {weights->pairs + row * PAIRS, weights->units + row, PAIRS, 1};
    const words *values = segment->scratch;
    const int64_t stride = segment->sum_stride;
    float *totals = segment->sums + row * stride;
    for (const float *end = totals + tile->size; totals < end; totals += BLOCK_COLUMNS) {
        prefetch_row(tile);
        add_group(a, rows, values, BLOCK_VECTORS, totals, stride);
        values += PAIRS * BLOCK_VECTORS;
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
        round_weights(segment->scores + start, segment->rows, &units, &weights);
        BY_ROWS(segment->rows, BLOCK_ROWS, sum_rows, segment, &tile, &weights)
        finish_prefetching(&tile);
    }
}

void TIER(fill_attention)(hx_cpu_table *table) {
    table->prepare_query = prepare_query;
    table->score_keys = score_keys;
    table->sum_values = sum_values;
}
