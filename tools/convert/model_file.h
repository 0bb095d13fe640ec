/* Writes the GGUF file of a blueprint, taking the tensors a few rows at a time on many threads. */
#ifndef HX_CONVERT_MODEL_FILE_H
#define HX_CONVERT_MODEL_FILE_H

#include "convert/convert.h"
#include "convert/mix.h"

/* Consecutive rows of one expert's matrix, or a whole vector. */
typedef struct hx_piece {
    const hx_file_tensor *tensor;
    int64_t expert;
    int64_t first_row;
    int64_t rows;
    float *scratch; /* room for the piece's values */
    void *blocks;   /* gets the piece in the tensor's type; has as much room as `scratch` */
} hx_piece;

typedef struct hx_model_source {
    const char *name; /* optional */
    const hx_blueprint *model;
    const hx_mix *mix;
    bool is_precious; /* worth the wait until it is safely on the disk */
    const void *context;
    hx_status (*put_vocabulary)(const void *context, hx_gguf_writer *writer);
    /* Optional: gives a matrix a type other than the mix's `usual` one. */
    hx_type (*own_type)(const void *context, const hx_file_tensor *tensor, hx_type usual);
    hx_status (*fill)(const void *context, const hx_piece *piece); /* called from any thread */
} hx_model_source;

hx_status hx_write_model_file(const hx_model_source *source, const char *path,
                              const hx_convert_options *options);

#endif
