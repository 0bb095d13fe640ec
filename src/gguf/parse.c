/* Parses and checks one shard's header. No count from the file is used before it has been held
 * against the file's size and a limit. */
#include <inttypes.h>
#include <stdlib.h>

#include "format/format.h"
#include "gguf/shard.h"

#define DAMAGED(...) HX_FAIL(HX_ERROR_DATA, __VA_ARGS__)

/* ---- Fields --------------------------------------------------------------------------------- */

static hx_status take(hx_gguf_cursor *cursor, uint64_t bytes, const char *field,
                      const char **start) {
    if (bytes > cursor->header_limit - cursor->position) {
        return DAMAGED("%s of %" PRIu64 " bytes takes the header past its limit of %d MiB", field,
                       bytes, HX_GGUF_MAX_HEADER_BYTES >> 20);
    }
    if (bytes > cursor->shard.size - cursor->position) {
        return DAMAGED("the file is cut off or damaged at the %s: expected at least %" PRIu64
                       " bytes, found %zu; download it again",
                       field, cursor->position + bytes, cursor->shard.size);
    }
    *start = cursor->shard.bytes + cursor->position;
    cursor->position += bytes;
    return HX_OK;
}

static hx_status read_field(hx_gguf_cursor *cursor, const char *field, void *value, size_t bytes) {
    const char *start = NULL;
    HX_TRY(take(cursor, bytes, field, &start));
    memcpy(value, start, bytes);
    return HX_OK;
}

#define READ(cursor, field, value) read_field((cursor), (field), (value), sizeof *(value))

static hx_status read_count(hx_gguf_cursor *cursor, const char *field, uint64_t limit,
                            uint64_t *count) {
    HX_TRY(READ(cursor, field, count));
    if (*count > limit) {
        return DAMAGED("the %s is %" PRIu64 ", and the limit is %" PRIu64, field, *count, limit);
    }
    return HX_OK;
}

static hx_status read_name(hx_gguf_cursor *cursor, uint64_t limit, hx_gguf_text *name) {
    uint64_t length = 0;
    HX_TRY(read_count(cursor, "name length", limit, &length));
    HX_TRY(take(cursor, length, "name", &name->data));
    if (length == 0 || memchr(name->data, 0, length)) {
        return DAMAGED("the name is empty or holds a zero byte");
    }
    name->length = length;
    return HX_OK;
}

/* Says which key or tensor the failure was in: by name, if it got that far. */
static hx_status blame(hx_status status, const char *kind, uint64_t index, hx_gguf_text name) {
    if (name.length == 0) {
        return HX_FAIL(status, "%s number %" PRIu64 ": %s", kind, index, hx_last_error());
    }
    return HX_FAIL(status, "%s %.*s: %s", kind, HX_GGUF_TEXT_ARGS(name), hx_last_error());
}

/* ---- Keys ----------------------------------------------------------------------------------- */

static hx_status read_signature(hx_gguf_cursor *cursor) {
    if (cursor->shard.size < HX_GGUF_MAGIC_BYTES ||
        memcmp(cursor->shard.bytes, HX_GGUF_MAGIC, HX_GGUF_MAGIC_BYTES) != 0) {
        return hx_gguf_refuse_foreign_file(cursor->shard);
    }
    uint32_t magic = 0;
    uint32_t version = 0;
    HX_TRY(READ(cursor, "magic", &magic));
    HX_TRY(READ(cursor, "version", &version));
    if (version == 2 || version == 3) {
        return HX_OK;
    }
    if (__builtin_bswap32(version) == 3) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "the file is big-endian; use a little-endian one");
    }
    return HX_FAIL(HX_ERROR_UNSUPPORTED,
                   "GGUF version %" PRIu32 " is not supported; use a file of version 2 or 3",
                   version);
}

static hx_status read_value_type(hx_gguf_cursor *cursor, hx_gguf_value_type *type) {
    uint32_t number = 0;
    HX_TRY(READ(cursor, "value type", &number));
    if (number >= HX_GGUF_VALUE_TYPE_COUNT) {
        return DAMAGED("value type %" PRIu32 " does not exist", number);
    }
    *type = (hx_gguf_value_type)number;
    return HX_OK;
}

