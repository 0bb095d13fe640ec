/* A safetensors file is the length of a JSON header in 8 bytes, the header, and the data. */
#include "convert/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "format/format.h"

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"
#define MAX_EXTENT (INT64_C(1) << 52)

enum {
    MAX_HEADER_BYTES = 16 << 20,
    MAX_INDEX_BYTES = 64 << 20,
    MAX_FILES = 1000,
    MAX_TENSORS = 1 << 19, /* NVFP4 has four for each matrix of each expert */
};

/* ---- One file ------------------------------------------------------------------------------- */

static hx_status read_type(const json_t *entry, hx_stored_tensor *tensor) {
    const char *name = json_string_value(json_object_get(entry, "dtype"));
    if (!name) {
        return HX_FAIL(HX_ERROR_DATA, "its dtype is missing");
    }
    snprintf(tensor->type_name, sizeof tensor->type_name, "%s", name);
    for (const hx_format *format = hx_formats; format < hx_formats + hx_format_count; format++) {
        if (hx_type_is_float(format->type) && strcmp(name, format->name) == 0) {
            tensor->type = format->type;
            tensor->is_readable = true;
        }
    }
    return HX_OK;
}

static hx_status read_shape(const json_t *entry, hx_stored_tensor *tensor, int64_t *values) {
    const json_t *shape = json_object_get(entry, "shape");
    if (!json_is_array(shape) || json_array_size(shape) > HX_STORED_MAX_DIMS) {
        return HX_FAIL(HX_ERROR_DATA, "its shape must be a list of at most %d lengths",
                       HX_STORED_MAX_DIMS);
    }
    tensor->dims = (int32_t)json_array_size(shape);
    *values = 1;
    for (int32_t i = 0; i < tensor->dims; i++) {
        const int64_t longest = MAX_EXTENT / hx_max(*values, 1);
        if (!hx_json_whole(json_array_get(shape, (size_t)i), 0, longest, &tensor->shape[i])) {
            return HX_FAIL(HX_ERROR_DATA, "dimension %d of its shape is no length, or overflows",
                           i);
        }
        *values *= tensor->shape[i];
    }
    return HX_OK;
}

static hx_status read_entry(const char *name, const json_t *entry, hx_stored_tensor *tensor) {
    int64_t end = 0;
    if (snprintf(tensor->name, sizeof tensor->name, "%s", name) >= (int)sizeof tensor->name) {
        return HX_FAIL(HX_ERROR_DATA, "its name is longer than %zu bytes", sizeof tensor->name - 1);
    }
    HX_TRY(read_type(entry, tensor));
    HX_TRY(read_shape(entry, tensor, &tensor->values));
    const json_t *range = json_object_get(entry, "data_offsets");
    if (json_array_size(range) != 2 ||
        !hx_json_whole(json_array_get(range, 0), 0, MAX_EXTENT, &tensor->offset) ||
        !hx_json_whole(json_array_get(range, 1), tensor->offset, MAX_EXTENT, &end)) {
        return HX_FAIL(HX_ERROR_DATA, "its data_offsets must be a start and an end");
    }
    tensor->bytes = end - tensor->offset;
    const bool is_bytes =
        strcmp(tensor->type_name, "U8") == 0 || strcmp(tensor->type_name, "F8_E4M3") == 0;
    const int64_t expected =
        is_bytes ? tensor->values : hx_type_bytes(tensor->type, tensor->values);
    if ((tensor->is_readable || is_bytes) && tensor->bytes != expected) {
        return HX_FAIL(HX_ERROR_DATA,
                       "its data_offsets span %" PRId64 " bytes, but its shape takes %" PRId64,
                       tensor->bytes, expected);
    }
    return HX_OK;
}

static int compare_places(const void *a, const void *b) {
    const hx_stored_tensor *first = a;
    const hx_stored_tensor *second = b;
    const int64_t order = first->offset != second->offset ? first->offset - second->offset
                                                          : first->bytes - second->bytes;
    return (order > 0) - (order < 0);
}

