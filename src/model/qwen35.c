/* Qwen3.5 and 3.6: Gated DeltaNet, with gated attention in every fourth layer. The feed-forward
 * block is dense, or has experts beside a shared one with a weight of its own. */
#include "model/blocks.h"

/* Its rotary positions have three axes for images, which all agree in a text. */
static void read_mixer_keys(hx_loader *loader) {
    hx_read_attention_keys(loader);
    hx_read_rope_keys(loader, HX_ROPE_NEOX);
    hx_read_delta_net_keys(loader);
}

static void load_mixer(hx_loader *loader, hx_layer *layer) {
    const int64_t interval = hx_key_int(loader, "full_attention_interval", 4, 1, INT32_MAX);
    if ((loader->layer + 1) % interval != 0) {
        hx_load_delta_net(loader, layer);
        return;
    }
    layer->attention.is_gated = true;
    hx_load_attention(loader, layer);
    hx_load_head_norms(loader, &layer->attention);
}

static void run_mixer(hx_pass *pass, const hx_layer *layer) {
    if (layer->cache.kind == HX_CACHE_RECURRENT) {
        hx_gated_delta_net(pass, &layer->delta_net);
    } else {
        hx_grouped_query_attention(pass, &layer->attention);
    }
}

/* ---- Dense ---------------------------------------------------------------------------------- */

static void read_dense_keys(hx_loader *loader) {
    read_mixer_keys(loader);
    hx_read_feed_forward_keys(loader);
}

static void load_dense_layer(hx_loader *loader, hx_layer *layer) {
    load_mixer(loader, layer);
    hx_load_feed_forward(loader, &layer->feed_forward, "post_attention_norm");
}

static void run_dense_layer(hx_pass *pass, const hx_layer *layer) {
    run_mixer(pass, layer);
    hx_gated_feed_forward(pass, &layer->feed_forward);
}

const hx_architecture hx_qwen35 = {"qwen35", read_dense_keys, load_dense_layer, run_dense_layer};

/* ---- With experts --------------------------------------------------------------------------- */

static void read_moe_keys(hx_loader *loader) {
    read_mixer_keys(loader);
    hx_read_expert_keys(loader);
}

static void load_moe_layer(hx_loader *loader, hx_layer *layer) {
    const char *key = "expert_shared_feed_forward_length";
    const hx_extent shared = {hx_key_int(loader, key, HX_NO_DEFAULT, 1, HX_MAX_WIDTH), key};
    hx_feed_forward_block *block = &layer->feed_forward;
    load_mixer(loader, layer);
    hx_load_experts(loader, block, "post_attention_norm");
    hx_load_shared_expert(loader, block, shared);
    block->dense_gate.weight = hx_load_weight(loader, "ffn_gate_inp_shexp",
                                              (hx_shape){{hx_model_width(loader)}}, HX_USE_ALL);
}

static void run_moe_layer(hx_pass *pass, const hx_layer *layer) {
    run_mixer(pass, layer);
    hx_mixture_of_experts(pass, &layer->feed_forward);
}

const hx_architecture hx_qwen35moe = {"qwen35moe", read_moe_keys, load_moe_layer, run_moe_layer};
