/* The inside of the server. Fields belong to the event loop's thread unless they say otherwise. */
#ifndef HX_SERVER_STATE_H
#define HX_SERVER_STATE_H

#include <event2/buffer.h>
#include <event2/http.h>
#include <jansson.h>

#include "base/status.h"
#include "scheduler/scheduler.h"
#include "server/mailbox.h"
#include "server/server.h"

enum { HX_MAX_CHOICES = 128, HX_MAX_TOP_LOGPROBS = 20, HX_MAX_JSON_DEPTH = 64 };

typedef enum hx_route_kind { HX_ROUTE_CHAT, HX_ROUTE_TEXT, HX_ROUTE_TOKENIZE } hx_route_kind;

typedef struct hx_order hx_order;
typedef struct hx_server hx_server;

typedef struct hx_connection {
    hx_server *server;
    struct bufferevent *socket;
    struct evhttp_connection *http;
    bool is_surplus; /* past the limit, so it gets only a 429 */
    bool busy;       /* from a whole request until its whole response has been sent */
    double deadline; /* to send the next whole request, or to read more of a response */
    hx_order *order;
    struct hx_connection *next;
} hx_connection;

/* An error in OpenAI's terms. */
typedef struct hx_fault {
    int status; /* of HTTP; 0 if there is no fault */
    const char *code;
    char message[1024]; /* if it starts with a name in backquotes, that is the parameter */
} hx_fault;

typedef struct hx_logprob {
    int32_t token;
    float value;
} hx_logprob;

/* One of the texts that a request asks for. */
typedef struct hx_choice {
    hx_letter letter;
    hx_order *order;
    int64_t index;

    /* The scheduler's thread has these while the choice is with it. */
    hx_job job;
    float *logits;   /* [vocabulary], if log-probabilities are wanted */
    char error[256]; /* empty unless the job failed */

    hx_reply *reply;
    const char *finish_reason;
    int64_t generated, calls, characters;
    struct evbuffer *content, *reasoning, *arguments; /* of a reply that is not streamed */
    json_t *tool_calls, *logprobs;
} hx_choice;

typedef struct hx_token_letter {
    hx_letter letter;
    hx_choice *choice;
    int64_t cached;
    hx_logprob chosen;
    int64_t top_count;
    hx_logprob top[];
} hx_token_letter;

/* A request that needs the model, and its response. */
struct hx_order {
    hx_letter letter;
    hx_server *server;
    hx_route_kind route;
    struct evhttp_request *request; /* NULL once it is answered, or the client has gone */
    hx_connection *connection;
    atomic_bool abandoned;
    double arrival, last_write;

    /* The reading thread fills these, and then hands them over. */
    struct evbuffer *body;
    hx_fault fault;
    json_t *answer; /* of /tokenize */
    bool stream, stream_usage, ignores_end;
    int64_t top_logprobs; /* -1 without log-probabilities */
    hx_token_bias *biases;
    hx_prompt *prompt;
    int64_t prompt_tokens;
    hx_choice *choices;
    int64_t choice_count, choices_per_prompt;

    char id[40];
    int64_t created;
    int64_t cached_tokens;
    bool streaming;
    int64_t unfinished; /* choices without a finish reason */
    int64_t away;       /* choices that the scheduler's thread has */
};

typedef struct hx_server_counts {
    int64_t responses[6]; /* by the first digit of their status */
    int64_t abandoned;
    int64_t prompt_tokens, cached_tokens, generated_tokens;
    int64_t first_tokens;
    double first_token_seconds;
} hx_server_counts;

struct hx_server {
    /* These never change, so every thread may read them. */
    hx_server_settings settings;
    hx_model_info shape;
    hx_engine_info plan;
    int64_t started;

    hx_mailbox to_reader, to_scheduler, to_loop;

    /* The scheduler's thread has these, and publishes the last two under the lock. */
    hx_scheduler scheduler;
    hx_bundle outgoing;
    pthread_mutex_t progress_lock;
    hx_scheduler_counts progress;
    int64_t cache_room;

    struct event_base *events;
    struct evhttp *http;
    struct evhttp_bound_socket *bound;
    hx_connection *connections;
    int64_t connection_count;
    int64_t orders;
    int64_t unread; /* orders that the reading thread has */
    int64_t jobs;   /* choices that the scheduler's thread has */
    bool draining;
    hx_server_counts counts;
};

/* connections.c */
struct bufferevent *hx_connection_accept(struct event_base *events, void *server);
hx_connection *hx_connection_begin_request(hx_server *server, struct evhttp_request *request);
void hx_connection_watch(const hx_connection *connection);
void hx_connections_sweep(hx_server *server);
double hx_server_clock(void);

/* routes.c */
void hx_route_request(struct evhttp_request *request, void *server);

/* http.c. Those that take JSON release it, and take NULL as a lack of memory. */
void hx_fault_set(hx_fault *fault, int status, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
json_t *hx_fault_json(const hx_fault *fault);
json_t *hx_json_lossy(const char *text);
void hx_send_body(hx_server *server, struct evhttp_request *request, int status, const char *type);
void hx_send_json(hx_server *server, struct evhttp_request *request, int status, json_t *json);
void hx_send_fault(hx_server *server, struct evhttp_request *request, const hx_fault *fault);
void hx_start_events(hx_server *server, struct evhttp_request *request);
void hx_send_event(struct evhttp_request *request, json_t *json);
void hx_send_raw_event(struct evhttp_request *request, const char *text);

/* order.c */
void hx_order_begin(hx_connection *connection, struct evhttp_request *request, hx_route_kind route);
void hx_order_deliver(hx_letter *letter);
void hx_order_abandon(hx_order *order);

/* request.c, on the reading thread: fills the order or its fault. */
void hx_request_read(hx_order *order);

/* response.c */
void hx_response_begin(hx_order *order);
void hx_response_add_logprobs(hx_choice *choice, const hx_token_letter *token);
void hx_response_add(hx_choice *choice, hx_piece kind, const char *text, size_t length);
void hx_response_finish_choice(hx_choice *choice);
void hx_response_end(hx_order *order, struct evhttp_request *request);

/* workers.c: the bodies of the two other threads. */
void *hx_read_requests(void *server);
void *hx_run_scheduler(void *server);

#endif
