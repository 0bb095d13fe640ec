/* Quantized weights times one token: they are unpacked in registers as they arrive from memory. */
#include "kernel/cpu/avx2/integers.h"

enum { PREFETCH_ROWS = 2 * LANES };

/* Lane i of the result is the sum of vector i. */
INLINE __m256i sum_each(const __m256i v[LANES]) {
    __m256i twos[4];
    __m256i fours[2];
    UNROLLED for (int i = 0; i < 4; i++) {
        twos[i] = _mm256_add_epi32(_mm256_unpacklo_epi32(v[2 * i], v[2 * i + 1]),
                                   _mm256_unpackhi_epi32(v[2 * i], v[2 * i + 1]));
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        fours[i] = _mm256_add_epi32(_mm256_unpacklo_epi64(twos[2 * i], twos[2 * i + 1]),
                                    _mm256_unpackhi_epi64(twos[2 * i], twos[2 * i + 1]));
    }
    return _mm256_add_epi32(_mm256_blend_epi32(fours[0], fours[1], 0xf0),
                            _mm256_permute2x128_si256(fours[0], fours[1], 0x21));
}

INLINE floats add_whole(const unpacker *format, floats total, const char *const rows[LANES],
                        int64_t offset, const hx_input_block *input, const char *ahead) {
    const __m256i half_sums = _mm256_load_si256((const __m256i *)input->whole.half_sums);
    __m256i products[LANES];
    __m256i mins[LANES];
    _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {
        prefetch(ahead + lane * format->block_bytes, format->block_bytes);
        const char *block = rows[lane] + offset;
        const sub_blocks subs = format->subs(block);
        __m256i sum = _mm256_setzero_si256();
        UNROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
            const __m256i scale = repeat_short((__m256i)subs.scales, group);
            const __m256i pairs =
                multiply_bytes(format, (__m256i)format->codes(block, group),
                               _mm256_load_si256((const __m256i *)input->codes + group));
            sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, scale));
        }
        products[lane] = sum;
        mins[lane] = _mm256_madd_epi16((__m256i)subs.mins, half_sums);
    }
    const block_scales scales = gather_scales(format, rows, offset);
    return add_whole_block(total, sum_each(products), sum_each(mins), &scales, input);
}

INLINE floats add_groups(const unpacker *format, floats total, const char *const rows[LANES],
                         int64_t offset, const hx_input_block *input, const char *ahead,
                         int groups) {
    for (int group = 0; group < groups; group++) {
        prefetch(ahead + group * LANES * format->block_bytes, LANES * format->block_bytes);
        const int64_t at = offset + group * format->block_bytes;
        const __m256i inputs = _mm256_load_si256((const __m256i *)input->codes + group);
        __m256i products[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            const __m256i codes = (__m256i)format->codes(rows[lane] + at, 0);
            products[lane] =
                _mm256_madd_epi16(multiply_bytes(format, codes, inputs), _mm256_set1_epi16(1));
        }
        const block_scales scales = gather_scales(format, rows, at);
        total = add_group(format, total, sum_each(products), &scales, input, group);
    }
    return total;
}

INLINE void stream(const unpacker *format, const hx_tile *tile) {
    const hx_input_block *input = tile->inputs[0];
    for (int64_t row = 0; row < tile->rows; row += LANES) {
        const char *rows[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            rows[lane] = row_or_last(tile, row + lane);
        }
        /* Eight rows are read abreast, but prefetched in the order of their addresses. */
        const char *ahead = rows_ahead(tile, row, PREFETCH_ROWS);
        floats total = {0};
        for (int64_t index = 0; index * HX_MAX_BLOCK_VALUES < tile->columns; index++) {
            const int64_t offset = index * stretch_bytes(format);
            const char *share = ahead + LANES * offset;
            total = format->subs ? add_whole(format, total, rows, offset, input + index, share)
                                 : add_groups(format, total, rows, offset, input + index, share,
                                              groups_in(format, tile, index));
        }
        store(tile->results[0] + row, total);
    }
}

#define DEFINE_STREAM(NAME, name, block_values)                                                    \
    void hx_avx2_stream_##name(const hx_tile *tile) {                                              \
        stream(&UNPACK_##name, tile);                                                              \
    }
HX_QUANTIZED_FORMATS(DEFINE_STREAM)
