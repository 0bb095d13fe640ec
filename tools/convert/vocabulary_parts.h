/* What the parts of the tokenizer converter share. */
#ifndef HX_CONVERT_VOCABULARY_PARTS_H
#define HX_CONVERT_VOCABULARY_PARTS_H

#include "convert/folder.h"
#include "gguf/writer.h"
#include "text/keys.h"

typedef struct hx_tokenizer_source {
    const char *folder;
    json_t *tokenizer; /* tokenizer.json */
    json_t *model;     /* its "model" */
    json_t *settings;  /* tokenizer_config.json; this and the next three may be NULL */
    json_t *roles;     /* special_tokens_map.json */
    json_t *config;    /* config.json */
    json_t *generation;

    int64_t size;
    hx_gguf_text *spellings; /* `data` is NULL for an id that nothing has */
} hx_tokenizer_source;

static inline hx_gguf_text hx_json_text(const json_t *string) {
    return (hx_gguf_text){json_string_value(string), json_string_length(string)};
}

/* Whether `object` has `key`, with this string as its value. */
static inline bool hx_json_says(const json_t *object, const char *key, const char *value) {
    const json_t *member = json_object_get(object, key);
    return json_is_string(member) && hx_gguf_text_is(hx_json_text(member), value);
}

static inline bool hx_same_text(hx_gguf_text a, hx_gguf_text b) {
    return a.data && b.data && a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}

/* A whole number in [0, limit), or -1. */
static inline int64_t hx_json_id(const json_t *number, int64_t limit) {
    int64_t id = 0;
    return hx_json_whole(number, 0, limit - 1, &id) ? id : -1;
}

/* Recognizes the normalizer and pre-tokenizer, and writes the keys that name them. A
 * vocabulary that lists no merges has scores instead. */
hx_status hx_put_tokenizer_steps(const hx_tokenizer_source *source, hx_gguf_writer *writer,
                                 bool *lists_merges);

/* Writes which tokens begin and end a text, and which are never drawn. */
hx_status hx_put_token_roles(const hx_tokenizer_source *source, hx_gguf_writer *writer);

#endif
