/* Operations back to back on a GPU, where a kernel may start before the one that writes its inputs
 * has ended. Routing supplies attention's key count and page table, and a matmul's experts, anew in
 * each round. */
#include <string.h>

#include "format/format.h"
#include "kernel/backend.h"
#include "kernel/random.h"
#include "session.h"

enum { ROUNDS = 24, PAGES = 128, PAGE_SIZE = 16, SEEN_PAGES = 8, HEADS = 8, SIZE = 128 };
enum { ROWS = 40, WORKSPACE_BYTES = 1 << 20 };

typedef struct memory {
    char workspace[WORKSPACE_BYTES];
    float logits[ROUNDS][PAGES];
    float query[HEADS][SIZE];
    hx_half cache[PAGES][PAGE_SIZE][SIZE];
    struct {
        float attended[HEADS][SIZE];
        float products[SEEN_PAGES][ROWS];
    } outputs[ROUNDS];
    int32_t picks[SEEN_PAGES];
    int32_t ids[1 + SEEN_PAGES];
    float weights[1 + SEEN_PAGES];
} memory;

static void fill(void *target, hx_type type, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const float value = (float)(4 * hx_random_uniform((uint64_t)count, (uint32_t)i) - 2);
        hx_encode(type, &value, (char *)target + hx_type_bytes(type, i), 1);
    }
}

/* The cache serves as experts, of which a quarter are out of range. A GPU copies the weights
 * before the ids are written, on a guess that is wrong here. */
static hx_status multiply_picks(hx_queue *queue, memory *device, int round, bool apart) {
    const hx_route_args route = {
        .size = sizeof route,
        .logits = device->logits[round],
        .tokens = 1,
        .experts = PAGES,
        .top_k = SEEN_PAGES,
        .expert_ids = device->picks,
        .slot_weights = device->weights,
    };
    const hx_matmul_args matmul = {
        .size = sizeof matmul,
        .weights = {{device->cache, HX_F16, ROWS, sizeof device->cache[0]}},
        .columns = 32,
        .experts = PAGES * 3 / 4,
        .tokens = 1,
        .input = {.data = device->query},
        .expert_ids = device->picks,
        .top_k = SEEN_PAGES,
        .output = {.data = device->outputs[round].products},
    };
    HX_TRY(hx_route(queue, &route));
    HX_TRY(apart ? hx_queue_wait(queue) : HX_OK);
    return hx_matmul_of_constants(queue, &matmul);
}

static hx_status run_round(hx_queue *queue, memory *device, int round, bool apart) {
    const hx_tensor cache = {.data = device->cache,
                             .type = HX_F16,
                             .batch_stride = sizeof device->cache[0],
                             .token_stride = sizeof device->cache[0][0]};
    const hx_route_args route = {
        .size = sizeof route,
        .logits = device->logits[round],
        .tokens = 1,
        .experts = PAGES,
        .top_k = 1 + SEEN_PAGES,
        .expert_ids = device->ids,
        .slot_weights = device->weights,
    };
    const hx_attention_args attention = {
        .size = sizeof attention,
        .q = {.data = device->query, .head_stride = sizeof device->query[0]},
        .k = cache,
        .v = cache,
        .output = {.data = device->outputs[round].attended, .head_stride = sizeof device->query[0]},
        .heads = HEADS,
        .kv_heads = 1,
        .key_size = SIZE,
        .value_size = SIZE,
        .sequences = 1,
        .max_queries = 1,
        .max_keys = SEEN_PAGES * PAGE_SIZE,
        .key_counts = device->ids,
        .page_table = device->ids + 1,
        .pages_per_sequence = SEEN_PAGES,
        .page_size = PAGE_SIZE,
    };
    HX_TRY(hx_route(queue, &route));
    HX_TRY(apart ? hx_queue_wait(queue) : HX_OK);
    return hx_attention(queue, &attention);
}

/* In a graph, or else apart, on the default stream. */
static hx_status run_rounds(hx_queue *queue, memory *device, bool apart) {
    const hx_device_functions *functions = queue->backend->device;
    HX_TRY(apart ? hx_queue_set_stream(queue, NULL) : functions->begin_graph(queue));
    for (int round = 0; round < ROUNDS; round++) {
        HX_TRY(run_round(queue, device, round, apart));
        HX_TRY(multiply_picks(queue, device, round, apart));
    }
    if (apart) {
        return HX_OK;
    }
    hx_graph *graph = NULL;
    HX_TRY(functions->end_graph(queue, &graph));
    const hx_status status = functions->launch_graph(queue, graph);
    functions->free_graph(graph);
    return status;
}

static hx_status compare_runs(hx_queue *queue, memory *device) {
    static memory host;
    static unsigned char results[2][sizeof host.outputs];
    fill(host.logits, HX_F32, ROUNDS * PAGES);
    fill(host.query, HX_F32, HEADS * SIZE);
    fill(host.cache, HX_F16, PAGES * PAGE_SIZE * SIZE);
    HX_TRY(hx_queue_set_workspace(queue, device->workspace, WORKSPACE_BYTES));
    for (int apart = 0; apart < 2; apart++) {
        HX_TRY(hx_copy(queue, device, &host, sizeof host));
        HX_TRY(hx_queue_wait(queue));
        HX_TRY(run_rounds(queue, device, apart));
        HX_TRY(hx_copy(queue, results[apart], device->outputs, sizeof host.outputs));
        HX_TRY(hx_queue_wait(queue));
    }
    if (memcmp(results[0], results[1], sizeof host.outputs) != 0) {
        hx_complain("the results change when the host waits between the operations");
    }
    if (memcmp(results[1], results[1] + sizeof host.outputs[0], sizeof host.outputs[0]) == 0) {
        hx_complain("two rounds gave the same result, so stale inputs would go unseen");
    }
    return HX_OK;
}

void hx_check_chain(const hx_session *session) {
    static const char NAME[] = "attention/after-routing";
    if (session->device != HX_DEVICE_CUDA || !hx_options_match(session->options, NAME) ||
        !hx_tally_next_case(NAME)) {
        return;
    }
    for (int i = 0; i < session->tier_count; i++) {
        const hx_queue_args args = {
            .size = sizeof args, .device = HX_DEVICE_CUDA, .tier = session->tiers[i].name};
        hx_queue *queue = NULL; /* its own, since it changes stream */
        void *device = NULL;
        hx_tally_enter(session->tiers[i].queues[0]);
        if (hx_queue_create(&args, &queue) != HX_OK ||
            hx_alloc(queue, sizeof(memory), &device) != HX_OK ||
            compare_runs(queue, device) != HX_OK) {
            hx_complain("%s", hx_last_error());
        }
        hx_tally_verdict();
        hx_free(queue, device);
        hx_queue_destroy(queue);
    }
}
