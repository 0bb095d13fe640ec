/* The steps that several blocks have in common. */
#include "model/blocks.h"

#include "format/format.h"

static hx_matmul_args complete(const hx_pass *pass, hx_matmul_args args) {
    args.size = sizeof args;
    args.exact = pass->exact;
    return args;
}

void hx_multiply(hx_pass *pass, hx_matmul_args args) {
    args = complete(pass, args);
    if (pass->status == HX_OK) {
        pass->status = hx_matmul_of_constants(pass->queue, &args);
    }
}

void hx_multiply_overlapped(hx_pass *pass, hx_leading_operation first, hx_matmul_args second) {
    hx_matmul_args first_matmul;
    if (first.matmul) {
        first_matmul = complete(pass, *first.matmul);
        first.matmul = &first_matmul;
    }
    second = complete(pass, second);
    if (pass->status == HX_OK) {
        pass->status = hx_run_overlapped(pass->queue, first, &second);
    }
}

hx_weights hx_linear_view(const hx_pass *pass, hx_linear linear) {
    const hx_weight *weight = linear.weight;
    if (!weight) {
        return (hx_weights){0};
    }
    const int64_t row_bytes = hx_type_bytes(weight->type, weight->columns);
    return (hx_weights){
        .data = (const char *)hx_address(pass, weight) + linear.first_row * row_bytes,
        .type = weight->type,
        .rows = linear.rows ? linear.rows : weight->rows,
        .expert_stride = linear.expert_rows * row_bytes,
        .bias = hx_address(pass, linear.bias),
    };
}

double hx_linear_bytes(hx_linear linear) {
    const double share = linear.rows ? (double)linear.rows / (double)linear.expert_rows : 1;
    return linear.weight ? share * (double)linear.weight->bytes : 0;
}

hx_matmul_args hx_projection(const hx_pass *pass, const char *stage, const hx_weight *norm,
                             const hx_linear parts[HX_MATMUL_MAX_PARTS], float *output) {
    hx_profile_mark(pass->profile, stage,
                    hx_linear_bytes(parts[0]) + hx_linear_bytes(parts[1]) +
                        hx_linear_bytes(parts[2]));
    return (hx_matmul_args){
        HX_PART(0, pass, parts[0]),
        HX_PART(1, pass, parts[1]),
        HX_PART(2, pass, parts[2]),
        .columns = pass->model->info.width,
        .tokens = pass->rows,
        .input = hx_block_input(pass),
        .input_norm = hx_norm_view(pass, norm),
        .output = hx_rows(output),
    };
}

void hx_project(hx_pass *pass, const char *stage, const hx_weight *norm,
                const hx_linear parts[HX_MATMUL_MAX_PARTS], float *output) {
    hx_multiply(pass, hx_projection(pass, stage, norm, parts, output));
}

hx_rope_args hx_rope_on_batch(const hx_pass *pass, const hx_rope_args *settings,
                              const hx_page_map *pages) {
    hx_rope_args args = *settings;
    args.size = sizeof args;
    args.batch = 1;
    args.tokens = pass->shape.tokens;
    args.q_heads = pass->model->info.heads;
    args.positions = pass->batch.positions;
    args.cache_slots = pages->kv_positions;
    args.page_size = HX_PAGE_TOKENS;
    args.exact = pass->exact;
    return args;
}

hx_rope_args hx_rope_of_tokens(hx_rope_args all, int64_t first, int64_t count) {
    all.tokens = count;
    all.q = hx_from_token(all.q, first);
    all.k = hx_from_token(all.k, first);
    all.v = hx_from_token(all.v, first);
    all.positions += first;
    all.cache_slots = all.cache_slots ? all.cache_slots + first : NULL;
    return all;
}

hx_attention_args hx_attention_on(const hx_pass *pass, const hx_sub_batch *sub,
                                  const hx_page_map *pages) {
    const int64_t pages_per_sequence = pass->shape.max_keys / HX_PAGE_TOKENS;
    return (hx_attention_args){
        .heads = pass->model->info.heads,
        .sequences = sub->sequences,
        .max_queries = sub->max_queries,
        .max_keys = sub->max_keys,
        .query_starts = hx_query_starts_of(pass, sub),
        .total_queries = sub->tokens,
        .key_counts = pass->batch.key_counts + sub->first_sequence,
        .page_table = pages ? pages->table + sub->first_sequence * pages_per_sequence : NULL,
        .pages_per_sequence = pages_per_sequence,
        .page_size = HX_PAGE_TOKENS,
        .causal = true,
        .scale = pass->model->scales.attention,
        .exact = pass->exact,
    };
}

int64_t hx_hadamard_for(const hx_layer_cache *cache, int64_t head_size) {
    return hx_type_is_float(cache->k.type) ? 0 : hx_min(head_size & -head_size, HX_MAX_HADAMARD);
}

hx_mixer_output hx_bind_mixer_output(hx_loader *loader, hx_tensor_id id) {
    const hx_linear projection = loader->loaded[id];
    const hx_weight *norm = loader->loaded[HX_POST_ATTN_NORM].weight;
    hx_raise(&loader->model->row_sizes.qkv, projection.weight->columns);
    hx_raise(&loader->model->row_sizes.attended, projection.weight->columns);
    hx_raise(&loader->model->row_sizes.branch, norm ? norm->columns : 0);
    return (hx_mixer_output){hx_layer_index(loader), projection, norm};
}

void hx_add_mixer_output(hx_pass *pass, const hx_mixer_output *output, float *mixed) {
    const hx_activations *buffers = &pass->activations;
    const int64_t columns = output->projection.weight->columns;
    if (hx_feed_forward_rows(pass->model, &pass->shape, pass->layer) < pass->rows) {
        float *picked = mixed == buffers->qkv ? buffers->attended : buffers->qkv;
        hx_pick_outputs(pass, mixed, columns, picked);
        hx_keep_only_outputs(pass);
        mixed = picked;
    }
    hx_profile_mark(pass->profile, "output", hx_linear_bytes(output->projection));
    hx_multiply(pass, (hx_matmul_args){
                          HX_PART(0, pass, output->projection),
                          .columns = columns,
                          .tokens = pass->rows,
                          .input = hx_rows(mixed),
                          .output = hx_rows(output->norm ? buffers->branches[0] : pass->residual),
                          .output_scale = pass->model->scales.residual,
                          .accumulate = !output->norm,
                      });
    if (output->norm) {
        hx_profile_mark(pass->profile, "norm and add", 0);
        HX_RUN(pass, hx_add_norm,
               {
                   .rows = pass->rows,
                   .columns = pass->model->info.width,
                   .input = hx_rows(pass->residual),
                   .addend = hx_rows(buffers->branches[0]),
                   .addend_norm = hx_norm_view(pass, output->norm),
               });
    }
}
