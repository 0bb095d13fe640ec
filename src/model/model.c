/* Opens a model: reads its keys, loads its tensors, and has each layer's blocks bind them. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "model/indexer.h"
#include "model/ollama.h"
#include "model/streams.h"
#include "text/keys.h"
#include "text/tokenizer.h"

static void describe(hx_model *model, const hx_hparams *h) {
    model->architecture = h->architecture;
    model->info = (hx_model_info){
        .architecture = h->architecture->name,
        .width = h->hidden_size,
        .heads = h->heads,
        .head_size = h->head_size,
        .hidden_width = h->expert_size,
        .experts = h->experts,
        .experts_used = h->experts_used,
        .vocabulary = hx_token_count(h),
        .context = h->context,
        .window = h->window,
    };
    model->streams = (hx_streams){h->streams, h->mixer_rank};
    model->epsilon = (float)h->norm_epsilon;
    model->activation =
        h->architecture->activation ? h->architecture->activation : HX_ACTIVATION_SILU;
    model->scales = (hx_scales){
        .embedding = (float)h->embedding_scale,
        .attention = (float)h->attention_scale,
        .router = (float)h->router_scale,
        .residual = (float)h->residual_scale,
        .logits = h->logit_divisor != 0 ? (float)(1 / h->logit_divisor) : 0,
        .logit_cap = (float)h->logit_cap,
    };
}

static hx_status bind_layer(hx_loader *loader, hx_layer *layer) {
    if (hx_is_recurrent(&loader->hparams)) {
        hx_bind_delta_net(loader, layer);
        hx_bind_ngram_block(loader, layer);
    } else if (loader->hparams.kv_rank > 0) {
        hx_bind_latent_attention(loader, layer);
    } else if (loader->hparams.depth_block > 0) {
        hx_bind_biased_attention(loader, layer);
        hx_bind_depth(loader, layer);
    } else {
        hx_bind_attention(loader, layer);
        hx_bind_indexer(loader, layer);
    }
    layer->attention_mixer = hx_bind_mixer(loader, HX_ATTN_HC_NORM);
    layer->feed_forward_mixer = hx_bind_mixer(loader, HX_FFN_HC_NORM);
    hx_bind_feed_forward(loader, &layer->feed_forward);
    hx_bind_layer_input(loader, &layer->layer_input);

    layer->scale = 1;
    if (loader->pieces[HX_LAYER_SCALE]) {
        const hx_gguf_tensor *tensor = loader->pieces[HX_LAYER_SCALE][0];
        memcpy(&layer->scale, tensor->data, sizeof layer->scale);
        if (!isnormal(layer->scale)) {
            return HX_FAIL(HX_ERROR_DATA, "tensor %s holds %g, which is no usable scale",
                           tensor->name, layer->scale);
        }
    }
    return HX_OK;
}

static void add_up_weights(hx_model *model, const hx_hparams *h) {
    for (int64_t i = 0; i < model->piece_count; i++) {
        const int64_t *shape = model->pieces[i]->shape;
        model->info.parameters += shape[0] * shape[1] * shape[2];
    }
    for (int64_t i = 0; i < model->weight_count; i++) {
        const hx_weight *weight = &model->weights[i];
        const int64_t dense = weight->use == HX_USE_ALL ? weight->bytes : 0;
        const int64_t experts = weight->use == HX_USE_SOME_EXPERTS ? weight->bytes : 0;
        const bool is_looped = weight->layer >= h->loop_start && weight->layer < h->loop_end;
        model->info.dense_bytes += dense;
        model->info.expert_bytes += experts;
        model->reread_dense_bytes += is_looped ? (h->passes - 1) * dense : 0;
        model->reread_expert_bytes += is_looped ? (h->passes - 1) * experts : 0;
    }
}

static hx_status load_weights(hx_loader *loader) {
    hx_model *model = loader->model;
    HX_TRY(hx_load_tensors(loader));
    model->embedding = loader->loaded[HX_TOKEN_EMBD].weight;
    model->output_norm = loader->loaded[HX_OUTPUT_NORM].weight;
    model->output = loader->loaded[loader->hparams.has[HX_OUTPUT] ? HX_OUTPUT : HX_TOKEN_EMBD];
    model->streams.output = hx_bind_mixer(loader, HX_OUTPUT_HC_NORM);
    hx_bind_ngram_table(loader);
    if (model->info.vocabulary < loader->hparams.vocabulary) {
        model->output.rows = model->info.vocabulary;
        model->output.expert_rows = loader->hparams.vocabulary;
    }
    hx_bind_layer_embedding(loader);
    hx_bind_depth_ends(loader);
    hx_bind_head_ends(loader);
    HX_TRY(hx_bind_rope(loader));
    loader->hparams.layer = loader->first_block - 1;
    while (hx_layer_index(loader) + 1 < model->info.layers) {
        HX_TRY(hx_next_layer(&loader->hparams));
        HX_TRY(hx_load_tensors(loader));
        HX_TRY(bind_layer(loader, &model->layers[hx_layer_index(loader)]));
        hx_bind_head_ends(loader);
        if (loader->hparams.layer + 1 == loader->hparams.loop_end) {
            hx_bind_later_passes(loader);
        }
    }
    add_up_weights(model, &loader->hparams);
    memcpy(model->kv_owners, loader->hparams.kv_owners, sizeof model->kv_owners);
    return hx_is_head(&loader->hparams) ? HX_OK : hx_check_all_loaded(loader);
}

/* Makes a model of `count` of the file's blocks. */
static hx_status load_blocks(hx_model *model, const hx_hparams *h, int64_t first, int64_t count) {
    const size_t tensors = (size_t)hx_gguf_tensor_count(model->file);
    hx_loader loader = {model, *h, .first_block = first};
    model->info.layers = count;
    model->layers = calloc((size_t)count, sizeof *model->layers);
    model->weights = calloc(2 * tensors, sizeof *model->weights); /* derived ones are fewer */
    model->pieces = calloc(tensors, sizeof(hx_gguf_tensor *));
    loader.is_taken = calloc(tensors, sizeof *loader.is_taken);
    const hx_status status =
        model->layers && model->weights && model->pieces && loader.is_taken
            ? load_weights(&loader)
            : HX_FAIL(HX_ERROR_MEMORY, "no memory for a list of %zu tensors", tensors);
    free(loader.is_taken);
    return status;
}

