#include "engine/plan.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "engine/division.h"
#include "engine/offload/disk.h"
#include "engine/placement.h"
#include "engine/ranks.h"
#include "kernel/device.h"

enum {
    CPU_BATCH = 512,
    GPU_BATCH = 4096,
    PIPELINED_BATCH = 1024, /* stages overlap only if a prompt takes several steps */
    STREAMED_BATCH = 2048,  /* larger buffers would push more layers off the GPU */
    LEAST_DEFAULT_BATCH = 256,
    DEFAULT_CONTEXT = 32768,
    LEAST_DEFAULT_CONTEXT = 2048,
    LEAST_CONTEXT_BEFORE_OFFLOAD = 8192,
    MAX_SEQUENCES = 4096,
    MAX_BATCH = 1 << 16,
    MOST_DIVISIONS = 4,
    LEAST_ADDED_GPU_MIB = 2048,
};

/* ---- Arguments ------------------------------------------------------------------------------ */

static hx_status check_count(int64_t value, int64_t most, const char *name) {
    HX_REQUIRE(value >= 0 && value <= most, "%s is %" PRId64 "; the limit is %" PRId64, name, value,
               most);
    return HX_OK;
}

static hx_status check_queues(const hx_engine_args *args) {
    HX_TRY(check_count(args->earlier_queue_count, HX_MAX_QUEUES - 1, "earlier_queue_count"));
    for (int64_t i = 0; i < args->earlier_queue_count; i++) {
        HX_REQUIRE(args->earlier_queues && args->earlier_queues[i],
                   "earlier_queue_count is %" PRId64 ", which needs as many earlier_queues",
                   args->earlier_queue_count);
        for (int64_t j = 0; j <= i; j++) {
            HX_REQUIRE(args->earlier_queues[i] != (j < i ? args->earlier_queues[j] : args->queue),
                       "two stages have the same queue; open one for each");
        }
    }
    return HX_OK;
}

static hx_status check_placement(const hx_engine_args *args) {
    HX_TRY(check_count(args->experts, HX_EXPERTS_GPU, "experts"));
    HX_TRY(check_count(args->stream_from, INT32_MAX, "stream_from"));
    HX_REQUIRE(args->gpu_memory >= 0, "gpu_memory is negative; use 0 for all that is free");
    HX_REQUIRE(args->ram >= 0, "ram is negative; use 0 for all that is free");
    HX_REQUIRE(!args->cpu_queue || !hx_queue_is_gpu(args->cpu_queue),
               "cpu_queue must be a queue of the CPU");
    return check_queues(args);
}

static hx_status read_engine_args(const hx_engine_args *given, hx_engine_args *args) {
    HX_TRY(hx_read_args(args, sizeof *args, given, "hx_engine_args"));
    HX_REQUIRE(args->model && args->queue, "an engine needs a model and a queue");
    HX_TRY(hx_check_trunk(args->model));
    HX_TRY(check_count(args->sequences, MAX_SEQUENCES, "the number of sequences"));
    HX_TRY(check_count(args->context, HX_MAX_CONTEXT, "the context"));
    HX_TRY(check_count(args->cache_tokens, HX_MAX_CACHE_TOKENS, "the number of cached tokens"));
    HX_TRY(check_count(args->batch, MAX_BATCH, "the batch"));
    HX_TRY(check_count(args->draft_tokens, MAX_SEQUENCES, "draft_tokens"));
    HX_TRY(check_placement(args));
    args->sequences = hx_max(args->sequences, 1);
    args->cache_type = args->cache_type == 0 ? HX_F16 : args->cache_type;
    return hx_check_cache_type(args->model, args->cache_type);
}

/* ---- Devices -------------------------------------------------------------------------------- */

static bool is_same_device(const hx_queue *a, const hx_queue *b) {
    return hx_queue_is_gpu(a) == hx_queue_is_gpu(b) &&
           hx_gpu_traits_of(a).index == hx_gpu_traits_of(b).index;
}

