#include "model/streams.h"

#include "kernel/streams.h"

/* ---- Loading -------------------------------------------------------------------------------- */

hx_stream_mixer hx_bind_mixer(hx_loader *loader, hx_tensor_id norm) {
    enum { NORM, DOWN, UP, INJECT, DOWN_AND_INJECT }; /* in the order of the ids */
    const hx_linear *own = loader->loaded + norm;
    const bool injects = norm == HX_ATTN_HC_NORM || norm == HX_FFN_HC_NORM;
    const bool is_merged = injects && own[DOWN_AND_INJECT].weight;
    hx_raise(&loader->model->row_sizes.qkv, loader->hparams.streams * loader->hparams.hidden_size);
    return (hx_stream_mixer){
        .norm = own[NORM].weight,
        .down = own[is_merged ? DOWN_AND_INJECT : DOWN],
        .inject = injects ? own[INJECT] : (hx_linear){0},
        .up = own[UP],
        .is_last = !injects,
    };
}

void hx_bind_ngram_table(hx_loader *loader) {
    const hx_hparams *h = &loader->hparams;
    if (loader->pieces[HX_NGRAM_EMBD]) {
        loader->model->ngrams = (hx_ngram_table){
            .file = h->file,
            .tensor = loader->pieces[HX_NGRAM_EMBD][0],
            .scale = hx_ingredient_scale(loader->model, loader->pieces[HX_NGRAM_EMBD][0]),
            .longest = h->ngram_size,
            .heads_per_length = h->heads_per_ngram,
            .embedding_size = hx_ngram_heads(h) * h->layer_input_size,
            .hash = h->ngram,
        };
    }
}

void hx_bind_ngram_block(hx_loader *loader, hx_layer *layer) {
    const hx_hparams *h = &loader->hparams;
    const hx_linear *loaded = loader->loaded;
    if (!hx_embeds_ngrams(h)) {
        return;
    }
    layer->ngram = (hx_ngram_block){
        .key = loaded[HX_NGRAM_KEY],
        .value = loaded[HX_NGRAM_VALUE],
        .key_norm = loaded[HX_NGRAM_KEY_NORM].weight,
        .query_norm = loaded[HX_NGRAM_QUERY_NORM].weight,
        .convolution_norm = loaded[HX_NGRAM_CONV_NORM].weight,
        .convolution = loaded[HX_NGRAM_CONV].weight,
        .state_offset = layer->cache.state_bytes,
    };
    layer->cache.state_bytes += hx_ngram_history(h->ngram_taps, h->ngram_size) * h->streams *
                                h->hidden_size * (int64_t)sizeof(float);
    hx_raise(&loader->model->row_sizes.qkv, (h->streams + 1) * h->hidden_size);
}

/* ---- Running -------------------------------------------------------------------------------- */

static hx_inject_streams_args injection(const hx_pass *pass, hx_residual_use use) {
    const hx_model *model = pass->model;
    const hx_activations *buffers = &pass->activations;
    return (hx_inject_streams_args){
        .tokens = pass->rows,
        .count = model->streams.count,
        .width = model->info.width,
        .streams = buffers->streams,
        .result = use == HX_RESIDUAL_IS_SPENT ? NULL : pass->residual,
        .injection = use == HX_RESIDUAL_JOINS_STREAMS ? buffers->low + model->streams.rank : NULL,
        .injection_stride = hx_low_size(model),
        .normalized = buffers->normalized_streams,
    };
}

void hx_run_mixer(hx_pass *pass, const hx_stream_mixer *mixer, hx_residual_use use) {
    const hx_activations *buffers = &pass->activations;
    hx_inject_streams_args first = injection(pass, use);
    first.norm = hx_norm_view(pass, mixer->norm);
    hx_profile_mark(pass->profile, "mixer",
                    hx_linear_bytes(mixer->down) + hx_linear_bytes(mixer->inject) +
                        hx_linear_bytes(mixer->up));
    HX_RUN(pass, hx_mix_streams,
           {
               .first = first,
               .down = {hx_linear_view(pass, mixer->down), hx_linear_view(pass, mixer->inject)},
               .up = hx_linear_view(pass, mixer->up),
               .weight_scales = {hx_address(pass, mixer->down.scale),
                                 hx_address(pass, mixer->inject.scale),
                                 hx_address(pass, mixer->up.scale)},
               .rank = pass->model->streams.rank,
               .low = buffers->low,
               .gates = buffers->qkv,
               .output = mixer->is_last ? pass->residual : buffers->mixed,
               .cleared = mixer->is_last ? NULL : pass->residual,
               .exact = pass->exact,
           });
}

void hx_add_ngram_embedding(hx_pass *pass, const hx_layer *layer, hx_residual_use use) {
    const hx_model *model = pass->model;
    const hx_ngram_block *block = &layer->ngram;
    const hx_tensor *states = &pass->caches[pass->layer].state;
    hx_matmul_args projection = hx_projection(
        pass, "n-grams", NULL, (hx_linear[HX_MATMUL_MAX_PARTS]){block->key, block->value},
        pass->activations.qkv);
    projection.columns = model->ngrams.embedding_size;
    projection.input = hx_rows(pass->batch.ngram_embeddings);
    hx_multiply(pass, projection);
    HX_RUN(pass, hx_inject_streams, injection(pass, use));
    HX_RUN(pass, hx_add_ngrams,
           {
               .tokens = pass->rows,
               .count = model->streams.count,
               .width = model->info.width,
               .streams = pass->activations.streams,
               .projected = pass->activations.qkv,
               .key_norm = hx_norm_view(pass, block->key_norm),
               .query_norm = hx_norm_view(pass, block->query_norm),
               .convolution_norm = hx_norm_view(pass, block->convolution_norm),
               .convolution = hx_address(pass, block->convolution),
               .taps = block->convolution->columns,
               .dilation = model->ngrams.longest,
               .sequences = pass->shape.sequences,
               .token_starts = pass->batch.query_starts,
               .lengths = pass->batch.key_counts,
               .states = (char *)states->data + block->state_offset,
               .state_stride = states->batch_stride,
               .state_slots = pass->batch.state_indices,
               .checkpoint_slots = pass->batch.checkpoint_indices,
           });
}

static void keep_output_rows(hx_pass *pass, float *rows, int64_t columns, float *spare) {
    hx_pick_outputs(pass, rows, columns, spare);
    hx_copy_rows(pass, spare, pass->rows, columns, rows);
}

void hx_keep_output_streams(hx_pass *pass) {
    const hx_activations *buffers = &pass->activations;
    float *spare = buffers->normalized_streams;
    keep_output_rows(pass, buffers->streams, hx_state_size(pass->model), spare);
    keep_output_rows(pass, buffers->low, hx_low_size(pass->model), spare);
}
