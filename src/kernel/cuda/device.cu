/* A GPU as a device: memory, the stream, launches and graphs. */
#include <cstdlib>

#include "kernel/cuda/kernel_set.cuh"

struct hx_graph {
    cudaGraphExec_t runnable;
    void *programs;
};

namespace hx {
namespace {

hx_status memory(const hx_queue *queue, uint64_t *total, uint64_t *available) {
    const DeviceScope scope(gpu_of(queue).index);
    return check(cudaMemGetInfo(available, total), "asking for the free memory");
}

hx_status alloc(hx_queue *queue, size_t bytes, void **address) {
    const DeviceScope scope(gpu_of(queue).index);
    const cudaError_t error = cudaMalloc(address, bytes);
    if (error != cudaErrorMemoryAllocation) {
        return check(error, "allocating memory");
    }
    cudaGetLastError();
    uint64_t total = 0;
    uint64_t available = 0;
    HX_TRY(memory(queue, &total, &available));
    return HX_FAIL(HX_ERROR_MEMORY, "%zu MiB of GPU memory were needed and %zu MiB are free",
                   (size_t)hx_ceil_div(bytes, 1 << 20), (size_t)(available >> 20));
}

void release(hx_queue *queue, void *address) {
    const DeviceScope scope(gpu_of(queue).index);
    cudaFree(address);
}

hx_status alloc_pinned(hx_queue *queue, size_t bytes, void **address) {
    const DeviceScope scope(gpu_of(queue).index);
    return check(cudaMallocHost(address, bytes), "pinning host memory");
}

void release_staging(hx_queue *queue, void *address) {
    const DeviceScope scope(gpu_of(queue).index);
    cudaFreeHost(address);
}

hx_status copy(hx_queue *queue, void *target, const void *source, size_t bytes) {
    HX_TRY(flush_run(queue));
    const Gpu &gpu = gpu_of(queue);
    const DeviceScope scope(gpu.index);
    return check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, gpu.stream), "copying");
}

hx_status wait(hx_queue *queue) {
    HX_TRY(flush_run(queue));
    const DeviceScope scope(gpu_of(queue).index);
    return check(cudaStreamSynchronize(gpu_of(queue).stream), "running kernels");
}

void clock_next(hx_queue *queue, uint64_t *nanoseconds) {
    gpu_of(queue).clock = nanoseconds;
}

void set_stream(hx_queue *queue, void *stream) {
    gpu_of(queue).stream = static_cast<cudaStream_t>(stream);
}

hx_status begin_graph(hx_queue *queue) {
    const Gpu &gpu = gpu_of(queue);
    const DeviceScope scope(gpu.index);
    return check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal),
                 "starting a graph");
}

void destroy(const hx_graph &graph) {
    if (graph.runnable) {
        cudaGraphExecDestroy(graph.runnable);
    }
    cudaFree(graph.programs);
}

hx_status build_graph(Gpu &gpu, hx_graph &graph) {
    cudaGraph_t recorded = nullptr;
    cudaError_t error = cudaStreamEndCapture(gpu.stream, &recorded);
    if (error == cudaSuccess) {
        error = cudaGraphInstantiate(&graph.runnable, recorded);
        cudaGraphDestroy(recorded);
    }
    const hx_status status = end_graph_programs(gpu, &graph.programs);
    return error == cudaSuccess ? status : check(error, "building a graph");
}

hx_status end_graph(hx_queue *queue, hx_graph **graph) {
    const DeviceScope scope(gpu_of(queue).index);
    hx_graph built = {};
    const hx_status status = build_graph(gpu_of(queue), built);
    *graph = status == HX_OK ? static_cast<hx_graph *>(malloc(sizeof built)) : nullptr;
    if (!*graph) {
        destroy(built);
        return status == HX_OK ? HX_FAIL(HX_ERROR_MEMORY, "no memory for a graph") : status;
    }
    **graph = built;
    return HX_OK;
}

hx_status launch_graph(hx_queue *queue, hx_graph *graph) {
    const DeviceScope scope(gpu_of(queue).index);
    return check(cudaGraphLaunch(graph->runnable, gpu_of(queue).stream), "launching a graph");
}

void free_graph(hx_graph *graph) {
    destroy(*graph);
    free(graph);
}

hx_status open_side(const hx_queue *queue, hx_queue **side) {
    const hx_queue_args args = {sizeof args, HX_DEVICE_CUDA, gpu_of(queue).index, 0, queue->tier};
    return hx_queue_create(&args, side);
}

/* An event can be recorded only on its own card, but any card can wait for it. */
hx_status follow(hx_queue *queue, hx_queue *other) {
    HX_TRY(flush_run(queue));
    HX_TRY(flush_run(other));
    Gpu &gpu = gpu_of(other);
    const DeviceScope scope(gpu.index);
    if (!gpu.event) {
        HX_TRY(check(cudaEventCreateWithFlags(&gpu.event, cudaEventDisableTiming),
                     "creating an event"));
    }
    HX_TRY(check(cudaEventRecord(gpu.event, gpu.stream), "marking a stream"));
    const DeviceScope waiting(gpu_of(queue).index);
    return check(cudaStreamWaitEvent(gpu_of(queue).stream, gpu.event), "ordering two streams");
}

hx_status poll(hx_queue *queue, bool *is_idle) {
    HX_TRY(flush_run(queue));
    const DeviceScope scope(gpu_of(queue).index);
    const cudaError_t error = cudaStreamQuery(gpu_of(queue).stream);
    *is_idle = error == cudaSuccess;
    return error == cudaErrorNotReady ? HX_OK : check(error, "running kernels");
}

