/* Quantized weights times several tokens, through a panel of strips that stays in the first-level
 * cache. The file that includes this defines the two functions that it declares. */
#ifndef HX_KERNEL_CPU_VECTOR_PANEL_H
#define HX_KERNEL_CPU_VECTOR_PANEL_H

#include "kernel/cpu/vector/strip.h"

enum {
    VECTORS = 2, /* of rows */
    TOKENS = 4,  /* that share each load from the panel */
    PANEL_ROWS = VECTORS * LANES,
};

/* A panel, and the part of a tile that it stands for. */
typedef struct stretch {
    const hx_tile *tile;
    const strip *strips; /* [VECTORS] */
    int64_t row;
    int64_t index; /* of the input block */
} stretch;

typedef void multiply_function(const stretch *place, prefetcher *restrict ahead);

/* May put the codes of a fresh strip in another order. */
INLINE void arrange_codes(strip *own, int groups);

/* Adds one group's products, times their sub-scales, to `sums`. */
INLINE void multiply_group(arithmetic kind, const strip *strips, int group,
                           const hx_input_block *const *inputs, int tokens,
                           ints sums[TOKENS][VECTORS]);

INLINE void multiply_whole(arithmetic kind, const strip *strips,
                           const hx_input_block *const *inputs, int tokens, float *results,
                           prefetcher *ahead) {
    ints sums[TOKENS][VECTORS] = {0};
    ROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
        prefetch_next(ahead);
        multiply_group(kind, strips, group, inputs, tokens, sums);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            float *total = results + t * HX_TILE_ROWS + v * LANES;
            store(total, add_whole_block(kind, load(total), sums[t][v], strips[v].min_pairs,
                                         strips[v].scales, inputs[t]));
        }
    }
}

INLINE void multiply_groups(arithmetic kind, const strip *strips, int groups,
                            const hx_input_block *const *inputs, int tokens, float *results,
                            prefetcher *ahead) {
    ROLLED for (int group = 0; group < groups; group++) {
        prefetch_next(ahead);
        ints sums[TOKENS][VECTORS] = {0};
        multiply_group(kind, strips, group, inputs, tokens, sums);
        UNROLLED for (int t = 0; t < tokens; t++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                float *total = results + t * HX_TILE_ROWS + v * LANES;
                store(total, add_group(kind, load(total), sums[t][v], &strips[v].scales[group],
                                       inputs[t], group));
            }
        }
    }
}

INLINE void multiply_tokens(arithmetic kind, const stretch *place, int64_t first, int tokens,
                            prefetcher *ahead) {
    const hx_tile *tile = place->tile;
    const hx_input_block *inputs[TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++) {
        inputs[t] = (const hx_input_block *)tile->inputs[first + t] + place->index;
        /* The next tokens' inputs lie scattered, often beyond the second-level cache. */
        const hx_input_block *later = tile->inputs[hx_min(first + TOKENS + t, tile->tokens - 1)];
        prefetch((const char *)(later + place->index), sizeof *later);
    }
    float *results = tile->results + first * HX_TILE_ROWS + place->row;
    if (kind.whole) {
        multiply_whole(kind, place->strips, inputs, tokens, results, ahead);
    } else {
        multiply_groups(kind, place->strips, groups_in(tile, place->index), inputs, tokens, results,
                        ahead);
    }
}

INLINE void multiply(arithmetic kind, const stretch *place, prefetcher *ahead) {
    const int64_t tokens = place->tile->tokens;
    int64_t first = 0;
    for (; first + TOKENS <= tokens; first += TOKENS) {
        multiply_tokens(kind, place, first, TOKENS, ahead);
    }
    ROLLED for (; first < tokens; first++) {
        multiply_tokens(kind, place, first, 1, ahead);
    }
}

static void run_tile(const hx_tile *tile, unpack_function *unpack_strip,
                     multiply_function *multiply_panel) {
    const int64_t passes = tile->tokens / TOKENS + tile->tokens % TOKENS;
    const int64_t prefetches = tile->columns / HX_GROUP * (VECTORS * UNPACKING_PREFETCHES + passes);
    prefetcher ahead = {.step = hx_ceil_div(PANEL_ROWS * tile->row_bytes, prefetches)};
    memset(tile->results, 0, (size_t)tile->tokens * HX_TILE_ROWS * sizeof *tile->results);
    for (int64_t row = 0; row < tile->rows; row += PANEL_ROWS) {
        const char *rows[PANEL_ROWS];
        for (int i = 0; i < PANEL_ROWS; i++) {
            rows[i] = row_or_last(tile, row + i);
        }
        ahead.next = rows_ahead(tile, row, PANEL_ROWS);
        for (int64_t index = 0; index * HX_MAX_BLOCK_VALUES < tile->columns; index++) {
            strip strips[VECTORS];
            for (int v = 0; v < VECTORS; v++) {
                unpack_strip(rows + v * LANES, index, groups_in(tile, index), &strips[v], &ahead);
                arrange_codes(&strips[v], groups_in(tile, index));
            }
            multiply_panel(&(stretch){tile, strips, row, index}, &ahead);
        }
    }
}

/* DEFINE_MATMULS makes a function for each format. Formats of one arithmetic share a copy of
 * `multiply`, and the copies that none asks for are dropped. */
#define SPECIALIZATION(whole, sub_values, code_bits, folds)                                        \
    static __attribute__((noinline)) void multiply_##whole##_##sub_values##_##code_bits##_##folds( \
        const stretch *place, prefetcher *restrict ahead) {                                        \
        multiply((arithmetic){whole, sub_values, code_bits, folds}, place, ahead);                 \
    }
#define ENTRY(NAME, name, block_values)                                                            \
    static void matmul_##name(const hx_tile *tile) {                                               \
        const arithmetic kind = arithmetic_of(&UNPACK_##name);                                     \
        run_tile(tile, TIER(unpack_##name), FOR_ARITHMETICS(SELECTION) NULL);                      \
    }
#define DEFINE_MATMULS FOR_ARITHMETICS(SPECIALIZATION) HX_QUANTIZED_FORMATS(ENTRY)
#define FILL_MATMUL(NAME, name, block_values) table->matmul[HX_##NAME] = matmul_##name;

#endif
