/* Binds multi-head latent attention (MLA). Files hold its up-projections in one of two layouts:
 *     attn_kv_b            for each head [nope_size + value_size, kv_rank]
 *     attn_k_b, attn_v_b   for each head [kv_rank, nope_size] and [value_size, kv_rank]
 * Absorbing needs the keys' part in the second, and expanding needs it in the first. */
#include <math.h>

#include "format/format.h"
#include "model/blocks.h"

/* ---- Recipes -------------------------------------------------------------------------------- */

/* Decodes rows of a tensor, and puts value j of row i at i * row_step + j * column_step. */
static void scatter_rows(const hx_gguf_tensor *tensor, int64_t first, int64_t count, float *values,
                         int64_t row_step, int64_t column_step) {
    const int64_t columns = tensor->shape[0];
    const int64_t row_bytes = hx_type_bytes(tensor->type, columns);
    for (int64_t i = 0; i < count; i++) {
        float row[HX_MAX_VALUE_SIZE];
        hx_decode(tensor->type, (const char *)tensor->data + (first + i) * row_bytes, row, columns);
        for (int64_t j = 0; j < columns; j++) {
            values[i * row_step + j * column_step] = row[j];
        }
    }
}

static void transpose_keys(const hx_model *model, const hx_weight *weight, int64_t head,
                           float *values) {
    const hx_latent_shape *shape = &model->latent;
    scatter_rows(weight->pieces[0], head * (shape->nope_size + shape->value_size), shape->nope_size,
                 values, 1, weight->columns);
}

/* Maps [latent, rotary part] to a head's [NoPE part, rotary part, value]. Passing the rotary part
 * through an identity makes each key whole in one matmul. */
static void fill_expansion(const hx_model *model, const hx_weight *weight, int64_t head,
                           float *values) {
    const hx_latent_shape *shape = &model->latent;
    const int64_t columns = weight->columns;
    float *value_rows = values + model->info.head_size * columns;
    memset(values, 0, (size_t)(weight->rows * columns) * sizeof *values);
    if (weight->piece_count == 1) {
        const int64_t first = head * (shape->nope_size + shape->value_size);
        scatter_rows(weight->pieces[0], first, shape->nope_size, values, columns, 1);
        scatter_rows(weight->pieces[0], first + shape->nope_size, shape->value_size, value_rows,
                     columns, 1);
    } else {
        scatter_rows(weight->pieces[0], head * shape->kv_rank, shape->kv_rank, values, 1, columns);
        scatter_rows(weight->pieces[1], head * shape->value_size, shape->value_size, value_rows,
                     columns, 1);
    }
    for (int64_t i = 0; i < model->rope.rotary_dim; i++) {
        values[(shape->nope_size + i) * columns + shape->kv_rank + i] = 1;
    }
}

/* ---- Binding -------------------------------------------------------------------------------- */

static void bind_joined_up_projection(hx_loader *loader, hx_latent_block *block) {
    const hx_latent_shape *shape = &loader->model->latent;
    block->v_up = (hx_linear){
        .weight = loader->loaded[HX_ATTN_KV_B].weight,
        .first_row = shape->nope_size,
        .rows = shape->value_size,
        .expert_rows = shape->nope_size + shape->value_size,
    };
    const hx_weight absorb = {
        .recipe = transpose_keys,
        .pieces = loader->pieces[HX_ATTN_KV_B],
        .piece_count = 1,
        .type = hx_derived_type(loader, HX_ATTN_KV_B, shape->nope_size),
        .rows = shape->kv_rank,
        .columns = shape->nope_size,
    };
    block->absorb.weight = hx_derive_weight(loader, absorb, loader->hparams.heads);
    hx_ignore_tensor(loader, HX_ATTN_K_B); /* some files hold both layouts */
    hx_ignore_tensor(loader, HX_ATTN_V_B);
}

static const hx_weight *derive_expansion(hx_loader *loader, int64_t cached_size) {
    const hx_hparams *h = &loader->hparams;
    const bool is_joined = h->has[HX_ATTN_KV_B];
    const hx_type own =
        hx_derived_type(loader, is_joined ? HX_ATTN_KV_B : HX_ATTN_V_B, cached_size);
    const hx_weight expand = {
        .recipe = fill_expansion,
        .pieces = loader->pieces[is_joined ? HX_ATTN_KV_B : HX_ATTN_K_B],
        .piece_count = is_joined ? 1 : 2, /* attn_v_b is the table's next row */
        .type = own == HX_F32 ? HX_F32 : HX_F16,
        .rows = h->head_size + h->value_size,
        .columns = cached_size,
        .use = HX_USE_IN_PREFILL,
    };
    return hx_derive_weight(loader, expand, h->heads);
}

void hx_bind_latent_attention(hx_loader *loader, hx_layer *layer) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    const hx_linear *loaded = loader->loaded;
    const int64_t cached_size = h->kv_rank + h->rotary_dim;
    model->latent =
        (hx_latent_shape){h->q_rank, h->kv_rank, h->head_size - h->rotary_dim, h->value_size};
    model->scales.attention = (float)(hx_yarn_score_gain(h) / sqrt((double)h->head_size));
    model->info.kv_heads = 1;
    layer->latent = (hx_latent_block){
        .norm = loaded[HX_ATTN_NORM].weight,
        .q_down = loaded[HX_ATTN_Q_A],
        .q_norm = loaded[HX_ATTN_Q_A_NORM].weight,
        .q = loaded[h->q_rank > 0 ? HX_ATTN_Q_B : HX_ATTN_Q],
        .kv_down = loaded[HX_ATTN_KV_A],
        .kv_norm = loaded[HX_ATTN_KV_A_NORM].weight,
        .absorb = loaded[HX_ATTN_K_B],
        .v_up = loaded[HX_ATTN_V_B],
        .expand.weight = derive_expansion(loader, cached_size),
        .output = hx_bind_mixer_output(loader, HX_ATTN_OUTPUT),
    };
    if (h->has[HX_ATTN_KV_B]) {
        bind_joined_up_projection(loader, &layer->latent);
    }
    layer->cache = (hx_cache_shape){HX_CACHE_LATENT, .heads = 1, .head_size = cached_size};
    hx_raise(&model->row_sizes.qkv, h->heads * h->head_size + cached_size);
    hx_raise(&model->row_sizes.absorbed, h->heads * hx_max(cached_size, h->value_size));
    hx_raise(&model->row_sizes.attended, h->heads * h->kv_rank);
    hx_raise(&model->row_sizes.attended, h->q_rank + cached_size);
}
