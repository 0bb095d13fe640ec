/* What the kernels for quantized weights share. All give each row of weights a lane, reach the
 * same exact integer sums, and finish them here: so they give the same bits. */
#ifndef HX_KERNEL_CPU_VECTOR_INTEGERS_H
#define HX_KERNEL_CPU_VECTOR_INTEGERS_H

#include "kernel/cpu/vector/unpack.h"

/* Of a block of 32 or 64. */
INLINE int small_block_groups(const unpacker *format) {
    return format->two_groups ? 2 : 1;
}

/* The bytes of a row that meet one hx_input_block. */
INLINE int stretch_bytes(const unpacker *format) {
    return format->subs ? format->block_bytes
                        : format->block_bytes * HX_BLOCK_GROUPS / small_block_groups(format);
}

/* How many groups of a row the input block with this index covers. */
INLINE int groups_in(const hx_tile *tile, int64_t index) {
    return (int)hx_min(tile->columns / HX_GROUP - index * HX_BLOCK_GROUPS, HX_BLOCK_GROUPS);
}

/* ---- Arithmetic ----------------------------------------------------------------------------- */

/* All that the products depend on, so that formats can share their code. */
typedef struct arithmetic {
    bool whole; /* blocks of 256, with sub-scales */
    int sub_values;
    int code_bits; /* an upper limit; 8 means signed codes, and no second term */
    bool folds;
} arithmetic;

/* Small blocks in which each half of a group has a sub-scale. */
INLINE bool is_halved(arithmetic kind) {
    return !kind.whole && kind.sub_values == HX_HALVED_SPAN;
}

/* Where the tier's dot product wants unsigned codes, signed ones are centred on 128. */
INLINE bool is_recentred(const unpacker *format) {
    return UNSIGNED_DOT && format->code_bits == 8;
}

#if HAS_DOT

/* Quads are summed in 32 bits, so the size of the codes does not matter. */
typedef ints partial_sums;
#define FOR_CODE_BITS(X, ...) X(__VA_ARGS__, 7, 0) X(__VA_ARGS__, 8, 0)
#define FOR_FOLDING(X) X(1, 16, 7, 1)

INLINE int code_bits_of(const unpacker *format) {
    return format->code_bits == 8 && !is_recentred(format) ? 8 : 7;
}

INLINE int chain_length(arithmetic kind) {
    return kind.sub_values / 4;
}

INLINE partial_sums add_quad(arithmetic kind, partial_sums sum, words codes, words inputs) {
    (void)kind;
    return dot_bytes(sum, codes, inputs);
}

INLINE words widen_sub_scale(words bytes, int place, bool may_be_negative) {
    (void)may_be_negative;
    return (words)((ints)(bytes << (24 - 8 * place)) >> 24);
}

INLINE words widen_half(words pair, int half) {
    return half ? pair >> 16 : pair & 0xffff;
}

INLINE ints add_chain(arithmetic kind, ints sum, partial_sums chain, words sub_scale) {
    return sum + (kind.whole || is_halved(kind) ? chain * (ints)sub_scale : chain);
}

#else

/* Quads are summed in 16 bits, for as long as they fit: 8 * 2 * 15 * 127 < 2^15. */
typedef shorts partial_sums;
#define FOR_CODE_BITS(X, ...)                                                                      \
    X(__VA_ARGS__, 4, 0)                                                                           \
    X(__VA_ARGS__, 5, 0) X(__VA_ARGS__, 6, 0) X(__VA_ARGS__, 7, 0) X(__VA_ARGS__, 8, 0)
#define FOR_FOLDING(X) X(1, 16, 6, 1)

INLINE int code_bits_of(const unpacker *format) {
    return (int)hx_max(format->code_bits, format->sub_values == HX_GROUP ? 4 : 5);
}

INLINE int chain_length(arithmetic kind) {
    return kind.code_bits == 8 ? 1 : 128 >> kind.code_bits;
}

INLINE partial_sums add_quad(arithmetic kind, partial_sums sum, words codes, words inputs) {
    return sum + (kind.code_bits == 8 ? multiply_signed_bytes(codes, inputs)
                                      : multiply_bytes(codes, inputs));
}

