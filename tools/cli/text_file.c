/* Reads a prompt, corpus, template or schema, which may be a pipe. */
#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "cli/cli.h"

enum { FIRST_CAPACITY = 1 << 16, MAX_CAPACITY = 1 << 28 };

static hx_status read_all(FILE *file, const char *path, char **text, size_t *length) {
    for (size_t capacity = FIRST_CAPACITY; capacity <= MAX_CAPACITY; capacity *= 2) {
        char *grown = realloc(*text, capacity);
        if (!grown) {
            return HX_FAIL(HX_ERROR_MEMORY, "no memory to read %s", path);
        }
        *text = grown;
        *length += fread(grown + *length, 1, capacity - *length, file);
        if (ferror(file)) {
            return HX_FAIL(HX_ERROR_IO, "could not read %s: %s", path, strerror(errno));
        }
        if (*length < capacity) {
            grown[*length] = '\0';
            return HX_OK;
        }
    }
    return HX_FAIL(HX_ERROR_DATA, "%s reaches the limit of %d MiB of text; split it", path,
                   MAX_CAPACITY >> 20);
}

static const char *name_of(const char *path) {
    return strcmp(path, "-") == 0 ? "stdin" : path;
}

static hx_status convert(const char *path, const char *encoding, char **text, size_t *length) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "could not convert %s from %s: %s; save it as UTF-8",
                       name_of(path), encoding, strerror(errno));
    }
    size_t unread = *length;
    size_t room = *length / 2 * 3; /* two bytes become three at the most */
    char *converted = malloc(room + 1);
    char *in = *text;
    char *out = converted;
    hx_status status = HX_OK;
    if (!converted) {
        status = HX_FAIL(HX_ERROR_MEMORY, "no memory to read %s", name_of(path));
    } else if (iconv(converter, &in, &unread, &out, &room) == (size_t)-1) {
        status =
            HX_FAIL(HX_ERROR_DATA, "%s starts as %s, but is not that at byte %zu; save it as UTF-8",
                    name_of(path), encoding, *length - unread + 1);
    } else {
        *out = '\0';
        *length = (size_t)(out - converted);
    }
    iconv_close(converter);
    free(*text);
    *text = converted;
    return status;
}

static hx_status follow_byte_order_mark(const char *path, char **text, size_t *length) {
    static const struct {
        const char *bytes;
        size_t length;
        const char *encoding;
    } MARKS[] = {
        {"\xef\xbb\xbf", 3, NULL}, {"\xff\xfe\0\0", 4, "UTF-32"}, {"\0\0\xfe\xff", 4, "UTF-32"},
        {"\xff\xfe", 2, "UTF-16"}, {"\xfe\xff", 2, "UTF-16"},
    };
    for (size_t i = 0; i < HX_COUNT_OF(MARKS); i++) {
        if (*length < MARKS[i].length || memcmp(*text, MARKS[i].bytes, MARKS[i].length) != 0) {
            continue;
        }
        if (MARKS[i].encoding) {
            return convert(path, MARKS[i].encoding, text, length);
        }
        *length -= MARKS[i].length;
        memmove(*text, *text + MARKS[i].length, *length + 1);
        break;
    }
    return HX_OK;
}

/* Sets the message, and returns true, if the byte at `offset` is in the text. */
static bool describe_bad_byte(const char *path, const char *text, size_t length, size_t offset) {
    size_t line = 1;
    if (offset == length) {
        return false;
    }
    for (size_t i = 0; i < offset; i++) {
        line += text[i] == '\n';
    }
    hx_set_error("%s has the byte 0x%02X on line %zu, which is %s", name_of(path),
                 (unsigned char)text[offset], line,
                 text[offset] ? "not UTF-8; save the file as UTF-8"
                              : "not text; remove it, or save the file as UTF-8 if it is UTF-16");
    return true;
}

/* The length up to the first NUL, or the first byte that is not UTF-8. */
static size_t length_of_text(const char *text, size_t length) {
    size_t done = 0;
    utf8proc_int32_t code = 0;
    for (utf8proc_ssize_t size; done < length; done += (size_t)size) {
        size = utf8proc_iterate((const utf8proc_uint8_t *)text + done,
                                (utf8proc_ssize_t)(length - done), &code);
        if (code <= 0) {
            break;
        }
    }
    return done;
}

static hx_status read_file(const char *path, bool takes_nul, char **text, size_t *length) {
    *text = NULL;
    *length = 0;
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!file) {
        return HX_FAIL(HX_ERROR_IO, "could not open %s: %s", path, strerror(errno));
    }
    hx_status status = read_all(file, name_of(path), text, length);
    if (file != stdin) {
        fclose(file);
    }
    status = status == HX_OK ? follow_byte_order_mark(path, text, length) : status;
    if (status == HX_OK && !takes_nul && describe_bad_byte(path, *text, *length, strlen(*text))) {
        status = HX_ERROR_DATA;
    }
    if (status != HX_OK) {
        free(*text);
        *text = NULL;
    } else if (describe_bad_byte(path, *text, *length, length_of_text(*text, *length))) {
        fprintf(stderr, "warning: %s\n", hx_last_error());
    }
    return status;
}

hx_status hx_read_text_file(const char *path, char **text, size_t *length) {
    return read_file(path, true, text, length);
}

hx_status hx_read_source_file(const char *path, char **text) {
    return path ? read_file(path, false, text, &(size_t){0}) : HX_OK;
}
