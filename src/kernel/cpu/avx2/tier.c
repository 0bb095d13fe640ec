/* The AVX2 tier: the vector code, and quicker ways for one token in the most used formats. They
 * multiply codes as they lie, and move only the sums to the lanes of their rows. */
#include "kernel/cpu/vector/integers.h"

/* ---- Nibbles: 18% fewer cycles on Zen 3 ----------------------------------------------------- */

/* 16 bytes of rows i and i + 4. */
INLINE words two_rows(blocks from, int i, int at) {
    return (words)_mm256_set_m128i(load_128(from.rows[i + 4] + from.offset + at),
                                   load_128(from.rows[i] + from.offset + at));
}

/* Their low (0) or high (1) nibbles. */
INLINE words nibbles_of(blocks from, int i, int at, int which) {
    return bits_of(two_rows(from, i, at), 4 * which, 4, 0);
}

/* Two steps of a transposing sum, within each half of a vector. */
INLINE shorts sum_twos(shorts a, shorts b) {
    return (shorts)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b) +
           (shorts)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
}

INLINE shorts join_twos(shorts a, shorts b) {
    return (shorts)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b) +
           (shorts)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b);
}

/* In each half of the result, word i is the sum of that half's words in vector i. */
INLINE shorts sum_fours(const shorts v[4]) {
    return join_twos(sum_twos(v[0], v[1]), sum_twos(v[2], v[3]));
}

INLINE words twice(const int8_t *inputs) {
    return (words)_mm256_broadcastsi128_si256(load_128(inputs));
}

/* The two groups that share 32 bytes of Q4_K. */
INLINE void multiply_pair(blocks from, int at, const int8_t *inputs, shorts chains[2]) {
    const words x[4] = {twice(inputs), twice(inputs + 16), twice(inputs + 32), twice(inputs + 48)};
    shorts rows[2][4];
    UNROLLED for (int i = 0; i < 4; i++) {
        const words first = pinned(two_rows(from, i, at));
        const words second = pinned(two_rows(from, i, at + 16));
        UNROLLED for (int own = 0; own < 2; own++) {
            rows[own][i] = multiply_bytes(bits_of(first, 4 * own, 4, 0), x[2 * own]) +
                           multiply_bytes(bits_of(second, 4 * own, 4, 0), x[2 * own + 1]);
        }
        if (i % 2 == 1) {
            rows[0][i] = (shorts)pinned((words)sum_twos(rows[0][i - 1], rows[0][i]));
            rows[1][i] = (shorts)pinned((words)sum_twos(rows[1][i - 1], rows[1][i]));
        }
    }
    UNROLLED for (int own = 0; own < 2; own++) {
        chains[own] = join_twos(rows[own][1], rows[own][3]);
    }
}

INLINE floats add_q4_k(const unpacker *format, floats total, blocks from,
                       const hx_input_block *input, int groups) {
    (void)groups;
    const arithmetic kind = arithmetic_of(format);
    const sub_blocks subs = format->subs(from);
    const block_scales scales = format->scales(from);
    shorts min_pairs[HX_BLOCK_GROUPS];
    widen_mins(format, &subs, min_pairs);
    ints products = {0};
    UNROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group += 2) {
        shorts chains[2];
        prefetch_lane(format, from, group);
        prefetch_lane(format, from, group + 1);
        multiply_pair(from, AT(q4_k, nibbles) + 16 * group, input->codes + group * HX_GROUP,
                      chains);
        UNROLLED for (int own = 0; own < 2; own++) {
            products =
                add_chain(kind, products, chains[own], sub_scale_of(format, &subs, group + own, 0));
        }
        products = (ints)pinned((words)products);
    }
    return add_whole_block(kind, total, products, min_pairs, &scales, input);
}

/* A group whose halves are the low and high nibbles of 16 bytes. */
INLINE shorts multiply_nibbles(blocks from, int at, const int8_t *inputs) {
    shorts rows[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = multiply_bytes(nibbles_of(from, i, at, 0), twice(inputs)) +
                  multiply_bytes(nibbles_of(from, i, at, 1), twice(inputs + 16));
    }
    return sum_fours(rows);
}

