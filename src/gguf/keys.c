/* Typed access to keys. Writers disagree on how wide a number is, and some store one per layer. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "gguf/shard.h"

typedef enum kind { KIND_INTEGER, KIND_NUMBER, KIND_STRING, KIND_STRINGS } kind;

int hx_gguf_compare_keys(const void *a, const void *b) {
    const hx_gguf_text first = ((const hx_gguf_key *)a)->name;
    const hx_gguf_text second = ((const hx_gguf_key *)b)->name;
    if (first.length != second.length) {
        return first.length < second.length ? -1 : 1;
    }
    return memcmp(first.data, second.data, first.length);
}

static const hx_gguf_key *find_key(const hx_gguf *file, const char *name) {
    const hx_gguf_key wanted = {.name = {name, strlen(name)}};
    return bsearch(&wanted, file->keys, (size_t)file->key_count, sizeof wanted,
                   hx_gguf_compare_keys);
}

bool hx_gguf_has(const hx_gguf *file, const char *key) {
    return find_key(file, key) != NULL;
}

bool hx_gguf_says(const hx_gguf *file, const char *key, const char *text) {
    hx_gguf_text value = {0};
    return hx_gguf_get_text(file, key, HX_GGUF_OPTIONAL, &value) == HX_OK && value.data &&
           hx_gguf_text_is(value, text);
}

hx_gguf_text hx_gguf_key_starting(const hx_gguf *file, const char *prefix) {
    for (int64_t i = 0; i < file->key_count; i++) {
        const hx_gguf_text name = file->keys[i].name;
        if (name.length >= strlen(prefix) && memcmp(name.data, prefix, strlen(prefix)) == 0) {
            return name;
        }
    }
    return (hx_gguf_text){0};
}

int64_t hx_gguf_value_count(const hx_gguf *file, const char *key) {
    const hx_gguf_key *found = find_key(file, key);
    return found ? found->count : 0;
}

static kind kind_of(const hx_gguf_key *key) {
    if (key->type == HX_GGUF_STRING) {
        return key->is_array ? KIND_STRINGS : KIND_STRING;
    }
    return key->type == HX_GGUF_F32 || key->type == HX_GGUF_F64 ? KIND_NUMBER : KIND_INTEGER;
}

/* Succeeds with a NULL key if an optional one is absent. */
static hx_status look_up(const hx_gguf *file, const char *name, hx_gguf_need need, kind wanted,
                         const hx_gguf_key **key) {
    static const char *const kinds[] = {"an integer", "a floating-point number", "a string",
                                        "an array of strings"};
    /* A string's length is read from the file again, so it must be the one that was checked. */
    HX_TRY(file->shards ? hx_mapping_check(file->shards[0].mapping) : HX_OK);
    *key = find_key(file, name);
    if (!*key) {
        return need == HX_GGUF_OPTIONAL ? HX_OK : HX_FAIL(HX_ERROR_DATA, "key %s is missing", name);
    }
    const kind found = kind_of(*key);
    if (found != wanted && !(found == KIND_INTEGER && wanted == KIND_NUMBER)) {
        return HX_FAIL(HX_ERROR_DATA, "key %s holds %s; expected %s", name, kinds[found],
                       kinds[wanted]);
    }
    return HX_OK;
}

/* ---- Numbers -------------------------------------------------------------------------------- */

/* A U64 above INT64_MAX comes out as INT64_MAX. */
static int64_t integer_at(const hx_gguf_key *key, int64_t index) {
    const unsigned bytes = hx_gguf_value_bytes(key->type);
    uint64_t bits = 0;
    memcpy(&bits, key->values + index * bytes, bytes);
    switch (key->type) {
    case HX_GGUF_I8:
        return (int8_t)bits;
    case HX_GGUF_I16:
        return (int16_t)bits;
    case HX_GGUF_I32:
        return (int32_t)bits;
    case HX_GGUF_I64:
        return (int64_t)bits;
    default:
        return bits > INT64_MAX ? INT64_MAX : (int64_t)bits;
    }
}

static double number_at(const hx_gguf_key *key, int64_t index) {
    if (key->type == HX_GGUF_F32) {
        float value;
        memcpy(&value, key->values + index * sizeof value, sizeof value);
        return value;
    }
    if (key->type == HX_GGUF_F64) {
        double value;
        memcpy(&value, key->values + index * sizeof value, sizeof value);
        return value;
    }
    return (double)integer_at(key, index);
}

static hx_status check_uniform(const hx_gguf_key *key, const char *name) {
    if (key->count == 0) {
        return HX_FAIL(HX_ERROR_DATA, "key %s is an empty array; expected a number", name);
    }
    const unsigned bytes = hx_gguf_value_bytes(key->type);
    if (memcmp(key->values, key->values + bytes, (size_t)(key->count - 1) * bytes) != 0) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "key %s differs from layer to layer, which is not supported", name);
    }
    return HX_OK;
}

