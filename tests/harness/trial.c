/* Building a case: its buffers, views and expectations. */
#include "trial.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "guarded.h"
#include "kernel/random.h"
#include "kernel/ref/reference.h"

const char *const hx_layout_names[4] = {"packed", "padded", "skewed", "heads-first"};

bool hx_trial_begin(hx_trial *trial, const hx_session *session, bool quick, const char *format,
                    ...) {
    char name[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    const hx_options *options = session->options;
    *trial = (hx_trial){.session = session, .dice = {.key = options->seed}};
    for (const char *letter = name; *letter; letter++) {
        trial->dice.key = hx_random_mix(trial->dice.key, (uint8_t)*letter);
    }
    return (quick || !options->quick) && hx_options_match(options, name) &&
           hx_tally_next_case(name);
}

const char *hx_option_names(unsigned options, const char *const *names) {
    static char text[256];
    size_t length = 0;
    text[0] = '\0';
    for (int bit = 0; options >> bit != 0 && length < sizeof text; bit++) {
        if (options >> bit & 1) {
            length += (size_t)snprintf(text + length, sizeof text - length, "/%s", names[bit]);
        }
    }
    return text;
}

static void *add_buffer(hx_trial *trial, const char *name, hx_role role, hx_extent extent) {
    if (trial->buffer_count == HX_MAX_BUFFERS) {
        abort();
    }
    const size_t bytes = hx_extent_bytes(extent);
    hx_buffer *buffer = &trial->buffers[trial->buffer_count++];
    *buffer = (hx_buffer){.name = name, .role = role, .extent = extent};
    buffer->initial = extent.pieces > 1 ? hx_map_pages(bytes) : hx_must_allocate(bytes);
    for (size_t piece = 0; piece < extent.pieces; piece++) {
        memset(buffer->initial + piece * extent.stride, HX_POISON, extent.piece_bytes);
    }
    if (role == HX_OUTPUT) {
        buffer->expected = hx_must_allocate(bytes);
        buffer->actual = hx_must_allocate(bytes);
    }
    return buffer->initial;
}

void *hx_trial_buffer(hx_trial *trial, const char *name, hx_role role, int64_t bytes) {
    return add_buffer(trial, name, role, (hx_extent){.pieces = 1, .piece_bytes = (size_t)bytes});
}

void *hx_trial_sparse_input(hx_trial *trial, const char *name, hx_extent extent) {
    return add_buffer(trial, name, HX_INPUT, extent);
}

void *hx_trial_copy(hx_trial *trial, const char *name, hx_role role, const void *data,
                    size_t bytes) {
    return memcpy(hx_trial_buffer(trial, name, role, (int64_t)bytes), data, bytes);
}

float *hx_trial_floats(hx_trial *trial, const char *name, int64_t count, double low, double high) {
    float *values = HX_TRIAL_ARRAY(trial, name, HX_INPUT, float, count);
    for (int64_t i = 0; i < count; i++) {
        values[i] = (float)hx_roll_between(&trial->dice, low, high);
    }
    return values;
}

hx_tensor hx_trial_tensor(hx_trial *trial, const char *name, hx_role role, hx_type type,
                          hx_shape shape, hx_layout layout) {
    const int64_t lead = layout != HX_SKEWED ? 0 : type == HX_F32 ? 4 : 2;
    const int64_t gap = layout == HX_PADDED ? 32 : lead;
    const int64_t head_bytes = hx_type_bytes(type, shape.size);
    hx_tensor tensor = {.type = type};
    if (layout == HX_HEADS_FIRST) {
        tensor.token_stride = head_bytes;
        tensor.head_stride = shape.tokens * head_bytes;
        tensor.batch_stride = shape.heads * tensor.head_stride;
    } else {
        tensor.head_stride = head_bytes + gap;
        tensor.token_stride = shape.heads * tensor.head_stride + 2 * gap;
        tensor.batch_stride = shape.tokens * tensor.token_stride + 2 * gap;
    }
    const int64_t last = (shape.batch - 1) * tensor.batch_stride +
                         (shape.tokens - 1) * tensor.token_stride +
                         (shape.heads - 1) * tensor.head_stride;
    const bool empty = shape.batch * shape.tokens * shape.heads == 0;
    const int64_t bytes = empty ? 2 * lead : lead + last + head_bytes;
    tensor.data = (char *)hx_trial_buffer(trial, name, role, bytes) + lead;
    return tensor;
}

hx_matrix hx_trial_matrix(hx_trial *trial, const char *name, hx_role role, hx_type type,
                          int64_t rows, int64_t columns, hx_layout layout) {
    const hx_tensor tensor =
        hx_trial_tensor(trial, name, role, type, (hx_shape){1, 1, rows, columns}, layout);
    return (hx_matrix){.data = tensor.data, .type = type, .row_stride = tensor.head_stride};
}

void hx_trial_fill_tensor(hx_trial *trial, const hx_tensor *tensor, hx_shape shape, double spread) {
    for (int64_t row = 0; row < shape.batch * shape.tokens; row++) {
        for (int64_t head = 0; head < shape.heads; head++) {
            char *values = hx_tensor_head(tensor, row / shape.tokens, row % shape.tokens, head);
            hx_fill_normal(&trial->dice, tensor->type, values, shape.size, spread);
        }
    }
}

void hx_trial_fill_matrix(hx_trial *trial, const hx_matrix *matrix, int64_t rows, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        hx_fill_normal(&trial->dice, matrix->type, hx_matrix_row(matrix, row), columns, 1);
    }
}

