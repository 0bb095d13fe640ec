/* Experts on the disk: the reader, and an engine on the CPU. test_offload.c has them beneath a GPU.
 */
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "base/pool.h"
#include "engine/offload/reader.h"
#include "gguf/shard.h"
#include "kernel/random.h"
#include "model/model.h"
#include "placing.h"
#include "toy_model.h"

/* ---- The reader ----------------------------------------------------------------------------- */

enum { READS = 300, MOST_BYTES = 3 * HX_READ_BLOCK, ROOM = MOST_BYTES + HX_READ_BLOCK };

typedef struct batch {
    hx_reader *reader;
    const char *sources[READS];
    int64_t sizes[READS];
    bool is_right[READS];
    _Alignas(HX_READ_BLOCK) char rooms[READS][ROOM];
} batch;

/* The last read is awaited first, which has not even started. */
static void check_read(void *context, int64_t task, int32_t thread) {
    (void)thread;
    batch *b = context;
    const int32_t i = READS - 1 - (int32_t)task;
    hx_reader_await(b->reader, i);
    b->is_right[i] =
        hx_reader_has(b->reader, i) &&
        memcmp(b->rooms[i] + hx_read_skew(b->sources[i]), b->sources[i], (size_t)b->sizes[i]) == 0;
}

/* The first read of a batch ends with the last byte. */
static void read_batches(const hx_gguf *file, const char *bytes, int64_t size) {
    static batch b;
    hx_pool *pool = NULL;
    assert_int_equal(hx_pool_create(3, &pool), HX_OK);
    assert_int_equal(hx_reader_create(file, READS, &b.reader), HX_OK);
    for (uint64_t round = 0; round < 3; round++) {
        memset(b.rooms, 0, sizeof b.rooms);
        for (int32_t i = 0; i < READS; i++) {
            const uint64_t random = hx_random_mix(round, (uint64_t)i);
            b.sizes[i] = 1 + (int64_t)(random % MOST_BYTES);
            const int64_t slack = size - b.sizes[i];
            b.sources[i] = bytes + (i == 0 ? slack : (int64_t)(random >> 32) % slack);
            assert_int_equal(hx_reader_add(b.reader, b.sources[i], b.sizes[i], b.rooms[i]), i);
        }
        hx_reader_start(b.reader);
        hx_pool_for(pool, READS, check_read, &b);
        assert_null(memchr(b.is_right, false, READS));
        hx_reader_finish(b.reader);
    }
    hx_reader_destroy(b.reader);
    hx_pool_destroy(pool);
}

static const hx_gguf *file_of(void **state) {
    return ((const hx_model *)*state)->file;
}

static void any_bytes_of_a_file_arrive(void **state) {
    const hx_gguf_shard *shard = file_of(state)->shards;
    read_batches(file_of(state), (const char *)shard->bytes, (int64_t)shard->size);
}

static void bytes_that_allow_no_direct_read_are_copied(void **state) {
    const hx_gguf_shard *shard = file_of(state)->shards;
    char *outside_the_file = malloc(shard->size);
    memcpy(outside_the_file, shard->bytes, shard->size);
    read_batches(file_of(state), outside_the_file, (int64_t)shard->size);
    free(outside_the_file);
}

static void a_read_that_is_cut_short_ends_and_fails_the_check(void **state) {
    state = &(void *){NULL};
    signal(SIGBUS, SIG_DFL); /* so that opening a model puts its handler in place of cmocka's */
    assert_int_equal(toy_model_set_up(state), 0);
    const hx_gguf_shard *shard = file_of(state)->shards;
    hx_file_place place;
    if (!hx_gguf_find_direct(file_of(state), (const char *)shard->bytes, &place)) {
        toy_model_tear_down(state);
        print_message("this file system has no direct reads\n");
        skip();
    }
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", place.descriptor);
    assert_int_equal(truncate(path, HX_READ_BLOCK + 1), 0);

    static _Alignas(HX_READ_BLOCK) char room[ROOM];
    memset(room, 1, sizeof room);
    hx_reader *reader = NULL;
    assert_int_equal(hx_reader_create(file_of(state), 1, &reader), HX_OK);
    hx_reader_add(reader, (const char *)shard->bytes, MOST_BYTES, room);
    hx_reader_start(reader);
    hx_reader_finish(reader);
    hx_reader_destroy(reader);
    assert_int_equal(room[MOST_BYTES - 1], 0);
    assert_int_equal(hx_gguf_check_unchanged(file_of(state)), HX_ERROR_IO);
    toy_model_tear_down(state);
}

