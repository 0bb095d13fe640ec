/* Sizes and addresses that follow from checked arguments, for every back end. */
#ifndef HX_KERNEL_SHAPES_H
#define HX_KERNEL_SHAPES_H

#include "base/common.h"
#include "hexpert/kernels.h"

enum {
    HX_MAX_KEY_SIZE = 576,
    HX_MAX_VALUE_SIZE = 512,
    HX_MAX_ROPE_HEAD_SIZE = 1024,
    HX_MAX_ROTARY_DIM = 512,
    HX_MAX_HADAMARD = 128,
    HX_MAX_THREADS = 1024,
    HX_MAX_SCORED_EXPERTS = 1024,
    HX_MAX_GROUPS = 32,
    HX_MAX_GROUPED_EXPERTS = 8192,
};

/* HX_ACTIVATION_CLAMPED_SILU's constants. */
#define HX_CLAMPED_LIMIT 7.0F
#define HX_CLAMPED_SLOPE 1.702F

/* HX_ACTIVATION_CAPPED_SILU's. */
#define HX_GATE_CAP 4.0F
#define HX_UP_CAP 25.0F

#define HX_LAST_ACTIVATION HX_ACTIVATION_CAPPED_SILU

HX_SHARED char *hx_matrix_row(const hx_matrix *matrix, int64_t row) {
    return (char *)matrix->data + row * matrix->row_stride;
}

HX_SHARED char *hx_tensor_head(const hx_tensor *tensor, int64_t batch, int64_t token,
                               int64_t head) {
    return (char *)tensor->data + batch * tensor->batch_stride + token * tensor->token_stride +
           head * tensor->head_stride;
}

HX_SHARED int hx_matmul_parts(const hx_matmul_args *args) {
    int parts = 0;
    while (parts < HX_MATMUL_MAX_PARTS && args->weights[parts].rows != 0) {
        parts++;
    }
    return parts;
}

/* The length of an output row. */
HX_SHARED int64_t hx_matmul_width(const hx_matmul_args *args) {
    if (args->activation != HX_ACTIVATION_NONE) {
        return args->weights[0].rows;
    }
    int64_t width = 0;
    for (int part = 0; part < hx_matmul_parts(args); part++) {
        width += args->weights[part].rows;
    }
    return width;
}

/* Where an expert stands in the weights, or `local_experts` if the id names none that they hold. */
HX_SHARED int32_t hx_place_of(const hx_matmul_args *args, int32_t id) {
    if (args->expert_map) {
        id = (uint32_t)id < (uint32_t)args->experts ? args->expert_map[id] : -1;
    }
    return (uint32_t)id < (uint32_t)args->local_experts ? id : (int32_t)args->local_experts;
}

/* The sequence that a token belongs to, where they stand end to end from `starts`. */
HX_SHARED int32_t hx_sequence_of(const int32_t *starts, int64_t sequences, int64_t token) {
    int32_t low = 0;
    for (int32_t high = (int32_t)sequences; high - low > 1;) {
        const int32_t middle = (low + high) / 2;
        if (starts[middle] <= token) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

/* Whether experts rank by score plus bias, and not by logit. */
HX_SHARED bool hx_ranks_by_score(const hx_route_args *args) {
    return args->selection_bias || args->groups > 1;
}

#endif
