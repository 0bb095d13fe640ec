/* Chooses among the ways to multiply. */
#include "kernel/cuda/matmul/matmul.cuh"

namespace hx {
namespace {

/* The matvec kernel reads an expert once for every slot that names it. That beats grouping while
 * slots seldom share an expert, or while the repeats take less time than the tiles' extra
 * launches. Summed slots give it more input to stage, so they leave it sooner. */
bool suits_matvec(const hx_matmul_args &args) {
    constexpr int64_t CHEAP_BYTES = 32 << 20;
    const int64_t slots = args.tokens * args.top_k;
    if (args.tokens == 1 || (args.slot_weights ? 3 : 2) * slots <= args.experts) {
        return true;
    }
    int64_t expert_bytes = 0;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        const hx_weights &weights = args.weights[part];
        expert_bytes += weights.rows * hx_type_bytes(weights.type, args.columns);
    }
    return slots <= 4 * args.experts && expert_bytes <= CHEAP_BYTES / slots;
}

} // namespace

hx_status matmul(hx_queue *queue, const hx_matmul_args *args) {
    hx_status status = HX_OK;
    if (try_small_matmul(queue, *args, &status) ||
        (!queue->exact && suits_matvec(*args) && try_matvec(queue, *args, &status))) {
        return status;
    }
    return matmul_by_tiles(queue, *args);
}

} // namespace hx
