/* The back end is compiled twice: for tensor cores, and with HX_BASIC for the basic tier. A build
 * may lack the first. */
#ifndef HX_KERNEL_CUDA_KERNEL_SET_CUH
#define HX_KERNEL_CUDA_KERNEL_SET_CUH

#include "kernel/cuda/launch.cuh"

#ifdef HX_BASIC
#define HX_EITHER(with_tensor_cores, basic) basic
#else
#define HX_EITHER(with_tensor_cores, basic) with_tensor_cores
#endif

struct hx_kernel_set {
    const hx_backend *backend;
    const void *probe; /* a kernel, which shows whether the set has code for a card */
};

hx_kernel_set hx_tensor_core_kernels();
hx_kernel_set hx_basic_kernels();

#endif
