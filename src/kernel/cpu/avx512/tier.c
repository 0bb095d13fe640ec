/* The AVX-512 tier: the vector code alone. */
#include "kernel/cpu/vector/vector.h"

void hx_avx512_fill(hx_cpu_table *table) {
    fill_from_vector_code(table);
}
