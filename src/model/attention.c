/* Grouped-query attention with rotary positions, over a paged cache. */
#include <inttypes.h>

#include "model/blocks.h"

/* ---- Loading -------------------------------------------------------------------------------- */

int64_t hx_read_head_size(hx_loader *loader, const char *key, const char *value_key) {
    const hx_model_info *info = &loader->model->info;
    const int64_t size = hx_key_int(loader, key, info->width / info->heads, 1, HX_MAX_WIDTH);
    hx_key_check(loader, size >= 8 && size % 8 == 0 && size <= HX_MAX_VALUE_SIZE, key,
                 "(by default embedding_length / attention.head_count) is %" PRId64
                 "; it must be a multiple of 8, up to %d",
                 size, HX_MAX_VALUE_SIZE);
    const int64_t value_size = hx_key_int(loader, value_key, size, 1, HX_MAX_WIDTH);
    hx_key_check(loader, value_size == size, value_key,
                 "is %" PRId64 "; it must equal %s, %" PRId64, value_size, key, size);
    return size;
}

void hx_read_attention_keys(hx_loader *loader) {
    hx_model_info *info = &loader->model->info;
    info->heads = hx_key_int(loader, "attention.head_count", HX_NO_DEFAULT, 1, HX_MAX_HEADS);
    info->head_size = hx_read_head_size(loader, "attention.key_length", "attention.value_length");
}

void hx_read_window_key(hx_loader *loader) {
    loader->model->info.window =
        hx_key_int(loader, "attention.sliding_window", HX_NO_DEFAULT, 1, 1 << 24);
}

static int64_t read_kv_heads(hx_loader *loader) {
    hx_model_info *info = &loader->model->info;
    const char *key = "attention.head_count_kv";
    const int64_t count = hx_layer_key_int(loader, key, info->heads, 1, HX_MAX_HEADS);
    hx_key_check(loader, info->heads % count == 0, key,
                 "is %" PRId64 ", which does not divide %s.attention.head_count, %" PRId64, count,
                 info->architecture, info->heads);
    hx_raise(&info->kv_heads, count);
    return count;
}

static void load_keys_and_values(hx_loader *loader, hx_layer *layer) {
    hx_attention_block *block = &layer->attention;
    block->kv_heads = read_kv_heads(loader);
    const hx_extent width = hx_model_width(loader);
    const hx_extent keys = {block->kv_heads * block->head_size,
                            "attention.head_count_kv times attention.key_length"};
    block->k = hx_load_linear(loader, "attn_k", width, keys);
    block->v = block->keys_as_values ? block->k : hx_load_linear(loader, "attn_v", width, keys);
    layer->cache = (hx_cache_shape){
        .kind = block->window ? HX_CACHE_WINDOW : HX_CACHE_FULL,
        .heads = block->kv_heads,
        .head_size = block->head_size,
    };
}

/* A row of the activations' `qkv` is the heads of Q, of K and of V. */
static int64_t query_step(const hx_attention_block *block) {
    return block->is_gated ? 2 * block->head_size : block->head_size;
}

static int64_t row_width(const hx_model *model, const hx_attention_block *block) {
    const int64_t keys = block->lender ? 0 : block->kv_heads * block->head_size;
    return model->info.heads * query_step(block) + 2 * keys;
}

void hx_load_attention(hx_loader *loader, hx_layer *layer) {
    hx_model *model = loader->model;
    hx_attention_block *block = &layer->attention;
    block->head_size = block->head_size ? block->head_size : model->info.head_size;
    block->rope = block->rope ? block->rope : &model->rope;
    const char *keys = "attention.head_count times attention.key_length";
    block->norm = hx_load_vector(loader, "attn_norm", hx_model_width(loader));
    block->q = hx_load_linear(loader, "attn_q", hx_model_width(loader),
                              (hx_extent){model->info.heads * query_step(block), keys});
    if (block->lender) {
        block->kv_heads = block->lender->kv_heads;
        hx_ignore_tensor(loader, "attn_k");
        hx_ignore_tensor(loader, "attn_v");
        hx_ignore_tensor(loader, "attn_k_norm");
    } else {
        load_keys_and_values(loader, layer);
    }
    hx_load_mixer_output(loader, &block->output, "attn_output",
                         (hx_extent){model->info.heads * block->head_size, keys});
    hx_raise(&model->row_widths.qkv, row_width(model, block));
}

void hx_load_head_norms(hx_loader *loader, hx_attention_block *block) {
    const hx_extent head = {block->head_size, "attention.key_length"};
    block->q_norm = hx_load_vector(loader, "attn_q_norm", head);
    block->k_norm = block->lender ? NULL : hx_load_vector(loader, "attn_k_norm", head);
}

