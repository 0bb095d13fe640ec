/* Writes JSON a piece at a time, so that a large response is never held as a tree. The functions
 * that take JSON release it. */
#ifndef HX_API_JSON_H
#define HX_API_JSON_H

#include <event2/buffer.h>
#include <jansson.h>
#include <stdbool.h>

enum { HX_ID_BYTES = 40 };

/* Random letters and digits. */
void hx_make_id(char id[HX_ID_BYTES]);

/* A string, with U+FFFD for bytes that are no UTF-8. */
json_t *hx_json_text(const char *bytes, size_t length);
json_t *hx_json_string(const char *text);
json_t *hx_json_of_buffer(struct evbuffer *buffer);

/* In a tree, a whole number past 64 bits is a string of this random mark and its digits. It is
 * written as a number again. */
const char *hx_big_number_mark(void);

/* NULL if it is no string, or only such a one. */
const char *hx_text_of(const json_t *value);

void hx_write_json(struct evbuffer *out, json_t *json);

/* Leaves out the brackets or braces around it. */
void hx_write_members(struct evbuffer *out, json_t *json);

/* A server-sent event. If it `is_named`, that is after its member "type". */
void hx_write_event(struct evbuffer *out, json_t *json, bool is_named);

/* The items of a JSON list as text, without its brackets. Its numbers have the digits of a float.
 * Start it zeroed. */
typedef struct hx_json_list {
    struct evbuffer *items;
} hx_json_list;

void hx_json_list_add(hx_json_list *list, json_t *item);
size_t hx_json_list_bytes(const hx_json_list *list);

/* Moves the items to `out`, in brackets. */
void hx_write_list(struct evbuffer *out, hx_json_list *list);

/* Takes NULL too. */
void hx_free_buffer(struct evbuffer *buffer);

#endif
