/* The entry points of the small operations on whole rows. */
#include <math.h>

#include "kernel/check.h"

hx_status hx_gather(hx_queue *queue, const hx_gather_args *args) {
    hx_gather_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_gather_args"));
    if (own.count == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_range(own.columns, 1, HX_MAX_LENGTH, "columns"));
    HX_TRY(hx_check_weights(queue, &own.table, own.columns, "table"));
    HX_REQUIRE(!own.table.bias, "a table takes no bias");
    HX_TRY(hx_check_range(own.count, 0, own.row_ids ? HX_MAX_COUNT : own.table.rows, "count"));
    HX_TRY(hx_check_matrix(&own.output, own.columns, "output"));
    HX_TRY(hx_check_scale(&own.scale, 1, "scale"));
    return queue->measured ? HX_OK : queue->backend->gather(queue, &own);
}

static hx_status check_addends(hx_add_norm_args *args) {
    HX_TRY(hx_check_scale(&args->scale, 1, "scale"));
    HX_REQUIRE(args->second_addend.data || !args->second_norm.weight,
               "second_norm needs second_addend");
    if (!args->addend.data) {
        HX_REQUIRE(!args->addend_norm.weight && !args->second_addend.data &&
                       !args->sum_norm.weight && args->scale == 1,
                   "addend_norm, second_addend, sum_norm and scale need an addend");
        return HX_OK;
    }
    HX_TRY(hx_check_matrix(&args->addend, args->columns, "addend"));
    if (args->second_addend.data) {
        HX_TRY(hx_check_matrix(&args->second_addend, args->columns, "second_addend"));
    }
    HX_TRY(hx_check_norm(&args->addend_norm, "addend_norm"));
    HX_TRY(hx_check_norm(&args->second_norm, "second_norm"));
    return hx_check_norm(&args->sum_norm, "sum_norm");
}

hx_status hx_add_norm(hx_queue *queue, const hx_add_norm_args *args) {
    hx_add_norm_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_add_norm_args"));
    if (own.rows == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_range(own.rows, 0, HX_MAX_COUNT, "rows"));
    HX_TRY(hx_check_range(own.columns, 1, HX_MAX_LENGTH, "columns"));
    HX_TRY(hx_check_matrix(&own.input, own.columns, "input"));
    HX_TRY(check_addends(&own));
    if (own.output.data || own.norm.weight || !own.addend.data) {
        HX_REQUIRE(own.norm.weight, "norm.weight is NULL");
        HX_TRY(hx_check_norm(&own.norm, "norm"));
        HX_TRY(hx_check_matrix(&own.output, own.columns, "output"));
    }
    return queue->measured ? HX_OK : queue->backend->add_norm(queue, &own);
}

hx_status hx_elementwise(hx_queue *queue, const hx_elementwise_args *args) {
    hx_elementwise_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_elementwise_args"));
    if (own.tokens == 0) {
        return HX_OK;
    }
    own.heads = own.heads == 0 ? 1 : own.heads;
    HX_TRY(hx_check_range(own.tokens, 0, HX_MAX_COUNT, "tokens"));
    HX_TRY(hx_check_range(own.heads, 1, UINT16_MAX, "heads"));
    HX_TRY(hx_check_range(own.tokens * own.heads, 0, HX_MAX_COUNT, "tokens * heads"));
    HX_TRY(hx_check_range(own.head_size, 1, HX_MAX_LENGTH, "head_size"));
    HX_TRY(hx_check_range(own.heads * own.head_size, 1, HX_MAX_COUNT, "heads * head_size"));
    HX_TRY(hx_check_float_tensor(&own.values, "values"));
    HX_REQUIRE((own.tokens == 1 || own.values.token_stride > 0) &&
                   (own.heads == 1 || own.values.head_stride > 0),
               "values changes in place, so it can't repeat data with a stride of 0");
    HX_TRY(hx_check_range(own.activation, HX_ACTIVATION_NONE, HX_LAST_ACTIVATION, "activation"));
    if (own.activation != HX_ACTIVATION_NONE) {
        HX_TRY(hx_check_float_tensor(&own.gates, "gates"));
    }
    HX_REQUIRE(own.activation != HX_ACTIVATION_NONE || !own.gates.data,
               "gates needs an activation");
    HX_TRY(hx_check_hadamard(own.hadamard, own.head_size));
    HX_REQUIRE(isfinite(own.soft_cap) && own.soft_cap >= 0,
               "soft_cap is %g; it must be finite and not negative", own.soft_cap);
    return queue->measured ? HX_OK : queue->backend->elementwise(queue, &own);
}
