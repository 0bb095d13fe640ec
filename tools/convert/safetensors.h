/* Reads the safetensors files of a checkpoint. The data is read as needed and never mapped, so a
 * model of any size takes little memory. */
#ifndef HX_CONVERT_SAFETENSORS_H
#define HX_CONVERT_SAFETENSORS_H

#include "convert/folder.h"

enum { HX_STORED_MAX_DIMS = 8, HX_STORED_NAME_CAPACITY = 160 };

typedef struct hx_stored_tensor {
    char name[HX_STORED_NAME_CAPACITY];
    char type_name[16];
    bool is_readable; /* F32, F16 or BF16; `type` means nothing otherwise */
    hx_type type;
    int32_t dims;
    int64_t shape[HX_STORED_MAX_DIMS]; /* the row length last */
    int64_t values;
    hx_input file;
    int64_t offset;
    int64_t bytes;
} hx_stored_tensor;

/* Start it zeroed, and close it even after a failure. */
typedef struct hx_checkpoint {
    hx_stored_tensor *tensors; /* in order of name */
    int64_t tensor_count;
    hx_input *files;
    int64_t file_count;
} hx_checkpoint;

/* Opens model.safetensors, or the files that model.safetensors.index.json lists. */
hx_status hx_checkpoint_open(const char *folder, hx_checkpoint *checkpoint);
void hx_checkpoint_close(hx_checkpoint *checkpoint);

/* NULL if there is none. */
const hx_stored_tensor *hx_checkpoint_find(const hx_checkpoint *checkpoint, const char *name);

/* Fails unless it has this shape, which follows from config.json. */
hx_status hx_check_stored_shape(const hx_stored_tensor *stored, int32_t dims, const int64_t *shape);

/* Reads `count` bytes of a tensor's data. */
hx_status hx_read_stored(const hx_stored_tensor *stored, int64_t offset, int64_t count,
                         void *bytes);

/* Reads `count` values of a readable tensor, from value `first` on, through the buffer `raw`. */
hx_status hx_read_stored_floats(const hx_stored_tensor *stored, int64_t first, int64_t count,
                                void *raw, float *values);

/* Checks one file and appends its tensors, unsorted. The descriptor stays the caller's. */
hx_status hx_safetensors_list(hx_input file, hx_checkpoint *checkpoint);

#endif
