/* Who may ask, and what each path leads to. The routes that need no model are answered here. */
#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "server/state.h"

/* ---- Plain routes --------------------------------------------------------------------------- */

static void send_health(hx_server *server, struct evhttp_request *request) {
    hx_send_json(server, request, 200, json_pack("{s:s}", "status", "ok"));
}

static json_t *model_json(const hx_server *server) {
    return json_pack("{s:o, s:s, s:I, s:s, s:I}", "id", hx_json_lossy(server->settings.model_name),
                     "object", "model", "created", (json_int_t)server->started, "owned_by",
                     "hexpert", "max_model_len", (json_int_t)server->plan.context);
}

static void send_model(hx_server *server, struct evhttp_request *request) {
    hx_send_json(server, request, 200, model_json(server));
}

static void send_models(hx_server *server, struct evhttp_request *request) {
    hx_send_json(server, request, 200,
                 json_pack("{s:s, s:[o]}", "object", "list", "data", model_json(server)));
}

static void add_heading(struct evbuffer *out, const char *name, const char *type,
                        const char *help) {
    evbuffer_add_printf(out, "# HELP hexpert_%s %s\n# TYPE hexpert_%s %s\n", name, help, name,
                        type);
}

static void send_metrics(hx_server *server, struct evhttp_request *request) {
    hx_generator_info progress = {.size = sizeof progress};
    hx_generator_describe(server->settings.generator, &progress);
    const hx_server_counts *counts = &server->counts;
    const struct {
        const char *name;
        int64_t value;
        const char *help;
    } metrics[] = {
        {"connections", server->connection_count, "Open connections."},
        {"requests_running", progress.running, "Texts in the batch."},
        {"requests_waiting", progress.waiting, "Texts in the queue."},
        {"cache_tokens", server->plan.cache_tokens, "Size of the cache."},
        {"cache_free_tokens", progress.cache_room,
         "Room that neither a request nor the prefix cache holds."},
        {"requests_cancelled_total", counts->abandoned, "Requests whose client left."},
        {"prompt_tokens_total", counts->prompt_tokens, "Tokens of prompts that were read."},
        {"cached_tokens_total", counts->cached_tokens, "Those that the prefix cache gave."},
        {"generated_tokens_total", counts->generated_tokens, "Tokens of replies."},
        {"processed_tokens_total", progress.fed_tokens, "Tokens that the model was run on."},
        {"steps_total", progress.steps, "Runs of the model."},
        {"preemptions_total", progress.preemptions, "Texts put back in the queue for room."},
    };
    struct evbuffer *out = evhttp_request_get_output_buffer(request);
    for (size_t i = 0; i < HX_COUNT_OF(metrics); i++) {
        const char *name = metrics[i].name;
        add_heading(out, name, strstr(name, "_total") ? "counter" : "gauge", metrics[i].help);
        evbuffer_add_printf(out, "hexpert_%s %" PRId64 "\n", name, metrics[i].value);
    }
    add_heading(out, "responses_total", "counter", "Responses, by their class of status.");
    for (int digit = 2; digit <= 5; digit += digit == 2 ? 2 : 1) {
        evbuffer_add_printf(out, "hexpert_responses_total{status=\"%dxx\"} %" PRId64 "\n", digit,
                            counts->responses[digit]);
    }
    add_heading(out, "first_token_seconds", "summary", "Time from a request to its first token.");
    evbuffer_add_printf(out, "hexpert_first_token_seconds_sum %.6f\n", counts->first_token_seconds);
    evbuffer_add_printf(out, "hexpert_first_token_seconds_count %" PRId64 "\n",
                        counts->first_tokens);
    hx_send_body(server, request, 200, "text/plain; version=0.0.4");
}

/* A route is either a GET that `send` answers, or a POST that needs the model. */
typedef struct route {
    const char *path; /* one that ends with a slash takes anything after it */
    void (*send)(hx_server *server, struct evhttp_request *request);
    hx_route_kind kind;
} route;

static const route ROUTES[] = {
    {"/v1/chat/completions", .kind = HX_ROUTE_CHAT},
    {"/v1/completions", .kind = HX_ROUTE_TEXT},
    {"/tokenize", .kind = HX_ROUTE_TOKENIZE},
    {"/v1/models", .send = send_models},
    {"/v1/models/", .send = send_model},
    {"/health", .send = send_health},
    {"/metrics", .send = send_metrics},
};

static const route *find_route(const char *path) {
    for (size_t i = 0; i < HX_COUNT_OF(ROUTES); i++) {
        const size_t length = strlen(ROUTES[i].path);
        if (strncmp(path, ROUTES[i].path, length) == 0 &&
            (!path[length] || path[length - 1] == '/')) {
            return &ROUTES[i];
        }
    }
    return NULL;
}

