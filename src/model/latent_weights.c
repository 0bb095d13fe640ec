/* Loads multi-head latent attention. Files hold its up-projections in one of two layouts:
 *     attn_kv_b            for each head [plain_size + value_size, kv_rank]
 *     attn_k_b, attn_v_b   for each head [kv_rank, plain_size] and [value_size, kv_rank]
 * Absorbing needs the keys' part in the second, and expanding needs it in the first. */
#include <inttypes.h>
#include <math.h>

#include "format/format.h"
#include "model/blocks.h"

static void read_head_sizes(hx_loader *loader) {
    hx_model *model = loader->model;
    /* The newer layout's plain keys describe the cache. */
    const bool is_split = hx_key_int(loader, "attention.key_length_mla", 0, 0, HX_MAX_WIDTH) > 0;
    const char *key = is_split ? "attention.key_length_mla" : "attention.key_length";
    const char *value_key = is_split ? "attention.value_length_mla" : "attention.value_length";
    model->info.head_size = hx_key_int(loader, key, HX_NO_DEFAULT, 16, HX_MAX_VALUE_SIZE);
    model->latent.value_size = hx_key_int(loader, value_key, HX_NO_DEFAULT, 8, HX_MAX_VALUE_SIZE);
    hx_key_check(loader, model->info.head_size % 8 == 0, key, "must be a multiple of 8");
    hx_key_check(loader, model->latent.value_size % 8 == 0, value_key, "must be a multiple of 8");
}

void hx_read_latent_keys(hx_loader *loader) {
    hx_model *model = loader->model;
    hx_latent_shape *shape = &model->latent;
    model->info.heads = hx_key_int(loader, "attention.head_count", HX_NO_DEFAULT, 1, HX_MAX_HEADS);
    model->info.kv_heads = 1;
    shape->q_rank = hx_key_int(loader, "attention.q_lora_rank", 0, 0, HX_MAX_WIDTH);
    shape->kv_rank =
        hx_key_int(loader, "attention.kv_lora_rank", HX_NO_DEFAULT, 8, HX_MAX_VALUE_SIZE);
    hx_key_check(loader, shape->kv_rank % 8 == 0, "attention.kv_lora_rank",
                 "must be a multiple of 8");
    read_head_sizes(loader);
    hx_key_check(loader, hx_key_real(loader, "attention.temperature_scale", 0, -1e9, 1e9) == 0,
                 "attention.temperature_scale", "is set, which hexpert does not support");

    hx_read_rope_keys(loader, HX_ROPE_INTERLEAVED);
    const int64_t rotary = model->rope.rotary_dim;
    const int64_t most = hx_min(model->info.head_size - 8, HX_MAX_KEY_SIZE - shape->kv_rank);
    hx_key_check(loader, rotary % 8 == 0 && rotary <= most, "rope.dimension_count",
                 "is %" PRId64 "; it must be a multiple of 8, up to %" PRId64, rotary, most);
    shape->plain_size = model->info.head_size - rotary;
    model->scales.attention =
        (float)(hx_yarn_score_gain(loader) / sqrt((double)model->info.head_size));
}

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
    scatter_rows(weight->pieces[0], head * (shape->plain_size + shape->value_size),
                 shape->plain_size, values, 1, weight->columns);
}

/* Maps [latent, rotary part] to a head's [plain part, rotary part, value]. Passing the rotary part
 * through an identity makes each key whole in one matmul. */
static void fill_expansion(const hx_model *model, const hx_weight *weight, int64_t head,
                           float *values) {
    const hx_latent_shape *shape = &model->latent;
    const int64_t columns = weight->columns;
    float *value_rows = values + model->info.head_size * columns;
    memset(values, 0, (size_t)(weight->rows * columns) * sizeof *values);
    if (weight->piece_count == 1) {
        const int64_t first = head * (shape->plain_size + shape->value_size);
        scatter_rows(weight->pieces[0], first, shape->plain_size, values, columns, 1);
        scatter_rows(weight->pieces[0], first + shape->plain_size, shape->value_size, value_rows,
                     columns, 1);
    } else {
        scatter_rows(weight->pieces[0], head * shape->kv_rank, shape->kv_rank, values, 1, columns);
        scatter_rows(weight->pieces[1], head * shape->value_size, shape->value_size, value_rows,
                     columns, 1);
    }
    for (int64_t i = 0; i < model->rope.rotary_dim; i++) {
        values[(shape->plain_size + i) * columns + shape->kv_rank + i] = 1;
    }
}

/* ---- Tensors -------------------------------------------------------------------------------- */

static hx_extent latent_extent(const hx_loader *loader) {
    return (hx_extent){loader->model->latent.kv_rank, "attention.kv_lora_rank"};
}

