/* Qwen3: every query and key head is normalized before it is rotated. */
#include "model/blocks.h"

static void read_keys(hx_loader *loader) {
    hx_read_attention_keys(loader);
    hx_read_rope_keys(loader, HX_ROPE_NEOX);
    hx_read_feed_forward_keys(loader);
}

static void load_layer(hx_loader *loader, hx_layer *layer) {
    hx_load_attention(loader, layer);
    hx_load_head_norms(loader, &layer->attention);
    hx_load_feed_forward(loader, &layer->feed_forward, "ffn_norm");
}

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_gated_feed_forward(pass, &layer->feed_forward);
}

const hx_architecture hx_qwen3 = {"qwen3", read_keys, load_layer, run_layer};
