/* The self-check's cases. Their sizes reach each family of GPU kernels, and no further, since the
 * reference is slow. */
#include "format/format.h"
#include "kernel/backend.h"
#include "kernel/self_check/probe.h"

enum { WIDTH = 256, HEAD = 128, PAGE = 64, VOCABULARY = 20000, NO_WRAP = INT32_MAX };

static float *inputs(hx_probe *probe, int64_t count) {
    return hx_probe_floats(probe, count, -1, 1);
}

static float *outputs(hx_probe *probe, int64_t count) {
    return hx_probe_results(probe, HX_F32, count);
}

static hx_norm norm_of(hx_probe *probe, int64_t count) {
    return (hx_norm){hx_probe_floats(probe, count, 0.5F, 1.5F), 1e-6F};
}

static hx_weights weights_of(hx_probe *probe, hx_type type, int64_t experts, int64_t rows,
                             int64_t columns) {
    return (hx_weights){hx_probe_values(probe, type, experts * rows * columns), type, .rows = rows};
}

/* Packed, with `tokens` in each batch entry or page. */
static hx_tensor tensor_of(void *data, hx_type type, int64_t tokens, int64_t heads, int64_t size) {
    const int64_t head = hx_type_bytes(type, size);
    return (hx_tensor){data, type, tokens * heads * head, heads * head, head};
}

static int32_t *bounds(hx_probe *probe, int tokens) {
    return hx_probe_series(probe, 2, 0, tokens, NO_WRAP);
}

static int32_t *integer(hx_probe *probe, int value) {
    return hx_probe_series(probe, 1, value, 0, NO_WRAP);
}

/* ---- Matmul and routing --------------------------------------------------------------------- */

static hx_status matmul(hx_probe *probe) {
    enum { ROWS = 40 };
    static const int TOKENS[] = {1, 12, 70};
    hx_matmul_args args = {.size = sizeof args, .columns = WIDTH};
    args.weights[0] = weights_of(probe, probe->type, 1, ROWS, WIDTH);
    args.input_norm = norm_of(probe, WIDTH);
    for (size_t i = 0; i < HX_COUNT_OF(TOKENS); i++) {
        args.tokens = TOKENS[i];
        args.input.data = inputs(probe, args.tokens * WIDTH);
        args.output.data = outputs(probe, args.tokens * ROWS);
        HX_TRY(hx_matmul(probe->queue, &args));
    }
    return HX_OK;
}

/* The widest tiles are taken only when there are enough of them to fill a card. */
static hx_status large_matmul(hx_probe *probe) {
    hx_matmul_args args = {
        .size = sizeof args, .columns = 64, .experts = 5, .tokens = 4096, .top_k = 4};
    args.weights[0] = weights_of(probe, HX_Q4_0, args.experts, 8, args.columns);
    args.input.data = inputs(probe, args.tokens * args.columns);
    args.expert_ids = hx_probe_series(probe, args.tokens * args.top_k, 0, 5, 6);
    args.slot_weights = inputs(probe, args.tokens * args.top_k);
    args.output.data = outputs(probe, args.tokens * args.weights[0].rows);
    return hx_matmul(probe->queue, &args);
}

static hx_status moe(hx_probe *probe) {
    enum { HIDDEN = 64 };
    static const int TOKENS[] = {1, 8, 40};
    hx_moe_args args = {.size = sizeof args, .width = WIDTH, .experts = 8, .top_k = 2};
    args.routed.gate = weights_of(probe, HX_Q4_0, args.experts, HIDDEN, WIDTH);
    args.routed.up = weights_of(probe, HX_Q4_0, args.experts, HIDDEN, WIDTH);
    args.routed.down = weights_of(probe, HX_Q8_0, args.experts, WIDTH, HIDDEN);
    args.router = weights_of(probe, HX_F32, 1, args.experts, WIDTH);
    args.input_norm = norm_of(probe, WIDTH);
    for (size_t i = 0; i < HX_COUNT_OF(TOKENS); i++) {
        args.tokens = TOKENS[i];
        args.input.data = inputs(probe, args.tokens * WIDTH);
        args.expert_ids = hx_probe_integer_results(probe, args.tokens * args.top_k);
        args.slot_weights = outputs(probe, args.tokens * args.top_k);
        args.output.data = outputs(probe, args.tokens * WIDTH);
        HX_TRY(hx_moe(probe->queue, &args));
    }
    return HX_OK;
}