/* Without a queue, it is on a CPU that has yet to be opened. */
static hx_status describe_stage(const hx_memory_plan *plan, hx_queue *queue, hx_stage_plan *stage) {
    const hx_engine_args *args = &plan->args;
    int64_t sharers = queue && is_same_device(queue, args->queue);
    for (int64_t i = 0; queue && i < args->earlier_queue_count; i++) {
        sharers += is_same_device(queue, args->earlier_queues[i]);
    }
    *stage = (hx_stage_plan){*args,
                             .extras = queue == args->queue ? plan->extras : (hx_engine_extras){0}};
    stage->args.queue = queue;
    return hx_describe_device(stage, hx_max(sharers, 1));
}

static hx_status list_stages(hx_memory_plan *plan) {
    const hx_engine_args *args = &plan->args;
    const hx_ranks *ranks = plan->extras.ranks;
    plan->info.stages = ranks ? ranks->count : args->earlier_queue_count + 1;
    for (int64_t i = 0; i < plan->info.stages; i++) {
        if (ranks) {
            plan->stages[i] =
                (hx_stage_plan){*args, .device = ranks->devices[(i + 1) % ranks->count]};
        } else {
            hx_queue *queue = i < args->earlier_queue_count ? args->earlier_queues[i] : args->queue;
            HX_TRY(describe_stage(plan, queue, &plan->stages[i]));
        }
    }
    plan->stages[plan->info.stages - 1].extras = plan->extras;
    return HX_OK;
}

static int64_t count_gpus(const hx_memory_plan *plan) {
    int64_t count = 0;
    for (int64_t i = 0; i < plan->info.stages; i++) {
        count += plan->stages[i].device.is_gpu;
    }
    return count;
}

bool hx_plan_has_gpu(const hx_memory_plan *plan) {
    return count_gpus(plan) > 0;
}

hx_status hx_will_use_gpu(const hx_engine_args *args, const hx_ranks *ranks, bool *uses_gpu) {
    hx_memory_plan plan = {.extras.ranks = ranks};
    HX_TRY(read_engine_args(args, &plan.args));
    HX_TRY(list_stages(&plan));
    *uses_gpu = hx_plan_has_gpu(&plan);
    return HX_OK;
}

/* ---- One attempt ---------------------------------------------------------------------------- */

/* What the planner is free to choose. */
typedef struct attempt {
    hx_memory_plan *plan;
    int64_t context;
    int64_t batch;
    bool offloads;
    bool streams_layers;
} attempt;

static hx_engine_info sizes_of(const attempt *a) {
    const hx_engine_args *args = &a->plan->args;
    const int64_t all_full = args->sequences * hx_round_up(a->context, HX_PAGE_TOKENS);
    const int64_t asked = hx_round_up(args->cache_tokens, HX_PAGE_TOKENS);
    return (hx_engine_info){
        .sequences = args->sequences,
        .context = a->context,
        .cache_tokens = asked ? hx_min(asked, all_full) : all_full,
        .cache_type = args->cache_type,
        .batch = hx_min(args->batch ? args->batch : a->batch, args->sequences * a->context),
        .draft_tokens = args->draft_tokens,
        .stages = a->plan->info.stages,
    };
}

static hx_status plan_stages(const attempt *a, const hx_share *shares,
                             hx_expert_placement experts) {
    hx_memory_plan *plan = a->plan;
    for (int64_t i = 0; i < plan->info.stages; i++) {
        hx_stage_plan *stage = &plan->stages[i];
        stage->task = (hx_stage_task){
            .layers = shares[i].layers,
            .sizes = sizes_of(a),
            .exact = plan->args.exact,
            .no_graphs = plan->args.no_graphs,
            .experts = experts,
            .may_stream = a->streams_layers && i == 1,
        };
        HX_TRY(stage->device.rank > 0 ? hx_plan_on_rank(plan->extras.ranks, stage)
                                      : hx_plan_stage(stage));
    }
    return HX_OK;
}

/* A stage's room for layers is known only once it has been planned with some, so this goes back and
 * forth. After the first round rooms only shrink, which makes it settle. */
