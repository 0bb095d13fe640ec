/* gpt-oss: attention with sinks and a window in every other layer, and clamped experts. */
#include "model/blocks.h"

static void read_keys(hx_loader *loader) {
    hx_read_attention_keys(loader);
    hx_read_window_key(loader);
    hx_read_rope_keys(loader, HX_ROPE_NEOX);
    hx_leave_yarn_unrounded(loader);
    hx_read_expert_keys(loader);
    loader->model->activation = HX_ACTIVATION_CLAMPED_SILU;
}

static void load_layer(hx_loader *loader, hx_layer *layer) {
    layer->attention.window = loader->layer % 2 == 0 ? loader->model->info.window : 0;
    hx_load_attention(loader, layer);
    hx_load_sinks(loader, &layer->attention);
    hx_load_experts(loader, &layer->feed_forward, "post_attention_norm");
}

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    hx_grouped_query_attention(pass, &layer->attention);
    hx_mixture_of_experts(pass, &layer->feed_forward);
}

const hx_architecture hx_gpt_oss = {"gpt-oss", read_keys, load_layer, run_layer};