static hx_status route(hx_probe *probe) {
    hx_route_args args = {.size = sizeof args, .tokens = 7, .experts = 160, .top_k = 6};
    args.logits = inputs(probe, args.tokens * args.experts);
    for (args.groups = 1; args.groups <= 8; args.groups += 7) {
        args.groups_used = hx_min(args.groups, 3);
        args.expert_ids = hx_probe_integer_results(probe, args.tokens * args.top_k);
        args.slot_weights = outputs(probe, args.tokens * args.top_k);
        HX_TRY(hx_route(probe->queue, &args));
    }
    return HX_OK;
}

static hx_status slot_blocks(hx_probe *probe) {
    hx_slot_blocks_args args = {
        .size = sizeof args, .slots = 3000, .experts = 9, .block_size = 16, .capacity = 3200};
    args.expert_ids = hx_probe_series(probe, args.slots, 0, 7, 10);
    args.list = hx_probe_integer_results(probe, args.capacity);
    args.block_experts = hx_probe_integer_results(probe, args.capacity / args.block_size);
    args.length = hx_probe_integer_results(probe, 1);
    HX_TRY(hx_group_slots(probe->queue, &args));
    args.expert_ids = hx_probe_integer_results(probe, args.slots);
    return hx_ungroup_slots(probe->queue, &args);
}

/* ---- Attention ------------------------------------------------------------------------------ */

enum { HEADS = 4, KEYS = 150, PAGES = 3 };

/* One sequence's last queries, over pages of one KV head. */
static hx_attention_args attention_of(hx_probe *probe, hx_type type, int queries, int size) {
    hx_attention_args args = {.size = sizeof args,
                              .heads = HEADS,
                              .kv_heads = 1,
                              .key_size = size,
                              .value_size = hx_min(size, 512),
                              .sequences = 1,
                              .max_queries = queries,
                              .total_queries = queries,
                              .max_keys = KEYS,
                              .pages_per_sequence = PAGES,
                              .page_size = PAGE,
                              .causal = true};
    const int64_t rows = (int64_t)queries * HEADS;
    const int64_t cached = (int64_t)PAGES * PAGE * size;
    args.q = tensor_of(hx_probe_floats(probe, rows * size, -4, 4), HX_F32, queries, HEADS, size);
    args.k = tensor_of(hx_probe_values(probe, type, cached), type, PAGE, 1, size);
    args.v = tensor_of(hx_probe_values(probe, type, cached), type, PAGE, 1, size);
    args.output =
        tensor_of(outputs(probe, rows * args.value_size), HX_F32, queries, HEADS, args.value_size);
    args.query_starts = bounds(probe, queries);
    args.key_counts = integer(probe, KEYS);
    args.page_table = hx_probe_series(probe, PAGES, 1, 1, PAGES);
    return args;
}

/* Attention reads what RoPE has stored, so this checks both. */
static hx_status rope_and_attention(hx_probe *probe) {
    for (int tokens = 1; tokens <= 20; tokens += 19) {
        const hx_attention_args args = attention_of(probe, probe->type, tokens, HEAD);
        hx_rope_args rope = {.size = sizeof rope,
                             .q = args.q,
                             .batch = 1,
                             .tokens = tokens,
                             .q_heads = HEADS,
                             .k_heads = 1,
                             .head_size = HEAD,
                             .pairing = HX_ROPE_NEOX,
                             .page_size = PAGE,
                             .k_cache = args.k,
                             .value_size = HEAD,
                             .v_cache = args.v};
        rope.k = tensor_of(inputs(probe, (int64_t)tokens * HEAD), HX_F32, tokens, 1, HEAD);
        rope.v = tensor_of(hx_probe_floats(probe, (int64_t)tokens * HEAD, -4, 4), HX_F32, tokens, 1,
                           HEAD);
        rope.positions = hx_probe_series(probe, tokens, KEYS - tokens, 1, NO_WRAP);
        rope.cache_slots = hx_probe_series(probe, tokens, KEYS - tokens + PAGE, 1, PAGES * PAGE);
        HX_TRY(hx_rope_and_attention(probe->queue, &rope, &args));
    }
    return HX_OK;
}

