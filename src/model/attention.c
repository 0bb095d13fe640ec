/* Grouped-query attention (GQA) with RoPE, over a paged KV cache. */
#include "model/indexer.h"

/* ---- Loading -------------------------------------------------------------------------------- */

/* A row of the activations' `qkv` is the heads of Q, of K and of V. */
static int64_t query_step(const hx_attention_block *block) {
    return block->is_gated ? 2 * block->head_size : block->head_size;
}

static int64_t row_size(const hx_model *model, const hx_attention_block *block) {
    const int64_t keys = block->kv_owner ? 0 : block->kv_heads * block->head_size;
    return model->info.heads * query_step(block) + 2 * keys;
}

void hx_bind_attention(hx_loader *loader, hx_layer *layer) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    const hx_linear *loaded = loader->loaded;
    hx_attention_block *block = &layer->attention;
    *block = (hx_attention_block){
        .head_size = h->head_size,
        .kv_heads = h->kv_heads,
        .window = h->is_swa ? h->window : 0,
        .rope = h->is_swa && h->swa_rope_base > 0 ? &model->swa_rope : &model->rope,
        .is_gated = h->architecture->has_attention_gate,
        .has_whole_qk_norm = h->architecture->has_whole_qk_norm,
        .norm = loaded[HX_ATTN_NORM].weight,
        .q = loaded[HX_ATTN_QKV].weight ? loaded[HX_ATTN_QKV] : loaded[HX_ATTN_Q],
        .k = loaded[HX_ATTN_K],
        .v = loaded[HX_ATTN_V].weight ? loaded[HX_ATTN_V] : loaded[HX_ATTN_K],
        .q_norm = loaded[HX_ATTN_Q_NORM].weight,
        .k_norm = loaded[HX_ATTN_K_NORM].weight,
        .sinks = loaded[HX_ATTN_SINKS].weight,
        .output = hx_bind_mixer_output(loader, HX_ATTN_OUTPUT),
    };
    if (hx_owns_kv(h)) {
        block->v_norm =
            h->architecture->has_value_norm ? hx_derive_ones(loader, h->head_size) : NULL;
        layer->cache = (hx_cache_shape){h->is_swa ? HX_CACHE_WINDOW : HX_CACHE_FULL,
                                        .heads = h->kv_heads, .head_size = h->head_size};
        hx_raise(&model->info.kv_heads, h->kv_heads);
    } else {
        block->kv_owner = &model->layers[h->kv_owners[h->is_swa]].attention;
        block->kv_heads = block->kv_owner->kv_heads;
        for (hx_layer *l = layer; l > &model->layers[h->kv_owners[h->is_swa]]; l--) {
            l->is_joined = true;
        }
        if (loaded[HX_ATTN_QKV].weight) {
            block->q.rows = h->heads * query_step(block);
            block->q.expert_rows = block->q.weight->rows;
        }
        hx_ignore_tensor(loader, HX_ATTN_K);
        hx_ignore_tensor(loader, HX_ATTN_V);
        hx_ignore_tensor(loader, HX_ATTN_K_NORM);
    }
    hx_raise(&model->row_sizes.qkv, row_size(model, block));
}

/* ---- Running -------------------------------------------------------------------------------- */

static hx_tensor qkv_view(const hx_pass *pass, const hx_attention_block *block, int64_t first,
                          int64_t step) {
    return hx_heads(pass->activations.qkv + first, row_size(pass->model, block), step);
}

static hx_tensor attended_view(const hx_pass *pass, const hx_attention_block *block) {
    return hx_heads(pass->activations.attended, pass->model->info.heads * block->head_size,
                    block->head_size);
}

static const hx_page_map *pages_of(const hx_pass *pass, const hx_attention_block *block) {
    return block->window ? &pass->batch.window_pages : &pass->batch.pages;
}

/* An assistant's block stands as its own owner, and reads the cache of the trunk. */
static const hx_layer_cache *cache_of(const hx_pass *pass, const hx_attention_block *block) {
    if (block->kv_owner == block) {
        return &pass->trunk->caches[pass->trunk->model->kv_owners[block->window > 0]];
    }
    return &pass->caches[(block->kv_owner ? block->kv_owner : block)->output.layer];
}

static hx_rope_args rotation(const hx_pass *pass, const hx_attention_block *block,
                             const hx_projected_heads *heads) {
    const int64_t size = block->head_size;
    hx_rope_args args = hx_rope_on_batch(pass, block->rope, pages_of(pass, block));
    args.head_size = size;
    args.hadamard = hx_hadamard_for(cache_of(pass, block), size);
    args.q = heads->q;
    args.q_heads = heads->q.data ? args.q_heads : 0;
    args.q_norm = hx_norm_view(pass, block->has_whole_qk_norm ? NULL : block->q_norm);
    if (block->kv_owner) {
        args.cache_slots = NULL;
    } else {
        args.k_heads = block->kv_heads;
        args.k = heads->k;
        args.k_norm = hx_norm_view(pass, block->has_whole_qk_norm ? NULL : block->k_norm);
        args.k_cache = pass->caches[block->output.layer].k;
        args.value_size = size;
        args.v = heads->v;
        args.v_norm = hx_norm_view(pass, block->v_norm);
        args.v_cache = pass->caches[block->output.layer].v;
    }
    return args;
}

static hx_distance_bias bias_of(const hx_sub_batch *sub, hx_distance_bias bias) {
    bias.weights += sub->first_token * bias.stride;
    bias.sinks += sub->first_token * bias.stride;
    return bias;
}

