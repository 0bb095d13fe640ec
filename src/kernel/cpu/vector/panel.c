/* A panel's products, four columns at a time. */
#include "kernel/cpu/vector/panel.h"

INLINE void arrange_codes(strip *own, int groups) {
    (void)own;
    (void)groups;
}

INLINE void multiply_group(arithmetic kind, const strip *strips, int group,
                           const hx_input_block *const *inputs, int tokens,
                           ints sums[TOKENS][VECTORS]) {
    const int chain = chain_length(kind);
    partial_sums partial[TOKENS][VECTORS];
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
        UNROLLED for (int t = 0; t < tokens; t++) {
            const words input = splat_word(inputs[t]->codes + group * HX_GROUP + quad * 4);
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                const partial_sums before = quad % chain == 0 ? (partial_sums){0} : partial[t][v];
                partial[t][v] = (partial_sums)pinned(
                    (words)add_quad(kind, before, strips[v].codes[group][quad], input));
                if ((quad + 1) % chain == 0) {
                    sums[t][v] = add_chain(kind, sums[t][v], partial[t][v],
                                           strips[v].sub_scales[group][quad * 4 / kind.sub_values]);
                }
            }
        }
    }
}

DEFINE_MATMULS

void TIER(fill_panel)(hx_cpu_table *table) {
    HX_QUANTIZED_FORMATS(FILL_MATMUL)
}