static void load_joined_up_projection(hx_loader *loader, hx_latent_block *block) {
    const hx_latent_shape *shape = &loader->model->latent;
    const int64_t heads = loader->model->info.heads;
    const int64_t head_rows = shape->plain_size + shape->value_size;
    const hx_extent rows = {heads * head_rows, "attention.head_count times the heads' lengths"};
    block->v_up = (hx_linear){
        .weight = hx_load_weight(loader, "attn_kv_b", (hx_shape){{latent_extent(loader), rows}},
                                 HX_USE_IN_PREFILL),
        .first_row = shape->plain_size,
        .rows = shape->value_size,
        .expert_rows = head_rows,
    };
    const hx_weight absorb = {
        .recipe = transpose_keys,
        .piece_count = 1,
        .type = hx_derived_type(loader, shape->plain_size),
        .rows = shape->kv_rank,
        .columns = shape->plain_size,
    };
    block->absorb.weight = hx_derive_weight(loader, absorb, heads);
    hx_ignore_tensor(loader, "attn_k_b"); /* some files hold both layouts */
    hx_ignore_tensor(loader, "attn_v_b");
}

static void load_split_up_projection(hx_loader *loader, hx_latent_block *block) {
    const hx_latent_shape *shape = &loader->model->latent;
    const hx_extent heads = {loader->model->info.heads, "attention.head_count"};
    const hx_extent plain = {shape->plain_size,
                             "attention.key_length_mla less rope.dimension_count"};
    const hx_extent value = {shape->value_size, "attention.value_length_mla"};
    const hx_extent latent = latent_extent(loader);
    block->absorb.weight =
        hx_load_weight(loader, "attn_k_b", (hx_shape){{plain, latent, heads}}, HX_USE_ALL);
    block->v_up.weight =
        hx_load_weight(loader, "attn_v_b", (hx_shape){{latent, value, heads}}, HX_USE_ALL);
}

static void load_up_projection(hx_loader *loader, hx_latent_block *block, int64_t cached_size) {
    const hx_model *model = loader->model;
    const bool is_joined = hx_peek_tensor(loader, "attn_kv_b", "weight");
    if (is_joined) {
        load_joined_up_projection(loader, block);
    } else {
        load_split_up_projection(loader, block);
    }
    const hx_weight expand = {
        .recipe = fill_expansion,
        .piece_count = is_joined ? 1 : 2,
        .type = hx_derived_type(loader, cached_size) == HX_F32 ? HX_F32 : HX_F16,
        .rows = model->info.head_size + model->latent.value_size,
        .columns = cached_size,
        .use = HX_USE_IN_PREFILL,
    };
    block->expand.weight = hx_derive_weight(loader, expand, model->info.heads);
}

void hx_load_latent_attention(hx_loader *loader, hx_layer *layer) {
    hx_model *model = loader->model;
    hx_latent_block *block = &layer->latent;
    const hx_latent_shape *shape = &model->latent;
    const int64_t heads = model->info.heads;
    const hx_extent width = hx_model_width(loader);
    const hx_extent q_rank = {shape->q_rank, "attention.q_lora_rank"};
    const hx_extent queries = {heads * model->info.head_size,
                               "attention.head_count times attention.key_length_mla"};
    const hx_extent cached = {shape->kv_rank + model->rope.rotary_dim,
                              "attention.kv_lora_rank plus rope.dimension_count"};
    block->norm = hx_load_vector(loader, "attn_norm", width);
    if (shape->q_rank > 0) {
        block->q_down = hx_load_linear(loader, "attn_q_a", width, q_rank);
        block->q_norm = hx_load_vector(loader, "attn_q_a_norm", q_rank);
        block->q = hx_load_linear(loader, "attn_q_b", q_rank, queries);
    } else {
        block->q = hx_load_linear(loader, "attn_q", width, queries);
    }
    block->kv_down = hx_load_linear(loader, "attn_kv_a_mqa", width, cached);
    block->kv_norm = hx_load_vector(loader, "attn_kv_a_norm", latent_extent(loader));
    load_up_projection(loader, block, cached.length);
    hx_load_mixer_output(loader, &block->output, "attn_output",
                         (hx_extent){heads * shape->value_size,
                                     "attention.head_count times attention.value_length_mla"});

    layer->cache = (hx_cache_shape){HX_CACHE_LATENT, .heads = 1, .head_size = cached.length};
    hx_raise(&model->row_widths.qkv, queries.length + cached.length);
    hx_raise(&model->row_widths.absorbed, heads * cached.length);
    hx_raise(&model->row_widths.attended, heads * shape->kv_rank);
    hx_raise(&model->row_widths.attended, shape->q_rank + cached.length);
}
