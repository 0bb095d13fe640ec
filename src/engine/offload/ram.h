/* All of a model's routed experts in RAM, and the CPU that computes them there. */
#ifndef HX_ENGINE_OFFLOAD_RAM_H
#define HX_ENGINE_OFFLOAD_RAM_H

#include "engine/offload/disk.h"
#include "kernel/device.h"

/* Start it with `model`, `gpu` and any `cpu` of the caller's, and free it also after a
 * failure. */
typedef struct hx_ram_experts {
    const hx_model *model;
    hx_queue *gpu;
    hx_queue *cpu;
    hx_queue *own_cpu;
    hx_disk *disk; /* if some stay on the disk */

    const void **addresses; /* by index, of the experts' weights and the norms before them */
    void *memory;
    size_t bytes;
    void *on_device; /* where kernels find `memory`, or NULL if it is not pinned */
    void *workspace;
    size_t workspace_bytes;
} hx_ram_experts;

/* Copies the experts out of the file, to memory that the GPU reads at the full speed of PCIe. If
 * the plan has them paged, they stay in the file where they can. */
hx_status hx_ram_load(hx_ram_experts *ram, const hx_engine_info *plan);
void hx_ram_free(hx_ram_experts *ram);

/* Enqueues the copy of a layer's experts to the slots that start at `targets`, by weight. */
hx_status hx_ram_send(const hx_ram_experts *ram, hx_queue *queue, int64_t layer,
                      const void *const *targets, hx_expert_run run);

/* Where a kernel reads a weight that lies in pinned memory. */
const void *hx_ram_on_device(const hx_ram_experts *ram, const hx_weight *weight);

/* Fills a hand-off's results from its ids, weights and inputs. */
hx_status hx_ram_compute(hx_ram_experts *ram, int64_t layer, int64_t tokens,
                         const hx_handoff_buffers *buffers);

#endif
