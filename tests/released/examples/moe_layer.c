/* Routes three tokens through a small quantized mixture-of-experts layer, on the GPU if there is
 * one, and prints the experts that each picks and the first value of its result. */
#include <stdio.h>
#include <stdlib.h>

#include <hexpert/kernels.h>

enum { TOKENS = 3, WIDTH = 32, EXPERTS = 4, TOP_K = 2 };

/* GGUF's Q8_0: a float16 scale and 32 codes. Real weights come from a file, byte for byte. */
typedef struct q8_0_block {
    uint16_t scale;
    int8_t codes[32];
} q8_0_block;

/* All that the layer reads and writes, together so that one copy moves it. */
typedef struct arrays {
    q8_0_block weights[EXPERTS][WIDTH];
    float router[EXPERTS][WIDTH];
    float x[TOKENS][WIDTH];
    float slot_weights[TOKENS][TOP_K];
    int32_t expert_ids[TOKENS][TOP_K];
} arrays;

static void check(hx_status status) {
    if (status != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        exit(1);
    }
}

/* Expert e's matrices are e + 1 times the identity, and its logit is a token's value e + 1. */
static void make_up(arrays *host) {
    for (int expert = 0; expert < EXPERTS; expert++) {
        for (int row = 0; row < WIDTH; row++) {
            host->weights[expert][row].scale = 0x3C00; /* 1 */
            host->weights[expert][row].codes[row] = (int8_t)(expert + 1);
        }
        host->router[expert][expert + 1] = 1;
    }
    for (int token = 0; token < TOKENS; token++) {
        host->x[token][0] = host->x[token][token + 1] = host->x[token][token + 2] = 1;
    }
}

static void run_layer(hx_queue *queue, arrays *device) {
    const hx_weights weights = {.data = device->weights, .type = HX_Q8_0, .rows = WIDTH};
    const hx_moe_args layer = {
        .size = sizeof layer,
        .tokens = TOKENS,
        .width = WIDTH,
        .input = {.data = device->x, .type = HX_F32},
        .routed = {.gate = weights, .up = weights, .down = weights},
        .experts = EXPERTS,
        .top_k = TOP_K,
        .router = {.data = device->router, .type = HX_F32, .rows = EXPERTS},
        .routing = &(hx_route_args){.size = sizeof(hx_route_args), .renormalize = true},
        .expert_ids = &device->expert_ids[0][0],
        .slot_weights = &device->slot_weights[0][0],
        .output = {.data = device->x, .type = HX_F32},
        .accumulate = true, /* adds the result to the residual */
    };

    size_t bytes = 0;
    hx_queue_measure(queue, &bytes);
    check(hx_moe(queue, &layer));
    hx_queue_measure(queue, NULL);

    void *workspace;
    check(hx_alloc(queue, bytes, &workspace));
    check(hx_queue_set_workspace(queue, workspace, bytes));
    check(hx_moe(queue, &layer));
    check(hx_queue_wait(queue));
    hx_free(queue, workspace);
}

int main(void) {
    static arrays host;
    make_up(&host);

    hx_queue *queue;
    void *device;
    check(hx_queue_create(&(hx_queue_args){.size = sizeof(hx_queue_args)}, &queue));
    check(hx_alloc(queue, sizeof host, &device));
    check(hx_copy(queue, device, &host, sizeof host));
    run_layer(queue, device);
    check(hx_copy(queue, &host, device, sizeof host));
    check(hx_queue_wait(queue));

    for (int token = 0; token < TOKENS; token++) {
        printf("token %d: experts %d and %d give %.2f\n", token, host.expert_ids[token][0],
               host.expert_ids[token][1], host.x[token][0]);
    }
    hx_free(queue, device);
    hx_queue_destroy(queue);
    return 0;
}
