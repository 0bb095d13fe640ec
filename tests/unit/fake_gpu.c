#include "fake_gpu.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <cmocka.h>

#include "fake_streams.h"

enum { MAX_QUEUES = 4, MAX_BLOCKS = 64, POLLS_FOR_A_COPY = 3, REFERENCE_WORKSPACE = 16 << 20 };

struct hx_graph {
    fake_stream recorded;
};

typedef struct block {
    char *memory;
    size_t bytes;
    bool staging;
    int serial;
    int card;
} block;

/* A queue that a test has opened, with its side queue's stream. */
typedef struct lane {
    hx_queue *queue;
    fake_stream main;
    fake_stream side;
    const char *pinned_memory;
    char *pinned_view;
    size_t pinned_bytes;
} lane;

fake_gpu_state fake_gpu;
static hx_queue *reference;
static lane lanes[MAX_QUEUES];
static bool has_failed;
static hx_graph *capture;
static block blocks[MAX_BLOCKS];

static lane *lane_of(const hx_queue *queue) {
    return &lanes[((const char *)queue->state - (const char *)lanes) / sizeof(lane)];
}

static bool is_main(const hx_queue *queue) {
    return queue == lane_of(queue)->queue;
}

/* ---- Memory --------------------------------------------------------------------------------- */

static block *block_at(const void *address) {
    for (block *b = blocks; b < blocks + MAX_BLOCKS; b++) {
        if ((uintptr_t)address - (uintptr_t)b->memory < b->bytes) {
            return b;
        }
    }
    return NULL;
}

static bool is_on_device(const void *address) {
    return block_at(address) && !block_at(address)->staging;
}

static bool is_on_card(const hx_queue *queue, const void *address) {
    return is_on_device(address) && block_at(address)->card == queue->traits.index;
}

static hx_status report_memory(const hx_queue *queue, uint64_t *total, uint64_t *available) {
    *total = *available = queue->traits.index == 0 ? fake_gpu.capacity : fake_gpu.other_capacity;
    for (const block *b = blocks; b < blocks + MAX_BLOCKS; b++) {
        *available -= is_on_card(queue, b->memory) ? b->bytes : 0;
    }
    return HX_OK;
}

static hx_status take_block(hx_queue *queue, size_t bytes, bool staging, void **memory) {
    static int serial;
    assert_null(capture);
    uint64_t total = 0;
    uint64_t available = 0;
    report_memory(queue, &total, &available);
    if (!staging && total - available + bytes > total) {
        return HX_FAIL(HX_ERROR_MEMORY, "the fake GPU is full");
    }
    block *b = blocks;
    while (b->memory) {
        assert_true(++b < blocks + MAX_BLOCKS);
    }
    HX_TRY(hx_alloc(reference, bytes, memory));
    *b = (block){memset(*memory, 0xff, bytes), bytes, staging, ++serial, queue->traits.index};
    fake_gpu.used += staging ? 0 : bytes;
    fake_gpu.most_used = (size_t)hx_max((int64_t)fake_gpu.most_used, (int64_t)fake_gpu.used);
    return HX_OK;
}

static hx_status alloc_device(hx_queue *queue, size_t bytes, void **memory) {
    return take_block(queue, bytes, false, memory);
}

static hx_status alloc_pinned(hx_queue *queue, size_t bytes, void **memory) {
    return take_block(queue, bytes, true, memory);
}

static void free_block(hx_queue *queue, void *memory) {
    lane *own = lane_of(queue);
    block *b = block_at(memory);
    assert_true(fake_stream_run(&own->main, own->main.end));
    assert_true(fake_stream_run(&own->side, own->side.end));
    fake_gpu.used -= b->staging ? 0 : b->bytes;
    *b = (block){0};
    hx_free(reference, memory);
}

/* As under WSL2, kernels have another address for it: here that of nothing. */
static hx_status pin(hx_queue *queue, void *memory, size_t bytes, void **on_device) {
    lane *own = lane_of(queue);
    assert_int_equal((uintptr_t)memory % 4096 + own->pinned_bytes, 0);
    own->pinned_memory = memory;
    own->pinned_bytes = bytes;
    fake_gpu.pinned += bytes;
    *on_device = own->pinned_view =
        mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_true(own->pinned_view != MAP_FAILED);
    return HX_OK;
}

static void unpin(hx_queue *queue, void *memory) {
    (void)memory;
    lane *own = lane_of(queue);
    assert_int_equal(own->side.next, own->side.end);
    munmap(own->pinned_view, own->pinned_bytes);
    fake_gpu.pinned -= own->pinned_bytes;
    own->pinned_bytes = 0;
}

