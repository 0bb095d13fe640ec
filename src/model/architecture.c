/* Which rows of an architecture's tables apply to a layer. */
#include "model/architecture.h"

const hx_key_row hx_plain_keys[] = {HX_COMMON_KEYS, HX_UNIFORM_KEYS, {0}};

bool hx_has_experts(const hx_hparams *h) {
    return h->experts > 0;
}

bool hx_has_groups(const hx_hparams *h) {
    return h->groups > 1;
}

bool hx_has_swa(const hx_hparams *h) {
    return h->architecture->has_swa;
}

bool hx_has_yarn(const hx_hparams *h) {
    return h->rope_scaling == HX_ROPE_YARN;
}

bool hx_is_assistant(const hx_hparams *h) {
    return h->trunk_size > 0;
}

bool hx_is_head(const hx_hparams *h) {
    return h->layer >= h->layers;
}

bool hx_is_moe(const hx_hparams *h) {
    return h->experts > 0 && h->layer >= h->dense_layers;
}

bool hx_is_dense(const hx_hparams *h) {
    return !hx_is_moe(h);
}

bool hx_has_shared_experts(const hx_hparams *h) {
    return hx_is_moe(h) && h->shared_experts > 0;
}

bool hx_is_recurrent(const hx_hparams *h) {
    return h->full_interval > 0 && !hx_is_head(h) && (h->layer + 1) % h->full_interval != 0;
}

bool hx_owns_kv(const hx_hparams *h) {
    if (hx_is_head(h)) {
        return !hx_is_assistant(h);
    }
    return !hx_is_recurrent(h) && h->layer < h->layers - h->shared_kv_layers;
}

bool hx_has_ngrams(const hx_hparams *h) {
    return h->ngram_size > 0;
}

bool hx_embeds_ngrams(const hx_hparams *h) {
    return hx_has_ngrams(h) && h->layer == h->ngram.layer;
}

bool hx_has_indexer(const hx_hparams *h) {
    return hx_owns_kv(h) && h->block_size > 0;
}

bool hx_row_applies(const hx_hparams *h, const hx_tensor_row *row) {
    const bool is_in_layers = row->id >= HX_ATTN_NORM;
    return is_in_layers == (h->layer >= 0) && (!row->when || row->when(h)) &&
           (!row->is_optional || h->has[row->id]) && !h->has[row->unless];
}

const hx_tensor_row *hx_find_row(const hx_hparams *h, hx_tensor_id id) {
    const hx_tensor_row *row = h->architecture->tensors;
    while (row->id && row->id != id) {
        row++;
    }
    return row;
}

int64_t hx_head_blocks(const hx_hparams *h) {
    return hx_is_assistant(h) ? h->blocks
                              : h->mtp_layers > 0 && hx_find_row(h, HX_MTP_PROJECTION)->id;
}

hx_status hx_settle_sigmoid_routing(hx_hparams *h) {
    h->gating = h->gating ? h->gating : HX_GATING_SIGMOID;
    return hx_check_key_range(h, HX_KEY(experts), 1, 0, HX_MAX_SCORED_EXPERTS);
}

hx_name hx_row_name(const hx_tensor_row *row, int64_t layer) {
    return hx_tensor_name(row->named_as ? row->named_as : row->id, layer);
}

/* Where a file has the MLA keys, the plain ones describe the cache. */
hx_key hx_head_size_key(const hx_hparams *h) {
    if (h->is_swa && h->swa_key_length > 0) {
        return HX_KEY(swa_key_length);
    }
    return h->mla_key_length > 0 ? HX_KEY(mla_key_length) : HX_KEY(key_length);
}

hx_key hx_value_size_key(const hx_hparams *h) {
    if (h->is_swa && h->swa_key_length > 0) {
        return HX_KEY(swa_value_length);
    }
    return h->mla_key_length > 0 ? HX_KEY(mla_value_length) : HX_KEY(value_length);
}
