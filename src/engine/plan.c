#include "engine/plan.h"

#include <inttypes.h>

#include "engine/offload/disk.h"
#include "engine/stage.h"
#include "engine/workspace.h"
#include "kernel/device.h"

enum {
    CPU_BATCH = 512,
    GPU_BATCH = 4096,
    LEAST_DEFAULT_BATCH = 256,
    DEFAULT_CONTEXT = 32768,
    LEAST_DEFAULT_CONTEXT = 2048,
    LEAST_CONTEXT_BEFORE_OFFLOAD = 8192,
    CPU_WORKSPACE = 512 << 20,
    RAM_FOR_OTHERS = 1 << 30, /* memory that can't be paged out must leave the system some */
    MAX_SEQUENCES = 4096,
    MAX_BATCH = 1 << 16,
};

/* ---- Arguments ------------------------------------------------------------------------------ */

static hx_status check_count(int64_t value, int64_t most, const char *name) {
    HX_REQUIRE(value >= 0 && value <= most, "%s is %" PRId64 "; the limit is %" PRId64, name, value,
               most);
    return HX_OK;
}

static bool is_on_gpu(const hx_engine_args *args) {
    return hx_queue_is_gpu(args->queue);
}

static hx_status check_placement(hx_engine_args *args) {
    HX_TRY(check_count(args->experts, HX_EXPERTS_GPU, "experts"));
    HX_TRY(check_count(args->stream_from, INT32_MAX, "stream_from"));
    HX_REQUIRE(args->gpu_memory >= 0, "gpu_memory is negative; use 0 for all that is free");
    HX_REQUIRE(args->ram >= 0, "ram is negative; use 0 for all that is free");
    HX_REQUIRE(!args->cpu_queue || !hx_queue_is_gpu(args->cpu_queue),
               "cpu_queue must be a queue of the CPU");
    args->gpu_memory = is_on_gpu(args) ? args->gpu_memory : 0;
    return HX_OK;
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

/* ---- A whole model on one device ------------------------------------------------------------ */

static int64_t weight_bytes(const hx_memory_plan *plan, bool offload) {
    const hx_model *head = plan->extras.head;
    return hx_weight_bytes(plan->args.model, offload) + (head ? hx_weight_bytes(head, false) : 0) +
           plan->extras.other_bytes;
}

static void size_cache(const hx_engine_args *args, const hx_model *head, hx_engine_info *info) {
    const int64_t all_full = args->sequences * hx_round_up(info->context, HX_PAGE_TOKENS);
    const int64_t asked = hx_round_up(args->cache_tokens, HX_PAGE_TOKENS);
    info->cache_tokens = asked ? hx_min(asked, all_full) : all_full;
    for (hx_page_kind kind = 0; kind < HX_PAGE_KINDS; kind++) {
        const hx_model_info *model = &args->model->info;
        const int64_t bytes = hx_page_bytes(args->model, info->cache_type, kind) +
                              (head ? hx_page_bytes(head, info->cache_type, kind) : 0);
        const int64_t pages = hx_pool_pages(model, info, kind);
        info->cache_bytes += hx_min(pages, hx_pages_for(HX_MAX_CACHE_TOKENS)) * bytes;
        info->sequence_bytes += hx_min(hx_pages_per_sequence(model, kind), pages) * bytes;
    }
}

/* The workspace is measured on a sample of shapes, so part of the driver's margin backs it. */
static hx_status size_reserve(hx_memory_plan *plan) {
    const hx_queue *queue = plan->args.queue;
    int64_t workspace = CPU_WORKSPACE;
    if (is_on_gpu(&plan->args) && plan->info.cache_tokens <= HX_MAX_CACHE_TOKENS) {
        HX_TRY(hx_estimate_workspace(&plan->args, &plan->info, &workspace));
    }
    plan->workspace_limit =
        plan->args.gpu_memory ? workspace + hx_driver_memory_of(queue).margin / 2 : 0;
    plan->info.reserve_bytes =
        workspace + hx_driver_memory_of(queue).taken + hx_driver_memory_of(queue).margin;
    return HX_OK;
}

static int64_t total_bytes(const hx_engine_info *info) {
    return info->weight_bytes + info->cache_bytes + info->buffer_bytes + info->reserve_bytes;
}

static hx_status plan_whole(hx_memory_plan *plan, int64_t context) {
    const hx_engine_args *args = &plan->args;
    hx_engine_info *info = &plan->info;
    *info = (hx_engine_info){
        .sequences = args->sequences,
        .context = context,
        .cache_type = args->cache_type,
        .draft_tokens = args->draft_tokens,
        .batch = hx_min(plan->most_batch, args->sequences * context),
        .weight_bytes = weight_bytes(plan, false),
    };
    size_cache(args, plan->extras.head, info);
    info->buffer_bytes = hx_stage_buffer_bytes(args, plan->extras.head, info);
    HX_TRY(size_reserve(plan));
    info->spare_bytes = plan->available - total_bytes(info);
    return HX_OK;
}

/* ---- Experts in RAM ------------------------------------------------------------------------- */

/* Double-buffer expert uploads, half a layer in each buffer, so that PCIe stays busy. Smaller ones
 * cost the GPU more passes, but leave more room for the cache. */
static int64_t choose_staging_bytes(const hx_memory_plan *plan, int64_t largest_expert,
                                    int64_t room) {
    const int64_t experts = plan->args.model->info.experts;
    const int64_t padding = (int64_t)HX_MOST_EXPERT_PARTS * HX_ALIGNMENT;
    const int64_t fewest = hx_ceil_div(experts, HX_MOST_UPLOADS - 1);
    const int64_t fitting = (room / 2 - padding) / largest_expert;
    const int64_t fair = plan->args.experts == HX_EXPERTS_CPU ? fitting : fitting / 4;
    const int64_t count = hx_max(hx_min(fair, hx_ceil_div(experts, 2)), fewest);
    return !plan->args.exact && count <= fitting ? count * largest_expert + padding : 0;
}

static void size_offload(hx_memory_plan *plan, int64_t room) {
    const hx_model *model = plan->args.model;
    int64_t largest_expert = 1;
    int64_t padding = 0;
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        const hx_expert_parts parts = hx_parts_of(model, layer);
        largest_expert = hx_max(largest_expert, parts.total_bytes);
        padding += hx_size_class_of(model, layer) == layer ? parts.count * HX_ALIGNMENT : 0;
    }
    hx_offload_sizes *sizes = &plan->offload;
    *sizes = (hx_offload_sizes){.batch = plan->info.batch, .staging_bytes = 1};
    const int64_t for_staging = room - hx_offload_bytes(model, sizes);
    sizes->staging_bytes = choose_staging_bytes(plan, largest_expert, for_staging);
    const int64_t for_cache = hx_max(room - hx_offload_bytes(model, sizes) - padding, 0);
    if (plan->args.experts != HX_EXPERTS_CPU) {
        sizes->share = (double)for_cache / (double)model->info.expert_bytes;
    }
}

