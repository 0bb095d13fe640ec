#include "convert/mix.h"

#include <stdio.h>
#include <strings.h>

#include "base/status.h"
#include "format/format.h"

static const hx_mix mixes[] = {
    {"f32", HX_F32, 0, false},          {"f16", HX_F16, 1, false},
    {"bf16", HX_BF16, 32, false},       {"q8_0", HX_Q8_0, 7, false},
    {"q4_k_m", HX_Q4_K, 15, true},      {"q4_0", HX_Q4_0, 2, false},
    {"q4_1", HX_Q4_1, 3, false},        {"q5_0", HX_Q5_0, 8, false},
    {"q5_1", HX_Q5_1, 9, false},        {"q2_k", HX_Q2_K, 10, false},
    {"q3_k", HX_Q3_K, 11, false},       {"q4_k", HX_Q4_K, 14, false},
    {"q5_k", HX_Q5_K, 16, false},       {"q6_k", HX_Q6_K, 18, false},
    {"q2_0", HX_Q2_0, 41, false},       {"mxfp4", HX_MXFP4, 38, false},
    {"iq4_nl", HX_IQ4_NL, 25, false},   {"iq4_xs", HX_IQ4_XS, 30, false},
    {"iq3_s", HX_IQ3_S, 26, false},     {"iq3_xxs", HX_IQ3_XXS, 23, false},
    {"iq2_s", HX_IQ2_S, 28, false},     {"iq2_xs", HX_IQ2_XS, 20, false},
    {"iq2_xxs", HX_IQ2_XXS, 19, false}, {"iq1_m", HX_IQ1_M, 31, false},
    {"iq1_s", HX_IQ1_S, 24, false},     {"nvfp4", HX_NVFP4, 39, false},
    {"f8_e4m3", HX_F8_E4M3, 42, false},
};

static bool is_listed(const char *name, const char *names) {
    char item[32];
    char list[256];
    snprintf(item, sizeof item, "|%s|", name);
    snprintf(list, sizeof list, "|%s|", names);
    return strstr(list, item) != NULL;
}

hx_status hx_mix_find(const char *name, const char *names, const hx_mix **mix) {
    for (size_t i = 0; i < HX_COUNT_OF(mixes); i++) {
        if (strcasecmp(name, mixes[i].name) == 0 && is_listed(mixes[i].name, names)) {
            *mix = &mixes[i];
            return HX_OK;
        }
    }
    return HX_FAIL(HX_ERROR_ARGUMENT, "can't quantize to `%s`; choose from %s", name, names);
}

const hx_mix *hx_mix_of(hx_type type) {
    const hx_mix *mix = mixes;
    while (mix->type != type) {
        mix++;
    }
    return mix;
}

/* Half of the layers: the first and last eighth, and every third one between. */
static bool is_favoured_layer(int64_t layer, int64_t layers) {
    return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

/* The grading of llama.cpp's Q4_K_M, so that sizes and speeds compare with published files. */
static hx_type graded_type(hx_type usual, const hx_blueprint *model, const hx_file_tensor *tensor) {
    const hx_role role = tensor->role;
    if (role == HX_ROLE_OUTPUT || (role == HX_ROLE_EMBEDDING && model->is_tied)) {
        return HX_Q6_K;
    }
    /* Beside Mixtral's eight large experts, attention costs next to nothing. */
    if (model->h.experts == 8 && (role == HX_ROLE_K || role == HX_ROLE_V)) {
        return HX_Q8_0;
    }
    if (model->h.experts == 8 && role == HX_ROLE_ATTENTION_OUTPUT) {
        return HX_Q5_K;
    }
    const bool is_sensitive = role == HX_ROLE_V || role == HX_ROLE_DOWN;
    const int64_t layers = model->h.blocks - model->h.mtp_layers;
    return is_sensitive && is_favoured_layer(tensor->layer, layers) ? HX_Q6_K : usual;
}

/* For rows that the type's blocks don't divide: a type no coarser, with smaller blocks. */
static hx_type stand_in_for(hx_type type) {
    switch (type) {
    case HX_Q2_K:
    case HX_Q3_K:
        return HX_Q4_0;
    case HX_Q4_K:
        return HX_Q5_0;
    case HX_Q5_K:
        return HX_Q5_1;
    case HX_Q6_K:
        return HX_Q8_0;
    default:
        return hx_format_of(type)->block_values > 32 ? HX_IQ4_NL : HX_F16;
    }
}

hx_type hx_mix_type(const hx_mix *mix, const hx_blueprint *model, const hx_file_tensor *tensor) {
    if (tensor->keeps_type) {
        return tensor->type;
    }
    hx_type type = mix->is_graded ? graded_type(mix->type, model, tensor) : mix->type;
    type = hx_type_needs_scale(type) && !hx_takes_scale(tensor->id) ? HX_Q8_0 : type;
    while (hx_type_bytes(type, tensor->shape[0]) < 0) {
        type = stand_in_for(type);
    }
    return type;
}
