/* The entry points of sampling. */
#include "kernel/check.h"

static hx_status check_rows(const float *values, int64_t *row_stride, int64_t rows,
                            int64_t vocabulary, const char *name) {
    HX_TRY(hx_check_range(rows, 1, HX_MAX_COUNT, "rows"));
    HX_TRY(hx_check_range(vocabulary, 1, HX_MAX_LENGTH, "vocabulary"));
    hx_matrix matrix = {.data = (void *)values, .type = HX_F32, .row_stride = *row_stride};
    HX_TRY(hx_check_matrix(&matrix, vocabulary, name));
    *row_stride = matrix.row_stride;
    return HX_OK;
}

hx_status hx_sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args) {
    hx_sample_top_p_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_sample_top_p_args"));
    if (own.rows == 0) {
        return HX_OK;
    }
    HX_TRY(
        check_rows(own.probabilities, &own.row_stride, own.rows, own.vocabulary, "probabilities"));
    HX_REQUIRE(own.top_p, "top_p is NULL; give one p for each row");
    HX_REQUIRE(own.tokens, "tokens is NULL");
    return hx_end_call(queue, queue->backend->sample_top_p(queue, &own));
}

hx_status hx_sample_logits(hx_queue *queue, const hx_sample_logits_args *args) {
    hx_sample_logits_args own;
    HX_TRY(hx_begin_call(queue, &own, sizeof own, args, "hx_sample_logits_args"));
    if (own.rows == 0) {
        return HX_OK;
    }
    HX_TRY(check_rows(own.logits, &own.row_stride, own.rows, own.vocabulary, "logits"));
    HX_TRY(hx_check_range(own.history_length, 0, HX_MAX_LENGTH, "history_length"));
    HX_REQUIRE(own.tokens, "tokens is NULL");
    if (!own.history) {
        own.history_length = 0;
    }
    return hx_end_call(queue, queue->backend->sample_logits(queue, &own));
}