static void count_experts(hx_memory_plan *plan) {
    const hx_model *model = plan->args.model;
    hx_engine_info *info = &plan->info;
    for (int32_t layer = 0; layer < model->info.layers; layer++) {
        const int32_t size_class = hx_size_class_of(model, layer);
        const int64_t slots =
            size_class == layer ? hx_slots_in_class(model, size_class, plan->offload.share) : 0;
        info->ram_experts += size_class == HX_NO_SIZE_CLASS ? 0 : model->info.experts;
        info->gpu_experts += slots;
        info->gpu_expert_bytes += slots * hx_parts_of(model, layer).total_bytes;
    }
    info->ram_bytes = model->info.expert_bytes;
}

/* What is spare beside all that must be on the GPU goes to the staging buffers and the expert
 * cache. */
static hx_status plan_offload(hx_memory_plan *plan, int64_t context) {
    const hx_model *model = plan->args.model;
    hx_engine_info *info = &plan->info;
    HX_TRY(plan_whole(plan, context));
    info->weight_bytes = weight_bytes(plan, true);
    size_offload(
        plan, hx_min(plan->available - total_bytes(info),
                     plan->args.experts == HX_EXPERTS_CPU ? INT64_MAX : model->info.expert_bytes));
    count_experts(plan);
    info->weight_bytes += info->gpu_expert_bytes;
    info->buffer_bytes += hx_offload_bytes(model, &plan->offload) - info->gpu_expert_bytes;
    info->spare_bytes = plan->available - total_bytes(info);
    info->stream_from = plan->offload.staging_bytes > 0 ? plan->args.stream_from : 0;
    return HX_OK;
}

