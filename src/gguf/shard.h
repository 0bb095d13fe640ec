/* The reader's insides. A model is one or more shards, each a whole GGUF file; the first has the
 * model's keys. */
#ifndef HX_GGUF_SHARD_H
#define HX_GGUF_SHARD_H

#include "base/status.h"
#include "gguf/gguf.h"
#include "gguf/layout.h"
#include "gguf/mapping.h"

/* Each costs a descriptor, and an fstat in every check. Some models have a shard a tensor. */
enum { HX_GGUF_MAX_WATCHED_SHARDS = 128 };

/* Far above real models, and low enough that any file is judged within a second and 200 MB. */
enum {
    HX_GGUF_MAX_HEADER_BYTES = 96 << 20,
    HX_GGUF_MAX_KEYS = 16384,
    HX_GGUF_MAX_KEY_BYTES = 1024,
    HX_GGUF_MAX_TENSORS = 131072,
    HX_GGUF_MAX_SHARDS = 4096,
    HX_GGUF_MAX_ALIGNMENT = 1 << 21,
};

typedef struct hx_gguf_key {
    hx_gguf_text name;
    hx_gguf_value_type type; /* of the elements, for an array */
    bool is_array;
    int64_t count;
    const char *values;
} hx_gguf_key;

typedef struct hx_gguf_shard {
    const char *bytes;
    size_t size;
    hx_mapping *mapping; /* NULL if the memory is the caller's */
} hx_gguf_shard;

struct hx_gguf {
    hx_gguf_key *keys; /* sorted by hx_gguf_compare_keys */
    int64_t key_count;
    hx_gguf_tensor *tensors;
    int64_t tensor_count;
    hx_gguf_shard *shards;
    int64_t shard_count;
};

/* A place in a shard's header. */
typedef struct hx_gguf_cursor {
    hx_gguf_shard shard;
    size_t position;
    size_t header_limit; /* what earlier shards have left of HX_GGUF_MAX_HEADER_BYTES */
    uint64_t tensor_count;
} hx_gguf_cursor;

/* Reads a shard from its start to the end of its keys, which the caller frees even on failure. */
hx_status hx_gguf_parse_keys(hx_gguf_cursor *cursor, hx_gguf *file);

/* Goes on from there, and appends the shard's tensors to the file's. */
hx_status hx_gguf_parse_tensors(hx_gguf_cursor *cursor, int64_t alignment, hx_gguf *file);

/* For qsort and bsearch. */
int hx_gguf_compare_keys(const void *a, const void *b);

/* Say what a file with the wrong magic number is instead, and what an unsupported type is. */
hx_status hx_gguf_refuse_foreign_file(hx_gguf_shard shard);
hx_status hx_gguf_refuse_tensor_type(uint32_t type);

#endif
