/* Whole layers in one megakernel, where results pass through mailboxes and only the last of each
 * buffer reaches memory. The other cases check each operation there by itself, so the same
 * operations with a launch for each must leave the same bits. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "data.h"
#include "format/format.h"
#include "kernel/backend.h"
#include "kernel/shapes.h"
#include "session.h"

enum { LAYERS = 4, WIDTH = 512, HEADS = 4, SIZE = 128, EXPERTS = 16, TOP_K = 4, HIDDEN = 256 };
enum { TOKENS = HX_MOST_FUSED_TOKENS, PAGE_SIZE = 64, PAGES = 4, ROW_BYTES = WIDTH / 256 * 144 };
enum {
    GATED_ROW = 2 * HEADS * SIZE + 2 * SIZE,
    DELTA_ROW = 2 * SIZE + 2 * HEADS * SIZE + 2 * HEADS
};
enum { STATE_FLOATS = HEADS * SIZE * (SIZE + 9), OPERATIONS = LAYERS / 2 * (8 + 7) };

typedef struct results {
    char workspace[1 << 22];
    float residual[TOKENS][WIDTH];
    float projected[TOKENS * DELTA_ROW]; /* the two kinds of layer space its rows differently */
    float attended[TOKENS][HEADS * SIZE];
    int32_t ids[TOKENS][TOP_K];
    float slot_weights[TOKENS][TOP_K];
    hx_half caches[LAYERS][2][TOKENS * PAGES][PAGE_SIZE][SIZE];
    float states[LAYERS][TOKENS][STATE_FLOATS];
} results;

typedef struct memory {
    results written;
    char weights[3 * EXPERTS * HIDDEN][ROW_BYTES];
    float floats[EXPERTS * WIDTH];
    float decay_rates[HEADS];
    int32_t starts[TOKENS + 1], lengths[TOKENS], positions[TOKENS], slots[TOKENS];
    int32_t pages[TOKENS][PAGES];
} memory;

typedef struct step {
    hx_queue *queue;
    memory *device;
    int32_t sequences, tokens; /* the first sequence has those that are left over */
    bool apart;
} step;

static void fill(memory *host, const step *shape) {
    hx_dice dice = {(uint64_t)shape->tokens};
    results *written = &host->written;
    hx_fill_weights(&dice, HX_Q4_K, host->weights, HX_COUNT_OF(host->weights) * WIDTH, 0.05);
    hx_fill_normal(&dice, HX_F32, host->floats, HX_COUNT_OF(host->floats), 0.5);
    hx_fill_normal(&dice, HX_F32, written->residual, TOKENS * WIDTH, 1);
    hx_fill_normal(&dice, HX_F16, written->caches, sizeof written->caches / sizeof(hx_half), 1);
    hx_fill_normal(&dice, HX_F32, written->states, sizeof written->states / sizeof(float), 0.1);
    hx_fill_shuffled(&dice, &host->pages[0][0], TOKENS * PAGES);
    for (int head = 0; head < HEADS; head++) {
        host->decay_rates[head] = -0.1F;
    }
    for (int32_t i = 0; i < shape->sequences; i++) {
        host->starts[i + 1] = shape->tokens - shape->sequences + i + 1;
        host->lengths[i] = PAGES * PAGE_SIZE - 30 * i;
        for (int32_t token = host->starts[i]; token < host->starts[i + 1]; token++) {
            const int32_t key = host->positions[token] =
                host->lengths[i] - host->starts[i + 1] + token;
            host->slots[token] = host->pages[i][key / PAGE_SIZE] * PAGE_SIZE + key % PAGE_SIZE;
        }
    }
}

static hx_status pause_if_apart(const step *run) {
    return run->apart ? hx_queue_wait(run->queue) : HX_OK;
}

static hx_status project(const step *run, int layer, int64_t rows) {
    const hx_matmul_args args = {
        .size = sizeof args,
        .weights = {{run->device->weights[layer], HX_Q4_K, rows}},
        .columns = WIDTH,
        .tokens = run->tokens,
        .input = {run->device->written.residual},
        .input_norm = {run->device->floats, 1e-6F},
        .output = {run->device->written.projected},
    };
    HX_TRY(hx_matmul(run->queue, &args));
    return pause_if_apart(run);
}