/* The format demands that the tensors cover the data exactly. */
static hx_status place_tensors(hx_input file, int64_t data_start, hx_stored_tensor *tensors,
                               int64_t count) {
    qsort(tensors, (size_t)count, sizeof *tensors, compare_places);
    int64_t end = data_start;
    for (hx_stored_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        tensor->file = file;
        tensor->offset += data_start;
        if (tensor->offset != end) {
            return HX_FAIL(HX_ERROR_DATA, "tensor %s: its data_offsets %s", tensor->name,
                           tensor->offset < end ? "overlap another's" : "leave a gap before it");
        }
        end += tensor->bytes;
    }
    if (end != file.size) {
        return HX_FAIL(HX_ERROR_DATA,
                       "the file is %s: expected %" PRId64 " bytes, found %" PRId64
                       "; download it again",
                       end > file.size ? "cut off" : "too long", end, file.size);
    }
    return HX_OK;
}

static hx_status list_header(hx_input file, int64_t data_start, json_t *header,
                             hx_checkpoint *checkpoint) {
    json_object_del(header, "__metadata__");
    const int64_t count = (int64_t)json_object_size(header);
    const int64_t total = checkpoint->tensor_count + count;
    if (total > MAX_TENSORS) {
        return HX_FAIL(HX_ERROR_DATA, "the checkpoint has more than %d tensors", MAX_TENSORS);
    }
    hx_stored_tensor *all = realloc(checkpoint->tensors, (size_t)(total + 1) * sizeof *all);
    if (!all) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of tensors");
    }
    checkpoint->tensors = all;
    hx_stored_tensor *next = all + checkpoint->tensor_count;
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(header, name, entry) {
        *next = (hx_stored_tensor){0};
        if (read_entry(name, entry, next++) != HX_OK) {
            return HX_FAIL(HX_ERROR_DATA, "tensor %.200s: %s", name, hx_last_error());
        }
    }
    HX_TRY(place_tensors(file, data_start, all + checkpoint->tensor_count, count));
    checkpoint->tensor_count = total;
    return HX_OK;
}

hx_status hx_safetensors_list(hx_input file, hx_checkpoint *checkpoint) {
    uint64_t length = 0;
    HX_TRY(hx_input_read(file, 0, sizeof length, &length));
    if (length > MAX_HEADER_BYTES) {
        return HX_FAIL(HX_ERROR_DATA,
                       "not a safetensors file: its header length would be %" PRIu64
                       ", and the limit is %d",
                       length, MAX_HEADER_BYTES);
    }
    const int64_t data_start = (int64_t)(sizeof length + length);
    if (data_start > file.size) {
        return HX_FAIL(HX_ERROR_DATA,
                       "the file is cut off in its header: expected at least %" PRId64
                       " bytes, found %" PRId64 "; download it again",
                       data_start, file.size);
    }
    char *text = malloc(length + 1);
    json_t *header = NULL;
    hx_status status = text ? hx_input_read(file, sizeof length, (int64_t)length, text)
                            : HX_FAIL(HX_ERROR_MEMORY, "out of memory for its header");
    status = status == HX_OK ? hx_json_parse(text, length, &header) : status;
    status = status == HX_OK ? list_header(file, data_start, header, checkpoint) : status;
    json_decref(header);
    free(text);
    return status;
}

/* ---- The folder ----------------------------------------------------------------------------- */

static hx_status add_file(const char *folder, const char *name, hx_checkpoint *checkpoint) {
    hx_input *file = &checkpoint->files[checkpoint->file_count];
    HX_TRY(hx_blame_file(folder, name, hx_input_open(folder, name, file)));
    checkpoint->file_count++;
    return hx_blame_file(folder, name, hx_safetensors_list(*file, checkpoint));
}

/* Collects the index's file names as the keys of `names`. */
static hx_status list_shards(const json_t *index, json_t *names) {
    json_t *map = json_object_get(index, "weight_map");
    if (json_object_size(map) == 0) {
        return HX_FAIL(HX_ERROR_DATA, "weight_map is missing or empty");
    }
    const char *tensor = NULL;
    json_t *entry = NULL;
    json_object_foreach(map, tensor, entry) {
        const char *name = json_string_value(entry);
        if (!name || strchr(name, '/')) {
            return HX_FAIL(HX_ERROR_DATA, "weight_map must put %.200s in a file of this folder",
                           tensor);
        }
        if (json_object_set(names, name, entry) != 0 || json_object_size(names) > MAX_FILES) {
            return HX_FAIL(HX_ERROR_DATA, "weight_map names more than %d files", MAX_FILES);
        }
    }
    return HX_OK;
}

