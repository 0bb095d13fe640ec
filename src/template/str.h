/* Strings as templates see them: arrays of code points, as in Python.
 *
 * Each character also carries its origin in its high bits. Slicing, joining and replacing copy
 * characters whole, so the output still tells which text was the template's own. */
#ifndef HX_TEMPLATE_STR_H
#define HX_TEMPLATE_STR_H

#include "template/heap.h"

typedef uint32_t hx_char;

/* Origins. Callers may use further multiples of HX_FOREIGN to tell their data apart. */
enum { HX_OWN = 0, HX_FOREIGN = 1 << 24 };

static inline hx_char hx_code(hx_char c) {
    return c % HX_FOREIGN;
}

static inline hx_char hx_origin(hx_char c) {
    return c - hx_code(c);
}

typedef struct hx_str {
    const hx_char *chars;
    int64_t length;
} hx_str;

/* The code point at `index`, or 0 outside the string. */
static inline hx_char hx_str_at(hx_str s, int64_t index) {
    return index >= 0 && index < s.length ? hx_code(s.chars[index]) : 0;
}

static inline hx_str hx_str_slice(hx_str s, int64_t start, int64_t end) {
    return start < end ? (hx_str){s.chars + start, end - start} : (hx_str){0};
}

/* Bytes that are not UTF-8 become U+FFFD. */
hx_str hx_str_decode(hx_heap *h, const char *bytes, size_t length, hx_char origin);
hx_str hx_str_own(hx_heap *h, const char *text);
hx_str hx_str_with_origin(hx_heap *h, hx_str s, hx_char origin);

/* Writes up to four bytes, and gives their number. Surrogates become U+FFFD. */
size_t hx_char_encode(hx_char c, char *bytes);

/* Gives terminated UTF-8. `length` may be NULL. */
const char *hx_str_encode(hx_heap *h, hx_str s, size_t *length);

bool hx_str_has_at(hx_str s, int64_t index, const char *ascii);
bool hx_str_is(hx_str s, const char *ascii);
int hx_str_compare(hx_heap *h, hx_str a, hx_str b);
bool hx_str_equal(hx_heap *h, hx_str a, hx_str b);

/* The first or last index of `part`, or -1. */
int64_t hx_str_find(hx_heap *h, hx_str s, hx_str part, int64_t from);
int64_t hx_str_find_last(hx_heap *h, hx_str s, hx_str part);

bool hx_char_is_space(hx_char c);

typedef enum hx_sides { HX_LEFT = 1, HX_RIGHT = 2, HX_BOTH = 3 } hx_sides;

/* Takes off the characters of `set`, or white space if that is NULL. */
hx_str hx_str_strip(hx_heap *h, hx_str s, const hx_str *set, hx_sides sides);

/* A string under construction. Start with `heap` set. */
typedef struct hx_builder {
    hx_heap *heap;
    hx_char *chars;
    int64_t length;
    int64_t capacity;
} hx_builder;

void hx_put(hx_builder *b, hx_str s);
void hx_put_char(hx_builder *b, hx_char c);
void hx_put_ascii(hx_builder *b, const char *text, hx_char origin);

static inline hx_str hx_built(const hx_builder *b) {
    return (hx_str){b->chars, b->length};
}

hx_str hx_str_join(hx_heap *h, hx_str a, hx_str b);

/* The value of `count` hexadecimal digits, or -1. */
int64_t hx_str_hex(hx_str s, int64_t index, int count);

#endif
