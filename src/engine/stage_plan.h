/* What a run of layers needs of one device. */
#ifndef HX_ENGINE_STAGE_PLAN_H
#define HX_ENGINE_STAGE_PLAN_H

#include "engine/offload/offload.h"
#include "model/part.h"

enum { HX_MAX_CONTEXT = 1 << 24, HX_MAX_CACHE_TOKENS = 1 << 30 };
enum { HX_MAX_STAGES = HX_MAX_QUEUES + 1 }; /* the CPU may be added */

typedef struct hx_ranks hx_ranks;

/* What a generator adds to an engine for its drafts, and the program for several machines. */
typedef struct hx_engine_extras {
    const hx_model *head; /* it lives on the last stage, with all its experts */
    int64_t other_bytes;  /* of that stage's memory, which a draft model takes */
    const hx_ranks *ranks;
} hx_engine_extras;

/* These three hold no pointers, since they pass between ranks. */
typedef struct hx_stage_device {
    char name[128];
    char host[64]; /* empty unless there are ranks */
    int32_t rank;
    int32_t gpu_index;
    bool is_gpu;
    bool is_capped;    /* by `gpu_memory` */
    int64_t ram_cap;   /* `ram` */
    int64_t available; /* to this stage */
    int64_t driver_bytes;
} hx_stage_device;

typedef struct hx_stage_task {
    hx_layer_range layers;
    hx_engine_info sizes; /* only those of the arguments, with their defaults settled */
    bool exact;
    bool no_graphs;
    hx_expert_placement experts;
    bool may_stream; /* the layers before its own, which are a CPU's */
} hx_stage_task;

typedef struct hx_stage_needs {
    hx_engine_info info;
    hx_offload_sizes offload; /* if info.ram_experts is not 0 */
    bool streams_layers;
    int64_t workspace_limit; /* 0 if there is no cap to keep */
    int64_t missing_ram;     /* that the cap on RAM is too low by */
} hx_stage_needs;

typedef struct hx_stage_plan {
    hx_engine_args args; /* with the whole model, and this stage's queue if it runs here */
    hx_engine_extras extras;
    hx_stage_device device;
    hx_stage_task task;
    hx_stage_needs needs;
} hx_stage_plan;

/* Fills in `device`, whose memory so many stages share. */
hx_status hx_describe_device(hx_stage_plan *plan, int64_t sharers);

/* Then this fills in `needs`, from `task`. */
hx_status hx_plan_stage(hx_stage_plan *plan);

static inline int64_t hx_total_bytes(const hx_engine_info *info) {
    return info->weight_bytes + info->cache_bytes + info->buffer_bytes + info->reserve_bytes;
}

/* Fails if the cap on RAM is too low. */
hx_status hx_check_ram(const hx_stage_plan *plan);

/* Fails with what the stage needs, what there is, and how to need less. */
hx_status hx_report_shortage(const hx_stage_plan *plan);

#endif
