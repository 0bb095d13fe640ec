/* The AVX-512 tier: the vector code alone. */
#include "base/cpu_features.h"
#include "kernel/cpu/vector/integers.h"

/* One token streams faster through AVX2's kernels on Zen 4, so AMD's processors keep them. They
 * give the same bits as the kernels for more tokens here, unless those recentre the codes. */
void hx_avx512_fill(hx_cpu_table *table) {
    const hx_cpu_table below = *table;
    fill_from_vector_code(table);
    if (!(hx_cpu_features() & HX_CPU_AMD)) {
        return;
    }
#define KEEP_STREAM(NAME, name, block_values)                                                      \
    table->matmul_one_token[HX_##NAME] =                                                           \
        (is_recentred(&UNPACK_##name) ? table : &below)->matmul_one_token[HX_##NAME];
    HX_QUANTIZED_FORMATS(KEEP_STREAM)
}
