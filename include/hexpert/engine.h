/* The hexpert engine: runs a GGUF language model over many sequences at once, on a queue of the
 * kernel library. Statuses, errors, size-prefixed structs and what later releases may change are as
 * in kernels.h. Every pointer here addresses host memory.
 *
 * A function that makes a handle stores it through its last argument, or NULL on failure. The one
 * that closes or destroys the handle takes NULL too. A function that fills an `info` needs its
 * `size` set, and the texts and arrays in it last as long as the handle. */
#ifndef HEXPERT_ENGINE_H
#define HEXPERT_ENGINE_H

#include "hexpert/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Models --------------------------------------------------------------------------------- */

/* A checked, mapped file. It never changes, so threads and engines may share one. */
typedef struct hx_model hx_model;

/* `path` names a GGUF file, or any shard of a split one. No weights are read yet. */
HX_API hx_status hx_model_open(const char *path, hx_model **model);
HX_API void hx_model_close(hx_model *model);

typedef struct hx_model_info {
    size_t size;
    const char *architecture; /* GGUF's name for it, such as "qwen3moe" */
    int64_t layers;           /* that are run */
    int64_t width;            /* of the residual stream */
    int64_t heads;            /* of attention's queries */
    int64_t kv_heads;         /* this and the next: the largest, where layers differ */
    int64_t head_size;        /* of a key */
    int64_t hidden_width;     /* of the feed-forward block, or of one expert */
    int64_t experts;          /* 0 in a dense model */
    int64_t experts_used;     /* by each token, in each layer */
    int64_t vocabulary;       /* token ids run from 0 to one less */
    int64_t context;          /* the length that it was trained for */
    int64_t parameters;       /* values in all its weights */
    int64_t dense_bytes;      /* of the weights that every token reads in full */
    int64_t expert_bytes;     /* of all experts */
    int32_t bos_token;        /* -1 if there is none */
    bool adds_bos;            /* whether the model wants its texts to start with that token */
    int64_t window;           /* how many tokens its sliding-window layers see; 0 if it has none */
    bool recurrent;           /* whether some layers keep a state in place of keys and values */
    int64_t has_head;         /* 1 if the file has a head for multi-token prediction, else 0 */
} hx_model_info;

HX_API hx_status hx_model_describe(const hx_model *model, hx_model_info *info);

typedef struct hx_tokenize_args {
    size_t size;
    const char *text;   /* any bytes */
    size_t length;      /* in bytes */
    bool no_bos;        /* leaves out the beginning-of-sequence token that the model may want */
    bool parse_control; /* reads <|im_end|> and the like as control tokens, and not as text */
} hx_tokenize_args;

/* Sets `*tokens` to a new array of `*count` ids, which the caller passes to free(). */
HX_API hx_status hx_tokenize(const hx_model *model, const hx_tokenize_args *args, int32_t **tokens,
                             int64_t *count);

/* The `*length` bytes that a token adds to a text: not terminated, maybe part of a UTF-8 character,
 * and owned by the model. Control tokens and unknown ids add none. */
HX_API const char *hx_token_text(const hx_model *model, int32_t token, size_t *length);

/* Whether the token ends a text or a turn. */
HX_API bool hx_token_is_end(const hx_model *model, int32_t token);

/* ---- Engines -------------------------------------------------------------------------------- */

/* A model placed on a device, and the cached keys and values of its sequences. One thread uses an
 * engine at a time. */
typedef struct hx_engine hx_engine;

/* Where the routed experts live, if the queue is a GPU's. The CPU computes those in RAM. It also
 * runs the layers of a dense model that the GPU has no room for, unless this is HX_EXPERTS_GPU. */
typedef enum hx_expert_placement {
    HX_EXPERTS_AUTO = 0, /* as many as fit on the GPU, which keeps those that are picked most */
    HX_EXPERTS_CPU = 1,  /* all in RAM */
    HX_EXPERTS_GPU = 2,  /* all on the GPU, or no engine is made */
} hx_expert_placement;

#define HX_MAX_QUEUES 16 /* of an engine */