/* ---- Streams and graphs --------------------------------------------------------------------- */

static int workspace_of(const hx_queue *queue) {
    return queue->workspace.base ? block_at(queue->workspace.base)->serial : 0;
}

static hx_status enqueue(hx_queue *queue, fake_task *t, size_t workspace) {
    hx_arena taken = queue->workspace;
    hx_arena_take(&taken, workspace);
    HX_TRY(hx_queue_claim(queue, &taken));
    t->workspace = workspace > 0 ? workspace_of(queue) : 0;
    fake_gpu.operations += !capture;
    t->queue = queue;
    assert_true(!capture || is_main(queue));
    fake_stream_append(capture ? &capture->recorded : queue->state, t);
    lane *own = lane_of(queue);
    own->main.eager = fake_gpu.eager_side ? &own->side : NULL;
    if (fake_gpu.eager_side) {
        fake_stream_run_freely(&own->side);
    }
    return HX_OK;
}

static void clear_streams(lane *own) {
    fake_stream_clear(&own->main);
    fake_stream_clear(&own->side);
}

static hx_status report_failure(const hx_queue *queue) {
    if (!has_failed) {
        return HX_OK;
    }
    clear_streams(lane_of(queue));
    return HX_FAIL(HX_ERROR_DEVICE, "the fake GPU failed");
}

static hx_status wait_for(hx_queue *queue) {
    fake_stream *stream = queue->state;
    assert_null(capture);
    fake_gpu.waits += is_main(queue);
    assert_true(fake_stream_run(stream, stream->end) || has_failed);
    return report_failure(queue);
}

static hx_status look_at(hx_queue *queue, bool *is_idle) {
    static int side_polls;
    fake_stream *stream = queue->state;
    if (is_main(queue) || ++side_polls % POLLS_FOR_A_COPY == 0) {
        fake_stream_run(stream, stream->end);
    }
    *is_idle = stream->next == stream->end;
    return report_failure(queue);
}

static hx_status follow(hx_queue *queue, hx_queue *other) {
    fake_stream *stream = other->state;
    return enqueue(queue, &(fake_task){.after = {stream, stream->end}}, 0);
}

static hx_status open_side(const hx_queue *queue, hx_queue **side) {
    *side = malloc(sizeof **side);
    if (*side) {
        **side = (hx_queue){queue->backend, &lane_of(queue)->side, .device = queue->device,
                            .traits = queue->traits};
    }
    return *side ? HX_OK : HX_ERROR_MEMORY;
}

static hx_status begin_graph(hx_queue *queue) {
    (void)queue;
    assert_null(capture);
    capture = calloc(1, sizeof *capture);
    return capture ? HX_OK : HX_ERROR_MEMORY;
}

static hx_status end_graph(hx_queue *queue, hx_graph **graph) {
    (void)queue;
    *graph = capture;
    capture = NULL;
    fake_gpu.captures++;
    fake_gpu.live_graphs++;
    return HX_OK;
}

static hx_status launch_graph(hx_queue *queue, hx_graph *graph) {
    fake_stream *stream = queue->state;
    fake_gpu.launches++;
    for (int64_t i = 0; i < graph->recorded.end; i++) {
        fake_stream_append(stream, &graph->recorded.tasks[i]);
    }
    if (fake_gpu.launches_block) {
        assert_true(fake_stream_run(stream, stream->end));
    }
    return HX_OK;
}

static void free_graph(hx_graph *graph) {
    fake_gpu.live_graphs--;
    fake_stream_clear(&graph->recorded);
    free(graph);
}

/* ---- Operations ----------------------------------------------------------------------------- */

static bool run_copy(const fake_task *t) {
    memcpy(t->copy.target, t->copy.source, t->copy.bytes);
    return true;
}

static hx_status enqueue_copy(hx_queue *queue, void *target, const void *source, size_t bytes) {
    assert_true(is_on_device(target) || is_on_device(source));
    assert_true(!capture || (block_at(target) && block_at(source)));
    fake_gpu.pcie_bytes += capture || is_on_device(target) == is_on_device(source) ? 0 : bytes;
    fake_gpu.side_bytes += is_main(queue) ? 0 : bytes;
    return enqueue(queue, &(fake_task){run_copy, .copy = {target, source, bytes}}, 0);
}

#define EXPECT_ON_DEVICE(queue, ...)                                                               \
    const void *const addresses[] = {__VA_ARGS__};                                                 \
    for (size_t i = 0; i < HX_COUNT_OF(addresses); i++) {                                          \
        assert_true((queue)->measured || !addresses[i] || is_on_card(queue, addresses[i]));        \
    }