static hx_status divide(const attempt *a, hx_layer_group *groups, hx_share *shares) {
    const hx_memory_plan *plan = a->plan;
    const hx_model *model = plan->args.model;
    const hx_engine_info sizes = sizes_of(a);
    const int64_t group_count = hx_group_layers(model, plan->extras.head, &sizes, groups);
    HX_REQUIRE(group_count >= sizes.stages,
               "there are %" PRId64 " stages, and the model's layers can make at most %" PRId64
               "; use fewer devices",
               sizes.stages, group_count);
    for (int64_t i = 0; i < sizes.stages; i++) {
        shares[i] =
            (hx_share){plan->stages[i].device.is_gpu, .room = plan->stages[i].device.available};
    }
    for (int round = 0; round < MOST_DIVISIONS; round++) {
        hx_divide(groups, group_count, model->info.expert_bytes > 0, shares, sizes.stages);
        bool has_moved = round == 0;
        for (int64_t i = 0; i < sizes.stages; i++) {
            has_moved |= shares[i].layers.end != plan->stages[i].task.layers.end;
        }
        if (!has_moved) {
            break;
        }
        HX_TRY(plan_stages(a, shares, HX_EXPERTS_GPU));
        for (int64_t i = 0; i < sizes.stages; i++) {
            const int64_t room = plan->stages[i].needs.info.spare_bytes + shares[i].bytes;
            shares[i].room = round <= 1 ? room : hx_min(shares[i].room, room);
        }
    }
    return HX_OK;
}

static void add_stage(hx_engine_info *sum, const hx_engine_info *stage) {
    sum->weight_bytes += stage->weight_bytes;
    sum->cache_bytes += stage->cache_bytes;
    sum->buffer_bytes += stage->buffer_bytes;
    sum->sequence_bytes += stage->sequence_bytes;
    sum->reserve_bytes += stage->reserve_bytes;
    sum->paged |= stage->paged;
    sum->ram_experts += stage->ram_experts;
    sum->ram_bytes += stage->ram_bytes;
    sum->gpu_experts += stage->gpu_experts;
    sum->gpu_expert_bytes += stage->gpu_expert_bytes;
    sum->stream_from = hx_max(sum->stream_from, stage->stream_from);
    sum->disk_bytes += stage->disk_bytes;
}

/* One stage's spare memory is no use to another that lacks some, and RAM is none to a GPU. */
static void add_up(const attempt *a) {
    hx_memory_plan *plan = a->plan;
    const bool has_gpu = hx_plan_has_gpu(plan);
    int64_t spare = 0;
    int64_t lacking = 0;
    plan->info = sizes_of(a);
    plan->available = 0;
    for (const hx_stage_plan *s = plan->stages; s < plan->stages + plan->info.stages; s++) {
        add_stage(&plan->info, &s->needs.info);
        plan->available += s->device.available;
        if (s->device.is_gpu == has_gpu) {
            *(s->needs.info.spare_bytes < 0 ? &lacking : &spare) += s->needs.info.spare_bytes;
        } else {
            plan->info.cpu_layers += s->task.layers.end - s->task.layers.first;
        }
    }
    plan->info.spare_bytes = lacking < 0 ? lacking : spare;
}

static hx_status make(const attempt *a) {
    const hx_memory_plan *plan = a->plan;
    const int64_t layers = plan->args.model->info.layers;
    hx_share shares[HX_MAX_STAGES] = {{.layers.end = layers}};
    if (plan->info.stages > 1) {
        hx_layer_group *groups = calloc((size_t)layers, sizeof *groups);
        const hx_status status = groups ? divide(a, groups, shares)
                                        : HX_FAIL(HX_ERROR_MEMORY, "no memory to plan an engine");
        free(groups);
        HX_TRY(status);
    }
    HX_TRY(plan_stages(a, shares, a->offloads ? plan->args.experts : HX_EXPERTS_GPU));
    add_up(a);
    return HX_OK;
}

/* ---- Choosing ------------------------------------------------------------------------------- */

static bool fits(const hx_engine_info *info) {
    return info->spare_bytes >= 0;
}

/* A context that was not asked for should not take more than it leaves to experts. */
static bool is_balanced(const hx_engine_info *info) {
    return info->spare_bytes + info->gpu_expert_bytes >= info->cache_bytes;
}