static void fill_ones(const hx_model *model, const hx_weight *weight, int64_t matrix,
                      float *values) {
    (void)model;
    (void)matrix;
    for (int64_t i = 0; i < weight->columns; i++) {
        values[i] = 1;
    }
}

void hx_load_value_norm(hx_loader *loader, hx_attention_block *block) {
    const hx_weight ones = {.recipe = fill_ones, .rows = 1, .columns = block->head_size};
    block->v_norm = block->lender ? NULL : hx_derive_weight(loader, ones, 1);
}

void hx_load_sinks(hx_loader *loader, hx_attention_block *block) {
    const hx_extent heads = {loader->model->info.heads, "attention.head_count"};
    block->sinks = hx_load_vector(loader, "attn_sinks", heads);
}

/* ---- Running -------------------------------------------------------------------------------- */

static hx_tensor qkv_view(const hx_pass *pass, const hx_attention_block *block, int64_t first,
                          int64_t step) {
    return hx_heads(pass->activations.qkv + first, row_width(pass->model, block), step);
}

static hx_tensor attended_view(const hx_pass *pass, const hx_attention_block *block) {
    return hx_heads(pass->activations.attended, pass->model->info.heads * block->head_size,
                    block->head_size);
}

static const hx_page_map *pages_of(const hx_pass *pass, const hx_attention_block *block) {
    return block->window ? &pass->batch.window_pages : &pass->batch.pages;
}

static void rotate_and_store(hx_pass *pass, const hx_attention_block *block) {
    const int64_t size = block->head_size;
    const int64_t first_key = pass->model->info.heads * query_step(block);
    hx_rope_args args = hx_rope_on_batch(pass, block->rope, pages_of(pass, block));
    args.head_size = size;
    args.q = qkv_view(pass, block, 0, query_step(block));
    args.q_norm = hx_norm_view(pass, block->q_norm);
    if (block->lender) {
        args.cache_slots = NULL;
    } else {
        args.k_heads = block->kv_heads;
        args.k = qkv_view(pass, block, first_key, size);
        args.k_norm = hx_norm_view(pass, block->k_norm);
        args.k_cache = pass->caches[block->output.layer].k;
        args.value_size = size;
        args.v = qkv_view(pass, block, first_key + block->kv_heads * size, size);
        args.v_norm = hx_norm_view(pass, block->v_norm);
        args.v_cache = pass->caches[block->output.layer].v;
    }
    hx_profile_mark(pass->profile, "rope", 0);
    HX_RUN(pass, hx_rope, args);
}

static void attend(hx_pass *pass, const hx_attention_block *block) {
    const hx_attention_block *owner = block->lender ? block->lender : block;
    const hx_layer_cache *cache = &pass->caches[owner->output.layer];
    hx_attention_args args = hx_attention_on_batch(pass, pages_of(pass, block));
    args.q = qkv_view(pass, block, 0, query_step(block));
    args.k = cache->k;
    args.v = cache->v;
    args.output = attended_view(pass, block);
    args.kv_heads = block->kv_heads;
    args.key_size = args.value_size = block->head_size;
    args.window = block->window;
    args.sinks = hx_address(pass, block->sinks);
    const int64_t keys = block->window ? pass->window_keys : pass->keys;
    hx_profile_mark(pass->profile, block->window ? "window attention" : "attention",
                    (double)(keys * cache->k.batch_stride) / HX_PAGE_TOKENS);
    HX_RUN(pass, hx_attention, args);
}

static void gate(hx_pass *pass, const hx_attention_block *block) {
    hx_profile_mark(pass->profile, "attention gate", 0);
    HX_RUN(pass, hx_elementwise,
           {
               .tokens = pass->rows,
               .heads = pass->model->info.heads,
               .head_size = block->head_size,
               .values = attended_view(pass, block),
               .activation = HX_ACTIVATION_SIGMOID,
               .gates = qkv_view(pass, block, block->head_size, query_step(block)),
           });
}

void hx_grouped_query_attention(hx_pass *pass, const hx_attention_block *block) {
    hx_project(pass, "qkv", block->norm, (hx_linear[]){block->q, block->k, block->v},
               pass->activations.qkv);
    rotate_and_store(pass, block);
    if (hx_is_needed(pass, &block->output)) {
        attend(pass, block);
        if (block->is_gated) {
            gate(pass, block);
        }
    }
    hx_add_mixer_output(pass, &block->output, pass->activations.attended);
}
