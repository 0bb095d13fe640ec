/* Chooses among the ways to multiply. */
#include "kernel/cuda/matmul/matvec.cuh"

namespace hx {
namespace {

/* The matvec kernel reads an expert once for every pair that names it. That beats grouping while
 * pairs seldom share an expert, or while the repeats take less time than the tiles' extra
 * launches. */
bool suits_matvec(const hx_matmul_args &args) {
    constexpr int64_t CHEAP_BYTES = 32 << 20;
    const int64_t pairs = args.tokens * args.top_k;
    if (args.tokens == 1 || 2 * pairs <= args.experts) {
        return true;
    }
    return pairs <= 4 * args.experts && weight_bytes(args) <= CHEAP_BYTES / pairs;
}

/* Only matvec and the megakernel apply a shared expert's gate themselves. */
bool saves_gating(const hx_matmul_plan &plan) {
    return plan.output_gates && plan.args.tokens <= HX_MOST_FUSED_TOKENS;
}

} // namespace

void plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena) {
    const Gpu &gpu = gpu_of(queue);
    const hx_matmul_args &args = plan->args;
    PlannedMatmul planned;
    if (!plan_small_matmul(gpu, args, &planned) &&
        (args.exact || !(suits_matvec(args) || saves_gating(*plan)) ||
         !plan_matvec(gpu, plan, &planned))) {
        plan_tiles(gpu, *plan, arena, &planned);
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
