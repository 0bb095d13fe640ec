#include "model/head.h"

#include <inttypes.h>

#include "model/streams.h"

/* ---- Loading -------------------------------------------------------------------------------- */

void hx_bind_head_ends(hx_loader *loader) {
    hx_model *model = loader->model;
    const hx_linear *loaded = loader->loaded;
    const hx_linear input =
        loaded[loaded[HX_MTP_PROJECTION].weight ? HX_MTP_PROJECTION : HX_PRE_PROJECTION];
    if (!input.weight) {
        return;
    }
    model->ends =
        (hx_head_ends){loaded[HX_MTP_EMBEDDING_NORM].weight, loaded[HX_MTP_STATE_NORM].weight,
                       input, loaded[HX_POST_PROJECTION]};
    model->output_norm =
        model->output_norm ? model->output_norm : loaded[HX_MTP_OUTPUT_NORM].weight;
    model->streams.output = hx_bind_mixer(loader, HX_MTP_HC_NORM);
    hx_raise(&model->row_sizes.qkv, hx_max(model->streams.count, 1) * input.weight->columns);
}

bool hx_may_have_head(const hx_model *trunk) {
    const hx_hparams h = {trunk->architecture};
    return trunk->architecture == &hx_gemma4 || hx_find_row(&h, HX_MTP_PROJECTION)->id;
}

static hx_status check_size(const char *name, int64_t own, int64_t trunks) {
    HX_REQUIRE(own == trunks,
               "`draft_model` is the head of another model: its %s is %" PRId64
               ", and the model's is %" PRId64,
               name, own, trunks);
    return HX_OK;
}

/* The two share their buffers, and the head has the trunk's pages. */
static hx_status check_same_kind(const hx_model *trunk, const hx_model *head) {
    HX_TRY(check_size("count of attention heads", head->info.heads, trunk->info.heads));
    HX_TRY(check_size("head size", head->info.head_size, trunk->info.head_size));
    HX_TRY(check_size("count of experts", head->info.experts, trunk->info.experts));
    HX_TRY(check_size("count of used experts", head->info.experts_used, trunk->info.experts_used));
    HX_TRY(check_size("count of residual streams", head->streams.count, trunk->streams.count));
    HX_TRY(check_size("mixers' rank", head->streams.rank, trunk->streams.rank));
    HX_TRY(check_size("rotary size", head->rope.rotary_dim, trunk->rope.rotary_dim));
    HX_TRY(check_size("value size", head->latent.value_size, trunk->latent.value_size));
    return check_size("latent's size", head->latent.kv_rank, trunk->latent.kv_rank);
}

static hx_status check_assistant(const hx_model *trunk, const hx_model *head) {
    HX_TRY(check_size("vocabulary", head->info.vocabulary, trunk->info.vocabulary));
    for (int64_t layer = 0; layer < head->info.layers; layer++) {
        const hx_attention_block *own = &head->layers[layer].attention;
        const int64_t owner = trunk->kv_owners[own->window > 0];
        const hx_attention_block *read =
            owner >= 0 ? &trunk->layers[owner].attention : &(hx_attention_block){0};
        HX_TRY(check_size("count of KV heads", own->kv_heads, read->kv_heads));
        HX_TRY(check_size("head size", own->head_size, read->head_size));
        HX_TRY(check_size("window", own->window, read->window));
    }
    return HX_OK;
}

hx_status hx_check_head(const hx_model *trunk, const hx_model *head) {
    const hx_architecture *wanted = hx_head_has_cache(head) ? head->architecture : &hx_gemma4;
    HX_REQUIRE(trunk->architecture == wanted,
               "`draft_model` is the head of a %s model, and this one is %s", wanted->name,
               trunk->architecture->name);
    HX_TRY(check_size("hidden size", head->ends.input.weight->columns / 2, trunk->info.width));
    return (hx_head_has_cache(head) ? check_same_kind : check_assistant)(trunk, head);
}

/* ---- Running -------------------------------------------------------------------------------- */

static void normalize(hx_pass *pass, hx_matrix input, hx_norm norm, hx_matrix output) {
    if (norm.weight) {
        HX_RUN(pass, hx_add_norm,
               {
                   .rows = pass->shape.tokens,
                   .columns = pass->trunk->model->info.width,
                   .input = input,
                   .norm = norm,
                   .output = output,
               });
    }
}

static void gather_previous(hx_pass *pass, hx_weights states, hx_matrix output) {
    HX_RUN(pass, hx_gather,
           {
               .table = states,
               .columns = hx_state_size(pass->trunk->model),
               .row_ids = pass->batch.previous_rows,
               .count = pass->shape.tokens,
               .output = output,
           });
}

static void join_with_state(hx_pass *pass, hx_weights states) {
    const hx_head_ends *ends = &pass->model->ends;
    const int64_t size = pass->trunk->model->info.width;
    float *joined = pass->activations.qkv;
    const hx_matrix embeddings = hx_spaced_rows(joined, 2 * size);
    const hx_matrix previous = hx_spaced_rows(joined + size, 2 * size);
    hx_embed(pass, embeddings);
    gather_previous(pass, states, previous);
    normalize(pass, embeddings, hx_norm_view(pass, ends->embedding_norm), embeddings);
    normalize(pass, previous, hx_norm_view(pass, ends->state_norm), previous);
}

/* A token has a row for each stream, which is normalized on its own. */
static void join_with_streams(hx_pass *pass, hx_weights states) {
    const hx_head_ends *ends = &pass->model->ends;
    const hx_activations *buffers = &pass->activations;
    const int64_t size = pass->model->info.width;
    const int64_t all_streams = hx_state_size(pass->model);
    hx_embed(pass, hx_rows(buffers->mixed));
    gather_previous(pass, states, hx_rows(buffers->streams));
    for (int64_t first = 0; first < all_streams; first += size) {
        hx_norm state_norm = hx_norm_view(pass, ends->state_norm);
        state_norm.weight += first;
        normalize(pass, hx_rows(buffers->mixed), hx_norm_view(pass, ends->embedding_norm),
                  hx_spaced_rows(buffers->qkv + 2 * first, 2 * all_streams));
        normalize(pass, hx_spaced_rows(buffers->streams + first, all_streams), state_norm,
                  hx_spaced_rows(buffers->qkv + 2 * first + size, 2 * all_streams));
    }
}

hx_status hx_head_forward(hx_pass *pass, hx_weights states) {
    const hx_head_ends *ends = &pass->model->ends;
    const hx_activations *buffers = &pass->activations;
    const int64_t streams = pass->model->streams.count;
    (streams > 0 ? join_with_streams : join_with_state)(pass, states);
    hx_profile_mark(pass->profile, "head input", hx_linear_bytes(ends->input));
    hx_multiply(pass, (hx_matmul_args){
                          HX_PART(0, pass, ends->input),
                          .columns = ends->input.weight->columns,
                          .tokens = pass->shape.tokens * hx_max(streams, 1),
                          .input = hx_rows(buffers->qkv),
                          .output = hx_rows(streams > 0 ? buffers->streams : buffers->residual),
                      });
    return hx_model_layers(pass, 0, pass->model->info.layers);
}

hx_status hx_head_states(hx_pass *pass, float *states) {
    const hx_model *model = pass->model;
    if (!model->ends.output.weight) {
        return hx_model_states(pass, pass->shape.tokens, states);
    }
    hx_project(pass, "head output", model->output_norm,
               (hx_linear[HX_MATMUL_MAX_PARTS]){model->ends.output}, states);
    return pass->status;
}
