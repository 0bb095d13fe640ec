/* Gated DeltaNet: linear attention, whose memory of a sequence has a fixed size. */
#include "model/blocks.h"

/* A row of the activations' `qkv` is q, k and v, then the gate, alpha and beta. */
static int64_t qkv_size(const hx_delta_net_args *net) {
    return (2 * net->key_heads + net->value_heads) * net->head_size;
}

static int64_t gate_size(const hx_delta_net_args *net) {
    return net->value_heads * net->head_size;
}

static int64_t row_size(const hx_delta_net_args *net) {
    return qkv_size(net) + gate_size(net) + 2 * net->value_heads;
}

/* In a packed matrix each key head has its own rows of several projections. This appends `count`
 * rows of every key head, from its row `first` on, and returns the end. */
static float *unpack_rows(const hx_model *model, const hx_weight *weight, int64_t first,
                          int64_t count, float *values) {
    const hx_gguf_tensor *packed = weight->pieces[0];
    const int64_t heads = model->delta_net.key_heads;
    for (int64_t head = 0; head < heads; head++, values += count * weight->columns) {
        const int64_t row = head * (packed->shape[1] / heads) + first;
        hx_read_ingredient(model, packed, row, count, values);
    }
    return values;
}

static void unpack_alpha_beta(const hx_model *model, const hx_weight *weight, int64_t matrix,
                              float *values) {
    (void)matrix;
    const int64_t count = model->delta_net.value_heads / model->delta_net.key_heads;
    values = unpack_rows(model, weight, count, count, values);
    unpack_rows(model, weight, 0, count, values);
}

static void swap_alpha_and_beta(const hx_model *model, const hx_weight *weight, int64_t matrix,
                                float *values) {
    (void)matrix;
    const int64_t rows = weight->rows / 2;
    hx_read_ingredient(model, weight->pieces[0], rows, rows, values);
    hx_read_ingredient(model, weight->pieces[0], 0, rows, values + rows * weight->columns);
}

static void unpack_qkv_and_gate(const hx_model *model, const hx_weight *weight, int64_t matrix,
                                float *values) {
    (void)matrix;
    const int64_t key_rows = model->delta_net.head_size;
    const int64_t value_rows = gate_size(&model->delta_net) / model->delta_net.key_heads;
    values = unpack_rows(model, weight, 0, key_rows, values);
    values = unpack_rows(model, weight, key_rows, key_rows, values);
    values = unpack_rows(model, weight, 2 * key_rows, value_rows, values);
    unpack_rows(model, weight, 2 * key_rows + value_rows, value_rows, values);
}

static hx_linear derive_unpacked(hx_loader *loader, hx_tensor_id id, hx_recipe *recipe) {
    const hx_weight form = {
        .recipe = recipe,
        .pieces = loader->pieces[id],
        .piece_count = 1,
        .type = hx_derived_type(loader, id, loader->hparams.hidden_size),
        .rows = loader->pieces[id][0]->shape[1],
        .columns = loader->hparams.hidden_size,
    };
    return (hx_linear){hx_derive_weight(loader, form, 1)};
}

/* They are one matrix, so that all four projections fit the three parts of one matmul. */
static hx_linear bind_alpha_beta(hx_loader *loader) {
    if (loader->pieces[HX_SSM_BETA_ALPHA]) {
        return derive_unpacked(loader, HX_SSM_BETA_ALPHA, unpack_alpha_beta);
    }
    if (loader->pieces[HX_SSM_BETA_ON_ALPHA]) {
        return derive_unpacked(loader, HX_SSM_BETA_ON_ALPHA, swap_alpha_and_beta);
    }
    return hx_stack_with_next(loader, HX_SSM_ALPHA, HX_SSM_BETA);
}

static void bind_qkv_and_gate(hx_loader *loader, hx_delta_net_block *block) {
    const hx_linear both = loader->pieces[HX_SSM_IN]
                               ? derive_unpacked(loader, HX_SSM_IN, unpack_qkv_and_gate)
                               : loader->loaded[HX_SSM_QKV_GATE];
    if (!both.weight) {
        block->qkv = loader->loaded[HX_ATTN_QKV];
        block->gate = loader->loaded[HX_ATTN_GATE];
        return;
    }
    block->qkv = block->gate = both;
    block->qkv.expert_rows = block->gate.expert_rows = both.weight->rows;
    block->qkv.rows = block->gate.first_row = qkv_size(&loader->model->delta_net);
    block->gate.rows = both.weight->rows - block->qkv.rows;
}

