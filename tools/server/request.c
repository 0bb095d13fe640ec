/* From the body of a request to the generator's requests for its choices. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "server/fields.h"

enum { MAX_BIAS = 100, MAX_BIASES = 1024 };

typedef struct reading {
    hx_api_request *request;
    hx_fields fields;
    const char *body;
    size_t length;

    hx_prompt *prompt;
    hx_request_args args; /* which point at the rest */
    double temperature, top_p, min_p, repetition_penalty;
    int64_t top_k;
    uint64_t seed;
    int64_t max_tokens;
    const char *stops[HX_MAX_STOPS];
    hx_token_bias biases[MAX_BIASES];
} reading;

static const hx_model *model_of(const reading *r) {
    return r->request->server->settings.model;
}

static bool is_sound(const reading *r) {
    return r->request->fault.status == 0;
}

static bool succeeds(const reading *r, hx_status status) {
    if (status != HX_OK) {
        hx_fault_set(&r->request->fault, status == HX_ERROR_MEMORY ? 503 : 400, NULL, "%s",
                     hx_last_error());
    }
    return status == HX_OK;
}

static bool has_memory(const reading *r, bool has) {
    return succeeds(r, has ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "the server is out of memory"));
}

/* ---- Settings ------------------------------------------------------------------------------- */

static void read_stops(reading *r) {
    const json_t *given = hx_field_value(&r->fields, "stop");
    const size_t count = json_is_array(given) ? json_array_size(given) : given != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
        const char *text = json_string_value(stop);
        if (!text || count > HX_MAX_STOPS || strlen(text) != json_string_length(stop) ||
            strlen(text) > HX_MAX_STOP_BYTES) {
            hx_fault_set(r->fields.fault, 400, "invalid_value",
                         "`stop` must be up to %d strings, each of up to %d bytes", HX_MAX_STOPS,
                         HX_MAX_STOP_BYTES);
        } else if (text[0]) {
            r->stops[r->args.stop_count++] = text;
        }
    }
}

/* As at OpenAI, the lowest bias bans a token. */
static void read_biases(reading *r) {
    json_t *given = hx_field_value(&r->fields, "logit_bias");
    const int64_t vocabulary = r->request->server->shape.vocabulary;
    const size_t count = json_object_size(given);
    bool valid = !given || (json_is_object(given) && count <= MAX_BIASES);
    for (void *at = json_object_iter(given); valid && at; at = json_object_iter_next(given, at)) {
        const char *key = json_object_iter_key(at);
        const double bias = json_number_value(json_object_iter_value(at));
        char *end = NULL;
        const long long token = strtoll(key, &end, 10);
        valid = end != key && !*end && token >= 0 && token < vocabulary &&
                json_is_number(json_object_iter_value(at)) && fabs(bias) <= MAX_BIAS;
        r->biases[r->args.bias_count++] = (hx_token_bias){
            (int32_t)token, bias <= -MAX_BIAS ? -INFINITY : (float)fmin(bias, MAX_BIAS)};
    }
    if (!valid) {
        hx_fault_set(r->fields.fault, 400, "invalid_value",
                     "`logit_bias` must map up to %d token ids below %" PRId64
                     " to numbers from -100 to 100",
                     MAX_BIASES, vocabulary);
    }
}

/* Points `*setting` at `value` if the request gives one. */
static void read_number(const hx_fields *f, const char *name, double low, double high,
                        double *value, const double **setting) {
    *value = hx_field_number(f, name, low, high, low);
    *setting = hx_field_value(f, name) ? value : *setting;
}

static void read_sampling(reading *r) {
    const hx_fields *f = &r->fields;
    hx_request_args *args = &r->args;
    read_number(f, "temperature", 0, 2, &r->temperature, &args->temperature);
    r->top_k = hx_max(hx_field_integer(f, "top_k", -1, INT32_MAX, 0), 0);
    args->top_k = hx_field_value(f, "top_k") ? &r->top_k : args->top_k;
    read_number(f, "top_p", 0, 1, &r->top_p, &args->top_p);
    read_number(f, "min_p", 0, 1, &r->min_p, &args->min_p);
    args->presence_penalty = hx_field_number(f, "presence_penalty", -2, 2, 0);
    args->frequency_penalty = hx_field_number(f, "frequency_penalty", -2, 2, 0);
    read_number(f, "repetition_penalty", 0.01, 10, &r->repetition_penalty,
                &args->repetition_penalty);
    r->seed = (uint64_t)hx_field_integer(f, "seed", INT64_MIN, INT64_MAX, 0);
    read_biases(r);
}