static bool has_run(const fake_task *t, hx_status status) {
    assert_true(t->workspace == 0 || t->workspace == workspace_of(t->queue));
    assert_int_equal(status, HX_OK);
    return true;
}

static bool run_attention(const fake_task *t) {
    const hx_distance_bias *bias = t->attention.bias.weights ? &t->attention.bias : NULL;
    return has_run(t, hx_biased_attention(reference, NULL, &t->attention.args, bias));
}

static hx_status enqueue_attention(hx_queue *queue, const hx_attention_args *args,
                                   const hx_distance_bias *bias) {
    fake_task task = {run_attention, .attention = {*args, bias ? *bias : (hx_distance_bias){0}}};
    EXPECT_ON_DEVICE(queue, args->q.data, args->k.data, args->v.data, args->output.data,
                     args->query_starts, args->key_counts, args->page_table,
                     task.attention.bias.weights, task.attention.bias.profiles)
    return fake_gpu.fail_attention && !queue->measured
               ? HX_FAIL(HX_ERROR_DEVICE, "the fake GPU failed")
               : enqueue(queue, &task, 1);
}

static hx_status hx_blend(hx_queue *queue, const hx_blend_args *args) {
    return queue->backend->blend(queue, args);
}

#define OPERATION(name, status, bytes, ...)                                                        \
    static bool run_##name(const fake_task *t) {                                                   \
        return has_run(t, hx_##name(reference, &t->name));                                         \
    }                                                                                              \
    static hx_status enqueue_##name(hx_queue *queue, const hx_##name##_args *args) {               \
        EXPECT_ON_DEVICE(queue, __VA_ARGS__)                                                       \
        HX_TRY(status);                                                                            \
        return enqueue(queue, &(fake_task){run_##name, .name = *args}, bytes);                     \
    }

OPERATION(matmul, HX_OK, 1, args->weights[0].data, args->weights[1].data, args->weights[2].data,
          args->input.data, args->input_norm.weight, args->expert_ids, args->slot_weights,
          args->expert_map, args->weights[0].bias, args->output.data)
OPERATION(sample_logits, HX_OK, 1, args->logits, args->temperature, args->top_k, args->top_p,
          args->min_p, args->random.row_seeds, args->random.row_offsets, args->tokens)
OPERATION(route, HX_OK, 0, args->logits, args->expert_ids, args->slot_weights)
OPERATION(rope, HX_OK, 0, args->q.data, args->positions, args->q_norm.weight, args->k_norm.weight,
          args->cache_slots, args->k_cache.data, args->v_cache.data)
OPERATION(depth_attention, HX_OK, 0, args->batch.state_indices, args->result.input,
          args->result.taps, args->result.history, args->sum, args->inputs.queries[0])
OPERATION(clip_heads, HX_OK, 0, args->batch.positions, args->parts[0].values,
          args->parts[0].weights)
OPERATION(blend, HX_OK, 0, args->pairs, args->drives, args->output)
OPERATION(gather, HX_OK, 0, args->table.data, args->row_ids, args->output.data)
OPERATION(add_norm, HX_OK, 0, args->input.data, args->addend.data, args->addend_norm.weight)
OPERATION(bias_logits, HX_OK, 0, args->logits, args->biases)
OPERATION(mask_logits, HX_OK, 0, args->logits, args->rows, args->masks)
OPERATION(score_logits, HX_OK, 0, args->logits, args->rows, args->sampled, args->scores)
OPERATION(elementwise, HX_OK, 0, args->values.data, args->gates.data)
OPERATION(delta_net, HX_OK, 1, args->qkv.data, args->convolution, args->states, args->state_slots,
          args->lengths, args->token_starts, args->checkpoint_slots)
OPERATION(index_blocks, HX_OK, 1, args->rope.q.data, args->page_table, args->cache,
          args->block_table, args->key_counts)
OPERATION(inject_streams, HX_OK, 0, args->streams, args->result, args->injection, args->norm.weight)
OPERATION(blend_streams, HX_OK, 0, args->normalized, args->gates, args->output, args->cleared)
OPERATION(add_ngrams, HX_OK, 0, args->projected, args->convolution, args->states, args->state_slots)

static void plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena) {
    (void)queue;
    const bool is_hungry = plan->args.tokens == FAKE_GPU_HUNGRY_TOKENS && !fake_gpu.is_frugal;
    hx_arena_take(arena, is_hungry ? FAKE_GPU_HUNGRY_BYTES : 1);
}