INLINE words widen_sub_scale(words bytes, int place, bool may_be_negative) {
    return (words)pick_bytes(bytes, place, place, may_be_negative);
}

INLINE words widen_half(words pair, int half) {
    return half ? pair >> 16 | (pair & 0xffff0000U) : pair << 16 | (pair & 0xffff);
}

INLINE ints add_chain(arithmetic kind, ints sum, partial_sums chain, words sub_scale) {
    return dot_shorts(sum, chain,
                      kind.whole || is_halved(kind) ? (shorts)sub_scale : (shorts){0} + 1);
}

#endif

/* X(whole, sub_values, code_bits, folds) for every result of arithmetic_of. */
#define FOR_ARITHMETICS(X)                                                                         \
    FOR_CODE_BITS(X, 0, 16)                                                                        \
    FOR_CODE_BITS(X, 0, 32) FOR_CODE_BITS(X, 1, 16) FOR_CODE_BITS(X, 1, 32) FOR_FOLDING(X)

INLINE arithmetic arithmetic_of(const unpacker *format) {
    return (arithmetic){format->subs != NULL, format->sub_values, code_bits_of(format),
                        format->folds};
}

/* ---- A block, as the products want it ------------------------------------------------------- */

INLINE sixteen codes_of(const unpacker *format, blocks from, int group, int half) {
    sixteen codes = format->codes(from, group, half);
    UNROLLED for (int i = 0; i < 4; i++) {
        codes.quads[i] ^= is_recentred(format) ? 128U * EACH_BYTE : 0;
    }
    return codes;
}

INLINE block_scales scales_of(const unpacker *format, blocks from) {
    const block_scales scales = format->scales(from);
    return is_recentred(format) ? centred(scales.scale, 128) : scales;
}

/* These two are for small blocks. */
INLINE block_scales group_scales_of(const unpacker *format, blocks from, int group) {
    return format->group_scales ? format->group_scales(from, group) : scales_of(format, from);
}

INLINE words half_scale_of(const unpacker *format, const block_scales *scales, int half) {
    return format->group_scales ? widen_half((words)scales->min_scale, half) : (words){0};
}

INLINE words sub_scale_of(const unpacker *format, const sub_blocks *subs, int group, int half) {
    const int sub = format->sub_values == HX_GROUP ? group : 2 * group + half;
    return widen_sub_scale(subs->scales.quads[sub / 4], sub % 4, format->signed_subs);
}

INLINE int min_pairs_of(arithmetic kind) {
    return kind.code_bits == 8 ? 0 : HX_MAX_BLOCK_VALUES / kind.sub_values / 2;
}

INLINE void widen_mins(const unpacker *format, const sub_blocks *subs, shorts *pairs) {
    const sixteen *mins = is_recentred(format) ? &subs->scales : &subs->mins;
    const int count = min_pairs_of(arithmetic_of(format));
    UNROLLED for (int pair = 0; pair < count; pair++) {
        pairs[pair] =
            pick_bytes(mins->quads[pair / 2], pair % 2 * 2, pair % 2 * 2 + 1, format->signed_subs);
        pairs[pair] = format->folds ? pairs[pair] * -FOLDED_CENTRE : pairs[pair];
    }
}

/* ---- From integers to floats ---------------------------------------------------------------- */

INLINE floats add_folded_block(floats total, ints products, floats scale,
                               const hx_input_block *input) {
    return multiply_add(__builtin_convertvector(products, floats) * scale,
                        splat(input->whole.scale), total);
}

/* Adds a block of 256 to the total, given its products times their sub-scales. */
INLINE floats add_whole_block(arithmetic kind, floats total, ints products, const shorts *min_pairs,
                              const block_scales *scales, const hx_input_block *input) {
    const int16_t *sums = kind.sub_values == HX_GROUP ? input->whole.sums : input->whole.half_sums;
    const int count = min_pairs_of(kind);
    ints mins = {0};
    UNROLLED for (int pair = 0; pair < count; pair++) {
        mins = dot_shorts(mins, min_pairs[pair], (shorts)splat_word(sums + 2 * pair));
    }
    if (kind.folds) {
        return add_folded_block(total, products + mins, scales->scale, input);
    }
    const floats second =
        count > 0 ? __builtin_convertvector(mins, floats) * scales->min_scale : splat(0);
    const floats sum =
        multiply_add(__builtin_convertvector(products, floats), scales->scale, second);
    return multiply_add(sum, splat(input->whole.scale), total);
}

