/* What both forms of attention's products share: the walk through a segment's tiles. */
#ifndef HX_KERNEL_CPU_VECTOR_ATTENTION_TILES_H
#define HX_KERNEL_CPU_VECTOR_ATTENTION_TILES_H

#include "kernel/cpu/vector/vector.h"

/* HX_KEY_TILE rows of a cache, and the ones that the thread reads next. */
typedef struct cache_tile {
    hx_type type;
    int64_t size; /* in whole groups */
    const char *rows[HX_KEY_TILE];

    const char *const *upcoming;
    int64_t upcoming_count;
    int64_t upcoming_bytes; /* of each */
} cache_tile;

/* Calls to this are spread over the work on a tile. */
INLINE void prefetch_row(cache_tile *tile) {
    if (tile->upcoming_count > 0) {
        const char *row = *tile->upcoming++;
        for (int64_t at = 0; at < tile->upcoming_bytes; at += HX_CACHE_LINE) {
            __builtin_prefetch(row + at, 0, 2);
        }
        __builtin_prefetch(row + tile->upcoming_bytes - 1, 0, 2);
        tile->upcoming_count--;
    }
}

INLINE void finish_prefetching(cache_tile *tile) {
    while (tile->upcoming_count > 0) {
        prefetch_row(tile);
    }
}

/* Rows that end within a group are copied, and padded with zeros. Only 16-bit floats can. */
static void pad_rows(const hx_segment *segment, const hx_cached *cache, cache_tile *tile) {
    const int64_t padded_bytes = tile->size * (int64_t)sizeof(hx_half);
    char *copy = (char *)segment->scratch + HX_KEY_TILE * tile->size * (int64_t)sizeof(float);
    memset(copy, 0, (size_t)(HX_KEY_TILE * padded_bytes));
    for (int i = 0; i < HX_KEY_TILE; i++, copy += padded_bytes) {
        tile->rows[i] = memcpy(copy, tile->rows[i], (size_t)cache->row_bytes);
    }
}

/* After the keys come the values. */
static void open_tile(const hx_segment *segment, const hx_cached *cache, int64_t start,
                      cache_tile *tile) {
    const bool last = start + HX_KEY_TILE == segment->keys;
    const hx_cached *next = last ? &segment->v : cache;
    tile->type = cache->type;
    tile->size = hx_round_up(cache->size, HX_GROUP);
    memcpy(tile->rows, cache->rows + start, sizeof tile->rows);
    tile->upcoming = next->rows + (last ? 0 : start + HX_KEY_TILE);
    tile->upcoming_count = last && cache == next ? 0 : HX_KEY_TILE;
    tile->upcoming_bytes = next->row_bytes;
    if (tile->size != cache->size) {
        pad_rows(segment, cache, tile);
    }
}

/* Calls a template with the tile's type as a constant. */
#define BY_TYPE(function, tile, ...)                                                               \
    switch ((tile)->type) {                                                                        \
        CACHEABLE_CASES(function, tile, __VA_ARGS__)                                               \
    default:                                                                                       \
        break;                                                                                     \
    }

/* Calls function(..., row, rows) on blocks of `most` rows, then on ever smaller ones. */
#define BY_ROWS(count, most, function, ...)                                                        \
    for (int64_t row = 0; row < (count);) {                                                        \
        if ((count)-row >= (most)) {                                                               \
            function(__VA_ARGS__, row, most);                                                      \
            row += (most);                                                                         \
        } else if ((count)-row >= 4 && (most) > 4) {                                               \
            function(__VA_ARGS__, row, 4);                                                         \
            row += 4;                                                                              \
        } else if ((count)-row >= 2) {                                                             \
            function(__VA_ARGS__, row, 2);                                                         \
            row += 2;                                                                              \
        } else {                                                                                   \
            function(__VA_ARGS__, row++, 1);                                                       \
        }                                                                                          \
    }

#endif
