/* The files of this folder are compiled once for each tier, against that tier's simd.h. */
#ifndef HX_KERNEL_CPU_VECTOR_VECTOR_H
#define HX_KERNEL_CPU_VECTOR_VECTOR_H

#include "simd.h"

void TIER(fill_conversions)(hx_cpu_table *table);
void TIER(fill_elementwise)(hx_cpu_table *table);
void TIER(fill_reductions)(hx_cpu_table *table);
void TIER(fill_delta_rule)(hx_cpu_table *table);
void TIER(fill_float_matmul)(hx_cpu_table *table);
void TIER(fill_attention)(hx_cpu_table *table);
void TIER(fill_stream)(hx_cpu_table *table);
void TIER(fill_few)(hx_cpu_table *table);
void TIER(fill_panel)(hx_cpu_table *table);

static inline void fill_from_vector_code(hx_cpu_table *table) {
    TIER(fill_conversions)(table);
    TIER(fill_elementwise)(table);
    TIER(fill_reductions)(table);
    TIER(fill_delta_rule)(table);
    TIER(fill_float_matmul)(table);
    TIER(fill_attention)(table);
    TIER(fill_stream)(table);
    TIER(fill_few)(table);
    TIER(fill_panel)(table);
}

INLINE floats load(const float *source) {
    floats v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE void store(float *target, floats v) {
    memcpy(target, &v, sizeof v);
}

INLINE words splat_word(const void *source) {
    uint32_t word;
    memcpy(&word, source, sizeof word);
    return (words){0} + word;
}

/* For the end of an array: the lanes from `count` on are `filler`, and their memory is not read. */
INLINE floats load_up_to(const float *source, int64_t count, float filler) {
    if (count >= LANES) {
        return load(source);
    }
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) {
        lanes[i] = i < count ? source[i] : filler;
    }
    return load(lanes);
}

INLINE void store_up_to(float *target, floats v, int64_t count) {
    if (count >= LANES) {
        store(target, v);
        return;
    }
    float lanes[LANES];
    store(lanes, v);
    memcpy(target, lanes, (size_t)count * sizeof *target);
}

/* Values `at` to `at + LANES` of a row in a float or cacheable type. */
INLINE floats load_as(hx_type type, const void *row, size_t at) {
    if (type == HX_Q8_0) {
        const hx_block_q8_0 *block = (const hx_block_q8_0 *)row + at / HX_GROUP;
        const ints codes = load_int8(block->codes + at % HX_GROUP);
        return __builtin_convertvector(codes, floats) * half_to_float(block->scale);
    }
    if (type == HX_Q4_0) {
        const hx_block_q4_0 *block = (const hx_block_q4_0 *)row + at / HX_GROUP;
        const ints pairs = load_int8((const int8_t *)block->nibbles + at % 16);
        const ints codes = (at % HX_GROUP < 16 ? pairs : pairs >> 4) & 15;
        return __builtin_convertvector(codes - 8, floats) * half_to_float(block->scale);
    }
    if (type == HX_F32) {
        return load((const float *)row + at);
    }
    const uint16_t *halves = (const uint16_t *)row + at;
    return type == HX_F16 ? load_f16(halves) : load_bf16(halves);
}

/* Switch cases that call a template with each cacheable type as a constant. */
#define CACHEABLE_CASE(type, function, ...)                                                        \
    case type:                                                                                     \
        function(type, __VA_ARGS__);                                                               \
        break;
#define CACHEABLE_CASES(...)                                                                       \
    CACHEABLE_CASE(HX_F16, __VA_ARGS__)                                                            \
    CACHEABLE_CASE(HX_BF16, __VA_ARGS__)                                                           \
    CACHEABLE_CASE(HX_Q8_0, __VA_ARGS__)                                                           \
    CACHEABLE_CASE(HX_Q4_0, __VA_ARGS__)

INLINE void prefetch(const char *start, int size) {
    UNROLLED for (int at = 0; at < size; at += HX_CACHE_LINE) {
        __builtin_prefetch(start + at);
    }
}

/* Where to prefetch from while working on row `row` of a tile, to stay `lead` rows ahead. */
INLINE const char *rows_ahead(const hx_tile *tile, int64_t row, int64_t lead) {
    const int64_t beyond = row + lead - tile->rows;
    return beyond < 0 ? tile->weights + (row + lead) * tile->row_bytes
                      : tile->upcoming + beyond * tile->row_bytes;
}

/* Past the end of a tile, its last row stands in. */
INLINE const char *row_or_last(const hx_tile *tile, int64_t row) {
    return tile->weights + hx_min(row, tile->rows - 1) * tile->row_bytes;
}

#endif
