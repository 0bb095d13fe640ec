/* The counter-based random numbers of sampling, the same on every device. */
#ifndef HX_KERNEL_RANDOM_H
#define HX_KERNEL_RANDOM_H

#include "base/common.h"
#include "hexpert/kernels.h"

/* Folds a word into a key, through the output function of SplitMix64. */
HX_SHARED uint64_t hx_random_mix(uint64_t key, uint64_t word) {
    uint64_t x = key + (word + 1) * 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

HX_SHARED uint64_t hx_random_row_key(const hx_random *random, int64_t row) {
    const uint64_t seed = random->row_seeds ? random->row_seeds[row] : random->seed;
    const uint64_t offset = random->row_offsets ? random->row_offsets[row] : random->offset;
    const uint64_t stream = random->row_seeds ? 0 : (uint64_t)row;
    return hx_random_mix(hx_random_mix(hx_random_mix(0, seed), offset), stream);
}

/* A row's draw number `draw`, uniform in [0, 1). */
HX_SHARED double hx_random_uniform(uint64_t row_key, uint32_t draw) {
    return (double)(hx_random_mix(row_key, draw) >> 11) * 0x1p-53;
}

#endif
