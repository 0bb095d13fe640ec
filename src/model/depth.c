/* Attention over depth (attention residuals), and the loop that is built on it.
 *
 * The layers form groups of a fixed size, each of which sums its blocks' convolved results. A
 * block's input is a mix of the embedding, the finished groups' sums and the running one. So the
 * residual stream's buffer holds only the latest block's result.
 *
 * Each pass of a loop starts again from the sums before the loop. Gates blend its inputs with
 * messages, which are mixes of the sums of the pass before. */
#include "model/blocks.h"

enum { FEED_FORWARD_GATE = HX_DEPTH_QUERIES };

/* ---- Loading -------------------------------------------------------------------------------- */

void hx_bind_depth_ends(hx_loader *loader) {
    hx_model *model = loader->model;
    const hx_hparams *h = &loader->hparams;
    if (h->depth_block == 0) {
        return;
    }
    model->depth = (hx_depth_shape){
        .group_size = h->depth_block,
        .groups = hx_ceil_div(h->layers, h->depth_block),
        .first_looped = h->loop_start / h->depth_block,
        .looped = (h->loop_end - h->loop_start) / h->depth_block,
        .gate_rank = h->gate_rank,
        .embedding_norm = loader->loaded[HX_TOKEN_EMBD_NORM].weight,
        .output_query = loader->loaded[HX_OUTPUT_QUERY].weight,
        .ones = hx_derive_ones(loader, h->hidden_size),
    };
    hx_row_sizes *sizes = &model->row_sizes;
    sizes->depth_sums = (1 + model->depth.groups + model->depth.looped) * h->hidden_size;
    hx_raise(&sizes->intermediate, HX_DEPTH_QUERIES * h->hidden_size);
    if (h->passes > 1) { /* the gates borrow these two, which are idle between blocks */
        hx_raise(&sizes->qkv, 2 * HX_DEPTH_QUERIES * h->hidden_size);
        hx_raise(&sizes->attended, hx_gate_scratch_floats(h->hidden_size, h->gate_rank));
    }
}

/* The last layer also adds its own result. */
static void bind_end(hx_loader *loader, hx_layer *layer) {
    if (layer == loader->model->layers + loader->model->info.layers - 1) {
        layer->depth.last_conv = hx_bind_conv(loader, layer, layer->depth.stored_last_taps, false);
    }
}

void hx_bind_depth(hx_loader *loader, hx_layer *layer) {
    const hx_linear *loaded = loader->loaded;
    hx_depth_block *block = &layer->depth;
    *block = (hx_depth_block){
        .layer = loader->hparams.layer,
        .attention_queries = loaded[HX_ATTN_QUERIES].weight,
        .feed_forward_query = loaded[HX_FFN_QUERY].weight,
        .message_queries = loaded[HX_MESSAGE_QUERIES].weight,
        .attention_conv = hx_bind_conv(loader, layer, loader->pieces[HX_POST_ATTN_CONV], false),
        .stored_last_taps = loader->pieces[HX_POST_FFN_CONV],
    };
    for (size_t i = 0; i < HX_COUNT_OF(block->gates); i++) {
        const hx_linear *own = &loaded[HX_LOOP_Q_DOWN + i * (HX_LOOP_K_DOWN - HX_LOOP_Q_DOWN)];
        block->gates[i] = (hx_gate_block){own[0], own[1], own[2]};
    }
    if (block->layer > 0) {
        block->pass = layer[-1].depth.pass;
        block->earlier_conv = hx_bind_conv(loader, layer, layer[-1].depth.stored_last_taps, false);
    }
    bind_end(loader, layer);
}

/* A later visit shares all with the first but its cache, and which layer it follows. */
void hx_bind_later_passes(hx_loader *loader) {
    const hx_hparams *h = &loader->hparams;
    hx_layer *first = &loader->model->layers[h->loop_start];
    const int64_t length = h->loop_end - h->loop_start;
    for (int64_t i = length; i < length * h->passes; i++) {
        hx_layer *layer = &first[i];
        loader->repeats++;
        first[i % length].is_joined |= i % length > 0;
        *layer = first[i % length];
        layer->is_joined = true;
        layer->since_first_visit = i - i % length;
        layer->attention.output.layer = hx_layer_index(loader);
        layer->depth.pass = i / length;
        if (i % length == 0) {
            layer->depth.earlier_conv.taps =
                hx_derive_taps(loader, layer[-1].depth.stored_last_taps, false);
        }
        bind_end(loader, layer);
    }
}

