#include "gguf/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/status.h"
#include "base/units.h"
#include "gguf/layout.h"

enum { VERSION = 3, MAX_NAME_ATTEMPTS = 100 };

typedef struct buffer {
    char *bytes;
    size_t size;
    size_t capacity;
} buffer;

typedef struct extent {
    int64_t offset;
    int64_t bytes;
} extent;

struct hx_gguf_writer {
    char path[PATH_MAX];
    char temporary_path[PATH_MAX]; /* empty while the file has no name */
    int descriptor;

    buffer header;
    buffer keys;
    buffer declarations;
    buffer extents;
    uint64_t key_count;
    uint64_t tensor_count;
    bool is_out_of_memory;
    char invalid_tensor[HX_GGUF_NAME_CAPACITY];

    int64_t data_start; /* 0 until the header is written */
    int64_t data_bytes;
    _Atomic int64_t unwritten_bytes;
};

static hx_status cannot_write(const hx_gguf_writer *writer) {
    return HX_FAIL(HX_ERROR_IO, "can't write %s: %s", writer->path, strerror(errno));
}

/* ---- The temporary file --------------------------------------------------------------------- */

typedef struct descriptor_path {
    char text[32];
} descriptor_path;

static descriptor_path path_of_descriptor(int descriptor) {
    descriptor_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", descriptor);
    return path;
}

/* A file without a name vanishes even if the process is killed, so no gigabytes are left behind.
 * Gives -1 where the file system has no such files, or there is no /proc to name it through. */
static int open_nameless(const char *path) {
    char folder[PATH_MAX];
    const char *slash = strrchr(path, '/');
    snprintf(folder, sizeof folder, "%.*s.", slash ? (int)(slash - path) + 1 : 0, path);
    const int descriptor = open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (descriptor >= 0 && access(path_of_descriptor(descriptor).text, F_OK) != 0) {
        close(descriptor);
        return -1;
    }
    return descriptor;
}

static bool claim_name(hx_gguf_writer *writer, const char *name) {
    if (writer->descriptor >= 0) {
        const descriptor_path source = path_of_descriptor(writer->descriptor);
        return linkat(AT_FDCWD, source.text, AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0;
    }
    writer->descriptor = open(name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666);
    return writer->descriptor >= 0;
}

/* Gives the nameless file a temporary name, or creates a file under one. */
static hx_status take_temporary_name(hx_gguf_writer *writer) {
    errno = EEXIST;
    for (int attempt = 0; attempt < MAX_NAME_ATTEMPTS && errno == EEXIST; attempt++) {
        char name[PATH_MAX];
        if (snprintf(name, sizeof name, "%s.%d-%d.part", writer->path, getpid(), attempt) >=
            PATH_MAX) {
            errno = ENAMETOOLONG;
        } else if (claim_name(writer, name)) {
            memcpy(writer->temporary_path, name, sizeof name);
            return HX_OK;
        }
    }
    return cannot_write(writer);
}

hx_status hx_gguf_writer_create_in_memory(hx_gguf_writer **writer) {
    *writer = calloc(1, sizeof **writer);
    if (!*writer) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for writing a GGUF file");
    }
    (*writer)->descriptor = -1;
    return HX_OK;
}

hx_status hx_gguf_writer_create(const char *path, hx_gguf_writer **writer) {
    struct stat existing;
    *writer = NULL;
    if (path[0] == '\0' || strlen(path) >= PATH_MAX - 1) {
        return HX_FAIL(HX_ERROR_IO, "the output path is empty or too long");
    }
    if (stat(path, &existing) == 0 && !S_ISREG(existing.st_mode)) {
        return HX_FAIL(HX_ERROR_IO, "can't write %s: it is a folder or a device; name a file",
                       path);
    }
    hx_gguf_writer *created = NULL;
    HX_TRY(hx_gguf_writer_create_in_memory(&created));
    snprintf(created->path, sizeof created->path, "%s", path);
    created->descriptor = open_nameless(path);
    const hx_status status = created->descriptor < 0 ? take_temporary_name(created) : HX_OK;
    if (status != HX_OK) {
        free(created);
        return status;
    }
    *writer = created;
    return HX_OK;
}

void hx_gguf_writer_destroy(hx_gguf_writer *writer) {
    if (!writer) {
        return;
    }
    if (writer->descriptor >= 0) {
        close(writer->descriptor);
    }
    if (writer->temporary_path[0]) {
        unlink(writer->temporary_path);
    }
    free(writer->header.bytes);
    free(writer->keys.bytes);
    free(writer->declarations.bytes);
    free(writer->extents.bytes);
    free(writer);
}

/* ---- Keys and declarations ------------------------------------------------------------------ */

