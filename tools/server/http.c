/* Writes responses: JSON, errors in OpenAI's shape, and server-sent events. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "server/state.h"

enum { JSON_FLAGS = JSON_COMPACT | JSON_REAL_PRECISION(8) };

void hx_fault_set(hx_fault *fault, int status, const char *code, const char *format, ...) {
    if (fault->status != 0) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault->message, sizeof fault->message, format, arguments);
    va_end(arguments);
    fault->status = status;
    fault->code = code;
}

void hx_fault_if_queue_full(hx_fault *fault, const hx_server *server, int64_t texts) {
    if (texts > server->parallel + server->settings.max_queue) {
        hx_fault_set(fault, 429, "queue_full",
                     "the queue is at its limit of %" PRId64
                     " texts, which --max-queue sets; try again soon",
                     server->settings.max_queue);
    }
}

/* Names and messages may hold any bytes, and Jansson takes only UTF-8. */
json_t *hx_json_lossy(const char *text) {
    json_t *json = json_string(text);
    char ascii[1024] = "";
    for (size_t i = 0; !json && text[i] && i + 1 < sizeof ascii; i++) {
        ascii[i] = (char)((unsigned char)text[i] < 0x80 ? text[i] : '?');
    }
    return json ? json : json_string(ascii);
}

json_t *hx_fault_json(const hx_fault *fault) {
    const char *message = fault->message;
    const char *type = fault->status >= 500   ? "server_error"
                       : fault->status == 429 ? "rate_limit_error"
                                              : "invalid_request_error";
    json_t *parameter =
        message[0] == '`' ? json_stringn(message + 1, strcspn(message + 1, "`")) : NULL;
    return json_pack("{s:{s:o, s:s, s:o?, s:s?}}", "error", "message", hx_json_lossy(message),
                     "type", type, "param", parameter, "code", fault->code);
}

static void add_headers(hx_server *server, struct evhttp_request *request, int status,
                        const char *type) {
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    server->counts.responses[status / 100]++;
    if (type) {
        evhttp_add_header(headers, "Content-Type", type);
    }
    if (status == 429 || status == 503) {
        evhttp_add_header(headers, "Retry-After", "1");
    }
    if (server->draining) {
        evhttp_add_header(headers, "Connection", "close");
    }
}

void hx_send_body(hx_server *server, struct evhttp_request *request, int status, const char *type) {
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    if (evhttp_request_get_command(request) == EVHTTP_REQ_HEAD) {
        evbuffer_drain(body, evbuffer_get_length(body));
    }
    add_headers(server, request, status, type);
    evhttp_send_reply(request, status, status == 429 ? "Too Many Requests" : NULL, NULL);
}

static int add_to_buffer(const char *text, size_t length, void *buffer) {
    return evbuffer_add(buffer, text, length);
}

void hx_send_json(hx_server *server, struct evhttp_request *request, int status, json_t *json) {
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    const bool written = json_dump_callback(json, add_to_buffer, body, JSON_FLAGS) == 0;
    json_decref(json);
    hx_send_body(server, request, written ? status : 500, "application/json");
}

void hx_send_fault(hx_server *server, struct evhttp_request *request, const hx_fault *fault) {
    hx_send_json(server, request, fault->status, hx_fault_json(fault));
}

void hx_start_events(hx_server *server, struct evhttp_request *request) {
    struct evkeyvalq *asked = evhttp_request_get_input_headers(request);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    /* In HTTP/1.0 only the connection's end can end a stream, and 1.1 keeps it alive anyway. */
    const char *connection = evhttp_find_header(asked, "Connection");
    if (connection && strcasecmp(connection, "keep-alive") == 0) {
        evhttp_remove_header(asked, "Connection");
    }
    add_headers(server, request, 200, "text/event-stream; charset=utf-8");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evhttp_add_header(headers, "X-Accel-Buffering", "no");
    evhttp_send_reply_start(request, 200, NULL);
}

/* Once a response has started, its output buffer is free to hold each chunk in turn. */
void hx_send_raw_event(struct evhttp_request *request, const char *text) {
    struct evbuffer *chunk = evhttp_request_get_output_buffer(request);
    evbuffer_add(chunk, text, strlen(text));
    evhttp_send_reply_chunk(request, chunk);
}

void hx_send_event(struct evhttp_request *request, json_t *json) {
    struct evbuffer *chunk = evhttp_request_get_output_buffer(request);
    evbuffer_add_printf(chunk, "data: ");
    json_dump_callback(json, add_to_buffer, chunk, JSON_FLAGS);
    json_decref(json);
    hx_send_raw_event(request, "\n\n");
}
