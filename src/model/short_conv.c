/* What the blocks with short convolutions share: their taps, and their place in a layer's state. */
#include <math.h>

#include "model/blocks.h"

/* The input is added to its convolution, and the sum is scaled down by the root of its terms. */
static void fold_taps(const hx_weight *weight, int terms, float *values) {
    const float *stored = weight->pieces[0]->data;
    for (int64_t column = 0; column < weight->columns; column++) {
        float taps[HX_CONV_TAPS]; /* the oldest token's first */
        memcpy(taps, stored + column * HX_CONV_TAPS, sizeof taps);
        for (int lag = 0; lag < HX_CONV_TAPS; lag++) {
            values[lag * weight->columns + column] =
                (taps[HX_CONV_HISTORY - lag] + (float)(lag == 0)) / sqrtf((float)terms);
        }
    }
}

static void fold_fixed_taps(const hx_model *model, const hx_weight *weight, int64_t matrix,
                            float *values) {
    (void)model;
    (void)matrix;
    fold_taps(weight, HX_CONV_TAPS + 1, values);
}

static void fold_beside_token_taps(const hx_model *model, const hx_weight *weight, int64_t matrix,
                                   float *values) {
    (void)model;
    (void)matrix;
    fold_taps(weight, HX_TERMS_WITH_TOKEN_TAPS, values);
}

const hx_weight *hx_derive_taps(hx_loader *loader, const hx_gguf_tensor **stored,
                                bool has_token_taps) {
    const hx_weight form = {
        .recipe = has_token_taps ? fold_beside_token_taps : fold_fixed_taps,
        .pieces = stored,
        .piece_count = 1,
        .rows = HX_CONV_TAPS,
        .columns = stored[0]->shape[1],
    };
    return hx_derive_weight(loader, form, 1);
}

hx_conv_block hx_bind_conv(hx_loader *loader, hx_layer *layer, const hx_gguf_tensor **stored,
                           bool has_token_taps) {
    const hx_conv_block block = {hx_derive_taps(loader, stored, has_token_taps),
                                 layer->cache.state_bytes / (int64_t)sizeof(float)};
    layer->cache.state_bytes += HX_CONV_HISTORY * block.taps->columns * (int64_t)sizeof(float);
    loader->model->info.recurrent = true;
    return block;
}

hx_conv_batch hx_conv_on_batch(const hx_pass *pass) {
    return (hx_conv_batch){
        .tokens = pass->shape.tokens,
        .sequences = pass->shape.sequences,
        .token_starts = pass->batch.query_starts,
        .positions = pass->batch.positions,
        .state_indices = pass->batch.state_indices,
        .checkpoint_indices = pass->batch.checkpoint_indices,
        .state_stride = pass->caches[pass->layer].state.batch_stride / (int64_t)sizeof(float),
    };
}

hx_short_conv hx_conv_view(const hx_pass *pass, hx_conv_block block, const float *input,
                           int64_t stride) {
    return (hx_short_conv){input, stride, block.taps->columns, hx_address(pass, block.taps),
                           (float *)pass->caches[pass->layer].state.data + block.history_at};
}