static hx_tensor heads_at(float *first, int64_t token_floats, int64_t head_floats) {
    return (hx_tensor){
        .data = first, .token_stride = token_floats * 4, .head_stride = head_floats * 4};
}

static hx_tensor cache_of(const step *run, int layer, int which) {
    return (hx_tensor){.data = run->device->written.caches[layer][which],
                       .type = HX_F16,
                       .batch_stride = PAGE_SIZE * SIZE * 2,
                       .token_stride = SIZE * 2};
}

static hx_status attend(const step *run, int layer) {
    memory *device = run->device;
    float *row = device->written.projected;
    const hx_rope_args rope = {
        .size = sizeof rope,
        .q = heads_at(row, GATED_ROW, 2 * SIZE),
        .k = heads_at(row + 2 * HEADS * SIZE, GATED_ROW, SIZE),
        .v = heads_at(row + 2 * HEADS * SIZE + SIZE, GATED_ROW, SIZE),
        .batch = 1,
        .tokens = run->tokens,
        .q_heads = HEADS,
        .k_heads = 1,
        .head_size = SIZE,
        .value_size = SIZE,
        .positions = device->positions,
        .base = 1000 * (layer + 1),
        .cache_slots = device->slots,
        .page_size = PAGE_SIZE,
        .k_cache = cache_of(run, layer, 0),
        .v_cache = cache_of(run, layer, 1),
    };
    const hx_attention_args attention = {
        .size = sizeof attention,
        .q = rope.q,
        .k = rope.k_cache,
        .v = rope.v_cache,
        .output = heads_at(device->written.attended[0], HEADS * SIZE, SIZE),
        .heads = HEADS,
        .kv_heads = 1,
        .key_size = SIZE,
        .value_size = SIZE,
        .sequences = run->sequences,
        .max_queries = run->tokens - run->sequences + 1,
        .max_keys = PAGES * PAGE_SIZE,
        .query_starts = device->starts,
        .total_queries = run->tokens,
        .key_counts = device->lengths,
        .page_table = device->pages[0],
        .pages_per_sequence = PAGES,
        .page_size = PAGE_SIZE,
        .causal = true,
    };
    const hx_elementwise_args gating = {
        .size = sizeof gating,
        .tokens = run->tokens,
        .heads = HEADS,
        .head_size = SIZE,
        .values = attention.output,
        .activation = HX_ACTIVATION_SIGMOID,
        .gates = heads_at(row + SIZE, GATED_ROW, 2 * SIZE),
    };
    HX_TRY(project(run, layer, GATED_ROW));
    HX_TRY(hx_rope_and_attention(run->queue, &rope, &attention));
    HX_TRY(pause_if_apart(run));
    return hx_elementwise(run->queue, &gating);
}

static hx_status recur(const step *run, int layer) {
    memory *device = run->device;
    float *gate = device->written.projected + 2 * SIZE + HEADS * SIZE;
    const hx_delta_net_args args = {
        .size = sizeof args,
        .key_heads = 1,
        .value_heads = HEADS,
        .head_size = SIZE,
        .sequences = run->sequences,
        .max_tokens = run->tokens - run->sequences + 1,
        .token_starts = device->starts,
        .total_tokens = run->tokens,
        .qkv = {device->written.projected, HX_F32, DELTA_ROW * 4},
        .gate = {gate, HX_F32, DELTA_ROW * 4},
        .alpha = {gate + HEADS * SIZE, HX_F32, DELTA_ROW * 4},
        .beta = {gate + HEADS * SIZE + HEADS, HX_F32, DELTA_ROW * 4},
        .output = {device->written.attended},
        .convolution = device->floats,
        .taps = 4,
        .decay_rates = device->decay_rates,
        .decay_biases = device->floats,
        .states = device->written.states[layer],
    };
    HX_TRY(project(run, layer, DELTA_ROW));
    return hx_delta_net(run->queue, &args);
}

