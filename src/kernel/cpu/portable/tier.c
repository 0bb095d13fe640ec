/* The portable tier: the vector code alone. */
#include "kernel/cpu/vector/vector.h"

void hx_portable_fill(hx_cpu_table *table) {
    fill_from_vector_code(table);
}
