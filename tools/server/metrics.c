/* /metrics, for Prometheus. */
#include <inttypes.h>
#include <string.h>

#include "generate/generator.h"
#include "server/state.h"

static void add_heading(struct evbuffer *out, const char *name, const char *type,
                        const char *help) {
    evbuffer_add_printf(out, "# HELP hexpert_%s %s\n# TYPE hexpert_%s %s\n", name, help, name,
                        type);
}

void hx_send_metrics(hx_connection *connection, struct evhttp_request *http) {
    const hx_server *server = connection->server;
    hx_generator_info progress = {.size = sizeof progress};
    hx_generator_describe(server->service->generator, &progress);
    const hx_grammar_cache *grammars = &server->service->generator->grammars;
    const hx_server_counts *counts = &server->counts;
    const struct {
        const char *name;
        int64_t value;
        const char *help;
    } metrics[] = {
        {"connections", server->connection_count, "Open connections."},
        {"requests_running", progress.running, "Texts in the batch."},
        {"requests_waiting", progress.waiting, "Texts in the queue."},
        {"requests_compiling", server->compiling, "Requests that wait for a costly constraint."},
        {"cache_tokens", progress.engine->cache_tokens, "Size of the cache."},
        {"cache_free_tokens", progress.cache_room,
         "Room that neither a request nor the prefix cache holds."},
        {"body_bytes", server->body_bytes, "Held of requests that are arriving or being parsed."},
        {"response_bytes", server->response_bytes, "Held of responses that are not yet sent."},
        {"constraint_bytes", grammars->live_bytes, "Held of constraints, cached or in use."},
        {"compilations_total", grammars->compilations, "Constraints that were not in the cache."},
        {"requests_cancelled_total", counts->abandoned, "Requests whose client left."},
        {"prompt_tokens_total", counts->prompt_tokens, "Tokens of prompts that were read."},
        {"cached_tokens_total", counts->cached_tokens, "Those that the prefix cache gave."},
        {"generated_tokens_total", counts->generated_tokens, "Tokens of replies."},
        {"processed_tokens_total", progress.fed_tokens, "Tokens that the model read and kept."},
        {"drafted_tokens_total", progress.drafted_tokens, "Tokens that were guessed ahead."},
        {"accepted_tokens_total", progress.accepted_tokens, "Those guesses that held."},
        {"steps_total", progress.steps, "Runs of the model."},
        {"preemptions_total", progress.preemptions, "Texts put back in the queue for room."},
    };
    struct evbuffer *out = evhttp_request_get_output_buffer(http);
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
    hx_send_body(connection, http, 200, "text/plain; version=0.0.4");
}
