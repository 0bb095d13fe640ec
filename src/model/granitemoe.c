/* Granite MoE: Mixtral with four constant multipliers. */
#include "model/blocks.h"

static void read_keys(hx_loader *loader) {
    hx_read_attention_keys(loader);
    hx_read_rope_keys(loader, HX_ROPE_INTERLEAVED);
    hx_read_expert_keys(loader);

    hx_scales *scales = &loader->model->scales;
    scales->embedding = (float)hx_key_real(loader, "embedding_scale", 0, 0, 1e6);
    scales->attention = (float)hx_key_real(loader, "attention.scale", 0, 0, 1e6);
    scales->residual = (float)hx_key_real(loader, "residual_scale", 0, 0, 1e6);
    scales->logits = (float)(1 / hx_key_real(loader, "logit_scale", HX_NO_DEFAULT, 1e-6, 1e6));
}

static void load_layer(hx_loader *loader, hx_layer *layer) {
    hx_load_attention(loader, layer);
    hx_load_experts(loader, &layer->feed_forward, "ffn_norm");
}

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_mixture_of_experts(pass, &layer->feed_forward);
}

const hx_architecture hx_granitemoe = {"granitemoe", read_keys, load_layer, run_layer};