static void free_blocks(hx_model *model) {
    if (model) {
        free(model->layers);
        free(model->weights);
        free(model->pieces);
        free(model);
    }
}

static hx_status load_head(hx_model *model, const hx_hparams *h) {
    hx_model *head = calloc(1, sizeof *head);
    if (!head) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a model");
    }
    head->file = model->file;
    describe(head, h);
    const hx_status status = load_blocks(head, h, h->layers, hx_head_blocks(h));
    if (status != HX_OK) {
        free_blocks(head);
        return status;
    }
    model->head = head;
    model->info.has_head = true;
    return HX_OK;
}

static hx_status run_loader(hx_model *model) {
    if (hx_gguf_tensor_count(model->file) == 0) {
        return HX_FAIL(HX_ERROR_DATA, "it holds no tensors, so it can only be used to tokenize");
    }
    hx_hparams h;
    HX_TRY(hx_read_hparams(model->file, &h));
    describe(model, &h);
    const bool has_head =
        hx_head_blocks(&h) > 0 && hx_find_tensor(model->file, HX_MTP_PROJECTION, h.layers);
    const hx_tensor_id first_norm = h.streams > 0 ? HX_ATTN_HC_NORM : HX_ATTN_NORM;
    if (hx_is_assistant(&h) || (has_head && !hx_find_tensor(model->file, first_norm, 0))) {
        return load_head(model, &h);
    }
    hx_keep_failure(&model->head_failure, has_head ? load_head(model, &h) : HX_OK);
    return load_blocks(model, &h, 0, hx_visits(&h));
}

static hx_status load_vocabulary(hx_model *model) {
    hx_gguf_text kind = {"none", strlen("none")};
    model->info.bos_token = -1;
    HX_TRY(hx_gguf_get_text(model->file, HX_KEY_TOKENIZER, HX_GGUF_OPTIONAL, &kind));
    if (hx_gguf_text_is(kind, "none") || hx_gguf_text_is(kind, "no_vocab")) {
        return HX_OK;
    }
    HX_TRY(hx_tokenizer_load(model->file, &model->tokenizer));
    if (hx_tokenizer_size(model->tokenizer) != model->info.vocabulary) {
        return HX_FAIL(HX_ERROR_DATA, HX_KEY_TOKENS " has %d entries, but %s has %" PRId64 " rows",
                       hx_tokenizer_size(model->tokenizer), hx_tensor_specs[HX_TOKEN_EMBD].name,
                       model->info.vocabulary);
    }
    model->info.bos_token = hx_tokenizer_bos(model->tokenizer);
    model->info.adds_bos = hx_tokenizer_adds_bos(model->tokenizer);
    return HX_OK;
}

static hx_status load(hx_model *model) {
    hx_rename_ollama_tensors(model->file);
    hx_status status = run_loader(model);
    status = status == HX_OK && !hx_holds_only_head(model) ? load_vocabulary(model) : status;
    HX_TRY(hx_gguf_check_unchanged(model->file));
    if (status == HX_ERROR_DATA && hx_is_from_ollama(model->file)) {
        hx_set_error("%s. The file has Ollama's layout; use a GGUF that llama.cpp converted",
                     hx_last_error());
    }
    return status;
}

hx_status hx_model_open(const char *path, hx_model **model) {
    HX_REQUIRE(path && model, "hx_model_open needs a path and somewhere to put the model");
    *model = NULL;
    hx_model *opened = calloc(1, sizeof *opened);
    if (!opened) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a model");
    }
    hx_status status = hx_gguf_open(path, &opened->file);
    if (status == HX_OK) {
        status = load(opened);
        if (status != HX_OK) {
            hx_set_error("%s: %s", path, hx_last_error());
        }
    }
    if (status != HX_OK) {
        hx_model_close(opened);
        return status;
    }
    *model = opened;
    return HX_OK;
}

void hx_model_close(hx_model *model) {
    if (!model) {
        return;
    }
    hx_tokenizer_free(model->tokenizer);
    hx_gguf_close(model->file);
    free_blocks(model->head);
    free_blocks(model);
}

hx_status hx_check_trunk(const hx_model *model) {
    HX_REQUIRE(!hx_holds_only_head(model),
               "the file holds only a head for multi-token prediction; give it as `draft_model` "
               "beside the model that it was made for");
    return HX_OK;
}

hx_status hx_model_describe(const hx_model *model, hx_model_info *info) {
    HX_REQUIRE(model, "the model is NULL");
    return hx_write_result(info, &model->info, sizeof model->info, "hx_model_info");
}