static hx_status find_free_ram(const hx_engine_args *args, int64_t *bytes) {
    const hx_queue_args one_thread = {sizeof one_thread, HX_DEVICE_CPU, .threads = 1};
    hx_queue_info cpu = {.size = sizeof cpu};
    hx_queue *own = NULL;
    HX_TRY(args->cpu_queue ? HX_OK : hx_queue_create(&one_thread, &own));
    const hx_status status = hx_queue_describe(own ? own : args->cpu_queue, &cpu);
    hx_queue_destroy(own);
    *bytes = (int64_t)cpu.free_memory;
    return status;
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
    return !fits(&plan->info) || (plan->offload.staging_bytes == 0 && !plan->args.exact);
}

/* Halves the default context until the plan is good enough. */
static hx_status shrink(hx_memory_plan *plan, hx_status (*make)(hx_memory_plan *, int64_t context),
                        bool (*is_good)(const hx_engine_info *), int64_t least_context) {
    const int64_t asked = plan->args.context;
    HX_TRY(make(plan, asked ? asked : hx_min(plan->args.model->info.context, DEFAULT_CONTEXT)));
    while (!asked && !is_good(&plan->info) && plan->info.context / 2 >= least_context) {
        HX_TRY(make(plan, plan->info.context / 2));
    }
    return HX_OK;
}

/* Without a cap, the system has the last word on what is too little. */
static hx_status page_experts(hx_memory_plan *plan, int64_t room) {
    const int64_t least = hx_least_resident_bytes(plan->args.model);
    const int64_t cap = plan->args.ram;
    if (cap > 0 && room < least) {
        return HX_FAIL(HX_ERROR_MEMORY,
                       "`ram` allows %" PRId64 " MiB, and the model needs %" PRId64
                       " MiB more for what can't stay on the disk; raise it, or use a smaller "
                       "`context` or `batch`",
                       cap >> 20, hx_ceil_div(least - room, 1 << 20));
    }
    plan->info.paged = true;
    plan->info.disk_bytes = hx_max(plan->args.model->info.expert_bytes - hx_max(room, least), 0);
    return HX_OK;
}

/* An unused part of the cache takes no RAM, so without a cap only the weights have to fit. */
static hx_status choose_on_cpu(hx_memory_plan *plan) {
    hx_engine_info *info = &plan->info;
    HX_TRY(shrink(plan, plan_whole, fits, LEAST_DEFAULT_CONTEXT));
    if (plan->args.ram > 0 ? fits(info) : info->weight_bytes <= plan->available) {
        return HX_OK;
    }
    const int64_t expert_bytes = plan->args.model->info.expert_bytes;
    HX_TRY(shrink(plan, plan_whole, fits, LEAST_CONTEXT_BEFORE_OFFLOAD));
    if (expert_bytes + info->spare_bytes <
        hx_least_resident_bytes(plan->args.model) + info->cache_bytes) {
        HX_TRY(shrink(plan, plan_whole, fits, LEAST_DEFAULT_CONTEXT));
    }
    return page_experts(plan, expert_bytes + info->spare_bytes);
}

/* In a graph the GPU waits for the CPU, and a disk could keep it waiting past its watchdog. */
static hx_status choose_paging(hx_memory_plan *plan) {
    const hx_gpu_traits gpu = hx_gpu_traits_of(plan->args.queue);
    int64_t room = 0;
    HX_TRY(find_free_ram(&plan->args, &room));
    room -= RAM_FOR_OTHERS + (gpu.is_integrated ? total_bytes(&plan->info) : 0);
    room = plan->args.ram > 0 ? hx_min(room, plan->args.ram) : room;
    HX_TRY(plan->info.ram_bytes > room ? page_experts(plan, room) : HX_OK);
    plan->args.no_graphs |= plan->info.paged && gpu.has_watchdog;
    return HX_OK;
}

