/* The entry points of streams.h, and hx_mix_streams as smaller operations. */
#include "kernel/streams.h"

#include "kernel/check.h"

hx_status hx_inject_streams(hx_queue *queue, const hx_inject_streams_args *args) {
    return args->tokens == 0 || queue->measured ? HX_OK
                                                : queue->backend->inject_streams(queue, args);
}

hx_status hx_blend_streams(hx_queue *queue, const hx_blend_streams_args *args) {
    return args->tokens == 0 || queue->measured ? HX_OK
                                                : queue->backend->blend_streams(queue, args);
}

hx_status hx_add_ngrams(hx_queue *queue, const hx_add_ngrams_args *args) {
    return args->tokens == 0 || queue->measured ? HX_OK : queue->backend->add_ngrams(queue, args);
}

static hx_status compute_gates(hx_queue *queue, const hx_mix_streams_args *args) {
    const hx_inject_streams_args *first = &args->first;
    const hx_matrix low = {args->low, HX_F32, (args->rank + first->count) * (int64_t)sizeof(float)};
    const hx_matmul_args down = {
        .size = sizeof down,
        .weights = {args->down[0], args->down[1]},
        .weight_scales = {args->weight_scales[0], args->weight_scales[1]},
        .columns = first->count * first->width,
        .tokens = first->tokens,
        .input = {.data = first->normalized},
        .output = low,
        .exact = args->exact,
    };
    const hx_elementwise_args silu = {
        .size = sizeof silu,
        .tokens = first->tokens,
        .head_size = args->rank,
        .values = {args->low, .token_stride = low.row_stride},
        .activation = HX_ACTIVATION_SIGMOID,
        .gates = {args->low, .token_stride = low.row_stride},
    };
    const hx_matmul_args up = {
        .size = sizeof up,
        .weights = {args->up},
        .weight_scales = {args->weight_scales[2]},
        .columns = args->rank,
        .tokens = first->tokens,
        .input = low,
        .output = {.data = args->gates},
        .exact = args->exact,
    };
    HX_TRY(hx_matmul_of_constants(queue, &down));
    HX_TRY(hx_elementwise(queue, &silu));
    return hx_matmul_of_constants(queue, &up);
}

hx_status hx_mix_streams(hx_queue *queue, const hx_mix_streams_args *args) {
    const hx_inject_streams_args *first = &args->first;
    const hx_backend *backend = queue->backend;
    if (first->tokens > 0 && backend->can_mix_streams && backend->can_mix_streams(args)) {
        return queue->measured ? HX_OK : backend->mix_streams(queue, args);
    }
    HX_TRY(hx_inject_streams(queue, first));
    HX_TRY(compute_gates(queue, args));
    return hx_blend_streams(queue, &(hx_blend_streams_args){
                                       .tokens = first->tokens,
                                       .count = first->count,
                                       .width = first->width,
                                       .normalized = first->normalized,
                                       .gates = args->gates,
                                       .output = args->output,
                                       .cleared = args->cleared,
                                   });
}