/* Their nibbles end the block. */
INLINE floats add_q4_0_or_1(const unpacker *format, floats total, blocks start,
                            const hx_input_block *input, int groups) {
    prefetch_lanes(format, start);
    const arithmetic kind = arithmetic_of(format);
    const int at = format->block_bytes - 16;
    for (int group = 0; group < groups; group++) {
        const blocks from = moved_on(start, (int64_t)group * format->block_bytes);
        const shorts chain = multiply_nibbles(from, at, input->codes + group * HX_GROUP);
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
    prefetch_lanes(format, start);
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
    prefetch_lanes(format, from);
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

/* ---- Q6_K: 25 cycles a block on Zen 3, against 37 ------------------------------------------- */

/* The sum of the halves of one vector, then that of another. */
INLINE ints sum_halves(__m256i a, __m256i b) {
    return (ints)_mm256_add_epi32(_mm256_blend_epi32(a, b, 0xf0),
                                  _mm256_permute2x128_si256(a, b, 0x21));
}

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
    return sum_halves(fours[0], fours[1]);
}

INLINE words group_of(const hx_input_block *input, int group) {
    return (words)_mm256_load_si256((const __m256i *)input->codes + group);
}

/* `offsets` are the inputs' half sums, negated and in the order of `scales`. */
INLINE ints multiply_row(const unpacker *format, blocks row, const hx_input_block *input,
                         shorts offsets) {
    const __m256i both =
        _mm256_broadcastsi128_si256(load_128(row.rows[0] + row.offset + AT(q6_k, sub_scales)));
    /* Those of each group's first half, then those of its second half. */
    const shorts scales = (shorts)_mm256_sllv_epi64(both, _mm256_setr_epi64x(8, 8, 0, 0)) >> 8;
    ints sum = dot_shorts((ints){0}, scales, offsets) * FOLDED_CENTRE;
    UNROLLED for (int first = 0; first < HX_BLOCK_GROUPS; first += 4) {
        shorts products[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const words codes = format->codes(row, first + i, 0).quads[0];
            products[i] = (shorts)pinned((words)multiply_bytes(codes, group_of(input, first + i)));
        }
        UNROLLED for (int i = 0; i < 4; i++) {
            const __m256i repeat = _mm256_set1_epi16((int16_t)(0x0100 + 0x0202 * (first + i)));
            sum =
                dot_shorts(sum, products[i], (shorts)_mm256_shuffle_epi8((__m256i)scales, repeat));
        }
    }
    return sum;
}

INLINE floats add_q6_k(const unpacker *format, floats total, blocks from,
                       const hx_input_block *input, int groups) {
    (void)groups;
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i parted = _mm256_shuffle_epi8(
        _mm256_load_si256((const void *)input->whole.half_sums), _mm256_set_m128i(order, order));
    const shorts offsets = -(shorts)_mm256_permute4x64_epi64(parted, 0xd8);
    ints products[LANES];
    ROLLED for (int lane = 0; lane < LANES; lane++) {
        const blocks row = {from.rows + lane, from.offset, .along_row = true};
        prefetch_lane(format, from, lane);
        products[lane] = multiply_row(format, row, input, offsets);
    }
    return add_folded_block(total, sum_each(products), format->scales(from).scale, input);
}

/* ---- Q5_0 and Q5_1: 30% fewer cycles on Zen 3 ----------------------------------------------- */

/* Each byte tests its own fifth bit, and takes 16 by the sign of what it finds: -16 where the bit
 * is the sign itself. */
INLINE words five_bit_row(const char *nibbles) {
    const __m256i low = _mm256_srlv_epi64(_mm256_broadcastsi128_si256(load_128(nibbles)),
                                          _mm256_setr_epi64x(0, 0, 4, 4));
    const words owners = (words){0, 0, 1, 1, 2, 2, 3, 3} * EACH_BYTE;
    const __m256i bits = _mm256_shuffle_epi8((__m256i)splat_word(nibbles - 4), (__m256i)owners) &
                         _mm256_set1_epi64x((int64_t)0x8040201008040201);
    return bits_of((words)low, 0, 4, 0) |
           (words)_mm256_sign_epi8(_mm256_set1_epi64x((int64_t)0xf010101010101010), bits);
}

/* Their fifth bits and nibbles end the block. */
INLINE floats add_q5_0_or_1(const unpacker *format, floats total, blocks start,
                            const hx_input_block *input, int groups) {
    prefetch_lanes(format, start);
    for (int group = 0; group < groups; group++) {
        const blocks from = moved_on(start, (int64_t)group * format->block_bytes);
        shorts rows[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            const char *nibbles = from.rows[lane] + from.offset + format->block_bytes - 16;
            rows[lane] = multiply_bytes(five_bit_row(nibbles), group_of(input, group));
        }
        const __m256i ones = _mm256_set1_epi16(1);
        const ints products = sum_halves(_mm256_madd_epi16((__m256i)sum_fours(rows), ones),
                                         _mm256_madd_epi16((__m256i)sum_fours(rows + 4), ones));
        const block_scales scales = format->scales(from);
        total = add_group(arithmetic_of(format), total, products, &scales, input, group);
    }
    return total;
}

/* ---- Q8_0: 17% fewer cycles on Zen 3 -------------------------------------------------------- */

INLINE floats add_q8_0(const unpacker *format, floats total, blocks start,
                       const hx_input_block *input, int groups) {
    prefetch_lanes(format, start);
    for (int group = 0; group < groups; group++) {
        const blocks from = moved_on(start, (int64_t)group * format->block_bytes);
        const words inputs = group_of(input, group);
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
    X(Q5_0, q5_0, add_q5_0_or_1)                                                                   \
    X(Q5_1, q5_1, add_q5_0_or_1)                                                                   \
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
