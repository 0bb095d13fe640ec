/* The defaults and limits of keys that depend on other keys. */
#include "model/hparams.h"

#include <stdio.h>

#include "model/architecture.h"
#include "model/ollama.h"

static hx_status find_architecture(hx_hparams *h) {
#define ADDRESS(name) &hx_##name,
    static const hx_architecture *const KNOWN[] = {HX_ARCHITECTURES(ADDRESS) NULL};
    hx_gguf_text name = {0};
    HX_TRY(hx_gguf_get_text(h->file, HX_ARCHITECTURE_KEY, HX_GGUF_REQUIRED, &name));
    h->alias = hx_ollama_alias_of(h->file);
    if (h->alias) {
        h->architecture = h->alias->architecture;
        return HX_OK;
    }
    char names[512] = "";
    for (const hx_architecture *const *known = KNOWN; *known; known++) {
        if (hx_gguf_text_is(name, (*known)->name)) {
            h->architecture = *known;
            return HX_OK;
        }
        snprintf(names + strlen(names), sizeof names - strlen(names), " %s", (*known)->name);
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED, HX_ARCHITECTURE_KEY " is \"%.*s\"; hexpert runs:%s",
                   HX_GGUF_TEXT_ARGS(name), names);
}

static void by_default(int64_t *field, int64_t value) {
    *field = *field ? *field : value;
}

static void list_tensors(hx_hparams *h) {
    for (hx_tensor_id id = HX_NO_TENSOR + 1; id < HX_TENSOR_COUNT; id++) {
        h->has[id] = hx_find_tensor(h->file, id, h->layer);
    }
}

/* ---- Heads ---------------------------------------------------------------------------------- */

static hx_status check_latent_heads(const hx_hparams *h) {
    HX_TRY(hx_check_key_range(h, HX_KEY(kv_rank), 8, 8, HX_MAX_VALUE_SIZE));
    HX_TRY(hx_check_key_range(h, hx_head_size_key(h), 8, 16, HX_MAX_VALUE_SIZE));
    HX_TRY(hx_check_key_range(h, hx_value_size_key(h), 8, 8, HX_MAX_VALUE_SIZE));
    const int64_t most = hx_min(h->head_size - 8, HX_MAX_KEY_SIZE - h->kv_rank);
    return hx_check_key_range(h, HX_KEY(rotary_dim), 8, 8, most);
}

static hx_status settle_heads(hx_hparams *h) {
    const hx_key head_key = hx_head_size_key(h);
    const hx_key rotary_key =
        head_key == HX_KEY(swa_key_length) ? HX_KEY(swa_rotary_dim) : HX_KEY(rotary_dim);
    h->head_size = (int64_t)hx_key_value(h, head_key);
    h->value_size = (int64_t)hx_key_value(h, hx_value_size_key(h));
    if (h->kv_rank > 0) {
        return check_latent_heads(h);
    }
    HX_TRY(hx_check_key_range(h, head_key, 8, 8, HX_MAX_VALUE_SIZE));
    HX_CHECK_KEY(h, hx_value_size_key(h), h->value_size == h->head_size, "it must equal %s",
                 hx_key_specs[head_key].name);
    return hx_check_key_range(h, rotary_key, 2, 2, hx_min(h->head_size, HX_MAX_ROTARY_DIM));
}

static void default_heads(hx_hparams *h) {
    if (h->kv_rank == 0 && !hx_key_is_stated(h, HX_KEY(key_length))) {
        h->key_length = h->hidden_size / h->heads;
    }
    if (h->kv_rank == 0 && !hx_key_is_stated(h, HX_KEY(value_length))) {
        h->value_length = h->key_length;
    }
    by_default(&h->rotary_dim, h->key_length);
    if (h->swa_rope_base > 0) { /* the layers with a window have keys of their own */
        by_default(&h->swa_key_length, h->hidden_size / h->heads);
        by_default(&h->swa_value_length, h->swa_key_length);
        by_default(&h->swa_rotary_dim, h->swa_key_length);
    }
}

static hx_status check_delta_net(const hx_hparams *h) {
    HX_CHECK_KEY(h, HX_KEY(delta_value_heads), h->delta_value_heads % h->delta_key_heads == 0,
                 "it must be a multiple of %s", HX_KEY_NAME(delta_key_heads));
    HX_CHECK_KEY(h, HX_KEY(delta_head_size),
                 hx_delta_net_state_bytes(h->delta_value_heads, h->delta_head_size) > 0,
                 "it must be a multiple of 16, up to 128");
    HX_CHECK_KEY(h, HX_KEY(delta_inner_size),
                 h->delta_inner_size == h->delta_value_heads * h->delta_head_size,
                 "it must be %s times %s", HX_KEY_NAME(delta_value_heads),
                 HX_KEY_NAME(delta_head_size));
    return HX_OK;
}

