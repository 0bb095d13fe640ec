/* What the AMX kernels share. Each sets the tiles up and releases them again, so it leaves no state
 * in a thread that the caller may use for tiles of its own. */
#ifndef HX_KERNEL_CPU_AMX_TILES_H
#define HX_KERNEL_CPU_AMX_TILES_H

#include "kernel/cpu/vector/vector.h"

enum {
    TILE = 16,       /* tokens, or rows of weights */
    TILE_BYTES = 64, /* the most of a row that one instruction takes */
};

void hx_amx_fill_quantized(hx_cpu_table *table);
void hx_amx_fill_bf16(hx_cpu_table *table);

/* Compiler barrier: the tile intrinsics use memory without telling the compiler. */
INLINE void settle(const void *memory) {
    __asm__ volatile("" : : "r"(memory) : "memory");
}

/* Tiles 0 to 3 hold sums, 4 and 5 weights, and 6 and 7 `bytes` of each token's inputs. */
static inline void configure_tiles(int tokens, int bytes) {
    struct {
        _Alignas(HX_CACHE_LINE) uint8_t palette;
        uint8_t reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    for (int tile = 0; tile < 8; tile++) {
        config.row_bytes[tile] = (uint16_t)(tile >= 6 ? bytes : TILE_BYTES);
        config.rows[tile] = (uint8_t)(tile == 4 || tile == 5 ? bytes / 4 : tokens);
    }
    settle(&config);
    _tile_loadconfig(&config);
    settle(&config);
}

#endif
