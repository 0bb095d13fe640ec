/* Multi-head latent attention (MLA). The cache holds one latent and one rotary part for each token,
 * from which every head's key and value follow by a linear map. That map is either absorbed, into
 * the queries before attention and the results after, or used to expand the cache. */
#include "model/blocks.h"

/* With more keys times heads than this, a few heads are expanded at a time. */
enum { MOST_EXPANDED_HEADS = 1 << 18, HALF_BYTES = 2 };

static int64_t cached_size(const hx_model *model) {
    return model->latent.kv_rank + model->rope.rotary_dim;
}

static int64_t expanded_size(const hx_model *model) {
    return model->info.head_size + model->latent.value_size;
}

hx_expansion hx_lay_out_expansion(const hx_model *model, int64_t context, hx_arena *arena) {
    const int64_t keys = model->latent.kv_rank > 0 ? hx_round_up(context, HX_PAGE_TOKENS) : 0;
    hx_expansion room = {
        .key_capacity = keys,
        .head_capacity = hx_max(keys, hx_min(keys * model->info.heads, MOST_EXPANDED_HEADS)),
    };
    room.latents = HX_ARENA_ARRAY(arena, uint16_t, keys * cached_size(model));
    room.heads = HX_ARENA_ARRAY(arena, uint16_t, room.head_capacity * expanded_size(model));
    return room;
}

/* Each sequence is padded to the longest. */
static int64_t expanded_keys(const hx_sub_batch *sub) {
    return sub->sequences * sub->max_keys;
}

/* Compares the two ways' multiplications for each head. */
static bool is_worth_expanding(const hx_pass *pass, const hx_sub_batch *sub) {
    const hx_model *model = pass->model;
    const int64_t scores = sub->tokens * (sub->max_keys - sub->max_queries / 2);
    const int64_t absorbed = scores * (cached_size(model) + model->latent.kv_rank);
    const int64_t expanded =
        (scores + expanded_keys(sub) * cached_size(model)) * expanded_size(model);
    return !pass->exact && !sub->has_drafts && expanded < absorbed &&
           expanded_keys(sub) <= pass->activations.expansion.key_capacity;
}

/* ---- Down ----------------------------------------------------------------------------------- */

/* Rows of the queries, and of what will be cached. Their steps are in floats. */
typedef struct projections {
    float *queries;
    int64_t query_step;
    float *latents;
    int64_t latent_step;
} projections;

static projections project_down(hx_pass *pass, const hx_latent_block *block, bool packs_queries) {
    const hx_model *model = pass->model;
    const int64_t query_size = model->info.heads * model->info.head_size;
    const int64_t q_rank = model->latent.q_rank;
    const hx_linear none = {0};
    float *queries = pass->activations.qkv;
    float *latents = pass->activations.attended;
    if (!block->q_down.weight && !packs_queries) {
        const int64_t step = query_size + cached_size(model);
        hx_project(pass, "qkv", block->norm, (hx_linear[]){block->q, block->kv_down, none},
                   queries);
        return (projections){queries, step, queries + query_size, step};
    }
    if (!block->q_down.weight) {
        hx_project(pass, "qkv", block->norm, (hx_linear[]){block->q, none, none}, queries);
        hx_project(pass, "qkv", block->norm, (hx_linear[]){block->kv_down, none, none}, latents);
        return (projections){queries, query_size, latents, cached_size(model)};
    }
    const int64_t step = q_rank + cached_size(model);
    hx_project(pass, "qkv", block->norm, (hx_linear[]){block->q_down, block->kv_down, none},
               latents);
    hx_profile_mark(pass->profile, "query up", hx_linear_bytes(block->q));
    hx_multiply(pass, (hx_matmul_args){
                          HX_PART(0, pass, block->q),
                          .columns = q_rank,
                          .tokens = pass->rows,
                          .input = hx_spaced_rows(latents, step),
                          .input_norm = hx_norm_view(pass, block->q_norm),
                          .output = hx_rows(queries),
                      });
    return (projections){queries, query_size, latents + q_rank, step};
}

