/* Per-layer embeddings: each layer ends by mixing in a short vector for the token. */
#include <math.h>

#include "model/blocks.h"

void hx_bind_layer_embedding(hx_loader *loader) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    if (!loader->loaded[HX_PER_LAYER_EMBD].weight) {
        return;
    }
    model->layer_embedding = (hx_layer_embedding){
        .size = h->layer_input_size,
        .table = loader->loaded[HX_PER_LAYER_EMBD].weight,
        .projection = loader->loaded[HX_PER_LAYER_PROJ],
        .norm = loader->loaded[HX_PER_LAYER_NORM].weight,
    };
    hx_raise(&model->row_sizes.qkv, h->layer_input_size * h->layers);
    hx_raise(&model->row_sizes.intermediate, h->layer_input_size);
}

void hx_bind_layer_input(hx_loader *loader, hx_layer_input_block *block) {
    *block = (hx_layer_input_block){
        .layer = loader->hparams.layer,
        .gate = loader->loaded[HX_LAYER_INPUT_GATE],
        .projection = loader->loaded[HX_LAYER_INPUT_PROJ],
        .norm = loader->loaded[HX_LAYER_INPUT_NORM].weight,
    };
}

void hx_embed_for_layers(hx_pass *pass) {
    const hx_model *model = pass->model;
    const hx_layer_embedding *embedding = &model->layer_embedding;
    const hx_activations *buffers = &pass->activations;
    hx_profile_mark(pass->profile, "layer embedding", hx_linear_bytes(embedding->projection));
    HX_RUN(pass, hx_gather,
           {
               .table = hx_linear_view(pass, (hx_linear){.weight = embedding->table}),
               .columns = embedding->table->columns,
               .row_ids = pass->batch.tokens,
               .count = pass->rows,
               .output = hx_rows(buffers->layer_inputs),
               .scale = sqrtf((float)embedding->size),
           });
    hx_multiply(pass, (hx_matmul_args){
                          HX_PART(0, pass, embedding->projection),
                          .columns = model->info.width,
                          .tokens = pass->rows,
                          .input = hx_rows(pass->residual),
                          .output = hx_rows(buffers->qkv),
                          .output_scale = 1 / sqrtf((float)model->info.width),
                      });
    HX_RUN(pass, hx_add_norm,
           {
               .rows = pass->rows * model->info.layers,
               .columns = embedding->size,
               .input = hx_rows(buffers->layer_inputs),
               .addend = hx_rows(buffers->qkv),
               .addend_norm = hx_norm_view(pass, embedding->norm),
               .scale = (float)M_SQRT1_2,
           });
}

void hx_add_layer_input(hx_pass *pass, const hx_layer_input_block *block, float scale) {
    const hx_model *model = pass->model;
    const hx_activations *buffers = &pass->activations;
    const int64_t size = model->layer_embedding.size;
    const int64_t step = size * model->info.layers;
    float *inputs = buffers->layer_inputs;
    if (pass->rows < pass->shape.tokens) {
        hx_pick_outputs(pass, inputs, step, buffers->qkv);
        inputs = buffers->qkv;
    }
    inputs += block->layer * size;
    hx_project(pass, "layer input", NULL, (hx_linear[HX_MATMUL_MAX_PARTS]){block->gate},
               buffers->hidden);
    HX_RUN(pass, hx_elementwise,
           {
               .tokens = pass->rows,
               .head_size = size,
               .values = hx_heads(inputs, step, 0),
               .activation = model->activation,
               .gates = hx_heads(buffers->hidden, size, 0),
           });
    hx_multiply(pass, (hx_matmul_args){
                          HX_PART(0, pass, block->projection),
                          .columns = size,
                          .tokens = pass->rows,
                          .input = hx_spaced_rows(inputs, step),
                          .output = hx_rows(buffers->branches[0]),
                      });
    HX_RUN(pass, hx_add_norm,
           {
               .rows = pass->rows,
               .columns = model->info.width,
               .input = hx_rows(pass->residual),
               .addend = hx_rows(buffers->branches[0]),
               .addend_norm = hx_norm_view(pass, block->norm),
               .scale = scale,
           });
}
