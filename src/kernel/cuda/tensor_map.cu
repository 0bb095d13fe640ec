#include "kernel/cuda/tensor_map.cuh"

#include <pthread.h>

namespace hx {
namespace {

/* The driver's own function, which the program is not linked with. */
decltype(&cuTensorMapEncodeTiled) encode;

void find_encoder() {
    void **found = reinterpret_cast<void **>(&encode);
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", found, cudaEnableDefault);
#endif
}

} // namespace

/* Elements are words, since a box is at most 256 of them wide. Fetching whole lines into L2 makes
 * narrow boxes 8% faster. */
hx_status make_tensor_map(const BoxedMatrices &matrices, CUtensorMap *map) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_encoder);
    const cuuint64_t sizes[] = {(cuuint64_t)matrices.row_bytes / 4, (cuuint64_t)matrices.rows,
                                (cuuint64_t)matrices.count};
    const cuuint64_t strides[] = {(cuuint64_t)matrices.row_bytes, (cuuint64_t)matrices.stride};
    const cuuint32_t box[] = {(cuuint32_t)matrices.box_bytes / 4, (cuuint32_t)matrices.box_rows, 1};
    const cuuint32_t steps[] = {1, 1, 1};
    const CUresult result =
        encode ? encode(map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, const_cast<void *>(matrices.data),
                        sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                        CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
               : CUDA_ERROR_NOT_FOUND;
    return result == CUDA_SUCCESS
               ? HX_OK
               : HX_FAIL(HX_ERROR_DEVICE, "CUDA failed while describing weights to TMA: error %d",
                         result);
}

} // namespace hx
