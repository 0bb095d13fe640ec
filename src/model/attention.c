/* Grouped-query attention with rotary positions, over a paged cache. */
#include <inttypes.h>

#include "model/blocks.h"

enum { MAX_HEADS = 1024 };

void hx_read_attention_keys(hx_loader *loader) {
    hx_model_info *info = &loader->model->info;
    info->heads = hx_key_int(loader, "attention.head_count", HX_NO_DEFAULT, 1, MAX_HEADS);
    info->kv_heads = hx_key_int(loader, "attention.head_count_kv", info->heads, 1, MAX_HEADS);
    hx_key_check(loader, info->heads % info->kv_heads == 0, "attention.head_count_kv",
                 "is %" PRId64 ", which does not divide %s.attention.head_count, %" PRId64,
                 info->kv_heads, info->architecture, info->heads);

    const int64_t size =
        hx_key_int(loader, "attention.key_length", info->width / info->heads, 1, HX_MAX_WIDTH);
    hx_key_check(loader, size >= 8 && size % 8 == 0 && size <= HX_MAX_VALUE_SIZE,
                 "attention.key_length",
                 "(by default embedding_length / attention.head_count) is %" PRId64
                 "; it must be a multiple of 8, up to %d",
                 size, HX_MAX_VALUE_SIZE);
    const int64_t value_size = hx_key_int(loader, "attention.value_length", size, 1, HX_MAX_WIDTH);
    hx_key_check(loader, value_size == size, "attention.value_length",
                 "is %" PRId64 "; it must equal attention.key_length, %" PRId64, value_size, size);
    info->head_size = size;
}

void hx_load_attention(hx_loader *loader, hx_attention_block *block) {
    const hx_model_info *info = &loader->model->info;
    const hx_extent width = hx_model_width(loader);
    const hx_extent queries = {info->heads * info->head_size,
                               "attention.head_count times attention.key_length"};
    const hx_extent keys = {info->kv_heads * info->head_size,
                            "attention.head_count_kv times attention.key_length"};
    block->layer = loader->layer;
    block->norm = hx_load_vector(loader, "attn_norm", width);
    block->q = hx_load_linear(loader, "attn_q", width, queries);
    block->k = hx_load_linear(loader, "attn_k", width, keys);
    block->v = hx_load_linear(loader, "attn_v", width, keys);
    block->output = hx_load_linear(loader, "attn_output", queries, width);
}

void hx_load_head_norms(hx_loader *loader, hx_attention_block *block) {
    const hx_extent head = {loader->model->info.head_size, "attention.key_length"};
    block->q_norm = hx_load_vector(loader, "attn_q_norm", head);
    block->k_norm = hx_load_vector(loader, "attn_k_norm", head);
}

/* The heads from `first` on, in rows of `row_heads` heads. */
static hx_tensor heads_view(const hx_pass *pass, float *rows, int64_t row_heads, int64_t first) {
    const int64_t size = pass->model->info.head_size;
    return (hx_tensor){
        .data = rows + first * size,
        .type = HX_F32,
        .token_stride = row_heads * size * (int64_t)sizeof(float),
        .head_stride = size * (int64_t)sizeof(float),
    };
}

static hx_tensor qkv_view(const hx_pass *pass, int64_t first) {
    const hx_model_info *info = &pass->model->info;
    return heads_view(pass, pass->activations.qkv, info->heads + 2 * info->kv_heads, first);
}

static void rotate_and_store(hx_pass *pass, const hx_attention_block *block) {
    const hx_model_info *info = &pass->model->info;
    hx_rope_args args = pass->model->rope;
    args.q = qkv_view(pass, 0);
    args.k = qkv_view(pass, info->heads);
    args.v = qkv_view(pass, info->heads + info->kv_heads);
    args.batch = 1;
    args.tokens = pass->rows;
    args.positions = pass->batch.positions;
    args.q_norm = hx_norm_view(pass, block->q_norm);
    args.k_norm = hx_norm_view(pass, block->k_norm);
    args.cache_slots = pass->batch.cache_slots;
    args.page_size = HX_PAGE_TOKENS;
    args.value_size = info->head_size;
    args.k_cache = pass->caches[block->layer].k;
    args.v_cache = pass->caches[block->layer].v;
    hx_profile_mark(pass->profile, "rope", 0);
    if (pass->status == HX_OK) {
        pass->status = hx_rope(pass->queue, &args);
    }
}

static void attend(hx_pass *pass, const hx_layer_cache *cache) {
    const hx_model_info *info = &pass->model->info;
    hx_profile_mark(pass->profile, "attention", pass->cache_bytes);
    HX_RUN(pass, hx_attention,
           {
               .q = qkv_view(pass, 0),
               .k = cache->k,
               .v = cache->v,
               .output = heads_view(pass, pass->activations.attended, info->heads, 0),
               .heads = info->heads,
               .kv_heads = info->kv_heads,
               .key_size = info->head_size,
               .value_size = info->head_size,
               .sequences = pass->shape.sequences,
               .max_queries = pass->shape.max_queries,
               .max_keys = pass->shape.max_keys,
               .query_starts = pass->batch.query_starts,
               .total_queries = pass->shape.tokens,
               .key_counts = pass->batch.key_counts,
               .page_table = pass->batch.page_table,
               .pages_per_sequence = pass->shape.max_keys / HX_PAGE_TOKENS,
               .page_size = HX_PAGE_TOKENS,
               .causal = true,
               .scale = pass->model->scales.attention,
           });
}

void hx_grouped_query_attention(hx_pass *pass, const hx_attention_block *block) {
    const hx_model *model = pass->model;
    hx_profile_mark(pass->profile, "qkv",
                    hx_linear_bytes(block->q) + hx_linear_bytes(block->k) +
                        hx_linear_bytes(block->v));
    HX_RUN(pass, hx_matmul,
           {
               .weights = {hx_linear_view(pass, block->q), hx_linear_view(pass, block->k),
                           hx_linear_view(pass, block->v)},
               .columns = model->info.width,
               .tokens = pass->rows,
               .input = hx_rows(pass->residual),
               .input_norm = hx_norm_view(pass, block->norm),
               .output = hx_rows(pass->activations.qkv),
           });
    rotate_and_store(pass, block);

    const bool last = block->layer == model->info.layers - 1;
    if (!last || pass->shape.outputs > 0) {
        attend(pass, &pass->caches[block->layer]);
    }
    float *attended = pass->activations.attended;
    if (last && pass->shape.outputs < pass->shape.tokens) {
        attended = pass->activations.qkv; /* which is free by now */
        hx_pick_outputs(pass, pass->activations.attended, block->output.weight->columns, attended);
        hx_keep_only_outputs(pass);
    }
    hx_profile_mark(pass->profile, "output", hx_linear_bytes(block->output));
    HX_RUN(pass, hx_matmul,
           {
               .weights = {hx_linear_view(pass, block->output)},
               .columns = block->output.weight->columns,
               .tokens = pass->rows,
               .input = hx_rows(attended),
               .output = hx_rows(pass->residual),
               .output_scale = model->scales.residual,
               .accumulate = true,
           });
}
