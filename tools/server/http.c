/* Sends responses, and logs them. */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#include "server/state.h"

double hx_server_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* ---- The log -------------------------------------------------------------------------------- */

/* A line has nothing that the client wrote. If nobody is reading the log, it is dropped. */
static void log_response(const hx_connection *connection, int status,
                         const hx_http_request *request) {
    struct pollfd log = {STDERR_FILENO, .events = POLLOUT};
    char tokens[128] = "";
    char first[48] = "";
    if (request && request->api.choice_count > 0) {
        snprintf(
            tokens, sizeof tokens, ", %" PRId64 " tokens in (%" PRId64 " cached), %" PRId64 " out",
            request->api.prompt_tokens, request->api.cached_tokens, request->api.generated_tokens);
    }
    if (request && request->first_token > 0) {
        snprintf(first, sizeof first, ", the first after %.0f ms",
                 1e3 * (request->first_token - connection->arrival));
    }
    if (poll(&log, 1, 0) == 1) {
        fprintf(stderr, "%s %d in %.0f ms%s%s\n",
                connection->route ? connection->route->path : "(no route)", status,
                1e3 * (hx_server_clock() - connection->arrival), tokens, first);
    }
}

void hx_record_response(const hx_connection *connection, int status) {
    hx_server_counts *counts = &connection->server->counts;
    const hx_http_request *request =
        connection->request && connection->request->is_active ? connection->request : NULL;
    counts->responses[status / 100] += status != HX_CLIENT_LEFT;
    counts->abandoned += status == HX_CLIENT_LEFT;
    if (!connection->server->settings.quiet) {
        log_response(connection, status, request);
    }
}

/* ---- Responses ------------------------------------------------------------------------------ */

static void add_headers(const hx_connection *connection, struct evhttp_request *http, int status,
                        const char *type) {
    struct evkeyvalq *headers = evhttp_request_get_output_headers(http);
    if (type) {
        evhttp_add_header(headers, "Content-Type", type);
    }
    if (status == 429 || status == 503) {
        evhttp_add_header(headers, "Retry-After", "1");
    }
    if (connection->server->draining || connection->is_surplus) {
        evhttp_add_header(headers, "Connection", "close");
    }
}

void hx_break_if_out_of_memory(hx_connection *connection) {
    hx_fault fault;
    connection->is_broken |= hx_fault_if_out_of_memory(&fault);
}

void hx_write_fault(const hx_connection *connection, const hx_fault *fault, struct evbuffer *out) {
    const hx_protocol *protocol = connection->route ? connection->route->protocol : NULL;
    evbuffer_drain(out, evbuffer_get_length(out));
    hx_write_json(out, (protocol ? protocol->error_json : hx_openai_error)(fault));
}

void hx_send_body(hx_connection *connection, struct evhttp_request *http, int status,
                  const char *type) {
    struct evbuffer *body = evhttp_request_get_output_buffer(http);
    hx_fault fault;
    free(connection->server->reserve);
    if (hx_fault_if_out_of_memory(&fault)) {
        hx_write_fault(connection, &fault, body);
        status = fault.status;
        type = "application/json";
    }
    if (evhttp_request_get_command(http) == EVHTTP_REQ_HEAD) {
        evbuffer_drain(body, evbuffer_get_length(body));
    }
    struct evbuffer *unread = evhttp_request_get_input_buffer(http);
    evbuffer_drain(unread, evbuffer_get_length(unread)); /* no budget covers it any more */
    hx_record_response(connection, status);
    add_headers(connection, http, status, type);
    evhttp_send_reply(http, status, status == 429 ? "Too Many Requests" : NULL, NULL);
    connection->server->reserve = malloc(HX_RESERVE_BYTES);
    hx_break_if_out_of_memory(connection);
}

void hx_send_json(hx_connection *connection, struct evhttp_request *http, json_t *json) {
    hx_write_json(evhttp_request_get_output_buffer(http), json);
    hx_send_body(connection, http, 200, "application/json");
}

void hx_send_fault(hx_connection *connection, struct evhttp_request *http, const hx_fault *fault) {
    hx_write_fault(connection, fault, evhttp_request_get_output_buffer(http));
    hx_send_body(connection, http, fault->status, "application/json");
}

void hx_start_stream(const hx_connection *connection, struct evhttp_request *http) {
    struct evkeyvalq *asked = evhttp_request_get_input_headers(http);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(http);
    /* In HTTP/1.0 only the connection's end can end a stream, and 1.1 keeps it alive anyway. */
    const char *persistence = evhttp_find_header(asked, "Connection");
    if (persistence && strcasecmp(persistence, "keep-alive") == 0) {
        evhttp_remove_header(asked, "Connection");
    }
    add_headers(connection, http, 200, "text/event-stream; charset=utf-8");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evhttp_add_header(headers, "X-Accel-Buffering", "no");
    evhttp_send_reply_start(http, 200, NULL);
}
