/* One engine over several processes, its ranks, each of which is a stage.
 *
 * Rank 0 has the engine, and runs the last layers, so that logits never leave it. A step goes round
 * a ring, in one message at each hop: 0 -> 1 -> 2 ... -> 0. The other ranks only answer, and one
 * that fails should end the whole job. */
#ifndef HX_ENGINE_RANKS_H
#define HX_ENGINE_RANKS_H

#include "engine/stage.h"

/* The program supplies the transport. Messages between two ranks keep their order. */
struct hx_ranks {
    int32_t rank;
    int32_t count;
    int32_t on_machine; /* how many ranks, with this one, share its RAM */
    int32_t on_device;  /* and its device */
    const char *host;
    hx_status (*send)(int32_t to, const void *message, size_t bytes);
    hx_status (*receive)(int32_t from, void *message, size_t capacity);

    hx_stage_device devices[HX_MAX_QUEUES]; /* on rank 0, once they have met */
};

/* All that a rank other than 0 does, until it is dismissed. Of the arguments, only the model, the
 * queues, the caps and `stream_from` count. */
hx_status hx_serve_as_rank(const hx_ranks *ranks, const hx_engine_args *args);

/* ---- On rank 0, in order -------------------------------------------------------------------- */

/* Learns the devices, and refuses a rank with another file or program. */
hx_status hx_meet_ranks(hx_ranks *ranks, const hx_engine_args *args);

/* hx_plan_stage, by the stage's rank. */
hx_status hx_plan_on_rank(const hx_ranks *ranks, hx_stage_plan *plan);

/* All ranks load at once, so the first only asks, and the second waits for the answer. */
hx_status hx_start_on_rank(const hx_ranks *ranks, const hx_stage_plan *plan);
hx_status hx_await_rank(const hx_ranks *ranks, int32_t rank, hx_engine_info *loaded);

hx_status hx_dismiss_ranks(const hx_ranks *ranks);

/* ---- The ring ------------------------------------------------------------------------------- */

/* Pinned memory for the largest message. */
typedef struct hx_inbox {
    hx_microbatch *microbatch;
    size_t capacity;
} hx_inbox;

hx_status hx_inbox_allocate(hx_inbox *inbox, const hx_stage *stage);

/* Takes the next microbatch from the rank before, and hands its activations to an idle stage. */
hx_status hx_receive_microbatch(const hx_ranks *ranks, const hx_inbox *inbox, hx_stage *stage);

#endif