int hx_trial_find(const hx_trial *trial, uintptr_t address) {
    for (int i = 0; i < trial->buffer_count; i++) {
        const size_t bytes = hx_extent_bytes(trial->buffers[i].extent);
        const uintptr_t offset = address - (uintptr_t)trial->buffers[i].initial;
        if (offset < bytes || offset == 0) {
            return i;
        }
    }
    return -1;
}

void *hx_trial_expected(const hx_trial *trial, const void *where) {
    const hx_buffer *buffer = &trial->buffers[hx_trial_find(trial, (uintptr_t)where)];
    return buffer->expected + ((const char *)where - buffer->initial);
}

const void *hx_trial_actual(const hx_trial *trial, const void *where) {
    const hx_buffer *buffer = &trial->buffers[hx_trial_find(trial, (uintptr_t)where)];
    return buffer->actual + ((const char *)where - buffer->initial);
}

/* Any word that points into a buffer is taken for a pointer: no size or stride is that large. */
hx_call hx_trial_relocated(const hx_trial *trial, char *const *bases) {
    uintptr_t words[sizeof(hx_call) / sizeof(uintptr_t)];
    memcpy(words, &trial->call, sizeof words);
    for (size_t i = 0; i < HX_COUNT_OF(words); i++) {
        const int found = hx_trial_find(trial, words[i]);
        if (found >= 0) {
            words[i] += (uintptr_t)bases[found] - (uintptr_t)trial->buffers[found].initial;
        }
    }
    hx_call call;
    memcpy(&call, words, sizeof call);
    return call;
}

void hx_trial_solve(hx_trial *trial) {
    char *bases[HX_MAX_BUFFERS] = {0};
    for (int i = 0; i < trial->buffer_count; i++) {
        const hx_buffer *buffer = &trial->buffers[i];
        bases[i] = buffer->role == HX_INPUT
                       ? buffer->initial
                       : memcpy(buffer->expected, buffer->initial, buffer->extent.piece_bytes);
    }
    const hx_call call = hx_trial_relocated(trial, bases);
    hx_call_run_on_host(trial->session->reference, &call);
    trial->spare_reference = true;
}

void hx_trial_expect(hx_trial *trial, hx_expectation expectation) {
    const size_t count = trial->expectation_count++;
    if ((count & (count - 1)) == 0) {
        hx_expectation *grown = hx_must_allocate((2 * count + 1) * sizeof *grown);
        if (count > 0) {
            memcpy(grown, trial->expectations, count * sizeof *grown);
        }
        free(trial->expectations);
        trial->expectations = grown;
    }
    trial->expectations[count] = expectation;
}

void hx_trial_expect_row(hx_trial *trial, const void *where, hx_type type, int64_t count,
                         double bound) {
    hx_trial_expect(trial,
                    (hx_expectation){.where = where, .type = type, .count = count, .bound = bound});
}

void hx_trial_expect_relative(hx_trial *trial, const void *where, hx_type type, int64_t count,
                              double share) {
    const void *expected = hx_trial_expected(trial, where);
    double largest = 0;
    for (int64_t i = 0; i < count; i++) {
        largest = fmax(largest, fabs(hx_ref_get(type, expected, i)));
    }
    hx_trial_expect_row(trial, where, type, count, share * largest);
}

void hx_trial_free(hx_trial *trial) {
    for (hx_buffer *buffer = trial->buffers; buffer < trial->buffers + trial->buffer_count;
         buffer++) {
        if (buffer->extent.pieces > 1) {
            hx_unmap_pages(buffer->initial, hx_extent_bytes(buffer->extent));
        } else {
            free(buffer->initial);
        }
        free(buffer->expected);
        free(buffer->actual);
    }
    free(trial->expectations);
}
