/* Inkling's attention. Q, K and V may each have an input of their own. K and V pass through short
 * convolutions, and heads are clipped in length. A query gets its sink and its bias by distance
 * from its input, which also gates the result. */
#include <math.h>

#include "model/blocks.h"

/* Where a row of the activations' `qkv` has its parts after Q, in floats. */
typedef struct row_layout {
    int64_t gates, bias_weights, sinks;
    int64_t projected[2]; /* K and V, each followed by any taps for it */
    int64_t convolved[2];
    int64_t size;
} row_layout;

static row_layout layout_of(const hx_model *model, const hx_biased_block *block) {
    const int64_t heads = model->info.heads;
    const int64_t queries = heads * block->attention.head_size;
    const int64_t keys = block->convs[0].taps->columns;
    const int64_t taps = block->token_taps[0].weight ? block->token_taps[0].weight->rows : 0;
    row_layout at = {queries, 2 * queries, 2 * queries + heads * HX_BIAS_RANK};
    at.projected[0] = at.sinks + hx_round_up(heads, 4);
    at.projected[1] = at.projected[0] + keys + taps;
    at.convolved[0] = at.projected[1] + keys + taps;
    at.convolved[1] = at.convolved[0] + keys;
    at.size = at.convolved[1] + keys;
    return at;
}

/* ---- Loading -------------------------------------------------------------------------------- */

/* The heads pass through hx_rope for its RMSNorm of V and its write to the cache. There a
 * rotary_dim of 0 means all, so a few pairs turn, by angles that are as good as 0. */
static const float STILL[] = {1e30F, 1e30F, 1e30F, 1e30F};
static const hx_rope_args NO_ROTATION = {.rotary_dim = 2 * HX_COUNT_OF(STILL),
                                         .frequency_divisors = STILL};

void hx_bind_biased_attention(hx_loader *loader, hx_layer *layer) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    const hx_linear *loaded = loader->loaded;
    hx_biased_block *block = &layer->biased;
    hx_bind_attention(loader, layer);
    block->attention.rope = &NO_ROTATION;
    for (int i = 0; i < HX_DEPTH_QUERIES; i++) {
        block->norms[i] = loaded[h->is_swa ? HX_ATTN_NORM : HX_Q_INPUT_NORM + i].weight;
    }
    for (int i = 0; i < 2; i++) {
        block->token_taps[i] = loaded[HX_K_CONV_PROJ + i];
        block->convs[i] = hx_bind_conv(loader, layer, loader->pieces[HX_K_CONV + i], !h->is_swa);
    }
    block->gate = loaded[HX_ATTN_GATE];
    block->bias_and_sinks = hx_stack_with_next(loader, HX_BIAS_WEIGHTS, HX_BIAS_WEIGHTS);
    block->profiles = loaded[HX_BIAS_PROFILES].weight;
    block->q_scales = loaded[HX_Q_SCALES].weight;
    block->bias_scales = loaded[HX_BIAS_SCALES].weight;
    block->qk_clip = (float)h->qk_clip;
    block->bias_clip = (float)h->bias_clip;
    block->log_gain = h->is_swa ? 0 : (float)h->log_gain;
    block->log_from = h->log_from;
    hx_raise(&model->row_sizes.qkv, layout_of(model, block).size);
}

/* ---- Running -------------------------------------------------------------------------------- */

static hx_matmul_args projection(hx_pass *pass, const hx_biased_block *block, hx_qkv_inputs inputs,
                                 int index, const hx_linear parts[HX_MATMUL_MAX_PARTS]) {
    static const char *const STAGES[] = {"queries and gates", "keys and values", "keys and values"};
    const row_layout at = layout_of(pass->model, block);
    hx_matmul_args args = hx_projection(pass, STAGES[index], block->norms[index], parts, NULL);
    args.input = hx_rows(inputs.rows[index]);
    args.output =
        hx_spaced_rows(pass->activations.qkv + (index ? at.projected[index - 1] : 0), at.size);
    return args;
}

