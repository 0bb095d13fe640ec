#include "engine/stage_plan.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "engine/ranks.h"
#include "engine/stage.h"
#include "engine/workspace.h"

enum {
    CPU_WORKSPACE = 512 << 20,
    RAM_FOR_OTHERS = 1 << 30, /* memory that can't be paged out must leave the system some */
};

/* ---- The device ----------------------------------------------------------------------------- */

/* Without a queue, this is the CPU. */
static hx_status describe(hx_queue *queue, hx_stage_device *device) {
    const hx_queue_args one_thread = {sizeof one_thread, HX_DEVICE_CPU, .threads = 1};
    hx_queue_info info = {.size = sizeof info, .name = ""};
    hx_queue *own = NULL;
    HX_TRY(queue ? HX_OK : hx_queue_create(&one_thread, &own));
    const hx_status status = hx_queue_describe(own ? own : queue, &info);
    snprintf(device->name, sizeof device->name, "%s", info.name);
    device->available = (int64_t)info.free_memory;
    hx_queue_destroy(own);
    return status;
}

hx_status hx_describe_device(hx_stage_plan *plan, int64_t sharers) {
    const hx_engine_args *args = &plan->args;
    hx_stage_device *device = &plan->device;
    HX_TRY(describe(args->queue, device));
    device->is_gpu = args->queue && hx_queue_is_gpu(args->queue);
    device->ram_cap = args->ram;
    if (device->is_gpu) {
        const hx_driver_memory driver = hx_driver_memory_of(args->queue);
        const hx_gpu_traits traits = hx_gpu_traits_of(args->queue);
        device->gpu_index = traits.index;
        device->driver_bytes = driver.taken + driver.margin;
        device->available += driver.taken - (traits.is_integrated ? RAM_FOR_OTHERS : 0);
    }
    const int64_t cap = device->is_gpu ? args->gpu_memory : args->ram;
    device->available = hx_max(device->available / sharers, 1);
    device->is_capped = device->is_gpu && cap > 0 && cap <= device->available;
    device->available = cap > 0 ? hx_min(device->available, cap) : device->available;
    return HX_OK;
}

/* ---- All weights on the device -------------------------------------------------------------- */

static int64_t weight_bytes(const hx_stage_plan *plan, const hx_model *part, bool offload) {
    const hx_model *head = plan->extras.head;
    return hx_weight_bytes(part, offload) + (head ? hx_weight_bytes(head, false) : 0) +
           plan->extras.other_bytes;
}

static void size_cache(const hx_model *part, const hx_model *head, hx_engine_info *info) {
    for (hx_page_kind kind = 0; kind < HX_PAGE_KINDS; kind++) {
        const int64_t bytes = hx_page_bytes(part, info->cache_type, kind) +
                              (head ? hx_page_bytes(head, info->cache_type, kind) : 0);
        const int64_t pages = hx_pool_pages(&part->info, info, kind);
        info->cache_bytes += hx_min(pages, hx_pages_for(HX_MAX_CACHE_TOKENS)) * bytes;
        info->sequence_bytes += hx_min(hx_pages_per_sequence(&part->info, kind), pages) * bytes;
    }
}

/* The workspace is measured on a sample of shapes, so part of the driver's margin backs it. */
static hx_status size_reserve(hx_stage_plan *plan, const hx_model *part) {
    hx_stage_needs *needs = &plan->needs;
    int64_t workspace = CPU_WORKSPACE;
    if (plan->device.is_gpu && needs->info.cache_tokens <= HX_MAX_CACHE_TOKENS) {
        HX_TRY(hx_estimate_workspace(plan, part, &workspace));
    }
    if (plan->device.is_gpu && plan->args.gpu_memory > 0) {
        needs->workspace_limit = workspace + hx_driver_memory_of(plan->args.queue).margin / 2;
    }
    needs->info.reserve_bytes = workspace + plan->device.driver_bytes;
    return HX_OK;
}

static hx_status plan_whole(hx_stage_plan *plan, hx_model *part) {
    const hx_model *whole = plan->args.model;
    hx_engine_info *info = &plan->needs.info;
    plan->needs = (hx_stage_needs){plan->task.sizes, .streams_layers = plan->task.may_stream &&
                                                                       hx_can_stream(whole, part)};
    if (plan->needs.streams_layers) {
        hx_leave_to_streamer(part);
        info->weight_bytes = hx_streamer_bytes(whole, part, info);
        info->stream_from = plan->args.stream_from ? plan->args.stream_from : HX_STREAM_LAYERS_FROM;
    }
    info->weight_bytes += weight_bytes(plan, part, false);
    size_cache(part, plan->extras.head, info);
    info->buffer_bytes = hx_stage_buffer_bytes(plan, part);
    HX_TRY(size_reserve(plan, part));
    info->spare_bytes = plan->device.available - hx_total_bytes(info);
    return HX_OK;
}

