/* Float weights, multiplied in float32. */
#include "kernel/cpu/vector/dots.h"

#define DEFINE_MATMUL(NAME, name, block_values)                                                    \
    static void matmul_##name(const hx_tile *tile) {                                               \
        static const dot_step STEP = {HX_##NAME, HX_F32, LANES, load_as, multiply_add};            \
        dot_tile(&STEP, tile);                                                                     \
    }
HX_FLOAT_FORMATS(DEFINE_MATMUL)

void TIER(fill_float_matmul)(hx_cpu_table *table) {
#define FILL_MATMUL(NAME, name, block_values)                                                      \
    table->matmul[HX_##NAME] = table->matmul_one_token[HX_##NAME] = matmul_##name;
    HX_FLOAT_FORMATS(FILL_MATMUL)
}