/* One size serves the latent and the rotary part. */
static int64_t hadamard_of(const hx_pass *pass, const hx_latent_block *block) {
    return hx_hadamard_for(&pass->caches[block->output.layer],
                           pass->model->latent.kv_rank | pass->model->rope.rotary_dim);
}

/* With a quantized cache, takes the latent part of some heads to the cache's basis, or back. */
static void transform_latents(hx_pass *pass, const hx_latent_block *block, hx_tensor latents,
                              int64_t tokens, int64_t heads) {
    if (hadamard_of(pass, block)) {
        hx_profile_mark(pass->profile, "hadamard", 0);
        HX_RUN(pass, hx_elementwise,
               {
                   .tokens = tokens,
                   .heads = heads,
                   .head_size = pass->model->latent.kv_rank,
                   .values = latents,
                   .hadamard = hadamard_of(pass, block),
               });
    }
}

/* hx_rope takes the rotary part as K and the latent as V, and writes both to one cache row. */
static hx_rope_args rotation(const hx_pass *pass, const hx_latent_block *block,
                             const projections *from) {
    const hx_model *model = pass->model;
    const hx_latent_shape *shape = &model->latent;
    const hx_tensor cache = pass->caches[block->output.layer].k;
    hx_rope_args args = hx_rope_on_batch(pass, &model->rope, &pass->batch.pages);
    args.head_size = args.rotary_dim;
    args.q = hx_heads(from->queries + shape->nope_size, from->query_step, model->info.head_size);
    args.k_heads = 1;
    args.k = hx_heads(from->latents + shape->kv_rank, from->latent_step, 0);
    args.k_cache = cache;
    args.k_cache.data = (char *)cache.data + hx_type_bytes(cache.type, shape->kv_rank);
    args.value_size = shape->kv_rank;
    args.v = hx_heads(from->latents, from->latent_step, 0);
    args.v_norm = hx_norm_view(pass, block->kv_norm);
    args.v_cache = cache;
    args.hadamard = hadamard_of(pass, block);
    return args;
}

/* Takes the tokens from `first` on. */
static void rotate_and_store(hx_pass *pass, const hx_latent_block *block, const projections *from,
                             int64_t first) {
    hx_profile_mark(pass->profile, "rope", 0);
    HX_RUN(pass, hx_rope,
           hx_rope_of_tokens(rotation(pass, block, from), first, pass->rows - first));
}

/* ---- Absorbed ------------------------------------------------------------------------------- */

/* A per-head matmul, run as an expert matmul in which every token picks every head. */
static hx_matmul_args map_each_head(const hx_pass *pass, hx_linear map, int64_t tokens,
                                    hx_matrix input, hx_matrix output) {
    return (hx_matmul_args){
        HX_PART(0, pass, map),
        .columns = map.weight->columns,
        .experts = pass->model->info.heads,
        .tokens = tokens,
        .input = input,
        .input_per_slot = true,
        .expert_ids = pass->activations.head_ids,
        .top_k = pass->model->info.heads,
        .output = output,
    };
}

/* The megakernel takes RoPE as a part of attention. */
static bool rotates_in_attention(const hx_pass *pass, const hx_latent_block *block) {
    return hx_queue_is_gpu(pass->queue) && pass->rows <= HX_MOST_FUSED_TOKENS && !pass->exact &&
           !hx_is_mixed(&pass->shape) && !hadamard_of(pass, block);
}

/* `rope`, if given, writes the other part of each absorbed query, so the two overlap. */
static void absorb(hx_pass *pass, const hx_latent_block *block, const projections *from,
                   int64_t tokens, const hx_rope_args *rope) {
    const hx_matmul_args map = map_each_head(
        pass, block->absorb, tokens, hx_spaced_rows(from->queries, pass->model->info.head_size),
        hx_spaced_rows(pass->activations.absorbed, cached_size(pass->model)));
    hx_profile_mark(pass->profile, rope ? "rope and absorb" : "absorb",
                    hx_linear_bytes(block->absorb));
    if (rope) {
        hx_multiply_overlapped(pass, (hx_leading_operation){.rope = rope}, map);
    } else {
        hx_multiply(pass, map);
    }
}

