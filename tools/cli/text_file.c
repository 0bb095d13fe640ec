/* Reads a prompt or corpus, which may be a pipe. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static void drop_byte_order_mark(char *text, size_t *length) {
    static const char MARK[] = "\xef\xbb\xbf";
    const size_t mark_length = sizeof MARK - 1;
    if (*length >= mark_length && memcmp(text, MARK, mark_length) == 0) {
        *length -= mark_length;
        memmove(text, text + mark_length, *length + 1);
    }
}

hx_status hx_read_text_file(const char *path, char **text, size_t *length) {
    *text = NULL;
    *length = 0;
    const bool is_stdin = strcmp(path, "-") == 0;
    FILE *file = is_stdin ? stdin : fopen(path, "rbe");
    if (!file) {
        return HX_FAIL(HX_ERROR_IO, "could not open %s: %s", path, strerror(errno));
    }
    const hx_status status = read_all(file, path, text, length);
    if (!is_stdin) {
        fclose(file);
    }
    if (status != HX_OK) {
        free(*text);
        *text = NULL;
        return status;
    }
    drop_byte_order_mark(*text, length);
    return HX_OK;
}
