/* The entry points of the small operations on whole rows. */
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

hx_status hx_add_norm(hx_queue *queue, const hx_add_norm_args *args) {
    hx_add_norm_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_add_norm_args"));
    if (own.rows == 0) {
        return HX_OK;
    }
    HX_TRY(hx_check_range(own.rows, 0, HX_MAX_COUNT, "rows"));
    HX_TRY(hx_check_range(own.columns, 1, HX_MAX_LENGTH, "columns"));
    HX_TRY(hx_check_matrix(&own.input, own.columns, "input"));
    HX_TRY(hx_check_matrix(&own.output, own.columns, "output"));
    if (own.addend.data) {
        HX_TRY(hx_check_matrix(&own.addend, own.columns, "addend"));
    }
    HX_REQUIRE(own.norm.weight, "norm.weight is NULL");
    HX_TRY(hx_check_norm(&own.norm, "norm"));
    return queue->measured ? HX_OK : queue->backend->add_norm(queue, &own);
}