static hx_status add_shards(const char *folder, hx_checkpoint *checkpoint) {
    json_t *index = NULL;
    json_t *names = json_object();
    hx_status status = hx_json_load(folder, INDEX_FILE, MAX_INDEX_BYTES, &index);
    status =
        hx_blame_file(folder, INDEX_FILE, status == HX_OK ? list_shards(index, names) : status);
    json_decref(index);
    for (void *name = json_object_iter(names); name && status == HX_OK;
         name = json_object_iter_next(names, name)) {
        status = add_file(folder, json_object_iter_key(name), checkpoint);
    }
    json_decref(names);
    return status;
}

/* Also compares a name with a tensor, which starts with its own. */
static int compare_names(const void *a, const void *b) {
    return strcmp(a, b);
}

hx_status hx_checkpoint_open(const char *folder, hx_checkpoint *checkpoint) {
    checkpoint->files = calloc(MAX_FILES, sizeof *checkpoint->files);
    if (!checkpoint->files) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of files");
    }
    if (hx_folder_has(folder, SINGLE_FILE)) {
        HX_TRY(add_file(folder, SINGLE_FILE, checkpoint));
    } else if (hx_folder_has(folder, INDEX_FILE)) {
        HX_TRY(add_shards(folder, checkpoint));
    } else {
        return HX_FAIL(HX_ERROR_IO,
                       "%s has neither " SINGLE_FILE " nor " INDEX_FILE
                       "; save_pretrained in transformers writes them",
                       folder);
    }
    hx_stored_tensor *tensors = checkpoint->tensors;
    qsort(tensors, (size_t)checkpoint->tensor_count, sizeof *tensors, compare_names);
    for (int64_t i = 1; i < checkpoint->tensor_count; i++) {
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0) {
            return HX_FAIL(HX_ERROR_DATA, "%s: tensor %s is in two files", folder, tensors[i].name);
        }
    }
    return HX_OK;
}

void hx_checkpoint_close(hx_checkpoint *checkpoint) {
    for (int64_t i = 0; i < checkpoint->file_count; i++) {
        close(checkpoint->files[i].descriptor);
    }
    free(checkpoint->files);
    free(checkpoint->tensors);
}

const hx_stored_tensor *hx_checkpoint_find(const hx_checkpoint *checkpoint, const char *name) {
    return bsearch(name, checkpoint->tensors, (size_t)checkpoint->tensor_count,
                   sizeof *checkpoint->tensors, compare_names);
}

/* ---- A tensor ------------------------------------------------------------------------------- */

typedef struct words {
    char text[24 * HX_STORED_MAX_DIMS];
} words;

static words spell_shape(int32_t dims, const int64_t *shape) {
    words list = {""};
    for (int32_t i = 0; i < dims; i++) {
        const size_t used = strlen(list.text);
        snprintf(list.text + used, sizeof list.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return list;
}

hx_status hx_check_stored_shape(const hx_stored_tensor *stored, int32_t dims,
                                const int64_t *shape) {
    if (stored->dims != dims || memcmp(stored->shape, shape, (size_t)dims * sizeof *shape) != 0) {
        const words found = spell_shape(stored->dims, stored->shape);
        const words expected = spell_shape(dims, shape);
        return HX_FAIL(HX_ERROR_DATA, "tensor %s has shape [%s], but config.json implies [%s]",
                       stored->name, found.text, expected.text);
    }
    return HX_OK;
}

hx_status hx_read_stored(const hx_stored_tensor *stored, int64_t offset, int64_t count,
                         void *bytes) {
    if (hx_input_read(stored->file, stored->offset + offset, count, bytes) != HX_OK) {
        return HX_FAIL(HX_ERROR_IO, "tensor %s: %s", stored->name, hx_last_error());
    }
    return HX_OK;
}

hx_status hx_read_stored_floats(const hx_stored_tensor *stored, int64_t first, int64_t count,
                                void *raw, float *values) {
    HX_TRY(hx_read_stored(stored, hx_type_bytes(stored->type, first),
                          hx_type_bytes(stored->type, count), raw));
    hx_decode(stored->type, raw, values, count);
    return HX_OK;
}
