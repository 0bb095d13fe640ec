/* The AVX2 tier: the vector code, and quicker ways for one token in the most used formats. They
 * multiply codes as they lie, and move only the sums to the lanes of their rows. */
#include "kernel/cpu/vector/integers.h"

/* ---- Nibbles: 18% fewer cycles on Zen 3 ----------------------------------------------------- */

/* 16 bytes of rows i and i + 4, cut down to their low (0) or high (1) nibbles. */
INLINE words nibbles_of(blocks from, int i, int at, int which) {
    const __m256i both = _mm256_set_m128i(load_128(from.rows[i + 4] + from.offset + at),
                                          load_128(from.rows[i] + from.offset + at));
    return bits_of((words)both, 4 * which, 4, 0);
}

/* A group whose halves are those nibbles of the bytes at those places. */
INLINE shorts multiply_nibbles(blocks from, const int at[2], const int which[2],
                               const int8_t *inputs) {
    const words first = (words)_mm256_broadcastsi128_si256(load_128(inputs));
    const words second = (words)_mm256_broadcastsi128_si256(load_128(inputs + 16));
    __m256i rows[4];
    __m256i twos[2];
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = (__m256i)(multiply_bytes(nibbles_of(from, i, at[0], which[0]), first) +
                            multiply_bytes(nibbles_of(from, i, at[1], which[1]), second));
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        twos[i] = _mm256_add_epi16(_mm256_unpacklo_epi32(rows[2 * i], rows[2 * i + 1]),
                                   _mm256_unpackhi_epi32(rows[2 * i], rows[2 * i + 1]));
    }
    return (shorts)_mm256_add_epi16(_mm256_unpacklo_epi64(twos[0], twos[1]),
                                    _mm256_unpackhi_epi64(twos[0], twos[1]));
}

INLINE floats add_q4_k(const unpacker *format, floats total, blocks from,
                       const hx_input_block *input, int groups) {
    (void)groups;
    const arithmetic kind = arithmetic_of(format);
    const sub_blocks subs = format->subs(from);
    const block_scales scales = format->scales(from);
    ints products = {0};
    UNROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
        const int at = AT(q4_k, nibbles) + group / 2 * 32;
        const shorts chain =
            multiply_nibbles(from, (int[]){at, at + 16}, (int[]){group % 2, group % 2},
                             input->codes + group * HX_GROUP);
        products = (ints)pinned(
            (words)add_chain(kind, products, chain, sub_scale_of(format, &subs, group, 0)));
    }
    shorts min_pairs[HX_BLOCK_GROUPS];
    widen_mins(format, &subs, min_pairs);
    return add_whole_block(kind, total, products, min_pairs, &scales, input);
}

/* Their nibbles end the block. */
INLINE floats add_q4_0_or_1(const unpacker *format, floats total, blocks start,
                            const hx_input_block *input, int groups) {
    const arithmetic kind = arithmetic_of(format);
    const int at = format->block_bytes - 16;
    for (int group = 0; group < groups; group++) {
        const blocks from = moved_on(start, (int64_t)group * format->block_bytes);
        const shorts chain =
            multiply_nibbles(from, (int[]){at, at}, (int[]){0, 1}, input->codes + group * HX_GROUP);
        const block_scales scales = format->scales(from);
        total = add_group(kind, total, add_chain(kind, (ints){0}, chain, (words){0}), &scales,
                          input, group);
    }
    return total;
}

/* ---- Nibbles that stand for levels ---------------------------------------------------------- */

/* A group's products. Signed levels take the inputs' signs, so that the rows share the rest. */
INLINE ints multiply_levels(const unpacker *format, blocks from, int at, const int8_t *inputs) {
    const bool is_signed = format->code_bits == 8;
    __m256i rows[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        shorts halves[2];
        UNROLLED for (int half = 0; half < 2; half++) {
            const __m256i x = _mm256_broadcastsi128_si256(load_128(inputs + (half ? 16 : 0)));
            const words codes =
                look_up(is_signed ? IQ4_LEVELS : MXFP4_CODES, nibbles_of(from, i, at, half));
            halves[half] = is_signed ? multiply_bytes((words)_mm256_abs_epi8(x),
                                                      (words)_mm256_sign_epi8((__m256i)codes, x))
                                     : multiply_bytes(codes, (words)x);
        }
        const shorts ones = (shorts){0} + 1;
        const ints wide = dot_shorts(dot_shorts((ints){0}, halves[0], ones), halves[1], ones);
        rows[i] = is_signed ? (__m256i)wide : (__m256i)(halves[0] + halves[1]);
    }
    __m256i twos[2];
    UNROLLED for (int64_t i = 0; i < 2; i++) {
        const __m256i low = _mm256_unpacklo_epi32(rows[2 * i], rows[2 * i + 1]);
        const __m256i high = _mm256_unpackhi_epi32(rows[2 * i], rows[2 * i + 1]);
        twos[i] = is_signed ? _mm256_add_epi32(low, high)
                            : _mm256_madd_epi16(_mm256_add_epi16(low, high), _mm256_set1_epi16(1));
    }
    return (ints)_mm256_add_epi32(_mm256_unpacklo_epi64(twos[0], twos[1]),
                                  _mm256_unpackhi_epi64(twos[0], twos[1]));
}

INLINE floats add_small_levels(const unpacker *format, floats total, blocks start,
                               const hx_input_block *input, int groups) {
    for (int group = 0; group < groups; group++) {
        const blocks from = moved_on(start, (int64_t)group * format->block_bytes);
        const ints products = multiply_levels(format, from, format->block_bytes - 16,
                                              input->codes + group * HX_GROUP);
        const block_scales scales = format->scales(from);
        total = add_group(arithmetic_of(format), total, products, &scales, input, group);
    }
    return total;
}

