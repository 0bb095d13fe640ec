/* How a GPU hands the experts that it lacks to the CPU in the middle of a stream or a graph, and
 * takes their results back. Both sides poll pinned memory, so no call to the driver is needed. */
#ifndef HX_KERNEL_HANDOFF_H
#define HX_KERNEL_HANDOFF_H

#include <stdint.h>

/* Posts and answers have turns, which rise from 1 within a step. */
enum {
    /* The host is still in the call that launches the work. A debugger can keep it there until the
     * work has ended, so in this state the GPU gives up after five seconds at most. */
    HX_TURN_NOT_LISTENING = -1,
    HX_TURN_ALL = INT32_MAX, /* lets the GPU run to its end, with results that are worthless */
};

enum { HX_GAVE_UP_ON_LAUNCH = 1, HX_GAVE_UP_ON_ANSWER };

typedef struct hx_answer {
    int32_t turn;    /* of the latest */
    int32_t gave_up; /* set by the GPU, which then waits no more in this step */
} hx_answer;

/* In pinned memory. Only a token that picks an absent expert has weights, an input and a result,
 * and only then does the GPU wait. So it can be many turns ahead, and each turn has its own ids. */
typedef struct hx_handoff_buffers {
    int32_t *posted;      /* [tokens]: the latest turn that is there for each */
    int32_t *expert_ids;  /* [tokens, top_k] */
    int32_t *fetched_ids; /* [tokens, top_k]: those that the host leaves to the GPU after all */
    float *slot_weights;  /* [tokens, top_k] */
    float *inputs;        /* [tokens, hidden_size] */
    float *results;       /* [tokens, hidden_size] */
    hx_answer *answer;
} hx_handoff_buffers;

typedef struct hx_handoff {
    hx_handoff_buffers buffers;
    int32_t turn;
    int32_t tokens;
    int32_t hidden_size;
    int32_t top_k;
    int64_t patience; /* the most nanoseconds that the GPU waits for an answer */

    /* On the device. */
    const int32_t *expert_ids; /* all within the map */
    const float *slot_weights;
    const int32_t *expert_map; /* negative for an absent expert */
    const float *input;
    float *kept_input;       /* optional: posting also copies the input here */
    int32_t *fetched_ids;    /* fetching copies them here, or -1 for a token without any */
    float *output;           /* the results are added to it */
    int32_t output_is_unset; /* so it counts as 0 */
} hx_handoff;

enum { HX_MOST_EXPERT_PARTS = 9 };

/* Copies each pair's expert, unless its id is negative, from pinned RAM to the next free slot.
 * Addresses are multiples of 16, and so are sizes, but for a scale's single float. */
typedef struct hx_fetch {
    const int32_t *expert_ids; /* [pairs] */
    int32_t *slots;            /* out: [pairs], with -1 where the id is negative */
    int32_t pairs;
    int32_t room; /* how many slots there are; a cancelled step has stale ids, maybe more */
    int32_t parts;
    const void *sources[HX_MOST_EXPERT_PARTS];
    void *targets[HX_MOST_EXPERT_PARTS];
    int64_t bytes[HX_MOST_EXPERT_PARTS]; /* of one expert */
} hx_fetch;

#endif
