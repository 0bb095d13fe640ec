/* The last step of a message gate. */
#include "kernel/cpu/cpu.h"

static void blend_token(const hx_cpu_table *table, const void *context, int64_t row,
                        int32_t thread) {
    (void)thread;
    const hx_blend_args *args = context;
    const int64_t width = args->width;
    const float *pair = args->pairs + 2 * row * width;
    float *drives = args->drives + 2 * row * width;
    float *output = args->output + row * width;
    table->soft_cap(drives, 1, 2 * width); /* tanh */
    table->scale(output, drives + width, 1, pair + width, width);
    table->scale(drives, drives, 1, pair, width);
    table->mix(drives, -1, pair, 1, width);
    table->mix(output, 1, drives, 1, width);
}

hx_status hx_cpu_blend(hx_queue *queue, const hx_blend_args *args) {
    hx_cpu_for_rows(queue, args->tokens, 4 * args->width, blend_token, args);
    return HX_OK;
}
