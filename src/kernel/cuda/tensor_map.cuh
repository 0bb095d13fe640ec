/* TMA's tiled copies: a box of a tensor of three dimensions, in one instruction. */
#ifndef HX_KERNEL_CUDA_TENSOR_MAP_CUH
#define HX_KERNEL_CUDA_TENSOR_MAP_CUH

#include <cuda.h>

#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/mbarrier.cuh"

namespace hx {

/* Matrices of bytes. The address, and every count of bytes, is a multiple of 16. */
struct BoxedMatrices {
    const void *data;
    int64_t row_bytes, rows;
    int64_t count, stride;
    int box_bytes, box_rows;
};

hx_status make_tensor_map(const BoxedMatrices &matrices, CUtensorMap *map);

/* Starts to copy a box, whose bytes `barrier` counts. What lies outside its matrix reads as 0. The
 * target is aligned to 128 bytes, and `map` is part of a __grid_constant__ argument. */
HX_DEVICE void copy_box(void *target, const CUtensorMap &map, int first_byte, int first_row,
                        int matrix, Mbarrier &barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(target)),
                 "l"(&map), "r"(first_byte >> 2), "r"(first_row), "r"(matrix),
                 "r"(shared_address(&barrier))
                 : "memory");
}

/* The same for a run of bytes, which needs no map. */
HX_DEVICE void copy_bulk(void *target, const void *source, int bytes, Mbarrier &barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];" ::"r"(shared_address(target)),
                 "l"(source), "r"(bytes), "r"(shared_address(&barrier))
                 : "memory");
}

/* Brings a box to L2. */
HX_DEVICE void prefetch_box(const CUtensorMap &map, int first_byte, int first_row, int matrix) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
                 "r"(first_byte >> 2), "r"(first_row), "r"(matrix)
                 : "memory");
}

HX_DEVICE void prefetch_tensor_map(const CUtensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

} // namespace hx

#endif
