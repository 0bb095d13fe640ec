#include "text/alphabet.h"

#include <string.h>
#include <utf8proc.h>

/* The unprintable bytes are 0x00 to 0x20, 0x7F to 0xA0, and the soft hyphen. */
enum { FIRST_RUN = 0x100, SECOND_RUN = 0x121, SOFT_HYPHEN = 0x143 };

static int32_t spelling_of(uint8_t byte) {
    if (byte <= 0x20) {
        return FIRST_RUN + byte;
    }
    if (byte >= 0x7F && byte <= 0xA0) {
        return SECOND_RUN + byte - 0x7F;
    }
    return byte == 0xAD ? SOFT_HYPHEN : byte;
}

size_t hx_spell_byte(uint8_t byte, char *spelling) {
    return (size_t)utf8proc_encode_char(spelling_of(byte), (utf8proc_uint8_t *)spelling);
}

int hx_spelled_byte(int32_t character) {
    if (character < FIRST_RUN) {
        return spelling_of((uint8_t)character) == character ? character : -1;
    }
    if (character < SECOND_RUN) {
        return character - FIRST_RUN;
    }
    if (character < SOFT_HYPHEN) {
        return character - SECOND_RUN + 0x7F;
    }
    return character == SOFT_HYPHEN ? 0xAD : -1;
}

static int hex_digit(char digit) {
    if (digit >= '0' && digit <= '9') {
        return digit - '0';
    }
    return digit >= 'A' && digit <= 'F' ? digit - 'A' + 10 : -1;
}

int hx_fallback_byte(const char *spelling, size_t length) {
    if (length != strlen("<0x00>") || memcmp(spelling, "<0x", 3) != 0 || spelling[5] != '>') {
        return -1;
    }
    const int high = hex_digit(spelling[3]);
    const int low = hex_digit(spelling[4]);
    return high < 0 || low < 0 ? -1 : high * 16 + low;
}

size_t hx_read_character(const char *text, size_t length, int32_t *character) {
    const utf8proc_ssize_t bytes =
        utf8proc_iterate((const utf8proc_uint8_t *)text, (utf8proc_ssize_t)length, character);
    return bytes > 0 ? (size_t)bytes : 0;
}