typedef struct hx_engine_args {
    size_t size;
    const hx_model *model; /* must outlive the engine */
    hx_queue *queue;       /* likewise; every step replaces its workspace */
    int64_t sequences;     /* they are numbered from 0, and start empty; 0 means 1 */
    int64_t context;       /* tokens in a sequence; 0 means the model's, up to 32,768 if it fits */
    int64_t cache_tokens;  /* shared by the sequences, in pages of 64; 0 has room for all in full */
    hx_type cache_type;    /* F16, BF16, Q8_0 or Q4_0; 0 means F16 */
    int64_t batch;         /* tokens in a step; 0 means 512 on the CPU and 4,096 on CUDA */
    bool no_graphs;        /* launches every kernel on its own, even in small steps */
    bool exact;            /* computes a token in the same way however its text is cut into steps */

    /* These matter only on a GPU. With `exact`, no expert moves or streams. */
    hx_expert_placement experts; /* 0 means as many on the GPU as fit */
    int64_t gpu_memory; /* a cap in bytes, the driver's share included; 0 allows all that is free */
    hx_queue *cpu_queue; /* computes the experts in RAM; lent like `queue`; NULL makes one */
    int64_t stream_from; /* steps of this many tokens copy them to the GPU; 0 measures it */

    int64_t draft_tokens; /* the most in a step; each takes one more state of a recurrent model */

    /* A cap in bytes on RAM: on the CPU for the whole engine, and beside a GPU for the experts.
     * Those past it are read from the file as they are picked. 0 allows all that is free. */
    int64_t ram;

    /* Pipeline parallelism: each of these queues becomes a stage, with a run of layers that suits
     * its free memory. `queue` runs the last. All are lent like it, and no two are the same. */
    hx_queue *const *earlier_queues;
    int64_t earlier_queue_count; /* under HX_MAX_QUEUES */
} hx_engine_args;

HX_API hx_status hx_engine_create(const hx_engine_args *args, hx_engine **engine);
HX_API void hx_engine_destroy(hx_engine *engine);

/* The arguments with their defaults settled, and the memory that follows from them. */
typedef struct hx_engine_info {
    size_t size;
    int64_t sequences; /* this and the next four: as in hx_engine_args */
    int64_t context;
    int64_t cache_tokens;
    hx_type cache_type;
    int64_t batch;
    int64_t weight_bytes;   /* on the queue's device, with the experts that are there */
    int64_t cache_bytes;    /* on the CPU, only the part in use takes up RAM */
    int64_t buffer_bytes;   /* activations; the kernels' workspace is added as steps need it */
    int64_t sequence_bytes; /* the share of the cache that each sequence adds: windows and states */
    int64_t reserve_bytes;  /* left for the workspace and, on a GPU, for the driver */
    int64_t spare_bytes;    /* of the device's, after all these; negative if they don't fit */
    bool paged;             /* RAM is too small, so steps read weights from the file */

    /* These are 0 unless a GPU's engine has experts in RAM. They count experts over all layers. */
    int64_t ram_experts;      /* all of them, since the GPU's are copies that come and go */
    int64_t ram_bytes;        /* that those take */
    int64_t gpu_experts;      /* that the GPU has room for */
    int64_t gpu_expert_bytes; /* that those take */
    int64_t stream_from;      /* 0 if no step streams, or in a plan if it has yet to be measured */
    int64_t picks;            /* by the routers so far, in steps that did not stream */
    int64_t hits;             /* the picks whose expert was on the GPU */

    int64_t draft_tokens; /* as in hx_engine_args */
    int64_t disk_bytes;   /* if experts are paged, how much of them RAM has no room for */

    int64_t stages;     /* the sizes above are sums over them */
    int64_t cpu_layers; /* that a CPU runs, in an engine that has a GPU */
} hx_engine_info;

/* Describes the engine that `args` would give, but allocates and loads nothing. */
HX_API hx_status hx_engine_plan(const hx_engine_args *args, hx_engine_info *info);

HX_API hx_status hx_engine_describe(const hx_engine *engine, hx_engine_info *info);

/* ---- Sequences and steps -------------------------------------------------------------------- */

/* How many tokens a sequence holds, or -1 if there is no such sequence. */
HX_API int64_t hx_sequence_length(const hx_engine *engine, int64_t sequence);

/* The greatest length, up to `length`, to which a sequence can be cut or copied; -1 if there is no
 * such sequence. A plain model's can be cut anywhere. One with a window can go back at least 64
 * tokens from the longest that it has been, and a recurrent one only over the drafts of the
 * engine's latest step. All can be emptied. */
HX_API int64_t hx_sequence_reusable(const hx_engine *engine, int64_t sequence, int64_t length);

/* Keeps a sequence's first `length` tokens, and returns the others' pages to the cache. */
HX_API hx_status hx_sequence_truncate(hx_engine *engine, int64_t sequence, int64_t length);

/* Replaces `target` by the first `length` tokens of `source`. It moves no data and takes no room:
 * the two share their pages and state until one writes to them. */
HX_API hx_status hx_sequence_copy(hx_engine *engine, int64_t target, int64_t source,
                                  int64_t length);

