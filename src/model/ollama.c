#include "model/ollama.h"

#include "text/keys.h"

static const hx_ollama_alias ALIASES[] = {
    {"gptoss", &hx_gpt_oss, {{HX_KEY(rope_scaling), HX_ROPE_YARN}}},
    /* Its plain keys describe a head and its MLA keys the cache, the reverse of llama.cpp's. */
    {"glm4moelite", &hx_deepseek2, {{HX_KEY(mla_key_length), 0}, {HX_KEY(mla_value_length), 0}}},
};

const hx_ollama_alias *hx_ollama_alias_of(const hx_gguf *file) {
    for (size_t i = 0; i < HX_COUNT_OF(ALIASES); i++) {
        if (hx_gguf_says(file, HX_ARCHITECTURE_KEY, ALIASES[i].name)) {
            return &ALIASES[i];
        }
    }
    return NULL;
}

bool hx_ollama_implies(const hx_ollama_alias *alias, hx_key key, double *value) {
    for (size_t i = 0; alias && i < HX_COUNT_OF(alias->implied); i++) {
        if (alias->implied[i].key == key) {
            *value = alias->implied[i].value;
            return true;
        }
    }
    return false;
}

static void rename_to(hx_gguf *file, const char *theirs, hx_tensor_id id) {
    hx_gguf_rename_tensors(file, theirs, hx_tensor_specs[id].name);
}

void hx_rename_ollama_tensors(hx_gguf *file) {
    rename_to(file, "ssm_dt", HX_SSM_DT);
    rename_to(file, "ffn_gate_inp.per_expert_scale", HX_EXPS_SCALE);
    const hx_ollama_alias *alias = hx_ollama_alias_of(file);
    if (alias && alias->architecture == &hx_gpt_oss) {
        const hx_name bias = hx_bias_name(hx_tensor_specs[HX_ATTN_OUTPUT].name);
        hx_gguf_rename_tensors(file, "attn_out.bias", bias.text);
        rename_to(file, "attn_out.weight", HX_ATTN_OUTPUT);
        rename_to(file, "attn_sinks", HX_ATTN_SINKS);
        rename_to(file, "ffn_norm.weight", HX_POST_ATTN_NORM);
    }
}

/* llama.cpp's converter writes neither of the two keys. */
bool hx_is_from_ollama(const hx_gguf *file) {
    return hx_ollama_alias_of(file) || hx_gguf_has(file, "general.parameter_count") ||
           hx_gguf_has(file, HX_KEY_EOS_IDS);
}
