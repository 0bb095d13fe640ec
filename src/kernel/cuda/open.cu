/* Finding a GPU, choosing its tier and opening a queue on it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/cuda/launch.cuh"

namespace hx {
namespace {

const char *const TIERS[] = {"portable", "hopper"};
constexpr int HOPPER_TIER = 1;

/* CUDA does not tell what a context takes. It has a fixed part, and a stack for each thread. */
constexpr int64_t CONTEXT_BYTES = 288 << 20;
constexpr int64_t STACK_BYTES = 1024;
constexpr int64_t DRIVER_MARGIN = 256 << 20;

__global__ void probe_kernel() {}

void close_queue(hx_queue *queue) {
    const DeviceScope scope(gpu_of(queue).index);
    close_recorder(gpu_of(queue));
    cudaStreamDestroy(gpu_of(queue).own_stream);
    if (gpu_of(queue).event) {
        cudaEventDestroy(gpu_of(queue).event);
    }
    free(queue->state);
}

const hx_backend BACKEND = {
    .device = &device_functions,
    .close = close_queue,
    .plan_matmul = plan_matmul,
    .run_matmul = offer_matmul,
    .attention = attention,
    .rope_and_attention = offer_rope_and_attention,
    .attention_on_team = nullptr,
    .delta_net = offer_delta_net,
    .index_blocks = index_blocks,
    .sample_top_p = sample_top_p,
    .sample_logits = sample_logits,
    .route = offer_route,
    .group_slots = group_slots,
    .ungroup_slots = ungroup_slots,
    .attention_merge = attention_merge,
    .rope = rope,
    .gather = gather,
    .add_norm = offer_add_norm,
    .elementwise = offer_elementwise,
    .depth_attention = depth_attention,
    .clip_heads = clip_heads,
    .blend = blend,
    .gate_few_messages = gate_few_messages,
    .bias_logits = bias_logits,
    .mask_logits = mask_logits,
    .score_logits = score_logits,
    .inject_streams = inject_streams,
    .blend_streams = blend_streams,
    .add_ngrams = add_ngrams,
    .can_mix_streams = can_mix_streams,
    .mix_streams = mix_streams,
    .read_through = read_through,
    .post_handoff = post_handoff,
    .receive_fetch_ids = receive_fetch_ids,
    .collect_handoff = collect_handoff,
    .fetch_experts = fetch_experts,
};

hx_status find_gpu(int index, cudaDeviceProp *properties) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        cudaGetLastError();
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "no usable NVIDIA GPU (%s); install or update the driver, or use the CPU",
                       cudaGetErrorString(error));
    }
    HX_REQUIRE(index >= 0 && index < count, "there is no GPU %d; this machine has %d", index,
               count);
    return check(cudaGetDeviceProperties(properties, index), "describing the GPU");
}

/* Loading the first kernel also makes the context, which fails on a card that is full or taken. */
hx_status explain_missing_code(const cudaDeviceProp &card, cudaError_t error) {
    cudaGetLastError();
    if (error == cudaErrorMemoryAllocation || error == cudaErrorDevicesUnavailable) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "%s can't be opened (%s); nvidia-smi shows which programs hold it",
                       card.name, cudaGetErrorString(error));
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED,
                   "this build can't run on %s (%s); check that HX_CUDA_ARCHITECTURES has %d%d",
                   card.name, cudaGetErrorString(error), card.major, card.minor);
}

/* How many of TIERS the card can run, which also depends on the code that the build holds for it.
 */
hx_status count_tiers(int index, cudaDeviceProp *properties, int *count) {
    HX_TRY(find_gpu(index, properties));
    if (properties->major < 8) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "%s has compute capability %d.%d and hexpert needs 8.0; use the CPU",
                       properties->name, properties->major, properties->minor);
    }
    const DeviceScope scope(index);
    cudaFuncAttributes code;
    const cudaError_t error = cudaFuncGetAttributes(&code, probe_kernel);
    if (error != cudaSuccess) {
        return explain_missing_code(*properties, error);
    }
    *count = properties->major == 9 && code.ptxVersion == 90 ? HOPPER_TIER + 1 : 1;
    return HX_OK;
}

hx_status choose_tier(const char *name, int count, int *tier) {
    for (*tier = count - 1; *tier >= 0; --*tier) {
        if (!name || strcmp(name, TIERS[*tier]) == 0) {
            return HX_OK;
        }
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "this GPU has no tier \"%s\"; it has portable%s", name,
                   count > HOPPER_TIER ? " and hopper" : "");
}

} // namespace
} // namespace hx

const char *hx_cuda_tier_name(int32_t index) {
    cudaDeviceProp properties;
    int count = 0;
    return hx::count_tiers(0, &properties, &count) == HX_OK && index < count ? hx::TIERS[index]
                                                                             : nullptr;
}

/* The runtime gives one error for a driver that is too old and for none at all. */
bool hx_cuda_is_expected(void) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    cudaGetLastError();
    if (error != cudaErrorInsufficientDriver) {
        return error != cudaErrorNoDevice;
    }
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (driver) {
        dlclose(driver);
    }
    return driver != nullptr;
}

hx_status hx_cuda_open(hx_queue *queue, const hx_queue_args *args) {
    using namespace hx;
    cudaDeviceProp properties;
    int tiers = 0;
    int tier = 0;
    HX_TRY(count_tiers(args->gpu_index, &properties, &tiers));
    HX_TRY(choose_tier(args->tier, tiers, &tier));

    const DeviceScope scope(args->gpu_index);
    int has_watchdog = 0;
    HX_TRY(
        check(cudaDeviceGetAttribute(&has_watchdog, cudaDevAttrKernelExecTimeout, args->gpu_index),
              "describing the GPU"));
    cudaStream_t stream = nullptr;
    HX_TRY(check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
    Gpu *gpu = static_cast<Gpu *>(malloc(sizeof(Gpu)));
    if (!gpu) {
        cudaStreamDestroy(stream);
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a queue");
    }
    const bool is_hopper = tier == HOPPER_TIER;
    *gpu = {args->gpu_index,
            properties.multiProcessorCount,
            (int)properties.sharedMemPerBlockOptin,
            is_hopper ? (int)properties.sharedMemPerBlockOptin : PORTABLE_SHARED_BYTES,
            {true, is_hopper, is_hopper, is_hopper, is_hopper},
            stream,
            stream};

    queue->backend = &BACKEND;
    queue->state = gpu;
    queue->device = HX_DEVICE_CUDA;
    queue->threads = 1;
    queue->tier = TIERS[tier];
    queue->driver_memory.taken = CONTEXT_BYTES + STACK_BYTES * properties.multiProcessorCount *
                                                     properties.maxThreadsPerMultiProcessor;
    queue->driver_memory.margin = DRIVER_MARGIN;
    queue->traits = {properties.integrated != 0, has_watchdog != 0, args->gpu_index};
    snprintf(queue->name, sizeof queue->name, "%s", properties.name);
    return HX_OK;
}
