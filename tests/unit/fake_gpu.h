/* A queue that behaves as a GPU's does, on top of the reference tier. Work runs only when it is
 * waited for, fresh memory holds NaN, and it has graphs. It fails the test if an operation gets
 * host memory, a graph outlives its workspace, or anything is left when it is destroyed. */
#ifndef HX_TESTS_FAKE_GPU_H
#define HX_TESTS_FAKE_GPU_H

#include "hexpert/kernels.h"

/* A matmul of this many tokens needs much more workspace than any other. */
enum { FAKE_GPU_HUNGRY_TOKENS = 3, FAKE_GPU_HUNGRY_BYTES = 8 << 20 };

typedef struct fake_gpu_state {
    /* For the test to set. */
    size_t capacity;
    bool fail_attention;

    size_t used;
    int operations; /* enqueued one by one, copies included */
    int captures;
    int launches;
    int waits;
    int live_graphs;
} fake_gpu_state;

/* There is one at a time. */
extern fake_gpu_state fake_gpu;
hx_queue *fake_gpu_create(void);

#endif
