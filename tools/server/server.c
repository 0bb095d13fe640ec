/* Sets the server up, runs its event loop, and takes it down. */
#include <event2/event.h>
#include <event2/listener.h>
#include <malloc.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "server/state.h"

enum { SWEEP_MICROSECONDS = 100000, SPARE_DESCRIPTORS = 256, THREADS = 5 };
enum { WAKE_UP, SWEEP, TERMINATE, INTERRUPT, EVENT_COUNT };

typedef struct resources {
    struct event *events[EVENT_COUNT];
    pthread_t threads[THREADS];
    int thread_count;
} resources;

/* ---- The other threads ---------------------------------------------------------------------- */

static void give_back(hx_server *server, hx_http_request *request) {
    hx_request_queue_push(&server->parsed, request);
    eventfd_write(server->wake_loop, 1);
}

static void *parse_requests(hx_server *server, hx_request_queue *queue) {
    for (hx_http_request *request; (request = hx_request_queue_pop(queue, true));) {
        const size_t length = evbuffer_get_length(request->body);
        char *body = length > 0 ? (char *)evbuffer_pullup(request->body, -1) : (char[]){""};
        if (!hx_fault_if_out_of_memory(&request->api.fault) && !request->api.abandoned) {
            hx_api_request_read(&request->api, body, length);
        }
        if (request->api.is_large && queue == &server->small_bodies) {
            hx_request_queue_push(&server->large_bodies, request);
        } else {
            evbuffer_drain(request->body, length);
            give_back(server, request);
        }
    }
    return NULL;
}

static void *parse_small_requests(void *server) {
    return parse_requests(server, &((hx_server *)server)->small_bodies);
}

static void *parse_large_requests(void *server) {
    return parse_requests(server, &((hx_server *)server)->large_bodies);
}

static void *compile_constraints(void *context) {
    hx_server *server = context;
    for (hx_http_request *request; (request = hx_request_queue_pop(&server->constraints, true));) {
        hx_api_request_compile(&request->api);
        give_back(server, request);
    }
    return NULL;
}

static void *run_generator(void *context) {
    hx_server *server = context;
    while (!server->is_stopping) {
        const bool has_work = hx_generator_step(server->service->generator);
        eventfd_write(server->wake_loop, 1);
        if (!has_work) {
            eventfd_read(server->wake_generator, &(eventfd_t){0});
        }
    }
    return NULL;
}

/* ---- The event loop ------------------------------------------------------------------------- */

static void on_wake_up(evutil_socket_t descriptor, short what, void *server) {
    (void)what;
    eventfd_read(descriptor, &(eventfd_t){0});
    hx_http_requests_advance(server);
}

static void on_sweep(evutil_socket_t descriptor, short what, void *context) {
    (void)descriptor, (void)what;
    hx_server *server = context;
    hx_connections_sweep(server);
    bool busy = server->unparsed + server->compiling + server->active.count > 0;
    for (const hx_connection *c = server->connections; c; c = c->next) {
        busy |= c->busy;
    }
    if (server->draining && !busy) {
        event_base_loopbreak(server->events);
    } else if (!server->draining) {
        evconnlistener_enable(evhttp_bound_socket_get_listener(server->bound));
    }
}

/* Without descriptors or memory it would spin, so it stops accepting until the next sweep. */
static void on_accept_error(struct evconnlistener *listener, void *context) {
    (void)context;
    evconnlistener_disable(listener);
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

/* Connections past the limit should get their 429, which takes descriptors too. */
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
    evconnlistener_set_error_cb(listener, on_accept_error);
    evhttp_set_bevcb(server->http, hx_connection_accept, server);
    evhttp_set_gencb(server->http, hx_route_request, server);
    evhttp_set_allowed_methods(server->http, UINT16_MAX);
    evhttp_set_default_content_type(server->http, NULL);
    evhttp_set_max_headers_size(server->http, HX_MAX_HEADER_BYTES);
    return server->bound != NULL;
}

static bool start_events(hx_server *server, struct event *events[EVENT_COUNT]) {
    const struct timeval period = {.tv_usec = SWEEP_MICROSECONDS};
    server->wake_loop = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    server->wake_generator = eventfd(0, EFD_CLOEXEC);
    events[WAKE_UP] =
        event_new(server->events, server->wake_loop, EV_READ | EV_PERSIST, on_wake_up, server);
    events[SWEEP] = event_new(server->events, -1, EV_PERSIST, on_sweep, server);
    events[TERMINATE] = evsignal_new(server->events, SIGTERM, on_signal, server);
    events[INTERRUPT] = evsignal_new(server->events, SIGINT, on_signal, server);
    bool good = server->wake_loop >= 0 && server->wake_generator >= 0;
    for (int i = 0; good && i < EVENT_COUNT; i++) {
        good = events[i] && event_add(events[i], i == SWEEP ? &period : NULL) == 0;
    }
    return good;
}

static hx_status start(hx_server *server, resources *r) {
    static void *(*const BODIES[THREADS])(void *) = {parse_small_requests, parse_small_requests,
                                                     parse_large_requests, compile_constraints,
                                                     run_generator};
    HX_TRY(hx_service_open(server->service));
    fit_descriptors(&server->settings);
    mallopt(M_ARENA_MAX, 1); /* so that what one thread has freed serves the others too */
    server->reserve = malloc(HX_RESERVE_BYTES);
    hx_watch_allocations();
    json_object_seed(0); /* before other threads use Jansson */
    bool good = start_http(server) && start_events(server, r->events);
    while (good && r->thread_count < THREADS) {
        good = pthread_create(&r->threads[r->thread_count], NULL, BODIES[r->thread_count],
                              server) == 0;
        r->thread_count += good;
    }
    return good ? HX_OK
                : HX_FAIL(HX_ERROR_MEMORY, "the server could not get memory, files or threads");
}

static void stop(hx_server *server, resources *r) {
    hx_request_queue_close(&server->small_bodies);
    hx_request_queue_close(&server->large_bodies);
    hx_request_queue_close(&server->constraints);
    server->is_stopping = true;
    eventfd_write(server->wake_generator, 1);
    for (int i = 0; i < r->thread_count; i++) {
        pthread_join(r->threads[i], NULL);
    }
    for (int i = 0; i < EVENT_COUNT && r->events[i]; i++) {
        event_free(r->events[i]);
    }
    if (server->http) {
        evhttp_free(server->http);
    }
    hx_http_requests_advance(server); /* frees any that a failed event loop has left */
    if (server->events) {
        event_base_free(server->events);
    }
    close(server->wake_loop);
    close(server->wake_generator);
    hx_service_close(server->service);
    free(server->reserve);
}

hx_status hx_serve(const hx_server_settings *settings, hx_service *service) {
    hx_server server = {
        .settings = *settings,
        .service = service,
        .small_bodies = HX_EMPTY_REQUEST_QUEUE,
        .large_bodies = HX_EMPTY_REQUEST_QUEUE,
        .constraints = HX_EMPTY_REQUEST_QUEUE,
        .parsed = HX_EMPTY_REQUEST_QUEUE,
        .wake_loop = -1,
        .wake_generator = -1,
        .started = time(NULL),
        .active = HX_EMPTY_REQUEST_QUEUE,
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
