/* The way into the megakernel: while a queue fuses, an offered operation may be held back. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_OFFER_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_OFFER_CUH

#include <cstring>

#include "kernel/cuda/launch.cuh"

namespace hx {
namespace mega {

class Run;

struct RopeAndAttention {
    hx_rope_args rope;
    hx_attention_args attention;
    hx_distance_bias bias; /* absent if it has no weights */
};

/* Each adds an operation to the run, or declines it. */
bool lower(Run &run, const hx_route_args &args);
bool lower(Run &run, const hx_matmul_plan &plan);
bool lower(Run &run, const RopeAndAttention &args);
bool lower(Run &run, const hx_elementwise_args &args);
bool lower(Run &run, const hx_add_norm_args &args);
bool lower(Run &run, const hx_delta_net_args &args);
bool lower(Run &run, const hx_depth_attention_args &args);
bool lower(Run &run, const hx_clip_heads_args &args);
bool lower(Run &run, const hx_gate_messages_args &args);
bool lower(Run &run, const hx_mix_streams_args &args);

/* What is kept of an operation that may be held back. */
struct Operation {
    bool (*lower)(Run &run, const void *args);
    hx_status (*run_alone)(hx_queue *queue, const void *args);
    uint64_t *clock;
    alignas(16) char args[sizeof(hx_matmul_plan)];
};

hx_status offer_operation(hx_queue *queue, Operation &operation);

hx_status run_matmul_alone(hx_queue *queue, const hx_matmul_plan *plan);

} // namespace mega

/* RUN_ALONE launches the operation's ordinary kernels. */
template <auto RUN_ALONE, typename Args>
hx_status offer(hx_queue *queue, const Args *args) {
    mega::Operation operation = {
        [](mega::Run &run, const void *own) { return lower(run, *static_cast<const Args *>(own)); },
        [](hx_queue *to, const void *own) { return RUN_ALONE(to, static_cast<const Args *>(own)); },
    };
    static_assert(sizeof *args <= sizeof operation.args);
    memcpy(operation.args, args, sizeof *args);
    return offer_operation(queue, operation);
}

hx_status offer_rope_and_attention(hx_queue *queue, const hx_rope_args *rope,
                                   const hx_attention_args *args, const hx_distance_bias *bias);

} // namespace hx

#endif
