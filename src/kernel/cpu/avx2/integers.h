/* What the two AVX2 kernels for quantized weights share. Both give a row of weights one lane, reach
 * the same exact integer sums, and finish them here: so they give the same bits. */
#ifndef HX_KERNEL_CPU_AVX2_INTEGERS_H
#define HX_KERNEL_CPU_AVX2_INTEGERS_H

#include "kernel/cpu/vector/unpack.h"

#define DECLARE_KERNELS(NAME, name, block_values)                                                  \
    void hx_avx2_stream_##name(const hx_tile *tile);                                               \
    void hx_avx2_panel_##name(const hx_tile *tile);
HX_QUANTIZED_FORMATS(DECLARE_KERNELS)

typedef struct block_scales {
    floats scale;
    floats min_scale; /* times the format's factor */
} block_scales;

INLINE floats gather_halves(const char *const rows[LANES], int64_t offset) {
    __m128i halves = _mm_setzero_si128();
    UNROLLED for (int lane = 0; lane < LANES; lane++) {
        __v8hu lanes = (__v8hu)halves;
        lanes[lane] = half_at(rows[lane] + offset, 0);
        halves = (__m128i)lanes;
    }
    return _mm256_cvtph_ps(halves);
}

/* Those of the block at `offset` in each row. */
INLINE block_scales gather_scales(const unpacker *format, const char *const rows[LANES],
                                  int64_t offset) {
    const floats scale = gather_halves(rows, offset + format->scale_at);
    const floats min_scale = format->min_scale_at == format->scale_at
                                 ? scale
                                 : gather_halves(rows, offset + format->min_scale_at);
    return (block_scales){scale, min_scale * format->min_factor};
}

/* Sums of two neighbouring products, in 16 bits. The instruction wants one side unsigned. */
INLINE __m256i multiply_bytes(const unpacker *format, __m256i codes, __m256i inputs) {
    return format->code_bits == 8
               ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(inputs, codes))
               : _mm256_maddubs_epi16(codes, inputs);
}

/* Repeats entry `index` of each half of a vector of 16-bit numbers all over that half. */
INLINE __m256i repeat_short(__m256i shorts, int index) {
    return _mm256_shuffle_epi8(shorts, _mm256_set1_epi16((int16_t)(0x0100 + 0x0202 * index)));
}

INLINE floats add_whole_block(floats total, __m256i products, __m256i mins,
                              const block_scales *scales, const hx_input_block *input) {
    const floats sum = multiply_add(_mm256_cvtepi32_ps(products), scales->scale,
                                    _mm256_cvtepi32_ps(mins) * scales->min_scale);
    return multiply_add(sum, splat(input->whole.scale), total);
}

INLINE floats add_group(const unpacker *format, floats total, __m256i products,
                        const block_scales *scales, const hx_input_block *input, int group) {
    total = multiply_add(_mm256_cvtepi32_ps(products), scales->scale * input->grouped.scales[group],
                         total);
    return format->code_bits == 8
               ? total
               : multiply_add(scales->min_scale, splat(input->grouped.sums[group]), total);
}

#endif
