/* `hexpert serve`: serves OpenAI's and Anthropic's APIs with a generator that is sized for many
 * requests. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/flag_names.h"
#include "cli/generation.h"
#include "server/server.h"

typedef struct service {
    hx_session session;
    hx_sampling sampling;
    hx_server_settings settings;
    hx_service served;
    const char *template_file;
    int64_t port;
    hx_generator_args sizes;
    int64_t cache_tokens;
    int64_t body_mib;

    hx_chat *chat;
    char chat_error[512];
    char url[128];
} service;

static void parse(service *s, const hx_call *call) {
    hx_server_settings *settings = &s->settings;
    const hx_option options[] = {
        hx_model_option(&s->session, true),
        {"--host", 0, "ADDRESS", "where to listen (default 127.0.0.1)", .text = &settings->host},
        {"--port", 0, "N", "0 takes any free one (default 8080)", .integer = &s->port,
         .max = 65535},
        {"--api-key", 0, "KEY", "what clients must send as their key (or HEXPERT_API_KEY)",
         .text = &settings->api_key},
        {"--cors", 0, "ORIGINS", "the web origins that may use the server, separated by commas",
         .text = &settings->origins},
        {"--name", 0, "NAME", "what the API calls the model (default: from MODEL)",
         .text = &s->served.model_name},
        hx_template_option(&s->template_file),
        {"--parallel", 0, "N", "texts that are generated at once (default 32, if they fit)",
         .integer = &s->sizes.parallel, .min = 1, .max = 1024},
        {"--cache-tokens", 0, "N",
         "size of the cache that requests share (default: by free memory)",
         .integer = &s->cache_tokens, .min = 1, .max = 1 << 30},
        {"--chunk", 0, "N", "prompt tokens in a step while others generate (default 64; GPU 512+)",
         .integer = &s->sizes.chunk, .min = 1, .max = 1 << 16},
        {"--max-body", 0, "MIB", "largest request (default 16)", .integer = &s->body_mib, .min = 1,
         .max = 32},
        {"--max-connections", 0, "N", "most open connections (default 512)",
         .integer = &settings->max_connections, .min = 1, .max = 1 << 14},
        {"--max-queue", 0, "N", "most texts that wait for their turn (default 256)",
         .integer = &s->served.max_queue, .max = 1 << 14},
        {"--idle-timeout", 0, "SECONDS", "to send a whole request, or go on reading (default 60)",
         .integer = &settings->idle_seconds, .min = 1, .max = 86400},
        {"--quiet", .flag = &settings->quiet, .help = "log no line for each request"},
        HX_SAMPLING_OPTIONS(s->sampling),
        HX_DRAFT_OPTIONS(s->session.drafts, "auto"),
        HX_PENALTY_OPTION(s->sampling),
        {0},
    };
    hx_session_parse(&s->session, call, options);
    settings->api_key = settings->api_key ? settings->api_key : getenv("HEXPERT_API_KEY");
    if (settings->api_key && !settings->api_key[0]) {
        hx_usage_error(call, "the API key is empty; give one, or leave the setting out");
    }
    settings->max_body = s->body_mib << 20;
}

/* A path may tell more of this machine than clients should know. */
static const char *public_name(const char *model) {
    const char *name = model;
    for (const char *c = model; *c && c[1]; c++) {
        name = *c == '/' ? c + 1 : name;
    }
    return access(model, F_OK) == 0 ? name : model;
}

static void announce(const void *context) {
    const service *s = context;
    const hx_engine_info *plan = &s->session.plan;
    fprintf(stderr,
            "on %s: up to %" PRId64 " tokens a request and %" PRId64
            " requests at once, in a cache of %" PRId64 " tokens (%" PRId64 " MiB)\n"
            "chat in a browser at %s/\n"
            "listening at %s/v1\n",
            s->session.processor.name, plan->context, s->served.parallel, plan->cache_tokens,
            plan->cache_bytes >> 20, s->url, s->url);
}

/* A model whose own template is missing or unusable can still serve /v1/completions. */
static hx_status open_chat(service *s) {
    const hx_status status = hx_open_chat(&s->session, s->template_file, &s->chat);
    if (status != HX_OK && !s->template_file) {
        snprintf(s->chat_error, sizeof s->chat_error, "%s", hx_error_with_flags());
        fprintf(stderr, "warning: chat requests will be refused: %s\n", s->chat_error);
        return HX_OK;
    }
    return status;
}

static hx_status serve(service *s) {
    hx_server_settings *settings = &s->settings;
    hx_address address;
    HX_TRY(hx_address_resolve(settings->host, s->port, &address));
    if (!address.is_loopback && !settings->api_key) {
        fputs("warning: this --host reaches beyond this machine, and without --api-key anyone "
              "there can use the model\n",
              stderr);
    }
    HX_TRY(hx_session_open(&s->session));
    HX_TRY(open_chat(s));
    HX_TRY(hx_address_listen(&address, &settings->listener, s->url));
    hx_engine_args engine = hx_session_engine_args(&s->session, 0);
    engine.cache_tokens = s->cache_tokens;
    HX_TRY(hx_session_start_generator(&s->session, engine, s->sizes));
    hx_service *served = &s->served;
    served->generator = s->session.generator;
    served->defaults = hx_sampling_request(&s->sampling);
    served->model = s->session.model;
    served->chat = s->chat;
    if (!served->model_name) {
        served->model_name = public_name(s->session.model_name);
    }
    return hx_serve(settings, served);
}

static hx_status run(const hx_call *call) {
    service s = {
        .sampling = HX_MODELS_SAMPLING,
        .settings = {.listener = -1,
                     .host = "127.0.0.1",
                     .max_connections = 512,
                     .idle_seconds = 60,
                     .on_ready = announce,
                     .context = &s},
        .sizes.for_server = true,
        .served = {.chat_error = s.chat_error, .max_queue = 256},
        .port = 8080,
        .body_mib = 16,
    };
    parse(&s, call);
    const hx_status status = serve(&s);
    if (s.settings.listener >= 0) {
        close(s.settings.listener);
    }
    hx_chat_destroy(s.chat);
    hx_session_close(&s.session);
    return status;
}

const hx_command hx_serve_command = {
    .name = "serve",
    .summary = "Serve a model over OpenAI's and Anthropic's HTTP APIs",
    .example = "hexpert serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080",
    .run = run,
};
