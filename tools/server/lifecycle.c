/* The life of a request on the event loop's thread. It goes to a parsing thread and comes back, and
 * perhaps to the compiling one. Then its protocol turns the generator's events into the response.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "server/state.h"

/* Then a stream gets a sign of life, so that nothing on the way gives up. */
enum { QUIET_SECONDS = 10 };

/* Then the event loop gets to its sockets again. */
static const double TURN_SECONDS = 0.005;

static void count_response_bytes(hx_server *server, hx_http_request *request, int64_t bytes) {
    server->response_bytes += bytes - request->response_bytes;
    request->response_bytes = bytes;
}

static void free_request(hx_server *server, hx_http_request *request) {
    count_response_bytes(server, request, 0);
    hx_api_request_free(&request->api);
    hx_free_buffer(request->body);
    free(request);
}

void hx_http_request_begin(hx_connection *connection, struct evhttp_request *http) {
    hx_server *server = connection->server;
    hx_http_request *request = hx_watched_alloc(sizeof *request);
    hx_fault fault = {0};
    if (request) {
        request->api.protocol = connection->route->protocol;
        request->api.service = server->service;
        request->api.out = evbuffer_new();
        request->body = evbuffer_new();
    }
    hx_fault_if_queue_full(&fault, server->service, server->unparsed + 1);
    if (hx_fault_if_out_of_memory(&fault) || fault.status != 0 || !request) {
        if (request) {
            free_request(server, request);
        }
        hx_send_fault(connection, http, &fault);
        return;
    }
    evbuffer_add_buffer(request->body, evhttp_request_get_input_buffer(http));
    request->body_bytes = (int64_t)evbuffer_get_length(request->body);
    request->http = http;
    request->connection = connection;
    connection->request = request;
    server->body_bytes += request->body_bytes;
    server->unparsed++;
    hx_connection_watch(connection);
    request->api.is_large = request->body_bytes > HX_SMALL_REQUEST_BYTES;
    hx_request_queue_push(request->api.is_large ? &server->large_bodies : &server->small_bodies,
                          request);
}

/* Parts the request from its client. hx_http_requests_advance then frees it. */
static void detach(hx_http_request *request) {
    request->http = NULL;
    request->connection->request = NULL;
}

/* libevent frees an unanswered request with its connection, unless it has cut it loose. */
void hx_http_request_abandon(hx_http_request *request) {
    hx_record_response(request->connection, HX_CLIENT_LEFT);
    eventfd_write(request->connection->server->wake_loop, 1);
    if (!evhttp_request_get_connection(request->http)) {
        evhttp_request_free(request->http);
    }
    request->api.abandoned = true;
    detach(request);
}

/* ---- Sending -------------------------------------------------------------------------------- */

/* The connection then counts the bytes, until they are sent. */
static void flush(hx_http_request *request) {
    const int64_t length = (int64_t)evbuffer_get_length(request->api.out);
    if (length > 0) {
        count_response_bytes(request->connection->server, request,
                             hx_max(request->response_bytes - length, 0));
        request->last_write = hx_server_clock();
        evhttp_send_reply_chunk(request->http, request->api.out);
        hx_break_if_out_of_memory(request->connection);
    }
}

void hx_http_request_keep_alive(hx_http_request *request) {
    if (request->is_streaming && hx_server_clock() > request->last_write + QUIET_SECONDS) {
        evbuffer_add_printf(request->api.out, "%s", request->api.protocol->stream.keep_alive);
        flush(request);
    }
}

/* What was written since the last flush may be torn, if memory ran out. Ending the stream may close
 * the connection at once, so that comes last. */
static void end_stream(hx_http_request *request) {
    hx_api_request *api = &request->api;
    struct evhttp_request *http = request->http;
    if (api->fault.status != 0) {
        evbuffer_drain(api->out, evbuffer_get_length(api->out));
        api->protocol->stream.fail(api);
    }
    flush(request);
    hx_record_response(request->connection, api->fault.status ? api->fault.status : 200);
    detach(request);
    evhttp_send_reply_end(http);
}

static void end_response(hx_http_request *request) {
    const hx_fault *fault = &request->api.fault;
    if (fault->status == 500) {
        fprintf(stderr, "hexpert: a request failed: %s\n", fault->message);
    }
    if (request->is_streaming) {
        end_stream(request);
        return;
    }
    if (fault->status != 0) {
        hx_send_fault(request->connection, request->http, fault);
    } else {
        evbuffer_add_buffer(evhttp_request_get_output_buffer(request->http), request->api.out);
        hx_send_body(request->connection, request->http, 200, "application/json");
    }
    detach(request);
}

