/* Counts connections and times them out, which libevent's HTTP server leaves to its user. */
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <time.h>

#include "server/state.h"

enum {
    SURPLUS_CONNECTIONS = 64, /* that get a 429; any more are closed at once */
    SURPLUS_SECONDS = 2,
    QUIET_SECONDS = 10, /* before a stream gets a comment, so that nothing on the way gives up */
    READ_AHEAD_BYTES = 1 << 20,
};

double hx_server_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void extend_deadline(hx_connection *connection) {
    const int64_t seconds =
        connection->is_surplus ? SURPLUS_SECONDS : connection->server->settings.idle_seconds;
    connection->deadline = hx_server_clock() + (double)seconds;
}

/* libevent's own write timeout would not do: each chunk that is added starts it afresh. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *connection) {
    (void)output;
    if (change->n_deleted > 0 || change->orig_size == 0) {
        extend_deadline(connection);
    }
}

static void on_close(struct evhttp_connection *http, void *context) {
    (void)http;
    hx_connection *connection = context;
    hx_connection **place = &connection->server->connections;
    while (*place != connection) {
        place = &(*place)->next;
    }
    *place = connection->next;
    connection->server->connection_count--;
    if (connection->request) {
        hx_api_request_abandon(connection->request);
    }
    evbuffer_remove_cb(bufferevent_get_output(connection->socket), on_output, connection);
    free(connection);
}

/* libevent 2.1 shows its connection only with the first request, except as the argument of the
 * socket's callbacks. It sets those after hx_connection_accept, and this runs before any read. */
static void adopt(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    hx_connection *connection = context;
    hx_server *server = connection->server;
    const hx_server_settings *settings = &server->settings;
    struct bufferevent *socket = connection->socket;
    void *http = NULL;
    bufferevent_getcb(socket, NULL, NULL, NULL, &http);
    if (http && server->connection_count < settings->max_connections + SURPLUS_CONNECTIONS) {
        connection->http = http;
        connection->is_surplus = server->connection_count++ >= settings->max_connections;
        connection->next = server->connections;
        server->connections = connection;
        extend_deadline(connection);
        evhttp_connection_set_closecb(http, on_close, connection);
        evbuffer_add_cb(bufferevent_get_output(socket), on_output, connection);
        bufferevent_setwatermark(socket, EV_READ, 0,
                                 (size_t)(2 * settings->max_body + READ_AHEAD_BYTES));
        setsockopt(bufferevent_getfd(socket), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    } else {
        if (http) {
            evhttp_connection_free(http);
        }
        free(connection);
    }
    bufferevent_decref(socket);
}

struct bufferevent *hx_connection_accept(struct event_base *events, void *server) {
    struct bufferevent *socket = bufferevent_socket_new(events, -1, 0);
    hx_connection *connection = socket ? malloc(sizeof *connection) : NULL;
    if (connection && event_base_once(events, -1, EV_TIMEOUT, adopt, connection, NULL) == 0) {
        *connection = (hx_connection){.server = server, .socket = socket};
        bufferevent_incref(socket);
    } else {
        free(connection);
    }
    return socket;
}

static void on_response_sent(struct evhttp_request *request, void *connection) {
    (void)request;
    ((hx_connection *)connection)->busy = false;
}

hx_connection *hx_connection_begin_request(hx_server *server, struct evhttp_request *request) {
    hx_connection *connection = server->connections;
    while (connection && connection->http != evhttp_request_get_connection(request)) {
        connection = connection->next;
    }
    if (connection) {
        connection->busy = true;
        evhttp_request_set_on_complete_cb(request, on_response_sent, connection);
    }
    return connection;
}

/* libevent stops reading after a request, and so would miss the client's leaving. Its read
 * callback must not run meanwhile: it takes a pipelined request at this point for a fatal error. */
void hx_connection_watch(const hx_connection *connection) {
    bufferevent_data_cb on_write = NULL;
    bufferevent_event_cb on_event = NULL;
    void *context = NULL;
    bufferevent_getcb(connection->socket, NULL, &on_write, &on_event, &context);
    bufferevent_setcb(connection->socket, NULL, on_write, on_event, context);
    bufferevent_enable(connection->socket, EV_READ);
}

void hx_connections_sweep(hx_server *server) {
    const double now = hx_server_clock();
    for (hx_connection *c = server->connections, *next = NULL; c; c = next) {
        next = c->next;
        hx_api_request *request = c->request;
        const bool has_output = evbuffer_get_length(bufferevent_get_output(c->socket)) > 0;
        if ((!c->busy || has_output) && now > c->deadline) {
            evhttp_connection_free(c->http);
        } else if (request && request->streaming && now > request->last_write + QUIET_SECONDS) {
            hx_send_raw_event(request->http, ":\n\n");
            request->last_write = now;
        }
    }
}
