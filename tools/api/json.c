#include "api/json.h"

#include <string.h>
#include <sys/random.h>
#include <utf8proc.h>

enum { JSON_FLAGS = JSON_COMPACT | JSON_ENCODE_ANY, FLOAT_DIGITS = 9, ID_CHARACTERS = 24 };

void hx_make_id(char id[HX_ID_BYTES], const char *prefix) {
    static const char ALPHABET[] = "abcdefghijklmnopqrstuvwxyz234567";
    unsigned char random[ID_CHARACTERS] = {0};
    (void)!getrandom(random, sizeof random, 0);
    char *end = stpcpy(id, prefix);
    for (size_t i = 0; i < sizeof random; i++) {
        *end++ = ALPHABET[random[i] % strlen(ALPHABET)];
    }
    *end = '\0';
}

/* ---- Strings -------------------------------------------------------------------------------- */

static const char *bytes_of(struct evbuffer *buffer) {
    return buffer && evbuffer_get_length(buffer) > 0 ? (const char *)evbuffer_pullup(buffer, -1)
                                                     : "";
}

json_t *hx_json_text(const char *bytes, size_t length) {
    json_t *text = json_stringn(bytes, length);
    struct evbuffer *mended = text || !bytes ? NULL : evbuffer_new();
    for (size_t at = 0; mended && at < length;) {
        utf8proc_int32_t character = 0;
        const utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)bytes + at,
                                                       (utf8proc_ssize_t)(length - at), &character);
        evbuffer_add(mended, size > 0 ? bytes + at : "\xef\xbf\xbd", size > 0 ? (size_t)size : 3);
        at += size > 0 ? (size_t)size : 1;
    }
    if (mended) {
        text = json_stringn(bytes_of(mended), evbuffer_get_length(mended));
        evbuffer_free(mended);
    }
    return text;
}

json_t *hx_json_string(const char *text) {
    return hx_json_text(text, strlen(text));
}

json_t *hx_json_of_buffer(struct evbuffer *buffer) {
    return hx_json_text(bytes_of(buffer), buffer ? evbuffer_get_length(buffer) : 0);
}

/* ---- Writing -------------------------------------------------------------------------------- */

static int add_to_buffer(const char *text, size_t length, void *buffer) {
    return evbuffer_add(buffer, text, length);
}

static void write_with(size_t flags, struct evbuffer *out, json_t *json) {
    json_dump_callback(json, add_to_buffer, out, JSON_FLAGS | flags);
    json_decref(json);
}

void hx_write_json(struct evbuffer *out, json_t *json) {
    write_with(0, out, json);
}

void hx_write_members(struct evbuffer *out, json_t *json) {
    write_with(JSON_EMBED, out, json);
}

void hx_write_event(struct evbuffer *out, json_t *json, bool is_named) {
    if (is_named && json) {
        evbuffer_add_printf(out, "event: %s\n", json_string_value(json_object_get(json, "type")));
    }
    evbuffer_add_printf(out, "data: ");
    hx_write_json(out, json);
    evbuffer_add_printf(out, "\n\n");
}

/* ---- Lists ---------------------------------------------------------------------------------- */

size_t hx_json_list_bytes(const hx_json_list *list) {
    return list->items ? evbuffer_get_length(list->items) : 0;
}

void hx_json_list_add(hx_json_list *list, json_t *item) {
    list->items = list->items ? list->items : evbuffer_new();
    if (!list->items) {
        json_decref(item);
        return;
    }
    evbuffer_add(list->items, ",", hx_json_list_bytes(list) > 0);
    write_with(JSON_REAL_PRECISION(FLOAT_DIGITS), list->items, item);
}

void hx_write_list(struct evbuffer *out, hx_json_list *list) {
    evbuffer_add(out, "[", 1);
    if (list->items) {
        evbuffer_add_buffer(out, list->items);
    }
    evbuffer_add(out, "]", 1);
}

void hx_free_buffer(struct evbuffer *buffer) {
    if (buffer) {
        evbuffer_free(buffer);
    }
}
