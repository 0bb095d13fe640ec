/* Timing single operations. */
#ifndef HX_HARNESS_BENCH_H
#define HX_HARNESS_BENCH_H

#include "base/arena.h"
#include "call.h"
#include "data.h"
#include "session.h"

enum { HX_MAX_BENCH_CALLS = 256 };

/* A benchmark makes a round of calls that each work on other data, so that by the time one comes
 * up again, its data has left the caches. */
typedef struct hx_bench {
    const hx_options *options;
    hx_queue *queue;
    hx_dice dice;
    hx_arena memory;  /* of the device, handed out afresh for each benchmark */
    double bandwidth; /* bytes a second, from read_through */
    int timed;
    int failed;
    char name[128];
    hx_call calls[HX_MAX_BENCH_CALLS];
} hx_bench;

/* Gives the exit status. */
int hx_bench_run(const hx_options *options);
void hx_bench_all_operations(hx_bench *bench);

/* False if this run leaves the benchmark out. */
bool hx_bench_begin(hx_bench *bench, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* How many calls a round needs, if each reads `bytes` of its own. */
int64_t hx_bench_round(const hx_bench *bench, int64_t bytes);

/* Device memory: as it comes, with a pattern repeated through it, or with random values. */
void *hx_bench_take(hx_bench *bench, int64_t bytes);
void *hx_bench_repeat(hx_bench *bench, const void *pattern, int64_t pattern_bytes, int64_t bytes);
void *hx_bench_random(hx_bench *bench, hx_type type, int64_t count, double spread);

/* Times the first `count` calls, and prints the time of one. */
void hx_bench_time(hx_bench *bench, int64_t count, int64_t bytes, double flops);

#endif