static bool is_cramped(const hx_memory_plan *plan) {
    bool lacks_staging = false;
    for (const hx_stage_plan *s = plan->stages; s < plan->stages + plan->info.stages; s++) {
        lacks_staging |= s->needs.info.ram_experts > 0 && s->needs.offload.staging_bytes == 0;
    }
    return !fits(&plan->info) || (lacks_staging && !plan->args.exact);
}

/* Halves the default context until the plan is good enough. */
static hx_status shrink_context(attempt *a, int64_t most, bool (*is_good)(const hx_engine_info *),
                                int64_t least) {
    const int64_t asked = a->plan->args.context;
    a->context = asked ? asked : hx_min(a->plan->args.model->info.context, most);
    HX_TRY(make(a));
    while (!asked && !is_good(&a->plan->info) && a->context / 2 >= least) {
        a->context /= 2;
        HX_TRY(make(a));
    }
    return HX_OK;
}

static hx_status shrink_batch(attempt *a) {
    const hx_memory_plan *plan = a->plan;
    while (!plan->args.batch && is_cramped(plan) && plan->info.batch / 2 >= LEAST_DEFAULT_BATCH) {
        a->batch = plan->info.batch / 2;
        HX_TRY(make(a));
    }
    return HX_OK;
}

static hx_status choose_on_cpus(attempt *a) {
    const hx_model *model = a->plan->args.model;
    const hx_engine_info *info = &a->plan->info;
    HX_TRY(shrink_context(a, DEFAULT_CONTEXT, fits, LEAST_DEFAULT_CONTEXT));
    if (!info->paged) {
        return HX_OK;
    }
    HX_TRY(shrink_context(a, DEFAULT_CONTEXT, fits, LEAST_CONTEXT_BEFORE_OFFLOAD));
    const bool is_tight = model->info.expert_bytes + info->spare_bytes <
                          hx_least_resident_bytes(model) + info->cache_bytes;
    return is_tight ? shrink_context(a, DEFAULT_CONTEXT, fits, LEAST_DEFAULT_CONTEXT) : HX_OK;
}

static hx_status choose_with_offload(attempt *a) {
    if (a->plan->args.experts == HX_EXPERTS_AUTO) {
        HX_TRY(shrink_context(a, DEFAULT_CONTEXT, fits, LEAST_CONTEXT_BEFORE_OFFLOAD));
        if (fits(&a->plan->info)) {
            return HX_OK;
        }
    }
    a->offloads = true;
    a->batch = a->batch == PIPELINED_BATCH ? GPU_BATCH : a->batch; /* experts stream in each step */
    HX_TRY(shrink_context(a, DEFAULT_CONTEXT, is_balanced, LEAST_DEFAULT_CONTEXT));
    return shrink_batch(a);
}

/* For a dense model whose first stage is this process's CPU, and whose second is a GPU. */
static hx_status choose_with_streaming(hx_memory_plan *plan) {
    attempt a = {plan, .batch = STREAMED_BATCH, .streams_layers = !plan->args.exact};
    HX_TRY(shrink_context(&a, LEAST_CONTEXT_BEFORE_OFFLOAD, fits, LEAST_DEFAULT_CONTEXT));
    HX_TRY(shrink_batch(&a));
    if (plan->stages[1].needs.streams_layers && fits(&plan->info) && !plan->info.paged) {
        return HX_OK;
    }
    a.streams_layers = false;
    a.batch = hx_min(a.batch, CPU_BATCH);
    return make(&a);
}

/* The CPU takes the first layers, so the embedding stays in RAM and the logits on the GPU. */
static hx_status add_cpu_stage(hx_memory_plan *plan) {
    memmove(plan->stages + 1, plan->stages, (size_t)plan->info.stages++ * sizeof *plan->stages);
    HX_TRY(describe_stage(plan, plan->args.cpu_queue, &plan->stages[0]));
    return choose_with_streaming(plan);
}