static hx_status skip_strings(hx_gguf_cursor *cursor, uint64_t count) {
    for (uint64_t i = 0; i < count; i++) {
        uint64_t length = 0;
        const char *text = NULL;
        HX_TRY(READ(cursor, "string length", &length));
        HX_TRY(take(cursor, length, "string", &text));
    }
    return HX_OK;
}

static hx_status read_key(hx_gguf_cursor *cursor, hx_gguf_key *key) {
    HX_TRY(read_name(cursor, HX_GGUF_MAX_KEY_BYTES, &key->name));
    HX_TRY(read_value_type(cursor, &key->type));
    uint64_t count = 1;
    key->is_array = key->type == HX_GGUF_ARRAY;
    if (key->is_array) {
        HX_TRY(read_value_type(cursor, &key->type));
        if (key->type == HX_GGUF_ARRAY) {
            return HX_FAIL(HX_ERROR_UNSUPPORTED, "arrays of arrays are not supported");
        }
        const uint64_t limit = HX_GGUF_MAX_HEADER_BYTES / hx_gguf_value_bytes(key->type);
        HX_TRY(read_count(cursor, "array length", limit, &count));
    }
    key->count = (int64_t)count;
    if (key->type == HX_GGUF_STRING) {
        key->values = cursor->shard.bytes + cursor->position;
        return skip_strings(cursor, count);
    }
    return take(cursor, count * hx_gguf_value_bytes(key->type), "value", &key->values);
}

hx_status hx_gguf_parse_keys(hx_gguf_cursor *cursor, hx_gguf *file) {
    uint64_t count = 0;
    HX_TRY(read_signature(cursor));
    HX_TRY(read_count(cursor, "tensor count", HX_GGUF_MAX_TENSORS, &cursor->tensor_count));
    HX_TRY(read_count(cursor, "key count", HX_GGUF_MAX_KEYS, &count));
    hx_gguf_key *keys = file->keys = calloc(count + 1, sizeof *keys);
    if (!keys) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of keys");
    }
    for (uint64_t i = 0; i < count; i++) {
        const hx_status status = read_key(cursor, &keys[i]);
        if (status != HX_OK) {
            return blame(status, "key", i, keys[i].name);
        }
    }
    qsort(keys, count, sizeof *keys, hx_gguf_compare_keys);
    for (uint64_t i = 1; i < count; i++) {
        if (hx_gguf_compare_keys(&keys[i - 1], &keys[i]) == 0) {
            return DAMAGED("key %.*s appears twice", HX_GGUF_TEXT_ARGS(keys[i].name));
        }
    }
    file->key_count = (int64_t)count;
    return HX_OK;
}

/* ---- Tensors -------------------------------------------------------------------------------- */

/* No real tensor comes near this, and sums of a few such sizes can't overflow. */
#define MAX_EXTENT (INT64_C(1) << 56)

typedef struct placement {
    uint64_t offset; /* from the start of the shard's data */
    hx_gguf_tensor *tensor;
} placement;

static hx_status read_shape(hx_gguf_cursor *cursor, hx_gguf_tensor *tensor, int64_t *values) {
    uint32_t dims = 0;
    HX_TRY(READ(cursor, "dimension count", &dims));
    if (dims > HX_GGUF_MAX_DIMS) {
        return DAMAGED("the dimension count is %" PRIu32 ", and the limit is %d", dims,
                       HX_GGUF_MAX_DIMS);
    }
    tensor->dims = (int32_t)dims;
    *values = 1;
    for (uint32_t i = 0; i < HX_GGUF_MAX_DIMS; i++) {
        uint64_t length = 1;
        if (i < dims) {
            HX_TRY(READ(cursor, "shape", &length));
        }
        if (length == 0 || length > (uint64_t)(MAX_EXTENT / *values)) {
            return DAMAGED("dimension %" PRIu32 " of its shape is %" PRIu64 ", which %s", i, length,
                           length == 0 ? "leaves it empty" : "overflows its size");
        }
        tensor->shape[i] = (int64_t)length;
        *values *= tensor->shape[i];
    }
    return HX_OK;
}

/* Some of Gemma's assistants hold a list of I32 that nothing reads, so only its size matters. */
static hx_type type_of(const hx_gguf_tensor *tensor, uint32_t number) {
    enum { I32 = 26 };
    const bool is_unread = number == I32 && strcmp(tensor->name, "masked_embd_ordering") == 0;
    return is_unread ? HX_F32 : (hx_type)number;
}

