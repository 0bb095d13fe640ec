/* Quantized weights times several tokens. 256 columns of a few rows are unpacked into a panel that
 * stays in the first-level cache, where a vector holds four codes from each of eight rows. */
#include "kernel/cpu/avx2/integers.h"

enum {
    VECTORS = 2, /* of rows */
    TOKENS = 4,  /* that share each load from the panel */
    PANEL_ROWS = VECTORS * LANES,
    QUADS = HX_GROUP / 4,
    PREFETCHES_PER_UNPACK = 4,
};

typedef struct panel {
    __m256i codes[HX_BLOCK_GROUPS][QUADS][VECTORS];
    __m256i sub_scales[HX_BLOCK_GROUPS][2][VECTORS]; /* by half of a group; twice in each lane */
    __m256i sub_mins[HX_BLOCK_GROUPS][VECTORS];      /* in pairs, ordered like the input's sums */
    block_scales scales[HX_BLOCK_GROUPS][VECTORS];   /* by block */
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

INLINE void unpack_subs(const unpacker *format, const char *const rows[LANES], int64_t offset,
                        panel *out, int vector) {
    floats scales[LANES];
    floats mins[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        const sub_blocks subs = format->subs(rows[lane] + offset);
        scales[lane] = (floats)subs.scales;
        mins[lane] = (floats)subs.mins;
    }
    transpose(scales);
    transpose(mins);
    const __m256i first = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13));
    const __m256i second = _mm256_add_epi8(first, _mm256_set1_epi8(2));
    UNROLLED for (int pair = 0; pair < HX_MAX_BLOCK_VALUES / format->sub_values / 2; pair++) {
        const __m256i both = (__m256i)scales[pair];
        out->sub_scales[pair % 4 * 2][pair / 4][vector] = _mm256_shuffle_epi8(both, first);
        out->sub_scales[pair % 4 * 2 + 1][pair / 4][vector] = _mm256_shuffle_epi8(both, second);
        out->sub_mins[pair][vector] = (__m256i)mins[pair];
    }
}

INLINE void unpack_codes(const unpacker *format, const char *const rows[LANES], int64_t offset,
                         int group, panel *out, int vector, prefetcher *ahead) {
    floats quads[LANES];
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        quads[lane] = (floats)format->codes(rows[lane] + offset, group);
    }
    transpose(quads);
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        out->codes[group][quad][vector] = (__m256i)quads[quad];
    }
    UNROLLED for (int i = 0; i < PREFETCHES_PER_UNPACK; i++) {
        prefetch_next(ahead);
    }
}

INLINE void unpack(const unpacker *format, const char *const rows[PANEL_ROWS], int64_t offset,
                   int groups, panel *out, prefetcher *ahead) {
    _Pragma("GCC unroll 1") for (int vector = 0; vector < VECTORS; vector++) {
        const char *const *own = rows + vector * LANES;
        if (format->subs) {
            out->scales[0][vector] = gather_scales(format, own, offset);
            unpack_subs(format, own, offset, out, vector);
            UNROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
                unpack_codes(format, own, offset, group, out, vector, ahead);
            }
            continue;
        }
        for (int group = 0; group < groups; group++) {
            out->scales[group][vector] =
                gather_scales(format, own, offset + group * format->block_bytes);
            unpack_codes(format, own, offset, group, out, vector, ahead);
        }
    }
}

/* ---- Multiplying ---------------------------------------------------------------------------- */

/* How many quads share a sub-scale and can be summed in 16 bits: 2 * 127 * 15 * 8 < 2^15. */
INLINE int chain_length(const unpacker *format) {
    const int fitting = format->code_bits == 8 ? 1 : 128 >> format->code_bits;
    return (int)hx_min(fitting, format->sub_values / 4);
}

/* Keeps the compiler from regrouping a sum, which would take more registers than there are. */
INLINE __m256i pinned(__m256i sum) {
    __asm__ volatile("" : "+x"(sum));
    return sum;
}