static hx_status check_count(const hx_gguf_key *key, const char *name, int64_t count) {
    if (key->is_array && key->count != count) {
        return HX_FAIL(HX_ERROR_DATA, "key %s has %" PRId64 " values; expected %" PRId64, name,
                       key->count, count);
    }
    return HX_OK;
}

static hx_status check_range(const char *name, int64_t value, int64_t low, int64_t high) {
    if (value < low || value > high) {
        return HX_FAIL(HX_ERROR_DATA, "key %s is %" PRId64 "; expected %" PRId64 " to %" PRId64,
                       name, value, low, high);
    }
    return HX_OK;
}

hx_status hx_gguf_get_int(const hx_gguf *file, const char *key, hx_gguf_need need, int64_t low,
                          int64_t high, int64_t *value) {
    const hx_gguf_key *found = NULL;
    HX_TRY(look_up(file, key, need, KIND_INTEGER, &found));
    if (found) {
        HX_TRY(check_uniform(found, key));
        HX_TRY(check_range(key, integer_at(found, 0), low, high));
        *value = integer_at(found, 0);
    }
    return HX_OK;
}

hx_status hx_gguf_get_float(const hx_gguf *file, const char *key, hx_gguf_need need,
                            double *value) {
    const hx_gguf_key *found = NULL;
    HX_TRY(look_up(file, key, need, KIND_NUMBER, &found));
    if (found) {
        HX_TRY(check_uniform(found, key));
        const double number = number_at(found, 0);
        if (!isfinite(number)) {
            return HX_FAIL(HX_ERROR_DATA, "key %s is %g; expected a finite number", key, number);
        }
        *value = number;
    }
    return HX_OK;
}

hx_status hx_gguf_get_bool(const hx_gguf *file, const char *key, hx_gguf_need need, bool *value) {
    int64_t number = -1;
    HX_TRY(hx_gguf_get_int(file, key, need, 0, 1, &number));
    if (number >= 0) {
        *value = number == 1;
    }
    return HX_OK;
}

hx_status hx_gguf_get_ints(const hx_gguf *file, const char *key, hx_gguf_need need, int64_t count,
                           int32_t *values) {
    const hx_gguf_key *found = NULL;
    HX_TRY(look_up(file, key, need, KIND_INTEGER, &found));
    if (!found) {
        return HX_OK;
    }
    HX_TRY(check_count(found, key, count));
    for (int64_t i = 0; i < count; i++) {
        const int64_t value = integer_at(found, found->is_array ? i : 0);
        HX_TRY(check_range(key, value, INT32_MIN, INT32_MAX));
        values[i] = (int32_t)value;
    }
    return HX_OK;
}

hx_status hx_gguf_get_longs(const hx_gguf *file, const char *key, int64_t count, int64_t low,
                            int64_t high, int64_t *values) {
    const hx_gguf_key *found = NULL;
    HX_TRY(look_up(file, key, HX_GGUF_REQUIRED, KIND_INTEGER, &found));
    HX_TRY(check_count(found, key, count));
    for (int64_t i = 0; i < count; i++) {
        values[i] = integer_at(found, found->is_array ? i : 0);
        HX_TRY(check_range(key, values[i], low, high));
    }
    return HX_OK;
}

hx_status hx_gguf_get_floats(const hx_gguf *file, const char *key, hx_gguf_need need, int64_t count,
                             float *values) {
    const hx_gguf_key *found = NULL;
    HX_TRY(look_up(file, key, need, KIND_NUMBER, &found));
    if (!found) {
        return HX_OK;
    }
    HX_TRY(check_count(found, key, count));
    for (int64_t i = 0; i < count; i++) {
        values[i] = (float)number_at(found, found->is_array ? i : 0);
        if (isnan(values[i])) {
            return HX_FAIL(HX_ERROR_DATA, "key %s holds NaN at index %" PRId64, key, i);
        }
    }
    return HX_OK;
}

/* ---- Strings -------------------------------------------------------------------------------- */

hx_gguf_text hx_gguf_next_text(hx_gguf_texts *texts) {
    uint64_t length = 0;
    memcpy(&length, texts->next, sizeof length);
    const hx_gguf_text text = {texts->next + sizeof length, length};
    texts->next = text.data + length;
    return text;
}

hx_status hx_gguf_get_text(const hx_gguf *file, const char *key, hx_gguf_need need,
                           hx_gguf_text *value) {
    const hx_gguf_key *found = NULL;
    HX_TRY(look_up(file, key, need, KIND_STRING, &found));
    if (found) {
        *value = hx_gguf_next_text(&(hx_gguf_texts){1, found->values});
    }
    return HX_OK;
}

hx_status hx_gguf_get_texts(const hx_gguf *file, const char *key, hx_gguf_need need,
                            hx_gguf_texts *texts) {
    const hx_gguf_key *found = NULL;
    HX_TRY(look_up(file, key, need, KIND_STRINGS, &found));
    if (found) {
        *texts = (hx_gguf_texts){found->count, found->values};
    }
    return HX_OK;
}
