/* Which tokens begin and end a text. Checkpoints say so in up to five files. */
#include <stdio.h>
#include <stdlib.h>

#include "convert/vocabulary_parts.h"

enum { KEY_CAPACITY = 64 };

/* A token is named by its spelling, or by an object that has it as "content". */
static int64_t id_of(const hx_tokenizer_source *source, const json_t *token) {
    const hx_gguf_text spelling =
        hx_json_text(json_is_object(token) ? json_object_get(token, "content") : token);
    for (int64_t id = source->size - 1; id >= 0; id--) {
        if (hx_same_text(source->spellings[id], spelling)) {
            return id;
        }
    }
    return -1;
}

/* Of one number or a list of them, the first id other than `known` that has `skipped` before it. */
static int64_t listed_id(const hx_tokenizer_source *source, const json_t *ids, int64_t known,
                         int skipped) {
    const size_t count = json_is_array(ids) ? json_array_size(ids) : 1;
    for (size_t i = 0; i < count; i++) {
        const int64_t id =
            hx_json_id(json_is_array(ids) ? json_array_get(ids, i) : ids, source->size);
        if (id >= 0 && id != known && skipped-- == 0) {
            return id;
        }
    }
    return -1;
}

static int64_t find_role(const hx_tokenizer_source *source, const char *role) {
    char key[KEY_CAPACITY];
    snprintf(key, sizeof key, "%s_token", role);
    int64_t id = id_of(source, json_object_get(source->settings, key));
    id = id >= 0 ? id : id_of(source, json_object_get(source->roles, key));
    id = id >= 0 ? id : id_of(source, json_object_get(source->model, key));
    snprintf(key, sizeof key, "%s_token_id", role);
    return id >= 0 ? id : listed_id(source, json_object_get(source->config, key), -1, 0);
}

/* The token that the post-processor puts before every text, or -1. */
static int64_t leading_token(const hx_tokenizer_source *source) {
    const json_t *whole = json_object_get(source->tokenizer, "post_processor");
    const json_t *list = json_object_get(whole, "processors");
    for (size_t i = 0; i < (list ? json_array_size(list) : 1); i++) {
        const json_t *step = list ? json_array_get(list, i) : whole;
        const json_t *first = json_array_get(json_object_get(step, "single"), 0);
        const json_t *name = json_object_get(json_object_get(first, "SpecialToken"), "id");
        if (name) {
            return id_of(source, name);
        }
    }
    return -1;
}

static void put_id(hx_gguf_writer *writer, const char *key, int64_t id) {
    if (id >= 0) {
        hx_gguf_put_u32(writer, key, (uint32_t)id);
    }
}

static hx_status put_suppressed(const hx_tokenizer_source *source, hx_gguf_writer *writer) {
    const json_t *listed = json_object_get(source->generation, "suppress_tokens");
    int32_t *ids = calloc(json_array_size(listed) + 1, sizeof *ids);
    if (!ids) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for suppress_tokens");
    }
    int64_t count = 0;
    for (size_t i = 0; i < json_array_size(listed); i++) {
        ids[count] = (int32_t)hx_json_id(json_array_get(listed, i), source->size);
        count += ids[count] >= 0;
    }
    if (count > 0) {
        hx_gguf_put_i32s(writer, HX_KEY_SUPPRESSED_IDS, ids, count);
    }
    free(ids);
    return HX_OK;
}

hx_status hx_put_token_roles(const hx_tokenizer_source *source, hx_gguf_writer *writer) {
    const int64_t leading = leading_token(source);
    const int64_t bos = leading >= 0 ? leading : find_role(source, "bos");
    const json_t *stated = json_object_get(source->settings, "add_bos_token");
    const bool adds_bos = json_is_boolean(stated) ? json_is_true(stated) : leading >= 0;
    if (adds_bos && bos < 0) {
        return HX_FAIL(HX_ERROR_DATA, "tokenizer_config.json sets add_bos_token, but its bos_token "
                                      "is missing or not in tokenizer.json");
    }
    const int64_t eos = find_role(source, "eos");
    put_id(writer, HX_KEY_BOS_ID, bos);
    put_id(writer, HX_KEY_EOS_ID, eos);
    const json_t *ends = json_object_get(source->generation, "eos_token_id");
    put_id(writer, HX_KEY_EOT_ID, listed_id(source, ends, eos, 0));
    put_id(writer, HX_KEY_EOM_ID, listed_id(source, ends, eos, 1));
    put_id(writer, HX_KEY_UNKNOWN_ID, find_role(source, "unk"));
    put_id(writer, HX_KEY_PADDING_ID, find_role(source, "pad"));
    hx_gguf_put_bool(writer, HX_KEY_ADDS_BOS, adds_bos);
    return put_suppressed(source, writer);
}