void unpin(hx_queue *queue, void *address) {
    const DeviceScope scope(gpu_of(queue).index);
    cudaHostUnregister(address);
}

hx_status pin(hx_queue *queue, void *address, size_t bytes, void **on_device) {
    const DeviceScope scope(gpu_of(queue).index);
    HX_TRY(check(cudaHostRegister(address, bytes, cudaHostRegisterMapped), "pinning host memory"));
    const cudaError_t error = cudaHostGetDevicePointer(on_device, address, 0);
    if (error != cudaSuccess) {
        unpin(queue, address);
    }
    return check(error, "mapping host memory");
}

#ifdef HX_BASIC
hx_status enqueue(Gpu &gpu, const void *kernel, const Grid &grid, int, void **arguments) {
#ifndef __HIP__
    if (grid.shared_bytes > 48 * 1024) {
        HX_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          gpu.most_shared_bytes),
                     "reserving shared memory"));
    }
#endif
    return check(cudaLaunchKernel(kernel, dim3((unsigned)grid.blocks), dim3((unsigned)grid.threads),
                                  arguments, grid.shared_bytes, gpu.stream),
                 "launching a kernel");
}
#else
/* Two kernels share a multiprocessor only if they agree on its shared memory carveout, so all ask
 * for the most shared memory. The limit is the same for every launch, lest threads race on it. */
hx_status allow_shared_memory(const Gpu &gpu, const void *kernel, size_t bytes) {
    if (bytes > 40 * 1024) {
        HX_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          gpu.most_shared_bytes),
                     "reserving shared memory"));
    }
    return check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      cudaSharedmemCarveoutMaxShared),
                 "loading a kernel");
}

/* See spread_out(). */
size_t take_shared_memory(Gpu &gpu, const Grid &grid) {
    const size_t smaller_half = half_shared_limit(gpu);
    const bool takes_half = gpu.has.pdl && grid.spread && grid.blocks <= gpu.multiprocessors &&
                            grid.shared_bytes <= smaller_half;
    gpu.took_larger_half = takes_half && !gpu.took_larger_half;
    return takes_half ? smaller_half + (gpu.took_larger_half ? 2048 : 0) : grid.shared_bytes;
}

constexpr int MOST_ATTRIBUTES = 3;

unsigned list_attributes(const Gpu &gpu, const Grid &grid, int cluster_blocks,
                         cudaLaunchAttribute (&list)[MOST_ATTRIBUTES]) {
    unsigned count = 0;
    const auto add = [&](cudaLaunchAttributeID id) -> auto & {
        list[count] = {id};
        return list[count++].val;
    };
    if (gpu.has.pdl && !gpu.forgoes_pdl) {
        add(cudaLaunchAttributeProgrammaticStreamSerialization)
            .programmaticStreamSerializationAllowed = 1;
    }
    if (cluster_blocks > 1) {
        add(cudaLaunchAttributeClusterDimension).clusterDim = {(unsigned)cluster_blocks, 1, 1};
    }
    if (grid.cooperative) {
        add(cudaLaunchAttributeCooperative).cooperative = 1;
    }
    return count;
}

hx_status enqueue(Gpu &gpu, const void *kernel, const Grid &grid, int cluster_blocks,
                  void **arguments) {
    const size_t shared_bytes = take_shared_memory(gpu, grid);
    HX_TRY(allow_shared_memory(gpu, kernel, shared_bytes));

    cudaLaunchAttribute attributes[MOST_ATTRIBUTES];
    const cudaLaunchConfig_t config = {
        .gridDim = dim3((unsigned)grid.blocks),
        .blockDim = dim3((unsigned)grid.threads),
        .dynamicSmemBytes = shared_bytes,
        .stream = gpu.stream,
        .attrs = attributes,
        .numAttrs = list_attributes(gpu, grid, cluster_blocks, attributes),
    };
    gpu.follows_megakernel = gpu.forgoes_pdl = false;
    return check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}
#endif

} // namespace

const hx_device_functions device_functions = {
    .alloc = alloc,
    .free = release,
    .alloc_pinned = alloc_pinned,
    .free_pinned = release_staging,
    .copy = copy,
    .wait = wait,
    .memory = memory,
    .clock_next = clock_next,
    .set_stream = set_stream,
    .begin_graph = begin_graph,
    .end_graph = end_graph,
    .launch_graph = launch_graph,
    .free_graph = free_graph,
    .begin_fusing = HX_EITHER(begin_fusing, nullptr),
    .end_fusing = HX_EITHER(end_fusing, nullptr),
    .open_side = open_side,
    .follow = follow,
    .poll = poll,
    .pin = pin,
    .unpin = unpin,
};

hx_status launch_untyped(hx_queue *queue, const void *kernel, const Grid &grid,
                         const void *argument) {
    return launch_untyped_in_clusters(queue, kernel, grid, 1, argument);
}

hx_status launch_untyped_in_clusters(hx_queue *queue, const void *kernel, const Grid &grid,
                                     int cluster_blocks, const void *argument) {
    HX_REQUIRE(grid.blocks <= INT32_MAX,
               "the operation is too large for one launch; split the batch");
    HX_TRY(flush_run(queue));
    Gpu &gpu = gpu_of(queue);
    const DeviceScope scope(gpu.index);
    uint64_t *clock = gpu.clock;
    gpu.clock = nullptr;
    void *arguments[] = {const_cast<void *>(argument), &clock};
    return enqueue(gpu, kernel, grid, cluster_blocks, arguments);
}

} // namespace hx
