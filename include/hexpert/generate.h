/* The hexpert generator: turns requests into streams of events. It batches requests continuously,
 * caches their prompts' shared starts, and parses their replies. It is part of the engine's
 * library, and the rules of engine.h hold.
 *
 * It has no thread of its own: the model runs inside hx_generator_step. Any number of threads may
 * use a generator at once, and one at a time may read a request. */
#ifndef HEXPERT_GENERATE_H
#define HEXPERT_GENERATE_H

#include "hexpert/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Generators ----------------------------------------------------------------------------- */

/* An engine, and the loop that drives it. */
typedef struct hx_generator hx_generator;

/* Where speculative decoding gets its drafts. They change how fast a reply comes. They change none
 * of its tokens on the CPU, nor on a GPU with `exact`. */
typedef enum hx_draft_kind {
    HX_DRAFT_AUTO = 0, /* look-up, and any head or draft model, each only while it pays */
    HX_DRAFT_NONE = 1,
    HX_DRAFT_LOOKUP = 2, /* repeats of the prompt and the reply so far */
    HX_DRAFT_MTP = 3,    /* a multi-token prediction head: that of `draft_model`, or the model's */
    HX_DRAFT_MODEL = 4,  /* `draft_model`, a smaller one with the same vocabulary */
} hx_draft_kind;

/* What is left at 0 is sized to fit the device's memory. */
typedef struct hx_generator_args {
    size_t size;

    /* Leave `sequences` at 0 to have some beside the running ones, for the prefix cache. A
     * `cache_tokens` of 0 gives one context, or up to 16,384 tokens if `parallel` can use them. */
    const hx_engine_args *engine;

    int64_t parallel; /* requests that run at once; 0 means 8, or fewer if their states don't fit */

    /* Prompt tokens in a step while others generate. 0 means 64, or on a GPU at least 512, which
     * grows with the number of running requests. */
    int64_t chunk;

    /* If not 0, sizes the defaults for many users: 32 requests at once, 96 cached ones, and a cache
     * of 4 contexts on the CPU or one for each request on a GPU. A `context` of 0 then gives as
     * much of the model's as the memory holds. */
    int64_t for_server;

    hx_draft_kind draft;
    const hx_model *draft_model; /* or a file that holds only a head; must outlive the generator */

    /* The most drafts of a request in one step, up to HX_MAX_DRAFTS. Given with a kind other than
     * auto, every step has this many. Otherwise each has what pays, and 0 allows up to 15. */
    int64_t draft_tokens;
} hx_generator_args;

HX_API hx_status hx_generator_create(const hx_generator_args *args, hx_generator **generator);

/* Destroy its requests first. */
HX_API void hx_generator_destroy(hx_generator *generator);

typedef struct hx_generator_info {
    size_t size;
    const hx_engine_info *engine; /* as it was made */
    int64_t parallel;             /* as in hx_generator_args */
    int64_t chunk;                /* likewise; of a default that grows, the least */

    int64_t running;     /* requests in the batch now */
    int64_t waiting;     /* and in the queue */
    int64_t cache_room;  /* tokens that neither a request nor the prefix cache holds */
    int64_t steps;       /* this and the rest: so far */
    int64_t fed_tokens;  /* without the drafts that were rejected */
    int64_t preemptions; /* of requests that went back to the queue when the cache ran out */
    int64_t drafted_tokens;
    int64_t accepted_tokens; /* of those */
} hx_generator_info;

HX_API hx_status hx_generator_describe(hx_generator *generator, hx_generator_info *info);

/* Runs one step for the requests that are ready, or if another thread is running one, waits for
 * that. It gives whether there is more to do. A failure goes to the requests that it struck. */
HX_API bool hx_generator_step(hx_generator *generator);

/* ---- Requests ------------------------------------------------------------------------------- */

typedef struct hx_request hx_request;

