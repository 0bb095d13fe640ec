#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { MAX_STRUCT_SIZE = 4096 };

static _Thread_local char last_error[HX_MESSAGE_BYTES];

const char *hx_last_error(void) {
    return last_error;
}

const char *hx_version(void) {
    return HX_VERSION;
}

/* The bytes of the UTF-8 character that starts here, or 1 if none does. */
static int character_length(const unsigned char *text) {
    const int length = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : text[0] >= 0xc2 ? 2 : 1;
    for (int i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80) {
            return 1;
        }
    }
    return length;
}

/* Besides ASCII's there are U+0080 to U+009F, which a terminal may also obey as lone bytes. */
static bool is_control(const unsigned char *text, int length) {
    return length == 1 ? text[0] < ' ' || (text[0] >= 0x7f && text[0] < 0xa0)
                       : text[0] == 0xc2 && text[1] < 0xa0;
}

void hx_make_printable(char *text) {
    char *end = text;
    for (const unsigned char *c = (const unsigned char *)text; *c;) {
        const int length = character_length(c);
        const bool replaced = is_control(c, length);
        memmove(end, replaced ? (const void *)"?" : c, replaced ? 1 : (size_t)length);
        end += replaced ? 1 : length;
        c += length;
    }
    *end = '\0';
}

void hx_set_error(const char *format, ...) {
    char message[HX_MESSAGE_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    hx_make_printable(message);
    memcpy(last_error, message, sizeof message);
}

void hx_keep_failure(hx_failure *failure, hx_status status) {
    failure->status = status;
    if (status != HX_OK) {
        memcpy(failure->message, last_error, sizeof last_error);
    }
}

static hx_status stated_size(const void *given, const char *name, size_t *size) {
    HX_REQUIRE(given, "%s is NULL", name);
    memcpy(size, given, sizeof *size);
    HX_REQUIRE(*size >= sizeof *size && *size <= MAX_STRUCT_SIZE,
               "%s.size is %zu; set it to sizeof(%s)", name, *size, name);
    return HX_OK;
}

hx_status hx_read_args(void *own, size_t own_size, const void *given, const char *name) {
    size_t size = 0;
    HX_TRY(stated_size(given, name, &size));
    for (size_t i = own_size; i < size; i++) {
        if (((const char *)given)[i] != 0) {
            return HX_FAIL(HX_ERROR_UNSUPPORTED,
                           "%s sets a field that hexpert %s lacks; upgrade it", name, HX_VERSION);
        }
    }
    memset(own, 0, own_size);
    memcpy(own, given, size < own_size ? size : own_size);
    return HX_OK;
}

hx_status hx_write_result(void *given, const void *own, size_t own_size, const char *name) {
    size_t size = 0;
    HX_TRY(stated_size(given, name, &size));
    memset(given, 0, size);
    memcpy(given, own, size < own_size ? size : own_size);
    memcpy(given, &size, sizeof size);
    return HX_OK;
}
