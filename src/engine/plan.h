/* Decides an engine's sizes, and where its weights go, from the memory that is free. */
#ifndef HX_ENGINE_PLAN_H
#define HX_ENGINE_PLAN_H

#include "engine/offload/offload.h"

enum { HX_MAX_CONTEXT = 1 << 24, HX_MAX_CACHE_TOKENS = 1 << 30 };

/* What a generator adds to an engine, for its drafts. */
typedef struct hx_engine_extras {
    const hx_model *head; /* it lives on the queue's device, with all its experts */
    int64_t other_bytes;  /* of that device's memory, which a draft model takes */
} hx_engine_extras;

typedef struct hx_memory_plan {
    hx_engine_args args; /* checked; `info` has the sizes that they leave open */
    hx_engine_extras extras;
    hx_engine_info info;
    hx_offload_sizes offload; /* if info.ram_experts is not 0 */
    int64_t workspace_limit;  /* 0 if there is no cap to keep */

    int64_t most_batch;
    const char *device_name;
    int64_t available; /* of the device's memory */
} hx_memory_plan;

hx_status hx_plan_memory(const hx_engine_args *args, hx_engine_extras extras, hx_memory_plan *plan);

/* Whether a GPU's plan fits, and keeps the speed of a `smaller` one. It may push no expert into RAM
 * where none was, and elsewhere up to a quarter of those that were on the GPU. */
bool hx_plan_is_as_fast(const hx_memory_plan *plan, const hx_engine_info *smaller);

/* Fails with what the plan needs, what there is, and how to need less. */
hx_status hx_report_shortage(const hx_memory_plan *plan);

#endif
