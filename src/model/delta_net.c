/* Gated DeltaNet: linear attention, whose memory of a sequence has a fixed size. */
#include <inttypes.h>

#include "format/format.h"
#include "model/blocks.h"

enum { MAX_TAPS = 4 };

void hx_read_delta_net_keys(hx_loader *loader) {
    hx_delta_net_args *net = &loader->model->delta_net;
    net->key_heads_cycle = true;
    net->taps = hx_key_int(loader, "ssm.conv_kernel", HX_NO_DEFAULT, 1, MAX_TAPS);
    net->key_heads = hx_key_int(loader, "ssm.group_count", HX_NO_DEFAULT, 1, HX_MAX_HEADS);
    net->value_heads = hx_key_int(loader, "ssm.time_step_rank", HX_NO_DEFAULT, 1, HX_MAX_HEADS);
    hx_key_check(loader, net->value_heads % net->key_heads == 0, "ssm.time_step_rank",
                 "is %" PRId64 "; it must be a multiple of ssm.group_count, %" PRId64,
                 net->value_heads, net->key_heads);
    net->head_size = hx_key_int(loader, "ssm.state_size", HX_NO_DEFAULT, 1, HX_MAX_VALUE_SIZE);
    hx_key_check(loader, hx_delta_net_state_bytes(net->value_heads, net->head_size) > 0,
                 "ssm.state_size", "is %" PRId64 "; it must be a multiple of 16, up to 128",
                 net->head_size);
    const int64_t inner = hx_key_int(loader, "ssm.inner_size", HX_NO_DEFAULT, 1, HX_MAX_WIDTH);
    hx_key_check(loader, inner == net->value_heads * net->head_size, "ssm.inner_size",
                 "is %" PRId64 "; it must be ssm.time_step_rank times ssm.state_size", inner);
}

/* A row of the activations' `qkv` is q, k and v, then the gate, alpha and beta. */
static int64_t qkv_width(const hx_delta_net_args *net) {
    return (2 * net->key_heads + net->value_heads) * net->head_size;
}

static int64_t gate_width(const hx_delta_net_args *net) {
    return net->value_heads * net->head_size;
}

static int64_t row_width(const hx_delta_net_args *net) {
    return qkv_width(net) + gate_width(net) + 2 * net->value_heads;
}

/* A matmul has three parts at most, and one launch then serves all four projections. */
static void stack_rows(const hx_model *model, const hx_weight *weight, int64_t matrix,
                       float *values) {
    (void)model;
    (void)matrix;
    const int64_t count = weight->rows / weight->piece_count * weight->columns;
    for (int64_t i = 0; i < weight->piece_count; i++) {
        hx_decode(weight->pieces[i]->type, weight->pieces[i]->data, values + i * count, count);
    }
}

static hx_linear load_alpha_and_beta(hx_loader *loader, hx_extent heads) {
    const hx_extent width = hx_model_width(loader);
    hx_load_ingredient(loader, "ssm_alpha", (hx_shape){{width, heads}});
    hx_load_ingredient(loader, "ssm_beta", (hx_shape){{width, heads}});
    const hx_weight both = {
        .recipe = stack_rows,
        .piece_count = 2,
        .type = hx_derived_type(loader, width.length),
        .rows = 2 * heads.length,
        .columns = width.length,
    };
    return (hx_linear){.weight = hx_derive_weight(loader, both, 1)};
}

