/* The arithmetic by which an AMD card stands in for CUDA's instructions. It is C, so that it can be
 * tested without one. */
#ifndef HX_KERNEL_CUDA_BASIC_WAVEFRONT_H
#define HX_KERNEL_CUDA_BASIC_WAVEFRONT_H

#include <stdint.h>

#include "base/common.h"

/* Of a wavefront's ballot, the bits of the 32 lanes that `lane` is among. */
HX_SHARED uint32_t hx_votes_of_warp(uint64_t ballot, uint32_t lane) {
    return (uint32_t)(ballot >> (lane & 32));
}

/* __byte_perm names each of four bytes in a nibble, and v_perm_b32 in a byte. */
HX_SHARED uint32_t hx_byte_selector(uint32_t nibbles) {
    const uint32_t pairs = (nibbles & 0xff) | (nibbles & 0xff00) << 8;
    return (pairs | pairs << 4) & 0x07070707U;
}

#endif
