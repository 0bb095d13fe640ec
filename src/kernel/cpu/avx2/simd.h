/* The primitives of portable/simd.h, in AVX2, FMA and F16C. */
#ifndef HX_KERNEL_CPU_AVX2_SIMD_H
#define HX_KERNEL_CPU_AVX2_SIMD_H

#include <immintrin.h>

#define TIER(name) hx_avx2_##name
enum { LANES = 8 };

#include "kernel/cpu/vector/types.h"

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

INLINE floats load_f16(const uint16_t *source) {
    return _mm256_cvtph_ps(load_128(source));
}

INLINE float half_to_float(uint16_t half) {
    return _cvtsh_ss(half);
}

INLINE void store_f16(uint16_t *target, floats v) {
    _mm_storeu_si128((void *)target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE bytes32 split_nibbles(const uint8_t *source) {
    const __m256i twice = _mm256_broadcastsi128_si256(load_128(source));
    return (bytes32)_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)) & 15;
}

INLINE __m256i splat_four_bytes(const void *source) {
    int32_t word;
    memcpy(&word, source, sizeof word);
    return _mm256_set1_epi32(word);
}

INLINE bytes32 spread_bits(const uint8_t *source) {
    const int64_t each = 0x0101010101010101;
    const __m256i owners = _mm256_setr_epi64x(0, each, 2 * each, 3 * each);
    const __m256i bits = _mm256_set1_epi64x((int64_t)0x8040201008040201U);
    const __m256i copies = _mm256_shuffle_epi8(splat_four_bytes(source), owners);
    return (bytes32)_mm256_cmpeq_epi8(copies & bits, bits) & 16;
}

INLINE shorts16 widen_by_parity(bytes16 source) {
    const __m256i twice = _mm256_broadcastsi128_si256((__m128i)source);
    return (shorts16)_mm256_sllv_epi64(twice, _mm256_setr_epi64x(8, 8, 0, 0)) >> 8;
}

INLINE shorts16 widen_twice(uint64_t source) {
    return (shorts16)_mm256_unpacklo_epi8(_mm256_set1_epi64x((int64_t)source),
                                          _mm256_setzero_si256());
}

#endif
