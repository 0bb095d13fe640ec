#include "engine/offload/size_classes.h"

#include <string.h>

hx_expert_parts hx_parts_of(const hx_model *model, int64_t layer) {
    const hx_gated_unit *unit = &model->layers[layer].feed_forward.experts;
    const hx_linear up = unit->up.weight == unit->gate.weight ? (hx_linear){0} : unit->up;
    const hx_weight *const all[HX_MOST_EXPERT_PARTS] = {
        unit->gate.weight, up.weight,        unit->down.weight, unit->gate.bias, up.bias,
        unit->down.bias,   unit->gate.scale, up.scale,          unit->down.scale};
    hx_expert_parts parts = {0};
    for (size_t i = 0; i < HX_COUNT_OF(all); i++) {
        if (all[i]) {
            parts.weights[parts.count] = all[i];
            parts.bytes[parts.count] = all[i]->bytes / model->info.experts;
            parts.total_bytes += parts.bytes[parts.count++];
        }
    }
    return parts;
}

static bool has_sizes(const hx_model *model, int64_t layer, const hx_expert_parts *wanted) {
    return hx_first_visit(model, layer) == layer &&
           memcmp(hx_parts_of(model, layer).bytes, wanted->bytes, sizeof wanted->bytes) == 0;
}

int32_t hx_size_class_of(const hx_model *model, int64_t layer) {
    const hx_expert_parts parts = hx_parts_of(model, layer);
    int32_t first = 0;
    while (!has_sizes(model, first, &parts)) {
        first++;
    }
    return parts.count > 0 && hx_first_visit(model, layer) == layer ? first : HX_NO_SIZE_CLASS;
}

int64_t hx_layers_in_class(const hx_model *model, int32_t size_class) {
    const hx_expert_parts parts = hx_parts_of(model, size_class);
    int64_t count = 0;
    for (int64_t layer = size_class; layer < model->info.layers; layer++) {
        count += has_sizes(model, layer, &parts);
    }
    return count;
}

int64_t hx_slots_in_class(const hx_model *model, int32_t size_class, double share) {
    return (int64_t)(share * (double)(hx_layers_in_class(model, size_class) * model->info.experts));
}

void hx_lay_out_slots(const hx_expert_parts *parts, int64_t slots, hx_arena *arena,
                      const void **addresses) {
    for (int i = 0; i < parts->count; i++) {
        const void *address = hx_arena_take(arena, (size_t)(slots * parts->bytes[i]));
        if (addresses) {
            addresses[parts->weights[i]->index] = address;
        }
    }
}

void hx_lay_out_expert_cache(const hx_model *model, double share, hx_arena *arena,
                             const void **addresses) {
    for (int64_t layer = 0; layer < model->info.layers; layer++) {
        const int32_t size_class = hx_size_class_of(model, layer);
        const hx_expert_parts parts = hx_parts_of(model, layer);
        if (size_class == layer) {
            hx_lay_out_slots(&parts, hx_slots_in_class(model, size_class, share), arena, addresses);
        } else if (size_class != HX_NO_SIZE_CLASS && addresses) {
            const hx_expert_parts first = hx_parts_of(model, size_class);
            for (int i = 0; i < parts.count; i++) {
                addresses[parts.weights[i]->index] = addresses[first.weights[i]->index];
            }
        }
    }
}

void hx_use_experts_at(const hx_model *model, int64_t layer, const void *const *addresses,
                       hx_moe_args *args) {
    const hx_pass pass = {.model = model, .addresses = addresses};
    hx_view_unit(&pass, &model->layers[layer].feed_forward.experts, &args->routed,
                 args->routed_scales);
}
