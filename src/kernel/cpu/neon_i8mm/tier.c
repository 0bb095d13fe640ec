/* The NEON tier with i8mm, whose instruction multiplies eight columns of two rows and two tokens.
 * It reaches the sums of the dot product, so few tokens stay with the tier below. */
#include "kernel/cpu/vector/panel.h"

/* Two quads of four rows become eight codes of two rows, and eight of the other two. */
INLINE void arrange_codes(strip *own, int groups) {
    for (int group = 0; group < groups; group++) {
        UNROLLED for (int quad = 0; quad < QUADS; quad += 2) {
            words *pair = &own->codes[group][quad];
            const words upper_rows = vzip2q_u32(pair[0], pair[1]);
            pair[0] = vzip1q_u32(pair[0], pair[1]);
            pair[1] = upper_rows;
        }
    }
}

/* Adds one sub-block's products, for two tokens. */
INLINE void multiply_pair(arithmetic kind, const strip *strips, int group, int sub,
                          const int8_t *first, const int8_t *second, ints sums[2][VECTORS]) {
    const int quads = kind.sub_values / 4;
    ints squares[VECTORS][2] = {0}; /* two rows for the first token, then for the second */
    UNROLLED for (int quad = sub * quads; quad < (sub + 1) * quads; quad += 2) {
        const int8x16_t inputs = vcombine_s8(vld1_s8(first + 4 * quad), vld1_s8(second + 4 * quad));
        UNROLLED for (int i = 0; i < 2 * VECTORS; i++) {
            const int8x16_t codes = (int8x16_t)strips[i / 2].codes[group][quad + i % 2];
            squares[i / 2][i % 2] = vmmlaq_s32(squares[i / 2][i % 2], inputs, codes);
        }
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        const int64x2_t lower = (int64x2_t)squares[v][0];
        const int64x2_t upper = (int64x2_t)squares[v][1];
        const words sub_scale = strips[v].sub_scales[group][sub];
        sums[0][v] = add_chain(kind, sums[0][v], (ints)vzip1q_s64(lower, upper), sub_scale);
        sums[1][v] = add_chain(kind, sums[1][v], (ints)vzip2q_s64(lower, upper), sub_scale);
    }
}

/* A token on its own is paired with itself. */
INLINE void multiply_group(arithmetic kind, const strip *strips, int group,
                           const hx_input_block *const *inputs, int tokens,
                           ints sums[TOKENS][VECTORS]) {
    const int subs = HX_GROUP / kind.sub_values;
    UNROLLED for (int sub = 0; sub < subs; sub++) {
        UNROLLED for (int t = 0; t < tokens; t += 2) {
            multiply_pair(kind, strips, group, sub, inputs[t]->codes + group * HX_GROUP,
                          inputs[hx_min(t + 1, tokens - 1)]->codes + group * HX_GROUP, sums + t);
        }
    }
}

DEFINE_MATMULS

void hx_neon_i8mm_fill(hx_cpu_table *table) {
    HX_QUANTIZED_FORMATS(FILL_MATMUL)
}
