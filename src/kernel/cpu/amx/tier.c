/* The AMX tier: matmul on tiles, and all else from the tiers below. */
#include "kernel/cpu/amx/tiles.h"

void hx_amx_fill(hx_cpu_table *table) {
    hx_amx_fill_quantized(table);
    hx_amx_fill_bf16(table);
}
