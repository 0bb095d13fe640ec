#include "kernel/check.h"

#include <inttypes.h>
#include <math.h>

#include "format/format.h"
#include "kernel/shapes.h"

hx_status hx_begin_call(const hx_queue *queue, void *own, size_t own_size, const void *given,
                        const char *name) {
    HX_REQUIRE(queue, "the queue is NULL");
    return hx_read_args(own, own_size, given, name);
}

hx_status hx_end_call(const hx_queue *queue, hx_status status) {
    return queue->measured && status == HX_ERROR_WORKSPACE ? HX_OK : status;
}

hx_status hx_check_range(int64_t value, int64_t low, int64_t high, const char *name) {
    HX_REQUIRE(value >= low && value <= high,
               "%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, name, value, low,
               high);
    return HX_OK;
}

hx_status hx_check_page_size(int64_t page_size) {
    HX_TRY(hx_check_range(page_size, 1, HX_MAX_COUNT, "page_size"));
    HX_REQUIRE((page_size & (page_size - 1)) == 0,
               "page_size is %" PRId64 "; it must be a power of two", page_size);
    return HX_OK;
}

hx_status hx_check_hadamard(int64_t run, int64_t head_size) {
    HX_REQUIRE(run == 0 ||
                   ((run == 32 || run == 64 || run == HX_MAX_HADAMARD) && head_size % run == 0),
               "hadamard is %" PRId64 "; it must be 0, 32, 64 or 128, and divide heads of %" PRId64,
               run, head_size);
    return HX_OK;
}

hx_status hx_check_norm(const hx_norm *norm, const char *name) {
    HX_REQUIRE(isfinite(norm->epsilon) && norm->epsilon >= 0,
               "%s.epsilon is %g; it must be finite and not negative", name, norm->epsilon);
    return HX_OK;
}

hx_status hx_check_scale(float *scale, float fallback, const char *name) {
    HX_REQUIRE(isfinite(*scale), "%s is %g; it must be finite", name, *scale);
    *scale = *scale == 0 ? fallback : *scale;
    return HX_OK;
}

static const char *name_of(hx_type type) {
    return hx_type_name(type) ? hx_type_name(type) : "no known type";
}

static int64_t natural_alignment(hx_type type) {
    return type == HX_F32 ? 4 : type == HX_MXFP4 || hx_type_needs_scale(type) ? 1 : 2;
}

/* `strides` is all of a view's strides, ORed together. */
static hx_status check_placement(const void *data, int64_t strides, int64_t alignment,
                                 const char *name) {
    HX_REQUIRE(data, "%s.data is NULL", name);
    HX_REQUIRE(strides >= 0, "%s has a negative stride", name);
    HX_REQUIRE(((uintptr_t)data | (uintptr_t)strides) % (uintptr_t)alignment == 0,
               "the address and strides of %s must be multiples of %" PRId64 " bytes", name,
               alignment);
    return HX_OK;
}

static hx_status check_float_type(hx_type type, const char *name) {
    HX_REQUIRE(hx_type_is_float(type), "%s is %s; it must be F32, F16 or BF16", name,
               name_of(type));
    return HX_OK;
}

static hx_status check_whole_blocks(hx_type type, int64_t length, const char *name) {
    const hx_format *format = hx_format_of(type);
    HX_REQUIRE(format, "%s has type %d, which is not supported", name, type);
    HX_REQUIRE(length % format->block_values == 0,
               "%s has rows of %" PRId64 " values, but %s needs a multiple of %d", name, length,
               format->name, format->block_values);
    return HX_OK;
}

static hx_status check_tensor_placement(const hx_tensor *tensor, const char *name) {
    const int64_t strides = tensor->batch_stride | tensor->token_stride | tensor->head_stride;
    return check_placement(tensor->data, strides, natural_alignment(tensor->type), name);
}

hx_status hx_check_float_tensor(const hx_tensor *tensor, const char *name) {
    HX_TRY(check_float_type(tensor->type, name));
    return check_tensor_placement(tensor, name);
}

hx_status hx_check_cache_tensor(const hx_tensor *tensor, int64_t head_size, const char *name) {
    HX_REQUIRE(hx_type_is_cacheable(tensor->type), "%s is %s; it must be F16, BF16, Q8_0 or Q4_0",
               name, name_of(tensor->type));
    HX_TRY(check_whole_blocks(tensor->type, head_size, name));
    return check_tensor_placement(tensor, name);
}

static hx_status settle_stride(int64_t *stride, int64_t packed, const char *name,
                               const char *field) {
    HX_REQUIRE(*stride == 0 || *stride >= packed,
               "%s.%s is %" PRId64 "; it must be 0 or at least %" PRId64 " bytes", name, field,
               *stride, packed);
    *stride = *stride == 0 ? packed : *stride;
    return HX_OK;
}

hx_status hx_check_matrix(hx_matrix *matrix, int64_t columns, const char *name) {
    HX_TRY(check_float_type(matrix->type, name));
    HX_TRY(
        check_placement(matrix->data, matrix->row_stride, natural_alignment(matrix->type), name));
    return settle_stride(&matrix->row_stride, hx_type_bytes(matrix->type, columns), name,
                         "row_stride");
}

hx_status hx_check_weights(const hx_queue *queue, hx_weights *weights, int64_t columns,
                           const char *name) {
    HX_TRY(check_whole_blocks(weights->type, columns, name));
    HX_REQUIRE(weights->rows > 0 && weights->rows <= HX_MAX_LENGTH,
               "%s.rows is %" PRId64 "; it must be from 1 to %" PRId64, name, weights->rows,
               HX_MAX_LENGTH);
    const int64_t alignment =
        queue->device == HX_DEVICE_CUDA ? 16 : natural_alignment(weights->type);
    HX_TRY(check_placement(weights->data, weights->expert_stride, alignment, name));
    return settle_stride(&weights->expert_stride,
                         weights->rows * hx_type_bytes(weights->type, columns), name,
                         "expert_stride");
}

hx_status hx_check_quads(const hx_queue *queue, const float *rows, int64_t stride,
                         const char *name) {
    HX_REQUIRE(rows, "%s is NULL", name);
    HX_REQUIRE(stride % 4 == 0 && (!hx_queue_is_gpu(queue) || (uintptr_t)rows % 16 == 0),
               "the rows of %s must keep to multiples of 16 bytes", name);
    return HX_OK;
}