/* The request copies all that these point to. */
typedef struct hx_request_args {
    size_t size;
    const hx_prompt *prompt; /* a conversation, whose reply may have reasoning and tool calls */
    const int32_t *tokens;   /* or else a text to continue: [count] */
    int64_t count;

    int64_t max_tokens;       /* of the reply; 0 goes on until the context is full */
    bool no_reply;            /* only reads the prompt, to score it or to cache it */
    bool ignore_end;          /* goes on past end tokens */
    const char *const *stops; /* as in hx_reply_args */
    int64_t stop_count;
    const int32_t *stop_tokens; /* end the reply as the model's own end tokens do */
    int64_t stop_token_count;
    int64_t min_tokens; /* neither kind is drawn until the reply has so many; stop strings still end
                           it */

    /* As in hx_feed, but a top_p of 0 gives the best token. NULL takes hx_model_sampling's. */
    const double *temperature;
    const int64_t *top_k;
    const double *top_p;
    const double *min_p;
    const double
        *repetition_penalty; /* penalties fall on the reply's tokens, not on the prompt's */
    double presence_penalty;
    double frequency_penalty;
    const uint64_t *seed; /* NULL takes a random one */
    const hx_token_bias *biases;
    int64_t bias_count;

    bool logprobs;         /* for the reply's tokens */
    int64_t scored_tokens; /* and for so many of the prompt's last; its first can't be scored */
    int64_t top_logprobs;  /* the likeliest tokens to list with each */
    bool embedding; /* pools the prompt's final hidden states as the file says, or else by their
                       mean */

    /* If set, it starts when it is first read, and pauses when this many tokens are unread. */
    int64_t read_ahead;

    /* At most one of these three, or the prompt's `response_format`, constrains the reply's
     * content, which follows any reasoning. Stop strings and stop tokens then don't end it early.
     * What can't be enforced is refused, in an error that starts with the field's name in
     * backquotes. */
    const char *schema; /* a JSON Schema, as JSON */
    const char *regex;  /* that the whole content matches */
    const char *const *choices;
    int64_t choice_count;

    /* Ends the reasoning after so many tokens; NULL for no limit. */
    const int64_t *reasoning_budget;
} hx_request_args;

/* Compiles any constraint, and queues a request. A prompt that is longer than the context gives
 * HX_ERROR_FULL. */
HX_API hx_status hx_request_submit(hx_generator *generator, const hx_request_args *args,
                                   hx_request **request);

/* Ends a request by the next step, and cuts short a step that reads only its prompt. Any thread may
 * call it, and so may a signal handler. */
HX_API void hx_request_cancel(hx_request *request);

/* A request that is not done takes part in no further step. */
HX_API void hx_request_destroy(hx_request *request);

/* ---- Events --------------------------------------------------------------------------------- */

/* Skip a kind that is not listed here. */
typedef enum hx_event_kind {
    HX_EVENT_NONE = 0,         /* nothing until another step has run */
    HX_EVENT_PROMPT_TOKEN = 1, /* one of `scored_tokens` */
    HX_EVENT_TOKEN = 2,        /* one of the reply's, an end token too; its text follows */
    HX_EVENT_TEXT = 3,
    HX_EVENT_DONE = 4,      /* the last, which every later call repeats */
    HX_EVENT_EMBEDDING = 5, /* once the prompt has been read */
} hx_event_kind;

typedef enum hx_finish {
    HX_FINISH_STOP = 1,       /* an end token, or a stop string, which is then the event's text */
    HX_FINISH_TOOL_CALLS = 2, /* the same, in a reply with tool calls */
    HX_FINISH_LENGTH = 3,     /* `max_tokens`, or the end of the context */
    HX_FINISH_CANCELLED = 4,
} hx_finish;

/* What it points to lasts until the request's next event is asked for. */
typedef struct hx_event {
    size_t size;
    hx_event_kind kind;
    int32_t token;
    const hx_logprob *logprobs; /* if asked for: the token's own, and then `top_logprobs` more */
    hx_piece piece;             /* what kind of text it is; never HX_PIECE_END */
    hx_finish finish;           /* why it is done */
    const char *text;           /* UTF-8, not terminated */
    size_t length;              /* in bytes */
    int64_t cached_tokens;      /* of the prompt, that the prefix cache gave; in every event */
    const float *embedding;     /* [width], not normalized */
    int64_t drafted_tokens;     /* for the request so far; in every event */
    int64_t accepted_tokens;    /* of those */
} hx_event;

/* Gives the next event without waiting. If the request has failed, so does this, once the events
 * from before the failure have been read. */
HX_API hx_status hx_request_next(hx_request *request, hx_event *event);

#ifdef __cplusplus
}
#endif

#endif
