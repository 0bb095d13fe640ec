/* Gemma 4: most layers attend through a window, and the rest in full with larger heads. Every block
 * stands between two norms. 26B-A4B has experts beside its dense block; E2B and E4B have an
 * embedding for each layer, and their later layers borrow keys and values. */
#include <math.h>

#include "model/blocks.h"

static void read_keys(hx_loader *loader) {
    hx_model *model = loader->model;
    hx_read_attention_keys(loader);
    hx_read_window_key(loader);
    hx_read_rope_keys(loader, HX_ROPE_NEOX);
    if (hx_key_int(loader, "expert_count", 0, 0, INT32_MAX) > 0) {
        hx_read_expert_keys(loader);
    }
    hx_load_layer_embedding(loader);
    model->activation = HX_ACTIVATION_GELU;
    model->row_widths.branch = model->info.width;
    model->scales = (hx_scales){
        .embedding = sqrtf((float)model->info.width),
        .attention = 1,
        .router = 1 / sqrtf((float)model->info.width),
        .logit_cap = (float)hx_key_real(loader, "final_logit_softcapping", 0, 0, 1e6),
    };
}

/* The last layer of the same kind that has keys and values of its own. */
static const hx_attention_block *find_lender(hx_loader *loader, int64_t window) {
    const hx_model *model = loader->model;
    const char *key = "attention.shared_kv_layers";
    const int64_t owners = model->info.layers - hx_key_int(loader, key, 0, 0, model->info.layers);
    if (loader->layer < owners) {
        return NULL;
    }
    for (int64_t layer = owners - 1; layer >= 0; layer--) {
        if (model->layers[layer].attention.window == window) {
            return &model->layers[layer].attention;
        }
    }
    hx_key_check(loader, false, key, "leaves layer %d no earlier one of its kind to share with",
                 (int)loader->layer);
    return NULL;
}

static void load_attention(hx_loader *loader, hx_layer *layer) {
    hx_model *model = loader->model;
    hx_attention_block *block = &layer->attention;
    if (hx_layer_key_int(loader, "attention.sliding_window_pattern", HX_NO_DEFAULT, 0, 1)) {
        block->window = model->info.window;
        block->head_size =
            hx_read_head_size(loader, "attention.key_length_swa", "attention.value_length_swa");
        hx_read_window_rope_keys(loader, block->head_size);
        block->rope = &model->window_rope;
    }
    block->keys_as_values = !block->window && !hx_peek_tensor(loader, "attn_v", "weight");
    block->lender = find_lender(loader, block->window);
    hx_load_attention(loader, layer);
    hx_load_head_norms(loader, block);
    hx_load_value_norm(loader, block);
    block->output.norm = hx_load_vector(loader, "post_attention_norm", hx_model_width(loader));
}

static void load_feed_forward(hx_loader *loader, hx_feed_forward_block *block) {
    const hx_extent width = hx_model_width(loader);
    hx_load_feed_forward(loader, block, "ffn_norm");
    if (loader->model->info.experts > 0) {
        hx_load_experts(loader, block, "pre_ffw_norm_2");
        block->router_norm = hx_load_floats(loader, "ffn_gate_inp", "scale", (hx_shape){{width}});
        block->dense.output_norm = hx_load_vector(loader, "post_ffw_norm_1", width);
        block->experts.output_norm = hx_load_vector(loader, "post_ffw_norm_2", width);
    }
    block->output_norm = hx_load_vector(loader, "post_ffw_norm", width);
}

static float load_scale(hx_loader *loader) {
    const char *name = "layer_output_scale";
    const hx_weight *weight = hx_peek_tensor(loader, name, "weight")
                                  ? hx_load_floats(loader, name, "weight", (hx_shape){0})
                                  : NULL;
    float scale = 1;
    if (weight) {
        memcpy(&scale, weight->pieces[0]->data, sizeof scale);
        if (!isnormal(scale)) {
            loader->status = HX_FAIL(HX_ERROR_DATA, "tensor %s holds %g, which is no usable scale",
                                     weight->pieces[0]->name, scale);
        }
    }
    return scale;
}

static void load_layer(hx_loader *loader, hx_layer *layer) {
    load_attention(loader, layer);
    load_feed_forward(loader, &layer->feed_forward);
    if (loader->model->layer_embedding.table) {
        hx_load_layer_input(loader, &layer->layer_input);
    }
    layer->scale = load_scale(loader);
}

static void run_layer(hx_pass *pass, const hx_layer *layer) {
    const bool has_input = pass->model->layer_embedding.table;
    if (has_input && layer == pass->model->layers) {
        hx_embed_for_layers(pass);
    }
    hx_grouped_query_attention(pass, &layer->attention);
    hx_normed_feed_forward(pass, &layer->feed_forward, has_input ? 1 : layer->scale);
    if (has_input) {
        hx_add_layer_input(pass, &layer->layer_input, layer->scale);
    }
}

const hx_architecture hx_gemma4 = {"gemma4", read_keys, load_layer, run_layer};
