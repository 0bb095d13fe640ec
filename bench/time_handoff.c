/* Times a hand-off from the GPU to the CPU and back, in a graph, with nothing to compute between.
 *
 *   time_handoff [WIDTH] */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/spin.h"
#include "kernel/device.h"

enum { TURNS = 200, RUNS = 20, TOP_K = 8, MOST_WIDTH = 1 << 14 };

typedef struct device_side {
    float rows[MOST_WIDTH];
    float slot_weights[TOP_K];
    int32_t expert_ids[TOP_K];
    int32_t expert_map[1];
} device_side;

typedef struct host_side {
    float inputs[MOST_WIDTH];
    float results[MOST_WIDTH];
    device_side first;
    _Alignas(HX_ALIGNMENT) int32_t posted;
    _Alignas(HX_ALIGNMENT) hx_answer answer;
} host_side;

static hx_status record(hx_queue *queue, hx_handoff handoff, hx_graph **graph) {
    HX_TRY(hx_begin_graph(queue));
    for (handoff.turn = 1; handoff.turn <= TURNS; handoff.turn++) {
        HX_TRY(hx_post_handoff(queue, &handoff));
        HX_TRY(hx_collect_handoff(queue, &handoff));
    }
    return hx_end_graph(queue, graph);
}

/* The clock starts at the first post, which leaves the launch out. */
static hx_status time_run(hx_queue *queue, hx_graph *graph, host_side *host, int64_t *shortest) {
    int64_t start = 0;
    host->posted = host->answer.turn = 0;
    HX_TRY(hx_launch_graph(queue, graph));
    for (int32_t turn = 1; turn <= TURNS; turn++) {
        while (__atomic_load_n(&host->posted, __ATOMIC_ACQUIRE) < turn) {
            hx_relax();
        }
        start = turn == 1 ? hx_nanoseconds() : start;
        __atomic_store_n(&host->answer.turn, turn, __ATOMIC_RELEASE);
    }
    *shortest = hx_min(*shortest, hx_nanoseconds() - start);
    return hx_queue_wait(queue);
}

static hx_status time_handoffs(hx_queue *queue, int32_t hidden_size, device_side *device,
                               host_side *host) {
    const hx_handoff handoff = {
        .buffers = {&host->posted, host->first.expert_ids, NULL, host->first.slot_weights,
                    host->inputs, host->results, &host->answer},
        .tokens = 1,
        .hidden_size = hidden_size,
        .top_k = TOP_K,
        .patience = 1000000000,
        .expert_ids = device->expert_ids,
        .slot_weights = device->slot_weights,
        .expert_map = device->expert_map,
        .input = device->rows,
        .output = device->rows,
    };
    hx_graph *graph = NULL;
    HX_TRY(record(queue, handoff, &graph));
    for (int32_t place = -1; place <= 0; place++) {
        int64_t shortest = INT64_MAX;
        memset(host, 0, sizeof *host);
        host->first.expert_map[0] = place;
        HX_TRY(hx_copy(queue, device, &host->first, sizeof *device));
        for (int run = 0; run < RUNS; run++) {
            HX_TRY(time_run(queue, graph, host, &shortest));
        }
        printf("%.1f us %s\n", (double)shortest / 1000 / (TURNS - 1),
               place < 0 ? "there and back" : "if the GPU holds every expert picked");
    }
    hx_free_graph(queue, graph);
    return HX_OK;
}

static hx_status run(long hidden_size) {
    hx_queue *queue = NULL;
    void *device = NULL;
    void *host = NULL;
    HX_REQUIRE(hidden_size > 0 && hidden_size <= MOST_WIDTH, "the width must be from 1 to %d",
               MOST_WIDTH);
    HX_TRY(
        hx_queue_create(&(hx_queue_args){sizeof(hx_queue_args), .device = HX_DEVICE_CUDA}, &queue));
    HX_TRY(hx_alloc(queue, sizeof(device_side), &device));
    HX_TRY(hx_alloc_pinned(queue, sizeof(host_side), &host));
    return time_handoffs(queue, (int32_t)hidden_size, device, host);
}

int main(int count, char **words) {
    if (run(count > 1 ? strtol(words[1], NULL, 10) : 2048) != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}
