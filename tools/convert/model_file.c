#include "convert/model_file.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/pool.h"
#include "format/format.h"

enum { PIECE_VALUES = 1 << 18, QUANTIZATION_VERSION = 2 };

typedef struct job {
    const hx_model_source *source;
    hx_gguf_writer *writer;
    hx_pool *pool;
    hx_file_tensor *tensors;
    int64_t tensor_count;
    int64_t total_bytes;
    int64_t piece_values;
    float *buffers; /* two of piece_values for each thread */

    int64_t current; /* the tensor being written */
    _Atomic hx_status status;
    char error[1024]; /* of the first failure, since each thread has its own hx_last_error() */
} job;

static int64_t row_bytes(const hx_file_tensor *tensor) {
    return hx_type_bytes(tensor->type, tensor->shape[0]);
}

static int64_t tensor_bytes(const hx_file_tensor *tensor) {
    return row_bytes(tensor) * tensor->shape[1] * tensor->shape[2];
}

static int64_t rows_per_piece(const job *work) {
    return work->piece_values / work->tensors[work->current].shape[0];
}

static int64_t pieces_per_expert(const job *work) {
    return hx_ceil_div(work->tensors[work->current].shape[1], rows_per_piece(work));
}

static hx_status write_piece(const job *work, int64_t index, int32_t thread) {
    const hx_file_tensor *tensor = &work->tensors[work->current];
    const int64_t first_row = index % pieces_per_expert(work) * rows_per_piece(work);
    float *buffers = work->buffers + 2 * work->piece_values * thread;
    const hx_piece piece = {
        .tensor = tensor,
        .expert = index / pieces_per_expert(work),
        .first_row = first_row,
        .rows = hx_min(rows_per_piece(work), tensor->shape[1] - first_row),
        .scratch = buffers,
        .blocks = buffers + work->piece_values,
    };
    HX_TRY(work->source->fill(work->source->context, &piece));
    const int64_t offset = (piece.expert * tensor->shape[1] + first_row) * row_bytes(tensor);
    return hx_gguf_write_data(work->writer, work->current, offset, piece.blocks,
                              piece.rows * row_bytes(tensor));
}

static void piece_task(void *context, int64_t index, int32_t thread) {
    job *work = context;
    hx_status expected = HX_OK;
    const hx_status status = work->status == HX_OK ? write_piece(work, index, thread) : HX_OK;
    if (status != HX_OK && atomic_compare_exchange_strong(&work->status, &expected, status)) {
        snprintf(work->error, sizeof work->error, "%s", hx_last_error());
    }
}

static hx_status write_tensors(job *work, const hx_convert_options *options) {
    HX_TRY(hx_pool_create(options->threads, &work->pool));
    const int64_t buffer_values = 2 * work->piece_values * hx_pool_threads(work->pool);
    work->buffers = malloc((size_t)buffer_values * sizeof(float));
    if (!work->buffers) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the threads' buffers; use fewer");
    }
    int64_t done = 0;
    for (work->current = 0; work->current < work->tensor_count; work->current++) {
        const hx_file_tensor *tensor = &work->tensors[work->current];
        hx_pool_for(work->pool, pieces_per_expert(work) * tensor->shape[2], piece_task, work);
        if (work->status != HX_OK) {
            return HX_FAIL(work->status, "%s", work->error);
        }
        done += tensor_bytes(tensor);
        if (options->progress) {
            options->progress(options->progress_context, done, work->total_bytes);
        }
    }
    return HX_OK;
}

/* Gives the mix that the file goes by: that of the largest matrix to depart from the source's. */
static const hx_mix *choose_types(const job *work) {
    const hx_model_source *source = work->source;
    const hx_mix *overall = source->mix;
    int64_t largest = 0;
    for (hx_file_tensor *tensor = work->tensors; tensor < work->tensors + work->tensor_count;
         tensor++) {
        const hx_mix *mix = source->mix;
        if (source->own_type && !tensor->keeps_type) {
            mix = hx_mix_of(source->own_type(source->context, tensor, mix->type));
        }
        tensor->type = hx_mix_type(mix, source->model, tensor);
        if (mix != source->mix && tensor_bytes(tensor) > largest) {
            overall = mix;
            largest = tensor_bytes(tensor);
        }
    }
    return overall;
}

/* Appends a scale tensor for each matrix that needs one. Gemma's experts have theirs already. */
static hx_status add_scales(job *work) {
    const int64_t count = work->tensor_count;
    hx_file_tensor *all = realloc(work->tensors, 2 * (size_t)count * sizeof *all);
    if (!all) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of tensors");
    }
    work->tensors = all;
    for (hx_file_tensor *tensor = all; tensor < all + count; tensor++) {
        if (!hx_type_needs_scale(tensor->type)) {
            continue;
        }
        if (tensor + 1 < all + count && tensor[1].id == HX_EXPS_SCALE) {
            tensor[1].scaled = tensor;
        } else {
            all[work->tensor_count++] = (hx_file_tensor){
                hx_scale_name(tensor->name.text),  .role = HX_ROLE_NORM, .type = HX_F32, .dims = 1,
                .shape = {tensor->shape[2], 1, 1}, .scaled = tensor};
        }
    }
    return HX_OK;
}

static hx_status write_header(job *work) {
    const hx_model_source *source = work->source;
    hx_blueprint_put_keys(source->model, work->writer);
    if (source->name) {
        hx_gguf_put_string(work->writer, "general.name", source->name);
    }
    HX_TRY(hx_blueprint_tensors(source->model, &work->tensors, &work->tensor_count));
    hx_gguf_put_u32(work->writer, "general.file_type", choose_types(work)->file_type);
    hx_gguf_put_u32(work->writer, "general.quantization_version", QUANTIZATION_VERSION);
    HX_TRY(source->put_vocabulary(source->context, work->writer));

    HX_TRY(add_scales(work));
    for (int64_t i = 0; i < work->tensor_count; i++) {
        const hx_file_tensor *tensor = &work->tensors[i];
        hx_gguf_declare_tensor(work->writer, tensor->name.text, tensor->type, tensor->dims,
                               tensor->shape);
        work->total_bytes += tensor_bytes(tensor);
        work->piece_values = hx_max(work->piece_values, tensor->shape[0]);
    }
    return hx_gguf_writer_begin_data(work->writer);
}

static hx_status write_file(job *work, const char *path, const hx_convert_options *options) {
    HX_TRY(hx_gguf_writer_create(path, &work->writer));
    HX_TRY(write_header(work));
    HX_TRY(write_tensors(work, options));
    if (work->source->is_precious) {
        HX_TRY(hx_gguf_writer_sync(work->writer));
    }
    return hx_gguf_writer_finish(work->writer);
}

hx_status hx_write_model_file(const hx_model_source *source, const char *path,
                              const hx_convert_options *options) {
    job work = {.source = source, .piece_values = PIECE_VALUES};
    const hx_status status = write_file(&work, path, options);
    free(work.buffers);
    free(work.tensors);
    if (work.pool) {
        hx_pool_destroy(work.pool);
    }
    hx_gguf_writer_destroy(work.writer);
    return status;
}
