/* Llama and its many relatives, such as Mistral and SmolLM. With experts, it is Mixtral. */
#include "model/blocks.h"

static void read_keys(hx_loader *loader) {
    hx_read_attention_keys(loader);
    hx_read_rope_keys(loader, HX_ROPE_INTERLEAVED);
    if (hx_key_int(loader, "expert_count", 0, 0, INT32_MAX) > 0) {
        hx_read_expert_keys(loader);
    } else {
        hx_read_feed_forward_keys(loader);
    }
}

static void load_layer(hx_loader *loader, hx_layer *layer) {
    hx_load_attention(loader, layer);
    if (loader->model->info.experts > 0) {
        hx_load_experts(loader, &layer->feed_forward, "ffn_norm");
    } else {
        hx_load_feed_forward(loader, &layer->feed_forward, "ffn_norm");
    }
}

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    if (pass->model->info.experts > 0) {
        hx_mixture_of_experts(pass, &layer->feed_forward);
    } else {
        hx_gated_feed_forward(pass, &layer->feed_forward);
    }
}

const hx_architecture hx_llama = {"llama", read_keys, load_layer, run_layer};
