/* From the body of a request to the jobs that it asks for. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "server/fields.h"

enum { MAX_BIAS = 100, MAX_BIASES = 1024 };

typedef struct reading {
    hx_order *order;
    hx_fields fields;
    const char *body;
    size_t length;

    hx_feed sampling;
    int64_t max_tokens;
    const char *stops[HX_MAX_STOPS];
    int64_t stop_count;
} reading;

static const hx_model *model_of(const reading *r) {
    return r->order->server->settings.model;
}

static bool is_sound(const reading *r) {
    return r->order->fault.status == 0;
}

static bool succeeds(const reading *r, hx_status status) {
    if (status != HX_OK) {
        hx_fault_set(&r->order->fault, status == HX_ERROR_MEMORY ? 503 : 400, NULL, "%s",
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
            r->stops[r->stop_count++] = text;
        }
    }
}

/* As at OpenAI, the lowest bias bans a token. */
static void read_biases(reading *r) {
    json_t *given = hx_field_value(&r->fields, "logit_bias");
    const int64_t vocabulary = r->order->server->shape.vocabulary;
    const size_t count = json_object_size(given);
    bool valid = !given || (json_is_object(given) && count <= MAX_BIASES);
    hx_token_bias *biases = r->order->biases = calloc(count + 1, sizeof *biases);
    if (!has_memory(r, biases)) {
        return;
    }
    for (void *at = json_object_iter(given); valid && at; at = json_object_iter_next(given, at)) {
        const char *key = json_object_iter_key(at);
        const double bias = json_number_value(json_object_iter_value(at));
        char *end = NULL;
        const long long token = strtoll(key, &end, 10);
        valid = end != key && !*end && token >= 0 && token < vocabulary &&
                json_is_number(json_object_iter_value(at)) && fabs(bias) <= MAX_BIAS;
        biases[r->sampling.bias_count++] = (hx_token_bias){
            (int32_t)token, bias <= -MAX_BIAS ? -INFINITY : (float)fmin(bias, MAX_BIAS)};
    }
    r->sampling.biases = biases;
    if (!valid) {
        hx_fault_set(r->fields.fault, 400, "invalid_value",
                     "`logit_bias` must map up to %d token ids below %" PRId64
                     " to numbers from -100 to 100",
                     MAX_BIASES, vocabulary);
    }
}

static void read_sampling(reading *r) {
    const hx_fields *f = &r->fields;
    hx_feed *s = &r->sampling;
    *s = r->order->server->settings.sampling;
    s->temperature = (float)hx_field_number(f, "temperature", 0, 2, s->temperature);
    s->top_k = (int32_t)hx_max(hx_field_integer(f, "top_k", -1, INT32_MAX, s->top_k), 0);
    s->top_p = (float)hx_field_number(f, "top_p", 0, 1, s->top_p);
    s->min_p = (float)hx_field_number(f, "min_p", 0, 1, s->min_p);
    s->presence_penalty = (float)hx_field_number(f, "presence_penalty", -2, 2, 0);
    s->frequency_penalty = (float)hx_field_number(f, "frequency_penalty", -2, 2, 0);
    const double repetition =
        hx_field_number(f, "repetition_penalty", 0.01, 10, s->repetition_penalty);
    s->repetition_penalty = repetition == 1 ? 0 : (float)repetition;
    /* The engine takes a top_p of 0 for none. Here it leaves only the best token. */
    s->temperature = s->top_p == 0 ? 0 : s->temperature;
    int64_t random = 0;
    (void)!getrandom(&random, sizeof random, 0);
    s->seed = (uint64_t)hx_field_integer(f, "seed", INT64_MIN, INT64_MAX, random);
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
    hx_order *order = r->order;
    const bool is_chat = order->route == HX_ROUTE_CHAT;
    hx_fields_refuse_unsupported(f, is_chat);
    read_sampling(r);
    read_stops(r);
    order->ignores_end = hx_field_flag(f, "ignore_eos", false);
    order->stream = hx_field_flag(f, "stream", false);
    order->stream_usage = hx_field_flag(&(hx_fields){hx_field_value(f, "stream_options"), f->fault},
                                        "include_usage", false);
    order->choices_per_prompt = hx_field_integer(f, "n", 1, HX_MAX_CHOICES, 1);
    order->top_logprobs = read_logprobs(f, is_chat);
    /* OpenAI's default for /v1/completions is 16. Some clients send -1 for no limit. */
    r->max_tokens = hx_field_integer(f, "max_tokens", -1, INT32_MAX, is_chat ? -1 : 16);
    r->max_tokens = hx_field_integer(f, "max_completion_tokens", 1, INT32_MAX, r->max_tokens);
    if (r->max_tokens == 0) {
        hx_fault_set(f->fault, 400, "invalid_value", "`max_tokens` must be at least 1");
    }
}

/* ---- Choices -------------------------------------------------------------------------------- */