/* The tokens that the cache's free pages hold. */
HX_API int64_t hx_cache_room(const hx_engine *engine);

/* How much of that room `count` more tokens in a sequence take at most, or -1 if there is no such
 * sequence. A step has room if its feeds' costs add up to no more than hx_cache_room. */
HX_API int64_t hx_sequence_cost(const hx_engine *engine, int64_t sequence, int64_t count);

#define HX_MAX_HISTORY 32768 /* tokens that a feed's penalties look back on */
#define HX_MAX_DRAFTS 64     /* in a feed */
#define HX_MAX_TOP_LOGPROBS 20

/* Added to a token's logit before the draw. */
typedef struct hx_token_bias {
    int32_t token; /* an id of the vocabulary */
    float bias;    /* finite, or -infinity to ban the token */
} hx_token_bias;

/* A token's natural log-probability, as the model gives it: before temperature, biases, masks and
 * penalties. It is NaN if the logits are not numbers. */
typedef struct hx_logprob {
    int32_t token;
    float value;
} hx_logprob;

/* Tokens to append to one sequence, and what is wanted back. */
typedef struct hx_feed {
    size_t size;
    int64_t sequence;      /* one of the engine's */
    const int32_t *tokens; /* [count] */
    int64_t count;         /* at least 1 */

    /* If given, gets a token drawn to follow the last, or -1 if the logits are not numbers. The
     * random draw depends on the seed and the position alone. */
    int32_t *sampled;
    float temperature; /* 0 gives the best token */
    int32_t top_k;     /* each of these three keeps all tokens when 0 */
    float top_p;       /* from 0 to 1 */
    float min_p;       /* likewise */
    uint64_t seed;     /* any number */

    /* The logits that follow each of the last `logit_rows` tokens go to `receive_logits` in order.
     * A row, [vocabulary], lasts until it returns. It must not use the engine, and any status but
     * HX_OK fails the step. */
    int64_t logit_rows;
    hx_status (*receive_logits)(void *receiver, const float *logits);
    void *receiver; /* passed to `receive_logits` */

    /* These shape the draw, biases first, and leave the logits that are handed back alone. */
    const hx_token_bias *biases; /* [bias_count] */
    int64_t bias_count;          /* may be 0 */
    const int32_t *history;   /* the tokens that penalties fall on; the last HX_MAX_HISTORY count */
    int64_t history_length;   /* tokens in `history` */
    float repetition_penalty; /* as in hx_sample_logits; each is off when 0 */
    float presence_penalty;   /* subtracted once */
    float frequency_penalty;  /* and for each occurrence */

    /* The last `draft_count` tokens, fewer than all, are guesses. `sampled` is then
     * [draft_count + 1]: the draws in the places of the drafts, and after the last. A draft counts
     * as history for the draws after it. Keep those that hold with hx_sequence_truncate. */
    int64_t draft_count;

    /* [draws, vocabulary / 32 rounded up], optional. A draw may give token t only if bit t % 32 of
     * word t / 32 is set, and gives -1 if it may give none. */
    const uint32_t *token_masks;

    /* For the position after each of the last `logprob_rows` tokens, `logprobs` gets a chosen
     * token, and then the likeliest in order. The chosen one is that drawn there, if any. */
    int64_t logprob_rows;
    int64_t top_logprobs;   /* up to HX_MAX_TOP_LOGPROBS and the vocabulary */
    const int32_t *targets; /* the chosen tokens of the rows without a draw, which come first */
    hx_logprob *logprobs;   /* out: [logprob_rows, 1 + top_logprobs] */

    /* The final hidden states, after the last RMSNorm, of the last `hidden_rows` tokens. */
    int64_t hidden_rows;
    float *hidden_states; /* out: [hidden_rows, width] */
} hx_feed;

/* Starts a run of the model over an array of `count` feeds for different sequences, with up to
 * `batch` tokens between them. A failure is a refusal, such as HX_ERROR_FULL, or HX_ERROR_MEMORY
 * for a step that needs too much workspace: nothing has run, and every sequence is as it was.
 *
 * It returns once the CPU's part is done, so a GPU goes on while the caller works. Until the step
 * is collected, what the feeds point to must last, no sequence may change, and the queue is taken.
 * The feeds' `token_masks` may be filled meanwhile. */
HX_API hx_status hx_engine_submit(hx_engine *engine, const hx_feed *feeds, int64_t count);

/* Waits for the submitted step, and hands its results to the feeds. If the step has failed, the fed
 * sequences have their earlier lengths. Those of a recurrent model are emptied instead, since their
 * states may have moved on.
 *
 * With several stages, a step that wants nothing back is not waited for, so that it overlaps the
 * next. If it fails after all, so does every later step. */
