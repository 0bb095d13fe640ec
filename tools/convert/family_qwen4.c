/* Qwen3.8-Flash-Next, and transformers' Qwen4, dense or with experts. */
#include <inttypes.h>
#include <stdio.h>

#include "convert/family_qwen35.h"
#include "convert/origins.h"
#include "kernel/random.h"

#define NGRAM_MODULE "ple.ple_embedding."

/* ---- config.json ---------------------------------------------------------------------------- */

static void read_ngrams(hx_settings config, hx_hparams *h) {
    const json_t *layers = hx_setting(config, "ple_layer_ids");
    if (!layers || (json_is_array(layers) && json_array_size(layers) == 0)) {
        return;
    }
    const json_t *end = hx_setting(config, "eos_token_id");
    hx_refuse_if(config, json_array_size(layers) > 1, "more than one of ple_layer_ids");
    if (!hx_json_whole(json_array_get(layers, 0), 1, h->blocks, &h->ngram.layer) ||
        !hx_json_whole(json_is_array(end) ? json_array_get(end, 0) : end, 0, h->vocabulary - 1,
                       &h->ngram.end_token)) {
        HX_REFUSE(config, HX_ERROR_DATA,
                  "ple_layer_ids must list a layer, counted from 1, and needs an eos_token_id");
    }
    h->ngram.layer--;
    h->ngram_size = hx_max(hx_setting_count(config, "ngram_size", 3, HX_MAX_NGRAM), 2);
    h->heads_per_ngram =
        hx_setting_count(config, "heads_per_ngram", 8, HX_MAX_NGRAM_HEADS / (h->ngram_size - 1));
    h->ngram_taps = hx_setting_count(config, "ple_conv_kernel_size", 4, HX_MAX_SIZE);
    h->layer_input_size =
        hx_setting_count(config, "ple_embed_dim", h->hidden_size, HX_MAX_SIZE) / hx_ngram_heads(h);
}

/* The arguments are the type's own defaults. */
static void read_own_blocks(hx_settings config, hx_hparams *h, int64_t index_heads) {
    const bool is_exp = index_heads == HX_REQUIRED;
    hx_refuse_if(config, strcmp(hx_setting_text(config, "output_gate_type", ""), "sigmoid") != 0,
                 "an output_gate_type other than sigmoid");
    hx_refuse_if(config, hx_setting_count(config, "indexer_kv_heads", 1, HX_MAX_HEADS) != 1,
                 "indexer_kv_heads other than 1");
    h->streams = hx_setting_count(config, "hc_count", 4, HX_MAX_SIZE);
    h->mixer_rank = hx_setting_count(config, "hc_lowrank", 320, HX_MAX_SIZE);
    h->index_heads = hx_setting_count(config, "indexer_n_heads", index_heads, HX_MAX_HEADS);
    h->index_size =
        hx_setting_count(config, "indexer_head_dim", is_exp ? HX_REQUIRED : 256, HX_MAX_SIZE);
    h->index_tokens =
        hx_setting_count(config, "indexer_budget", is_exp ? HX_REQUIRED : 2048, INT32_MAX);
    h->block_size =
        hx_setting_count(config, "indexer_compress_ratio", is_exp ? HX_REQUIRED : 4, INT32_MAX);
    read_ngrams(config, h);
}

static void read_experts(hx_settings config, hx_blueprint *model) {
    hx_read_qwen35_moe(config, model);
    hx_require_qwen_routing(config, true);
}

static void read_exp(hx_settings config, hx_blueprint *model) {
    read_experts(config, model);
    read_own_blocks(config, &model->h, HX_REQUIRED);
}

static void read_moe(hx_settings config, hx_blueprint *model) {
    read_experts(config, model);
    read_own_blocks(config, &model->h, 4);
}

static void read_dense(hx_settings config, hx_blueprint *model) {
    hx_read_qwen35_dense(config, model);
    read_own_blocks(config, &model->h, 16);
}

/* ---- The hash, which a checkpoint holds as tensors ------------------------------------------ */

