/* The primitives of portable/simd.h, in AVX2, FMA and F16C. */
#ifndef HX_KERNEL_CPU_AVX2_SIMD_H
#define HX_KERNEL_CPU_AVX2_SIMD_H

#include <immintrin.h>

#define TIER(name) hx_avx2_##name
#define HAS_DOT 0
enum { LANES = 8, REGISTERS = 16, UNSIGNED_DOT = 0 };

#include "kernel/cpu/vector/types.h"

/* ---- Floats --------------------------------------------------------------------------------- */

INLINE floats splat(float value) {
    return _mm256_set1_ps(value);
}

INLINE floats multiply_add(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return _mm256_blendv_ps(no, yes, (floats)mask);
}

INLINE floats larger(floats a, floats b) {
    return _mm256_max_ps(a, b);
}

INLINE floats smaller(floats a, floats b) {
    return _mm256_min_ps(a, b);
}

INLINE float sum_lanes(floats v) {
    const __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float largest_lane(floats v) {
    const __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_max_ss(two, _mm_movehdup_ps(two))[0];
}

INLINE void transpose(floats rows[LANES]) {
    floats pairs[LANES];
    floats quads[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        const int from = i / 4 * 4 + i % 4 / 2;
        quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}

INLINE ints load_int8(const int8_t *source) {
    return (ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(source));
}

INLINE __m128i load_128(const void *source) {
    return _mm_loadu_si128(source);
}

INLINE floats load_bf16(const uint16_t *source) {
    return (floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(source)), 16);
}

INLINE floats widen_f16(words pairs, int which) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i parted = _mm256_shuffle_epi8((__m256i)pairs, _mm256_set_m128i(order, order));
    const __m128i low = _mm256_castsi256_si128(parted);
    const __m128i high = _mm256_extracti128_si256(parted, 1);
    return _mm256_cvtph_ps(which ? _mm_unpackhi_epi64(low, high) : _mm_unpacklo_epi64(low, high));
}

INLINE floats load_f16(const uint16_t *source) {
    return _mm256_cvtph_ps(load_128(source));
}

INLINE floats load_e4m3(const int8_t *source) {
    const __m128i wide = _mm_cvtepi8_epi16(_mm_loadu_si64(source));
    return _mm256_cvtph_ps(_mm_slli_epi16(wide, 7) & _mm_set1_epi16((int16_t)0xbf80));
}

INLINE float half_to_float(uint16_t half) {
    return _cvtsh_ss(half);
}

INLINE void store_f16(uint16_t *target, floats v) {
    _mm_storeu_si128((void *)target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

/* ---- Integers ------------------------------------------------------------------------------- */

/* The loads join rows r and r + 4, so no shuffle has to cross the middle of a register. */
INLINE void load_across(const char *const rows[LANES], int64_t offset, words out[4]) {
    __m256i joined[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        joined[i] = _mm256_set_m128i(load_128(rows[i + 4] + offset), load_128(rows[i] + offset));
    }
    const __m256i low_a = _mm256_unpacklo_epi32(joined[0], joined[1]);
    const __m256i low_b = _mm256_unpacklo_epi32(joined[2], joined[3]);
    const __m256i high_a = _mm256_unpackhi_epi32(joined[0], joined[1]);
    const __m256i high_b = _mm256_unpackhi_epi32(joined[2], joined[3]);
    out[0] = (words)_mm256_unpacklo_epi64(low_a, low_b);
    out[1] = (words)_mm256_unpackhi_epi64(low_a, low_b);
    out[2] = (words)_mm256_unpacklo_epi64(high_a, high_b);
    out[3] = (words)_mm256_unpackhi_epi64(high_a, high_b);
}

INLINE shorts pick_bytes(words source, int first, int second, bool may_be_negative) {
    const words starts = (words){0, 4, 8, 12, 0, 4, 8, 12} * 0x00010001;
    const words places = starts + (uint32_t)(first | second << 16);
    if (may_be_negative) {
        return (shorts)_mm256_shuffle_epi8((__m256i)source, (__m256i)(places << 8)) >> 8;
    }
    return (shorts)_mm256_shuffle_epi8((__m256i)source, (__m256i)(places | 0x80008000U));
}

INLINE words look_up(const int8_t table[16], words nibbles) {
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)),
                                      (__m256i)nibbles);
}

/* The instruction takes its mask only as an immediate. */
INLINE __m256i blend_lane(__m256i others, __m256i own, int lane) {
#define BLEND_IF(n) lane == (n) ? _mm256_blend_epi32(others, own, 1 << (n)):
    return BLEND_IF(1) BLEND_IF(2) BLEND_IF(3) BLEND_IF(4) BLEND_IF(5) BLEND_IF(6) BLEND_IF(7) own;
#undef BLEND_IF
}

/* On Zen 3 this takes two thirds of the gather instruction's time. The asm has each index loaded
 * by itself and keeps the lanes in order, without which the compiler runs out of registers. */
#define gather_fields gather_by_blending
INLINE void gather_by_blending(const uint32_t *table, const words *indices, int width, words *out) {
    const uint8_t *field = (const uint8_t *)indices;
    __asm__("" : "+r"(field));
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        UNROLLED for (int i = 0; i < 32 / width; i++, field += width / 8) {
            uint16_t wide = 0;
            memcpy(&wide, field, (size_t)width / 8);
            const __m256i entry = _mm256_set1_epi32((int)table[width == 8 ? *field : wide]);
            __m256i found = blend_lane(lane == 0 ? entry : (__m256i)out[i], entry, lane);
            __asm__ volatile("" : "+x"(found));
            out[i] = (words)found;
        }
    }
}

INLINE shorts multiply_bytes(words codes, words inputs) {
    return (shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)inputs);
}

INLINE shorts multiply_signed_bytes(words codes, words inputs) {
    return multiply_bytes((words)_mm256_abs_epi8((__m256i)codes),
                          (words)_mm256_sign_epi8((__m256i)inputs, (__m256i)codes));
}

INLINE ints dot_shorts(ints sum, shorts a, shorts b) {
    return sum + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

/* This and join_halves serve attention in integers alone. */
INLINE shorts larger_shorts(shorts a, shorts b) {
    return (shorts)_mm256_max_epi16((__m256i)a, (__m256i)b);
}

/* The low halves of two words. */
INLINE words join_halves(words low, words high) {
    return (words)_mm256_blend_epi16((__m256i)low, (__m256i)(high << 16), 0xaa);
}

INLINE words pinned(words sum) {
    __asm__ volatile("" : "+x"(sum));
    return sum;
}

#endif
