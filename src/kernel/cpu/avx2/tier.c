/* The AVX2 tier: the vector code, and one special case.
 *
 * Q6_K has the most bytes to move across lanes. For one token, its codes are multiplied as they lie
 * and only each row's sum moves to its lane: 30 cycles a block on Zen 3, against 37. */
#include "kernel/cpu/vector/integers.h"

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

INLINE floats add_block(const unpacker *format, floats total, blocks from,
                        const hx_input_block *input, int64_t lead, int groups) {
    (void)groups;
    ints products[LANES];
    ROLLED for (int lane = 0; lane < LANES; lane++) {
        prefetch(from.rows[lane] + from.offset + lead, format->block_bytes);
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

static void stream_q6_k(const hx_tile *tile) {
    stream(&UNPACK_q6_k, tile, add_block);
}

void hx_avx2_fill(hx_cpu_table *table) {
    fill_from_vector_code(table);
    table->matmul_one_token[HX_Q6_K] = stream_q6_k;
}