static hx_status finish_layer(const step *run, int layer) {
    memory *device = run->device;
    const hx_matmul_args output = {
        .size = sizeof output,
        .weights = {{device->weights[100 + layer], HX_Q4_K, WIDTH}},
        .columns = HEADS * SIZE,
        .tokens = run->tokens,
        .input = {device->written.attended},
        .output = {device->written.residual},
        .accumulate = true,
    };
    const hx_moe_args experts = {
        .size = sizeof experts,
        .tokens = run->tokens,
        .width = WIDTH,
        .input = output.output,
        .input_norm = {device->floats, 1e-6F},
        .router = {device->floats, HX_F32, EXPERTS},
        .routed = {{device->weights[0], HX_Q4_K, HIDDEN},
                   {device->weights[EXPERTS * HIDDEN], HX_Q4_K, HIDDEN},
                   {device->weights[2 * EXPERTS * HIDDEN], HX_Q4_K, WIDTH}},
        .experts = EXPERTS,
        .top_k = TOP_K,
        .expert_ids = device->written.ids[0],
        .slot_weights = device->written.slot_weights[0],
        .output = output.output,
        .accumulate = true,
    };
    HX_TRY(pause_if_apart(run));
    HX_TRY(hx_matmul(run->queue, &output));
    HX_TRY(pause_if_apart(run));
    HX_TRY(hx_moe(run->queue, &experts));
    return pause_if_apart(run);
}

static hx_status run_layers(const step *run, const memory *host, results *written) {
    HX_TRY(hx_copy(run->queue, run->device, host, sizeof *host));
    HX_TRY(hx_begin_fusing(run->queue, run->apart ? 1 : HX_LEAST_WORTH_FUSING));
    hx_status status = HX_OK;
    for (int layer = 0; layer < LAYERS && status == HX_OK; layer++) {
        status = (layer % 2 ? attend : recur)(run, layer);
        status = status == HX_OK ? finish_layer(run, layer) : status;
    }
    HX_TRY(hx_end_fusing(run->queue));
    HX_TRY(status);
    HX_TRY(hx_copy(run->queue, written, &run->device->written, sizeof *written));
    return hx_queue_wait(run->queue);
}

static hx_status compare_runs(step run, const memory *host, results written[2]) {
    results *on_device = &run.device->written;
    const bool fuses = run.queue->backend->device->begin_fusing != NULL;
    const int64_t before = hx_fused_operations(run.queue);
    HX_TRY(hx_queue_set_workspace(run.queue, on_device->workspace, sizeof on_device->workspace));
    HX_TRY(run_layers(&run, host, &written[0]));
    if (hx_fused_operations(run.queue) - before != (fuses ? OPERATIONS : 0)) {
        hx_complain("not all operations were fused");
    }
    run.apart = true;
    HX_TRY(run_layers(&run, host, &written[1]));
    for (size_t byte = 0; byte < sizeof *written; byte++) {
        if (((const char *)&written[0])[byte] != ((const char *)&written[1])[byte]) {
            hx_complain("byte %zu differs when each operation has a launch of its own", byte);
            break;
        }
    }
    const float last = written[0].residual[run.tokens - 1][WIDTH - 1];
    if (!isfinite(last) || last == host->written.residual[run.tokens - 1][WIDTH - 1]) {
        hx_complain("the layers left %g in the residual", last);
    }
    return HX_OK;
}

static void try_step(const hx_session *session, step run) {
    char name[64];
    snprintf(name, sizeof name, "moe/fused-layers/%d-in-%d", run.tokens, run.sequences);
    if (!hx_options_match(session->options, name) || !hx_tally_next_case(name)) {
        return;
    }
    memory *host = hx_must_allocate(sizeof *host);
    results *written = hx_must_allocate(2 * sizeof *written);
    fill(host, &run);
    for (int i = 0; i < session->tier_count; i++) {
        void *device = NULL;
        run.queue = session->tiers[i].queues[0];
        hx_tally_enter(run.queue);
        hx_status status = hx_alloc(run.queue, sizeof *host, &device);
        run.device = device;
        status = status == HX_OK ? compare_runs(run, host, written) : status;
        if (status != HX_OK) {
            hx_complain("%s", hx_last_error());
        }
        hx_tally_verdict();
        hx_free(run.queue, device);
    }
    free(written);
    free(host);
}

void hx_check_fused_layers(const hx_session *session) {
    static const step STEPS[] = {{.sequences = 1, .tokens = 1},
                                 {.sequences = 1, .tokens = 4},
                                 {.sequences = 3, .tokens = 5},
                                 {.sequences = 8, .tokens = 8}};
    for (size_t i = 0; session->device == HX_DEVICE_CUDA && i < HX_COUNT_OF(STEPS); i++) {
        try_step(session, STEPS[i]);
    }
}
