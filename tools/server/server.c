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
enum { WAKE_UP, SWEEP, TERMINATE, INTERRUPT, EVENT_COUNT };

typedef struct resources {
    struct event *events[EVENT_COUNT];
    pthread_t threads[2];
    int thread_count;
} resources;

/* ---- The two other threads ------------------------------------------------------------------ */

static void *parse_requests(void *context) {
    hx_server *server = context;
    for (hx_api_request *request; (request = hx_request_queue_pop(&server->to_parser, true));) {
        if (!request->abandoned) {
            hx_api_request_read(request);
            sem_post(&server->generator_has_work);
        }
        hx_request_queue_push(&server->to_loop, request);
        eventfd_write(server->wake_up, 1);
    }
    return NULL;
}

static void *run_generator(void *context) {
    hx_server *server = context;
    while (!server->is_stopping) {
        const bool has_work = hx_generator_step(server->settings.generator);
        eventfd_write(server->wake_up, 1);
        if (!has_work) {
            sem_wait(&server->generator_has_work);
        }
    }
    return NULL;
}

/* ---- The event loop ------------------------------------------------------------------------- */

static void on_wake_up(evutil_socket_t descriptor, short what, void *server) {
    (void)what;
    eventfd_read(descriptor, &(eventfd_t){0});
    hx_api_requests_advance(server);
}

static void on_sweep(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    hx_server *server = context;
    hx_connections_sweep(server);
    bool busy = server->unparsed > 0 || server->generating;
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
    server->wake_up = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    events[WAKE_UP] =
        event_new(server->events, server->wake_up, EV_READ | EV_PERSIST, on_wake_up, server);
    events[SWEEP] = event_new(server->events, -1, EV_PERSIST, on_sweep, server);
    events[TERMINATE] = evsignal_new(server->events, SIGTERM, on_signal, server);
    events[INTERRUPT] = evsignal_new(server->events, SIGINT, on_signal, server);
    bool good = server->wake_up >= 0;
    for (int i = 0; good && i < EVENT_COUNT; i++) {
        good = events[i] && event_add(events[i], i == SWEEP ? &period : NULL) == 0;
    }
    return good;
}

static hx_status start(hx_server *server, resources *r) {
    static void *(*const BODIES[])(void *) = {parse_requests, run_generator};
    hx_server_settings *settings = &server->settings;
    hx_generator_info sizes = {.size = sizeof sizes};
    sem_init(&server->generator_has_work, 0, 0);
    HX_TRY(hx_model_describe(settings->model, &server->shape));
    HX_TRY(hx_generator_describe(settings->generator, &sizes));
    server->plan = *sizes.engine;
    server->parallel = sizes.parallel;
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
    hx_request_queue_close(&server->to_parser);
    server->is_stopping = true;
    sem_post(&server->generator_has_work);
    for (int i = 0; i < r->thread_count; i++) {
        pthread_join(r->threads[i], NULL);
    }
    for (int i = 0; i < EVENT_COUNT && r->events[i]; i++) {
        event_free(r->events[i]);
    }
    if (server->http) {
        evhttp_free(server->http);
    }
    hx_api_requests_advance(server); /* frees any that a failed event loop has left */
    if (server->events) {
        event_base_free(server->events);
    }
    close(server->wake_up);
    sem_destroy(&server->generator_has_work);
}

hx_status hx_serve(const hx_server_settings *settings) {
    hx_server server = {
        .settings = *settings,
        .shape.size = sizeof server.shape,
        .started = time(NULL),
        .to_parser = HX_EMPTY_REQUEST_QUEUE,
        .to_loop = HX_EMPTY_REQUEST_QUEUE,
        .wake_up = -1,
    };
    resources r = {0};
    hx_status status = start(&server, &r);
    if (status == HX_OK) {
        settings->on_ready(settings->context, server.parallel);
        if (event_base_dispatch(server.events) < 0) {
            status = HX_FAIL(HX_ERROR_IO, "the server's event loop failed");
        }
    }
    stop(&server, &r);
    return status;
}
