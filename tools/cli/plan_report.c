#include "cli/plan_report.h"

#include <inttypes.h>

/* A CPU's weights include those on the disk. */
static int64_t weights_held(const hx_engine_info *plan) {
    return plan->weight_bytes - (plan->ram_experts > 0 ? 0 : plan->disk_bytes);
}

static int64_t total_of(const hx_stage_device *device, const hx_engine_info *plan) {
    const int64_t reserve = device->is_gpu ? plan->reserve_bytes : 0;
    return weights_held(plan) + plan->cache_bytes + plan->buffer_bytes + reserve;
}

static void print_paging(FILE *stream, const hx_engine_info *plan) {
    if (plan->disk_bytes > 0) {
        fprintf(stream, "Disk          %s of the least used experts, which are slow to read\n",
                hx_in_units(plan->disk_bytes).text);
    } else if (plan->paged) {
        fprintf(stream,
                "warning: %s of weights don't fit in the free RAM, so they are read from the file "
                "as needed, which is slow; a smaller quantization would be quicker\n",
                hx_in_units(plan->ram_experts ? plan->ram_bytes : plan->weight_bytes).text);
    }
}

static void print_only_stage(FILE *stream, const hx_stage_device *device,
                             const hx_engine_info *plan) {
    const bool on_gpu = device->is_gpu;
    fprintf(stream, "%-14s%s\n", on_gpu ? "GPU memory" : "Memory",
            hx_in_units(total_of(device, plan)).text);
    fprintf(stream, "  weights     %s\n",
            hx_in_units(weights_held(plan) - plan->gpu_expert_bytes).text);
    if (plan->ram_experts > 0) {
        fprintf(stream, "  experts     %s for %" PRId64 " of %" PRId64 "\n",
                hx_in_units(plan->gpu_expert_bytes).text, plan->gpu_experts, plan->ram_experts);
    }
    fprintf(stream, "  cache       %s for %" PRId64 " tokens in %s\n",
            hx_in_units(plan->cache_bytes).text, plan->context, hx_type_name(plan->cache_type));
    fprintf(stream, "  buffers     %s for steps of %" PRId64 " tokens\n",
            hx_in_units(plan->buffer_bytes).text, plan->batch);
    if (on_gpu) {
        fprintf(stream, "  reserve     %s for the workspace and the driver\n",
                hx_in_units(plan->reserve_bytes).text);
    }
    if (plan->ram_experts > 0) {
        fprintf(stream, "RAM           %s for %s experts\n",
                hx_in_units(plan->ram_bytes - plan->disk_bytes).text,
                plan->disk_bytes > 0 ? "the most used" : "all");
    }
    if (on_gpu && plan->spare_bytes < 0) {
        fprintf(stream, "warning: that is %s more than the GPU can give\n",
                hx_in_units(-plan->spare_bytes).text);
    }
    print_paging(stream, plan);
}

static void print_stage(FILE *stream, const hx_stage_plan *stage) {
    const hx_stage_device *device = &stage->device;
    const hx_engine_info *plan = &stage->needs.info;
    char label[32] = "CPU";
    if (device->host[0]) {
        snprintf(label, sizeof label, "rank %d", device->rank);
    } else if (device->is_gpu) {
        snprintf(label, sizeof label, "GPU %d", device->gpu_index);
    }
    fprintf(stream, "  %-12slayers %d to %d, %s on %s%s%s", label, (int)stage->task.layers.first,
            (int)stage->task.layers.end - 1, hx_in_units(total_of(device, plan)).text, device->name,
            device->host[0] ? " at " : "", device->host);
    if (plan->ram_experts > 0) {
        fprintf(stream, ", with %" PRId64 " of %" PRId64 " experts, and %s of RAM",
                plan->gpu_experts, plan->ram_experts,
                hx_in_units(plan->ram_bytes - plan->disk_bytes).text);
    }
    fputc('\n', stream);
    if (device->is_gpu && plan->spare_bytes < 0) {
        fprintf(stream, "warning: that is %s more than %s can give\n",
                hx_in_units(-plan->spare_bytes).text, label);
    }
    print_paging(stream, plan);
}

void hx_print_plan(FILE *stream, const hx_memory_plan *plan) {
    const hx_engine_info *info = &plan->info;
    if (info->stages == 1) {
        print_only_stage(stream, &plan->stages[0].device, info);
        return;
    }
    fprintf(stream,
            "Stages        %" PRId64 ", with a context of %" PRId64
            " tokens in %s and steps of %" PRId64 "\n",
            info->stages, info->context, hx_type_name(info->cache_type), info->batch);
    for (int64_t i = 0; i < info->stages; i++) {
        print_stage(stream, &plan->stages[i]);
    }
}

void hx_announce_plan(FILE *stream, const hx_memory_plan *plan) {
    const hx_engine_info *info = &plan->info;
    const hx_stage_device *device = &plan->stages[0].device;
    if (info->stages > 1 || info->ram_experts > 0 || info->disk_bytes > 0) {
        hx_print_plan(stream, plan);
        return;
    }
    if (device->is_gpu && info->spare_bytes >= 0) {
        fprintf(stream, "all on %s: %s, with a context of %" PRId64 " tokens\n", device->name,
                hx_in_units(total_of(device, info)).text, info->context);
    }
    print_paging(stream, info);
}