static hx_status attention_of_other_heads(hx_probe *probe) {
    static const struct {
        int queries, size;
    } SHAPES[] = {{1, 64}, {14, 64}, {1, 256}, {14, 256}, {2, 576}};
    for (size_t i = 0; i < HX_COUNT_OF(SHAPES); i++) {
        hx_attention_args args = attention_of(probe, HX_F16, SHAPES[i].queries, SHAPES[i].size);
        args.window = 100;
        args.sinks = inputs(probe, HEADS);
        HX_TRY(hx_attention(probe->queue, &args));
    }
    return HX_OK;
}

static hx_status biased_attention(hx_probe *probe) {
    enum { QUERIES = 14, EXTENT = 32, STRIDE = HEADS * HX_BIAS_RANK };
    const hx_attention_args args = attention_of(probe, HX_F16, QUERIES, HEAD);
    hx_distance_bias bias = {.stride = STRIDE, .extent = EXTENT};
    bias.weights = hx_probe_floats(probe, (int64_t)QUERIES * STRIDE, -8, 8);
    bias.sinks = inputs(probe, (int64_t)QUERIES * STRIDE);
    bias.profiles = inputs(probe, (int64_t)EXTENT * HX_BIAS_RANK);
    return hx_biased_attention(probe->queue, NULL, &args, &bias);
}

static hx_status attention_merge(hx_probe *probe) {
    hx_attention_merge_args args = {.size = sizeof args, .parts = 9, .rows = 3, .value_size = HEAD};
    args.part_outputs.data = inputs(probe, args.parts * args.rows * HEAD);
    args.part_log_sum_exp = inputs(probe, args.parts * args.rows);
    args.output.data = outputs(probe, args.rows * HEAD);
    args.log_sum_exp = outputs(probe, args.rows);
    return hx_attention_merge(probe->queue, &args);
}

static hx_rope_args rope_of(hx_probe *probe, int tokens, int first_position) {
    hx_rope_args args = {.size = sizeof args,
                         .batch = 1,
                         .tokens = tokens,
                         .q_heads = HEADS,
                         .k_heads = 1,
                         .head_size = HEAD,
                         .pairing = HX_ROPE_NEOX};
    args.q = tensor_of(outputs(probe, args.tokens * HEADS * HEAD), HX_F32, tokens, HEADS, HEAD);
    args.k = tensor_of(outputs(probe, args.tokens * HEAD), HX_F32, tokens, 1, HEAD);
    args.positions = hx_probe_series(probe, tokens, first_position, 1, NO_WRAP);
    args.q_norm = norm_of(probe, HEAD);
    args.k_norm = norm_of(probe, HEAD);
    return args;
}

static hx_status rope(hx_probe *probe) {
    for (int turning = HEAD; turning >= HEAD / 2; turning /= 2) {
        hx_rope_args args = rope_of(probe, 3, 100000);
        args.rotary_dim = turning;
        HX_TRY(hx_rope(probe->queue, &args));
    }
    return HX_OK;
}

static hx_status index_blocks(hx_probe *probe) {
    enum { TOKENS = 2, BLOCK = 4 };
    hx_index_blocks_args args = {.size = sizeof args,
                                 .rope = rope_of(probe, TOKENS, KEYS - TOKENS),
                                 .sequences = 1,
                                 .max_queries = TOKENS,
                                 .max_keys = KEYS,
                                 .pages_per_sequence = PAGES,
                                 .page_stride = hx_index_page_bytes(PAGE, BLOCK, HEAD),
                                 .block_size = BLOCK,
                                 .top_blocks = 3,
                                 .page_step = PAGE / BLOCK};
    args.rope.page_size = PAGE;
    args.query_starts = bounds(probe, TOKENS);
    args.page_table = hx_probe_series(probe, PAGES, 1, 1, PAGES);
    args.cache = hx_probe_results(probe, HX_F16, PAGES * args.page_stride / 2);
    args.block_table = hx_probe_integer_results(probe, TOKENS * (args.top_blocks + 1));
    args.key_counts = hx_probe_integer_results(probe, TOKENS);
    return hx_index_blocks(probe->queue, &args);
}

