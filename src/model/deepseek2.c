/* DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and after a few dense layers
 * many small experts beside some that all tokens share. */
#include "model/blocks.h"

static void read_keys(hx_loader *loader) {
    hx_read_latent_keys(loader);
    if (hx_key_int(loader, "expert_count", 0, 0, INT32_MAX) > 0) {
        hx_read_expert_keys(loader);
        hx_read_routing_keys(loader);
    }
}

static void load_layer(hx_loader *loader, hx_layer *layer) {
    const hx_model_info *info = &loader->model->info;
    const int64_t dense_layers = hx_key_int(loader, "leading_dense_block_count", 0, 0, INT32_MAX);
    const hx_extent shared = {hx_key_int(loader, "expert_shared_count", 0, 0, HX_MAX_WIDTH) *
                                  info->hidden_width,
                              "expert_shared_count times expert_feed_forward_length"};
    hx_load_latent_attention(loader, layer);
    if (info->experts == 0 || loader->layer < dense_layers) {
        hx_load_feed_forward(loader, &layer->feed_forward, "ffn_norm");
        return;
    }
    hx_load_experts(loader, &layer->feed_forward, "ffn_norm");
    if (shared.length > 0) {
        hx_load_shared_expert(loader, &layer->feed_forward, shared);
    }
}

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_latent_attention(pass, &layer->latent);
    if (layer->feed_forward.router.weight) {
        hx_mixture_of_experts(pass, &layer->feed_forward);
    } else {
        hx_gated_feed_forward(pass, &layer->feed_forward);
    }
}

const hx_architecture hx_deepseek2 = {"deepseek2", read_keys, load_layer, run_layer};