/* The reference gets the arguments as a caller gives them, without that default filled in. */
static hx_status enqueue_planned_matmul(hx_queue *queue, const hx_matmul_plan *plan) {
    hx_matmul_args given = plan->args;
    fake_gpu.overlaps += plan->overlaps;
    given.local_experts = given.expert_map ? given.local_experts : 0;
    return enqueue_matmul(queue, &given);
}

/* ---- Hand-offs ------------------------------------------------------------------------------ */

static bool picks_absent_expert(const hx_handoff *h, int64_t token) {
    bool absent = false;
    for (int64_t pair = token * h->top_k; pair < (token + 1) * h->top_k; pair++) {
        absent |= h->expert_map[h->expert_ids[pair]] < 0;
    }
    return absent;
}

static bool run_post(const fake_task *t) {
    const hx_handoff *h = &t->handoff;
    has_failed |= fake_gpu.posts_to_live > 0 && --fake_gpu.posts_to_live == 0;
    for (int64_t token = 0; !has_failed && token < h->tokens; token++) {
        const int64_t pair = token * h->top_k;
        const int64_t row = token * h->hidden_size;
        memcpy(h->buffers.expert_ids + pair, h->expert_ids + pair, sizeof(int32_t) * h->top_k);
        if (picks_absent_expert(h, token)) {
            memcpy(h->buffers.slot_weights + pair, h->slot_weights + pair,
                   sizeof(float) * h->top_k);
            memcpy(h->buffers.inputs + row, h->input + row, sizeof(float) * h->hidden_size);
            if (h->kept_input) {
                memcpy(h->kept_input + row, h->input + row, sizeof(float) * h->hidden_size);
            }
        }
        h->buffers.posted[token] = h->turn;
    }
    if (fake_gpu.on_post) {
        fake_gpu.on_post();
    }
    return !has_failed;
}

static bool has_answer(const hx_handoff *h) {
    hx_answer *answer = h->buffers.answer;
    for (int64_t token = 0; token < h->tokens; token++) {
        if (picks_absent_expert(h, token) && answer->turn < h->turn) {
            if (answer->turn == HX_TURN_NOT_LISTENING) {
                answer->gave_up = HX_GAVE_UP_ON_LAUNCH;
            } else if (fake_gpu.answer_delay > h->patience) {
                answer->gave_up = HX_GAVE_UP_ON_ANSWER;
            }
            if (!answer->gave_up) {
                return false;
            }
        }
    }
    return true;
}

static bool run_receive_ids(const fake_task *t) {
    const hx_handoff *h = &t->handoff;
    if (!has_answer(h)) {
        return false;
    }
    for (int32_t pair = 0; pair < h->tokens * h->top_k; pair++) {
        const bool is_needed = picks_absent_expert(h, pair / h->top_k);
        h->fetched_ids[pair] = is_needed ? h->buffers.fetched_ids[pair] : -1;
        fake_gpu.fetched += h->fetched_ids[pair] >= 0;
    }
    return true;
}

static bool run_collect(const fake_task *t) {
    const hx_handoff *h = &t->handoff;
    if (!has_answer(h)) {
        return false;
    }
    for (int64_t i = 0; i < (int64_t)h->tokens * h->hidden_size; i++) {
        const float result = picks_absent_expert(h, i / h->hidden_size) ? h->buffers.results[i] : 0;
        h->output[i] = (h->output_is_unset ? 0 : h->output[i]) + result;
    }
    return true;
}

static bool run_fetch(const fake_task *t) {
    const hx_fetch *f = &t->fetch;
    const lane *own = lane_of(t->queue);
    for (int32_t pair = 0, slot = 0; pair < f->pairs; pair++) {
        const int32_t expert = slot < f->room ? f->expert_ids[pair] : -1;
        f->slots[pair] = expert < 0 ? -1 : slot++;
        for (int i = 0; expert >= 0 && i < f->parts; i++) {
            const char *source =
                own->pinned_memory + ((const char *)f->sources[i] - own->pinned_view);
            memcpy((char *)f->targets[i] + f->slots[pair] * f->bytes[i],
                   source + expert * f->bytes[i], (size_t)f->bytes[i]);
        }
    }
    return true;
}

static hx_status enqueue_fetch(hx_queue *queue, const hx_fetch *fetch) {
    const lane *own = lane_of(queue);
    assert_true((uintptr_t)fetch->sources[0] - (uintptr_t)own->pinned_view < own->pinned_bytes);
    return enqueue(queue, &(fake_task){run_fetch, .fetch = *fetch}, 0);
}