/* ---- Experts in RAM ------------------------------------------------------------------------- */

/* An integrated GPU's expert cache would be a second copy in RAM. */
static bool caches_experts(const hx_stage_plan *plan) {
    return plan->task.experts != HX_EXPERTS_CPU &&
           !hx_gpu_traits_of(plan->args.queue).is_integrated;
}

/* Double-buffer expert uploads, half a layer in each buffer, so that PCIe stays busy. Smaller ones
 * cost the GPU more passes, but leave more room for the cache. */
static int64_t choose_staging_bytes(const hx_stage_plan *plan, int64_t largest_expert,
                                    int64_t room) {
    const int64_t experts = plan->args.model->info.experts;
    const int64_t padding = (int64_t)HX_MOST_EXPERT_PARTS * HX_ALIGNMENT;
    const int64_t fewest = hx_ceil_div(experts, HX_MOST_UPLOADS - 1);
    const int64_t fitting = (room / 2 - padding) / largest_expert;
    const int64_t fair = caches_experts(plan) ? fitting / 4 : fitting;
    const int64_t count = hx_max(hx_min(fair, hx_ceil_div(experts, 2)), fewest);
    return !plan->task.exact && count <= fitting ? count * largest_expert + padding : 0;
}

static void size_offload(hx_stage_plan *plan, const hx_model *part, int64_t room) {
    int64_t largest_expert = 1;
    int64_t padding = 0;
    for (int64_t layer = 0; layer < part->info.layers; layer++) {
        const hx_expert_parts parts = hx_parts_of(part, layer);
        largest_expert = hx_max(largest_expert, parts.total_bytes);
        padding += hx_size_class_of(part, layer) == layer ? parts.count * HX_ALIGNMENT : 0;
    }
    hx_offload_sizes *sizes = &plan->needs.offload;
    *sizes = (hx_offload_sizes){.batch = plan->needs.info.batch, .staging_bytes = 1};
    const int64_t for_staging = room - hx_offload_bytes(part, sizes);
    sizes->staging_bytes = choose_staging_bytes(plan, largest_expert, for_staging);
    const int64_t for_cache = hx_max(room - hx_offload_bytes(part, sizes) - padding, 0);
    if (caches_experts(plan)) {
        sizes->share = (double)for_cache / (double)part->info.expert_bytes;
    }
}

static void count_experts(hx_stage_needs *needs, const hx_model *part) {
    hx_engine_info *info = &needs->info;
    for (int32_t layer = 0; layer < part->info.layers; layer++) {
        const int32_t size_class = hx_size_class_of(part, layer);
        const int64_t slots =
            size_class == layer ? hx_slots_in_class(part, size_class, needs->offload.share) : 0;
        info->ram_experts += size_class == HX_NO_SIZE_CLASS ? 0 : part->info.experts;
        info->gpu_experts += slots;
        info->gpu_expert_bytes += slots * hx_parts_of(part, layer).total_bytes;
    }
    info->ram_bytes = part->info.expert_bytes;
}

/* What is spare beside all that must be on the GPU goes to the staging buffers and the expert
 * cache. */
static void plan_offload(hx_stage_plan *plan, const hx_model *part) {
    hx_stage_needs *needs = &plan->needs;
    hx_engine_info *info = &needs->info;
    info->weight_bytes = weight_bytes(plan, part, true);
    size_offload(plan, part,
                 hx_min(plan->device.available - hx_total_bytes(info),
                        caches_experts(plan) ? part->info.expert_bytes : INT64_MAX));
    count_experts(needs, part);
    info->weight_bytes += info->gpu_expert_bytes;
    info->buffer_bytes += hx_offload_bytes(part, &needs->offload) - info->gpu_expert_bytes;
    info->spare_bytes = plan->device.available - hx_total_bytes(info);
    info->stream_from = needs->offload.staging_bytes > 0 ? plan->args.stream_from : 0;
}

/* ---- Experts on the disk -------------------------------------------------------------------- */

/* Only what `ram` allows can be too little. Of free RAM, the system has the last word. */
static void page_experts(hx_stage_plan *plan, const hx_model *part, int64_t room, int64_t allowed) {
    const int64_t least = hx_least_resident_bytes(part);
    plan->needs.missing_ram = plan->args.ram > 0 ? hx_max(least - allowed, 0) : 0;
    plan->needs.info.paged = true;
    plan->needs.info.disk_bytes = hx_max(part->info.expert_bytes - hx_max(room, least), 0);
}

