/* Quantized weights times several tokens. 256 columns of a few rows are unpacked into a panel that
 * stays in the first-level cache, where a vector holds four codes from each of LANES rows. */
#include "kernel/cpu/vector/integers.h"

enum {
    VECTORS = 2, /* of rows */
    TOKENS = 4,  /* that share each load from the panel */
    PANEL_ROWS = VECTORS * LANES,
    QUADS = HX_GROUP / 4,
    PREFETCHES_PER_HALF = 2, /* while half of a group is unpacked */
};

/* One vector of rows. */
typedef struct strip {
    words codes[HX_BLOCK_GROUPS][QUADS];
    shorts sub_scales[HX_BLOCK_GROUPS][2]; /* by half of a group */
    shorts min_pairs[HX_BLOCK_GROUPS];
    block_scales scales[HX_BLOCK_GROUPS]; /* by block */
} strip;

typedef struct panel {
    strip strips[VECTORS];
} panel;

/* Spreads the prefetching of later rows evenly over the work on these. */
typedef struct prefetcher {
    const char *next;
    int64_t step;
} prefetcher;

INLINE void prefetch_next(prefetcher *ahead) {
    __builtin_prefetch(ahead->next, 0, 2);
    ahead->next += ahead->step;
}

/* ---- Unpacking ------------------------------------------------------------------------------ */

INLINE void store_half(sixteen codes, int group, int half, strip *out, prefetcher *ahead) {
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        out->codes[group][4 * half + quad] = codes.quads[quad];
    }
    UNROLLED for (int i = 0; i < PREFETCHES_PER_HALF; i++) {
        prefetch_next(ahead);
    }
}

INLINE void unpack_whole(const unpacker *format, blocks from, strip *out, prefetcher *ahead) {
    const sub_blocks subs = format->subs(from);
    out->scales[0] = format->scales(from);
    widen_mins(format, &subs, out->min_pairs);
    UNROLLED for (int step = 0; step < 2 * HX_BLOCK_GROUPS; step++) {
        const int half = step / HX_BLOCK_GROUPS;
        const int group = step % HX_BLOCK_GROUPS;
        if (16 * half % format->sub_values == 0) {
            out->sub_scales[group][half] = sub_scale_of(format, &subs, group, half);
        }
        store_half(format->codes(from, group, half), group, half, out, ahead);
    }
}

INLINE void unpack_groups(const unpacker *format, blocks from, int groups, strip *out,
                          prefetcher *ahead) {
    for (int group = 0; group < groups; group++, from.offset += format->block_bytes) {
        out->scales[group] = format->scales(from);
        UNROLLED for (int half = 0; half < 2; half++) {
            store_half(format->codes(from, 0, half), group, half, out, ahead);
        }
    }
}

INLINE void unpack(const unpacker *format, const char *const rows[LANES], int64_t index, int groups,
                   strip *out, prefetcher *ahead) {
    const blocks from = {rows, .offset = index * stretch_bytes(format)};
    if (format->subs) {
        unpack_whole(format, from, out, ahead);
    } else {
        unpack_groups(format, from, groups, out, ahead);
    }
}

/* ---- Multiplying ---------------------------------------------------------------------------- */

/* Adds one group's products, times their sub-scales, to `sums`. */
INLINE void multiply_group(const unpacker *format, const panel *weights, int group,
                           const hx_input_block *const *inputs, int tokens,
                           ints sums[TOKENS][VECTORS]) {
    const int chain = chain_length(format);
    shorts partial[TOKENS][VECTORS];
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            const words input = splat_word(inputs[t]->codes + group * HX_GROUP + quad * 4);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const strip *own = &weights->strips[v];
                const shorts pairs = multiply_quad(format, own->codes[group][quad], input);
                partial[t][v] = pinned(quad % chain == 0 ? pairs : partial[t][v] + pairs);
                if ((quad + 1) % chain == 0) {
                    const int half = quad * 4 / format->sub_values;
                    sums[t][v] +=
                        multiply_shorts(partial[t][v], format->subs ? own->sub_scales[group][half]
                                                                    : (shorts){0} + 1);
                }
            }
        }
    }
}

INLINE void multiply_whole(const unpacker *format, const panel *weights,
                           const hx_input_block *const *inputs, int tokens, float *results,
                           prefetcher *ahead) {
    ints sums[TOKENS][VECTORS] = {0};
    ROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
        prefetch_next(ahead);
        multiply_group(format, weights, group, inputs, tokens, sums);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            const strip *own = &weights->strips[v];
            float *total = results + t * HX_TILE_ROWS + v * LANES;
            store(total, add_whole_block(format, load(total), sums[t][v], own->min_pairs,
                                         own->scales, inputs[t]));
        }
    }
}