void hx_load_delta_net(hx_loader *loader, hx_layer *layer) {
    hx_model *model = loader->model;
    hx_delta_net_block *block = &layer->delta_net;
    const hx_delta_net_args *net = &model->delta_net;
    const hx_extent width = hx_model_width(loader);
    const hx_extent qkv = {qkv_width(net),
                           "ssm.inner_size, with ssm.group_count heads of Q and K,"};
    const hx_extent inner = {gate_width(net), "ssm.inner_size"};
    const hx_extent heads = {net->value_heads, "ssm.time_step_rank"};
    const hx_extent taps = {net->taps, "ssm.conv_kernel"};
    block->norm = hx_load_vector(loader, "attn_norm", width);
    block->qkv = hx_load_linear(loader, "attn_qkv", width, qkv);
    block->gate = hx_load_linear(loader, "attn_gate", width, inner);
    block->alpha_beta = load_alpha_and_beta(loader, heads);
    block->convolution = hx_load_floats(loader, "ssm_conv1d", "weight", (hx_shape){{taps, qkv}});
    block->decay_rates = hx_load_floats(loader, "ssm_a", "", (hx_shape){{heads}});
    block->decay_biases = hx_load_floats(loader, "ssm_dt", "bias", (hx_shape){{heads}});
    block->head_norm =
        hx_load_vector(loader, "ssm_norm", (hx_extent){net->head_size, "ssm.state_size"});
    hx_load_mixer_output(loader, &block->output, "ssm_out", inner);

    layer->cache.kind = HX_CACHE_RECURRENT;
    layer->cache.state_bytes = hx_delta_net_state_bytes(net->value_heads, net->head_size);
    model->info.recurrent = true;
    hx_raise(&model->row_widths.qkv, row_width(net));
}

static double row_bytes_of(hx_linear linear) {
    return hx_linear_bytes(linear) / (double)linear.weight->rows;
}

/* In decode a GPU sizes all its strips for the widest rows. Those of alpha and beta are few and
 * often the widest, so there they are a matmul of their own, which overlaps the other. */
static void project(hx_pass *pass, const hx_delta_net_block *block, float *alpha) {
    const hx_linear parts[] = {block->qkv, block->gate, block->alpha_beta};
    if (!hx_queue_is_gpu(pass->queue) || pass->exact || pass->rows > 1 ||
        row_bytes_of(block->alpha_beta) <= row_bytes_of(block->qkv)) {
        hx_project(pass, "delta inputs", block->norm, parts, pass->activations.qkv);
        return;
    }
    hx_matmul_args wide =
        hx_projection(pass, "delta inputs", block->norm, parts, pass->activations.qkv);
    hx_matmul_args narrow = wide;
    narrow.weights[0] = wide.weights[2];
    narrow.weights[1] = narrow.weights[2] = wide.weights[2] = (hx_weights){0};
    narrow.output = hx_rows(alpha);
    hx_multiply_overlapped(pass, (hx_leading_operation){.matmul = &wide}, narrow);
}

void hx_gated_delta_net(hx_pass *pass, const hx_delta_net_block *block) {
    const hx_tensor *states = &pass->caches[block->output.layer].k;
    hx_delta_net_args args = pass->model->delta_net;
    float *qkv = pass->activations.qkv;
    float *gate = qkv + qkv_width(&args);
    float *alpha = gate + gate_width(&args);
    project(pass, block, alpha);

    args.sequences = pass->shape.sequences;
    args.max_tokens = pass->shape.max_queries;
    args.token_starts = pass->batch.query_starts;
    args.total_tokens = pass->shape.tokens;
    args.qkv = hx_spaced_rows(qkv, row_width(&args));
    args.gate = hx_spaced_rows(gate, row_width(&args));
    args.alpha = hx_spaced_rows(alpha, row_width(&args));
    args.beta = hx_spaced_rows(alpha + args.value_heads, row_width(&args));
    args.output = hx_rows(pass->activations.attended);
    args.convolution = hx_address(pass, block->convolution);
    args.decay_rates = hx_address(pass, block->decay_rates);
    args.decay_biases = hx_address(pass, block->decay_biases);
    args.norm = hx_norm_view(pass, block->head_norm);
    args.states = states->data;
    args.state_stride = states->batch_stride;
    args.state_slots = pass->batch.state_indices;
    args.checkpoint_slots = pass->batch.checkpoint_indices;
    args.lengths = pass->batch.key_counts;
    args.exact = pass->exact;
    hx_profile_mark(pass->profile, "delta rule", (double)(2 * args.sequences * args.state_stride));
    HX_RUN(pass, hx_delta_net, args);
    hx_add_mixer_output(pass, &block->output, pass->activations.attended);
}
