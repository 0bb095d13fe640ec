#include "engine/offload/state.h"

int64_t hx_next_expert_layer(const hx_offload *offload, int64_t layer) {
    while (layer < offload->cache.layers &&
           (offload->cache.size_classes[hx_cache_layer(offload, layer)] == HX_NO_SIZE_CLASS ||
            hx_feed_forward_rows(offload->model, &offload->shape, layer) == 0)) {
        layer++;
    }
    return layer;
}

hx_status hx_run_present_experts(const hx_offload *offload, int64_t layer, hx_moe_args *args) {
    layer = hx_cache_layer(offload, layer);
    const int64_t slots = offload->class_slots[offload->cache.size_classes[layer]];
    if (slots == 0 && args->shared.gate.rows == 0) {
        return HX_OK;
    }
    args->expert_map = offload->device_slots + layer * offload->cache.experts;
    args->local_experts = hx_max(slots, 1);
    HX_TRY(hx_moe(offload->gpu, args));
    args->shared = (hx_experts){0};
    args->shared_gate = (hx_weights){0};
    args->accumulate = true;
    return HX_OK;
}

hx_status hx_send_promotion(hx_offload *offload) {
    if (offload->promotions_sent == offload->cache.promotion_count) {
        return HX_OK;
    }
    const hx_promotion promotion = offload->cache.promotions[offload->promotions_sent];
    HX_TRY(hx_ram_send(&offload->ram, offload->side, promotion.layer, offload->addresses,
                       (hx_expert_run){promotion.expert, promotion.slot, 1}));
    offload->promotions_sent++;
    return HX_OK;
}

hx_handoff_buffers hx_buffers_of(const hx_offload *offload, int64_t layer) {
    hx_handoff_buffers buffers = offload->buffers;
    buffers.expert_ids += layer * offload->sizes.batch * offload->model->info.experts_used;
    return buffers;
}

int64_t hx_staging_capacity(const hx_offload *offload, const hx_expert_parts *parts) {
    return (offload->sizes.staging_bytes - (int64_t)parts->count * HX_ALIGNMENT) /
           parts->total_bytes;
}

void hx_lay_out_staging(hx_offload *offload, int64_t buffer, const hx_expert_parts *parts,
                        int64_t slots) {
    hx_arena arena = {offload->staging.buffers[buffer], (size_t)offload->sizes.staging_bytes, 0};
    hx_lay_out_slots(parts, slots, &arena, offload->staging.addresses);
}

bool hx_offload_streams(const hx_offload *offload, int64_t tokens) {
    return offload->stream_from > 0 && tokens >= offload->stream_from;
}
