/* The AVX-512 tier with BF16: weights of that type are multiplied as they lie, two in each lane, by
 * inputs that are rounded to it. That halves the instructions, though Xeons gain nothing by it. */
#include "kernel/cpu/vector/dots.h"

INLINE floats load_pairs(hx_type type, const void *row, size_t at) {
    (void)type;
    return (floats)_mm512_loadu_si512((const uint16_t *)row + at);
}

INLINE floats dot_pairs(floats weights, floats inputs, floats sums) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)inputs);
}

static void matmul_bf16(const hx_tile *tile) {
    static const dot_step STEP = {HX_BF16, HX_BF16, 2 * LANES, load_pairs, dot_pairs};
    dot_tile(&STEP, tile);
}

void hx_avx512_bf16_fill(hx_cpu_table *table) {
    table->matmul[HX_BF16] = table->matmul_one_token[HX_BF16] = matmul_bf16;
    table->takes_bf16_inputs = true;
}
