#include "api/json.h"

#include <ctype.h>
#include <pthread.h>
#include <string.h>
#include <sys/random.h>
#include <utf8proc.h>

enum { JSON_FLAGS = JSON_COMPACT | JSON_ENCODE_ANY, FLOAT_DIGITS = 9, ID_CHARACTERS = 24 };

void hx_make_id(char id[HX_ID_BYTES]) {
    static const char ALPHABET[] = "abcdefghijklmnopqrstuvwxyz234567";
    unsigned char random[ID_CHARACTERS] = {0};
    (void)!getrandom(random, sizeof random, 0);
    for (size_t i = 0; i < sizeof random; i++) {
        id[i] = ALPHABET[random[i] % strlen(ALPHABET)];
    }
    id[ID_CHARACTERS] = '\0';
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

static char big_number_mark[HX_ID_BYTES];

static void make_mark(void) {
    hx_make_id(big_number_mark);
}

const char *hx_big_number_mark(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_mark);
    return big_number_mark;
}

static bool is_big_number(const char *text, size_t length) {
    bool is = length > ID_CHARACTERS && memcmp(text, hx_big_number_mark(), ID_CHARACTERS) == 0;
    for (size_t at = ID_CHARACTERS; is && at < length; at++) {
        is = isdigit((unsigned char)text[at]) || (at == ID_CHARACTERS && text[at] == '-');
    }
    return is;
}

const char *hx_text_of(const json_t *value) {
    const char *text = json_string_value(value);
    return text && !is_big_number(text, json_string_length(value)) ? text : NULL;
}

typedef struct writer {
    struct evbuffer *out;
    bool holds_quote;
    bool follows_number;
} writer;

/* Jansson gives a string's quotes as pieces of their own. A big number loses them and its mark. */
static int add_piece(const char *piece, size_t length, void *context) {
    writer *w = context;
    const bool is_quote = length == 1 && *piece == '"';
    const bool is_number = is_big_number(piece, length);
    const size_t skipped = is_number ? ID_CHARACTERS : is_quote;
    if (w->holds_quote && !is_number) {
        evbuffer_add(w->out, "\"", 1);
    }
    w->holds_quote = is_quote && !w->follows_number;
    w->follows_number = is_number;
    return evbuffer_add(w->out, piece + skipped, length - skipped);
}

static void write_with(size_t flags, struct evbuffer *out, json_t *json) {
    writer w = {.out = out};
    json_dump_callback(json, add_piece, &w, JSON_FLAGS | flags);
    add_piece("", 0, &w);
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
