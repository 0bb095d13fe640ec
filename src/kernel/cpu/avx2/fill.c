/* The AVX2 tier's entries in the table. */
#include "kernel/cpu/avx2/integers.h"

#define DEFINE_MATMUL(NAME, name, block_values)                                                    \
    static void matmul_##name(const hx_tile *tile) {                                               \
        (tile->tokens == 1 ? hx_avx2_stream_##name : hx_avx2_panel_##name)(tile);                  \
    }
HX_QUANTIZED_FORMATS(DEFINE_MATMUL)

void hx_avx2_fill(hx_cpu_table *table) {
    fill_from_vector_code(table);
#define FILL_MATMUL(NAME, name, block_values) table->matmul[HX_##NAME] = matmul_##name;
    HX_QUANTIZED_FORMATS(FILL_MATMUL)
}
