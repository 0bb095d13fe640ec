/* Quantized weights times a few tokens, as in a step with drafts. Memory is still the limit, so the
 * weights are read in long streams, as for one token. Each strip is unpacked once for all tokens.
 */
#include "kernel/cpu/vector/strip.h"

enum { TOKENS = 4 }; /* that share each load from the strip */

/* One strip, and what it meets. */
typedef struct stretch {
    const strip *weights;
    const void *const *inputs;
    int64_t index; /* of the input block */
    int groups;
} stretch;

typedef void multiply_function(const stretch *place, int64_t tokens, floats *restrict totals);

INLINE void multiply_group(arithmetic kind, const strip *weights, int group,
                           const hx_input_block *const *inputs, int tokens, ints sums[TOKENS]) {
    const int chain = chain_length(kind);
    partial_sums partial[TOKENS];
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        const words codes = pinned(weights->codes[group][quad]);
        UNROLLED for (int t = 0; t < tokens; t++) {
            const partial_sums before = quad % chain == 0 ? (partial_sums){0} : partial[t];
            const words input = splat_word(inputs[t]->codes + group * HX_GROUP + quad * 4);
            partial[t] = (partial_sums)pinned((words)add_quad(kind, before, codes, input));
            if ((quad + 1) % chain == 0) {
                sums[t] = add_chain(kind, sums[t], partial[t],
                                    weights->sub_scales[group][quad * 4 / kind.sub_values]);
            }
        }
    }
}

INLINE void multiply_tokens(arithmetic kind, const stretch *place, int64_t first, int tokens,
                            floats *restrict totals) {
    const strip *weights = place->weights;
    const hx_input_block *inputs[TOKENS];
    floats own[TOKENS];
    ints sums[TOKENS] = {0};
    UNROLLED for (int t = 0; t < tokens; t++) {
        inputs[t] = (const hx_input_block *)place->inputs[first + t] + place->index;
        own[t] = totals[first + t];
    }
    const int groups = kind.whole ? HX_BLOCK_GROUPS : place->groups;
    ROLLED for (int group = 0; group < groups; group++) {
        multiply_group(kind, weights, group, inputs, tokens, sums);
        if (kind.whole) {
            continue;
        }
        UNROLLED for (int t = 0; t < tokens; t++) {
            own[t] = add_group(kind, own[t], sums[t], &weights->scales[group], inputs[t], group);
            sums[t] = (ints){0};
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) {
        totals[first + t] = kind.whole ? add_whole_block(kind, own[t], sums[t], weights->min_pairs,
                                                         weights->scales, inputs[t])
                                       : own[t];
    }
}

/* Five go as three and two, since one alone would wait for its own sums. */
INLINE void multiply(arithmetic kind, const stretch *place, int64_t tokens,
                     floats *restrict totals) {
    ROLLED for (int64_t first = 0, count = 0; first < tokens; first += count) {
        count = tokens - first == TOKENS + 1 ? TOKENS - 1 : hx_min(tokens - first, TOKENS);
        if (count == 2) {
            multiply_tokens(kind, place, first, 2, totals);
        } else if (count == 3) {
            multiply_tokens(kind, place, first, 3, totals);
        } else {
            multiply_tokens(kind, place, first, TOKENS, totals);
        }
    }
}

INLINE void run_tile(const unpacker *format, const hx_tile *tile, unpack_function *unpack_strip,
                     multiply_function *multiply_strip) {
    const int64_t run = run_length(tile);
    prefetcher idle = {tile->weights, 0};
    for (int64_t step = 0; step < run; step++) {
        const char *rows[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            rows[lane] = row_or_last(tile, lane * run + step);
        }
        floats totals[HX_FEW_TOKENS];
        for (int64_t token = 0; token < tile->tokens; token++) {
            totals[token] = (floats){0};
        }
        for (int64_t index = 0; index * HX_MAX_BLOCK_VALUES < tile->columns; index++) {
            strip weights;
            const stretch place = {&weights, tile->inputs, index, groups_in(tile, index)};
            prefetch_lanes(format, (blocks){rows, .offset = index * stretch_bytes(format)});
            unpack_strip(rows, index, place.groups, &weights, &idle);
            multiply_strip(&place, tile->tokens, totals);
        }
        for (int64_t token = 0; token < tile->tokens; token++) {
            for (int64_t lane = 0, row = step; row < tile->rows; lane++, row += run) {
                tile->results[token * HX_TALL_TILE_ROWS + row] = totals[token][lane];
            }
        }
    }
}

#define SPECIALIZATION(whole, sub_values, code_bits, folds)                                        \
    static __attribute__((noinline)) void multiply_##whole##_##sub_values##_##code_bits##_##folds( \
        const stretch *place, int64_t tokens, floats *restrict totals) {                           \
        multiply((arithmetic){whole, sub_values, code_bits, folds}, place, tokens, totals);        \
    }
FOR_ARITHMETICS(SPECIALIZATION)

#define DEFINE_FEW(NAME, name, block_values)                                                       \
    static void few_##name(const hx_tile *tile) {                                                  \
        const arithmetic kind = arithmetic_of(&UNPACK_##name);                                     \
        run_tile(&UNPACK_##name, tile, TIER(unpack_##name), FOR_ARITHMETICS(SELECTION) NULL);      \
    }
HX_QUANTIZED_FORMATS(DEFINE_FEW)

void TIER(fill_few)(hx_cpu_table *table) {
#define FILL_FEW(NAME, name, block_values) table->matmul_few_tokens[HX_##NAME] = few_##name;
    HX_QUANTIZED_FORMATS(FILL_FEW)
}