static void append(hx_gguf_writer *writer, buffer *to, const void *bytes, size_t count) {
    if (count == 0) {
        return;
    }
    if (count > to->capacity - to->size) {
        const size_t capacity = 2 * (to->size + count);
        char *grown = realloc(to->bytes, capacity);
        if (!grown) {
            writer->is_out_of_memory = true;
            return;
        }
        *to = (buffer){grown, to->size, capacity};
    }
    memcpy(to->bytes + to->size, bytes, count);
    to->size += count;
}

static void append_u32(hx_gguf_writer *writer, buffer *to, uint32_t value) {
    append(writer, to, &value, sizeof value);
}

static void append_u64(hx_gguf_writer *writer, buffer *to, uint64_t value) {
    append(writer, to, &value, sizeof value);
}

static void append_text(hx_gguf_writer *writer, buffer *to, hx_gguf_text text) {
    append_u64(writer, to, text.length);
    append(writer, to, text.data, text.length);
}

static hx_gguf_text text_of(const char *string) {
    return (hx_gguf_text){string, strlen(string)};
}

static void begin_key(hx_gguf_writer *writer, const char *key, hx_gguf_value_type type) {
    append_text(writer, &writer->keys, text_of(key));
    append_u32(writer, &writer->keys, type);
    writer->key_count++;
}

static void begin_array(hx_gguf_writer *writer, const char *key, hx_gguf_value_type type,
                        int64_t count) {
    begin_key(writer, key, HX_GGUF_ARRAY);
    append_u32(writer, &writer->keys, type);
    append_u64(writer, &writer->keys, (uint64_t)count);
}

void hx_gguf_put_u32(hx_gguf_writer *writer, const char *key, uint32_t value) {
    begin_key(writer, key, HX_GGUF_U32);
    append_u32(writer, &writer->keys, value);
}

void hx_gguf_put_i32(hx_gguf_writer *writer, const char *key, int32_t value) {
    begin_key(writer, key, HX_GGUF_I32);
    append(writer, &writer->keys, &value, sizeof value);
}

void hx_gguf_put_f32(hx_gguf_writer *writer, const char *key, float value) {
    begin_key(writer, key, HX_GGUF_F32);
    append(writer, &writer->keys, &value, sizeof value);
}

void hx_gguf_put_bool(hx_gguf_writer *writer, const char *key, bool value) {
    begin_key(writer, key, HX_GGUF_BOOL);
    append(writer, &writer->keys, &(uint8_t){value}, 1);
}

void hx_gguf_put_text(hx_gguf_writer *writer, const char *key, hx_gguf_text value) {
    begin_key(writer, key, HX_GGUF_STRING);
    append_text(writer, &writer->keys, value);
}

void hx_gguf_put_string(hx_gguf_writer *writer, const char *key, const char *value) {
    hx_gguf_put_text(writer, key, text_of(value));
}

void hx_gguf_put_bools(hx_gguf_writer *writer, const char *key, const bool *values, int64_t count) {
    begin_array(writer, key, HX_GGUF_BOOL, count);
    append(writer, &writer->keys, values, (size_t)count * sizeof *values);
}

void hx_gguf_put_i32s(hx_gguf_writer *writer, const char *key, const int32_t *values,
                      int64_t count) {
    begin_array(writer, key, HX_GGUF_I32, count);
    append(writer, &writer->keys, values, (size_t)count * sizeof *values);
}

void hx_gguf_put_u64s(hx_gguf_writer *writer, const char *key, const uint64_t *values,
                      int64_t count) {
    begin_array(writer, key, HX_GGUF_U64, count);
    append(writer, &writer->keys, values, (size_t)count * sizeof *values);
}

void hx_gguf_put_f32s(hx_gguf_writer *writer, const char *key, const float *values, int64_t count) {
    begin_array(writer, key, HX_GGUF_F32, count);
    append(writer, &writer->keys, values, (size_t)count * sizeof *values);
}

void hx_gguf_put_texts(hx_gguf_writer *writer, const char *key, const hx_gguf_text *values,
                       int64_t count) {
    begin_array(writer, key, HX_GGUF_STRING, count);
    for (int64_t i = 0; i < count; i++) {
        append_text(writer, &writer->keys, values[i]);
    }
}

/* Not positive if the shape is invalid for the type. */
static int64_t tensor_bytes(hx_type type, int32_t dims, const int64_t *shape) {
    int64_t bytes = dims >= 1 && dims <= HX_GGUF_MAX_DIMS ? hx_type_bytes(type, shape[0]) : -1;
    for (int32_t i = 1; i < dims && bytes > 0; i++) {
        if (__builtin_mul_overflow(bytes, shape[i], &bytes)) {
            return -1;
        }
    }
    return bytes;
}