/* With `rope`, this rotates and stores too. */
static void attend_to_latents(hx_pass *pass, const hx_latent_block *block, const hx_sub_batch *sub,
                              const hx_rope_args *rope) {
    const hx_activations *buffers = &pass->activations;
    const hx_layer_cache *cache = &pass->caches[block->output.layer];
    const int64_t heads = pass->model->info.heads;
    const int64_t size = cached_size(pass->model);
    const int64_t rank = pass->model->latent.kv_rank;
    hx_attention_args args = hx_attention_on(pass, sub, &pass->batch.pages);
    args.q = hx_from_token(hx_heads(buffers->absorbed, heads * size, size), sub->first_token);
    args.k = args.v = cache->k;
    args.output = hx_from_token(hx_heads(buffers->attended, heads * rank, rank), sub->first_token);
    args.kv_heads = 1;
    args.key_size = size;
    args.value_size = rank;
    transform_latents(pass, block, args.q, sub->tokens, heads);
    hx_profile_mark(pass->profile, "attention", (double)(pass->keys * cache->k.token_stride));
    args.size = sizeof args;
    if (pass->status == HX_OK) {
        pass->status = hx_biased_attention(pass->queue, rope, &args, NULL);
    }
    transform_latents(pass, block, args.output, sub->tokens, heads);
}

/* Takes the sub-batches that hold the batch's first `tokens`. */
static void attend_absorbed(hx_pass *pass, const hx_latent_block *block, const projections *from,
                            int64_t tokens, float *results) {
    const hx_model *model = pass->model;
    const bool together = rotates_in_attention(pass, block);
    hx_rope_args rope = hx_rope_of_tokens(rotation(pass, block, from), 0, tokens);
    rope.q_output = hx_heads(pass->activations.absorbed + model->latent.kv_rank,
                             model->info.heads * cached_size(model), cached_size(model));
    absorb(pass, block, from, tokens, together ? NULL : &rope);
    for (int i = 0; i < hx_sub_batch_count(&pass->shape); i++) {
        const hx_sub_batch sub = hx_sub_batch_at(&pass->shape, i);
        if (sub.first_token < tokens) {
            attend_to_latents(pass, block, &sub, together ? &rope : NULL);
        }
    }
    hx_profile_mark(pass->profile, "value up", hx_linear_bytes(block->v_up));
    hx_multiply(pass, map_each_head(pass, block->v_up, tokens, hx_rows(pass->activations.attended),
                                    hx_rows(results)));
}

/* ---- Expanded ------------------------------------------------------------------------------- */

/* A page at a time. What follows a sequence's last key is never attended to. */
static void gather_latents(hx_pass *pass, const hx_tensor *cache, const hx_sub_batch *sub) {
    const int64_t size = cached_size(pass->model);
    const hx_attention_args paged = hx_attention_on(pass, sub, &pass->batch.pages);
    uint16_t *latents = pass->activations.expansion.latents;
    hx_profile_mark(pass->profile, "expand", (double)(pass->keys * cache->token_stride));
    for (int64_t i = 0; i < sub->sequences; i++) {
        HX_RUN(pass, hx_gather,
               {
                   .table = {.data = cache->data, .type = cache->type, .rows = pass->cache_pages},
                   .columns = HX_PAGE_TOKENS * size,
                   .row_ids = paged.page_table + i * paged.pages_per_sequence,
                   .count = sub->max_keys / HX_PAGE_TOKENS,
                   .output = {.data = latents + i * sub->max_keys * size, .type = HX_F16},
               });
    }
}