INLINE floats add_iq4_xs(const unpacker *format, floats total, blocks from,
                         const hx_input_block *input, int groups) {
    (void)groups;
    const sub_blocks subs = format->subs(from);
    ints products = {0};
    UNROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
        const ints sub_scale = (ints)sub_scale_of(format, &subs, group, 0) >> 16;
        products += sub_scale * multiply_levels(format, from, AT(iq4_xs, nibbles) + 16 * group,
                                                input->codes + group * HX_GROUP);
        products = (ints)pinned((words)products);
    }
    const block_scales scales = format->scales(from);
    return add_whole_block(arithmetic_of(format), total, products, NULL, &scales, input);
}

/* ---- Q6_K: 30 cycles a block on Zen 3, against 37 ------------------------------------------- */

/* Lane i of the result is the sum of vector i. */
INLINE ints sum_each(const ints v[LANES]) {
    __m256i twos[4];
    __m256i fours[2];
    UNROLLED for (int i = 0; i < 4; i++) {
        const __m256i a = (__m256i)v[2 * i];
        const __m256i b = (__m256i)v[2 * i + 1];
        twos[i] = _mm256_add_epi32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        fours[i] = _mm256_add_epi32(_mm256_unpacklo_epi64(twos[2 * i], twos[2 * i + 1]),
                                    _mm256_unpackhi_epi64(twos[2 * i], twos[2 * i + 1]));
    }
    return (ints)_mm256_add_epi32(_mm256_blend_epi32(fours[0], fours[1], 0xf0),
                                  _mm256_permute2x128_si256(fours[0], fours[1], 0x21));
}

INLINE ints multiply_row(const unpacker *format, blocks row, const hx_input_block *input) {
    const __m256i twice =
        _mm256_broadcastsi128_si256(load_128(row.rows[0] + row.offset + AT(q6_k, sub_scales)));
    /* Those of each group's first half, then those of its second half. */
    const shorts scales = (shorts)_mm256_sllv_epi64(twice, _mm256_setr_epi64x(8, 8, 0, 0)) >> 8;
    ints sum = {0};
    UNROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
        const words inputs = (words)_mm256_load_si256((const __m256i *)input->codes + group);
        const __m256i repeat = _mm256_set1_epi16((int16_t)(0x0100 + 0x0202 * group));
        sum = dot_shorts(sum, multiply_bytes(format->codes(row, group, 0).quads[0], inputs),
                         (shorts)_mm256_shuffle_epi8((__m256i)scales, repeat));
    }
    return sum;
}

INLINE floats add_q6_k(const unpacker *format, floats total, blocks from,
                       const hx_input_block *input, int groups) {
    (void)groups;
    ints products[LANES];
    ROLLED for (int lane = 0; lane < LANES; lane++) {
        const blocks row = {from.rows + lane, from.offset, .along_row = true};
        products[lane] = multiply_row(format, row, input);
    }
    const sub_blocks subs = format->subs(from);
    const block_scales scales = format->scales(from);
    shorts min_pairs[HX_BLOCK_GROUPS];
    widen_mins(format, &subs, min_pairs);
    return add_whole_block(arithmetic_of(format), total, sum_each(products), min_pairs, &scales,
                           input);
}

/* ---- Q8_0: 17% fewer cycles on Zen 3 -------------------------------------------------------- */

INLINE floats add_q8_0(const unpacker *format, floats total, blocks start,
                       const hx_input_block *input, int groups) {
    for (int group = 0; group < groups; group++) {
        const blocks from = moved_on(start, (int64_t)group * format->block_bytes);
        const words inputs = (words)_mm256_load_si256((const __m256i *)input->codes + group);
        ints products[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            const blocks row = {from.rows + lane, from.offset, .along_row = true};
            const words codes = read_at(row, AT(q8_0, codes)).quads[0];
            products[lane] =
                dot_shorts((ints){0}, multiply_signed_bytes(codes, inputs), (shorts){0} + 1);
        }
        const block_scales scales = format->scales(from);
        total = add_group(arithmetic_of(format), total, sum_each(products), &scales, input, group);
    }
    return total;
}

/* ---- The table ------------------------------------------------------------------------------ */

#define SPECIAL_CASES(X)                                                                           \
    X(Q4_0, q4_0, add_q4_0_or_1)                                                                   \
    X(Q4_1, q4_1, add_q4_0_or_1)                                                                   \
    X(Q8_0, q8_0, add_q8_0)                                                                        \
    X(MXFP4, mxfp4, add_small_levels)                                                              \
    X(IQ4_NL, iq4_nl, add_small_levels)                                                            \
    X(IQ4_XS, iq4_xs, add_iq4_xs)                                                                  \
    X(Q4_K, q4_k, add_q4_k)                                                                        \
    X(Q6_K, q6_k, add_q6_k)

#define DEFINE_STREAM(NAME, name, add_stretch)                                                     \
    static void stream_##name(const hx_tile *tile) {                                               \
        stream(&UNPACK_##name, tile, add_stretch);                                                 \
    }
SPECIAL_CASES(DEFINE_STREAM)

void hx_avx2_fill(hx_cpu_table *table) {
    fill_from_vector_code(table);
#define FILL_STREAM(NAME, name, add_stretch) table->matmul_one_token[HX_##NAME] = stream_##name;
    SPECIAL_CASES(FILL_STREAM)
}
