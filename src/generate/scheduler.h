/* Continuous batching: decides what each step of an engine works on. It is a state machine with no
 * clock and no thread of its own, and its caller runs the steps.
 *
 * Jobs start in order of arrival. Each step gives one token to every job that is generating, and a
 * chunk to those that are reading a prompt. When the cache runs out, the newest job goes back to
 * the queue and is recomputed later, so the oldest always moves on and none fails. */
#ifndef HX_GENERATE_SCHEDULER_H
#define HX_GENERATE_SCHEDULER_H

#include <stdatomic.h>

#include "generate/drafts/acceptance.h"
#include "generate/drafts/lookup.h"
#include "generate/prefix_cache.h"

typedef enum hx_outcome {
    HX_JOB_ENDED, /* by its owner */
    HX_JOB_AT_LIMIT,
    HX_JOB_CANCELLED,
    HX_JOB_FAILED, /* hx_last_error() says why */
} hx_outcome;

typedef struct hx_draft_counts {
    int64_t drafted, accepted;
} hx_draft_counts;

typedef struct hx_job hx_job;

/* One text to continue. Its owner fills the first part, zeroes the rest, and keeps it until
 * `on_done`. */
struct hx_job {
    int32_t *tokens; /* [limit]: the prompt, and room for the reply */
    int64_t prompt_length;
    int64_t limit;             /* from prompt_length, for no reply, to one more than the context */
    const int64_t *boundaries; /* as in hx_prompt_info */
    int64_t boundary_count;
    int64_t pause_length; /* it pauses at this length, until hx_scheduler_allow raises it */
    int64_t unscored;     /* how many of the prompt's last tokens still need log-probabilities */
    int64_t unpooled;     /* and how many of their hidden states are still wanted */
    int64_t min_length;   /* until this length, `early_bias_count` more of its biases hold */
    int64_t early_bias_count;

    /* Its settings for the draw. `logprobs` has room for a step's rows, and `logprob_rows` is 1 if
     * drawn tokens are scored too. */
    hx_feed sampling;

    void (*on_scored)(hx_job *job, const hx_logprob *logprobs);
    void (*on_hidden_state)(hx_job *job, const float *state);
    bool (*on_token)(hx_job *job, int32_t token, const hx_logprob *logprobs); /* false ends it */
    void (*on_done)(hx_job *job, hx_outcome outcome, hx_status status);
    void *owner;

    /* While a job is masked, whoever runs a step calls these. The first may write up to `most`
     * drafts after the text, and counts them. The second fills a mask for each draw. If one of
     * those turns out not to hold, `on_token` sets `discards_draws` before it would be used. */
    bool is_masked;
    int64_t (*draft_forced)(hx_job *job, int64_t most);
    void (*fill_masks)(hx_job *job, int64_t drafts, uint32_t *masks);
    bool discards_draws;
    bool refuses_drafts; /* for the next step */

    atomic_bool cancelled; /* any thread may set it */

    int64_t cached; /* of the prompt's tokens, known once it has started */
    int64_t length;
    int64_t sequence;
    int64_t fork;       /* where another prompt parts from this one, or 0 */
    int64_t resumed_at; /* where it last took up its text */
    int32_t sampled[1 + HX_MAX_DRAFTS];
    hx_job *next;

    int64_t draft_room; /* how many drafts the planned step could take, after the text */
    hx_draft_counts drafts;
    bool has_drafted; /* this and the next two are the speculator's */
    hx_acceptance acceptance;
    hx_prompt_lookup lookup;
};

typedef struct hx_scheduler_counts {
    int64_t running, waiting;
    int64_t steps;
    int64_t fed_tokens;
    int64_t preemptions;
    hx_draft_counts drafts;
} hx_scheduler_counts;

/* The most tokens of prompts in a step while any job is generating: the larger of these. Prompts
 * come in proportion to the running jobs, and would queue behind a fixed size. */
typedef struct hx_chunk_size {
    int64_t tokens;
    int64_t per_job;
} hx_chunk_size;

typedef struct hx_scheduler {
    hx_prefix_cache cache;
    int64_t parallel;
    hx_chunk_size chunk;
    int64_t most_tokens; /* in a step: the batch, or less since the engine refused one */
    int64_t running_when_refused;
    hx_scheduler_counts counts;

    hx_job *queue;
    bool queue_may_move; /* something has happened since it was last looked at */
    hx_job **running;    /* [parallel], oldest first */

    /* The step that is planned. */
    hx_feed *feeds; /* [parallel] */
    hx_job **fed;   /* [parallel]: whose each feed is */
    int64_t feed_count;
    float *hidden_states; /* [batch, hidden size] */
} hx_scheduler;

/* Up to `parallel` jobs run at once, and the other sequences serve the prefix cache. Free it also
 * after a failure. */
hx_status hx_scheduler_init(hx_scheduler *s, const hx_runner *runner, int64_t parallel,
                            hx_chunk_size chunk);
void hx_scheduler_free(hx_scheduler *s);

/* These two may also be called while a step runs. */
void hx_scheduler_add(hx_scheduler *s, hx_job *job);
void hx_scheduler_allow(hx_scheduler *s, hx_job *job, int64_t length);

/* Whether another step would do anything. */
bool hx_scheduler_has_work(const hx_scheduler *s);

/* Fills the feeds of the next step, of which there may be none. */
void hx_scheduler_plan(hx_scheduler *s);

/* Has a planned feed of one token take so many of the tokens after its job's text as drafts. */
void hx_scheduler_set_drafts(hx_scheduler *s, int64_t feed, int64_t count);

/* Whether the cache has room for the planned feeds. It evicts cached texts to make it. */
bool hx_scheduler_fits(hx_scheduler *s);

/* Then one of these takes the status of hx_engine_submit if that failed, or else of
 * hx_engine_collect. */
void hx_scheduler_refused(hx_scheduler *s, hx_status status);
void hx_scheduler_advance(hx_scheduler *s, hx_status status);

#endif
