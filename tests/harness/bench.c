#include "bench.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "kernel/backend.h"

enum { SAMPLES = 5, PATTERN_VALUES = 256 * 509 };

static const int64_t MIB = 1 << 20;

/* Several times the last cache of a large GPU, or of a desktop CPU. */
static int64_t round_bytes(const hx_bench *bench) {
    return (bench->queue->device == HX_DEVICE_CUDA ? 256 : 128) * MIB;
}

bool hx_bench_begin(hx_bench *bench, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(bench->name, sizeof bench->name, format, arguments);
    va_end(arguments);
    bench->memory.used = 0;
    bench->dice = (hx_dice){.key = bench->options->seed};
    return hx_options_match(bench->options, bench->name);
}

int64_t hx_bench_round(const hx_bench *bench, int64_t bytes) {
    return hx_min(hx_ceil_div(round_bytes(bench), bytes), HX_MAX_BENCH_CALLS);
}

void *hx_bench_take(hx_bench *bench, int64_t bytes) {
    void *memory = hx_arena_take(&bench->memory, (size_t)bytes);
    if (!memory) {
        hx_must(HX_FAIL(HX_ERROR_MEMORY, "%s needs more memory than is set aside", bench->name));
    }
    return memory;
}

void *hx_bench_repeat(hx_bench *bench, const void *pattern, int64_t pattern_bytes, int64_t bytes) {
    char *memory = hx_bench_take(bench, bytes);
    hx_must(hx_copy(bench->queue, memory, pattern, (size_t)hx_min(pattern_bytes, bytes)));
    for (int64_t filled = pattern_bytes; filled < bytes; filled *= 2) {
        hx_must(
            hx_copy(bench->queue, memory + filled, memory, (size_t)hx_min(filled, bytes - filled)));
    }
    hx_must(hx_queue_wait(bench->queue));
    return memory;
}

void *hx_bench_random(hx_bench *bench, hx_type type, int64_t count, double spread) {
    const int64_t values = hx_min(count, PATTERN_VALUES);
    void *pattern = hx_must_allocate((size_t)hx_type_bytes(type, values));
    hx_fill_weights(&bench->dice, type, pattern, values, spread);
    void *memory =
        hx_bench_repeat(bench, pattern, hx_type_bytes(type, values), hx_type_bytes(type, count));
    free(pattern);
    return memory;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* A step is a replay of the whole round on a GPU, and the next call on the CPU. */
typedef struct stepper {
    hx_bench *bench;
    int64_t count;
    hx_graph *graph;
    int64_t next;
} stepper;

static hx_status time_steps(stepper *steps, int64_t count, double *seconds) {
    hx_queue *queue = steps->bench->queue;
    const double start = now();
    for (int64_t i = 0; i < count; i++) {
        HX_TRY(steps->graph
                   ? hx_launch_graph(queue, steps->graph)
                   : hx_call_run(queue, &steps->bench->calls[steps->next++ % steps->count]));
    }
    HX_TRY(hx_queue_wait(queue));
    *seconds = (now() - start) / (double)count;
    return HX_OK;
}

/* The median of a few samples, each long enough to hide the wait at its end. */
static hx_status time_call(stepper *steps, double *seconds) {
    hx_bench *bench = steps->bench;
    size_t workspace = 0;
    for (int64_t i = 0; i < steps->count; i++) {
        HX_TRY(hx_call_measure(bench->queue, &bench->calls[i], &workspace));
    }
    HX_TRY(
        hx_queue_set_workspace(bench->queue, hx_bench_take(bench, (int64_t)workspace), workspace));
    if (hx_queue_is_gpu(bench->queue)) {
        HX_TRY(hx_call_run(bench->queue, &bench->calls[0]));
        HX_TRY(hx_call_record(bench->queue, bench->calls, steps->count, &steps->graph));
    }
    double samples[SAMPLES];
    HX_TRY(time_steps(steps, 1, &samples[0]));
    HX_TRY(time_steps(steps, 1, &samples[0]));
    const int64_t count = (int64_t)ceil((steps->graph ? 0.008 : 0.02) / samples[0]);
    for (int i = 0; i < SAMPLES; i++) {
        HX_TRY(time_steps(steps, count, &samples[i]));
    }
    qsort(samples, SAMPLES, sizeof *samples, ascending);
    *seconds = samples[SAMPLES / 2] / (double)(steps->graph ? steps->count : 1);
    return HX_OK;
}

void hx_bench_time(hx_bench *bench, int64_t count, int64_t bytes, double flops) {
    stepper steps = {.bench = bench, .count = count};
    double seconds = 0;
    const hx_status status = time_call(&steps, &seconds);
    if (steps.graph) {
        hx_free_graph(bench->queue, steps.graph);
    }
    if (status != HX_OK) {
        printf("%-52s failed: %s\n", bench->name, hx_last_error());
        bench->failed++;
        return;
    }
    const double rate = (double)bytes / seconds;
    bench->bandwidth = bench->bandwidth > 0 ? bench->bandwidth : rate;
    bench->timed++;
    const double teraflops = (double)bench->options->teraflops;
    const double floor =
        fmax((double)bytes / bench->bandwidth, teraflops > 0 ? flops / teraflops * 1e-12 : 0);
    printf("%-52s %10.1f %10.1f %5.0f%% %8.1f", bench->name, seconds * 1e6, floor * 1e6,
           100 * floor / seconds, rate * 1e-9);
    if (flops > 0) {
        printf(" %8.3g", flops / seconds * 1e-12);
    }
    putchar('\n');
}

static void time_read_through(hx_bench *bench) {
    const int64_t bytes = 4 * round_bytes(bench);
    hx_bench_begin(bench, "read-through");
    bench->calls[0] =
        (hx_call){HX_CALL_READ_THROUGH,
                  .read = {hx_bench_random(bench, HX_F32, bytes / 4, 1), (size_t)bytes}};
    hx_bench_time(bench, 1, bytes, 0);
}

int hx_bench_run(const hx_options *options) {
    static hx_bench bench;
    bench.options = options;
    hx_must(hx_queue_create(&(hx_queue_args){.size = sizeof(hx_queue_args),
                                             .device = options->device,
                                             .threads = options->threads,
                                             .tier = options->tier},
                            &bench.queue));
    void *memory = NULL;
    bench.memory.capacity = (size_t)((bench.queue->device == HX_DEVICE_CUDA ? 4096 : 1024) * MIB);
    hx_must(hx_alloc(bench.queue, bench.memory.capacity, &memory));
    bench.memory.base = memory;

    printf("%s, tier %s", bench.queue->name, bench.queue->tier);
    if (bench.queue->device == HX_DEVICE_CPU) {
        printf(", %d threads", bench.queue->threads);
    }
    printf("\n%-52s %10s %10s %6s %8s %8s\n", "operation", "us", "floor", "share", "GB/s",
           "TFLOP/s");
    time_read_through(&bench);
    if (bench.failed == 0) {
        hx_bench_all_operations(&bench);
    }
    if (bench.timed == 1 && bench.failed == 0) {
        puts("no benchmark matches --filter");
    }
    hx_free(bench.queue, memory);
    hx_queue_destroy(bench.queue);
    return bench.failed > 0 || bench.timed == 1;
}
