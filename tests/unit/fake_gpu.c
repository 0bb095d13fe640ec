#include "fake_gpu.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "kernel/backend.h"

enum { MAX_TASKS = 160, MAX_BLOCKS = 16 };

typedef struct task {
    hx_status (*run)(const struct task *t);
    union {
        hx_matmul_args matmul;
        hx_attention_args attention;
        hx_sample_logits_args sample_logits;
        hx_route_args route;
        hx_rope_args rope;
        hx_gather_args gather;
        hx_add_norm_args add_norm;
        hx_elementwise_args elementwise;
        hx_delta_net_args delta_net;
        struct {
            void *target;
            const void *source;
            size_t bytes;
        } copy;
    };
    int workspace; /* the serial number of its block */
} task;

struct hx_graph {
    task tasks[MAX_TASKS];
    int count;
};

typedef struct block {
    char *memory;
    size_t bytes;
    bool staging;
    int serial;
} block;

fake_gpu_state fake_gpu;
static hx_queue *reference;
static hx_graph stream;
static hx_graph *capture;
static block blocks[MAX_BLOCKS];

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

static hx_status take_block(size_t bytes, bool staging, void **memory) {
    static int serial;
    assert_null(capture);
    if (!staging && fake_gpu.used + bytes > fake_gpu.capacity) {
        return HX_FAIL(HX_ERROR_MEMORY, "the fake GPU is full");
    }
    block *b = blocks;
    while (b->memory) {
        assert_true(++b < blocks + MAX_BLOCKS);
    }
    HX_TRY(hx_alloc(reference, bytes, memory));
    *b = (block){memset(*memory, 0xff, bytes), bytes, staging, ++serial};
    fake_gpu.used += staging ? 0 : bytes;
    return HX_OK;
}

static hx_status alloc_device(hx_queue *queue, size_t bytes, void **memory) {
    (void)queue;
    return take_block(bytes, false, memory);
}

static hx_status alloc_staging(hx_queue *queue, size_t bytes, void **memory) {
    (void)queue;
    return take_block(bytes, true, memory);
}

static void free_block(hx_queue *queue, void *memory) {
    (void)queue;
    block *b = block_at(memory);
    assert_int_equal(stream.count, 0);
    fake_gpu.used -= b->staging ? 0 : b->bytes;
    *b = (block){0};
    hx_free(reference, memory);
}

static hx_status report_memory(const hx_queue *queue, uint64_t *total, uint64_t *available) {
    (void)queue;
    *total = fake_gpu.capacity;
    *available = fake_gpu.capacity - fake_gpu.used;
    return HX_OK;
}

/* ---- The stream and graphs ------------------------------------------------------------------ */

static int workspace_of(const hx_queue *queue) {
    return queue->workspace.base ? block_at(queue->workspace.base)->serial : 0;
}

static void append(hx_graph *list, const task *t) {
    assert_true(list->count < MAX_TASKS);
    list->tasks[list->count++] = *t;
}

static hx_status enqueue(hx_queue *queue, task *t, size_t workspace) {
    hx_arena taken = queue->workspace;
    hx_arena_take(&taken, workspace);
    HX_TRY(hx_queue_claim(queue, &taken));
    t->workspace = workspace_of(queue);
    fake_gpu.operations += !capture;
    append(capture ? capture : &stream, t);
    return HX_OK;
}

static hx_status run_stream(hx_queue *queue) {
    assert_null(capture);
    fake_gpu.waits++;
    for (int i = 0; i < stream.count; i++) {
        assert_int_equal(stream.tasks[i].workspace, workspace_of(queue));
        assert_int_equal(stream.tasks[i].run(&stream.tasks[i]), HX_OK);
    }
    stream.count = 0;
    return HX_OK;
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
    (void)queue;
    fake_gpu.launches++;
    for (int i = 0; i < graph->count; i++) {
        append(&stream, &graph->tasks[i]);
    }
    return HX_OK;
}

static void free_graph(hx_graph *graph) {
    fake_gpu.live_graphs--;
    free(graph);
}

/* ---- Operations ----------------------------------------------------------------------------- */

static hx_status run_copy(const task *t) {
    return hx_copy(reference, t->copy.target, t->copy.source, t->copy.bytes);
}

static hx_status enqueue_copy(hx_queue *queue, void *target, const void *source, size_t bytes) {
    assert_true(is_on_device(target) || is_on_device(source));
    assert_true(!capture || (block_at(target) && block_at(source)));
    return enqueue(queue, &(task){run_copy, .copy = {target, source, bytes}}, 0);
}

