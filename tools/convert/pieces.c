#include "convert/pieces.h"

#include <math.h>

enum { RUN_VALUES = 4096, MXFP4_VALUES = 32, MXFP4_CODE_BYTES = MXFP4_VALUES / 2 };

/* Reads `count` values, from value `first` on, through the buffer `raw`. */
static hx_status read_values(const hx_origin *origin, int64_t first, int64_t count, void *raw,
                             float *values) {
    return origin->small.type
               ? hx_read_small_floats(&origin->small, origin->as_codes, first, count, values)
               : hx_read_stored_floats(origin->stored, first, count, raw, values);
}

/* The same of values that stand `step` apart, which go `value_step` apart. */
static hx_status read_spaced(const hx_origin *origin, int64_t first, int64_t step, int64_t count,
                             float *values, int64_t value_step) {
    const int64_t at_once = hx_max(RUN_VALUES / step, 1);
    for (int64_t done = 0; done < count; done += at_once) {
        const int64_t taken = hx_min(at_once, count - done);
        float raw[RUN_VALUES];
        float run[RUN_VALUES];
        HX_TRY(read_values(origin, first + done * step, (taken - 1) * step + 1, raw, run));
        for (int64_t i = 0; i < taken; i++) {
            values[(done + i) * value_step] = run[i * step];
        }
    }
    return HX_OK;
}

static int64_t stored_index(hx_reordering order, int64_t index) {
    if (order.outer == 0 || index < order.first) {
        return index;
    }
    const int64_t place = (index - order.first) % (order.outer * order.inner * order.unit);
    const int64_t item = place / order.unit;
    const int64_t stored_item = item % order.outer * order.inner + item / order.outer;
    return index + (stored_item - item) * order.unit;
}

static int64_t packed_row(const hx_packing *packing, int64_t row) {
    int64_t first = packing->first;
    const int64_t *rows = packing->part_rows;
    for (; row >= packing->groups * *rows; rows++) {
        row -= packing->groups * *rows;
        first += *rows;
    }
    return row / *rows * packing->group_rows + first + row % *rows;
}

static int64_t stored_row(const hx_file_tensor *tensor, int64_t row) {
    return tensor->packing.groups > 0 ? packed_row(&tensor->packing, row)
                                      : stored_index(tensor->row_order, row);
}

static hx_status read_rows(const hx_origin *origin, const hx_piece *piece) {
    const hx_file_tensor *tensor = piece->tensor;
    const int64_t length = tensor->shape[0];
    const int64_t first = origin->first + piece->first_row * origin->row_step;
    const bool in_order = tensor->row_order.outer == 0 && tensor->packing.groups == 0;
    if (in_order && origin->column_step == 1 && origin->row_step == length) {
        return read_values(origin, first, piece->rows * length, piece->blocks, piece->scratch);
    }
    if (in_order && origin->row_step < origin->column_step) { /* it is stored transposed */
        for (int64_t column = 0; column < length; column++) {
            HX_TRY(read_spaced(origin, first + column * origin->column_step, origin->row_step,
                               piece->rows, piece->scratch + column, length));
        }
        return HX_OK;
    }
    for (int64_t i = 0; i < piece->rows; i++) {
        const int64_t row = stored_row(tensor, piece->first_row + i);
        HX_TRY(read_spaced(origin, origin->first + row * origin->row_step, origin->column_step,
                           length, piece->scratch + i * length, 1));
    }
    return HX_OK;
}

/* Rows 0 and 3 follow each other in one stored tensor, and rows 1 and 2 in the other. */
static hx_status read_from_two(const hx_origin *origin, const hx_piece *piece) {
    const int64_t length = piece->tensor->shape[0];
    for (int64_t row = piece->first_row; row < piece->first_row + piece->rows; row++) {
        const hx_origin own = {row % 3 == 0 ? origin->stored : origin->middle_rows};
        HX_TRY(read_spaced(&own, origin->first + row / 2 * origin->row_step, 1, length,
                           piece->scratch + (row - piece->first_row) * length, 1));
    }
    return HX_OK;
}

static void reorder_columns(const hx_piece *piece) {
    const int64_t length = piece->tensor->shape[0];
    float *stored = piece->blocks;
    for (int64_t i = 0; i < piece->rows; i++) {
        float *row = piece->scratch + i * length;
        memcpy(stored, row, (size_t)length * sizeof *row);
        for (int64_t column = 0; column < length; column++) {
            row[column] = stored[stored_index(piece->tensor->column_order, column)];
        }
    }
}

hx_status hx_read_piece(const hx_origin *origin, const hx_piece *piece) {
    const hx_file_tensor *tensor = piece->tensor;
    HX_TRY((origin->middle_rows ? read_from_two : read_rows)(origin, piece));
    if (tensor->column_order.outer > 0) {
        reorder_columns(piece);
    }
    float factor = 1;
    HX_TRY(origin->as_codes ? HX_OK : hx_read_factor(&origin->small, origin->first, &factor));
    for (int64_t i = 0; factor != 1 && i < piece->rows * tensor->shape[0]; i++) {
        piece->scratch[i] *= factor;
    }
    for (int64_t i = 0; tensor->dims == 1 && i < tensor->shape[0]; i++) {
        float *value = &piece->scratch[i];
        *value = tensor->role == HX_ROLE_DECAY ? -expf(*value) : *value;
        *value = tensor->adds_one ? *value + 1 : *value;
    }
    return HX_OK;
}

/* A checkpoint pairs neighbours in a byte. A file puts the scale first, and pairs code i with code
 * i + 16. */
static void repack_mxfp4(uint8_t scale, const uint8_t *codes, uint8_t *block) {
    block[0] = scale;
    for (int i = 0; i < MXFP4_CODE_BYTES; i++) {
        const int shift = i % 2 * 4;
        const int low = codes[i / 2] >> shift & 0xf;
        const int high = codes[(i + MXFP4_CODE_BYTES) / 2] >> shift & 0xf;
        block[1 + i] = (uint8_t)(low | high << 4);
    }
}

hx_status hx_read_mxfp4_piece(const hx_origin *origin, const hx_piece *piece) {
    const int64_t blocks = piece->tensor->shape[0] / MXFP4_VALUES;
    uint8_t *scales = (uint8_t *)piece->scratch;
    uint8_t *codes = scales + blocks;
    uint8_t *target = piece->blocks;
    for (int64_t row = piece->first_row; row < piece->first_row + piece->rows; row++) {
        const int64_t first = (origin->first + row * origin->row_step) / MXFP4_VALUES;
        HX_TRY(hx_read_stored(origin->scales, first, blocks, scales));
        HX_TRY(hx_read_stored(origin->stored, first * MXFP4_CODE_BYTES, blocks * MXFP4_CODE_BYTES,
                              codes));
        for (int64_t i = 0; i < blocks; i++, target += 1 + MXFP4_CODE_BYTES) {
            repack_mxfp4(scales[i], codes + i * MXFP4_CODE_BYTES, target);
        }
    }
    return HX_OK;
}
