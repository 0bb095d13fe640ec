/* The table of a set of kernels. */
#include <stdlib.h>

#include "kernel/cuda/kernel_set.cuh"
#include "kernel/cuda/megakernel/offer.cuh"

#define OFFERED(run_alone) HX_EITHER(offer<run_alone>, run_alone)

namespace hx {
namespace {

__global__ void probe_kernel() {}

void close_queue(hx_queue *queue) {
    const DeviceScope scope(gpu_of(queue).index);
    close_recorder(gpu_of(queue));
    cudaStreamDestroy(gpu_of(queue).own_stream);
    if (gpu_of(queue).event) {
        cudaEventDestroy(gpu_of(queue).event);
    }
    free(queue->state);
}

const hx_backend BACKEND = {
    .device = &device_functions,
    .close = close_queue,
    .plan_matmul = plan_matmul,
    .run_matmul = HX_EITHER(offer<mega::run_matmul_alone>, run_matmul),
    .attention = attention,
    .rope_and_attention = HX_EITHER(offer_rope_and_attention, rope_and_attention),
    .attention_on_team = nullptr,
    .delta_net = OFFERED(delta_net),
    .index_blocks = index_blocks,
    .sample_top_p = sample_top_p,
    .sample_logits = sample_logits,
    .route = OFFERED(route),
    .group_slots = group_slots,
    .ungroup_slots = ungroup_slots,
    .attention_merge = attention_merge,
    .rope = rope,
    .gather = gather,
    .add_norm = OFFERED(add_norm),
    .elementwise = OFFERED(elementwise),
    .depth_attention = OFFERED(depth_attention),
    .clip_heads = OFFERED(clip_heads),
    .blend = blend,
    .gate_few_messages = OFFERED(gate_few_messages),
    .bias_logits = bias_logits,
    .mask_logits = mask_logits,
    .score_logits = score_logits,
    .inject_streams = inject_streams,
    .blend_streams = blend_streams,
    .add_ngrams = add_ngrams,
    .can_mix_streams = HX_EITHER(can_mix_streams, nullptr),
    .mix_streams = HX_EITHER(offer<mix_streams>, nullptr),
    .read_through = read_through,
    .post_handoff = post_handoff,
    .receive_fetch_ids = receive_fetch_ids,
    .collect_handoff = collect_handoff,
    .fetch_experts = fetch_experts,
};

} // namespace
} // namespace hx

hx_kernel_set HX_EITHER(hx_tensor_core_kernels, hx_basic_kernels)() {
    return {&hx::BACKEND, reinterpret_cast<const void *>(hx::probe_kernel)};
}