/* How many of the likeliest tokens to report, or -1 for no log-probabilities at all. */
static int64_t read_logprobs(const hx_fields *f, bool is_chat) {
    if (!is_chat && !json_is_boolean(hx_field_value(f, "logprobs"))) {
        return hx_field_integer(f, "logprobs", 0, HX_MAX_TOP_LOGPROBS, -1);
    }
    const int64_t top = hx_field_integer(f, "top_logprobs", 0, HX_MAX_TOP_LOGPROBS, 0);
    const bool wanted = hx_field_flag(f, "logprobs", false);
    if (top > 0 && !wanted) {
        hx_fault_set(f->fault, 400, "invalid_value", "`top_logprobs` needs `logprobs` to be true");
    }
    return wanted ? top : -1;
}

static void read_settings(reading *r) {
    const hx_fields *f = &r->fields;
    hx_api_request *request = r->request;
    const bool is_chat = request->route == HX_ROUTE_CHAT;
    r->args = request->server->settings.defaults;
    r->args.stops = r->stops;
    r->args.biases = r->biases;
    hx_fields_refuse_unsupported(f, is_chat);
    read_sampling(r);
    read_stops(r);
    r->args.ignore_end = hx_field_flag(f, "ignore_eos", false);
    request->stream = hx_field_flag(f, "stream", false);
    request->stream_usage = hx_field_flag(
        &(hx_fields){hx_field_value(f, "stream_options"), f->fault}, "include_usage", false);
    request->choices_per_prompt = hx_field_integer(f, "n", 1, HX_MAX_CHOICES, 1);
    request->top_logprobs = read_logprobs(f, is_chat);
    r->args.logprobs = request->top_logprobs >= 0;
    r->args.top_logprobs = hx_max(request->top_logprobs, 0);
    /* OpenAI's default for /v1/completions is 16. Some clients send -1 for no limit. */
    r->max_tokens = hx_field_integer(f, "max_tokens", -1, INT32_MAX, is_chat ? -1 : 16);
    r->max_tokens = hx_field_integer(f, "max_completion_tokens", 1, INT32_MAX, r->max_tokens);
    if (r->max_tokens == 0) {
        hx_fault_set(f->fault, 400, "invalid_value", "`max_tokens` must be at least 1");
    }
}

/* ---- Choices -------------------------------------------------------------------------------- */

static void submit_choice(reading *r, hx_choice *choice, const hx_prompt_info *prompt) {
    hx_server *server = r->request->server;
    const int64_t room = server->plan.context - prompt->count;
    /* An odd multiplier, so that a later choice repeats none of a neighbouring seed's. */
    const uint64_t seed =
        r->seed + (uint64_t)(choice->index % r->request->choices_per_prompt) * 0x9e3779b97f4a7c15;
    hx_request_args args = r->args;
    args.prompt = r->prompt;
    args.tokens = r->prompt ? NULL : prompt->tokens;
    args.count = prompt->count;
    args.max_tokens = r->max_tokens < 0 ? room : hx_min(r->max_tokens, room);
    args.seed = hx_field_value(&r->fields, "seed") ? &seed : NULL;
    choice->prompt_tokens = prompt->count;
    choice->content = evbuffer_new();
    choice->reasoning = evbuffer_new();
    choice->arguments = evbuffer_new();
    choice->tool_calls = json_array();
    if (has_memory(r, choice->content && choice->reasoning && choice->arguments &&
                          choice->tool_calls) &&
        succeeds(r, hx_request_submit(server->settings.generator, &args, &choice->generation))) {
        server->generations++;
    }
}

static void add_choices(reading *r, const hx_prompt_info *prompt, const char *field) {
    hx_api_request *request = r->request;
    const int64_t context = request->server->plan.context;
    if (prompt->count >= context) {
        hx_fault_set(&request->fault, 400, "context_length_exceeded",
                     "`%s` has %" PRId64
                     " tokens, and this model's maximum context length is %" PRId64
                     " tokens with the reply; shorten it, or serve with a larger --ctx",
                     field, prompt->count, context);
    } else if (prompt->count == 0) {
        hx_fault_set(&request->fault, 400, "invalid_value", "`%s` is empty", field);
    }
    request->prompt_tokens += prompt->count;
    for (int64_t i = 0; i < request->choices_per_prompt && is_sound(r); i++) {
        hx_choice *choice = &request->choices[request->choice_count];
        choice->request = request;
        choice->index = request->choice_count++;
        submit_choice(r, choice, prompt);
    }
}

static bool reserve_choices(reading *r, size_t prompts) {
    const size_t count = prompts * (size_t)r->request->choices_per_prompt;
    if (count == 0 || count > HX_MAX_CHOICES) {
        hx_fault_set(r->fields.fault, 400, "invalid_value",
                     "`prompt` must list from 1 to %d prompts, divided by `n`", HX_MAX_CHOICES);
        return false;
    }
    hx_fault_if_queue_full(r->fields.fault, r->request->server,
                           r->request->server->generations + (int64_t)count);
    r->request->choices = calloc(count, sizeof(hx_choice));
    return has_memory(r, r->request->choices);
}

/* ---- Prompts -------------------------------------------------------------------------------- */

