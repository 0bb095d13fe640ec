#include "convert/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return -1;
    }
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

bool hx_folder_has(const char *folder, const char *name) {
    const int descriptor = open_in(folder, name);
    if (descriptor < 0) {
        return errno != ENOENT;
    }
    close(descriptor);
    return true;
}

static hx_status inspect(hx_input *input) {
    static const char lfs_pointer[] = "version https://git-lfs";
    char head[sizeof lfs_pointer] = "";
    struct stat about;
    if (fstat(input->descriptor, &about) != 0 || !S_ISREG(about.st_mode)) {
        return HX_FAIL(HX_ERROR_IO, "not a regular file");
    }
    input->size = about.st_size;
    HX_TRY(hx_input_read(*input, 0, hx_min(input->size, sizeof head - 1), head));
    if (strcmp(head, lfs_pointer) == 0) {
        return HX_FAIL(HX_ERROR_DATA,
                       "this is a Git LFS pointer, not the file; run `git lfs pull`");
    }
    return HX_OK;
}

hx_status hx_input_open(const char *folder, const char *name, hx_input *input) {
    *input = (hx_input){.descriptor = open_in(folder, name)};
    if (input->descriptor < 0) {
        return HX_FAIL(HX_ERROR_IO, "can't open it: %s", strerror(errno));
    }
    const hx_status status = inspect(input);
    if (status != HX_OK) {
        close(input->descriptor);
    }
    return status;
}

hx_status hx_input_read(hx_input input, int64_t offset, int64_t bytes, void *buffer) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t count =
            pread(input.descriptor, (char *)buffer + done, (size_t)(bytes - done), offset + done);
        if (count == 0 || (count < 0 && errno != EINTR)) {
            return HX_FAIL(HX_ERROR_IO, "can't read it: %s",
                           count == 0 ? "it ends too soon" : strerror(errno));
        }
        done += hx_max(count, 0);
    }
    return HX_OK;
}

hx_status hx_json_parse(const char *text, size_t length, json_t **object) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    const size_t skipped = length >= 3 && memcmp(text, byte_order_mark, 3) == 0 ? 3 : 0;
    json_error_t error;
    errno = 0;
    *object = json_loadb(text + skipped, length - skipped,
                         JSON_DECODE_INT_AS_REAL | JSON_REJECT_DUPLICATES, &error);
    if (!*object && errno == ENOMEM) { /* which Jansson reports as bad JSON */
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for its JSON");
    }
    if (!*object) {
        return HX_FAIL(HX_ERROR_DATA, "expected JSON in UTF-8: %s, at line %d", error.text,
                       error.line);
    }
    if (!json_is_object(*object)) {
        json_decref(*object);
        *object = NULL;
        return HX_FAIL(HX_ERROR_DATA, "expected a JSON object, found an array");
    }
    return HX_OK;
}

static hx_status load_input(hx_input input, int64_t max_bytes, json_t **object) {
    if (input.size > max_bytes) {
        return HX_FAIL(HX_ERROR_DATA, "it has %" PRId64 " bytes, and the limit is %" PRId64,
                       input.size, max_bytes);
    }
    char *text = calloc((size_t)input.size + 1, 1);
    if (!text) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for its text");
    }
    hx_status status = hx_input_read(input, 0, input.size, text);
    status = status == HX_OK ? hx_json_parse(text, (size_t)input.size, object) : status;
    free(text);
    return status;
}

hx_status hx_json_load(const char *folder, const char *name, int64_t max_bytes, json_t **object) {
    hx_input input;
    *object = NULL;
    HX_TRY(hx_input_open(folder, name, &input));
    const hx_status status = load_input(input, max_bytes, object);
    close(input.descriptor);
    return status;
}

bool hx_json_whole(const json_t *number, int64_t low, int64_t high, int64_t *value) {
    const double real = json_number_value(number);
    if (!json_is_number(number) || real < (double)low || real > (double)high) {
        return false;
    }
    *value = (int64_t)real;
    return (double)*value == real;
}
