/* Finding a GPU and its features, choosing a tier, and opening a queue on it. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernel/cuda/kernel_set.cuh"
#include "kernel/self_check/self_check.h"

namespace hx {
namespace {

struct Tier {
    const char *name;
    Features uses;
    /* Below a card's best tier, a block gets only what the smallest card of that tier has, so
     * that one card can test what the others will run. */
    int least_shared_bytes;
    bool takes_all_shared;
};

const Tier TIERS[] = {
    {"basic", {}, 48 * 1024, true},
    {"portable", {true}, PORTABLE_SHARED_BYTES, false},
    {"tma", {true, true, true, true}, PORTABLE_SHARED_BYTES, true},
    {"hopper", {true, true, true, true, true}, PORTABLE_SHARED_BYTES, true},
};

/* CUDA does not tell what a context takes. It has a fixed part, and a stack for each thread. */
constexpr int64_t CONTEXT_BYTES = 288 << 20;
constexpr int64_t STACK_BYTES = 1024;
constexpr int64_t DRIVER_MARGIN = 256 << 20;

struct Card {
    cudaDeviceProp properties;
    char architecture[32];
    int shared_bytes; /* of a block */
    bool is_untried;
    Features has; /* and this build has code for */
    const Tier *tiers[HX_COUNT_OF(TIERS)];
    int tier_count;
};

/* ---- What differs between the makers -------------------------------------------------------- */

#ifdef __HIP__
const char MAKER[] = "AMD", MONITOR[] = "rocm-smi", DRIVER[] = "libhsa-runtime64.so.1";
const char TARGETS[] = "HX_HIP_ARCHITECTURES";

hx_status identify(Card &card) {
    const char *name = card.properties.gcnArchName;
    snprintf(card.architecture, sizeof card.architecture, "%.*s", (int)strcspn(name, ":"), name);
    card.shared_bytes = (int)card.properties.sharedMemPerBlock;
    card.is_untried = true;
    return HX_OK;
}
#else
const char MAKER[] = "NVIDIA", MONITOR[] = "nvidia-smi", DRIVER[] = "libcuda.so.1";
const char TARGETS[] = "HX_CUDA_ARCHITECTURES";

hx_status identify(Card &card) {
    const int major = card.properties.major, minor = card.properties.minor;
    snprintf(card.architecture, sizeof card.architecture, "%d%d", major, minor);
    card.shared_bytes = (int)card.properties.sharedMemPerBlockOptin;
    card.is_untried = major != 9;
    if (10 * major + minor < 61) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "%s has compute capability %d.%d and hexpert needs 6.1; use the CPU",
                       card.properties.name, major, minor);
    }
    return HX_OK;
}
#endif

#ifdef HX_WITH_TENSOR_CORES
/* A feature takes both a card that has it and code that was compiled for such a card. Only 9.0 has
 * wgmma. */
Features find_features(const Card &card) {
    cudaFuncAttributes code;
    if (cudaFuncGetAttributes(&code, hx_tensor_core_kernels().probe) != cudaSuccess) {
        cudaGetLastError();
        return {};
    }
    return {.tensor_cores = true,
            .pdl = code.ptxVersion >= 90,
            .tma = code.ptxVersion >= 90,
            .clusters = code.ptxVersion >= 90 && card.properties.clusterLaunch,
            .wgmma = code.ptxVersion == 90 && card.properties.major == 9};
}

hx_kernel_set kernels_of(const Tier &tier) {
    return tier.uses.tensor_cores ? hx_tensor_core_kernels() : hx_basic_kernels();
}
#else
Features find_features(const Card &) {
    return {};
}

hx_kernel_set kernels_of(const Tier &) {
    return hx_basic_kernels();
}
#endif

/* ---- Cards and tiers ------------------------------------------------------------------------ */

hx_status find_gpu(int index, cudaDeviceProp *properties) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        cudaGetLastError();
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "no usable %s GPU (%s); install or update the driver, or use the CPU", MAKER,
                       cudaGetErrorString(error));
    }
    HX_REQUIRE(index >= 0 && index < count, "there is no GPU %d; this machine has %d", index,
               count);
    return check(cudaGetDeviceProperties(properties, index), "describing the GPU");
}

/* Loading the first kernel also makes the context, which fails on a card that is full or taken. */
hx_status explain_missing_code(const Card &card, cudaError_t error) {
    if (error == cudaErrorMemoryAllocation || error == cudaErrorDevicesUnavailable) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "%s can't be opened (%s); %s shows which programs hold it",
                       card.properties.name, cudaGetErrorString(error), MONITOR);
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "this build can't run on %s (%s); check that %s has %s",
                   card.properties.name, cudaGetErrorString(error), TARGETS, card.architecture);
}