static void fill_choice(reading *r, hx_choice *choice, const hx_prompt_info *prompt) {
    hx_order *order = r->order;
    const int64_t context = order->server->plan.context;
    hx_job *job = &choice->job;
    job->prompt_length = prompt->count;
    job->limit = r->max_tokens < 0 ? context : hx_min(prompt->count + r->max_tokens, context);
    /* Plain text has one boundary, at its end. */
    job->boundaries = prompt->boundary_count > 0 ? prompt->boundaries : &job->prompt_length;
    job->boundary_count = hx_max(prompt->boundary_count, 1);
    job->ignores_end = order->ignores_end;
    job->sampling = r->sampling;
    /* An odd multiplier, so that a later choice repeats none of a neighbouring seed's. */
    job->sampling.seed +=
        (uint64_t)(choice->index % order->choices_per_prompt) * 0x9e3779b97f4a7c15;
    job->tokens = malloc((size_t)job->limit * sizeof *job->tokens);
    if (order->top_logprobs >= 0) {
        choice->logits = malloc((size_t)order->server->shape.vocabulary * sizeof(float));
    }
    choice->content = evbuffer_new();
    choice->reasoning = evbuffer_new();
    choice->arguments = evbuffer_new();
    choice->tool_calls = json_array();
    if (job->tokens) {
        memcpy(job->tokens, prompt->tokens, (size_t)prompt->count * sizeof *job->tokens);
    }
    has_memory(r, job->tokens && (choice->logits || order->top_logprobs < 0) && choice->content &&
                      choice->reasoning && choice->arguments && choice->tool_calls);
    const hx_reply_args args = {sizeof args, model_of(r), order->prompt, r->stops, r->stop_count};
    succeeds(r, hx_reply_create(&args, &choice->reply));
}

static void add_choices(reading *r, const hx_prompt_info *prompt, const char *field) {
    hx_order *order = r->order;
    const int64_t context = order->server->plan.context;
    if (prompt->count >= context) {
        hx_fault_set(&order->fault, 400, "context_length_exceeded",
                     "`%s` has %" PRId64
                     " tokens, and this model's maximum context length is %" PRId64
                     " tokens with the reply; shorten it, or serve with a larger --ctx",
                     field, prompt->count, context);
    } else if (prompt->count == 0) {
        hx_fault_set(&order->fault, 400, "invalid_value", "`%s` is empty", field);
    }
    order->prompt_tokens += prompt->count;
    for (int64_t i = 0; i < order->choices_per_prompt && is_sound(r); i++) {
        hx_choice *choice = &order->choices[order->choice_count];
        choice->letter.kind = HX_LETTER_CHOICE;
        choice->order = order;
        choice->index = order->choice_count++;
        fill_choice(r, choice, prompt);
    }
}

static bool reserve_choices(reading *r, size_t prompts) {
    const size_t count = prompts * (size_t)r->order->choices_per_prompt;
    if (count == 0 || count > HX_MAX_CHOICES) {
        hx_fault_set(r->fields.fault, 400, "invalid_value",
                     "`prompt` must list from 1 to %d prompts, divided by `n`", HX_MAX_CHOICES);
        return false;
    }
    r->order->choices = calloc(count, sizeof(hx_choice));
    return has_memory(r, r->order->choices);
}

/* ---- Prompts -------------------------------------------------------------------------------- */

static bool read_conversation(reading *r, hx_prompt_info *prompt) {
    const hx_server_settings *settings = &r->order->server->settings;
    if (!settings->chat) {
        hx_fault_set(r->fields.fault, 400, NULL, "`messages` can't be honoured: %s",
                     settings->chat_error);
    }
    *prompt = (hx_prompt_info){.size = sizeof *prompt};
    return is_sound(r) &&
           succeeds(r, hx_prompt_create(settings->chat, r->body, r->length, &r->order->prompt)) &&
           succeeds(r, hx_prompt_describe(r->order->prompt, prompt));
}

/* The caller of /v1/completions writes the template itself, so its text yields control tokens. */
static int32_t *tokenize(const reading *r, const json_t *text, int64_t *count) {
    const hx_model_info *shape = &r->order->server->shape;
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
    const int64_t vocabulary = r->order->server->shape.vocabulary;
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
    r->order->answer =
        json_pack("{s:I, s:I, s:o}", "count", (json_int_t)prompt.count, "max_model_len",
                  (json_int_t)r->order->server->plan.context, "tokens", tokens);
}

static void read_fields(reading *r) {
    if (r->order->route == HX_ROUTE_TOKENIZE) {
        answer_tokenize(r);
        return;
    }
    read_settings(r);
    hx_prompt_info prompt;
    if (r->order->route == HX_ROUTE_TEXT) {
        read_texts(r);
    } else if (read_conversation(r, &prompt) && reserve_choices(r, 1)) {
        add_choices(r, &prompt, "messages");
    }
}

void hx_request_read(hx_order *order) {
    const size_t length = evbuffer_get_length(order->body);
    char *body = length > 0 ? (char *)evbuffer_pullup(order->body, -1) : (char[]){""};
    reading r = {order, {NULL, &order->fault}, body, .length = length};
    if (has_memory(&r, body) && (r.fields.root = hx_fields_parse(body, length, &order->fault))) {
        read_fields(&r);
    }
    json_decref(r.fields.root);
    evbuffer_drain(order->body, length);
}