static hx_status choose(hx_memory_plan *plan) {
    const hx_engine_args *args = &plan->args;
    if (!is_on_gpu(args)) {
        return choose_on_cpu(plan);
    }
    if (args->model->info.expert_bytes == 0 || args->experts == HX_EXPERTS_GPU) {
        return shrink(plan, plan_whole, fits, LEAST_DEFAULT_CONTEXT);
    }
    if (args->experts == HX_EXPERTS_AUTO) {
        HX_TRY(shrink(plan, plan_whole, fits, LEAST_CONTEXT_BEFORE_OFFLOAD));
        if (fits(&plan->info)) {
            return HX_OK;
        }
    }
    if (hx_gpu_traits_of(args->queue).is_integrated) {
        plan->args.experts = HX_EXPERTS_CPU; /* its expert cache would be a second copy in RAM */
    }
    HX_TRY(shrink(plan, plan_offload, is_balanced, LEAST_DEFAULT_CONTEXT));
    while (!args->batch && is_cramped(plan) && plan->info.batch / 2 >= LEAST_DEFAULT_BATCH) {
        plan->most_batch = plan->info.batch / 2;
        HX_TRY(plan_offload(plan, plan->info.context));
    }
    return choose_paging(plan);
}

hx_status hx_plan_memory(const hx_engine_args *args, hx_engine_extras extras,
                         hx_memory_plan *plan) {
    hx_queue_info device = {.size = sizeof device};
    *plan = (hx_memory_plan){.extras = extras};
    HX_TRY(read_engine_args(args, &plan->args));
    HX_TRY(hx_queue_describe(plan->args.queue, &device));
    const int64_t usual_batch = is_on_gpu(&plan->args) ? GPU_BATCH : CPU_BATCH;
    plan->most_batch = plan->args.batch ? plan->args.batch : usual_batch;
    plan->device_name = device.name;
    plan->available = (int64_t)device.free_memory + hx_driver_memory_of(plan->args.queue).taken;
    if (hx_gpu_traits_of(plan->args.queue).is_integrated) {
        plan->available = hx_max(plan->available - RAM_FOR_OTHERS, 1);
    }
    const int64_t cap = is_on_gpu(&plan->args) ? plan->args.gpu_memory : plan->args.ram;
    plan->available = cap > 0 ? hx_min(plan->available, cap) : plan->available;
    HX_TRY(choose(plan));
    return check_count(plan->info.cache_tokens, HX_MAX_CACHE_TOKENS, "sequences times context");
}

bool hx_plan_is_as_fast(const hx_memory_plan *plan, const hx_engine_info *smaller) {
    const hx_engine_info *info = &plan->info;
    return fits(info) && info->ram_experts == smaller->ram_experts &&
           4 * info->gpu_experts >= 3 * smaller->gpu_experts &&
           info->buffer_bytes >= smaller->buffer_bytes;
}

hx_status hx_engine_plan(const hx_engine_args *args, hx_engine_info *info) {
    hx_memory_plan plan;
    HX_TRY(hx_plan_memory(args, (hx_engine_extras){0}, &plan));
    return hx_write_result(info, &plan.info, sizeof plan.info, "hx_engine_info");
}

static const char *mend_for_shortage(const hx_memory_plan *plan) {
    const hx_engine_args *args = &plan->args;
    if (args->experts == HX_EXPERTS_GPU && is_on_gpu(args) && args->model->info.expert_bytes > 0) {
        return "`experts` auto, which keeps some in RAM";
    }
    const int64_t least = plan->info.weight_bytes + hx_driver_memory_of(args->queue).taken;
    return is_on_gpu(args) && least + hx_driver_memory_of(args->queue).margin >= plan->available
               ? "`device` cpu, or a smaller quantization"
               : "a smaller `context` or `batch`, or `cache_type` q8_0";
}

hx_status hx_report_shortage(const hx_memory_plan *plan) {
    const hx_engine_info *info = &plan->info;
    const bool is_capped = plan->available == plan->args.gpu_memory;
    return HX_FAIL(HX_ERROR_MEMORY,
                   "the model needs %" PRId64 " MiB (weights %" PRId64 ", cache %" PRId64
                   ", buffers and reserve %" PRId64 ") and %s %s %" PRId64 " MiB; use %s",
                   total_bytes(info) >> 20, info->weight_bytes >> 20, info->cache_bytes >> 20,
                   (info->buffer_bytes + info->reserve_bytes) >> 20,
                   is_capped ? "`gpu_memory`" : plan->device_name,
                   is_capped ? "allows" : "has room for", plan->available >> 20,
                   mend_for_shortage(plan));
}
