/* Sets the server up, runs its event loop, and takes it down. */
#include <event2/event.h>
#include <event2/listener.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "server/state.h"

enum { MAX_HEADER_BYTES = 64 << 10, SWEEP_MICROSECONDS = 100000, SPARE_DESCRIPTORS = 256 };
enum { BELL, SWEEP, TERMINATE, INTERRUPT, EVENT_COUNT };

typedef struct resources {
    struct event *events[EVENT_COUNT];
    pthread_t threads[2];
    int thread_count;
} resources;

static void on_letters(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    hx_server *server = context;
    hx_bundle letters = hx_mailbox_collect(&server->to_loop, false);
    for (hx_letter *letter; (letter = hx_bundle_take(&letters));) {
        hx_order_deliver(letter);
    }
}

static void on_sweep(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    hx_server *server = context;
    hx_connections_sweep(server);
    bool busy = server->orders > 0;
    for (const hx_connection *c = server->connections; c; c = c->next) {
        busy |= c->busy;
    }
    if (server->draining && !busy) {
        event_base_loopbreak(server->events);
    }
}

/* A second signal has its usual effect, and ends the process at once. */
static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)number, (void)what;
    hx_server *server = context;
    signal(SIGTERM, SIG_DFL);
    signal(SIGINT, SIG_DFL);
    if (!server->draining) {
        server->draining = true;
        evhttp_del_accept_socket(server->http, server->bound);
        shutdown(server->settings.listener, SHUT_RDWR);
    }
}

/* Running out of descriptors would make the loop spin on a connection that it can't accept. */
static void fit_descriptors(hx_server_settings *settings) {
    struct rlimit limit = {0};
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_max != RLIM_INFINITY) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
        const int64_t most = (int64_t)limit.rlim_max;
        settings->max_connections =
            hx_min(settings->max_connections, hx_max(most - SPARE_DESCRIPTORS, most / 4));
    }
}

static bool start_http(hx_server *server) {
    server->events = event_base_new();
    server->http = server->events ? evhttp_new(server->events) : NULL;
    struct evconnlistener *listener =
        server->http
            ? evconnlistener_new(server->events, NULL, NULL, 0, 0, server->settings.listener)
            : NULL;
    if (!listener) {
        return false;
    }
    server->bound = evhttp_bind_listener(server->http, listener);
    evhttp_set_bevcb(server->http, hx_connection_accept, server);
    evhttp_set_gencb(server->http, hx_route_request, server);
    evhttp_set_allowed_methods(server->http, UINT16_MAX);
    evhttp_set_default_content_type(server->http, NULL);
    evhttp_set_max_headers_size(server->http, MAX_HEADER_BYTES);
    /* libevent's own 413 is a page of HTML, so it is left only the bodies far past the limit. */
    evhttp_set_max_body_size(server->http, 2 * server->settings.max_body);
    evhttp_set_flags(server->http, EVHTTP_SERVER_LINGERING_CLOSE);
    return server->bound != NULL;
}

static bool start_events(hx_server *server, struct event *events[EVENT_COUNT]) {
    const struct timeval period = {.tv_usec = SWEEP_MICROSECONDS};
    server->to_loop.bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    events[BELL] =
        event_new(server->events, server->to_loop.bell, EV_READ | EV_PERSIST, on_letters, server);
    events[SWEEP] = event_new(server->events, -1, EV_PERSIST, on_sweep, server);
    events[TERMINATE] = evsignal_new(server->events, SIGTERM, on_signal, server);
    events[INTERRUPT] = evsignal_new(server->events, SIGINT, on_signal, server);
    bool good = server->to_loop.bell >= 0;
    for (int i = 0; good && i < EVENT_COUNT; i++) {
        good = events[i] && event_add(events[i], i == SWEEP ? &period : NULL) == 0;
    }
    return good;
}

static hx_status start(hx_server *server, resources *r) {
    static void *(*const BODIES[])(void *) = {hx_read_requests, hx_run_scheduler};
    hx_server_settings *settings = &server->settings;
    hx_runner runner;
    HX_TRY(hx_model_describe(settings->model, &server->shape));
    HX_TRY(hx_engine_describe(settings->engine, &server->plan));
    HX_TRY(hx_runner_of(settings->engine, settings->model, &runner));
    HX_TRY(hx_scheduler_init(&server->scheduler, &runner, settings->parallel, settings->chunk));
    server->cache_room = hx_cache_room(settings->engine);
    fit_descriptors(settings);
    json_object_seed(0); /* before other threads use Jansson */
    bool good = start_http(server) && start_events(server, r->events);
    while (good && r->thread_count < (int)HX_COUNT_OF(BODIES)) {
        good = pthread_create(&r->threads[r->thread_count], NULL, BODIES[r->thread_count],
                              server) == 0;
        r->thread_count += good;
    }
    return good ? HX_OK
                : HX_FAIL(HX_ERROR_MEMORY, "the server could not get memory, files or threads");
}

static void stop(hx_server *server, resources *r) {
    hx_mailbox_close(&server->to_reader);
    hx_mailbox_close(&server->to_scheduler);
    for (int i = 0; i < r->thread_count; i++) {
        pthread_join(r->threads[i], NULL);
    }
    for (int i = 0; i < EVENT_COUNT && r->events[i]; i++) {
        event_free(r->events[i]);
    }
    if (server->http) {
        evhttp_free(server->http);
    }
    if (server->events) {
        event_base_free(server->events);
    }
    close(server->to_loop.bell);
    hx_scheduler_free(&server->scheduler);
}

hx_status hx_serve(const hx_server_settings *settings) {
    hx_server server = {
        .settings = *settings,
        .shape.size = sizeof server.shape,
        .plan.size = sizeof server.plan,
        .started = time(NULL),
        .to_reader = HX_EMPTY_MAILBOX,
        .to_scheduler = HX_EMPTY_MAILBOX,
        .to_loop = HX_EMPTY_MAILBOX,
        .progress_lock = PTHREAD_MUTEX_INITIALIZER,
    };
    resources r = {0};
    hx_status status = start(&server, &r);
    if (status == HX_OK) {
        settings->on_ready(settings->context);
        if (event_base_dispatch(server.events) < 0) {
            status = HX_FAIL(HX_ERROR_IO, "the server's event loop failed");
        }
    }
    stop(&server, &r);
    return status;
}