static const hx_stored_tensor *find_in_module(const hx_checkpoint *checkpoint, const hx_hparams *h,
                                              const char *part) {
    char name[HX_STORED_NAME_CAPACITY];
    snprintf(name, sizeof name, "model.layers.%" PRId64 "." NGRAM_MODULE "%s", h->ngram.layer,
             part);
    return hx_find_stored(checkpoint, name);
}

static hx_status read_integers(const hx_checkpoint *checkpoint, const hx_hparams *h,
                               const char *part, int64_t count, int64_t *values) {
    const hx_stored_tensor *stored = find_in_module(checkpoint, h, part);
    const int64_t bytes = count * (int64_t)sizeof *values;
    if (!stored || strcmp(stored->type_name, "I64") != 0 || stored->bytes != bytes) {
        return HX_FAIL(HX_ERROR_DATA,
                       "the checkpoint needs a tensor " NGRAM_MODULE "%s of %" PRId64 " I64 values",
                       part, count);
    }
    return hx_input_read(stored->file, stored->offset, bytes, values);
}

static hx_status read_checkpoint(const hx_checkpoint *checkpoint, hx_blueprint *model) {
    const hx_hparams *h = &model->h;
    hx_ngram_hash *hash = &model->h.ngram;
    if (!hx_has_ngrams(h)) {
        return HX_OK;
    }
    HX_TRY(read_integers(checkpoint, h, "layer_multipliers", h->ngram_size, hash->multipliers));
    HX_TRY(read_integers(checkpoint, h, "ngram_heads_offsets", hx_ngram_heads(h), hash->offsets));
    HX_TRY(read_integers(checkpoint, h, "ngram_heads_vocab_sizes", hx_ngram_heads(h), hash->sizes));
    const hx_stored_tensor *shard = find_in_module(checkpoint, h, "ngram_embedding.shard_0.weight");
    const hx_stored_tensor *first =
        shard ? shard : find_in_module(checkpoint, h, "ngram_embedding.weight");
    model->has_ngram_shards = shard;
    model->ngram_shard_rows = first && first->dims == 2 ? hx_max(first->shape[0], 1) : 1;
    return HX_OK;
}

/* ---- Keys ----------------------------------------------------------------------------------- */

static void derive_keys(const hx_blueprint *model, hx_hparams *h) {
    hx_family_qwen35.derive_keys(model, h);
    h->layers = h->blocks - h->mtp_layers;
    h->block_size = hx_is_recurrent(h) ? 0 : h->block_size;
}

/* A shape's table shrinks with its layers, so that a model can be cut to fit a disk. */
static hx_ngram_hash made_up_hash(const hx_hparams *h) {
    enum { WHOLE_LAYERS = 48, HEAD_ROWS_FOR_A_TOKEN = 81 };
    const int64_t layers = h->blocks - h->mtp_layers;
    const int64_t size = h->vocabulary * HEAD_ROWS_FOR_A_TOKEN * layers / WHOLE_LAYERS;
    hx_ngram_hash hash = {hx_min(h->ngram.layer, layers - 1), h->ngram.end_token};
    for (int i = 0; i < HX_MAX_NGRAM; i++) {
        hash.multipliers[i] = (int64_t)(hx_random_mix(0, (uint64_t)i) >> 26 | 1);
    }
    for (int64_t head = 0; head < HX_MAX_NGRAM_HEADS; head++) {
        hash.offsets[head] = head * size;
        hash.sizes[head] = size - head % hx_max(size, 1);
    }
    return hash;
}

static void put_list(const hx_hparams *h, const char *key, const int64_t *values, int64_t count,
                     hx_gguf_writer *writer) {
    const hx_name name = hx_prefixed_key(h, key);
    hx_gguf_put_u64s(writer, name.text, (const uint64_t *)values, count);
}

