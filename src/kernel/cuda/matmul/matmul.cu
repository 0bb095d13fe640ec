/* Chooses among the ways to multiply. */
#include "kernel/cuda/matmul/matmul.cuh"

namespace hx {
namespace {

/* The matvec kernel reads an expert once for every pair that names it. That beats grouping while
 * pairs seldom share an expert, or while the repeats take less time than the tiles' extra
 * launches. Summed pairs give it more input to stage, so they leave it sooner. */
bool suits_matvec(const hx_matmul_args &args) {
    constexpr int64_t CHEAP_BYTES = 32 << 20;
    const int64_t pairs = args.tokens * args.top_k;
    if (args.tokens == 1 || (args.slot_weights ? 3 : 2) * pairs <= args.experts) {
        return true;
    }
    int64_t expert_bytes = 0;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        const hx_weights &weights = args.weights[part];
        expert_bytes += weights.rows * hx_type_bytes(weights.type, args.columns);
    }
    return pairs <= 4 * args.experts && expert_bytes <= CHEAP_BYTES / pairs;
}

} // namespace

void plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena) {
    const Gpu &gpu = gpu_of(queue);
    const hx_matmul_args &args = plan->args;
    PlannedMatmul planned;
    if (!plan_small_matmul(gpu, args, &planned) &&
        (args.exact || !suits_matvec(args) || !plan_matvec(gpu, plan, &planned))) {
        plan_tiles(gpu, args, arena, &planned);
    }
    static_assert(sizeof planned <= sizeof plan->job);
    memcpy(plan->job, &planned, sizeof planned);
}

hx_status run_matmul(hx_queue *queue, const hx_matmul_plan *plan) {
    PlannedMatmul planned;
    memcpy(&planned, plan->job, sizeof planned);
    return planned.run(queue, planned);
}

} // namespace hx
