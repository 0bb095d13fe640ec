/* The life of a request on the event loop's thread. It goes to the parsing thread and comes back,
 * and then the events of its choices become its response. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "cli/flag_names.h"
#include "server/state.h"

static void free_buffer(struct evbuffer *buffer) {
    if (buffer) {
        evbuffer_free(buffer);
    }
}

static void end_generation(hx_choice *choice) {
    hx_server *server = choice->request->server;
    if (choice->generation) {
        hx_request_destroy(choice->generation);
        choice->generation = NULL;
        server->generations--;
        sem_post(&server->generator_has_work);
    }
}

static void free_request(hx_api_request *request) {
    for (hx_choice *c = request->choices; c && c < request->choices + request->choice_count; c++) {
        end_generation(c);
        free_buffer(c->content);
        free_buffer(c->reasoning);
        free_buffer(c->arguments);
        json_decref(c->tool_calls);
        json_decref(c->logprobs);
    }
    free(request->choices);
    json_decref(request->answer);
    free_buffer(request->body);
    free(request);
}

/* Parts the request from its client. hx_api_requests_advance then frees it. */
static struct evhttp_request *detach(hx_api_request *request) {
    struct evhttp_request *http = request->http;
    request->http = NULL;
    request->connection->request = NULL;
    return http;
}

/* libevent frees an unanswered request with its connection, unless it has cut it loose. */
void hx_api_request_abandon(hx_api_request *request) {
    struct evhttp_request *http = detach(request);
    request->abandoned = true;
    request->server->counts.abandoned++;
    eventfd_write(request->server->wake_up, 1);
    if (!evhttp_request_get_connection(http)) {
        evhttp_request_free(http);
    }
}

static void fail(hx_api_request *request) {
    struct evhttp_request *http = detach(request);
    if (request->streaming) {
        hx_send_event(http, hx_fault_json(&request->fault));
        evhttp_send_reply_end(http);
    } else {
        hx_send_fault(request->server, http, &request->fault);
    }
}

void hx_api_request_begin(hx_connection *connection, struct evhttp_request *http,
                          hx_route_kind route) {
    hx_server *server = connection->server;
    hx_fault fault = {0};
    hx_fault_if_queue_full(&fault, server, server->unparsed + 1);
    hx_api_request *request = calloc(1, sizeof *request);
    struct evbuffer *body = evbuffer_new();
    if (fault.status != 0 || !request || !body) {
        free(request);
        free_buffer(body);
        hx_fault_set(&fault, 503, NULL, "the server is out of memory");
        hx_send_fault(server, http, &fault);
        return;
    }
    evbuffer_add_buffer(body, evhttp_request_get_input_buffer(http));
    request->server = server;
    request->route = route;
    request->http = http;
    request->connection = connection;
    request->arrival = hx_server_clock();
    request->body = body;
    connection->request = request;
    server->unparsed++;
    hx_connection_watch(connection);
    hx_request_queue_push(&server->to_parser, request);
}

static void begin_response(hx_api_request *request) {
    if (request->fault.status != 0) {
        fail(request);
    } else if (request->route == HX_ROUTE_TOKENIZE) {
        hx_send_json(request->server, detach(request), 200, json_incref(request->answer));
    } else {
        request->unfinished = request->choice_count;
        hx_response_begin(request);
    }
}

/* ---- Events --------------------------------------------------------------------------------- */

static void on_token(hx_choice *choice, const hx_event *event) {
    hx_api_request *request = choice->request;
    hx_server_counts *counts = &request->server->counts;
    if (choice->generated++ == 0 && choice->index % request->choices_per_prompt == 0) {
        request->cached_tokens += event->cached_tokens;
        counts->prompt_tokens += choice->prompt_tokens;
        counts->cached_tokens += event->cached_tokens;
        counts->first_tokens++;
        counts->first_token_seconds += hx_server_clock() - request->arrival;
    }
    counts->generated_tokens++;
    if (event->logprobs) {
        hx_response_add_logprobs(choice, event->logprobs);
    }
}

static void on_done(hx_choice *choice, hx_finish finish) {
    hx_api_request *request = choice->request;
    choice->finish_reason = finish == HX_FINISH_STOP         ? "stop"
                            : finish == HX_FINISH_TOOL_CALLS ? "tool_calls"
                                                             : "length";
    end_generation(choice);
    hx_response_finish_choice(choice);
    if (--request->unfinished == 0) {
        hx_response_end(request, detach(request));
    }
}

/* Gives whether there may be another. */
static bool handle_event(hx_choice *choice) {
    hx_api_request *request = choice->request;
    hx_event event = {.size = sizeof event};
    if (hx_request_next(choice->generation, &event) != HX_OK) {
        hx_fault_set(&request->fault, 500, NULL, "%s", hx_error_with_flags());
        fprintf(stderr, "hexpert: a request failed: %s\n", request->fault.message);
        fail(request);
    } else if (event.kind == HX_EVENT_TOKEN) {
        on_token(choice, &event);
    } else if (event.kind == HX_EVENT_TEXT) {
        hx_response_add(choice, event.piece, event.text, event.length);
    } else if (event.kind == HX_EVENT_DONE) {
        on_done(choice, event.finish);
    }
    return event.kind != HX_EVENT_NONE;
}

void hx_api_requests_advance(hx_server *server) {
    for (hx_api_request *request; (request = hx_request_queue_pop(&server->to_loop, false));) {
        server->unparsed--;
        request->next = server->generating;
        server->generating = request;
        if (request->http) {
            begin_response(request);
        }
    }
    for (hx_api_request **link = &server->generating, *request; (request = *link);) {
        for (int64_t i = 0; i < request->choice_count; i++) {
            while (request->http && request->choices[i].generation &&
                   handle_event(&request->choices[i])) {
            }
        }
        if (request->http) {
            link = &request->next;
        } else {
            *link = request->next;
            free_request(request);
        }
    }
}
