/* Counts connections and times them out, which libevent's HTTP server leaves to its user. */
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>

#include "server/state.h"

enum {
    SURPLUS_CONNECTIONS = 64, /* that get a 429; any more are closed at once */
    SURPLUS_SECONDS = 2,
    REFUSED_SECONDS = 5,
    CONGESTED_BYTES = 64 << 10,
};

static void extend_deadline(hx_connection *connection) {
    const int64_t usual = connection->server->settings.idle_seconds;
    const int64_t seconds = connection->is_surplus   ? SURPLUS_SECONDS
                            : connection->is_refused ? REFUSED_SECONDS
                                                     : usual;
    connection->deadline = hx_server_clock() + (double)seconds;
}

static int64_t unsent_bytes(const hx_connection *connection) {
    return (int64_t)evbuffer_get_length(bufferevent_get_output(connection->socket));
}

bool hx_connection_is_congested(const hx_connection *connection) {
    return unsent_bytes(connection) > CONGESTED_BYTES;
}

/* A request's time starts at its first byte. */
static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *context) {
    (void)input;
    hx_connection *connection = context;
    if (change->n_added > 0 && !connection->busy && !connection->upload.has_begun) {
        connection->upload.has_begun = true;
        connection->arrival = hx_server_clock();
        extend_deadline(connection);
    }
    hx_upload_update(connection, change);
}

/* libevent's own write timeout would not do: each chunk that is added starts it afresh. */
static void on_output(struct evbuffer *output, const struct evbuffer_cb_info *change,
                      void *context) {
    (void)output;
    hx_connection *connection = context;
    connection->server->response_bytes += (int64_t)change->n_added - (int64_t)change->n_deleted;
    if (change->n_deleted > 0 || change->orig_size == 0) {
        extend_deadline(connection);
    }
    if (connection->request && change->orig_size > CONGESTED_BYTES &&
        !hx_connection_is_congested(connection)) {
        eventfd_write(connection->server->wake_loop, 1);
    }
}

static void free_connection(hx_connection *connection) {
    hx_upload_free(connection);
    free(connection);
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
    hx_break_if_out_of_memory(connection); /* which may be why, and is no other request's fault */
    if (connection->request) {
        hx_http_request_abandon(connection->request);
    }
    connection->server->response_bytes -= unsent_bytes(connection);
    evbuffer_remove_cb(bufferevent_get_input(connection->socket), on_input, connection);
    evbuffer_remove_cb(bufferevent_get_output(connection->socket), on_output, connection);
    free_connection(connection);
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
    if (http && connection->upload.unread &&
        server->connection_count < settings->max_connections + SURPLUS_CONNECTIONS) {
        connection->http = http;
        connection->is_surplus = server->connection_count++ >= settings->max_connections;
        connection->next = server->connections;
        server->connections = connection;
        extend_deadline(connection);
        evhttp_connection_set_closecb(http, on_close, connection);
        evbuffer_add_cb(bufferevent_get_output(socket), on_output, connection);
        evbuffer_add_cb(bufferevent_get_input(socket), on_input, connection);
        hx_break_if_out_of_memory(connection);
        setsockopt(bufferevent_getfd(socket), IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    } else {
        if (http) {
            evhttp_connection_free(http);
        }
        free_connection(connection);
    }
    bufferevent_decref(socket);
}

struct bufferevent *hx_connection_accept(struct event_base *events, void *server) {
    struct bufferevent *socket = bufferevent_socket_new(events, -1, 0);
    hx_connection *connection = socket ? malloc(sizeof *connection) : NULL;
    if (connection && event_base_once(events, -1, EV_TIMEOUT, adopt, connection, NULL) == 0) {
        *connection =
            (hx_connection){.server = server, .socket = socket, .upload.unread = evbuffer_new()};
        TAILQ_INIT(&connection->upload.headers);
        bufferevent_incref(socket);
    } else {
        free(connection);
    }
    return socket;
}

static void on_response_sent(struct evhttp_request *http, void *context) {
    (void)http;
    hx_connection *connection = context;
    connection->busy = false;
    hx_upload_begin(connection);
}

hx_connection *hx_connection_begin_request(hx_server *server, struct evhttp_request *http) {
    hx_connection *connection = server->connections;
    while (connection && connection->http != evhttp_request_get_connection(http)) {
        connection = connection->next;
    }
    if (connection) {
        connection->busy = true;
        connection->arrival = hx_server_clock();
        hx_upload_keep(connection,
                       (int64_t)evbuffer_get_length(bufferevent_get_input(connection->socket)));
        evhttp_request_set_on_complete_cb(http, on_response_sent, connection);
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
        if (c->is_broken || ((!c->busy || unsent_bytes(c) > 0) && now > c->deadline)) {
            evhttp_connection_free(c->http);
        } else if (c->request) {
            hx_http_request_keep_alive(c->request);
        }
    }
}
