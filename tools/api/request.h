/* A request that needs the model, from its body to its response. A protocol is a table of functions
 * that read the one and write the other. Nothing here knows of a socket. */
#ifndef HX_API_REQUEST_H
#define HX_API_REQUEST_H

#include <stdatomic.h>

#include "api/allocation.h"
#include "api/service.h"

/* A request with more text than this is large. Reading a small one takes little time and memory. */
enum { HX_SMALL_REQUEST_BYTES = 1 << 20 };

typedef struct hx_api_request hx_api_request;

/* A run of content or of reasoning, or one tool call with its arguments. */
typedef struct hx_reply_part {
    struct hx_reply_part *next;
    hx_piece kind;
    int64_t index;
    char id[HX_ID_BYTES]; /* random, and without a prefix */
    json_t *name;         /* of a call */
    struct evbuffer *text;
} hx_reply_part;

enum { HX_CHOICE_LISTS = 5 };

/* One of the texts that a request asks for. */
typedef struct hx_choice {
    hx_api_request *request;
    int64_t index;
    int64_t prompt_tokens;
    int32_t *waiting_prompt; /* its tokens, until it is submitted */
    hx_request *generation;  /* until it is done */

    hx_finish finish; /* 0 until then */
    json_t *stop;     /* the stop string that ended it, if one did */
    int64_t generated, reasoning_tokens, calls;
    hx_reply_part *first_part, *last_part;

    hx_json_list lists[HX_CHOICE_LISTS]; /* the protocol's, such as log-probabilities */
    int64_t characters;                  /* of the tokens in those */
} hx_choice;

/* Each is optional, but for the last. They add to the request's `out`. */
typedef struct hx_stream_writer {
    void (*begin)(hx_api_request *request);
    void (*open_part)(hx_choice *choice, const hx_reply_part *part);
    void (*add_text)(hx_choice *choice, const hx_reply_part *part,
                     json_t *text); /* it takes the text */
    void (*close_part)(hx_choice *choice, const hx_reply_part *part);
    void (*end_choice)(hx_choice *choice);
    void (*fail)(hx_api_request *request);
    const char *keep_alive;
} hx_stream_writer;

typedef struct hx_reading hx_reading;

typedef struct hx_protocol {
    /* Makes the request's choices, or without any writes its whole response. */
    void (*read)(hx_reading *r);
    json_t *(*error_json)(const hx_fault *fault);

    void (*on_event)(hx_choice *choice, const hx_event *event); /* optional; sees all but text */
    void (*end)(hx_api_request *request); /* writes a whole response, or a stream's end */
    hx_stream_writer stream;
} hx_protocol;

extern const hx_protocol hx_chat_protocol, hx_text_protocol, hx_responses_protocol,
    hx_messages_protocol, hx_count_tokens_protocol, hx_embeddings_protocol, hx_tokenize_protocol,
    hx_detokenize_protocol;

json_t *hx_openai_error(const hx_fault *fault);

/* What a request asks of its response's form. A protocol uses those that it has. */
typedef struct hx_response_form {
    bool stream;
    bool stream_usage;
    bool echo;
    int64_t top_logprobs;    /* -1 for no log-probabilities */
    int64_t prompt_logprobs; /* likewise */
    bool encrypted_reasoning;
    bool base64;
    int64_t dimensions;
} hx_response_form;

/* Work that is left for a thread where it holds up no small request. */
typedef enum hx_deferral {
    HX_NOT_DEFERRED,
    HX_DEFERRED_READING,  /* it has turned out to be large */
    HX_DEFERRED_COMPILING /* its constraint is costly */
} hx_deferral;

/* Start it with the first four fields, and the rest zero. */
struct hx_api_request {
    const hx_protocol *protocol;
    hx_service *service;
    struct evbuffer *out; /* the response, or what is new of a stream */
    bool is_large;
    atomic_bool abandoned; /* by its client */
    hx_deferral deferral;
    hx_fault fault;
    json_t *field_names; /* the client's, by the library's, until the choices are submitted */

    hx_response_form form;
    char id[HX_ID_BYTES]; /* without a prefix */
    int64_t created;
    int64_t seed;
    struct evbuffer *repeated; /* members of the request that the response repeats */
    struct evbuffer *history;  /* the conversation, if it is to be stored */
    json_t *tools; /* those that the model knows in another form, by the name that it sees */

    hx_choice *choices;
    int64_t choice_count, choices_per_prompt;
    int64_t submitted; /* the first so many have been */
    int64_t unfinished;
    int64_t texts; /* its share of the service's */

    int64_t prompt_tokens;
    int64_t read_tokens, cached_tokens, generated_tokens; /* so far */
    int64_t events;                                       /* in the stream so far */
    size_t kept_bytes;                                    /* of text and tokens */
};

/* Reads the body, which it may change, and submits the choices, unless it defers either. */
void hx_api_request_read(hx_api_request *request, char *body, size_t length);

/* Compiles the constraint that was deferred, and submits the choices. */
void hx_api_request_compile(hx_api_request *request);

/* Starts a stream. */
void hx_api_request_begin(hx_api_request *request);

/* Takes up to one event of each choice, and gives whether there was any. Once no choice is
 * unfinished, the response is complete. */
bool hx_api_request_advance(hx_api_request *request);

/* About how much memory it holds for its response. */
size_t hx_api_request_bytes(const hx_api_request *request);

/* Forgets what was read of a request that has no choices yet. */
void hx_api_request_reset(hx_api_request *request);

/* Cancels what is unfinished, and frees all that it points to. */
void hx_api_request_free(hx_api_request *request);

/* For protocols. */
void hx_choice_add_text(hx_choice *choice, hx_piece piece, const char *text, size_t length);
json_t *hx_prefixed_id(const char *prefix, const char *id);

#endif