/* With `rope`, this rotates and stores too. */
static void attend(hx_pass *pass, const hx_attention_block *block, const hx_projected_heads *heads,
                   const hx_sub_batch *sub, const hx_rope_args *rope) {
    const hx_layer_cache *cache = cache_of(pass, block);
    const hx_distance_bias bias = heads->bias ? bias_of(sub, *heads->bias) : (hx_distance_bias){0};
    hx_attention_args args = hx_attention_on(pass, sub, pages_of(pass, block));
    args.size = sizeof args;
    args.q = hx_from_token(heads->q, sub->first_token);
    args.k = cache->k;
    args.v = cache->v;
    args.output = hx_from_token(attended_view(pass, block), sub->first_token);
    args.kv_heads = block->kv_heads;
    args.key_size = args.value_size = block->head_size;
    args.window = block->window;
    args.sinks = hx_address(pass, block->sinks);
    if (hx_is_sparse(pass, block)) {
        hx_attend_to_blocks(pass, block, sub, &args);
    }
    if (sub->first_token == 0) {
        const int64_t keys =
            hx_min(block->window ? pass->window_keys : pass->keys, args.sequences * args.max_keys);
        hx_profile_mark(pass->profile, block->window ? "window attention" : "attention",
                        (double)(keys * cache->k.batch_stride) / HX_PAGE_TOKENS);
    }
    if (pass->status == HX_OK) {
        pass->status = hx_biased_attention(pass->queue, rope, &args, heads->bias ? &bias : NULL);
    }
}

/* Undoes a quantized cache's transform, and applies any gates. */
static void finish(hx_pass *pass, const hx_attention_block *block, int64_t hadamard,
                   hx_tensor gates) {
    hx_profile_mark(pass->profile, gates.data ? "attention gate" : "hadamard", 0);
    HX_RUN(pass, hx_elementwise,
           {
               .tokens = pass->rows,
               .heads = pass->model->info.heads,
               .head_size = block->head_size,
               .values = attended_view(pass, block),
               .activation = gates.data ? HX_ACTIVATION_SIGMOID : HX_ACTIVATION_NONE,
               .gates = gates,
               .hadamard = hadamard,
           });
}

void hx_attend(hx_pass *pass, const hx_attention_block *block, const hx_projected_heads *heads) {
    const hx_rope_args rope = rotation(pass, block, heads);
    const bool attends = hx_is_needed(pass, &block->output);
    const bool together = attends && hx_queue_is_gpu(pass->queue) && !hx_is_sparse(pass, block);
    if (!together) {
        hx_profile_mark(pass->profile, "rope", 0);
        HX_RUN(pass, hx_rope, rope);
    }
    for (int i = 0; attends && i < hx_sub_batch_count(&pass->shape); i++) {
        const hx_sub_batch sub = hx_sub_batch_at(&pass->shape, i);
        const hx_rope_args own = hx_rope_of_tokens(rope, sub.first_token, sub.tokens);
        attend(pass, block, heads, &sub, together ? &own : NULL);
    }
    if (attends && (heads->gates.data || rope.hadamard)) {
        finish(pass, block, rope.hadamard, heads->gates);
    }
}

static void normalize_across_heads(hx_pass *pass, const hx_attention_block *block,
                                   const hx_weight *norm, int64_t first) {
    const hx_matrix rows =
        hx_spaced_rows(pass->activations.qkv + first, row_size(pass->model, block));
    hx_profile_mark(pass->profile, "qk norm", 0);
    HX_RUN(pass, hx_add_norm,
           {
               .rows = pass->rows,
               .columns = norm->columns,
               .input = rows,
               .norm = hx_norm_view(pass, norm),
               .output = rows,
           });
}

/* A head that only fills its cache needs no queries, unless one matrix makes them and the keys.
 * The trunk always makes them, since its keys' bits could depend on the matmul's shape. */
static bool needs_queries(const hx_pass *pass, const hx_attention_block *block) {
    return !pass->trunk || hx_is_needed(pass, &block->output) || !block->k.weight;
}

static void project_keys_and_values(hx_pass *pass, const hx_attention_block *block,
                                    int64_t first_key) {
    hx_matmul_args args =
        hx_projection(pass, "qkv", block->norm, (hx_linear[]){block->k, block->v, {0}}, NULL);
    args.output = hx_spaced_rows(pass->activations.qkv + first_key, row_size(pass->model, block));
    hx_multiply(pass, args);
}

void hx_grouped_query_attention(hx_pass *pass, const hx_attention_block *block) {
    const int64_t size = block->head_size, step = query_step(block);
    const int64_t first_key = pass->model->info.heads * step;
    const bool has_queries = needs_queries(pass, block);
    if (block->indexer.heads > 0) {
        hx_run_indexer(pass, block);
    }
    if (has_queries) {
        hx_project(pass, "qkv", block->norm, (hx_linear[]){block->q, block->k, block->v},
                   pass->activations.qkv);
    } else {
        project_keys_and_values(pass, block, first_key);
    }
    if (block->has_whole_qk_norm && has_queries) {
        normalize_across_heads(pass, block, block->q_norm, 0);
    }
    if (block->has_whole_qk_norm) {
        normalize_across_heads(pass, block, block->k_norm, block->q_norm->columns);
    }
    hx_attend(pass, block,
              &(hx_projected_heads){
                  .q = has_queries ? qkv_view(pass, block, 0, step) : (hx_tensor){0},
                  .k = qkv_view(pass, block, first_key, size),
                  .v = qkv_view(pass, block, first_key + block->kv_heads * size, size),
                  .gates = block->is_gated ? qkv_view(pass, block, size, step) : (hx_tensor){0},
              });
    hx_add_mixer_output(pass, &block->output, pass->activations.attended);
}
