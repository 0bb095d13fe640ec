/* CUDA's names for what HIP has, so that the basic tier's source builds for AMD cards. */
#ifndef HX_KERNEL_CUDA_BASIC_HIP_CUH
#define HX_KERNEL_CUDA_BASIC_HIP_CUH

#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>

#include "kernel/cuda/basic/wavefront.h"

/* ---- The runtime ---------------------------------------------------------------------------- */

#define cudaDeviceGetAttribute hipDeviceGetAttribute
#define cudaDriverGetVersion hipDriverGetVersion
#define cudaError_t hipError_t
#define cudaErrorInsufficientDriver hipErrorInsufficientDriver
#define cudaErrorNoDevice hipErrorNoDevice
#define cudaErrorNotReady hipErrorNotReady
#define cudaEvent_t hipEvent_t
#define cudaEventCreateWithFlags hipEventCreateWithFlags
#define cudaEventDestroy hipEventDestroy
#define cudaEventDisableTiming hipEventDisableTiming
#define cudaEventRecord hipEventRecord
#define cudaFree hipFree
#define cudaFuncAttributes hipFuncAttributes
#define cudaFuncGetAttributes hipFuncGetAttributes
#define cudaGetDevice hipGetDevice
#define cudaGetDeviceCount hipGetDeviceCount
#define cudaGetDeviceProperties hipGetDeviceProperties
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError
#define cudaGraph_t hipGraph_t
#define cudaGraphDestroy hipGraphDestroy
#define cudaGraphExec_t hipGraphExec_t
#define cudaGraphExecDestroy hipGraphExecDestroy
#define cudaGraphLaunch hipGraphLaunch
#define cudaHostGetDevicePointer hipHostGetDevicePointer
#define cudaHostRegister hipHostRegister
#define cudaHostRegisterMapped hipHostRegisterMapped
#define cudaHostUnregister hipHostUnregister
#define cudaLaunchKernel hipLaunchKernel
#define cudaMalloc hipMalloc
#define cudaMemGetInfo hipMemGetInfo
#define cudaMemcpyAsync hipMemcpyAsync
#define cudaMemcpyDefault hipMemcpyDefault
#define cudaRuntimeGetVersion hipRuntimeGetVersion
#define cudaSetDevice hipSetDevice
#define cudaStream_t hipStream_t
#define cudaStreamBeginCapture hipStreamBeginCapture
#define cudaStreamCaptureMode hipStreamCaptureMode
#define cudaStreamCaptureModeRelaxed hipStreamCaptureModeRelaxed
#define cudaStreamCaptureModeThreadLocal hipStreamCaptureModeThreadLocal
#define cudaStreamCreateWithFlags hipStreamCreateWithFlags
#define cudaStreamDestroy hipStreamDestroy
#define cudaStreamEndCapture hipStreamEndCapture
#define cudaStreamNonBlocking hipStreamNonBlocking
#define cudaStreamQuery hipStreamQuery
#define cudaStreamSynchronize hipStreamSynchronize
#define cudaSuccess hipSuccess
#define cudaThreadExchangeStreamCaptureMode hipThreadExchangeStreamCaptureMode

#define cudaDevAttrKernelExecTimeout hipDeviceAttributeKernelExecTimeout
#define cudaDeviceProp hipDeviceProp_t
#define cudaErrorDevicesUnavailable hipErrorContextAlreadyInUse
#define cudaErrorMemoryAllocation hipErrorOutOfMemory
#define cudaFreeHost hipHostFree
#define cudaGraphInstantiate(runnable, graph) hipGraphInstantiate(runnable, graph, NULL, NULL, 0)
#define cudaMallocHost(address, bytes) hipHostMalloc(address, bytes, hipHostMallocCoherent)
#define cudaStreamWaitEvent(stream, event) hipStreamWaitEvent(stream, event, 0)

/* ---- Warps ---------------------------------------------------------------------------------- */

/* Each of these keeps to the caller's 32 lanes, so no kernel can tell how wide a wavefront is. The
 * mask always names them all. */
#define __shfl_sync(lanes, value, lane) __shfl(value, (lane)&31, 32)
#define __shfl_xor_sync(lanes, value, distance) __shfl_xor(value, distance, 32)
#define __shfl_up_sync(lanes, value, distance) __shfl_up(value, distance, 32)
#define __shfl_down_sync(lanes, value, distance) __shfl_down(value, distance, 32)
#define __ballot_sync(lanes, vote) hx_votes_of_warp(__ballot(vote), __lane_id())
#define __any_sync(lanes, vote) (__ballot_sync(lanes, vote) != 0)
#define __all_sync(lanes, vote) (__ballot_sync(lanes, !(vote)) == 0)
#define __syncwarp() hx::sync_wavefront()

/* ---- Instructions --------------------------------------------------------------------------- */

#define __byte_perm(low, high, selector)                                                           \
    __builtin_amdgcn_perm(high, low, hx_byte_selector(selector))
#define __dp4a(first, second, sum) hx::dot_signed_bytes(first, second, sum)
#define __ldcg(address) (*(address)) /* it matters only under PDL */
#define __ldcv(address) hx::load_uncached(address)

namespace hx {

template <typename T>
__device__ T load_uncached(const T *source) {
    T value;
    for (size_t i = 0; i < sizeof value / sizeof(int); i++) {
        reinterpret_cast<int *>(&value)[i] = reinterpret_cast<const volatile int *>(source)[i];
    }
    return value;
}

/* Lanes run in step, so it is enough to order their accesses. */
__device__ inline void sync_wavefront() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

/* One instruction on the cards that have it. */
__device__ inline int dot_signed_bytes(int first, int second, int sum) {
    char4 bytes[2];
    __builtin_memcpy(&bytes[0], &first, sizeof first);
    __builtin_memcpy(&bytes[1], &second, sizeof second);
    return amd_mixed_dot(bytes[0], bytes[1], sum, false);
}

/* The counter is taken to run at 100 MHz. Only profiles and time limits depend on that. */
__device__ inline uint64_t wall_clock_nanoseconds() {
#ifdef __HIP_DEVICE_COMPILE__
    return 10 * wall_clock64();
#else
    return 0; /* the host's pass has no such function, and never calls this one */
#endif
}

} // namespace hx

#endif
