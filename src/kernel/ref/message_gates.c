/* The last step of a message gate. */
#include <math.h>

#include "kernel/ref/reference.h"

hx_status hx_ref_blend(hx_queue *queue, const hx_blend_args *args) {
    (void)queue;
    for (int64_t i = 0; i < args->tokens * args->width; i++) {
        const int64_t input = i + i / args->width * args->width;
        const int64_t message = input + args->width;
        args->output[i] = (float)((1 - tanh((double)args->drives[input])) * args->pairs[input] +
                                  tanh((double)args->drives[message]) * args->pairs[message]);
    }
    return HX_OK;
}
