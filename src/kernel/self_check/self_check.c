#include "kernel/self_check/self_check.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "format/format.h"
#include "kernel/backend.h"
#include "kernel/self_check/probe.h"

enum { MEMORY_BYTES = 4 << 20, MOST_REMEMBERED = 64 };

/* A queue, with its own copy of the probe's memory and the host's copy of that. */
typedef struct side {
    hx_queue *queue;
    void *memory;
    char *results;
} side;

typedef struct checker {
    side reference;
    side tested;
    char *initial;
    hx_case_listener *listener;
    hx_failure first_difference;
} checker;

typedef struct trial {
    const hx_probe_case *of;
    hx_type type;
    hx_probe probe; /* as the latest call left it */
} trial;

static hx_status call_case(trial *run, const side *on, char *initial) {
    run->probe = (hx_probe){.queue = on->queue,
                            .type = run->type,
                            .memory = {.base = on->memory, .capacity = MEMORY_BYTES}};
    run->probe.initial = initial;
    return run->of->run(&run->probe);
}

static hx_status measure(trial *run, const side *on, char *initial, size_t *bytes) {
    hx_queue_measure(on->queue, bytes);
    const hx_status status = call_case(run, on, initial);
    hx_queue_measure(on->queue, NULL);
    return status;
}

static hx_status call_fused(trial *run, const side *on) {
    HX_TRY(hx_begin_fusing(on->queue, 1));
    const hx_status status = call_case(run, on, NULL);
    const hx_status ended = hx_end_fusing(on->queue);
    return status != HX_OK ? status : ended;
}

/* As an engine runs a step: in a graph, and in the megakernel if that has the operations. */
static hx_status call_as_graph(trial *run, const side *on) {
    hx_graph *graph = NULL;
    HX_TRY(hx_begin_fusing(on->queue, 1)); /* the first allocates, which a graph can't */
    HX_TRY(hx_end_fusing(on->queue));
    HX_TRY(hx_begin_graph(on->queue));
    const hx_status recorded = call_fused(run, on);
    const hx_status built = hx_end_graph(on->queue, &graph);
    hx_status status = recorded != HX_OK ? recorded : built;
    status = status != HX_OK ? status : hx_launch_graph(on->queue, graph);
    status = status != HX_OK ? status : hx_queue_wait(on->queue);
    hx_free_graph(on->queue, graph);
    return status;
}

static hx_status run_in_workspace(trial *run, const side *on, const char *initial, bool as_graph) {
    const size_t bytes = run->probe.memory.used;
    HX_TRY(hx_copy(on->queue, on->memory, initial, bytes));
    HX_TRY(as_graph ? call_as_graph(run, on) : call_case(run, on, NULL));
    HX_TRY(hx_copy(on->queue, on->results, on->memory, bytes));
    return hx_queue_wait(on->queue);
}

static hx_status run_on(trial *run, const side *on, const char *initial, bool as_graph) {
    size_t bytes = 0;
    void *workspace = NULL;
    HX_TRY(measure(run, on, NULL, &bytes));
    HX_TRY(hx_alloc(on->queue, bytes, &workspace));
    hx_status status = hx_queue_set_workspace(on->queue, workspace, bytes);
    status = status != HX_OK ? status : run_in_workspace(run, on, initial, as_graph);
    hx_queue_set_workspace(on->queue, NULL, 0);
    hx_free(on->queue, workspace);
    return status;
}

static hx_status find_error(const checker *check, trial *run, double *error) {
    size_t unused = 0;
    HX_TRY(measure(run, &check->reference, check->initial, &unused));
    HX_TRY(run_on(run, &check->reference, check->initial, false));
    const int ways = check->tested.queue->backend->device->begin_graph ? 2 : 1;
    for (int way = 0; way < ways; way++) {
        HX_TRY(run_on(run, &check->tested, check->initial, way == 1));
        const double own =
            hx_probe_error(&run->probe, check->reference.results, check->tested.results);
        *error = own > *error ? own : *error;
    }
    return HX_OK;
}

static hx_status check_case(checker *check, const hx_probe_case *of, hx_type type) {
    char name[64];
    snprintf(name, sizeof name, "%s%s%s", of->name, of->takes ? " of " : "",
             of->takes ? hx_type_name(type) : "");
    double error = 0;
    const hx_status status = find_error(check, &(trial){.of = of, .type = type}, &error);
    if (status != HX_OK) {
        return HX_FAIL(status, "%s could not run: %s", name, hx_last_error());
    }
    if (check->listener) {
        check->listener(name, error);
    }
    if (error > HX_SELF_CHECK_TOLERANCE && check->first_difference.status == HX_OK) {
        hx_keep_failure(&check->first_difference,
                        HX_FAIL(HX_ERROR_DEVICE, "%s differs from the reference", name));
    }
    return check->listener ? HX_OK : hx_raise_failure(&check->first_difference);
}

static hx_status open_side(side *on) {
    on->results = malloc(MEMORY_BYTES);
    return on->results ? hx_alloc(on->queue, MEMORY_BYTES, &on->memory)
                       : HX_FAIL(HX_ERROR_MEMORY, "no memory for its results");
}

static void close_side(side *on) {
    hx_free(on->queue, on->memory);
    free(on->results);
}

static hx_status check_cases(checker *check) {
    if (!check->initial) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for its inputs");
    }
    HX_TRY(open_side(&check->reference));
    HX_TRY(open_side(&check->tested));
    for (const hx_probe_case *of = hx_probe_cases; of->name; of++) {
        for (size_t i = 0; i < hx_format_count; i++) {
            const hx_type type = hx_formats[i].type;
            if (of->takes ? of->takes(type) : type == HX_F32) {
                HX_TRY(check_case(check, of, type));
            }
        }
    }
    return hx_raise_failure(&check->first_difference);
}

hx_status hx_self_check(hx_queue *queue, hx_case_listener *listener) {
    hx_queue reference = {0};
    HX_TRY(hx_reference_open(&reference));
    checker check = {.reference.queue = &reference,
                     .tested.queue = queue,
                     .initial = calloc(MEMORY_BYTES, 1),
                     .listener = listener};
    const int64_t fused_before = queue->fused_operations;
    const hx_status status = check_cases(&check);
    queue->fused_operations = fused_before; /* or small batches would go on grouping twice */
    close_side(&check.tested);
    close_side(&check.reference);
    free(check.initial);
    return status == HX_OK ? HX_OK
                           : HX_FAIL(status, "%s failed its self-check in the %s tier: %s",
                                     queue->name, queue->tier, hx_last_error());
}

hx_status hx_self_check_once(hx_queue *queue) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct {
        int32_t card;
        const char *tier;
    } passed[MOST_REMEMBERED];
    static int count;

    pthread_mutex_lock(&lock);
    bool has_passed = false;
    for (int i = 0; i < count; i++) {
        has_passed |= passed[i].card == queue->traits.index && passed[i].tier == queue->tier;
    }
    const hx_status status = has_passed ? HX_OK : hx_self_check(queue, NULL);
    if (!has_passed && status == HX_OK && count < MOST_REMEMBERED) {
        passed[count].card = queue->traits.index;
        passed[count++].tier = queue->tier;
    }
    pthread_mutex_unlock(&lock);
    return status;
}
