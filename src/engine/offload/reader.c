#include "engine/offload/reader.h"

#include <errno.h>
#include <linux/aio_abi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Submitting blocks once the disk's queue is full, so further reads start as these end. */
enum { MOST_UNDER_WAY = 128 };

typedef enum read_state { PENDING, NEEDS_COPY, ARRIVED } read_state;

typedef struct request {
    const char *source;
    int64_t bytes;
    char *room;
    _Atomic read_state state;
} request;

struct hx_reader {
    const hx_gguf *file;
    aio_context_t context; /* 0 if the system has none to give, which submitting then refuses */
    pthread_mutex_t lock;  /* held by the thread that waits for the disk */
    int32_t count;
    int32_t started;
    int32_t under_way;
    request requests[];
};

hx_status hx_reader_create(const hx_gguf *file, int32_t capacity, hx_reader **reader) {
    *reader = calloc(1, sizeof(hx_reader) + (size_t)capacity * sizeof(request));
    if (!*reader) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for an engine");
    }
    (*reader)->file = file;
    pthread_mutex_init(&(*reader)->lock, NULL);
    syscall(SYS_io_setup, MOST_UNDER_WAY, &(*reader)->context);
    return HX_OK;
}

/* This waits for the reads under way. */
static void close_context(hx_reader *reader) {
    syscall(SYS_io_destroy, reader->context);
    reader->context = 0;
    reader->under_way = 0;
}

void hx_reader_destroy(hx_reader *reader) {
    if (reader) {
        close_context(reader);
        pthread_mutex_destroy(&reader->lock);
        free(reader);
    }
}

/* ---- Starting ------------------------------------------------------------------------------- */

int32_t hx_reader_add(hx_reader *reader, const char *source, int64_t bytes, char *room) {
    reader->requests[reader->count] = (request){source, bytes, room, PENDING};
    return reader->count++;
}

static bool submit(const hx_reader *reader, int32_t number) {
    const request *wanted = &reader->requests[number];
    const int64_t skew = hx_read_skew(wanted->source);
    hx_file_place place;
    if (!hx_gguf_find_direct(reader->file, wanted->source, &place)) {
        return false;
    }
    struct iocb *control = &(struct iocb){
        .aio_data = (uint64_t)number,
        .aio_lio_opcode = IOCB_CMD_PREAD,
        .aio_fildes = (uint32_t)place.descriptor,
        .aio_buf = (uintptr_t)wanted->room,
        .aio_nbytes = (uint64_t)hx_round_up(skew + wanted->bytes, HX_READ_BLOCK),
        .aio_offset = place.offset - skew,
    };
    return syscall(SYS_io_submit, reader->context, 1L, &control) == 1;
}

void hx_reader_start(hx_reader *reader) {
    for (; reader->started < reader->count && reader->under_way < MOST_UNDER_WAY;
         reader->started++) {
        request *next = &reader->requests[reader->started];
        if (submit(reader, reader->started)) {
            reader->under_way++;
        } else {
            hx_gguf_advise(reader->file, next->source, next->bytes, HX_PAGES_READ);
            next->state = NEEDS_COPY;
        }
    }
}

/* ---- Waiting -------------------------------------------------------------------------------- */

static void give_up_direct_reads(hx_reader *reader) {
    close_context(reader);
    for (request *r = reader->requests; r < reader->requests + reader->started; r++) {
        r->state = r->state == PENDING ? NEEDS_COPY : r->state;
    }
}

/* A read of the file's last block ends early. */
static void await_some(hx_reader *reader) {
    struct io_event ends[MOST_UNDER_WAY];
    const long count =
        syscall(SYS_io_getevents, reader->context, 1L, (long)MOST_UNDER_WAY, ends, NULL);
    if (count < 0 && errno != EINTR) {
        give_up_direct_reads(reader);
    }
    for (long i = 0; i < count; i++) {
        request *ended = &reader->requests[ends[i].data];
        const bool is_whole = ends[i].res >= hx_read_skew(ended->source) + ended->bytes;
        ended->state = is_whole ? ARRIVED : NEEDS_COPY;
        reader->under_way--;
    }
    hx_reader_start(reader);
}

static void copy_from_mapping(const hx_reader *reader, request *wanted) {
    memcpy(wanted->room + hx_read_skew(wanted->source), wanted->source, (size_t)wanted->bytes);
    hx_gguf_advise(reader->file, wanted->source, wanted->bytes, HX_PAGES_EVICT);
    wanted->state = ARRIVED;
}

bool hx_reader_has(const hx_reader *reader, int32_t number) {
    return reader->requests[number].state == ARRIVED;
}

void hx_reader_await(hx_reader *reader, int32_t number) {
    request *wanted = &reader->requests[number];
    while (wanted->state != ARRIVED) {
        pthread_mutex_lock(&reader->lock);
        if (wanted->state == PENDING) {
            await_some(reader);
        } else if (wanted->state == NEEDS_COPY) {
            copy_from_mapping(reader, wanted);
        }
        pthread_mutex_unlock(&reader->lock);
    }
}

void hx_reader_finish(hx_reader *reader) {
    for (int32_t number = 0; number < reader->count; number++) {
        hx_reader_await(reader, number);
    }
    reader->count = reader->started = 0;
}