static hx_status delta_net(hx_probe *probe) {
    enum { COLUMNS = 4 * HEAD };
    hx_delta_net_args args = {.size = sizeof args,
                              .key_heads = 1,
                              .value_heads = 2,
                              .head_size = HEAD,
                              .sequences = 1,
                              .taps = 4};
    args.convolution = inputs(probe, args.taps * COLUMNS);
    args.decay_rates = hx_probe_floats(probe, args.value_heads, -0.2F, -0.1F);
    args.decay_biases = inputs(probe, args.value_heads);
    args.norm = norm_of(probe, HEAD);
    args.states = outputs(probe, hx_delta_net_state_bytes(args.value_heads, HEAD) / 4);
    for (args.max_tokens = 1; args.max_tokens <= 40; args.max_tokens += 39) {
        const int64_t heads = args.max_tokens * args.value_heads;
        args.qkv.data = inputs(probe, args.max_tokens * COLUMNS);
        args.gate.data = inputs(probe, heads * HEAD);
        args.alpha.data = inputs(probe, heads);
        args.beta.data = inputs(probe, heads);
        args.output.data = outputs(probe, heads * HEAD);
        HX_TRY(hx_delta_net(probe->queue, &args));
    }
    return HX_OK;
}

/* ---- Sampling: tiers need not draw alike, so the settings leave one token to draw ----------- */

static hx_status sample_top_p(hx_probe *probe) {
    const float p = 1e-9F;
    hx_sample_top_p_args args = {.size = sizeof args, .rows = 1, .vocabulary = VOCABULARY};
    args.probabilities = hx_probe_floats(probe, VOCABULARY, 0, 2.0F / VOCABULARY);
    args.top_p = hx_probe_copy(probe, &p, sizeof p);
    args.tokens = hx_probe_integer_results(probe, 1);
    return hx_sample_top_p(probe->queue, &args);
}

static hx_status sample_logits(hx_probe *probe) {
    const float min_p = 0.99999F;
    hx_sample_logits_args args = {.size = sizeof args, .rows = 1, .vocabulary = VOCABULARY};
    args.logits = hx_probe_floats(probe, VOCABULARY, -100, 100);
    args.top_k = integer(probe, 40);
    args.min_p = hx_probe_copy(probe, &min_p, sizeof min_p);
    args.tokens = hx_probe_integer_results(probe, 1);
    return hx_sample_logits(probe->queue, &args);
}

static hx_status change_logits(hx_probe *probe) {
    const hx_logit_bias entry = {0, 1, 3};
    hx_bias_logits_args bias = {outputs(probe, VOCABULARY), VOCABULARY, .count = 1};
    bias.biases = hx_probe_copy(probe, &entry, sizeof entry);
    hx_mask_logits_args mask = {outputs(probe, VOCABULARY), VOCABULARY, .count = 1};
    mask.rows = integer(probe, 0);
    mask.masks = (uint32_t *)hx_probe_series(probe, hx_mask_words(VOCABULARY), 0, 7654321, NO_WRAP);
    HX_TRY(hx_bias_logits(probe->queue, &bias));
    return hx_mask_logits(probe->queue, &mask);
}

/* The ids, read as floats, are next to 0, but a wrong one would have the wrong log-probability. */
static hx_status score_logits(hx_probe *probe) {
    const hx_scored_row row = {0, 5, HX_MOST_TOP_TOKENS};
    hx_score_logits_args args = {inputs(probe, WIDTH), WIDTH, .count = 1};
    args.rows = hx_probe_copy(probe, &row, sizeof row);
    args.scores = (hx_row_scores *)outputs(probe, sizeof *args.scores / sizeof(float));
    return hx_score_logits(probe->queue, &args);
}

/* ---- Rows ----------------------------------------------------------------------------------- */

