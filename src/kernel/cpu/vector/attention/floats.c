/* Attention's products in float32, for tiers whose 16-bit integers would be no faster. One lane
 * owns one result, and sums it in order. */
#include "kernel/cpu/vector/attention/tiles.h"

enum { BLOCK_ROWS = REGISTERS > 16 ? 4 : 3, BLOCK_VECTORS = 4 };

/* c = a b, or c += a b, in row-major floats. */
typedef struct product {
    const float *a;
    const float *b;
    float *c;
    int64_t a_stride;
    int64_t c_stride;
    int64_t columns;
    int64_t depth;
    bool accumulate;
} product;

INLINE void multiply_block(const product *job, int64_t column, int64_t row, int rows) {
    const float *a = job->a + row * job->a_stride;
    const float *b = job->b + column;
    float *c = job->c + row * job->c_stride + column;
    floats sums[BLOCK_ROWS][BLOCK_VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            sums[r][v] = job->accumulate ? load(c + r * job->c_stride + v * LANES) : splat(0);
        }
    }
    for (int64_t step = 0; step < job->depth; step++, b += job->columns) {
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            const floats shared = load(b + v * LANES);
            UNROLLED for (int r = 0; r < rows; r++) {
                sums[r][v] = multiply_add(splat(a[r * job->a_stride + step]), shared, sums[r][v]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
            store(c + r * job->c_stride + v * LANES, sums[r][v]);
        }
    }
}

INLINE void multiply_rows(const product *job, cache_tile *tile, int64_t row, int rows) {
    for (int64_t column = 0; column < job->columns; column += BLOCK_VECTORS * LANES) {
        prefetch_row(tile);
        multiply_block(job, column, row, rows);
    }
}

static void multiply(const product *job, int64_t rows, cache_tile *tile) {
    BY_ROWS(rows, BLOCK_ROWS, multiply_rows, job, tile)
    finish_prefetching(tile);
}

INLINE void decode_columns(hx_type type, cache_tile *tile, float *columns) {
    for (int first = 0; first < HX_KEY_TILE; first += LANES) {
        for (size_t at = 0; at < (size_t)tile->size; at += LANES) {
            floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) {
                square[i] = load_as(type, tile->rows[first + i], at);
            }
            transpose(square);
            UNROLLED for (size_t i = 0; i < LANES; i++) {
                store(columns + (at + i) * HX_KEY_TILE + first, square[i]);
            }
        }
        prefetch_row(tile);
        prefetch_row(tile);
    }
}

INLINE void decode_rows(hx_type type, cache_tile *tile, float *values) {
    for (int key = 0; key < HX_KEY_TILE; key++, values += tile->size) {
        for (size_t at = 0; at < (size_t)tile->size; at += LANES) {
            store(values + at, load_as(type, tile->rows[key], at));
        }
        if (key % 2 == 0) {
            prefetch_row(tile);
        }
    }
}

static void score_keys(const hx_segment *segment) {
    for (int64_t start = 0; start < segment->keys; start += HX_KEY_TILE) {
        cache_tile tile;
        open_tile(segment, &segment->k, start, &tile);
        BY_TYPE(decode_columns, &tile, segment->scratch)
        multiply(&(product){segment->queries, segment->scratch, segment->scores + start,
                            HX_QUERY_STRIDE, HX_SCORE_STRIDE, HX_KEY_TILE, tile.size, false},
                 segment->rows, &tile);
    }
}

static void sum_values(const hx_segment *segment) {
    for (int64_t start = 0; start < segment->keys; start += HX_KEY_TILE) {
        cache_tile tile;
        open_tile(segment, &segment->v, start, &tile);
        BY_TYPE(decode_rows, &tile, segment->scratch)
        multiply(&(product){segment->scores + start, segment->scratch, segment->sums,
                            HX_SCORE_STRIDE, segment->sum_stride, tile.size, HX_KEY_TILE,
                            start > 0},
                 segment->rows, &tile);
    }
}

void TIER(fill_attention)(hx_cpu_table *table) {
    table->prepare_query = NULL;
    table->score_keys = score_keys;
    table->sum_values = sum_values;
}