/* Old files give a linear factor under another name, and some write 0 for "none". */
static hx_status settle_rope(hx_hparams *h) {
    if (!hx_key_is_stated(h, HX_KEY(rope_factor))) {
        h->rope_factor = h->old_rope_factor;
    }
    h->rope_factor = h->rope_factor == 0 ? 1 : h->rope_factor;
    by_default(&h->original_context, hx_has_yarn(h) ? h->context : 0);
    HX_CHECK_KEY(h, HX_KEY(rope_factor), h->rope_factor >= 1e-6, "that is too small");
    HX_CHECK_KEY(h, HX_KEY(yarn_beta_fast), h->yarn_beta_fast >= h->yarn_beta_slow,
                 "it must be at least %s", HX_KEY_NAME(yarn_beta_slow));
    return HX_OK;
}

/* ---- Experts -------------------------------------------------------------------------------- */

static hx_status settle_groups(hx_hparams *h) {
    const int64_t size = h->experts / h->groups;
    by_default(&h->groups_used, h->groups);
    HX_CHECK_KEY(h, HX_KEY(groups), size >= 2 && h->experts % h->groups == 0,
                 "it must divide %s into groups of two or more", HX_KEY_NAME(experts));
    HX_CHECK_KEY(h, HX_KEY(groups_used), h->groups_used * size >= h->experts_used,
                 "that leaves fewer experts than %s", HX_KEY_NAME(experts_used));
    return hx_check_key_range(h, HX_KEY(groups_used), 1, 1, h->groups);
}

static hx_status settle_experts(hx_hparams *h) {
    HX_CHECK_KEY(h, HX_KEY(experts), hx_find_row(h, h->experts ? HX_ROUTER : HX_FFN_GATE)->id,
                 "this architecture %s experts", h->experts ? "has no" : "needs");
    if (h->experts == 0) {
        return HX_OK;
    }
    if (h->expert_size == 0) {
        HX_TRY(hx_check_key_range(h, HX_KEY(intermediate_size), 1, 1, HX_MAX_SIZE));
        h->expert_size = h->intermediate_size;
    }
    HX_TRY(hx_check_key_range(h, HX_KEY(experts_used), 1, 1, h->experts));
    return h->groups > 1 ? settle_groups(h) : HX_OK;
}

/* ---- The model, and its layers -------------------------------------------------------------- */

static hx_status settle_sizes(hx_hparams *h) {
    const hx_gguf_tensor *embedding = hx_find_tensor(h->file, HX_TOKEN_EMBD, -1);
    by_default(&h->vocabulary, embedding ? hx_min(embedding->shape[1], HX_MAX_VOCABULARY) : 1);
    if (hx_is_assistant(h)) {
        return HX_OK; /* all its blocks are a head's */
    }
    HX_TRY(hx_check_key_range(h, HX_KEY(mtp_layers), 1, 0, h->blocks - 1));
    h->layers = h->blocks - h->mtp_layers;
    HX_TRY(hx_check_key_range(h, HX_KEY(shared_kv_layers), 1, 0, h->layers));
    return hx_check_key_range(h, HX_KEY(layer_input_size), 1, 0, HX_MAX_SIZE / h->layers);
}

hx_status hx_read_hparams(const hx_gguf *file, hx_hparams *h) {
    *h = (hx_hparams){.file = file, .layer = -1, .kv_owners = {-1, -1}};
    HX_TRY(find_architecture(h));
    HX_TRY(hx_read_keys(h));
    h->is_swa = false;
    list_tensors(h);
    default_heads(h);
    HX_TRY(settle_sizes(h));
    HX_TRY(settle_heads(h));
    HX_TRY(settle_rope(h));
    HX_TRY(settle_experts(h));
    HX_TRY(h->full_interval > 0 ? check_delta_net(h) : HX_OK);
    HX_TRY(h->architecture->amend ? h->architecture->amend(h) : HX_OK);
    return hx_check_unread_keys(h);
}

static hx_status settle_kv_heads(hx_hparams *h) {
    if (!hx_key_is_stated(h, HX_KEY(kv_heads))) {
        h->kv_heads = h->heads;
    }
    HX_CHECK_KEY(h, HX_KEY(kv_heads), h->kv_heads > 0 && h->heads % h->kv_heads == 0,
                 "it must divide %s, %d", HX_KEY_NAME(heads), (int)h->heads);
    return HX_OK;
}

hx_status hx_next_layer(hx_hparams *h) {
    const int64_t heads = h->heads;
    h->layer++;
    h->is_swa = hx_has_swa(h) && h->layer % 2 == 0;
    HX_TRY(hx_read_keys(h));
    HX_CHECK_KEY(h, HX_KEY(heads), h->heads == heads, "it must be the same in every layer");
    list_tensors(h);
    HX_TRY(settle_heads(h));
    if (hx_row_applies(h, hx_find_row(h, HX_FFN_GATE))) {
        HX_TRY(hx_check_key_range(h, HX_KEY(intermediate_size), 1, 1, HX_MAX_SIZE));
    }
    if (hx_owns_kv(h) || hx_is_assistant(h)) {
        h->kv_owners[h->is_swa] = h->layer;
        return h->kv_rank > 0 ? HX_OK : settle_kv_heads(h);
    }
    HX_CHECK_KEY(h, HX_KEY(shared_kv_layers), hx_is_recurrent(h) || h->kv_owners[h->is_swa] >= 0,
                 "that leaves layer %d no earlier one of its kind to share with", (int)h->layer);
    return HX_OK;
}