/* Adds a block of 32. */
INLINE floats add_group(arithmetic kind, floats total, ints products, const block_scales *scales,
                        const hx_input_block *input, int group) {
    if (is_halved(kind)) {
        const shorts offsets = (shorts)splat_word(input->halved.offsets + 2 * group);
        products = dot_shorts(products, (shorts)scales->min_scale, offsets);
        return multiply_add(__builtin_convertvector(products, floats),
                            scales->scale * input->halved.scales[group], total);
    }
    total = multiply_add(__builtin_convertvector(products, floats),
                         scales->scale * input->grouped.scales[group], total);
    return kind.code_bits == 8
               ? total
               : multiply_add(scales->min_scale, splat(input->grouped.sums[group]), total);
}

/* ---- Streams -------------------------------------------------------------------------------- */

/* On Zen 3, prefetching a whole row ahead is a fifth slower, and in small pages so is leaving it to
 * the processor. */
enum { LEAD_BYTES = 384 };

INLINE void prefetch_lanes(const unpacker *format, blocks from) {
    const int bytes = stretch_bytes(format);
    UNROLLED for (int at = 0; at < bytes; at += HX_CACHE_LINE) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            __builtin_prefetch(from.rows[lane] + from.offset + LEAD_BYTES + at);
        }
    }
}

/* For a kernel that spreads the prefetching over its work. */
INLINE void prefetch_lane(const unpacker *format, blocks from, int lane) {
    prefetch(from.rows[lane] + from.offset + LEAD_BYTES, stretch_bytes(format));
}

/* Adds the product of one input block and its stretch of LANES rows to their totals, and
 * prefetches a later stretch. */
typedef floats stretch_function(const unpacker *format, floats total, blocks from,
                                const hx_input_block *input, int groups);

/* Avoids cache-set conflicts, which runs that lie a power of two apart would have. */
INLINE int64_t run_length(const hx_tile *tile) {
    const int64_t run = hx_ceil_div(tile->rows, LANES);
    return run + (run >= 16 && run * tile->row_bytes % 1024 == 0);
}

/* The start of each lane's run, which no earlier stretch prefetches. That of the next tile goes to
 * the second-level cache. */
INLINE void prefetch_runs(const char *weights, int64_t run_bytes, bool is_next) {
    ROLLED for (int at = 0; at < LEAD_BYTES; at += HX_CACHE_LINE) {
        ROLLED for (int lane = 0; lane < LANES; lane++) {
            if (is_next) {
                __builtin_prefetch(weights + lane * run_bytes + at, 0, 2);
            } else {
                __builtin_prefetch(weights + lane * run_bytes + at);
            }
        }
    }
}

/* Each lane works through its own run of neighbouring rows. A core gets 1.5 times the memory
 * bandwidth through several long streams as through one. */
INLINE void stream(const unpacker *format, const hx_tile *tile, stretch_function *add_stretch) {
    const hx_input_block *input = tile->inputs[0];
    const int64_t run = run_length(tile);
    prefetch_runs(tile->weights, run * tile->row_bytes, false);
    for (int64_t step = 0; step < run; step++) {
        const char *rows[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            rows[lane] = row_or_last(tile, lane * run + step);
        }
        if (step == run - 1) {
            prefetch_runs(tile->upcoming, run * tile->row_bytes, true);
        }
        floats total = {0};
        for (int64_t index = 0; index * HX_MAX_BLOCK_VALUES < tile->columns; index++) {
            const blocks from = {rows, .offset = index * stretch_bytes(format)};
            total = add_stretch(format, total, from, input + index, groups_in(tile, index));
        }
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            tile->results[lane * run + step] = total[lane];
        }
    }
}

#endif
