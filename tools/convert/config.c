#include "convert/config.h"

#include <stdlib.h>

#include "convert/family.h"
#include "convert/small_floats.h"

static hx_status find_type(const char *name, const hx_family **family, const hx_model_type **type) {
    char known[512] = "";
    for (const hx_family *const *each = hx_families; *each; each++) {
        *family = *each;
        for (*type = (*each)->types; (*type)->name; ++*type) {
            if (strcmp(name, (*type)->name) == 0) {
                return HX_OK;
            }
            snprintf(known + strlen(known), sizeof known - strlen(known), " %s", (*type)->name);
        }
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED, "model_type %.40s is not supported; these are:%s", name,
                   known);
}

static void read_heads(hx_settings config, const hx_model_type *type, hx_hparams *h) {
    h->heads = hx_setting_count(config, "num_attention_heads", HX_REQUIRED, HX_MAX_HEADS);
    h->kv_heads = hx_setting_count(config, "num_key_value_heads", h->heads, h->heads);
    const int64_t usual_size = type->head_size ? type->head_size : h->hidden_size / h->heads;
    h->key_length = hx_setting_count(config, "head_dim", usual_size, HX_MAX_SIZE / h->heads);
    if (h->heads % h->kv_heads != 0) {
        HX_REFUSE(config, HX_ERROR_DATA, "num_key_value_heads must divide num_attention_heads");
    }
}

static void read_common(hx_settings from, const hx_model_type *type, hx_blueprint *model) {
    hx_hparams *h = &model->h;
    h->blocks = hx_setting_count(from, "num_hidden_layers", HX_REQUIRED, HX_MAX_LAYERS);
    h->hidden_size = hx_setting_count(from, "hidden_size", HX_REQUIRED, HX_MAX_SIZE);
    h->vocabulary = hx_setting_count(from, "vocab_size", HX_REQUIRED, HX_MAX_VOCABULARY);
    const char *context = hx_setting_name(from, "max_position_embeddings", "model_max_length");
    h->context = hx_setting_count(from, context, HX_REQUIRED, INT32_MAX);
    h->norm_epsilon = hx_setting_positive(from, "rms_norm_eps", type->norm_epsilon);
    model->is_tied = hx_setting_flag(from, "tie_word_embeddings", model->is_tied);
    h->rope_base = type->rope_base;
    read_heads(from, type, h);
}

static hx_status check_loadable(const hx_blueprint *model) {
    hx_file_tensor *tensors = NULL;
    int64_t count = 0;
    const hx_status status = hx_blueprint_tensors(model, &tensors, &count);
    free(tensors);
    return status == HX_OK ? HX_OK
                           : HX_FAIL(status, "hexpert could not run the file: %s", hx_last_error());
}

hx_status hx_config_read(const json_t *config, hx_blueprint *model) {
    hx_status status = HX_OK;
    const hx_settings whole = {config, &status};
    /* A multimodal model keeps its language model's settings apart. */
    const hx_settings text = hx_setting_group(whole, "text_config");
    const hx_settings from = text.object ? text : whole;
    const hx_model_type *type = NULL;
    *model = (hx_blueprint){.is_tied = hx_setting_flag(whole, "tie_word_embeddings", false)};
    /* But only the outer settings tell Gemma's assistant from a Gemma. */
    model->h.trunk_size = hx_setting_count(whole, "backbone_hidden_size", 0, HX_MAX_SIZE);
    const bool is_named_outside = hx_is_assistant(&model->h) || !hx_setting(from, "model_type");
    HX_TRY(find_type(hx_setting_text(is_named_outside ? whole : from, "model_type", "(missing)"),
                     &model->family, &type));
    model->h.architecture = type->architecture;
    read_common(from, type, model);
    type->read(from, model);
    const json_t *quantization = hx_setting(whole, "quantization_config");
    quantization = quantization ? quantization : hx_setting(from, "quantization_config");
    HX_TRY(quantization && !model->has_mxfp4_experts ? hx_check_quantization(quantization) : HX_OK);
    return status == HX_OK ? check_loadable(model) : status;
}