/* ---- An engine ------------------------------------------------------------------------------ */

static const int64_t STEPS[] = {1, 1, 2, 16, 1, 5, 1, 1, 13, 1};

/* With `disk_bytes` of the experts left on the disk. */
static hx_engine_args paged_args(void **state, int32_t threads, int64_t disk_bytes) {
    const hx_queue_args cpu = {.size = sizeof cpu, .device = HX_DEVICE_CPU, .threads = threads};
    hx_engine_args args = {.model = *state, .context = 128, .batch = 16, .ram = 1 << 30};
    assert_int_equal(hx_queue_create(&cpu, &args.queue), HX_OK);
    args.ram -= plan_of(args).spare_bytes + disk_bytes;
    assert_int_equal(plan_of(args).disk_bytes, disk_bytes);
    return args;
}

static bool run_steps(hx_engine *engine, toy_text *text) {
    bool is_ok = hx_sequence_truncate(engine, 0, 0) == HX_OK;
    for (size_t i = 0; is_ok && i < 3 * HX_COUNT_OF(STEPS); i++) {
        const hx_feed feed = toy_feed(engine, 0, text, STEPS[i % HX_COUNT_OF(STEPS)]);
        is_ok = hx_engine_step(engine, &feed, 1) == HX_OK;
    }
    return is_ok;
}

static toy_text *run_text(void **state, int32_t threads, int64_t disk_bytes) {
    const hx_engine_args args = paged_args(state, threads, disk_bytes);
    hx_engine *engine = toy_engine(args);
    toy_text *text = toy_text_new(0);
    assert_true(run_steps(engine, text));
    hx_engine_destroy(engine);
    hx_queue_destroy(args.queue);
    return text;
}

static void results_depend_neither_on_the_disk_nor_on_the_threads(void **state) {
    const int64_t layer_bytes = ((const hx_model *)*state)->info.expert_bytes / TOY_LAYERS;
    toy_text *resident = run_text(state, 1, 0);
    for (int32_t threads = 1; threads <= 5; threads += 2) {
        toy_text *paged = run_text(state, threads, layer_bytes / threads);
        toy_assert_same_logits(resident, paged);
        free(paged);
    }
    free(resident);
}

/* The child has no asynchronous I/O, as in some containers. */
static void a_forked_child_reads_its_experts_again(void **state) {
    const hx_engine_args args = paged_args(state, 1, 1);
    hx_engine *engine = toy_engine(args);
    toy_text *expected = toy_text_new(0);
    toy_text *text = toy_text_new(0);
    assert_true(run_steps(engine, expected));
    const pid_t child = fork();
    const bool is_ok = run_steps(engine, text);
    if (child == 0) {
        _exit(!is_ok ||
              memcmp((char *)text->logits, (char *)expected->logits, sizeof text->logits) != 0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_true(is_ok);
    toy_assert_same_logits(expected, text);
    free(expected);
    free(text);
    hx_engine_destroy(engine);
    hx_queue_destroy(args.queue);
}

int main(void) {
    alarm(120); /* a lost read hangs */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_bytes_of_a_file_arrive),
        cmocka_unit_test(bytes_that_allow_no_direct_read_are_copied),
        cmocka_unit_test(a_read_that_is_cut_short_ends_and_fails_the_check),
        cmocka_unit_test(results_depend_neither_on_the_disk_nor_on_the_threads),
        cmocka_unit_test(a_forked_child_reads_its_experts_again),
    };
    return cmocka_run_group_tests(tests, toy_model_set_up, toy_model_tear_down);
}