/* ---- Mixing --------------------------------------------------------------------------------- */

/* The embedding stands as group -1. A pass writes other arrays than those that it has messages
 * from. */
static float *sum_of(const hx_pass *pass, int64_t group, int64_t loop_pass) {
    const hx_depth_shape *shape = &pass->model->depth;
    const int64_t in_loop = group - shape->first_looped;
    const bool is_spare = loop_pass % 2 == 1 && in_loop >= 0 && in_loop < shape->looped;
    const int64_t array = 1 + (is_spare ? shape->groups + in_loop : group);
    return pass->activations.depth_sums + array * pass->rows * pass->model->info.width;
}

/* The groups from `first` up to `end`. */
static hx_depth_mix over_groups(const hx_pass *pass, int64_t first, int64_t end,
                                int64_t loop_pass) {
    hx_depth_mix mix = {0};
    for (int64_t group = first; group < end; group++) {
        mix.sources[mix.source_count++] = sum_of(pass, group, loop_pass);
    }
    return mix;
}

/* Where a mix's results go: each is `step` floats after the one before. */
typedef struct destination {
    float *first;
    int64_t count;
    int64_t step;
    int64_t stride;
} destination;

/* The queries are the rows of a weight from `first` on. Its last row serves for any more. */
static hx_depth_mix asking(const hx_pass *pass, hx_depth_mix mix, const hx_weight *queries,
                           int64_t first, destination to) {
    for (; mix.query_count < to.count; mix.query_count++) {
        const int64_t row = hx_min(first + mix.query_count, queries->rows - 1);
        mix.queries[mix.query_count] =
            (const float *)hx_address(pass, queries) + row * queries->columns;
        mix.outputs[mix.query_count] = to.first + mix.query_count * to.step;
    }
    mix.output_stride = to.stride;
    return mix;
}

/* The latest result joins the last source of `running`. */
static void add_and_mix(hx_pass *pass, hx_conv_block conv, bool starts_sum, hx_depth_mix running,
                        hx_depth_mix other) {
    const float *sum = running.sources[--running.source_count];
    hx_profile_mark(pass->profile, "attention over depth", 0);
    HX_RUN(pass, hx_depth_attention,
           {
               .batch = hx_conv_on_batch(pass),
               .result = hx_conv_view(pass, conv, pass->residual, pass->model->info.width),
               .sum = (float *)sum,
               .starts_sum = starts_sum,
               .inputs = running,
               .others = other,
           });
}

/* ---- Blocks' inputs ------------------------------------------------------------------------- */

static destination as_inputs(const hx_pass *pass, int64_t count) {
    const int64_t width = pass->model->info.width;
    return (destination){pass->activations.hidden, count, pass->rows * width, width};
}

/* The first or second half of each gate's pairs. */
static destination as_pairs(const hx_pass *pass, int64_t count, int64_t half) {
    const int64_t width = pass->model->info.width;
    return (destination){pass->activations.qkv + half * width, count, 2 * pass->rows * width,
                         2 * width};
}

static bool has_messages(const hx_depth_block *block) {
    return block->pass > 0 && block->message_queries;
}

static hx_depth_mix messages(const hx_pass *pass, const hx_depth_block *block, int64_t first_gate,
                             int64_t count) {
    const hx_depth_shape *shape = &pass->model->depth;
    if (!has_messages(block)) {
        return (hx_depth_mix){0};
    }
    const hx_depth_mix sums = over_groups(pass, shape->first_looped,
                                          shape->first_looped + shape->looped, block->pass - 1);
    return asking(pass, sums, block->message_queries, first_gate, as_pairs(pass, count, 1));
}

