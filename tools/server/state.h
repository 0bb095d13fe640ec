/* The inside of the server. Fields belong to the event loop's thread unless they say otherwise. */
#ifndef HX_SERVER_STATE_H
#define HX_SERVER_STATE_H

#include <event2/http.h>
#include <event2/keyvalq_struct.h>

#include "api/request.h"
#include "server/request_queue.h"
#include "server/server.h"

/* One budget covers the bodies of all requests, and another their responses. So that small requests
 * always go on, what a request holds up to this size is never refused. */
enum { HX_FREE_BYTES = 64 << 10, HX_BUDGET_BODIES = 4, HX_RESPONSE_BUDGET = 256 << 20 };

/* Streams that have begun have this much more, so that new requests can't end them. */
enum { HX_STREAM_MARGIN = 64 << 20 };

enum { HX_RESERVE_BYTES = 64 << 10 };

enum { HX_MAX_HEADER_BYTES = 64 << 10, HX_CLIENT_LEFT = 499 /* in the log, as nginx has it */ };

typedef struct hx_server hx_server;
struct hx_connection;

/* A route is either a GET that `send` answers, or a POST that a protocol reads. */
typedef struct hx_http_route {
    const char *path; /* one that ends with a slash takes anything after it */
    void (*send)(struct hx_connection *connection, struct evhttp_request *http);
    const hx_protocol *protocol;
    bool is_public; /* it needs no key */
} hx_http_route;

/* What has come of a request that is still arriving. */
typedef struct hx_upload {
    bool has_begun;
    bool has_head;
    bool is_checked;
    struct evbuffer *unread; /* of its head */
    int lines;
    struct evkeyvalq headers;
    int64_t bytes; /* that the connection holds, of this request and any after it */
} hx_upload;

typedef struct hx_connection {
    hx_server *server;
    struct bufferevent *socket;
    struct evhttp_connection *http;
    bool is_surplus; /* past the limit, so it gets only a 429 */
    bool is_refused; /* in mid-upload, so all that still comes is dropped */
    bool is_broken;  /* so the next sweep closes it */
    bool busy;       /* from a whole request until its whole response has been sent */
    double deadline; /* to send the next whole request, or to read more of a response */
    hx_upload upload;

    /* Of its latest request. */
    const hx_http_route *route; /* NULL if there is none such */
    double arrival;
    hx_http_request *request; /* while a protocol has it */

    struct hx_connection *next;
} hx_connection;

/* A protocol's request, and how it came. */
struct hx_http_request {
    hx_http_request *next; /* in its queue */
    hx_api_request api;    /* another thread's, while that has the request */
    struct evbuffer *body;
    int64_t body_bytes;
    int64_t response_bytes; /* as last counted */

    struct evhttp_request *http; /* NULL once it is answered, or the client has gone */
    hx_connection *connection;
    bool is_compiling;
    bool is_active; /* it is back for good */
    bool is_streaming;
    double first_token, last_write;
};

typedef struct hx_server_counts {
    int64_t responses[6]; /* by the first digit of their status */
    int64_t abandoned;
    int64_t prompt_tokens, cached_tokens, generated_tokens;
    int64_t first_tokens;
    double first_token_seconds;
} hx_server_counts;

struct hx_server {
    /* Every thread may use these. */
    hx_server_settings settings;
    hx_service *service;
    hx_request_queue small_bodies, large_bodies, constraints, parsed;
    int wake_loop, wake_generator; /* eventfds */
    atomic_bool is_stopping;

    int64_t started;
    struct event_base *events;
    struct evhttp *http;
    struct evhttp_bound_socket *bound;
    hx_connection *connections;
    int64_t connection_count;
    int64_t unparsed;  /* requests that the parsing threads have */
    int64_t compiling; /* and those that the compiling thread has */
    hx_request_queue active;
    int64_t body_bytes, response_bytes;
    void *reserve; /* of memory, which is freed for as long as it takes to send a response */
    bool draining;
    hx_server_counts counts;
};

double hx_server_clock(void);

/* ---- connections.c -------------------------------------------------------------------------- */

struct bufferevent *hx_connection_accept(struct event_base *events, void *server);
hx_connection *hx_connection_begin_request(hx_server *server, struct evhttp_request *http);
void hx_connection_watch(const hx_connection *connection);

/* Whether its client is far behind with reading. */
bool hx_connection_is_congested(const hx_connection *connection);

void hx_connections_sweep(hx_server *server);

/* ---- uploads.c ------------------------------------------------------------------------------ */

/* Starts on the connection's next request, of which some bytes may be there already. */
void hx_upload_begin(hx_connection *connection);

/* Looks at what has changed in the socket's input, and may refuse the request. */
void hx_upload_update(hx_connection *connection, const struct evbuffer_cb_info *change);

/* Stops counting all but `bytes` as the connection's. */
void hx_upload_keep(hx_connection *connection, int64_t bytes);
void hx_upload_free(hx_connection *connection);

/* ---- access.c ------------------------------------------------------------------------------- */

/* Checks what a request's head tells: that there is room for its connection, and its origin. Then,
 * unless it `is_public`, its key. It adds to the response's `reply` headers. */
void hx_check_access(const hx_connection *connection, const struct evkeyvalq *headers,
                     bool is_public, struct evkeyvalq *reply, hx_fault *fault);

/* Refuses the page under a name where its own requests would be refused. */
void hx_check_page_host(const hx_server *server, const struct evkeyvalq *headers, hx_fault *fault);
void hx_check_body_size(const hx_server *server, int64_t bytes, hx_fault *fault);

/* ---- routes.c, metrics.c and page.c --------------------------------------------------------- */

const hx_http_route *hx_find_route(const char *path);
void hx_route_request(struct evhttp_request *http, void *server);
void hx_send_metrics(hx_connection *connection, struct evhttp_request *http);
bool hx_asks_for_page(struct evhttp_request *http);
void hx_send_page(hx_connection *connection, struct evhttp_request *http);

/* ---- http.c --------------------------------------------------------------------------------- */

/* Counts and logs the connection's latest request. */
void hx_record_response(const hx_connection *connection, int status);

/* Writes a fault as the connection's route would. */
void hx_write_fault(const hx_connection *connection, const hx_fault *fault, struct evbuffer *out);

/* These send what is in the request's output buffer, or the JSON, which they release, or the fault.
 */
void hx_send_body(hx_connection *connection, struct evhttp_request *http, int status,
                  const char *type);
void hx_send_json(hx_connection *connection, struct evhttp_request *http, json_t *json);
void hx_send_fault(hx_connection *connection, struct evhttp_request *http, const hx_fault *fault);
void hx_start_stream(const hx_connection *connection, struct evhttp_request *http);

/* If an allocation has failed while libevent was sending, the response would never end. */
void hx_break_if_out_of_memory(hx_connection *connection);

/* ---- lifecycle.c ---------------------------------------------------------------------------- */

void hx_http_request_begin(hx_connection *connection, struct evhttp_request *http);
void hx_http_request_abandon(hx_http_request *request);
void hx_http_request_keep_alive(hx_http_request *request);
void hx_http_requests_advance(hx_server *server);

#endif