/* Gives the keys of `count` heads, each of which is followed by its values. */
static hx_tensor expand_heads(hx_pass *pass, const hx_latent_block *block, const hx_sub_batch *sub,
                              int64_t first, int64_t count) {
    const hx_expansion *room = &pass->activations.expansion;
    const int64_t size = expanded_size(pass->model);
    const hx_linear map = {block->expand.weight, .first_row = first * size, .rows = count * size,
                           .expert_rows = pass->model->info.heads * size};
    hx_profile_mark(pass->profile, "expand", hx_linear_bytes(map));
    hx_multiply(pass, (hx_matmul_args){
                          HX_PART(0, pass, map),
                          .columns = cached_size(pass->model),
                          .tokens = expanded_keys(sub),
                          .input = {.data = room->latents, .type = HX_F16},
                          .output = {.data = room->heads, .type = HX_F16},
                      });
    const int64_t token_stride = count * size * HALF_BYTES;
    return (hx_tensor){room->heads, HX_F16, sub->max_keys * token_stride, token_stride,
                       size * HALF_BYTES};
}

static void attend_expanded(hx_pass *pass, const hx_latent_block *block, const projections *from,
                            const hx_sub_batch *sub, float *results) {
    const hx_model *model = pass->model;
    const hx_expansion *room = &pass->activations.expansion;
    const int64_t heads = model->info.heads;
    const int64_t at_once = room->head_capacity / expanded_keys(sub);
    const hx_tensor latents = {room->latents, HX_F16,
                               .token_stride = cached_size(model) * HALF_BYTES};
    gather_latents(pass, &pass->caches[block->output.layer].k, sub);
    transform_latents(pass, block, latents, expanded_keys(sub), 1);
    hx_attention_args args = hx_attention_on(pass, sub, NULL);
    const int64_t key_size = args.key_size = model->info.head_size;
    const int64_t value_size = args.value_size = model->latent.value_size;
    for (int64_t first = 0; first < heads; first += at_once) {
        args.heads = args.kv_heads = hx_min(at_once, heads - first);
        args.q =
            hx_from_token(hx_heads(from->queries + first * key_size, from->query_step, key_size),
                          sub->first_token);
        args.k = args.v = expand_heads(pass, block, sub, first, args.heads);
        args.v.data = (uint16_t *)args.k.data + key_size;
        args.output =
            hx_from_token(hx_heads(results + first * value_size, heads * value_size, value_size),
                          sub->first_token);
        hx_profile_mark(pass->profile, "attention", (double)(pass->keys * args.k.token_stride));
        HX_RUN(pass, hx_attention, args);
    }
}

/* ---- The block ------------------------------------------------------------------------------ */

/* Only the last sub-batch has prompts, and so may be expanded. */
void hx_latent_attention(hx_pass *pass, const hx_latent_block *block) {
    const hx_sub_batch last = hx_sub_batch_at(&pass->shape, hx_sub_batch_count(&pass->shape) - 1);
    const bool is_needed = hx_is_needed(pass, &block->output);
    const bool expands = is_worth_expanding(pass, &last);
    const int64_t absorbed = expands ? last.first_token : pass->rows;

    /* The per-head matmul needs evenly spaced heads, so several tokens' queries must be packed. On
     * a GPU that changes the kernel, so an exact pass packs one token's too. */
    const bool packs_queries = absorbed > 1 || (pass->exact && hx_queue_is_gpu(pass->queue));
    const projections from = project_down(pass, block, packs_queries);

    /* Expanded heads still read their queries when the absorbed ones have their results. */
    float *results = expands ? pass->activations.absorbed : pass->activations.qkv;
    if (expands || !is_needed) {
        rotate_and_store(pass, block, &from, is_needed ? absorbed : 0);
    }
    if (is_needed && absorbed > 0) {
        attend_absorbed(pass, block, &from, absorbed, results);
    }
    if (is_needed && expands) {
        attend_expanded(pass, block, &from, &last, results);
    }
    hx_add_mixer_output(pass, &block->output, results);
}
