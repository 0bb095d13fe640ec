/* Watches a request as it arrives. libevent 2.1 shows a request only once it holds the whole body,
 * so one that is to be refused for its head, or for lack of room, is taken from it here. */
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "server/state.h"

enum { MAX_HEADERS = 100 };

void hx_upload_keep(hx_connection *connection, int64_t bytes) {
    connection->server->body_bytes += bytes - connection->upload.bytes;
    connection->upload.bytes = bytes;
}

/* ---- The head ------------------------------------------------------------------------------- */

static void read_line(hx_connection *connection, char *line) {
    hx_upload *upload = &connection->upload;
    char *rest = line + strcspn(line, upload->lines == 0 ? " " : ":");
    const bool has_rest = *rest != '\0';
    *rest = '\0';
    rest += has_rest ? 1 + strspn(rest + 1, " \t") : 0;
    if (upload->lines++ == 0) {
        rest[strcspn(rest, " ?")] = '\0';
        connection->route = hx_find_route(rest);
    } else if (has_rest) {
        for (char *end = strchr(rest, '\0'); end > rest && strchr(" \t", end[-1]); end--) {
            end[-1] = '\0';
        }
        evhttp_add_header(&upload->headers, line, rest);
    }
}

/* Reads the last `count` bytes of the socket's input, which it leaves there. */
static void read_head(hx_connection *connection, size_t count, hx_fault *fault) {
    hx_upload *upload = &connection->upload;
    struct evbuffer *input = bufferevent_get_input(connection->socket);
    const size_t length = evbuffer_get_length(input);
    const unsigned char *bytes = evbuffer_pullup(input, -1);
    if (bytes) {
        evbuffer_add(upload->unread, bytes + length - count, count);
    }
    for (char *line; !upload->has_head && upload->lines <= MAX_HEADERS &&
                     (line = evbuffer_readln(upload->unread, NULL, EVBUFFER_EOL_CRLF));
         free(line)) {
        upload->has_head = !*line;
        read_line(connection, line);
    }
    if (upload->has_head) {
        evbuffer_drain(upload->unread, evbuffer_get_length(upload->unread));
    } else if (upload->lines > MAX_HEADERS) {
        hx_fault_set(fault, 431, NULL, "the request has over %d lines of headers", MAX_HEADERS);
    }
}

/* A small body is left to arrive, so that its connection can be kept after a refusal. */
static void check_head(const hx_connection *connection, struct evkeyvalq *reply, hx_fault *fault) {
    const struct evkeyvalq *headers = &connection->upload.headers;
    const char *stated = evhttp_find_header(headers, "Content-Length");
    const int64_t length = stated ? strtoll(stated, NULL, 10) : 0;
    if (length > HX_FREE_BYTES || evhttp_find_header(headers, "Transfer-Encoding") ||
        evhttp_find_header(headers, "Expect")) {
        hx_check_access(connection, headers, false, reply, fault);
        hx_check_body_size(connection->server, length, fault);
    }
}

static void check_room(const hx_connection *connection, hx_fault *fault) {
    const hx_server *server = connection->server;
    const int64_t bytes = connection->upload.bytes - HX_MAX_HEADER_BYTES;
    hx_check_body_size(server, bytes / 2, fault); /* chunks come with their sizes */
    if (bytes > HX_FREE_BYTES &&
        server->body_bytes > HX_BUDGET_BODIES * (server->settings.max_body + HX_MAX_HEADER_BYTES)) {
        hx_fault_set(fault, 503, "too_many_uploads",
                     "the server is receiving too many large requests; try again soon");
    }
    if (bytes > 0) { /* libevent hangs up if it has no memory to read into, so ask for some first */
        free(hx_watched_alloc(HX_RESERVE_BYTES));
        hx_fault_if_out_of_memory(fault);
    }
}

/* ---- Refusing ------------------------------------------------------------------------------- */

static void drop_input(struct bufferevent *socket, void *context) {
    (void)context;
    evbuffer_drain(bufferevent_get_input(socket),
                   evbuffer_get_length(bufferevent_get_input(socket)));
}

