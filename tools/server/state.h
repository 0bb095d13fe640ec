/* The inside of the server. Fields belong to the event loop's thread unless they say otherwise. */
#ifndef HX_SERVER_STATE_H
#define HX_SERVER_STATE_H

#include <event2/buffer.h>
#include <event2/http.h>
#include <jansson.h>
#include <semaphore.h>
#include <stdatomic.h>

#include "base/status.h"
#include "server/request_queue.h"
#include "server/server.h"

enum { HX_MAX_CHOICES = 128, HX_MAX_JSON_DEPTH = 64 };

typedef enum hx_route_kind { HX_ROUTE_CHAT, HX_ROUTE_TEXT, HX_ROUTE_TOKENIZE } hx_route_kind;

typedef struct hx_server hx_server;

typedef struct hx_connection {
    hx_server *server;
    struct bufferevent *socket;
    struct evhttp_connection *http;
    bool is_surplus; /* past the limit, so it gets only a 429 */
    bool busy;       /* from a whole request until its whole response has been sent */
    double deadline; /* to send the next whole request, or to read more of a response */
    hx_api_request *request;
    struct hx_connection *next;
} hx_connection;

/* An error in OpenAI's terms. */
typedef struct hx_fault {
    int status; /* of HTTP; 0 if there is no fault */
    const char *code;
    char message[1024]; /* if it starts with a name in backquotes, that is the parameter */
} hx_fault;

/* One of the texts that a request asks for. */
typedef struct hx_choice {
    hx_api_request *request;
    int64_t index;
    int64_t prompt_tokens;
    hx_request *generation; /* NULL once it has ended */

    const char *finish_reason;
    int64_t generated, calls, characters;
    struct evbuffer *content, *reasoning, *arguments; /* of a reply that is not streamed */
    json_t *tool_calls, *logprobs;
} hx_choice;

/* A request that needs the model, and its response. */
struct hx_api_request {
    hx_api_request *next; /* in a queue, and then among those that are generating */
    hx_server *server;
    hx_route_kind route;
    struct evhttp_request *http; /* NULL once it is answered, or the client has gone */
    hx_connection *connection;
    atomic_bool abandoned;
    double arrival, last_write;

    /* The parsing thread fills these, and then hands them over. */
    struct evbuffer *body;
    hx_fault fault;
    json_t *answer; /* of /tokenize */
    bool stream, stream_usage;
    int64_t top_logprobs; /* -1 without log-probabilities */
    int64_t prompt_tokens;
    hx_choice *choices;
    int64_t choice_count, choices_per_prompt;

    char id[40];
    int64_t created;
    int64_t cached_tokens;
    bool streaming;
    int64_t unfinished; /* choices without a finish reason */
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
    int64_t parallel;
    int64_t started;

    /* The threads share these. */
    hx_request_queue to_parser, to_loop;
    int wake_up;              /* an eventfd, which has the event loop look at its requests */
    sem_t generator_has_work; /* posted after a request is submitted or destroyed */
    atomic_bool is_stopping;
    _Atomic int64_t generations; /* of all choices; only the parsing thread adds to them */

    struct event_base *events;
    struct evhttp *http;
    struct evhttp_bound_socket *bound;
    hx_connection *connections;
    int64_t connection_count;
    int64_t unparsed; /* requests that the parsing thread has */
    hx_api_request *generating;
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
void hx_fault_if_queue_full(hx_fault *fault, const hx_server *server, int64_t texts);
json_t *hx_fault_json(const hx_fault *fault);
json_t *hx_json_lossy(const char *text);
void hx_send_body(hx_server *server, struct evhttp_request *request, int status, const char *type);
void hx_send_json(hx_server *server, struct evhttp_request *request, int status, json_t *json);
void hx_send_fault(hx_server *server, struct evhttp_request *request, const hx_fault *fault);
void hx_start_events(hx_server *server, struct evhttp_request *request);
void hx_send_event(struct evhttp_request *request, json_t *json);
void hx_send_raw_event(struct evhttp_request *request, const char *text);

/* lifecycle.c */
void hx_api_request_begin(hx_connection *connection, struct evhttp_request *http,
                          hx_route_kind route);
void hx_api_request_abandon(hx_api_request *request);
void hx_api_requests_advance(hx_server *server);

/* request.c, on the parsing thread: submits the request's choices, or fills its answer or fault. */
void hx_api_request_read(hx_api_request *request);

/* response.c */
void hx_response_begin(hx_api_request *request);
void hx_response_add_logprobs(hx_choice *choice, const hx_logprob *logprobs);
void hx_response_add(hx_choice *choice, hx_piece kind, const char *text, size_t length);
void hx_response_finish_choice(hx_choice *choice);
void hx_response_end(hx_api_request *request, struct evhttp_request *http);

#endif
