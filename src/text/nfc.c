/* utf8proc decomposes and composes. The marks are ordered here, because its own ordering is
 * quadratic in the length of a pile of them. */
#include "text/nfc.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "text/alphabet.h"

enum { MAX_DECOMPOSITION = 4, CHARACTER_BITS = 21, CLASS_SHIFT = 56 };

/* Nothing below U+0300, whose first byte this is, changes or combines with what is before it. */
enum { FIRST_UNSTABLE_BYTE = 0xCC };

/* utf8proc before 2.11 takes this vowel for a final consonant, and loses it after a syllable. */
enum { HANGUL_O_YAE = 0x11A7 };

static const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;

static bool is_plainly_normal(hx_gguf_text text) {
    for (size_t i = 0; i < text.length; i++) {
        if ((uint8_t)text.data[i] >= FIRST_UNSTABLE_BYTE) {
            return false;
        }
    }
    return true;
}

static hx_status decompose(hx_gguf_text text, hx_text_buffer *buffer, size_t *count) {
    for (size_t at = 0; at < text.length;) {
        int32_t character = 0;
        at += hx_read_character(text.data + at, text.length - at, &character);
        HX_TRY(hx_text_reserve(buffer, (*count + MAX_DECOMPOSITION) * sizeof(int32_t)));
        const utf8proc_ssize_t parts = utf8proc_decompose_char(
            character, (int32_t *)buffer->data + *count, MAX_DECOMPOSITION, options, NULL);
        HX_REQUIRE(parts >= 1 && parts <= MAX_DECOMPOSITION, "cannot normalize U+%04X", character);
        *count += (size_t)parts;
    }
    return HX_OK;
}

static uint64_t class_of(int32_t character) {
    return (uint64_t)utf8proc_get_property(character)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    const uint64_t x = *(const uint64_t *)a;
    const uint64_t y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

/* Sorts by combining class. A key holds the mark's place too, which keeps equal ones in order. */
static hx_status sort_marks(int32_t *marks, size_t count, hx_text_buffer *scratch) {
    HX_TRY(hx_text_reserve(scratch, count * sizeof(uint64_t)));
    uint64_t *keys = scratch->data;
    for (size_t i = 0; i < count; i++) {
        keys[i] =
            class_of(marks[i]) << CLASS_SHIFT | (uint64_t)i << CHARACTER_BITS | (uint64_t)marks[i];
    }
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) {
        marks[i] = (int32_t)(keys[i] & ((1 << CHARACTER_BITS) - 1));
    }
    return HX_OK;
}

static hx_status order_marks(int32_t *characters, size_t count) {
    hx_text_buffer scratch = {0};
    hx_status status = HX_OK;
    for (size_t start = 0, end = 0; start < count && status == HX_OK; start = ++end) {
        while (end < count && class_of(characters[end]) != 0) {
            end++;
        }
        if (end - start > 1) {
            status = sort_marks(characters + start, end - start, &scratch);
        }
    }
    free(scratch.data);
    return status;
}

/* Overwrites the characters with their composed UTF-8, which is never longer. */
static size_t compose(int32_t *characters, size_t count) {
    utf8proc_uint8_t *out = (utf8proc_uint8_t *)characters;
    size_t length = 0;
    for (size_t start = 0, end = 1; start < count; start = end++) {
        while (end < count && characters[end] != HANGUL_O_YAE) {
            end++;
        }
        const utf8proc_ssize_t kept =
            utf8proc_normalize_utf32(characters + start, (utf8proc_ssize_t)(end - start), options);
        for (utf8proc_ssize_t i = 0; i < kept; i++) {
            length += (size_t)utf8proc_encode_char(characters[start + i], out + length);
        }
    }
    return length;
}

hx_status hx_normalize(hx_gguf_text *text, hx_text_buffer *buffer) {
    if (is_plainly_normal(*text)) {
        return HX_OK;
    }
    size_t count = 0;
    HX_TRY(decompose(*text, buffer, &count));
    HX_TRY(order_marks(buffer->data, count));
    *text = (hx_gguf_text){buffer->data, compose(buffer->data, count)};
    return HX_OK;
}