enum { TOKENS = 5, VALUES = TOKENS * WIDTH };

static hx_status gather(hx_probe *probe) {
    hx_gather_args args = {.size = sizeof args, .columns = WIDTH, .count = TOKENS};
    args.table = weights_of(probe, HX_Q6_K, 1, 7, WIDTH);
    args.row_ids = hx_probe_series(probe, TOKENS, 1, 3, 7);
    args.output.data = outputs(probe, VALUES);
    return hx_gather(probe->queue, &args);
}

static hx_status add_norm(hx_probe *probe) {
    hx_add_norm_args args = {.size = sizeof args, .rows = TOKENS, .columns = WIDTH};
    args.input.data = outputs(probe, VALUES);
    args.addend.data = inputs(probe, VALUES);
    args.norm = norm_of(probe, WIDTH);
    args.output = (hx_matrix){hx_probe_results(probe, HX_BF16, VALUES), .type = HX_BF16};
    return hx_add_norm(probe->queue, &args);
}

static hx_status elementwise(hx_probe *probe) {
    hx_elementwise_args args = {.size = sizeof args,
                                .tokens = TOKENS,
                                .head_size = WIDTH,
                                .activation = HX_ACTIVATION_GELU,
                                .hadamard = HEAD};
    args.values = tensor_of(outputs(probe, VALUES), HX_F32, TOKENS, 1, WIDTH);
    args.gates = tensor_of(inputs(probe, VALUES), HX_F32, TOKENS, 1, WIDTH);
    return hx_elementwise(probe->queue, &args);
}

/* ---- The operations of single architectures ------------------------------------------------- */

enum { STREAMS = 2, RANK = 32 };

static hx_status mix_streams(hx_probe *probe) {
    for (int exact = 0; exact < 2; exact++) {
        hx_mix_streams_args args = {.size = sizeof args, .rank = RANK, .exact = exact};
        const int64_t columns = (int64_t)STREAMS * WIDTH;
        args.first = (hx_inject_streams_args){sizeof args.first, TOKENS, STREAMS, WIDTH,
                                              .injection_stride = STREAMS};
        args.first.streams = outputs(probe, TOKENS * columns);
        args.first.result = inputs(probe, VALUES);
        args.first.injection = inputs(probe, (int64_t)TOKENS * STREAMS);
        args.first.norm = (hx_norm){hx_probe_floats(probe, columns, 0.1F, 0.3F), 1e-6F};
        args.first.normalized = inputs(probe, TOKENS * columns);
        args.down[0] = weights_of(probe, HX_F16, 1, RANK, columns);
        args.up = weights_of(probe, HX_F16, 1, columns, RANK);
        args.low = inputs(probe, (int64_t)TOKENS * (RANK + STREAMS));
        args.gates = inputs(probe, TOKENS * columns);
        args.output = outputs(probe, VALUES);
        HX_TRY(hx_mix_streams(probe->queue, &args));
    }
    return HX_OK;
}

static hx_status add_ngrams(hx_probe *probe) {
    const int64_t columns = (int64_t)STREAMS * WIDTH;
    hx_add_ngrams_args args = {sizeof args, TOKENS,        STREAMS,       WIDTH,
                               .taps = 3,   .dilation = 2, .sequences = 1};
    const int64_t state_floats = hx_ngram_history(args.taps, args.dilation) * columns;
    args.streams = outputs(probe, TOKENS * columns);
    args.projected = inputs(probe, TOKENS * (columns + WIDTH));
    args.key_norm = args.query_norm = args.convolution_norm = norm_of(probe, columns);
    args.convolution = inputs(probe, args.taps * columns);
    args.token_starts = bounds(probe, TOKENS);
    args.lengths = integer(probe, KEYS);
    args.states = outputs(probe, state_floats);
    args.state_stride = hx_type_bytes(HX_F32, state_floats);
    args.state_slots = integer(probe, 0);
    return hx_add_ngrams(probe->queue, &args);
}

