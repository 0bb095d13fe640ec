/* The table of a set of kernels. */
#include <stdlib.h>

#include "kernel/cuda/kernel_set.cuh"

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
    .run_matmul = HX_EITHER(offer_matmul, run_matmul),
    .attention = attention,
    .rope_and_attention = HX_EITHER(offer_rope_and_attention, rope_and_attention),
    .attention_on_team = nullptr,
    .delta_net = HX_EITHER(offer_delta_net, delta_net),
    .index_blocks = index_blocks,
    .sample_top_p = sample_top_p,
    .sample_logits = sample_logits,
    .route = HX_EITHER(offer_route, route),
    .group_slots = group_slots,
    .ungroup_slots = ungroup_slots,
    .attention_merge = attention_merge,
    .rope = rope,
    .gather = gather,
    .add_norm = HX_EITHER(offer_add_norm, add_norm),
    .elementwise = HX_EITHER(offer_elementwise, elementwise),
    .depth_attention = depth_attention,
    .clip_heads = clip_heads,
    .blend = blend,
    .gate_few_messages = gate_few_messages,
    .bias_logits = bias_logits,
    .mask_logits = mask_logits,
    .score_logits = score_logits,
    .inject_streams = inject_streams,
    .blend_streams = blend_streams,
    .add_ngrams = add_ngrams,
    .can_mix_streams = HX_EITHER(can_mix_streams, nullptr),
    .mix_streams = HX_EITHER(mix_streams, nullptr),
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