/* Adds one group's products, times their sub-scales, to `sums`. */
INLINE void multiply_group(const unpacker *format, const panel *weights, int group,
                           const hx_input_block *const *inputs, int tokens,
                           __m256i sums[TOKENS][VECTORS]) {
    const int chain = chain_length(format);
    __m256i shorts[TOKENS][VECTORS];
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            const __m256i input = splat_four_bytes(inputs[t]->codes + group * HX_GROUP + quad * 4);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const __m256i pairs = multiply_bytes(format, weights->codes[group][quad][v], input);
                shorts[t][v] =
                    pinned(quad % chain == 0 ? pairs : _mm256_add_epi16(shorts[t][v], pairs));
                if ((quad + 1) % chain == 0) {
                    const __m256i scale =
                        format->subs ? weights->sub_scales[group][quad * 4 / format->sub_values][v]
                                     : _mm256_set1_epi16(1);
                    sums[t][v] =
                        _mm256_add_epi32(sums[t][v], _mm256_madd_epi16(shorts[t][v], scale));
                }
            }
        }
    }
}

INLINE __m256i multiply_mins(const unpacker *format, const panel *weights, int vector,
                             const hx_input_block *input) {
    const char *sums = format->sub_values == HX_GROUP ? (const char *)input->whole.sums
                                                      : (const char *)input->whole.half_sums;
    __m256i mins = _mm256_setzero_si256();
    UNROLLED for (int pair = 0; pair < HX_MAX_BLOCK_VALUES / format->sub_values / 2; pair++) {
        mins = _mm256_add_epi32(mins, _mm256_madd_epi16(weights->sub_mins[pair][vector],
                                                        splat_four_bytes(sums + 4 * pair)));
    }
    return mins;
}

INLINE void multiply_whole(const unpacker *format, const panel *weights,
                           const hx_input_block *const *inputs, int tokens, float *results,
                           prefetcher *ahead) {
    __m256i sums[TOKENS][VECTORS] = {0};
    _Pragma("GCC unroll 1") for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
        prefetch_next(ahead);
        multiply_group(format, weights, group, inputs, tokens, sums);
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            float *total = results + t * HX_TILE_ROWS + v * LANES;
            const __m256i mins = multiply_mins(format, weights, v, inputs[t]);
            store(total, add_whole_block(load(total), sums[t][v], mins, &weights->scales[0][v],
                                         inputs[t]));
        }
    }
}

INLINE void multiply_groups(const unpacker *format, const panel *weights, int groups,
                            const hx_input_block *const *inputs, int tokens, float *results,
                            prefetcher *ahead) {
    _Pragma("GCC unroll 1") for (int group = 0; group < groups; group++) {
        prefetch_next(ahead);
        __m256i sums[TOKENS][VECTORS] = {0};
        multiply_group(format, weights, group, inputs, tokens, sums);
        UNROLLED for (int t = 0; t < tokens; t++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                float *total = results + t * HX_TILE_ROWS + v * LANES;
                store(total, add_group(format, load(total), sums[t][v], &weights->scales[group][v],
                                       inputs[t], group));
            }
        }
    }
}

/* The panel of input block `index` and the rows from `row`, times `tokens` tokens from `first`. */
INLINE void multiply(const unpacker *format, const hx_tile *tile, const panel *weights, int64_t row,
                     int64_t index, int64_t first, int tokens, prefetcher *ahead) {
    const hx_input_block *inputs[TOKENS];
    UNROLLED for (int t = 0; t < tokens; t++) {
        inputs[t] = (const hx_input_block *)tile->inputs[first + t] + index;
    }
    float *results = (float *)(tile->results + first) + row;
    if (format->subs) {
        multiply_whole(format, weights, inputs, tokens, results, ahead);
    } else {
        multiply_groups(format, weights, groups_in(format, tile, index), inputs, tokens, results,
                        ahead);
    }
}

INLINE void run_panels(const unpacker *format, const hx_tile *tile) {
    const int64_t passes = tile->tokens / TOKENS + tile->tokens % TOKENS;
    const int64_t prefetches =
        tile->columns / HX_GROUP * (VECTORS * PREFETCHES_PER_UNPACK + passes);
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
            unpack(format, rows, index * stretch_bytes(format), groups_in(format, tile, index),
                   &weights, &ahead);
            int64_t token = 0;
            for (; token + TOKENS <= tile->tokens; token += TOKENS) {
                multiply(format, tile, &weights, row, index, token, TOKENS, &ahead);
            }
            for (; token < tile->tokens; token++) {
                multiply(format, tile, &weights, row, index, token, 1, &ahead);
            }
        }
    }
}

#define DEFINE_PANEL(NAME, name, block_values)                                                     \
    void hx_avx2_panel_##name(const hx_tile *tile) {                                               \
        run_panels(&UNPACK_##name, tile);                                                          \
    }
HX_QUANTIZED_FORMATS(DEFINE_PANEL)