static void put_keys(const hx_blueprint *model, hx_gguf_writer *writer) {
    const hx_hparams *h = &model->h;
    if (!hx_has_ngrams(h)) {
        return;
    }
    const hx_ngram_hash hash = model->ngram_shard_rows > 0 ? h->ngram : made_up_hash(h);
    const int64_t heads = hx_min(hx_ngram_heads(h), HX_MAX_NGRAM_HEADS);
    const hx_name layers = hx_prefixed_key(h, HX_NGRAM_LAYERS_KEY);
    const hx_name end = hx_prefixed_key(h, HX_NGRAM_END_KEY);
    hx_gguf_put_i32s(writer, layers.text, &(int32_t){(int32_t)hash.layer}, 1);
    hx_gguf_put_u32(writer, end.text, (uint32_t)hash.end_token);
    put_list(h, HX_NGRAM_MULTIPLIERS_KEY, hash.multipliers, hx_min(h->ngram_size, HX_MAX_NGRAM),
             writer);
    put_list(h, HX_NGRAM_OFFSETS_KEY, hash.offsets, heads, writer);
    put_list(h, HX_NGRAM_SIZES_KEY, hash.sizes, heads, writer);
}

/* ---- Tensors -------------------------------------------------------------------------------- */

static void locate_table(const hx_blueprint *model, const hx_hparams *h, hx_file_tensor *tensor) {
    tensor->layer = h->ngram.layer;
    tensor->shard_rows = model->ngram_shard_rows;
    tensor->sources[0].name = model->has_ngram_shards ? NGRAM_MODULE
                                  "ngram_embedding.shard_#.weight"
                                                      : NGRAM_MODULE "ngram_embedding.weight";
}

static void locate(const hx_blueprint *model, const hx_hparams *h, hx_file_tensor *tensor) {
    hx_source *source = &tensor->sources[0];
    const int64_t query_rows = h->index_heads * h->index_size;
    hx_family_qwen35.locate(model, h, tensor);
    switch (tensor->id) {
    case HX_NGRAM_EMBD:
        locate_table(model, h, tensor);
        break;
    case HX_NGRAM_CONV:
        *source = (hx_source){source->name, {tensor->shape[1], 1, tensor->shape[0]}};
        break;
    case HX_INDEX_Q:
    case HX_INDEX_K:
        *source = (hx_source){source->name,
                              {query_rows + h->index_size, h->hidden_size},
                              .first = tensor->id == HX_INDEX_K ? query_rows * h->hidden_size : 0};
        break;
    case HX_MTP_PROJECTION:
        source->name = "fc_embedding.weight";
        tensor->right_half = "fc_hidden.weight";
        break;
    case HX_MTP_HC_NORM:
    case HX_MTP_HC_DOWN:
    case HX_MTP_HC_UP:
        tensor->source_prefix = (hx_name){"mtp."};
        break;
    default:
        break;
    }
}

static const hx_model_type types[] = {
    {"qwen4_exp_text", &hx_qwen4exp, read_exp, 256, 1e4, 1e-6},
    {"qwen4_moe_text", &hx_qwen4exp, read_moe, 256, 1e4, 1e-6},
    {"qwen4_text", &hx_qwen4exp, read_dense, 256, 1e4, 1e-6},
    {0},
};

// clang-format off
static const hx_named_shape shapes[] = {
    {"qwen3.8-flash-next", {&hx_family_qwen4, {&hx_qwen4exp, HX_QWEN35_MIXERS(24, 48),
        .vocabulary = 248320, .blocks = 48, .hidden_size = 2560, .kv_heads = 2,
        .experts = 512, .experts_used = 10, .expert_size = 640, .shared_size = 640,
        .streams = 4, .mixer_rank = 320,
        .index_heads = 4, .index_size = 128, .index_tokens = 2048, .block_size = 4,
        .ngram_size = 3, .heads_per_ngram = 8, .ngram_taps = 4, .layer_input_size = 160,
        .ngram.layer = 1}}},
    {0},
};
// clang-format on

const hx_family hx_family_qwen4 = {types, shapes, derive_keys, locate, put_keys, read_checkpoint};
