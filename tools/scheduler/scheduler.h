/* Continuous batching: decides what each step of an engine works on. It is a state machine with no
 * clock and no thread of its own.
 *
 * Jobs start in order of arrival. Each step gives one token to every job that is generating, and a
 * chunk to those that are reading a prompt. When the cache runs out, the newest job goes back to
 * the queue and is recomputed later, so the oldest always moves on and none fails. */
#ifndef HX_SCHEDULER_SCHEDULER_H
#define HX_SCHEDULER_SCHEDULER_H

#include <stdatomic.h>

#include "scheduler/prefix_cache.h"

typedef enum hx_outcome {
    HX_JOB_ENDED, /* by an end token */
    HX_JOB_AT_LIMIT,
    HX_JOB_CANCELLED,
    HX_JOB_FAILED, /* hx_last_error() says why */
} hx_outcome;

typedef struct hx_job hx_job;

/* One text to continue. Its owner fills the first part, zeroes the rest, and keeps it until
 * `on_done`. */
struct hx_job {
    int32_t *tokens; /* [limit]: the prompt, and room for the reply */
    int64_t prompt_length;
    int64_t limit;             /* above prompt_length, and at most the context */
    const int64_t *boundaries; /* as in hx_prompt_info */
    int64_t boundary_count;
    bool ignores_end; /* goes on past end tokens */
    hx_feed sampling; /* its settings for the draw, and maybe receive_logits */
    void (*on_token)(hx_job *job, int32_t token);
    void (*on_done)(hx_job *job, hx_outcome outcome);
    void *owner;
    atomic_bool cancelled; /* any thread may set it */

    int64_t cached; /* of the prompt's tokens, known from the first on_token */
    int64_t length;
    int64_t slot;
    int64_t fork;  /* where another prompt parts from this one, or 0 */
    int64_t start; /* where it last took up its text */
    int32_t sampled;
    hx_job *next;
};

typedef struct hx_scheduler_counts {
    int64_t running, waiting;
    int64_t steps;
    int64_t fed_tokens;
    int64_t preemptions;
} hx_scheduler_counts;

typedef struct hx_scheduler {
    hx_prefix_cache cache;
    int64_t parallel;
    int64_t chunk;
    hx_scheduler_counts counts;

    hx_job *queue;
    bool queue_may_move; /* something has happened since it was last looked at */
    hx_job **running;    /* [parallel], oldest first */
    hx_feed *feeds;      /* [parallel] */
    hx_job **fed;        /* [parallel]: whose each feed is */
} hx_scheduler;

/* Up to `parallel` jobs run at once, and the other sequences serve the prefix cache. While any job
 * is generating, a step takes at most `chunk` tokens of prompts. Free it also after a failure. */
hx_status hx_scheduler_init(hx_scheduler *s, const hx_runner *runner, int64_t parallel,
                            int64_t chunk);
void hx_scheduler_free(hx_scheduler *s);

void hx_scheduler_add(hx_scheduler *s, hx_job *job);

/* Runs at most one step of the engine, and says whether any job is left. */
bool hx_scheduler_step(hx_scheduler *s);

#endif
