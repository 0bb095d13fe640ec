/* Between floats and the stored types. */
#include "kernel/cpu/vector/vector.h"

/* ---- Decoding and encoding ------------------------------------------------------------------ */

INLINE void decode_as(hx_type type, const void *blocks, float *values, int64_t count) {
    const size_t whole = (size_t)count / HX_GROUP * HX_GROUP;
    for (size_t start = 0; start < whole; start += HX_GROUP) {
        floats group[HX_GROUP / LANES];
        UNROLLED for (size_t i = 0; i < HX_GROUP / LANES; i++) {
            group[i] = load_as(type, blocks, start / HX_GROUP * HX_GROUP + i * LANES);
        }
        UNROLLED for (size_t i = 0; i < HX_GROUP / LANES; i++) {
            store(values + start + i * LANES, group[i]);
        }
    }
    if (type == HX_F16 || type == HX_BF16) {
        const uint16_t *halves = blocks;
        for (size_t i = whole; i < (size_t)count; i++) {
            values[i] = type == HX_F16 ? half_to_float(halves[i]) : hx_bf16_to_float(halves[i]);
        }
    }
}

static void decode(hx_type type, const void *blocks, float *values, int64_t count) {
    switch (type) {
        CACHEABLE_CASES(decode_as, blocks, values, count)
    case HX_F32:
        memcpy(values, blocks, (size_t)count * sizeof *values);
        break;
    default:
        hx_decode(type, blocks, values, count);
    }
}

static void encode(hx_type type, const float *values, void *blocks, int64_t count) {
    uint16_t *halves = blocks;
    int64_t done = 0;
    for (; type == HX_F16 && done + LANES <= count; done += LANES) {
        store_f16(halves + done, load(values + done));
    }
    for (; type == HX_BF16 && done < count; done++) {
        halves[done] = hx_float_to_bf16(values[done]);
    }
    hx_encode(type, values + done, halves + done, count - done);
}

/* ---- Activations in 8 bits ------------------------------------------------------------------ */

/* Gives the scale. Magnitudes are compared as integers, so that a NaN wins and reaches the result.
 */
INLINE float round_to_codes(const float *restrict values, int count, int8_t *restrict codes) {
    int32_t largest_bits = 0;
    for (int i = 0; i < count; i++) {
        const int32_t bits = (int32_t)(hx_float_bits(values[i]) & 0x7fffffffU);
        largest_bits = bits > largest_bits ? bits : largest_bits;
    }
    const float largest = hx_bits_float((uint32_t)largest_bits);
    const float inverse = largest > 1e-36F ? 127 / largest : 0;
    for (int i = 0; i < count; i++) {
        /* Magic-number rounding: floats this large are spaced by 1, so the low bits are the code.
         */
        codes[i] = (int8_t)hx_float_bits(values[i] * inverse + 0x1.8p23F);
    }
    return largest / 127;
}

INLINE int sum_codes(const int8_t *codes, int count) {
    int16_t sum = 0;
    for (int i = 0; i < count; i++) {
        sum = (int16_t)(sum + codes[i]);
    }
    return sum;
}

static void quantize_whole(const float *values, hx_input_block *block) {
    block->whole.scale = round_to_codes(values, HX_MAX_BLOCK_VALUES, block->codes);
    for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
        const int8_t *codes = block->codes + group * HX_GROUP;
        const int first = sum_codes(codes, HX_GROUP / 2);
        const int second = sum_codes(codes + HX_GROUP / 2, HX_GROUP / 2);
        block->whole.half_sums[2 * group] = (int16_t)first;
        block->whole.half_sums[2 * group + 1] = (int16_t)second;
        block->whole.sums[group] = (int16_t)(first + second);
    }
}

static void quantize_group(const float *values, hx_input_block *block, int64_t group) {
    int8_t *codes = block->codes + group * HX_GROUP;
    const float scale = round_to_codes(values, HX_GROUP, codes);
    block->grouped.scales[group] = scale;
    block->grouped.sums[group] = scale * (float)sum_codes(codes, HX_GROUP);
}

static void quantize_halved(const float *values, hx_input_block *block, int64_t group) {
    int8_t *codes = block->codes + group * HX_GROUP;
    block->halved.scales[group] = round_to_codes(values, HX_GROUP, codes);
    for (int half = 0; half < 2; half++) {
        const int sum = sum_codes(codes + half * HX_HALVED_SPAN, HX_HALVED_SPAN);
        block->halved.offsets[2 * group + half] = (int16_t)(-HX_FP4_CENTRE * sum);
    }
}

static void quantize(const float *values, int64_t count, int64_t span, hx_input_block *blocks) {
    for (int64_t at = 0; at < count; at += hx_max(span, HX_GROUP)) {
        hx_input_block *block = blocks + at / HX_MAX_BLOCK_VALUES;
        if (span == HX_GROUP) {
            quantize_group(values + at, block, at / HX_GROUP % HX_BLOCK_GROUPS);
        } else if (span == HX_HALVED_SPAN) {
            quantize_halved(values + at, block, at / HX_GROUP % HX_BLOCK_GROUPS);
        } else {
            quantize_whole(values + at, block);
        }
    }
}

void TIER(fill_conversions)(hx_cpu_table *table) {
    table->decode = decode;
    table->encode = encode;
    table->quantize = quantize;
}