static bool read_conversation(reading *r, hx_prompt_info *prompt) {
    const hx_server_settings *settings = &r->request->server->settings;
    if (!settings->chat) {
        hx_fault_set(r->fields.fault, 400, NULL, "`messages` can't be honoured: %s",
                     settings->chat_error);
    }
    *prompt = (hx_prompt_info){.size = sizeof *prompt};
    return is_sound(r) &&
           succeeds(r, hx_prompt_create(settings->chat, r->body, r->length, &r->prompt)) &&
           succeeds(r, hx_prompt_describe(r->prompt, prompt));
}

/* The caller of /v1/completions writes the template itself, so its text yields control tokens. */
static int32_t *tokenize(const reading *r, const json_t *text, int64_t *count) {
    const hx_model_info *shape = &r->request->server->shape;
    const hx_tokenize_args args = {
        .size = sizeof args,
        .text = json_string_value(text),
        .length = json_string_length(text),
        .no_bos = !hx_field_flag(&r->fields, "add_special_tokens", true),
        .parse_control = true,
    };
    int32_t *tokens = NULL;
    if (succeeds(r, hx_tokenize(model_of(r), &args, &tokens, count)) && !args.no_bos &&
        shape->adds_bos && *count > 1 && tokens[1] == shape->bos_token) {
        memmove(tokens, tokens + 1, (size_t)(--*count) * sizeof *tokens);
    }
    return tokens;
}

/* The caller frees the tokens. */
static int32_t *read_prompt(const reading *r, const json_t *given, int64_t *count) {
    if (json_is_string(given)) {
        return tokenize(r, given, count);
    }
    const int64_t vocabulary = r->request->server->shape.vocabulary;
    int32_t *tokens = calloc(json_array_size(given) + 1, sizeof *tokens);
    int64_t id = 0;
    *count = 0;
    while (tokens &&
           hx_is_whole_number(json_array_get(given, (size_t)*count), 0, vocabulary - 1, &id)) {
        tokens[(*count)++] = (int32_t)id;
    }
    if (has_memory(r, tokens) &&
        (!json_is_array(given) || *count < (int64_t)json_array_size(given))) {
        hx_fault_set(r->fields.fault, 400, "invalid_value",
                     "`prompt` must be a string, or a list of token ids below %" PRId64,
                     vocabulary);
    }
    return tokens;
}

static void read_texts(reading *r) {
    const json_t *given = hx_field_value(&r->fields, "prompt");
    const bool is_list = json_is_array(given) && !json_is_number(json_array_get(given, 0));
    const size_t count = is_list ? json_array_size(given) : 1;
    reserve_choices(r, count);
    for (size_t i = 0; i < count && is_sound(r); i++) {
        hx_prompt_info prompt = {0};
        int32_t *tokens = read_prompt(r, is_list ? json_array_get(given, i) : given, &prompt.count);
        prompt.tokens = tokens;
        add_choices(r, &prompt, "prompt");
        free(tokens);
    }
}

static void answer_tokenize(reading *r) {
    const json_t *content = hx_field_value(&r->fields, "content");
    hx_prompt_info prompt = {0};
    int32_t *owned = NULL;
    if (hx_field_value(&r->fields, "messages")) {
        read_conversation(r, &prompt);
    } else {
        owned =
            read_prompt(r, content ? content : hx_field_value(&r->fields, "prompt"), &prompt.count);
        prompt.tokens = owned;
    }
    json_t *tokens = json_array();
    for (int64_t i = 0; prompt.tokens && i < prompt.count; i++) {
        json_array_append_new(tokens, json_integer(prompt.tokens[i]));
    }
    free(owned);
    r->request->answer =
        json_pack("{s:I, s:I, s:o}", "count", (json_int_t)prompt.count, "max_model_len",
                  (json_int_t)r->request->server->plan.context, "tokens", tokens);
}

static void read_fields(reading *r) {
    if (r->request->route == HX_ROUTE_TOKENIZE) {
        answer_tokenize(r);
        return;
    }
    read_settings(r);
    hx_prompt_info prompt;
    if (r->request->route == HX_ROUTE_TEXT) {
        read_texts(r);
    } else if (read_conversation(r, &prompt) && reserve_choices(r, 1)) {
        add_choices(r, &prompt, "messages");
    }
}

void hx_api_request_read(hx_api_request *request) {
    const size_t length = evbuffer_get_length(request->body);
    char *body = length > 0 ? (char *)evbuffer_pullup(request->body, -1) : (char[]){""};
    reading r = {request, {NULL, &request->fault}, body, .length = length};
    if (has_memory(&r, body) && (r.fields.root = hx_fields_parse(body, length, &request->fault))) {
        read_fields(&r);
    }
    hx_prompt_destroy(r.prompt);
    json_decref(r.fields.root);
    evbuffer_drain(request->body, length);
}
