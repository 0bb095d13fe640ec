#include "template/str.h"

#include <inttypes.h>
#include <string.h>
#include <utf8proc.h>

enum { REPLACEMENT = 0xfffd, CHARS_PER_STEP = 8, LONG_STRING = 1024 };

static void reserve(hx_builder *b, int64_t more) {
    if (more > b->heap->limits.characters - b->length) {
        hx_raise(b->heap, "a text is longer than the limit of %" PRId64 " characters",
                 b->heap->limits.characters);
    }
    b->chars =
        hx_grow(b->heap, b->chars, b->length, b->length + more, &b->capacity, sizeof *b->chars);
}

void hx_put(hx_builder *b, hx_str s) {
    if (s.length > 0) {
        reserve(b, s.length);
        memcpy(b->chars + b->length, s.chars, (size_t)s.length * sizeof *s.chars);
        b->length += s.length;
    }
}

void hx_put_char(hx_builder *b, hx_char c) {
    reserve(b, 1);
    b->chars[b->length++] = c;
}

void hx_put_ascii(hx_builder *b, const char *text, hx_char origin) {
    for (; *text; text++) {
        hx_put_char(b, origin + (uint8_t)*text);
    }
}

/* Templates and callers gather text by joining to it again and again, which must not copy it. */
hx_str hx_str_join(hx_heap *h, hx_str a, hx_str b) {
    hx_builder out = {h, h->joined.chars, h->joined.length, h->joined.capacity};
    if (a.chars != out.chars || a.length != out.length) {
        out = (hx_builder){.heap = h};
        reserve(&out, a.length + b.length);
        hx_put(&out, a);
    }
    hx_put(&out, b);
    if (a.length >= LONG_STRING) {
        h->joined.chars = out.chars;
        h->joined.length = out.length;
        h->joined.capacity = out.capacity;
    }
    return hx_built(&out);
}

hx_str hx_str_decode(hx_heap *h, const char *bytes, size_t length, hx_char origin) {
    hx_builder out = {.heap = h};
    reserve(&out, (int64_t)length);
    for (size_t at = 0; at < length;) {
        int32_t code = 0;
        const ptrdiff_t size =
            utf8proc_iterate((const uint8_t *)bytes + at, (ptrdiff_t)(length - at), &code);
        out.chars[out.length++] = origin + (size > 0 ? (hx_char)code : REPLACEMENT);
        at += size > 0 ? (size_t)size : 1;
    }
    return hx_built(&out);
}

hx_str hx_str_own(hx_heap *h, const char *text) {
    return hx_str_decode(h, text, strlen(text), HX_OWN);
}

hx_str hx_str_with_origin(hx_heap *h, hx_str s, hx_char origin) {
    hx_char *chars = hx_take(h, s.length, sizeof *chars);
    for (int64_t i = 0; i < s.length; i++) {
        chars[i] = origin + hx_code(s.chars[i]);
    }
    return (hx_str){chars, s.length};
}

size_t hx_char_encode(hx_char c, char *bytes) {
    const int32_t code = (int32_t)hx_code(c);
    return (size_t)utf8proc_encode_char(utf8proc_codepoint_valid(code) ? code : REPLACEMENT,
                                        (uint8_t *)bytes);
}

const char *hx_str_encode(hx_heap *h, hx_str s, size_t *length) {
    char *bytes = hx_take(h, 4 * s.length + 1, 1);
    size_t used = 0;
    for (int64_t i = 0; i < s.length; i++) {
        used += hx_char_encode(s.chars[i], bytes + used);
    }
    bytes[used] = '\0';
    if (length) {
        *length = used;
    }
    return bytes;
}

bool hx_str_has_at(hx_str s, int64_t index, const char *ascii) {
    while (*ascii && hx_str_at(s, index++) == (uint8_t)*ascii) {
        ascii++;
    }
    return !*ascii;
}

bool hx_str_is(hx_str s, const char *ascii) {
    return hx_str_has_at(s, 0, ascii) && s.length == (int64_t)strlen(ascii);
}

int hx_str_compare(hx_heap *h, hx_str a, hx_str b) {
    const int64_t shorter = hx_min(a.length, b.length);
    int64_t same = 0;
    while (same < shorter && hx_code(a.chars[same]) == hx_code(b.chars[same])) {
        same++;
    }
    hx_spend(h, 1 + same / CHARS_PER_STEP);
    if (same < shorter) {
        return hx_code(a.chars[same]) < hx_code(b.chars[same]) ? -1 : 1;
    }
    return (a.length > b.length) - (a.length < b.length);
}

bool hx_str_equal(hx_heap *h, hx_str a, hx_str b) {
    return a.length == b.length && hx_str_compare(h, a, b) == 0;
}

static bool occurs_at(hx_heap *h, hx_str s, hx_str part, int64_t index) {
    if (index % CHARS_PER_STEP == 0) {
        hx_spend(h, 1);
    }
    return part.length == 0 || (hx_str_at(s, index) == hx_str_at(part, 0) &&
                                hx_str_equal(h, hx_str_slice(s, index, index + part.length), part));
}

int64_t hx_str_find(hx_heap *h, hx_str s, hx_str part, int64_t from) {
    for (int64_t i = from; i <= s.length - part.length; i++) {
        if (occurs_at(h, s, part, i)) {
            return i;
        }
    }
    return -1;
}

int64_t hx_str_find_last(hx_heap *h, hx_str s, hx_str part) {
    int64_t i = hx_max(s.length - part.length, -1);
    while (i >= 0 && !occurs_at(h, s, part, i)) {
        i--;
    }
    return i;
}

bool hx_char_is_space(hx_char c) {
    const hx_char code = hx_code(c);
    if (code < 0x80) {
        return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
    }
    const utf8proc_category_t category = utf8proc_category((int32_t)code);
    return code == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static bool is_stripped(hx_heap *h, const hx_char *c, const hx_str *set) {
    hx_spend(h, 1);
    return set ? hx_str_find(h, *set, (hx_str){c, 1}, 0) >= 0 : hx_char_is_space(*c);
}

hx_str hx_str_strip(hx_heap *h, hx_str s, const hx_str *set, hx_sides sides) {
    int64_t start = 0;
    int64_t end = s.length;
    while ((sides & HX_LEFT) && start < end && is_stripped(h, &s.chars[start], set)) {
        start++;
    }
    while ((sides & HX_RIGHT) && start < end && is_stripped(h, &s.chars[end - 1], set)) {
        end--;
    }
    return hx_str_slice(s, start, end);
}

int64_t hx_str_hex(hx_str s, int64_t index, int count) {
    int64_t value = 0;
    for (int i = 0; i < count; i++) {
        const hx_char c = hx_str_at(s, index + i);
        const hx_char lower = c | 0x20;
        if (!(c >= '0' && c <= '9') && !(lower >= 'a' && lower <= 'f')) {
            return -1;
        }
        value = value * 16 + (c <= '9' ? c - '0' : lower - 'a' + 10);
    }
    return value;
}