/* Kernels can do without clusters. */
bool suffice(const Features &has, const Features &uses) {
    return has.tensor_cores >= uses.tensor_cores && has.pdl >= uses.pdl && has.tma >= uses.tma &&
           has.wgmma >= uses.wgmma;
}

hx_status find_card(int index, Card &card) {
    card = {};
    HX_TRY(find_gpu(index, &card.properties));
    HX_TRY(identify(card));
    const DeviceScope scope(index);
    cudaFuncAttributes code;
    const cudaError_t basic_error = cudaFuncGetAttributes(&code, hx_basic_kernels().probe);
    if (basic_error != cudaSuccess) {
        cudaGetLastError();
    }
    card.has = find_features(card);
    for (const Tier &tier : TIERS) {
        if (tier.uses.tensor_cores ? suffice(card.has, tier.uses) : basic_error == cudaSuccess) {
            card.tiers[card.tier_count++] = &tier;
        }
    }
    return card.tier_count > 0 ? HX_OK : explain_missing_code(card, basic_error);
}

hx_status choose_tier(const Card &card, const char *name, const Tier **tier) {
    char names[64] = "";
    for (int i = 0; i < card.tier_count; i++) {
        *tier = card.tiers[i];
        if (name ? strcmp(name, (*tier)->name) == 0 : i == card.tier_count - 1) {
            return HX_OK;
        }
        const size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", i ? ", " : "", (*tier)->name);
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "this GPU has no tier \"%s\"; it has %s", name, names);
}

Gpu gpu_in_tier(int index, const Card &card, const Tier &tier) {
    const bool takes_all = tier.takes_all_shared && &tier == card.tiers[card.tier_count - 1];
    Gpu gpu = {index, card.properties.multiProcessorCount, card.shared_bytes,
               takes_all ? card.shared_bytes : tier.least_shared_bytes, tier.uses};
    gpu.has.clusters &= card.has.clusters;
    return gpu;
}

void write_details(hx_queue *queue, const Card &card) {
    const Gpu &gpu = gpu_of(queue);
    int driver = 0, runtime = 0;
    cudaDriverGetVersion(&driver);
    cudaRuntimeGetVersion(&runtime);
    snprintf(queue->details, sizeof queue->details,
             "architecture %s, %d multiprocessors, %d lanes, %d KiB of shared memory%s%s%s%s%s; "
             "%s %d, driver %d",
             card.architecture, gpu.multiprocessors, card.properties.warpSize,
             gpu.shared_bytes / 1024, gpu.has.tensor_cores ? ", tensor cores" : "",
             gpu.has.pdl ? ", PDL" : "", gpu.has.tma ? ", TMA" : "",
             gpu.has.clusters ? ", clusters" : "", gpu.has.wgmma ? ", wgmma" : "", HX_RUNTIME,
             runtime, driver);
}

} // namespace
} // namespace hx

const char *hx_cuda_tier_name(int32_t index) {
    hx::Card card;
    return find_card(0, card) == HX_OK && index < card.tier_count ? card.tiers[index]->name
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
    void *driver = dlopen(hx::DRIVER, RTLD_LAZY);
    if (driver) {
        dlclose(driver);
    }
    return driver != nullptr;
}

hx_status hx_cuda_outside_capture(hx_status (*work)(hx_queue *), hx_queue *queue) {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const hx_status status = work(queue);
    cudaThreadExchangeStreamCaptureMode(&mode);
    return status;
}

hx_status hx_cuda_open(hx_queue *queue, const hx_queue_args *args) {
    using namespace hx;
    Card card;
    const Tier *tier = nullptr;
    HX_TRY(find_card(args->gpu_index, card));
    HX_TRY(choose_tier(card, args->tier, &tier));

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
    *gpu = gpu_in_tier(args->gpu_index, card, *tier);
    gpu->stream = gpu->own_stream = stream;

    const cudaDeviceProp &properties = card.properties;
    queue->backend = kernels_of(*tier).backend;
    queue->state = gpu;
    queue->device = HX_DEVICE_CUDA;
    queue->threads = 1;
    queue->tier = tier->name;
    queue->driver_memory.taken = CONTEXT_BYTES + STACK_BYTES * properties.multiProcessorCount *
                                                     properties.maxThreadsPerMultiProcessor;
    queue->driver_memory.margin = DRIVER_MARGIN;
    queue->traits = {properties.integrated != 0, has_watchdog != 0, args->gpu_index};
    queue->is_untried = card.is_untried;
    snprintf(queue->name, sizeof queue->name, "%s", properties.name);
    write_details(queue, card);
    return HX_OK;
}
