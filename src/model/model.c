/* Opens a model: finds its architecture, and loads what all architectures have in common. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model/blocks.h"
#include "text/tokenizer.h"

enum { MAX_VOCABULARY = 1 << 24 };

static hx_status find_architecture(hx_model *model) {
#define ADDRESS(name) &hx_##name,
    static const hx_architecture *const KNOWN[] = {HX_ARCHITECTURES(ADDRESS) NULL};
    hx_gguf_text name = {0};
    HX_TRY(hx_gguf_get_text(model->file, "general.architecture", HX_GGUF_REQUIRED, &name));
    char names[256] = "";
    for (const hx_architecture *const *known = KNOWN; *known; known++) {
        if (hx_gguf_text_is(name, (*known)->name)) {
            model->architecture = *known;
            model->info.architecture = (*known)->name;
            return HX_OK;
        }
        snprintf(names + strlen(names), sizeof names - strlen(names), " %s", (*known)->name);
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "general.architecture is \"%.*s\"; hexpert runs:%s",
                   HX_GGUF_TEXT_ARGS(name), names);
}

static hx_status allocate_tables(hx_model *model) {
    const size_t tensors = (size_t)hx_gguf_tensor_count(model->file);
    if (tensors == 0) {
        return HX_FAIL(HX_ERROR_DATA, "it holds no tensors, so it can only be used to tokenize");
    }
    model->layers = calloc(HX_MAX_LAYERS, sizeof *model->layers);
    model->weights = calloc(2 * tensors, sizeof *model->weights); /* derived ones are fewer */
    model->pieces = calloc(tensors, sizeof(hx_gguf_tensor *));
    if (!model->layers || !model->weights || !model->pieces) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a list of %zu tensors", tensors);
    }
    return HX_OK;
}

static void read_common_keys(hx_loader *loader) {
    hx_model_info *info = &loader->model->info;
    loader->blocks = hx_key_int(loader, "block_count", HX_NO_DEFAULT, 1, HX_MAX_LAYERS);
    info->layers =
        loader->blocks - hx_key_int(loader, "nextn_predict_layers", 0, 0, loader->blocks - 1);
    info->width = hx_key_int(loader, "embedding_length", HX_NO_DEFAULT, 1, HX_MAX_WIDTH);
    info->context = hx_key_int(loader, "context_length", HX_NO_DEFAULT, 1, INT32_MAX);
    loader->model->epsilon =
        (float)hx_key_real(loader, "attention.layer_norm_rms_epsilon", HX_NO_DEFAULT, 0, 1);

    const hx_gguf_tensor *table = hx_peek_tensor(loader, "token_embd", "weight");
    const int64_t rows = table ? hx_min(table->shape[1], MAX_VOCABULARY) : 1;
    info->vocabulary = hx_key_int(loader, "vocab_size", rows, 1, MAX_VOCABULARY);
}

static void load_weights(hx_loader *loader) {
    hx_model *model = loader->model;
    model->activation = HX_ACTIVATION_SILU;
    read_common_keys(loader);
    model->architecture->read_keys(loader);

    const hx_extent width = hx_model_width(loader);
    const hx_extent vocabulary = hx_model_vocabulary(loader);
    const bool tied = !hx_peek_tensor(loader, "output", "weight");
    model->embedding = hx_load_weight(loader, "token_embd", (hx_shape){{width, vocabulary}},
                                      tied ? HX_USE_ALL : HX_USE_ONE_ROW);
    for (loader->layer = 0; loader->layer < model->info.layers; loader->layer++) {
        model->architecture->load_layer(loader, &model->layers[loader->layer]);
    }
    loader->layer = -1;
    model->output_norm = hx_load_vector(loader, "output_norm", width);
    model->output = tied ? (hx_linear){.weight = model->embedding}
                         : hx_load_linear(loader, "output", width, vocabulary);
    hx_check_all_loaded(loader);
}

static hx_status run_loader(hx_model *model) {
    hx_loader loader = {.model = model, .layer = -1};
    loader.is_taken = calloc((size_t)hx_gguf_tensor_count(model->file), sizeof *loader.is_taken);
    if (!loader.is_taken) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the list of tensors");
    }
    load_weights(&loader);
    free(loader.is_taken);
    return loader.status;
}

static void add_up_weights(hx_model *model) {
    for (int64_t i = 0; i < model->piece_count; i++) {
        const int64_t *shape = model->pieces[i]->shape;
        model->info.parameters += shape[0] * shape[1] * shape[2];
    }
    for (int64_t i = 0; i < model->weight_count; i++) {
        const hx_weight *weight = &model->weights[i];
        model->info.dense_bytes += weight->use == HX_USE_ALL ? weight->bytes : 0;
        model->info.expert_bytes += weight->use == HX_USE_SOME_EXPERTS ? weight->bytes : 0;
    }
}

static hx_status load_vocabulary(hx_model *model) {
    hx_gguf_text kind = {"none", strlen("none")};
    model->info.bos_token = -1;
    HX_TRY(hx_gguf_get_text(model->file, "tokenizer.ggml.model", HX_GGUF_OPTIONAL, &kind));
    if (hx_gguf_text_is(kind, "none") || hx_gguf_text_is(kind, "no_vocab")) {
        return HX_OK;
    }
    HX_TRY(hx_tokenizer_load(model->file, &model->tokenizer));
    if (hx_tokenizer_size(model->tokenizer) != model->info.vocabulary) {
        return HX_FAIL(HX_ERROR_DATA,
                       "tokenizer.ggml.tokens has %d entries, but token_embd.weight has %" PRId64
                       " rows",
                       hx_tokenizer_size(model->tokenizer), model->info.vocabulary);
    }
    model->info.bos_token = hx_tokenizer_bos(model->tokenizer);
    model->info.adds_bos = hx_tokenizer_adds_bos(model->tokenizer);
    return HX_OK;
}

static hx_status load(hx_model *model) {
    HX_TRY(find_architecture(model));
    HX_TRY(allocate_tables(model));
    HX_TRY(run_loader(model));
    add_up_weights(model);
    return load_vocabulary(model);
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
    free(model->layers);
    free(model->weights);
    free(model->pieces);
    free(model);
}

hx_status hx_model_describe(const hx_model *model, hx_model_info *info) {
    HX_REQUIRE(model, "the model is NULL");
    return hx_write_result(info, &model->info, sizeof model->info, "hx_model_info");
}