static void end_output(struct bufferevent *socket, void *context) {
    (void)context;
    shutdown(bufferevent_getfd(socket), SHUT_WR);
}

/* Closing now would reset the connection of a client that is still sending, and lose the response.
 * So its input is dropped until it leaves, which libevent still notices, or its time is up. */
static void refuse(hx_connection *connection, const struct evkeyvalq *reply,
                   const hx_fault *fault) {
    struct evbuffer *body = connection->upload.unread;
    struct evbuffer *out = bufferevent_get_output(connection->socket);
    bufferevent_event_cb on_event = NULL;
    void *context = NULL;
    connection->is_refused = true;
    bufferevent_getcb(connection->socket, NULL, NULL, &on_event, &context);
    bufferevent_setcb(connection->socket, drop_input, end_output, on_event, context);
    hx_write_fault(connection, fault, body);
    evbuffer_add_printf(out,
                        "HTTP/1.1 %d Refused\r\nConnection: close\r\nContent-Type: "
                        "application/json\r\nContent-Length: %zu\r\n%s",
                        fault->status, evbuffer_get_length(body),
                        fault->status == 429 || fault->status == 503 ? "Retry-After: 1\r\n" : "");
    for (const struct evkeyval *header = TAILQ_FIRST(reply); header;
         header = TAILQ_NEXT(header, next)) {
        evbuffer_add_printf(out, "%s: %s\r\n", header->key, header->value);
    }
    evbuffer_add_printf(out, "\r\n");
    evbuffer_add_buffer(out, body);
    bufferevent_enable(connection->socket, EV_WRITE);
    hx_record_response(connection, fault->status);
    hx_break_if_out_of_memory(connection);
}

/* ---- Life ----------------------------------------------------------------------------------- */

/* What was pipelined is checked when more comes. If no more does, it was small. */
void hx_upload_begin(hx_connection *connection) {
    hx_upload *upload = &connection->upload;
    const size_t pipelined = evbuffer_get_length(bufferevent_get_input(connection->socket));
    hx_fault fault = {0};
    evhttp_clear_headers(&upload->headers);
    evbuffer_drain(upload->unread, evbuffer_get_length(upload->unread));
    upload->has_begun = upload->has_head = upload->is_checked = false;
    upload->lines = 0;
    hx_upload_keep(connection, (int64_t)pipelined);
    read_head(connection, pipelined, &fault);
    connection->is_broken |= fault.status != 0;
}

static void inspect(hx_connection *connection, size_t added) {
    hx_upload *upload = &connection->upload;
    struct evkeyvalq reply = TAILQ_HEAD_INITIALIZER(reply);
    hx_fault fault = {0};
    if (!upload->has_head) {
        read_head(connection, added, &fault);
    }
    check_room(connection, &fault);
    if (upload->has_head && (!upload->is_checked || fault.status != 0)) {
        upload->is_checked = true;
        check_head(connection, &reply, &fault);
    }
    if (fault.status != 0) {
        refuse(connection, &reply, &fault);
    }
    evhttp_clear_headers(&reply);
}

void hx_upload_update(hx_connection *connection, const struct evbuffer_cb_info *change) {
    const size_t dropped = connection->is_refused ? change->n_deleted : 0;
    hx_upload_keep(connection,
                   connection->upload.bytes + (int64_t)change->n_added - (int64_t)dropped);
    if (change->n_added == 0 || connection->is_refused) {
        return;
    }
    if (!connection->busy) {
        inspect(connection, change->n_added);
    } else if (connection->upload.bytes > HX_FREE_BYTES) {
        bufferevent_disable(connection->socket,
                            EV_READ); /* libevent enables it for the next request */
    }
}

void hx_upload_free(hx_connection *connection) {
    hx_upload_keep(connection, 0);
    evhttp_clear_headers(&connection->upload.headers);
    hx_free_buffer(connection->upload.unread);
}