static bool may_add_cpu_stage(const hx_memory_plan *plan) {
    const hx_engine_args *args = &plan->args;
    int64_t most_stages = 1;
    for (int64_t layer = 1; layer < args->model->info.layers; layer++) {
        most_stages += hx_may_begin_part(args->model, plan->extras.head, layer);
    }
    return args->experts != HX_EXPERTS_GPU && !plan->extras.ranks &&
           count_gpus(plan) == plan->info.stages && most_stages > plan->info.stages &&
           !hx_gpu_traits_of(args->queue).is_integrated;
}

static hx_status choose(hx_memory_plan *plan) {
    const int64_t gpus = count_gpus(plan);
    attempt a = {plan, .batch = gpus < plan->info.stages ? CPU_BATCH
                                : gpus > 1               ? PIPELINED_BATCH
                                                         : GPU_BATCH};
    if (gpus == 0) {
        return choose_on_cpus(&a);
    }
    const bool is_dense = plan->args.model->info.expert_bytes == 0;
    if (!is_dense && plan->args.experts != HX_EXPERTS_GPU) {
        return choose_with_offload(&a);
    }
    if (is_dense && !plan->extras.ranks && !plan->stages[0].device.is_gpu &&
        plan->stages[1].device.is_gpu) {
        return choose_with_streaming(plan);
    }
    HX_TRY(shrink_context(&a, DEFAULT_CONTEXT, fits, LEAST_DEFAULT_CONTEXT));
    return fits(&plan->info) || !may_add_cpu_stage(plan) ? HX_OK : add_cpu_stage(plan);
}

hx_status hx_plan_memory(const hx_engine_args *args, hx_engine_extras extras,
                         hx_memory_plan *plan) {
    *plan = (hx_memory_plan){.extras = extras};
    HX_TRY(read_engine_args(args, &plan->args));
    HX_TRY(list_stages(plan));
    HX_TRY(choose(plan));
    for (int64_t i = 0; i < plan->info.stages; i++) {
        HX_TRY(hx_check_ram(&plan->stages[i]));
    }
    return check_count(plan->info.cache_tokens, HX_MAX_CACHE_TOKENS, "sequences times context");
}

hx_status hx_one_queue_suffices(const hx_engine_args *args, bool *suffices) {
    hx_engine_args alone = *args;
    hx_memory_plan plan;
    *suffices = !hx_queue_is_gpu(args->queue);
    if (*suffices) {
        return HX_OK;
    }
    alone.experts = args->experts == HX_EXPERTS_CPU ? HX_EXPERTS_CPU : HX_EXPERTS_GPU;
    alone.context = args->context ? args->context
                                  : hx_min(args->model->info.context, LEAST_CONTEXT_BEFORE_OFFLOAD);
    HX_TRY(hx_plan_memory(&alone, (hx_engine_extras){0}, &plan));
    *suffices = fits(&plan.info) && plan.info.cpu_layers == 0;
    return HX_OK;
}

hx_status hx_check_added_gpu(hx_queue *queue) {
    hx_queue_info card = {.size = sizeof card};
    HX_TRY(hx_queue_describe(queue, &card));
    HX_REQUIRE(!hx_gpu_traits_of(queue).is_integrated, "%s has no memory of its own", card.name);
    HX_REQUIRE(card.free_memory >= LEAST_ADDED_GPU_MIB * ((uint64_t)1 << 20),
               "%s has under %d MiB free", card.name, LEAST_ADDED_GPU_MIB);
    return HX_OK;
}

bool hx_plan_is_as_fast(const hx_memory_plan *plan, const hx_engine_info *smaller) {
    const hx_engine_info *info = &plan->info;
    return fits(info) && info->ram_experts == smaller->ram_experts &&
           4 * info->gpu_experts >= 3 * smaller->gpu_experts &&
           info->cpu_layers <= smaller->cpu_layers && info->buffer_bytes >= smaller->buffer_bytes;
}

hx_status hx_engine_plan(const hx_engine_args *args, hx_engine_info *info) {
    hx_memory_plan plan;
    HX_TRY(hx_plan_memory(args, (hx_engine_extras){0}, &plan));
    return hx_write_result(info, &plan.info, sizeof plan.info, "hx_engine_info");
}