HX_API hx_status hx_engine_collect(hx_engine *engine);

/* hx_engine_submit, and then hx_engine_collect. */
HX_API hx_status hx_engine_step(hx_engine *engine, const hx_feed *feeds, int64_t count);

/* Has the step under way, if any, fail with HX_ERROR_CANCELLED at the next layer that the CPU has a
 * part in. Any thread may call it, and so may a signal handler. */
HX_API void hx_engine_cancel(hx_engine *engine);

/* ---- Chat ----------------------------------------------------------------------------------- */

/* The settings that the model's file advises. Where it is silent, the temperature is 0.8, top_p is
 * 0.95, and the others are off. Each goes into the field of hx_feed that has its name. */
typedef struct hx_sampling_info {
    size_t size;
    float temperature;
    int32_t top_k;
    float top_p;
    float min_p;
    float repetition_penalty;
} hx_sampling_info;

HX_API hx_status hx_model_sampling(const hx_model *model, hx_sampling_info *info);

/* A chat template, ready to apply. It never changes, so threads may share one. */
typedef struct hx_chat hx_chat;

/* `template_text` is Jinja, or NULL for the model's own. The model must outlive the chat. */
HX_API hx_status hx_chat_create(const hx_model *model, const char *template_text, hx_chat **chat);
HX_API void hx_chat_destroy(hx_chat *chat);

/* A conversation as tokens. Only the template's own text yields control tokens. */
typedef struct hx_prompt hx_prompt;

/* `request` is `length` bytes of JSON: an object as OpenAI's chat API takes it. These fields count:
 * messages, tools, tool_choice, parallel_tool_calls, response_format, reasoning_effort,
 * chat_template_kwargs, add_generation_prompt and continue_final_message. An error about a field
 * starts with its name in backquotes. The requests of generate.h enforce formats, strict tools and
 * forced calls. */
HX_API hx_status hx_prompt_create(const hx_chat *chat, const char *request, size_t length,
                                  hx_prompt **prompt);
HX_API void hx_prompt_destroy(hx_prompt *prompt);

typedef struct hx_prompt_info {
    size_t size;
    const int32_t *tokens;     /* [count], to feed to a sequence */
    int64_t count;             /* in the whole prompt */
    const int64_t *boundaries; /* rising lengths, at which later prompts are likely to part ways */
    int64_t boundary_count;    /* entries in `boundaries` */
} hx_prompt_info;

HX_API hx_status hx_prompt_describe(const hx_prompt *prompt, hx_prompt_info *info);

/* Turns generated tokens into pieces of valid UTF-8, with U+FFFD for bytes that are not. */
typedef struct hx_reply hx_reply;

#define HX_MAX_STOPS 32       /* stop strings of a reply */
#define HX_MAX_STOP_BYTES 256 /* in each */

typedef struct hx_reply_args {
    size_t size;
    const hx_model *model;    /* must outlive the reply */
    const hx_prompt *prompt;  /* what it answers; without one, all text is content */
    const char *const *stops; /* the content ends before the first of these */
    int64_t stop_count;       /* entries in `stops`, each of 1 byte or more */
} hx_reply_args;

HX_API hx_status hx_reply_create(const hx_reply_args *args, hx_reply **reply);
HX_API void hx_reply_destroy(hx_reply *reply);

/* Takes the next token. Once the reply has ended, tokens are ignored. */
HX_API hx_status hx_reply_add(hx_reply *reply, int32_t token);

/* Says that no token will follow, which lets out the text that was held back. */
HX_API hx_status hx_reply_cut_off(hx_reply *reply);

/* Skip a kind of piece that is not listed here. */
typedef enum hx_piece {
    HX_PIECE_NONE = 0,      /* nothing more until the next token */
    HX_PIECE_CONTENT = 1,   /* text for the user */
    HX_PIECE_REASONING = 2, /* what the model thinks before it answers */
    HX_PIECE_CALL = 3,      /* a tool call begins, and the text is its whole name */
    HX_PIECE_ARGUMENTS = 4, /* more of the latest call's JSON */
    HX_PIECE_END = 5,       /* an end token, a stop string, or the close of the only call allowed */
} hx_piece;

/* Gives the kind of the next piece, and sets `*text` to its `*length` bytes. They are not
 * terminated, and last until a token is added. */
HX_API hx_piece hx_reply_next(hx_reply *reply, const char **text, size_t *length);

#ifdef __cplusplus
}
#endif

#endif