static hx_status read_tensor(hx_gguf_cursor *cursor, hx_gguf_text *name, placement *place) {
    hx_gguf_tensor *tensor = place->tensor;
    int64_t values = 0;
    uint32_t type = 0;
    HX_TRY(read_name(cursor, sizeof tensor->name - 1, name));
    memcpy(tensor->name, name->data, name->length);
    HX_TRY(read_shape(cursor, tensor, &values));
    HX_TRY(READ(cursor, "type", &type));
    const hx_format *format = hx_format_of(type_of(tensor, type));
    if (!format) {
        return hx_gguf_refuse_tensor_type(type);
    }
    if (tensor->shape[0] % format->block_values != 0) {
        return DAMAGED("its row length %" PRId64 " is no multiple of %s's block of %d",
                       tensor->shape[0], format->name, format->block_values);
    }
    tensor->type = format->type;
    tensor->bytes = hx_type_bytes(format->type, values);
    return read_count(cursor, "offset", MAX_EXTENT, &place->offset);
}

static int compare_offsets(const void *a, const void *b) {
    const uint64_t first = ((const placement *)a)->offset;
    const uint64_t second = ((const placement *)b)->offset;
    return (first > second) - (first < second);
}

/* Writers leave only padding between tensors, so a gap is as sure a sign of a damaged shape or type
 * as an overlap. */
static hx_status check_packing(placement *places, uint64_t count, int64_t alignment, int64_t *end) {
    qsort(places, count, sizeof *places, compare_offsets);
    *end = 0;
    for (uint64_t i = 0; i < count; i++) {
        const int64_t offset = (int64_t)places[i].offset;
        const int64_t expected = hx_round_up(*end, alignment);
        if (offset != expected) {
            const char *fault = offset % alignment != 0 ? "breaks general.alignment after"
                                : offset < expected     ? "overlaps"
                                                        : "leaves a gap after";
            return DAMAGED("tensor %s: offset %" PRId64 " %s %s; expected %" PRId64,
                           places[i].tensor->name, offset, fault,
                           i > 0 ? places[i - 1].tensor->name : "the header", expected);
        }
        *end = offset + places[i].tensor->bytes;
    }
    return HX_OK;
}

static hx_status read_tensors(hx_gguf_cursor *cursor, int64_t alignment, hx_gguf_tensor *tensors,
                              placement *places) {
    const uint64_t count = cursor->tensor_count;
    for (uint64_t i = 0; i < count; i++) {
        hx_gguf_text name = {0};
        tensors[i] = (hx_gguf_tensor){0};
        places[i].tensor = &tensors[i];
        const hx_status status = read_tensor(cursor, &name, &places[i]);
        if (status != HX_OK) {
            return blame(status, "tensor", i, name);
        }
    }
    int64_t data_bytes = 0;
    HX_TRY(check_packing(places, count, alignment, &data_bytes));
    const int64_t data_start = hx_round_up((int64_t)cursor->position, alignment);
    for (uint64_t i = 0; i < count; i++) {
        hx_gguf_tensor *tensor = places[i].tensor;
        if (data_start + places[i].offset + tensor->bytes > cursor->shard.size) {
            return DAMAGED("the file is cut off in tensor %s: expected %" PRId64
                           " bytes, found %zu; download it again",
                           tensor->name, data_start + data_bytes, cursor->shard.size);
        }
        tensor->data = cursor->shard.bytes + data_start + places[i].offset;
    }
    return HX_OK;
}

hx_status hx_gguf_parse_tensors(hx_gguf_cursor *cursor, int64_t alignment, hx_gguf *file) {
    const int64_t total = file->tensor_count + (int64_t)cursor->tensor_count;
    if (total > HX_GGUF_MAX_TENSORS) {
        return DAMAGED("the tensor count of all shards passes the limit of %d",
                       HX_GGUF_MAX_TENSORS);
    }
    hx_gguf_tensor *tensors = realloc(file->tensors, (size_t)(total + 1) * sizeof *tensors);
    file->tensors = tensors ? tensors : file->tensors;
    placement *places = calloc(cursor->tensor_count + 1, sizeof *places);
    const hx_status status =
        tensors && places ? read_tensors(cursor, alignment, tensors + file->tensor_count, places)
                          : HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of tensors");
    free(places);
    file->tensor_count = status == HX_OK ? total : file->tensor_count;
    return status;
}
