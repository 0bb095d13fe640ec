/* What the two kernels for quantized weights share. Both give each row of weights a lane, reach the
 * same exact integer sums, and finish them here: so they give the same bits. */
#ifndef HX_KERNEL_CPU_VECTOR_INTEGERS_H
#define HX_KERNEL_CPU_VECTOR_INTEGERS_H

#include "kernel/cpu/vector/unpack.h"

/* The bytes of a row that meet one hx_input_block. */
INLINE int stretch_bytes(const unpacker *format) {
    return format->subs ? format->block_bytes : format->block_bytes * HX_BLOCK_GROUPS;
}

/* How many groups of a row the input block with this index covers. */
INLINE int groups_in(const hx_tile *tile, int64_t index) {
    return (int)hx_min(tile->columns / HX_GROUP - index * HX_BLOCK_GROUPS, HX_BLOCK_GROUPS);
}

/* How many quads share a sub-scale and can be summed in 16 bits: 8 * 2 * 15 * 127 < 2^15. */
INLINE int chain_length(const unpacker *format) {
    const int fitting = format->code_bits == 8 ? 1 : 128 >> format->code_bits;
    return (int)hx_min(fitting, format->sub_values / 4);
}

INLINE words splat_word(const void *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return (words){0} + word;
}

INLINE shorts multiply_quad(const unpacker *format, words codes, words inputs) {
    return format->code_bits == 8 ? multiply_signed_bytes(codes, inputs)
                                  : multiply_bytes(codes, inputs);
}

/* Twice in each lane. */
INLINE shorts sub_scale_of(const unpacker *format, const sub_blocks *subs, int group, int half) {
    const int sub = format->sub_values == HX_GROUP ? group : 2 * group + half;
    return pick_bytes(subs->scales.quads[sub / 4], sub % 4, sub % 4, format->signed_subs);
}

INLINE int min_pairs_of(const unpacker *format) {
    return format->sub_values == HX_GROUP ? HX_BLOCK_GROUPS / 2 : HX_BLOCK_GROUPS;
}

INLINE void widen_mins(const unpacker *format, const sub_blocks *subs, shorts *pairs) {
    const int count = min_pairs_of(format);
    UNROLLED for (int pair = 0; pair < count; pair++) {
        pairs[pair] = pick_bytes(subs->mins.quads[pair / 2], pair % 2 * 2, pair % 2 * 2 + 1,
                                 format->signed_subs);
    }
}

/* Adds a block of 256 to the total, given its products times their sub-scales. */
INLINE floats add_whole_block(const unpacker *format, floats total, ints products,
                              const shorts *min_pairs, const block_scales *scales,
                              const hx_input_block *input) {
    const int16_t *sums =
        format->sub_values == HX_GROUP ? input->whole.sums : input->whole.half_sums;
    const int count = min_pairs_of(format);
    ints mins = {0};
    UNROLLED for (int pair = 0; pair < count; pair++) {
        mins += multiply_shorts(min_pairs[pair], (shorts)splat_word(sums + 2 * pair));
    }
    const floats sum = multiply_add(__builtin_convertvector(products, floats), scales->scale,
                                    __builtin_convertvector(mins, floats) * scales->min_scale);
    return multiply_add(sum, splat(input->whole.scale), total);
}

/* Adds a block of 32. */
INLINE floats add_group(const unpacker *format, floats total, ints products,
                        const block_scales *scales, const hx_input_block *input, int group) {
    total = multiply_add(__builtin_convertvector(products, floats),
                         scales->scale * input->grouped.scales[group], total);
    return format->code_bits == 8
               ? total
               : multiply_add(scales->min_scale, splat(input->grouped.sums[group]), total);
}

/* ---- One token ------------------------------------------------------------------------------ */

/* Prefetches the stretch `lead` bytes on, for one of several shares of the lanes. */
INLINE void prefetch_lanes(const unpacker *format, blocks from, int64_t lead, int share,
                           int shares) {
    const int end = LANES * (share + 1) / shares;
    UNROLLED for (int lane = LANES * share / shares; lane < end; lane++) {
        prefetch(from.rows[lane] + from.offset + lead, stretch_bytes(format));
    }
}

/* Adds the product of one input block and its stretch of LANES rows to their totals. */
typedef floats stretch_function(const unpacker *format, floats total, blocks from,
                                const hx_input_block *input, int64_t lead, int groups);

/* Each lane works through its own run of neighbouring rows. A core draws half as much again from
 * memory through several long streams as through one. */
INLINE void stream(const unpacker *format, const hx_tile *tile, stretch_function *add_stretch) {
    enum { LEAD_BYTES = 800 };
    const hx_input_block *input = tile->inputs[0];
    const int64_t run = hx_ceil_div(tile->rows, LANES);
    const int64_t lead_rows = hx_min(hx_ceil_div(LEAD_BYTES, tile->row_bytes), run);
    const int64_t to_upcoming = (intptr_t)tile->upcoming - (intptr_t)tile->weights;
    for (int64_t step = 0; step < run; step++) {
        const char *rows[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            rows[lane] = row_or_last(tile, lane * run + step);
        }
        const int64_t lead = step + lead_rows < run
                                 ? lead_rows * tile->row_bytes
                                 : to_upcoming + (lead_rows - run) * tile->row_bytes;
        floats total = {0};
        for (int64_t index = 0; index * HX_MAX_BLOCK_VALUES < tile->columns; index++) {
            const blocks from = {rows, .offset = index * stretch_bytes(format)};
            total = add_stretch(format, total, from, input + index, lead, groups_in(tile, index));
        }
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            tile->results[0][lane * run + step] = total[lane];
        }
    }
}

#endif
