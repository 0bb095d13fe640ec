/* Decides an engine's sizes and stages, and where its weights go, from the memory that is free. */
#ifndef HX_ENGINE_PLAN_H
#define HX_ENGINE_PLAN_H

#include "engine/stage_plan.h"

typedef struct hx_memory_plan {
    hx_engine_args args; /* checked; `info` has the sizes that they leave open */
    hx_engine_extras extras;
    hx_engine_info info;
    int64_t available; /* of the devices' memory */

    /* [info.stages], in the order of the layers. The last is on the arguments' `queue`. */
    hx_stage_plan stages[HX_MAX_STAGES];
} hx_memory_plan;

hx_status hx_plan_memory(const hx_engine_args *args, hx_engine_extras extras, hx_memory_plan *plan);

/* False if the arguments' queue is a GPU that can't hold the model and a fair context alone. */
hx_status hx_one_queue_suffices(const hx_engine_args *args, bool *suffices);

/* Refuses a GPU that nobody has asked for, if it would be no help. */
hx_status hx_check_added_gpu(hx_queue *queue);

bool hx_plan_has_gpu(const hx_memory_plan *plan);

/* The same, before there is a plan. It checks the arguments too. `ranks` may be NULL. */
hx_status hx_will_use_gpu(const hx_engine_args *args, const hx_ranks *ranks, bool *uses_gpu);

/* Whether the plan of an engine on GPUs fits, and leaves nothing to a CPU. */
static inline bool hx_is_all_in_vram(const hx_engine_info *info) {
    return info->spare_bytes >= 0 && info->ram_experts == 0 && info->cpu_layers == 0;
}

/* Whether a GPU's plan fits, and keeps the speed of a `smaller` one. It may push no layer into RAM,
 * no expert where none was, and elsewhere up to a quarter of those that were on the GPU. */
bool hx_plan_is_as_fast(const hx_memory_plan *plan, const hx_engine_info *smaller);

#endif