/* One that alone would take most of the budget will never do better. */
static void check_budget(hx_server *server, hx_http_request *request) {
    const int64_t before = request->response_bytes;
    const int64_t budget = HX_RESPONSE_BUDGET + (request->is_streaming ? HX_STREAM_MARGIN : 0);
    count_response_bytes(server, request, (int64_t)hx_api_request_bytes(&request->api));
    if (request->response_bytes > HX_RESPONSE_BUDGET / 2) {
        hx_fault_set(&request->api.fault, 400, "response_too_large",
                     "the response is over the limit of %d MiB; stream it, or ask for less",
                     HX_RESPONSE_BUDGET / 2 >> 20);
    } else if (request->response_bytes > hx_max(before, HX_FREE_BYTES) &&
               server->response_bytes > budget) {
        hx_fault_set(&request->api.fault, 503, NULL,
                     "the server holds too many large responses; try again soon");
    }
}

static void send_what_is_ready(hx_server *server, hx_http_request *request) {
    hx_api_request *api = &request->api;
    hx_fault_if_out_of_memory(&api->fault);
    check_budget(server, request);
    if (api->fault.status != 0 || api->unfinished == 0) {
        end_response(request);
    } else if (api->form.stream) {
        if (!request->is_streaming) {
            request->is_streaming = true;
            hx_start_stream(request->connection, request->http);
        }
        flush(request);
    }
}

/* ---- Advancing ------------------------------------------------------------------------------ */

static void activate(hx_server *server, hx_http_request *request) {
    request->is_active = true;
    request->last_write = hx_server_clock();
    if (request->http) {
        if (request->api.fault.status == 0 && request->api.unfinished > 0) {
            hx_api_request_begin(&request->api);
        }
        send_what_is_ready(server, request);
    }
    hx_request_queue_push(&server->active, request);
}

/* What a request holds while it waits for its constraint counts as its response. */
static void take_back(hx_server *server, hx_http_request *request) {
    (*(request->is_compiling ? &server->compiling : &server->unparsed))--;
    server->body_bytes -= request->body_bytes;
    request->body_bytes = 0;
    request->is_compiling = request->http && request->api.deferral == HX_DEFERRED_COMPILING;
    if (request->is_compiling) {
        check_budget(server, request);
    }
    if (request->is_compiling && request->api.fault.status == 0) {
        server->compiling++;
        hx_request_queue_push(&server->constraints, request);
    } else {
        activate(server, request);
    }
}

static void count_tokens(hx_server_counts *counts, const hx_api_request *api, int64_t sign) {
    counts->prompt_tokens += sign * api->read_tokens;
    counts->cached_tokens += sign * api->cached_tokens;
    counts->generated_tokens += sign * api->generated_tokens;
}

/* A stream whose client lags takes no events, and so its choices soon pause. */
static bool advance(hx_server *server, hx_http_request *request) {
    hx_server_counts *counts = &server->counts;
    hx_api_request *api = &request->api;
    count_tokens(counts, api, -1);
    const bool had_event =
        !hx_connection_is_congested(request->connection) && hx_api_request_advance(api);
    count_tokens(counts, api, 1);
    if (request->first_token == 0 && api->generated_tokens > 0) {
        request->first_token = hx_server_clock();
        counts->first_tokens++;
        counts->first_token_seconds += request->first_token - request->connection->arrival;
    }
    if (had_event || api->fault.status != 0) {
        send_what_is_ready(server, request);
    }
    return had_event || !request->http;
}

/* The requests take turns, until none has an event. Reading and destroying them gives the generator
 * work, as does a new one. */
void hx_http_requests_advance(hx_server *server) {
    const double deadline = hx_server_clock() + TURN_SECONDS;
    bool has_changed = false;
    for (hx_http_request *request; (request = hx_request_queue_pop(&server->parsed, false));) {
        take_back(server, request);
        has_changed = true;
    }
    for (int64_t idle = 0; idle < server->active.count;) {
        if (hx_server_clock() > deadline) {
            eventfd_write(server->wake_loop, 1);
            has_changed = true;
            break;
        }
        hx_http_request *request = hx_request_queue_pop(&server->active, false);
        const bool is_idle = request->http && !advance(server, request);
        idle = is_idle ? idle + 1 : 0;
        has_changed |= !is_idle;
        if (request->http) {
            hx_request_queue_push(&server->active, request);
        } else {
            free_request(server, request);
        }
    }
    if (has_changed) {
        eventfd_write(server->wake_generator, 1);
    }
}