void hx_bind_delta_net(hx_loader *loader, hx_layer *layer) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    const hx_linear *loaded = loader->loaded;
    layer->delta_net = (hx_delta_net_block){
        .norm = loaded[HX_ATTN_NORM].weight,
        .alpha_beta = bind_alpha_beta(loader),
        .convolution = loaded[HX_SSM_CONV].weight,
        .decay_rates = loaded[HX_SSM_A].weight,
        .decay_biases = loaded[HX_SSM_DT].weight,
        .head_norm = loaded[HX_SSM_NORM].weight,
        .output = hx_bind_mixer_output(loader, HX_SSM_OUT),
    };
    model->delta_net = (hx_delta_net_args){
        .key_heads = h->delta_key_heads,
        .value_heads = h->delta_value_heads,
        .head_size = h->delta_head_size,
        .taps = h->delta_taps,
        .key_heads_cycle = h->architecture->has_cycling_key_heads,
        .gate_activation = h->architecture->delta_gate,
    };
    bind_qkv_and_gate(loader, &layer->delta_net);
    layer->cache.kind = HX_CACHE_RECURRENT;
    layer->cache.state_bytes = hx_delta_net_state_bytes(h->delta_value_heads, h->delta_head_size);
    model->info.recurrent = true;
    hx_raise(&model->row_sizes.qkv, row_size(&model->delta_net));
}

static double row_bytes_of(hx_linear linear) {
    return hx_linear_bytes(linear) / (double)(linear.rows ? linear.rows : linear.weight->rows);
}

/* A GPU's decode matmul sizes its work for the part with the most bytes a row. Alpha and beta have
 * few rows, often in a larger format, so then they get a matmul of their own, overlapped. */
static void project(hx_pass *pass, const hx_delta_net_block *block, float *alpha) {
    const hx_linear parts[] = {block->qkv, block->gate, block->alpha_beta};
    if (!hx_queue_is_gpu(pass->queue) || pass->exact || pass->rows > HX_MOST_FUSED_TOKENS ||
        row_bytes_of(block->alpha_beta) <= row_bytes_of(block->qkv)) {
        hx_project(pass, "delta inputs", block->norm, parts, pass->activations.qkv);
        return;
    }
    hx_matmul_args wide =
        hx_projection(pass, "delta inputs", block->norm, parts, pass->activations.qkv);
    wide.output = hx_spaced_rows(pass->activations.qkv, row_size(&pass->model->delta_net));
    hx_matmul_args narrow = wide;
    narrow.weights[0] = wide.weights[2];
    narrow.weight_scales[0] = wide.weight_scales[2];
    narrow.weights[1] = narrow.weights[2] = wide.weights[2] = (hx_weights){0};
    narrow.output.data = alpha;
    hx_multiply_overlapped(pass, (hx_leading_operation){.matmul = &wide}, narrow);
}

static void run_delta_rule(hx_pass *pass, const hx_delta_net_block *block,
                           const hx_sub_batch *sub) {
    const hx_tensor *states = &pass->caches[block->output.layer].state;
    hx_delta_net_args args = pass->model->delta_net;
    float *qkv = pass->activations.qkv + sub->first_token * row_size(&args);
    float *gate = qkv + qkv_size(&args);
    float *alpha = gate + gate_size(&args);
    args.sequences = sub->sequences;
    args.max_tokens = sub->max_queries;
    args.token_starts = hx_query_starts_of(pass, sub);
    args.total_tokens = sub->tokens;
    args.qkv = hx_spaced_rows(qkv, row_size(&args));
    args.gate = hx_spaced_rows(gate, row_size(&args));
    args.alpha = hx_spaced_rows(alpha, row_size(&args));
    args.beta = hx_spaced_rows(alpha + args.value_heads, row_size(&args));
    args.output = hx_rows(pass->activations.attended + sub->first_token * gate_size(&args));
    args.convolution = hx_address(pass, block->convolution);
    args.decay_rates = hx_address(pass, block->decay_rates);
    args.decay_biases = hx_address(pass, block->decay_biases);
    args.norm = hx_norm_view(pass, block->head_norm);
    args.states = states->data;
    args.state_stride = states->batch_stride;
    args.state_slots = pass->batch.state_indices + sub->first_sequence;
    args.checkpoint_slots =
        sub->has_drafts ? pass->batch.checkpoint_indices + sub->first_token : NULL;
    args.lengths = pass->batch.key_counts + sub->first_sequence;
    args.exact = pass->exact;
    hx_profile_mark(pass->profile, "delta rule", (double)(2 * args.sequences * args.state_stride));
    HX_RUN(pass, hx_delta_net, args);
}

void hx_gated_delta_net(hx_pass *pass, const hx_delta_net_block *block) {
    const hx_delta_net_args *net = &pass->model->delta_net;
    project(pass, block, pass->activations.qkv + qkv_size(net) + gate_size(net));
    for (int i = 0; i < hx_sub_batch_count(&pass->shape); i++) {
        const hx_sub_batch sub = hx_sub_batch_at(&pass->shape, i);
        run_delta_rule(pass, block, &sub);
    }
    hx_add_mixer_output(pass, &block->output, pass->activations.attended);
}