/* V joins K's matmul where it can. Otherwise it overlaps it. */
static void project(hx_pass *pass, const hx_biased_block *block, hx_qkv_inputs inputs) {
    const hx_attention_block *plain = &block->attention;
    const hx_linear of_query[] = {plain->q, block->gate, block->bias_and_sinks};
    const hx_matmul_args q = projection(pass, block, inputs, 0, of_query);
    if (plain->window && inputs.rows[1] == inputs.rows[2]) {
        hx_multiply_overlapped(
            pass, (hx_leading_operation){.matmul = &q},
            projection(pass, block, inputs, 1, (hx_linear[3]){plain->k, plain->v}));
        return;
    }
    hx_multiply(pass, q);
    const hx_matmul_args k =
        projection(pass, block, inputs, 1, (hx_linear[3]){plain->k, block->token_taps[0]});
    hx_multiply_overlapped(
        pass, (hx_leading_operation){.matmul = &k},
        projection(pass, block, inputs, 2, (hx_linear[3]){plain->v, block->token_taps[1]}));
}

static hx_clipped_part convolved(const hx_pass *pass, const hx_biased_block *block, int index) {
    const row_layout at = layout_of(pass->model, block);
    float *projected = pass->activations.qkv + at.projected[index];
    const hx_short_conv conv = hx_conv_view(pass, block->convs[index], projected, at.size);
    return (hx_clipped_part){
        .values = pass->activations.qkv + at.convolved[index],
        .heads = block->attention.kv_heads,
        .head_size = block->attention.head_size,
        .conv = conv,
        .token_taps = block->token_taps[index].weight ? projected + conv.columns : NULL,
        .longest = index == 0 ? block->qk_clip : 0,
    };
}

/* The bias's gain undoes the scale that attention gives it with q.k. */
static void clip(hx_pass *pass, const hx_biased_block *block) {
    const row_layout at = layout_of(pass->model, block);
    const int64_t heads = pass->model->info.heads;
    const int64_t size = block->attention.head_size;
    const hx_clipped_part queries = {pass->activations.qkv,
                                     heads,
                                     size,
                                     .weights = hx_address(pass, block->q_scales),
                                     .longest = block->qk_clip,
                                     .log_gain = block->log_gain};
    const hx_clipped_part bias = {pass->activations.qkv + at.bias_weights,
                                  heads,
                                  HX_BIAS_RANK,
                                  .weights = hx_address(pass, block->bias_scales),
                                  .longest = block->bias_clip,
                                  .gain = sqrtf((float)size),
                                  .log_gain = block->log_gain};
    hx_profile_mark(pass->profile, "convolve and clip", 0);
    HX_RUN(pass, hx_clip_heads,
           {
               .batch = hx_conv_on_batch(pass),
               .stride = at.size,
               .token_tap_gain = 1 / sqrtf(HX_TERMS_WITH_TOKEN_TAPS),
               .log_from = block->log_from,
               .parts = {queries, bias, convolved(pass, block, 0), convolved(pass, block, 1)},
           });
}

void hx_biased_attention_of(hx_pass *pass, const hx_biased_block *block, hx_qkv_inputs inputs) {
    const row_layout at = layout_of(pass->model, block);
    const int64_t size = block->attention.head_size;
    float *row = pass->activations.qkv;
    const hx_distance_bias bias = {row + at.bias_weights, row + at.sinks,
                                   hx_address(pass, block->profiles), (int32_t)at.size,
                                   (int32_t)block->profiles->rows};
    project(pass, block, inputs);
    clip(pass, block);
    hx_attend(pass, &block->attention,
              &(hx_projected_heads){
                  .q = hx_heads(row, at.size, size),
                  .k = hx_heads(row + at.convolved[0], at.size, size),
                  .v = hx_heads(row + at.convolved[1], at.size, size),
                  .gates = hx_heads(row + at.gates, at.size, size),
                  .bias = &bias,
              });
    const hx_linear output = block->attention.output.projection;
    hx_profile_mark(pass->profile, "output", hx_linear_bytes(output));
    hx_multiply(pass, (hx_matmul_args){
                          HX_PART(0, pass, output),
                          .columns = output.weight->columns,
                          .tokens = pass->rows,
                          .input = hx_rows(pass->activations.attended),
                          .output = hx_rows(pass->residual),
                      });
}
