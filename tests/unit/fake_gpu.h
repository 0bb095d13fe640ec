/* A queue that behaves as a GPU's does, on top of the reference tier. Work runs only when it is
 * waited for or polled, fresh memory holds NaN, and it has graphs and a side stream. It fails the
 * test if an operation gets memory that is not its card's, a graph outlives its workspace, a wait
 * could never end, or anything is left when it is destroyed. */
#ifndef HX_TESTS_FAKE_GPU_H
#define HX_TESTS_FAKE_GPU_H

#include "hexpert/kernels.h"

/* A matmul of this many tokens needs much more workspace than any other. */
enum { FAKE_GPU_HUNGRY_TOKENS = 3, FAKE_GPU_HUNGRY_BYTES = 8 << 20 };

typedef struct fake_gpu_state {
    /* For the test to set. */
    size_t capacity;
    size_t other_capacity; /* of each card but number 0 */
    bool fail_attention;
    bool is_frugal;       /* no matmul is hungry */
    bool eager_side;      /* the side stream runs as early as it may, instead of as late */
    bool launches_block;  /* until their graph has ended, as under a debugger */
    int posts_to_live;    /* if set, the device fails before it makes that post */
    int64_t answer_delay; /* the nanoseconds that a kernel seems to wait for the host */
    void (*on_post)(void);

    size_t used;
    size_t most_used;
    size_t pinned;
    size_t pcie_bytes; /* copied to or from the host, outside graphs */
    size_t side_bytes; /* copied on the side stream */
    int operations;    /* enqueued one by one, copies included */
    int fetched;       /* pairs */
    int overlaps;      /* matmuls that may start before the operation ahead has ended */
    int captures;
    int launches;
    int waits; /* for the main stream */
    int live_graphs;
} fake_gpu_state;

/* There is one at a time. */
extern fake_gpu_state fake_gpu;
hx_queue *fake_gpu_create(void);

/* On another tier of the CPU; NULL is the fastest. */
hx_queue *fake_gpu_create_on(const char *tier);

/* Then this opens another queue, on any card. Destroy it before the first. */
hx_queue *fake_gpu_add_queue(int card);

/* Whether it has work that has not run. */
bool fake_gpu_is_busy(const hx_queue *queue);

#endif