void hx_gguf_declare_tensor(hx_gguf_writer *writer, const char *name, hx_type type, int32_t dims,
                            const int64_t *shape) {
    const extent place = {writer->data_bytes, tensor_bytes(type, dims, shape)};
    if (place.bytes <= 0) {
        snprintf(writer->invalid_tensor, sizeof writer->invalid_tensor, "%s", name);
        return;
    }
    buffer *to = &writer->declarations;
    append_text(writer, to, text_of(name));
    append_u32(writer, to, (uint32_t)dims);
    append(writer, to, shape, (size_t)dims * sizeof *shape);
    append_u32(writer, to, type);
    append_u64(writer, to, (uint64_t)place.offset);
    append(writer, &writer->extents, &place, sizeof place);
    writer->tensor_count++;
    writer->data_bytes += hx_round_up(place.bytes, HX_GGUF_DEFAULT_ALIGNMENT);
    writer->unwritten_bytes += place.bytes;
}

/* ---- Data ----------------------------------------------------------------------------------- */

static hx_status write_at(const hx_gguf_writer *writer, int64_t offset, const char *bytes,
                          size_t count) {
    for (size_t done = 0; done < count;) {
        const ssize_t written =
            pwrite(writer->descriptor, bytes + done, count - done, offset + (off_t)done);
        if (written < 0 && errno != EINTR) {
            return cannot_write(writer);
        }
        done += written > 0 ? (size_t)written : 0;
    }
    return HX_OK;
}

static hx_status reserve(const hx_gguf_writer *writer, int64_t bytes) {
    if (fallocate(writer->descriptor, 0, 0, bytes) == 0) {
        return HX_OK;
    }
    if (errno == ENOSPC || errno == EDQUOT) {
        return HX_FAIL(HX_ERROR_IO, "no room for the %s of %s; free some, or write elsewhere",
                       hx_in_units(bytes).text, writer->path);
    }
    return ftruncate(writer->descriptor, bytes) == 0 ? HX_OK : cannot_write(writer);
}

static hx_status build_header(hx_gguf_writer *writer) {
    buffer *header = &writer->header;
    append(writer, header, HX_GGUF_MAGIC, HX_GGUF_MAGIC_BYTES);
    append_u32(writer, header, VERSION);
    append_u64(writer, header, writer->tensor_count);
    append_u64(writer, header, writer->key_count);
    append(writer, header, writer->keys.bytes, writer->keys.size);
    append(writer, header, writer->declarations.bytes, writer->declarations.size);
    if (writer->is_out_of_memory) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the header of a GGUF file");
    }
    HX_REQUIRE(!writer->invalid_tensor[0], "the shape of tensor %s does not suit its type",
               writer->invalid_tensor);
    return HX_OK;
}

hx_status hx_gguf_writer_read_back(hx_gguf_writer *writer, hx_gguf **file) {
    HX_TRY(build_header(writer));
    return hx_gguf_open_memory(writer->header.bytes, writer->header.size, file);
}

hx_status hx_gguf_writer_begin_data(hx_gguf_writer *writer) {
    HX_TRY(build_header(writer));
    writer->data_start = hx_round_up((int64_t)writer->header.size, HX_GGUF_DEFAULT_ALIGNMENT);
    HX_TRY(reserve(writer, writer->data_start + writer->data_bytes));
    return write_at(writer, 0, writer->header.bytes, writer->header.size);
}

hx_status hx_gguf_write_data(hx_gguf_writer *writer, int64_t tensor, int64_t offset,
                             const void *data, int64_t bytes) {
    HX_REQUIRE(writer->data_start > 0, "tensor data came before hx_gguf_writer_begin_data");
    HX_REQUIRE((uint64_t)tensor < writer->tensor_count, "tensor %" PRId64 " was not declared",
               tensor);
    const extent place = ((const extent *)writer->extents.bytes)[tensor];
    HX_REQUIRE(offset >= 0 && bytes >= 0 && bytes <= place.bytes - offset,
               "the data does not fit tensor %" PRId64, tensor);
    HX_TRY(write_at(writer, writer->data_start + place.offset + offset, data, (size_t)bytes));
    writer->unwritten_bytes -= bytes;
    return HX_OK;
}

hx_status hx_gguf_writer_finish(hx_gguf_writer *writer) {
    if (writer->data_start == 0) {
        HX_TRY(hx_gguf_writer_begin_data(writer));
    }
    HX_REQUIRE(writer->unwritten_bytes == 0, "%s lacks %" PRId64 " bytes of tensor data",
               writer->path, (int64_t)writer->unwritten_bytes);
    if (!writer->temporary_path[0]) {
        HX_TRY(take_temporary_name(writer));
    }
    if (rename(writer->temporary_path, writer->path) != 0) {
        return cannot_write(writer);
    }
    writer->temporary_path[0] = '\0';
    return HX_OK;
}

hx_status hx_gguf_writer_sync(hx_gguf_writer *writer) {
    return fdatasync(writer->descriptor) == 0 ? HX_OK : cannot_write(writer);
}
