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

void hx_set_error(const char *format, ...) {
    char message[HX_MESSAGE_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    /* Messages quote names from files, which must not reach a terminal or log as control codes. */
    for (char *c = message; *c; c++) {
        if ((unsigned char)*c < ' ' || *c == '\x7f') {
            *c = '?';
        }
    }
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
