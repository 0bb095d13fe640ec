/* Per-layer embeddings: each layer ends by mixing in a short vector that depends on the token
 * alone.
 */
#include <math.h>

#include "model/blocks.h"

static const char WIDTH_KEY[] = "embedding_length_per_layer_input";

void hx_load_layer_embedding(hx_loader *loader) {
    hx_model *model = loader->model;
    hx_layer_embedding *embedding = &model->layer_embedding;
    embedding->width = hx_key_int(loader, WIDTH_KEY, 0, 0, HX_MAX_WIDTH / model->info.layers);
    if (embedding->width == 0) {
        return;
    }
    const hx_extent all = {embedding->width * model->info.layers,
                           "embedding_length_per_layer_input times block_count"};
    embedding->table =
        hx_load_weight(loader, "per_layer_token_embd",
                       (hx_shape){{all, hx_model_vocabulary(loader)}}, HX_USE_ONE_ROW);
    embedding->projection =
        hx_load_linear(loader, "per_layer_model_proj", hx_model_width(loader), all);
    embedding->norm =
        hx_load_vector(loader, "per_layer_proj_norm", (hx_extent){embedding->width, WIDTH_KEY});
    hx_raise(&model->row_widths.qkv, all.length);
    hx_raise(&model->row_widths.hidden, embedding->width);
}

void hx_load_layer_input(hx_loader *loader, hx_layer_input_block *block) {
    const hx_extent width = hx_model_width(loader);
    const hx_extent own = {loader->model->layer_embedding.width, WIDTH_KEY};
    block->layer = loader->layer;
    block->gate = hx_load_linear(loader, "inp_gate", width, own);
    block->projection = hx_load_linear(loader, "proj", own, width);
    block->norm = hx_load_vector(loader, "post_norm", width);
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
               .scale = sqrtf((float)embedding->width),
           });
    hx_multiply(pass, (hx_matmul_args){
                          .weights = {hx_linear_view(pass, embedding->projection)},
                          .columns = model->info.width,
                          .tokens = pass->rows,
                          .input = hx_rows(pass->residual),
                          .output = hx_rows(buffers->qkv),
                          .output_scale = 1 / sqrtf((float)model->info.width),
                      });
    HX_RUN(pass, hx_add_norm,
           {
               .rows = pass->rows * model->info.layers,
               .columns = embedding->width,
               .input = hx_rows(buffers->layer_inputs),
               .addend = hx_rows(buffers->qkv),
               .addend_norm = hx_norm_view(pass, embedding->norm),
               .scale = (float)M_SQRT1_2,
           });
}

void hx_add_layer_input(hx_pass *pass, const hx_layer_input_block *block, float scale) {
    const hx_model *model = pass->model;
    const hx_activations *buffers = &pass->activations;
    const int64_t width = model->layer_embedding.width;
    const int64_t step = width * model->info.layers;
    float *inputs = buffers->layer_inputs;
    if (pass->rows < pass->shape.tokens) {
        hx_pick_outputs(pass, inputs, step, buffers->qkv);
        inputs = buffers->qkv;
    }
    inputs += block->layer * width;
    hx_project(pass, "layer input", NULL, (hx_linear[HX_MATMUL_MAX_PARTS]){block->gate},
               buffers->hidden);
    HX_RUN(pass, hx_elementwise,
           {
               .tokens = pass->rows,
               .head_size = width,
               .values = hx_heads(inputs, step, 0),
               .activation = model->activation,
               .gates = hx_heads(buffers->hidden, width, 0),
           });
    hx_multiply(pass, (hx_matmul_args){
                          .weights = {hx_linear_view(pass, block->projection)},
                          .columns = width,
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
