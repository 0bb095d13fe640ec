/* The primitives of portable/simd.h, in AVX-512 with VNNI. */
#ifndef HX_KERNEL_CPU_AVX512_SIMD_H
#define HX_KERNEL_CPU_AVX512_SIMD_H

#include <immintrin.h>

#define TIER(name) hx_avx512_##name
#define HAS_DOT 1
enum { LANES = 16, REGISTERS = 32, UNSIGNED_DOT = 1 };

#include "kernel/cpu/vector/types.h"

/* ---- Floats --------------------------------------------------------------------------------- */

INLINE floats splat(float value) {
    return _mm512_set1_ps(value);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE floats larger(floats a, floats b) {
    return _mm512_max_ps(a, b);
}

INLINE floats smaller(floats a, floats b) {
    return _mm512_min_ps(a, b);
}

INLINE float sum_lanes(floats v) {
    return _mm512_reduce_add_ps(v);
}

INLINE float largest_lane(floats v) {
    return _mm512_reduce_max_ps(v);
}

/* Transposes four vectors within each quarter of their width. */
INLINE void transpose_quarters(const __m512i in[4], words out[4]) {
    const __m512i low_a = _mm512_unpacklo_epi32(in[0], in[1]);
    const __m512i low_b = _mm512_unpacklo_epi32(in[2], in[3]);
    const __m512i high_a = _mm512_unpackhi_epi32(in[0], in[1]);
    const __m512i high_b = _mm512_unpackhi_epi32(in[2], in[3]);
    out[0] = (words)_mm512_unpacklo_epi64(low_a, low_b);
    out[1] = (words)_mm512_unpackhi_epi64(low_a, low_b);
    out[2] = (words)_mm512_unpacklo_epi64(high_a, high_b);
    out[3] = (words)_mm512_unpackhi_epi64(high_a, high_b);
}

INLINE void transpose(floats rows[LANES]) {
    words turned[4][4];
    UNROLLED for (int i = 0; i < 4; i++) {
        const __m512i four[4] = {(__m512i)rows[4 * i], (__m512i)rows[4 * i + 1],
                                 (__m512i)rows[4 * i + 2], (__m512i)rows[4 * i + 3]};
        transpose_quarters(four, turned[i]);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        const floats low_a = _mm512_shuffle_f32x4((floats)turned[0][i], (floats)turned[1][i], 0x44);
        const floats low_b = _mm512_shuffle_f32x4((floats)turned[2][i], (floats)turned[3][i], 0x44);
        const floats top_a = _mm512_shuffle_f32x4((floats)turned[0][i], (floats)turned[1][i], 0xee);
        const floats top_b = _mm512_shuffle_f32x4((floats)turned[2][i], (floats)turned[3][i], 0xee);
        rows[i] = _mm512_shuffle_f32x4(low_a, low_b, 0x88);
        rows[i + 4] = _mm512_shuffle_f32x4(low_a, low_b, 0xdd);
        rows[i + 8] = _mm512_shuffle_f32x4(top_a, top_b, 0x88);
        rows[i + 12] = _mm512_shuffle_f32x4(top_a, top_b, 0xdd);
    }
}

INLINE __m128i load_128(const void *source) {
    return _mm_loadu_si128(source);
}

INLINE __m256i load_256(const void *source) {
    return _mm256_loadu_si256(source);
}

INLINE ints load_int8(const int8_t *source) {
    return (ints)_mm512_cvtepi8_epi32(load_128(source));
}

INLINE floats load_bf16(const uint16_t *source) {
    return (floats)((words)_mm512_cvtepu16_epi32(load_256(source)) << 16);
}

INLINE floats widen_f16(words pairs, int which) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(which ? pairs >> 16 : pairs)));
}

INLINE floats load_f16(const uint16_t *source) {
    return _mm512_cvtph_ps(load_256(source));
}

INLINE floats load_e4m3(const int8_t *source) {
    const __m256i wide = _mm256_cvtepi8_epi16(load_128(source));
    return _mm512_cvtph_ps(_mm256_slli_epi16(wide, 7) & _mm256_set1_epi16((int16_t)0xbf80));
}

INLINE float half_to_float(uint16_t half) {
    return _cvtsh_ss(half);
}

INLINE void store_f16(uint16_t *target, floats v) {
    _mm256_storeu_si256((void *)target, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

/* ---- Integers ------------------------------------------------------------------------------- */

/* The loads join rows four apart, so no shuffle has to cross a quarter of a register. */
INLINE void load_across(const char *const rows[LANES], int64_t offset, words out[4]) {
    __m512i joined[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        joined[i] = _mm512_castsi128_si512(load_128(rows[i] + offset));
        joined[i] = _mm512_inserti32x4(joined[i], load_128(rows[i + 4] + offset), 1);
        joined[i] = _mm512_inserti32x4(joined[i], load_128(rows[i + 8] + offset), 2);
        joined[i] = _mm512_inserti32x4(joined[i], load_128(rows[i + 12] + offset), 3);
    }
    transpose_quarters(joined, out);
}

/* For a shuffle of bytes. Each byte of `pattern` names one in its own lane, or is 0x80 for 0. */
INLINE words places_in_lanes(uint32_t pattern) {
    return (words){0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + pattern;
}

INLINE words shuffle_in_lanes(words source, uint32_t pattern) {
    return (words)_mm512_shuffle_epi8((__m512i)source, (__m512i)places_in_lanes(pattern));
}

INLINE shorts pick_bytes(words source, int first, int second, bool may_be_negative) {
    const uint32_t places = (uint32_t)(first | second << 16);
    return may_be_negative ? (shorts)shuffle_in_lanes(source, places << 8) >> 8
                           : (shorts)shuffle_in_lanes(source, places | 0x80008000U);
}

INLINE words look_up(const int8_t table[16], words nibbles) {
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), (__m512i)nibbles);
}

INLINE words gather(const void *table, words index) {
    return (words)_mm512_i32gather_epi32((__m512i)index, table, 4);
}

/* Adds each lane's four products of unsigned codes and signed inputs to `sum`. */
INLINE ints dot_bytes(ints sum, words codes, words inputs) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)inputs);
}

INLINE ints dot_shorts(ints sum, shorts a, shorts b) {
    return (ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

INLINE shorts larger_shorts(shorts a, shorts b) {
    return (shorts)_mm512_max_epi16((__m512i)a, (__m512i)b);
}

INLINE words join_halves(words low, words high) {
    return (low & 0xffff) | high << 16;
}

INLINE words pinned(words sum) {
    return sum;
}

#endif
