#include "engine/offload/ram.h"

#include <stdlib.h>

#include "base/huge_pages.h"
#include "engine/offload/size_classes.h"
#include "engine/placement.h"

/* Gives a weight its address, and fills it once `arena` has memory. */
static hx_status place(hx_ram_experts *ram, const hx_weight *weight, bool paged, hx_arena *arena) {
    if (paged && hx_is_usable_in_file(weight)) {
        ram->addresses[weight->index] = weight->pieces[0]->data;
        return HX_OK;
    }
    void *target = hx_arena_take(arena, (size_t)weight->bytes);
    ram->addresses[weight->index] = target;
    return target ? hx_upload_weight(ram->model, ram->cpu, weight, target) : HX_OK;
}

static hx_status place_all(hx_ram_experts *ram, bool paged, hx_arena *arena) {
    for (int64_t layer = 0; layer < ram->model->info.layers; layer++) {
        if (hx_first_visit(ram->model, layer) != layer) {
            continue;
        }
        const hx_expert_parts parts = hx_parts_of(ram->model, layer);
        for (int i = 0; i < parts.count; i++) {
            HX_TRY(place(ram, parts.weights[i], paged, arena));
        }
        const hx_weight *norm = ram->model->layers[layer].feed_forward.experts.norm;
        HX_TRY(norm ? place(ram, norm, false, arena) : HX_OK);
    }
    return HX_OK;
}

hx_status hx_ram_load(hx_ram_experts *ram, const hx_engine_info *plan) {
    const bool paged = plan->paged;
    HX_TRY(plan->disk_bytes > 0 ? hx_disk_create(ram->model, plan->disk_bytes, &ram->disk) : HX_OK);
    if (!ram->cpu) {
        const hx_queue_args args = {.size = sizeof args, .device = HX_DEVICE_CPU};
        HX_TRY(hx_queue_create(&args, &ram->own_cpu));
        ram->cpu = ram->own_cpu;
    }
    ram->addresses = calloc((size_t)ram->model->weight_count, sizeof *ram->addresses);
    if (!ram->addresses) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the experts' addresses");
    }
    hx_arena needed = {0};
    HX_TRY(place_all(ram, paged, &needed));
    ram->bytes = needed.used;
    HX_TRY(hx_map_huge_pages(ram->bytes, "the experts", &ram->memory));
    HX_TRY(place_all(ram, paged, &(hx_arena){.base = ram->memory, .capacity = ram->bytes}));
    /* Some systems limit pinning. Copies to the GPU are then slower, and that is measured. */
    if (hx_pin(ram->gpu, ram->memory, ram->bytes, &ram->on_device) != HX_OK) {
        ram->on_device = NULL;
    }
    return HX_OK;
}

const void *hx_ram_on_device(const hx_ram_experts *ram, const hx_weight *weight) {
    const char *on_host = ram->addresses[weight->index];
    return (const char *)ram->on_device + (on_host - (const char *)ram->memory);
}

void hx_ram_free(hx_ram_experts *ram) {
    if (ram->on_device) {
        hx_unpin(ram->gpu, ram->memory);
    }
    if (ram->memory) {
        munmap(ram->memory, ram->bytes);
    }
    if (ram->workspace) {
        hx_queue_set_workspace(ram->cpu, NULL, 0);
        hx_free(ram->cpu, ram->workspace);
    }
    hx_queue_destroy(ram->own_cpu);
    hx_disk_destroy(ram->disk);
    free(ram->addresses);
}

static hx_status send(const hx_ram_experts *ram, hx_queue *queue, const hx_expert_parts *parts,
                      const void *const *targets, hx_expert_run run) {
    for (int i = 0; i < parts->count; i++) {
        const int64_t index = parts->weights[i]->index;
        const int64_t bytes = parts->bytes[i];
        const char *source = (const char *)ram->addresses[index] + run.expert * bytes;
        HX_TRY(hx_copy(queue, (char *)targets[index] + run.slot * bytes,
                       ram->disk ? hx_disk_await(ram->disk, source) : source,
                       (size_t)(run.count * bytes)));
    }
    return HX_OK;
}

/* Experts from the disk lie apart, in slots that the next fetch may reuse. */
hx_status hx_ram_send(const hx_ram_experts *ram, hx_queue *queue, int64_t layer,
                      const void *const *targets, hx_expert_run run) {
    const hx_expert_parts parts = hx_parts_of(ram->model, layer);
    if (!ram->disk || run.count == 0) {
        return send(ram, queue, &parts, targets, run);
    }
    hx_disk_fetch_run(ram->disk, layer, run);
    for (int64_t i = 0; i < run.count; i++) {
        HX_TRY(send(ram, queue, &parts, targets, (hx_expert_run){run.expert + i, run.slot + i, 1}));
    }
    return hx_queue_wait(queue);
}

static hx_status run(const hx_ram_experts *ram, const hx_moe_args *args) {
    HX_TRY(hx_queue_set_workspace(ram->cpu, ram->workspace, ram->workspace_bytes));
    return ram->disk ? hx_disk_compute(ram->disk, ram->cpu, args) : hx_moe(ram->cpu, args);
}

static hx_status grow_workspace(hx_ram_experts *ram, const hx_moe_args *args) {
    size_t needed = 0;
    hx_queue_measure(ram->cpu, &needed);
    const hx_status status = hx_moe(ram->cpu, args);
    hx_queue_measure(ram->cpu, NULL);
    HX_TRY(status);
    hx_free(ram->cpu, ram->workspace);
    ram->workspace_bytes = 0;
    HX_TRY(hx_queue_set_workspace(ram->cpu, NULL, 0));
    HX_TRY(hx_alloc(ram->cpu, needed, &ram->workspace));
    ram->workspace_bytes = needed;
    return HX_OK;
}

hx_status hx_ram_compute(hx_ram_experts *ram, int64_t layer, int64_t tokens,
                         const hx_handoff_buffers *buffers) {
    const hx_pass pass = {
        .model = ram->model,
        .addresses = ram->addresses,
        .activations = {.expert_ids = buffers->expert_ids, .slot_weights = buffers->slot_weights},
        .layer = layer,
        .residual = buffers->inputs,
        .rows = tokens,
    };
    const hx_moe_args args = hx_routed_experts(&pass, buffers->results);
    if (ram->disk) {
        hx_disk_fetch_picks(ram->disk, layer, buffers->expert_ids, tokens);
    }
    const hx_status status = run(ram, &args);
    if (status != HX_ERROR_WORKSPACE) {
        return status;
    }
    HX_TRY(grow_workspace(ram, &args));
    return run(ram, &args);
}
