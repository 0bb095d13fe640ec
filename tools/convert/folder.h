/* Reads the files of a checkpoint's folder. Errors don't name the file: hx_blame_file adds that. */
#ifndef HX_CONVERT_FOLDER_H
#define HX_CONVERT_FOLDER_H

#include <jansson.h>

#include "base/status.h"

typedef struct hx_input {
    int descriptor;
    int64_t size;
} hx_input;

bool hx_folder_has(const char *folder, const char *name);

/* Refuses all but regular files, and Git LFS pointers too. The caller closes the descriptor. */
hx_status hx_input_open(const char *folder, const char *name, hx_input *input);

hx_status hx_input_read(hx_input input, int64_t offset, int64_t bytes, void *buffer);

/* Both give an object whose numbers are all reals. The caller releases it with json_decref. */
hx_status hx_json_parse(const char *text, size_t length, json_t **object);
hx_status hx_json_load(const char *folder, const char *name, int64_t max_bytes, json_t **object);

/* Whether `number` is a whole number in [low, high], where `high` is at most 2^53. */
bool hx_json_whole(const json_t *number, int64_t low, int64_t high, int64_t *value);

/* Puts the file's path before the message of a failure, and passes the status on. */
static inline hx_status hx_blame_file(const char *folder, const char *name, hx_status status) {
    return status == HX_OK ? HX_OK : HX_FAIL(status, "%s/%s: %s", folder, name, hx_last_error());
}

#endif
