/* Copies parts of a model's file to memory by asynchronous direct I/O: Linux's AIO with O_DIRECT.
 * That takes far less CPU time than the page cache does.
 *
 * What can't be read in that way, for any reason, is copied from the file's mapping. So a reader
 * has no errors of its own: those of the disk show in hx_gguf_check_unchanged. */
#ifndef HX_ENGINE_OFFLOAD_READER_H
#define HX_ENGINE_OFFLOAD_READER_H

#include "gguf/gguf.h"

typedef struct hx_reader hx_reader;

/* Direct reads go by whole blocks, in the file and in memory. */
enum { HX_READ_BLOCK = 4096 };

/* The room that a read takes. It must start at a block. */
static inline int64_t hx_read_room(int64_t bytes) {
    return hx_round_up(bytes, HX_READ_BLOCK) + HX_READ_BLOCK;
}

/* Where in its room the first byte lands. */
static inline int64_t hx_read_skew(const char *source) {
    return (int64_t)((uintptr_t)source % HX_READ_BLOCK);
}

/* For batches of up to `capacity` reads. Destroying takes NULL too. */
hx_status hx_reader_create(const hx_gguf *file, int32_t capacity, hx_reader **reader);
void hx_reader_destroy(hx_reader *reader);

/* Adds a read of mapped bytes to the batch, and gives its number. */
int32_t hx_reader_add(hx_reader *reader, const char *source, int64_t bytes, char *room);

/* Starts the batch's reads, in order. */
void hx_reader_start(hx_reader *reader);

/* Any threads may call these two. The first says no until some waiting has noticed the arrival. */
bool hx_reader_has(const hx_reader *reader, int32_t number);
void hx_reader_await(hx_reader *reader, int32_t number);

/* Waits for the whole batch, and empties it. */
void hx_reader_finish(hx_reader *reader);

#endif