static hx_status enqueue_post(hx_queue *queue, const hx_handoff *handoff) {
    assert_true(block_at(handoff->buffers.inputs) && is_on_device(handoff->expert_map));
    return enqueue(queue, &(fake_task){run_post, .handoff = *handoff}, 0);
}

static hx_status enqueue_receive_ids(hx_queue *queue, const hx_handoff *handoff) {
    return enqueue(queue, &(fake_task){run_receive_ids, .handoff = *handoff}, 0);
}

static hx_status enqueue_collect(hx_queue *queue, const hx_handoff *handoff) {
    return enqueue(queue, &(fake_task){run_collect, .handoff = *handoff}, 0);
}

/* ---- Life ----------------------------------------------------------------------------------- */

static void check_nothing_is_left(hx_queue *queue) {
    if (!is_main(queue)) {
        return;
    }
    clear_streams(lane_of(queue));
    lane_of(queue)->queue = NULL;
    if (lane_of(queue) != lanes) {
        return;
    }
    assert_int_equal(fake_gpu.pinned, 0);
    assert_int_equal(fake_gpu.live_graphs, 0);
    for (int i = 0; i < MAX_BLOCKS; i++) {
        assert_null(blocks[i].memory);
    }
    hx_queue_destroy(reference);
}

static hx_queue *open_lane(const hx_backend *backend, int card) {
    lane *own = lanes;
    while (own->queue) {
        assert_true(++own < lanes + MAX_QUEUES);
    }
    own->queue = malloc(sizeof *own->queue);
    if (own->queue) {
        *own->queue = (hx_queue){backend, &own->main, .device = HX_DEVICE_CUDA, .name = "Fake",
                                 .traits.index = card};
    }
    return own->queue;
}

hx_queue *fake_gpu_add_queue(int card) {
    return open_lane(lanes->queue->backend, card);
}

bool fake_gpu_is_busy(const hx_queue *queue) {
    return lane_of(queue)->main.next < lane_of(queue)->main.end;
}

hx_queue *fake_gpu_create(void) {
    return fake_gpu_create_on("reference");
}

hx_queue *fake_gpu_create_on(const char *tier) {
    static const hx_device_functions DEVICE = {
        .alloc = alloc_device,
        .free = free_block,
        .alloc_pinned = alloc_pinned,
        .free_pinned = free_block,
        .copy = enqueue_copy,
        .wait = wait_for,
        .memory = report_memory,
        .begin_graph = begin_graph,
        .end_graph = end_graph,
        .launch_graph = launch_graph,
        .free_graph = free_graph,
        .open_side = open_side,
        .follow = follow,
        .poll = look_at,
        .pin = pin,
        .unpin = unpin,
    };
    static const hx_backend BACKEND = {
        .device = &DEVICE,
        .close = check_nothing_is_left,
        .plan_matmul = plan_matmul,
        .run_matmul = enqueue_planned_matmul,
        .attention = enqueue_attention,
        .sample_logits = enqueue_sample_logits,
        .route = enqueue_route,
        .rope = enqueue_rope,
        .depth_attention = enqueue_depth_attention,
        .clip_heads = enqueue_clip_heads,
        .blend = enqueue_blend,
        .gather = enqueue_gather,
        .add_norm = enqueue_add_norm,
        .elementwise = enqueue_elementwise,
        .bias_logits = enqueue_bias_logits,
        .mask_logits = enqueue_mask_logits,
        .score_logits = enqueue_score_logits,
        .delta_net = enqueue_delta_net,
        .index_blocks = enqueue_index_blocks,
        .inject_streams = enqueue_inject_streams,
        .blend_streams = enqueue_blend_streams,
        .add_ngrams = enqueue_add_ngrams,
        .post_handoff = enqueue_post,
        .receive_fetch_ids = enqueue_receive_ids,
        .collect_handoff = enqueue_collect,
        .fetch_experts = enqueue_fetch,
    };
    static _Alignas(HX_ALIGNMENT) char workspace[REFERENCE_WORKSPACE];
    const hx_queue_args args = {sizeof args, HX_DEVICE_CPU, .threads = 1, .tier = tier};
    assert_int_equal(hx_queue_create(&args, &reference), HX_OK);
    assert_int_equal(hx_queue_set_workspace(reference, workspace, sizeof workspace), HX_OK);
    fake_gpu = (fake_gpu_state){.capacity = 1 << 30, .other_capacity = 1 << 30};
    has_failed = false;
    memset(lanes, 0, sizeof lanes);
    return open_lane(&BACKEND, 0);
}
