/* Reads GGUF files of versions 2 and 3. Opening checks the whole structure, so everything handed
 * out here lies inside the file. It all points into the mapping and lasts until hx_gguf_close. */
#ifndef HX_GGUF_GGUF_H
#define HX_GGUF_GGUF_H

#include <string.h>

#include "gguf/mapping.h"
#include "hexpert/kernels.h"

enum { HX_GGUF_MAX_DIMS = 4, HX_GGUF_NAME_CAPACITY = 128 };

typedef struct hx_gguf hx_gguf;

/* ---- Files ---------------------------------------------------------------------------------- */

/* Maps a file, or all shards of a split model given any of them. Refuses a tensor whose type
 * hexpert lacks. */
hx_status hx_gguf_open(const char *path, hx_gguf **file);

/* The same for the keys alone: it lists no tensors, so their types don't matter. */
hx_status hx_gguf_open_metadata(const char *path, hx_gguf **file);

/* Reads an unsplit file from memory, which must be 8-byte aligned and outlive `file`. */
hx_status hx_gguf_open_memory(const void *bytes, size_t size, hx_gguf **file);

void hx_gguf_close(hx_gguf *file);

uint64_t hx_gguf_file_bytes(const hx_gguf *file); /* of all shards */

/* Fails, from then on, once a shard has been written to or cut short, or could not be read. What
 * was read from the mapping is sound if this succeeds afterwards. It costs an fstat a shard. */
hx_status hx_gguf_check_unchanged(const hx_gguf *file);

/* ---- Keys ----------------------------------------------------------------------------------- */

/* Bytes as the file has them: not terminated, and not always valid UTF-8. */
typedef struct hx_gguf_text {
    const char *data;
    size_t length;
} hx_gguf_text;

/* For printf: "%.*s". Long text is cut. */
#define HX_GGUF_TEXT_ARGS(text) (int)((text).length < 200 ? (text).length : 200), (text).data

static inline bool hx_gguf_text_is(hx_gguf_text text, const char *expected) {
    return text.length == strlen(expected) &&
           (text.length == 0 || memcmp(text.data, expected, text.length) == 0);
}

/* An absent optional key leaves the output as it was, so set the default first. */
typedef enum hx_gguf_need { HX_GGUF_REQUIRED, HX_GGUF_OPTIONAL } hx_gguf_need;

bool hx_gguf_has(const hx_gguf *file, const char *key);

/* Whether the key is there, and holds this string. */
bool hx_gguf_says(const hx_gguf *file, const char *key, const char *text);

/* The name of some key with this prefix. Its `data` is NULL if there is none. */
hx_gguf_text hx_gguf_key_starting(const hx_gguf *file, const char *prefix);

/* How many values a key holds: 0 if it is absent, and 1 if it is no array. */
int64_t hx_gguf_value_count(const hx_gguf *file, const char *key);

/* The getters' errors name the key. Integers and booleans may be stored as any integer type, and
 * floats as any number. A number may also be stored once per layer, if the values are all equal. */
hx_status hx_gguf_get_int(const hx_gguf *file, const char *key, hx_gguf_need need, int64_t low,
                          int64_t high, int64_t *value); /* refuses values outside [low, high] */
hx_status hx_gguf_get_float(const hx_gguf *file, const char *key, hx_gguf_need need,
                            double *value); /* refuses NaN and infinity */
hx_status hx_gguf_get_bool(const hx_gguf *file, const char *key, hx_gguf_need need, bool *value);
hx_status hx_gguf_get_text(const hx_gguf *file, const char *key, hx_gguf_need need,
                           hx_gguf_text *value);

/* Fill `values` from an array of exactly `count` numbers (one per layer or per token), or from one
 * number that holds for all. Floats may be infinite here, but not NaN. */
hx_status hx_gguf_get_ints(const hx_gguf *file, const char *key, hx_gguf_need need, int64_t count,
                           int32_t *values);
hx_status hx_gguf_get_floats(const hx_gguf *file, const char *key, hx_gguf_need need, int64_t count,
                             float *values);

/* Likewise for a required key, whose integers must be from `low` to `high`. */
hx_status hx_gguf_get_longs(const hx_gguf *file, const char *key, int64_t count, int64_t low,
                            int64_t high, int64_t *values);

/* An array of strings, read in order: call hx_gguf_next_text `count` times. */
typedef struct hx_gguf_texts {
    int64_t count;
    const char *next;
} hx_gguf_texts;

hx_status hx_gguf_get_texts(const hx_gguf *file, const char *key, hx_gguf_need need,
                            hx_gguf_texts *texts);
hx_gguf_text hx_gguf_next_text(hx_gguf_texts *texts);

/* ---- Tensors -------------------------------------------------------------------------------- */

typedef struct hx_gguf_tensor {
    char name[HX_GGUF_NAME_CAPACITY];
    hx_type type;
    int32_t dims;
    int64_t shape[HX_GGUF_MAX_DIMS]; /* the row length first; 1 beyond `dims`, and never 0 */
    int64_t bytes;
    const void *data;
} hx_gguf_tensor;

/* The tensors of all shards, in order of name. */
int64_t hx_gguf_tensor_count(const hx_gguf *file);
const hx_gguf_tensor *hx_gguf_tensor_at(const hx_gguf *file, int64_t index);

/* NULL if there is none. */
const hx_gguf_tensor *hx_gguf_find_tensor(const hx_gguf *file, const char *name);

/* Calls each "blk.N.`old_name`" "blk.N.`new_name`", unless the new name is in use. It moves the
 * tensors in their list, so it must come before any is looked up. */
void hx_gguf_rename_tensors(hx_gguf *file, const char *old_name, const char *new_name);

/* hx_mapping_advise, for a part of a tensor's data. */
void hx_gguf_advise(const hx_gguf *file, const char *start, int64_t bytes, hx_page_advice advice);

/* hx_mapping_find_direct, for a byte of a tensor's data. */
bool hx_gguf_find_direct(const hx_gguf *file, const char *byte, hx_file_place *place);

/* Has what is not yet cached read into huge pages, where the file system has them. */
void hx_gguf_want_huge_pages(const hx_gguf *file);

/* Takes a tensor's pages out of this process's memory, after it was copied elsewhere. The data
 * stays valid: reading it again goes back to the file. */
void hx_gguf_release_pages(const hx_gguf *file, const hx_gguf_tensor *tensor);

#endif