INLINE void multiply_groups(const unpacker *format, const panel *weights, int groups,
                            const hx_input_block *const *inputs, int tokens, float *results,
                            prefetcher *ahead) {
    ROLLED for (int group = 0; group < groups; group++) {
        prefetch_next(ahead);
        ints sums[TOKENS][VECTORS] = {0};
        multiply_group(format, weights, group, inputs, tokens, sums);
        UNROLLED for (int t = 0; t < tokens; t++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                float *total = results + t * HX_TILE_ROWS + v * LANES;
                store(total, add_group(format, load(total), sums[t][v],
                                       &weights->strips[v].scales[group], inputs[t], group));
            }
        }
    }
}

/* A panel, and the part of a tile that it stands for. */
typedef struct panel_place {
    const hx_tile *tile;
    const panel *weights;
    int64_t row;
    int64_t index; /* of the input block */
} panel_place;

INLINE void multiply_tokens(const unpacker *format, const panel_place *place, int64_t first,
                            int tokens, prefetcher *ahead) {
    const hx_tile *tile = place->tile;
    const hx_input_block *inputs[TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++) {
        inputs[t] = (const hx_input_block *)tile->inputs[first + t] + place->index;
        /* The next tokens' inputs lie scattered, often beyond the second-level cache. */
        const hx_input_block *later = tile->inputs[hx_min(first + TOKENS + t, tile->tokens - 1)];
        prefetch((const char *)(later + place->index), sizeof *later);
    }
    float *results = (float *)(tile->results + first) + place->row;
    if (format->subs) {
        multiply_whole(format, place->weights, inputs, tokens, results, ahead);
    } else {
        multiply_groups(format, place->weights, groups_in(tile, place->index), inputs, tokens,
                        results, ahead);
    }
}

INLINE void multiply(const unpacker *format, const panel_place *place, prefetcher *ahead) {
    const int64_t tokens = place->tile->tokens;
    int64_t first = 0;
    for (; first + TOKENS <= tokens; first += TOKENS) {
        multiply_tokens(format, place, first, TOKENS, ahead);
    }
    ROLLED for (; first < tokens; first++) {
        multiply_tokens(format, place, first, 1, ahead);
    }
}

/* ---- Tiles ---------------------------------------------------------------------------------- */

typedef void unpack_function(const char *const rows[LANES], int64_t index, int groups, strip *out,
                             prefetcher *ahead);
typedef void multiply_function(const panel_place *place, prefetcher *ahead);

static void run_panels(const hx_tile *tile, unpack_function *unpack_strip,
                       multiply_function *multiply_panel) {
    const int64_t passes = tile->tokens / TOKENS + tile->tokens % TOKENS;
    const int64_t prefetches =
        tile->columns / HX_GROUP * (VECTORS * 2 * PREFETCHES_PER_HALF + passes);
    prefetcher ahead = {.step = hx_ceil_div(PANEL_ROWS * tile->row_bytes, prefetches)};
    memset(tile->results, 0, (size_t)tile->tokens * sizeof *tile->results);
    for (int64_t row = 0; row < tile->rows; row += PANEL_ROWS) {
        const char *rows[PANEL_ROWS];
        for (int i = 0; i < PANEL_ROWS; i++) {
            rows[i] = row_or_last(tile, row + i);
        }
        ahead.next = rows_ahead(tile, row, PANEL_ROWS);
        for (int64_t index = 0; index * HX_MAX_BLOCK_VALUES < tile->columns; index++) {
            panel weights;
            for (int v = 0; v < VECTORS; v++) {
                unpack_strip(rows + v * LANES, index, groups_in(tile, index), &weights.strips[v],
                             &ahead);
            }
            multiply_panel(&(panel_place){tile, &weights, row, index}, &ahead);
        }
    }
}

#define NOT_INLINED static __attribute__((noinline))
#define DEFINE_PANEL(NAME, name, block_values)                                                     \
    NOT_INLINED void unpack_##name(const char *const rows[LANES], int64_t index, int groups,       \
                                   strip *restrict out, prefetcher *restrict ahead) {              \
        unpack(&UNPACK_##name, rows, index, groups, out, ahead);                                   \
    }                                                                                              \
    NOT_INLINED void multiply_##name(const panel_place *place, prefetcher *restrict ahead) {       \
        multiply(&UNPACK_##name, place, ahead);                                                    \
    }                                                                                              \
    static void panel_##name(const hx_tile *tile) {                                                \
        run_panels(tile, unpack_##name, multiply_##name);                                          \
    }
HX_QUANTIZED_FORMATS(DEFINE_PANEL)

void TIER(fill_panel)(hx_cpu_table *table) {
#define FILL_PANEL(NAME, name, block_values) table->matmul[HX_##NAME] = panel_##name;
    HX_QUANTIZED_FORMATS(FILL_PANEL)
}
