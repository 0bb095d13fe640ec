/* The life of an order on the event loop's thread. It lasts until it has been answered or
 * abandoned, and the other threads have given back all of it. */
#include <inttypes.h>
#include <stdlib.h>

#include "server/state.h"

static void free_buffer(struct evbuffer *buffer) {
    if (buffer) {
        evbuffer_free(buffer);
    }
}

static void free_order(hx_order *order) {
    for (hx_choice *c = order->choices; c && c < order->choices + order->choice_count; c++) {
        free(c->job.tokens);
        free(c->logits);
        hx_reply_destroy(c->reply);
        free_buffer(c->content);
        free_buffer(c->reasoning);
        free_buffer(c->arguments);
        json_decref(c->tool_calls);
        json_decref(c->logprobs);
    }
    free(order->choices);
    free(order->biases);
    hx_prompt_destroy(order->prompt);
    json_decref(order->answer);
    free_buffer(order->body);
    order->server->orders--;
    free(order);
}

/* Parts the order from its client, and stops what is still being generated for it. */
static struct evhttp_request *detach(hx_order *order) {
    struct evhttp_request *request = order->request;
    order->request = NULL;
    order->connection->order = NULL;
    order->abandoned = true;
    for (int64_t i = 0; order->away > 0 && i < order->choice_count; i++) {
        order->choices[i].job.cancelled = true;
    }
    return request;
}

/* libevent frees an unanswered request with its connection, unless it has cut it loose. */
void hx_order_abandon(hx_order *order) {
    struct evhttp_request *request = detach(order);
    order->server->counts.abandoned++;
    if (!evhttp_request_get_connection(request)) {
        evhttp_request_free(request);
    }
}

static void fail(hx_order *order) {
    struct evhttp_request *request = detach(order);
    if (order->streaming) {
        hx_send_event(request, hx_fault_json(&order->fault));
        evhttp_send_reply_end(request);
    } else {
        hx_send_fault(order->server, request, &order->fault);
    }
}

static void check_queue(const hx_server *server, int64_t present, int64_t added, hx_fault *fault) {
    const hx_server_settings *settings = &server->settings;
    if (present + added > settings->parallel + settings->max_queue) {
        hx_fault_set(fault, 429, "queue_full",
                     "the queue is at its limit of %" PRId64
                     " texts, which --max-queue sets; try again soon",
                     settings->max_queue);
    }
}

void hx_order_begin(hx_connection *connection, struct evhttp_request *request,
                    hx_route_kind route) {
    hx_server *server = connection->server;
    hx_fault fault = {0};
    check_queue(server, server->unread, 1, &fault);
    hx_order *order = calloc(1, sizeof *order);
    struct evbuffer *body = evbuffer_new();
    if (fault.status != 0 || !order || !body) {
        free(order);
        free_buffer(body);
        hx_fault_set(&fault, 503, NULL, "the server is out of memory");
        hx_send_fault(server, request, &fault);
        return;
    }
    evbuffer_add_buffer(body, evhttp_request_get_input_buffer(request));
    order->letter.kind = HX_LETTER_ORDER;
    order->server = server;
    order->route = route;
    order->request = request;
    order->connection = connection;
    order->arrival = hx_server_clock();
    order->body = body;
    connection->order = order;
    server->orders++;
    server->unread++;
    hx_connection_watch(connection);
    hx_mailbox_post_one(&server->to_reader, &order->letter);
}

static void start_choices(hx_order *order) {
    hx_bundle bundle = {0};
    hx_response_begin(order);
    order->unfinished = order->away = order->choice_count;
    order->server->jobs += order->choice_count;
    for (int64_t i = 0; i < order->choice_count; i++) {
        hx_bundle_add(&bundle, &order->choices[i].letter);
    }
    hx_mailbox_post(&order->server->to_scheduler, &bundle);
}

static void on_read(hx_order *order) {
    hx_server *server = order->server;
    server->unread--;
    check_queue(server, server->jobs, order->choice_count, &order->fault);
    if (order->request && order->fault.status != 0) {
        fail(order);
    } else if (order->request && order->route == HX_ROUTE_TOKENIZE) {
        hx_send_json(server, detach(order), 200, json_incref(order->answer));
    } else if (order->request) {
        start_choices(order);
        return;
    }
    free_order(order);
}

/* Passes on the pieces that the last call on the choice's reply, which gave `status`, made. */
static void pass_on(hx_choice *choice, hx_status status, bool is_cut_off) {
    hx_order *order = choice->order;
    if (status != HX_OK) {
        hx_fault_set(&order->fault, 500, NULL, "%s", hx_last_error());
        fail(order);
        return;
    }
    const char *text = NULL;
    size_t length = 0;
    hx_piece kind = HX_PIECE_NONE;
    while ((kind = hx_reply_next(choice->reply, &text, &length)) && kind != HX_PIECE_END) {
        hx_response_add(choice, kind, text, length);
    }
    if (kind == HX_PIECE_END || is_cut_off) {
        choice->finish_reason = kind != HX_PIECE_END ? "length"
                                : choice->calls      ? "tool_calls"
                                                     : "stop";
        choice->job.cancelled = true;
        hx_response_finish_choice(choice);
        if (--order->unfinished == 0) {
            hx_response_end(order, detach(order));
        }
    }
}

static void on_token(const hx_token_letter *token) {
    hx_choice *choice = token->choice;
    hx_order *order = choice->order;
    hx_server_counts *counts = &order->server->counts;
    if (!order->request || choice->finish_reason) {
        return;
    }
    if (choice->generated++ == 0 && choice->index % order->choices_per_prompt == 0) {
        order->cached_tokens += token->cached;
        counts->prompt_tokens += choice->job.prompt_length;
        counts->cached_tokens += token->cached;
        counts->first_tokens++;
        counts->first_token_seconds += hx_server_clock() - order->arrival;
    }
    counts->generated_tokens++;
    if (order->top_logprobs >= 0) {
        hx_response_add_logprobs(choice, token);
    }
    const int32_t id = token->chosen.token;
    if (!order->ignores_end || !hx_token_is_end(order->server->settings.model, id)) {
        pass_on(choice, hx_reply_add(choice->reply, id), false);
    }
}

static void on_done(hx_choice *choice) {
    hx_order *order = choice->order;
    if (order->request && !choice->finish_reason && choice->error[0]) {
        hx_fault_set(&order->fault, 500, NULL, "%s", choice->error);
        fail(order);
    } else if (order->request && !choice->finish_reason) {
        pass_on(choice, hx_reply_cut_off(choice->reply), true);
    }
    order->server->jobs--;
    if (--order->away == 0) {
        free_order(order);
    }
}

void hx_order_deliver(hx_letter *letter) {
    if (letter->kind == HX_LETTER_ORDER) {
        on_read((hx_order *)letter);
    } else if (letter->kind == HX_LETTER_CHOICE) {
        on_done((hx_choice *)letter);
    } else {
        on_token((hx_token_letter *)letter);
        free(letter);
    }
}