/* ---- Access --------------------------------------------------------------------------------- */

static const char *header(struct evhttp_request *request, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

static void add_header(struct evhttp_request *request, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(request), name, value);
}

static bool is_listed(const char *list, const char *origin) {
    while (list && *list) {
        const size_t length = strcspn(list, ", ");
        if ((length == 1 && *list == '*') ||
            (length > 0 && length == strlen(origin) && strncasecmp(list, origin, length) == 0)) {
            return true;
        }
        list += length + (list[length] != '\0');
    }
    return false;
}

/* The time that it takes tells nothing of the key's bytes. */
static bool has_key(struct evhttp_request *request, const char *key) {
    static const char SCHEME[] = "Bearer ";
    const char *given = header(request, "Authorization");
    if (!given || strncasecmp(given, SCHEME, strlen(SCHEME)) != 0) {
        return false;
    }
    given += strlen(SCHEME);
    const size_t length = strlen(key);
    size_t difference = length ^ strlen(given);
    for (size_t i = 0; given[i]; i++) {
        difference |= (unsigned char)(given[i] ^ key[i % length]);
    }
    return difference == 0;
}

/* A page can send a plain POST without asking first, so other origins are refused outright, and
 * not just denied the headers. */
static void check_origin(const hx_server *server, struct evhttp_request *request, hx_fault *fault) {
    const char *origin = header(request, "Origin");
    add_header(request, "Vary", "Origin");
    if (origin && is_listed(server->settings.origins, origin)) {
        add_header(request, "Access-Control-Allow-Origin", origin);
    } else if (origin) {
        hx_fault_set(fault, 403, "origin_not_allowed",
                     "pages from %.200s may not use this server; name them with --cors", origin);
    }
}

static void check_request(const hx_server *server, struct evhttp_request *request, const route *r,
                          hx_fault *fault) {
    const hx_server_settings *settings = &server->settings;
    const int methods = r && r->send ? EVHTTP_REQ_GET | EVHTTP_REQ_HEAD : EVHTTP_REQ_POST;
    if (settings->api_key && !(r && r->send == send_health) &&
        !has_key(request, settings->api_key)) {
        add_header(request, "WWW-Authenticate", "Bearer");
        hx_fault_set(fault, 401, "invalid_api_key",
                     "the API key is wrong or missing; send it as `Authorization: Bearer KEY`");
    } else if (!r) {
        hx_fault_set(fault, 404, "unknown_url", "there is nothing at %.200s; the API is under /v1",
                     evhttp_request_get_uri(request));
    } else if (!((int)evhttp_request_get_command(request) & methods)) {
        add_header(request, "Allow", r->send ? "GET, HEAD" : "POST");
        hx_fault_set(fault, 405, NULL, "%s takes only %s", r->path, r->send ? "GET" : "POST");
    } else if ((int64_t)evbuffer_get_length(evhttp_request_get_input_buffer(request)) >
               settings->max_body) {
        hx_fault_set(fault, 413, "request_too_large",
                     "the body is over the limit of %" PRId64 " MiB, which --max-body sets",
                     settings->max_body >> 20);
    } else if (server->draining) {
        hx_fault_set(fault, 503, NULL, "the server is shutting down");
    }
}

static void send_preflight(hx_server *server, struct evhttp_request *request) {
    const char *asked = header(request, "Access-Control-Request-Headers");
    add_header(request, "Access-Control-Allow-Methods", "GET, POST");
    add_header(request, "Access-Control-Allow-Headers", asked ? asked : "Authorization");
    add_header(request, "Access-Control-Max-Age", "600");
    hx_send_body(server, request, 204, NULL);
}

void hx_route_request(struct evhttp_request *request, void *context) {
    hx_server *server = context;
    hx_connection *connection = hx_connection_begin_request(server, request);
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const route *r = path ? find_route(path) : NULL;
    const bool is_preflight = evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS;
    hx_fault fault = {0};
    check_origin(server, request, &fault);
    if (!connection || connection->is_surplus) {
        add_header(request, "Connection", "close");
        hx_fault_set(&fault, 429, "too_many_connections",
                     "the server is at its limit of %" PRId64
                     " connections, which --max-connections sets",
                     server->settings.max_connections);
    } else if (!is_preflight) {
        check_request(server, request, r, &fault);
    }
    if (fault.status != 0) {
        hx_send_fault(server, request, &fault);
    } else if (is_preflight || !r) {
        send_preflight(server, request);
    } else if (r->send) {
        r->send(server, request);
    } else {
        hx_api_request_begin(connection, request, r->kind);
    }
}
