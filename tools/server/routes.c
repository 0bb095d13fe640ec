/* What each path leads to. The routes that need no model are answered here. */
#include <string.h>

#include "server/state.h"

static void send_health(hx_connection *connection, struct evhttp_request *http) {
    hx_send_json(connection, http, json_pack("{s:s}", "status", "ok"));
}

static json_t *model_json(const hx_server *server) {
    return json_pack("{s:o, s:s, s:I, s:s, s:I}", "id", hx_json_string(server->service->model_name),
                     "object", "model", "created", (json_int_t)server->started, "owned_by",
                     "hexpert", "max_model_len", (json_int_t)server->service->context);
}

static void send_model(hx_connection *connection, struct evhttp_request *http) {
    hx_send_json(connection, http, model_json(connection->server));
}

static void send_models(hx_connection *connection, struct evhttp_request *http) {
    hx_send_json(
        connection, http,
        json_pack("{s:s, s:[o]}", "object", "list", "data", model_json(connection->server)));
}

static const hx_http_route ROUTES[] = {
    {"/v1/chat/completions", .protocol = &hx_chat_protocol},
    {"/v1/completions", .protocol = &hx_text_protocol},
    {"/v1/responses", .protocol = &hx_responses_protocol},
    {"/v1/messages", .protocol = &hx_messages_protocol},
    {"/v1/messages/count_tokens", .protocol = &hx_count_tokens_protocol},
    {"/v1/embeddings", .protocol = &hx_embeddings_protocol},
    {"/tokenize", .protocol = &hx_tokenize_protocol},
    {"/detokenize", .protocol = &hx_detokenize_protocol},
    {"/v1/models", .send = send_models},
    {"/v1/models/", .send = send_model},
    {"/health", .send = send_health, .is_public = true},
    {"/metrics", .send = hx_send_metrics},
};

static const hx_http_route PAGE = {"/", .send = hx_send_page, .is_public = true};

static bool takes_a_name(const hx_http_route *route) {
    return route->path[strlen(route->path) - 1] == '/';
}

const hx_http_route *hx_find_route(const char *path) {
    for (const hx_http_route *route = ROUTES; path && route < ROUTES + HX_COUNT_OF(ROUTES);
         route++) {
        if (strncmp(path, route->path, strlen(route->path) + !takes_a_name(route)) == 0) {
            return route;
        }
    }
    return NULL;
}

static void refuse_unknown(struct evhttp_request *http, hx_fault *fault) {
    char known[512] = "";
    char *end = known;
    for (const hx_http_route *route = ROUTES; route < ROUTES + HX_COUNT_OF(ROUTES); route++) {
        end = stpcpy(stpcpy(stpcpy(end, route > ROUTES ? ", " : ""), route->path),
                     takes_a_name(route) ? "NAME" : "");
    }
    hx_fault_set(fault, 404, "unknown_url",
                 "there is nothing at %.200s; the routes are %s, and / in a browser",
                 evhttp_request_get_uri(http), known);
}

static void check_request(const hx_connection *connection, struct evhttp_request *http,
                          hx_fault *fault) {
    const hx_http_route *route = connection->route;
    const int methods = route && route->send ? EVHTTP_REQ_GET | EVHTTP_REQ_HEAD : EVHTTP_REQ_POST;
    if (!route) {
        refuse_unknown(http, fault);
    } else if (route == &PAGE) {
        hx_check_page_host(connection->server, evhttp_request_get_input_headers(http), fault);
    } else if (!((int)evhttp_request_get_command(http) & methods)) {
        evhttp_add_header(evhttp_request_get_output_headers(http), "Allow",
                          route->send ? "GET, HEAD" : "POST");
        hx_fault_set(fault, 405, NULL, "%s takes only %s", route->path,
                     route->send ? "GET" : "POST");
    }
    hx_check_body_size(connection->server,
                       (int64_t)evbuffer_get_length(evhttp_request_get_input_buffer(http)), fault);
    if (connection->server->draining) {
        hx_fault_set(fault, 503, NULL, "the server is shutting down");
    }
}

static void send_preflight(hx_connection *connection, struct evhttp_request *http) {
    struct evkeyvalq *reply = evhttp_request_get_output_headers(http);
    const char *asked = evhttp_find_header(evhttp_request_get_input_headers(http),
                                           "Access-Control-Request-Headers");
    evhttp_add_header(reply, "Access-Control-Allow-Methods", "GET, POST");
    evhttp_add_header(reply, "Access-Control-Allow-Headers", asked ? asked : "Authorization");
    evhttp_add_header(reply, "Access-Control-Max-Age", "600");
    hx_send_body(connection, http, 204, NULL);
}

void hx_route_request(struct evhttp_request *http, void *server) {
    hx_connection *connection = hx_connection_begin_request(server, http);
    if (!connection) { /* there was no memory for one */
        evhttp_send_error(http, HTTP_SERVUNAVAIL, NULL);
        return;
    }
    const hx_http_route *route = connection->route =
        hx_asks_for_page(http)
            ? &PAGE
            : hx_find_route(evhttp_uri_get_path(evhttp_request_get_evhttp_uri(http)));
    const bool is_preflight = evhttp_request_get_command(http) == EVHTTP_REQ_OPTIONS;
    hx_fault fault = {0};
    hx_check_access(connection, evhttp_request_get_input_headers(http),
                    is_preflight || (route && route->is_public),
                    evhttp_request_get_output_headers(http), &fault);
    if (!is_preflight) {
        check_request(connection, http, &fault);
    }
    if (fault.status != 0) {
        hx_send_fault(connection, http, &fault);
    } else if (is_preflight || !route) {
        send_preflight(connection, http);
    } else if (route->send) {
        route->send(connection, http);
    } else {
        hx_http_request_begin(connection, http);
    }
}