static void run_gates(hx_pass *pass, const hx_gate_block *gates, int64_t count) {
    const destination pairs = as_pairs(pass, count, 0);
    const destination inputs = as_inputs(pass, count);
    hx_gate_messages_args args = {
        .tokens = pass->rows,
        .width = pass->model->info.width,
        .rank = pass->model->depth.gate_rank,
        .norm = hx_norm_view(pass, pass->model->depth.ones),
        .count = count,
        .scratch = pass->activations.attended,
        .exact = pass->exact,
    };
    double bytes = 0;
    for (int64_t i = 0; i < count; i++) {
        args.gates[i] =
            (hx_message_gate){pairs.first + i * pairs.step, hx_linear_view(pass, gates[i].down),
                              hx_linear_view(pass, gates[i].forget),
                              hx_linear_view(pass, gates[i].gain), inputs.first + i * inputs.step};
        bytes += hx_linear_bytes(gates[i].down) + 2 * hx_linear_bytes(gates[i].gain);
    }
    hx_profile_mark(pass->profile, "message gates", bytes);
    HX_RUN(pass, hx_gate_messages, args);
}

static hx_qkv_inputs normalize_embedding(hx_pass *pass) {
    float *embedding = sum_of(pass, -1, 0);
    HX_RUN(pass, hx_add_norm,
           {
               .rows = pass->rows,
               .columns = pass->model->info.width,
               .input = hx_rows(pass->residual),
               .norm = hx_norm_view(pass, pass->model->depth.embedding_norm),
               .output = hx_rows(embedding),
           });
    return (hx_qkv_inputs){{embedding, embedding, embedding}};
}

hx_qkv_inputs hx_attention_inputs(hx_pass *pass, const hx_depth_block *block) {
    const hx_depth_shape *shape = &pass->model->depth;
    if (block->layer == 0) {
        return normalize_embedding(pass);
    }
    const bool is_gated = has_messages(block);
    const destination inputs =
        as_inputs(pass, is_gated ? HX_DEPTH_QUERIES : block->attention_queries->rows);
    const hx_depth_mix sums =
        over_groups(pass, -1, hx_ceil_div(block->layer, shape->group_size), block->pass);
    const hx_depth_mix own = asking(pass, sums, block->attention_queries, 0,
                                    is_gated ? as_pairs(pass, inputs.count, 0) : inputs);
    const hx_depth_mix told = messages(pass, block, 0, inputs.count);
    /* At the start of a later pass, the latest result is the last of the pass before. */
    const bool starts_pass = is_gated && block->layer == shape->first_looped * shape->group_size;
    add_and_mix(pass, block->earlier_conv, false, starts_pass ? told : own,
                starts_pass ? own : told);
    if (is_gated) {
        run_gates(pass, block->gates, inputs.count);
    }
    const int64_t step = inputs.count > 1 ? inputs.step : 0;
    return (hx_qkv_inputs){{inputs.first, inputs.first + step, inputs.first + 2 * step}};
}

float *hx_feed_forward_input(hx_pass *pass, const hx_depth_block *block) {
    const int64_t group_size = pass->model->depth.group_size;
    const bool is_gated = has_messages(block);
    const hx_depth_mix sums = over_groups(pass, -1, block->layer / group_size + 1, block->pass);
    add_and_mix(pass, block->attention_conv, block->layer % group_size == 0,
                asking(pass, sums, block->feed_forward_query, 0,
                       is_gated ? as_pairs(pass, 1, 0) : as_inputs(pass, 1)),
                messages(pass, block, FEED_FORWARD_GATE, 1));
    if (is_gated) {
        run_gates(pass, &block->gates[FEED_FORWARD_GATE], 1);
    }
    return as_inputs(pass, 1).first;
}

void hx_end_depth(hx_pass *pass, const hx_depth_block *block) {
    const hx_depth_shape *shape = &pass->model->depth;
    const hx_depth_mix sums = over_groups(pass, -1, shape->groups, block->pass);
    add_and_mix(pass, block->last_conv, false,
                asking(pass, sums, shape->output_query, 0, as_inputs(pass, 1)), (hx_depth_mix){0});
    pass->residual = as_inputs(pass, 1).first;
}
