/* The gates by which a looped layer takes in messages from the pass before. */
#ifndef HX_KERNEL_MESSAGE_GATES_H
#define HX_KERNEL_MESSAGE_GATES_H

#include "kernel/shapes.h"

HX_BEGIN_C

enum { HX_MAX_MESSAGE_GATES = 3 };

/* With g = down(norm(input), norm(message)), a token's output is
 *     (1 - tanh(forget(g))) * input + tanh(gain(g)) * message. */
typedef struct hx_message_gate {
    const float *pairs; /* [tokens, 2, width]: the input and the message */
    hx_weights down;    /* [rank, 2 * width]; these three have no biases */
    hx_weights forget;  /* [width, rank] */
    hx_weights gain;    /* likewise */
    float *output;      /* [tokens, width] */
} hx_message_gate;

/* No queued operation writes the weights. On a GPU, rows keep to multiples of 16 bytes. */
typedef struct hx_gate_messages_args {
    size_t size;
    int64_t tokens;
    int64_t width;
    int64_t rank;
    hx_norm norm;
    hx_message_gate gates[HX_MAX_MESSAGE_GATES];
    int64_t count;
    float *scratch; /* hx_gate_scratch_floats for each token; the matmuls need the workspace */
    int64_t exact;
} hx_gate_messages_args;

HX_SHARED int64_t hx_gate_scratch_floats(int64_t width, int64_t rank) {
    return 2 * width + HX_MAX_MESSAGE_GATES * rank;
}

HX_INTERNAL hx_status hx_gate_messages(hx_queue *queue, const hx_gate_messages_args *args);

/* ---- For the back ends ---------------------------------------------------------------------- */

/* A gate's last step. */
typedef struct hx_blend_args {
    int64_t tokens;
    int64_t width;
    const float *pairs;
    float *drives; /* [tokens, 2, width]: forget(g) and gain(g), which may be overwritten */
    float *output;
} hx_blend_args;

/* Whether a back end's gate_few_messages takes these arguments. */
HX_SHARED bool hx_has_few_messages(const hx_gate_messages_args *args) {
    bool all = !args->exact && args->tokens <= 8 && args->width <= 4096 && args->rank <= 64;
    for (int64_t i = 0; i < args->count; i++) {
        const hx_message_gate *gate = &args->gates[i];
        all &= gate->down.type == HX_F32 && gate->forget.type == HX_F32;
        all &= gate->gain.type == HX_F32;
    }
    return all;
}

HX_END_C

#endif