/* The stages of one process share its RAM by the size of their experts. */
static hx_status page_beside_gpu(hx_stage_plan *plan, const hx_model *part) {
    const hx_ranks *ranks = plan->extras.ranks;
    const hx_engine_info *info = &plan->needs.info;
    hx_stage_device cpu;
    HX_TRY(describe(plan->args.cpu_queue, &cpu));
    int64_t room = (cpu.available - RAM_FOR_OTHERS) / (ranks ? ranks->on_machine : 1);
    room -= hx_gpu_traits_of(plan->args.queue).is_integrated ? hx_total_bytes(info) : 0;
    room = plan->args.ram > 0 ? hx_min(room, plan->args.ram) : room;
    const double share =
        ranks ? 1 : (double)info->ram_bytes / (double)plan->args.model->info.expert_bytes;
    room = (int64_t)(share * (double)room);
    if (info->ram_bytes > room) {
        page_experts(plan, part, room, (int64_t)fmin(share * (double)plan->args.ram, 0x1p62));
    }
    return HX_OK;
}

/* An unused part of the cache takes no RAM, so without a cap only the weights have to fit. */
static void page_on_cpu(hx_stage_plan *plan, const hx_model *part) {
    const hx_engine_info *info = &plan->needs.info;
    if (plan->args.ram > 0 ? info->spare_bytes < 0 : info->weight_bytes > plan->device.available) {
        const int64_t left = plan->device.available == plan->args.ram ? 0 : RAM_FOR_OTHERS;
        const int64_t fixed = hx_total_bytes(info) - part->info.expert_bytes;
        page_experts(plan, part, plan->device.available - left - fixed, plan->args.ram - fixed);
    }
}

/* ---- In order ------------------------------------------------------------------------------- */

static hx_status plan_part(hx_stage_plan *plan, hx_model *part) {
    HX_TRY(plan_whole(plan, part));
    if (!plan->device.is_gpu) {
        page_on_cpu(plan, part);
        return HX_OK;
    }
    const bool keeps_experts =
        plan->task.experts == HX_EXPERTS_GPU ||
        (plan->task.experts == HX_EXPERTS_AUTO && plan->needs.info.spare_bytes >= 0);
    if (keeps_experts || part->info.expert_bytes == 0) {
        return HX_OK;
    }
    plan_offload(plan, part);
    return page_beside_gpu(plan, part);
}

hx_status hx_plan_stage(hx_stage_plan *plan) {
    hx_model *part = NULL;
    HX_TRY(hx_make_part(plan->args.model, plan->task.layers, plan->extras.head, &part));
    const hx_status status = plan_part(plan, part);
    hx_free_part(part);
    return status;
}

/* ---- Shortages ------------------------------------------------------------------------------ */

typedef struct subject {
    char text[160];
} subject;

static subject subject_of(const hx_stage_plan *plan) {
    const hx_layer_range layers = plan->task.layers;
    subject named = {"the model"};
    if (plan->device.host[0]) {
        snprintf(named.text, sizeof named.text, "the stage of rank %d on %s", plan->device.rank,
                 plan->device.host);
    } else if (layers.end - layers.first < plan->args.model->info.layers) {
        snprintf(named.text, sizeof named.text, "the stage of layers %d to %d", (int)layers.first,
                 (int)layers.end - 1);
    }
    return named;
}

hx_status hx_check_ram(const hx_stage_plan *plan) {
    if (plan->needs.missing_ram == 0) {
        return HX_OK;
    }
    return HX_FAIL(HX_ERROR_MEMORY,
                   "`ram` allows %" PRId64 " MiB, and %s needs %" PRId64
                   " MiB more for what can't stay on the disk; raise it, or use a smaller "
                   "`context` or `batch`",
                   plan->device.ram_cap >> 20, subject_of(plan).text,
                   hx_ceil_div(plan->needs.missing_ram, 1 << 20));
}

static const char *mend_for_shortage(const hx_stage_plan *plan) {
    const hx_stage_device *device = &plan->device;
    if (plan->args.experts == HX_EXPERTS_GPU && device->is_gpu &&
        plan->args.model->info.expert_bytes > 0) {
        return "`experts` auto, which keeps some in RAM";
    }
    return device->is_gpu &&
                   plan->needs.info.weight_bytes + device->driver_bytes >= device->available
               ? "`device` cpu, or a smaller quantization"
               : "a smaller `context` or `batch`, or `cache_type` q8_0";
}

hx_status hx_report_shortage(const hx_stage_plan *plan) {
    const hx_engine_info *info = &plan->needs.info;
    const hx_stage_device *device = &plan->device;
    return HX_FAIL(HX_ERROR_MEMORY,
                   "%s needs %" PRId64 " MiB (weights %" PRId64 ", cache %" PRId64
                   ", buffers and reserve %" PRId64 ") and %s %s %" PRId64 " MiB; use %s",
                   subject_of(plan).text, hx_total_bytes(info) >> 20, info->weight_bytes >> 20,
                   info->cache_bytes >> 20, (info->buffer_bytes + info->reserve_bytes) >> 20,
                   device->is_capped ? "`gpu_memory`" : device->name,
                   device->is_capped ? "allows" : "has room for", device->available >> 20,
                   mend_for_shortage(plan));
}