static hx_status attention_status(const hx_queue *queue) {
    return fake_gpu.fail_attention && !queue->measured
               ? HX_FAIL(HX_ERROR_DEVICE, "the fake GPU failed")
               : HX_OK;
}

#define OPERATION(name, status, workspace, ...)                                                    \
    static hx_status run_##name(const task *t) {                                                   \
        return hx_##name(reference, &t->name);                                                     \
    }                                                                                              \
    static hx_status enqueue_##name(hx_queue *queue, const hx_##name##_args *args) {               \
        const void *const addresses[] = {__VA_ARGS__};                                             \
        for (size_t i = 0; i < HX_COUNT_OF(addresses); i++) {                                      \
            assert_true(queue->measured || !addresses[i] || is_on_device(addresses[i]));           \
        }                                                                                          \
        HX_TRY(status);                                                                            \
        return enqueue(queue, &(task){run_##name, .name = *args}, workspace);                      \
    }

OPERATION(matmul, HX_OK, args->tokens == FAKE_GPU_HUNGRY_TOKENS ? FAKE_GPU_HUNGRY_BYTES : 1,
          args->weights[0].data, args->weights[1].data, args->weights[2].data, args->input.data,
          args->input_norm.weight, args->expert_ids, args->slot_weights, args->output.data)
OPERATION(attention, attention_status(queue), 1, args->q.data, args->k.data, args->v.data,
          args->output.data, args->query_starts, args->key_counts, args->page_table)
OPERATION(sample_logits, HX_OK, 1, args->logits, args->temperature, args->top_k, args->top_p,
          args->min_p, args->random.row_seeds, args->random.row_offsets, args->tokens)
OPERATION(route, HX_OK, 0, args->logits, args->expert_ids, args->slot_weights)
OPERATION(rope, HX_OK, 0, args->q.data, args->positions, args->q_norm.weight, args->k_norm.weight,
          args->cache_slots, args->k_cache.data, args->v_cache.data)
OPERATION(gather, HX_OK, 0, args->table.data, args->row_ids, args->output.data)
OPERATION(add_norm, HX_OK, 0, args->input.data, args->addend.data, args->addend_norm.weight)
OPERATION(elementwise, HX_OK, 0, args->values.data, args->gates.data)
OPERATION(delta_net, HX_OK, 1, args->qkv.data, args->convolution, args->states, args->state_slots,
          args->lengths, args->token_starts)

static void check_nothing_is_left(hx_queue *queue) {
    (void)queue;
    assert_int_equal(fake_gpu.live_graphs, 0);
    for (int i = 0; i < MAX_BLOCKS; i++) {
        assert_null(blocks[i].memory);
    }
    hx_queue_destroy(reference);
}

hx_queue *fake_gpu_create(void) {
    static const hx_device_functions DEVICE = {
        .alloc = alloc_device,
        .free = free_block,
        .alloc_staging = alloc_staging,
        .free_staging = free_block,
        .copy = enqueue_copy,
        .wait = run_stream,
        .memory = report_memory,
        .begin_graph = begin_graph,
        .end_graph = end_graph,
        .launch_graph = launch_graph,
        .free_graph = free_graph,
    };
    static const hx_backend BACKEND = {
        .device = &DEVICE,
        .close = check_nothing_is_left,
        .matmul = enqueue_matmul,
        .attention = enqueue_attention,
        .sample_logits = enqueue_sample_logits,
        .route = enqueue_route,
        .rope = enqueue_rope,
        .gather = enqueue_gather,
        .add_norm = enqueue_add_norm,
        .elementwise = enqueue_elementwise,
        .delta_net = enqueue_delta_net,
    };
    static _Alignas(HX_ALIGNMENT) char workspace[1 << 20];
    const hx_queue_args args = {.size = sizeof args, .device = HX_DEVICE_CPU, .tier = "reference"};
    assert_int_equal(hx_queue_create(&args, &reference), HX_OK);
    assert_int_equal(hx_queue_set_workspace(reference, workspace, sizeof workspace), HX_OK);
    fake_gpu = (fake_gpu_state){.capacity = 1 << 30};
    hx_queue *queue = malloc(sizeof *queue);
    if (queue) {
        *queue = (hx_queue){.backend = &BACKEND, .device = HX_DEVICE_CUDA, .name = "Fake"};
    }
    return queue;
}