static hx_conv_batch conv_batch_of(hx_probe *probe) {
    hx_conv_batch batch = {TOKENS, 1, .state_stride = (int64_t)HX_CONV_HISTORY * WIDTH};
    batch.token_starts = bounds(probe, TOKENS);
    batch.positions = hx_probe_series(probe, TOKENS, KEYS, 1, NO_WRAP);
    batch.state_indices = integer(probe, 0);
    return batch;
}

static hx_short_conv conv_of(hx_probe *probe) {
    hx_short_conv conv = {inputs(probe, VALUES), WIDTH, .columns = WIDTH};
    conv.taps = inputs(probe, (int64_t)HX_CONV_TAPS * WIDTH);
    conv.history = outputs(probe, (int64_t)HX_CONV_HISTORY * WIDTH);
    return conv;
}

static hx_status depth_attention(hx_probe *probe) {
    hx_depth_attention_args args = {.size = sizeof args, .batch = conv_batch_of(probe)};
    args.result = conv_of(probe);
    args.sum = outputs(probe, VALUES);
    args.inputs = (hx_depth_mix){.source_count = 1, .query_count = 1, .output_stride = WIDTH};
    args.inputs.sources[0] = inputs(probe, VALUES);
    args.inputs.queries[0] = inputs(probe, WIDTH);
    args.inputs.outputs[0] = outputs(probe, VALUES);
    return hx_depth_attention(probe->queue, &args);
}

static hx_status clip_heads(hx_probe *probe) {
    hx_clip_heads_args args = {sizeof args, conv_batch_of(probe), .stride = WIDTH, .log_from = 1};
    for (int i = 0; i < HX_CLIPPED_PARTS; i++) {
        args.parts[i] = (hx_clipped_part){outputs(probe, VALUES), WIDTH / HEAD, HEAD, .longest = 2};
    }
    args.parts[1].conv = conv_of(probe);
    return hx_clip_heads(probe->queue, &args);
}

static hx_status gate_messages(hx_probe *probe) {
    hx_gate_messages_args args = {sizeof args, TOKENS, WIDTH, RANK, .count = 1};
    hx_message_gate *gate = &args.gates[0];
    args.norm = (hx_norm){hx_probe_floats(probe, WIDTH, 0.01F, 0.03F), 1e-6F};
    args.scratch = inputs(probe, TOKENS * hx_gate_scratch_floats(WIDTH, RANK));
    gate->pairs = inputs(probe, 2 * (int64_t)VALUES);
    gate->down = weights_of(probe, HX_F32, 1, RANK, 2 * (int64_t)WIDTH);
    gate->forget = weights_of(probe, HX_F32, 1, WIDTH, RANK);
    gate->gain = weights_of(probe, HX_F32, 1, WIDTH, RANK);
    for (args.exact = 0; args.exact < 2; args.exact++) {
        gate->output = outputs(probe, VALUES);
        HX_TRY(hx_gate_messages(probe->queue, &args));
    }
    return HX_OK;
}

static bool is_any(hx_type type) {
    (void)type;
    return true;
}

const hx_probe_case hx_probe_cases[] = {
    {"gather", gather, NULL},
    {"add and norm", add_norm, NULL},
    {"elementwise", elementwise, NULL},
    {"routing", route, NULL},
    {"slot blocks", slot_blocks, NULL},
    {"matmul", matmul, is_any},
    {"large matmul", large_matmul, NULL},
    {"mixture of experts", moe, NULL},
    {"RoPE", rope, NULL},
    {"attention merge", attention_merge, NULL},
    {"attention", rope_and_attention, hx_type_is_cacheable},
    {"attention, other heads", attention_of_other_heads, NULL},
    {"attention, biased", biased_attention, NULL},
    {"indexer", index_blocks, NULL},
    {"Gated DeltaNet", delta_net, NULL},
    {"top-p", sample_top_p, NULL},
    {"sampling from logits", sample_logits, NULL},
    {"logit biases and masks", change_logits, NULL},
    {"log-probabilities", score_logits, NULL},
    {"residual streams", mix_streams, NULL},
    {"n-gram embeddings", add_ngrams, NULL},
    {"depth attention", depth_attention, NULL},
    {"clipped heads", clip_heads, NULL},
    {"message gates", gate_messages, NULL},
    {0},
};
