/* Reads the requests of Chat Completions and of text completions. */
#include <inttypes.h>
#include <stdlib.h>

#include "api/completions.h"
#include "api/logprobs.h"

/* A prompt's scores come faster than they can be written, so they wait in memory. */
enum { MOST_PROMPT_SCORES = 1 << 21 };

static const hx_unsupported UNSUPPORTED[] = {
    {"functions", NULL, "use `tools`"},
    {"function_call", "\"none\"", "use `tools`"},
    {"modalities", "[\"text\"]", "replies are text"},
    {"audio", NULL, "replies are text"},
    {"web_search_options", NULL, "the server searches nothing"},
    {"suffix", NULL, "write the model's fill-in tokens in the prompt"},
    {"best_of", "1", "use `n` with `logprobs`"},
    {0},
};
static const hx_unsupported NOT_IN_CHAT[] = {{"echo", NULL, "use /v1/completions"}, {0}};
static const hx_unsupported NOT_IN_TEXT[] = {
    {"tools", NULL, "use /v1/chat/completions"},
    {"thinking_token_budget", "-1", "use /v1/chat/completions"},
    {0}};

/* How many of the likeliest tokens to report, or -1 for no log-probabilities at all. */
static int64_t read_logprobs(const hx_fields *f, bool is_chat) {
    if (!is_chat && !json_is_boolean(hx_field_value(f, "logprobs"))) {
        return hx_field_integer(f, "logprobs", 0, HX_MAX_TOP_LOGPROBS, -1);
    }
    const int64_t top = hx_field_integer(f, "top_logprobs", 0, HX_MAX_TOP_LOGPROBS, 0);
    const bool wanted = hx_field_flag(f, "logprobs", false);
    if (top > 0 && !wanted) {
        HX_INVALID(f->fault, "`top_logprobs` needs `logprobs` to be true");
    }
    return wanted ? top : -1;
}

static void read_settings(hx_reading *r, bool is_chat) {
    const hx_fields *f = &r->fields;
    const hx_fields stream_options = {hx_field_value(f, "stream_options"), f->fault};
    hx_response_form *form = &r->request->form;
    hx_fields_refuse(f, UNSUPPORTED);
    hx_fields_refuse(f, is_chat ? NOT_IN_CHAT : NOT_IN_TEXT);
    hx_read_settings(r);
    hx_read_stops(r, "stop");
    r->request->choices_per_prompt = hx_field_integer(f, "n", 1, HX_MAX_CHOICES, 1);
    form->stream_usage = hx_field_flag(&stream_options, "include_usage", false);
    form->echo = !is_chat && hx_field_flag(f, "echo", false);
    form->top_logprobs = read_logprobs(f, is_chat);
    form->prompt_logprobs =
        json_is_false(hx_field_value(f, "prompt_logprobs"))
            ? -1
            : hx_field_integer(f, "prompt_logprobs", 0, HX_MAX_TOP_LOGPROBS, -1);
    if (form->prompt_logprobs >= 0 && form->stream) {
        HX_INVALID(f->fault, "`prompt_logprobs` can't be streamed");
    }
    r->args.logprobs = form->top_logprobs >= 0;
    r->args.top_logprobs = hx_max(hx_max(form->top_logprobs, form->prompt_logprobs), 0);
    /* OpenAI's default for /v1/completions is 16. To llama.cpp, -1 and -2 are no limit. */
    r->max_tokens = hx_max(
        hx_field_integer(f, "n_predict", -2, INT32_MAX, is_chat ? HX_NO_LIMIT : 16), HX_NO_LIMIT);
    r->max_tokens = hx_field_integer(f, "max_tokens", HX_NO_LIMIT, INT32_MAX, r->max_tokens);
    r->max_tokens = hx_field_integer(f, "max_completion_tokens", 0, INT32_MAX, r->max_tokens);
}

/* `scores` counts those of all the request's prompts. */
static hx_choice *prepare(hx_reading *r, const int32_t *tokens, int64_t count, bool is_scored,
                          int64_t *scores) {
    const hx_response_form *form = &r->request->form;
    r->args.scored_tokens = is_scored ? count - 1 : 0;
    *scores += r->args.scored_tokens * (1 + r->args.top_logprobs);
    if (*scores > MOST_PROMPT_SCORES) {
        HX_INVALID(r->fields.fault,
                   "`%s` asks for over %d log-probabilities of prompts; split the request",
                   form->echo ? "echo" : "prompt_logprobs", MOST_PROMPT_SCORES);
        return NULL;
    }
    r->request->kept_bytes +=
        (size_t)(r->args.scored_tokens * (3 + r->args.top_logprobs)) * sizeof(hx_logprob);
    hx_choice *choice = hx_prepare_choice(r, tokens, count);
    if (is_scored && form->prompt_logprobs >= 0) {
        hx_add_prompt_logprobs(choice, NULL);
    }
    return choice;
}

void hx_read_chat_completion(hx_reading *r) {
    read_settings(r, true);
    const int64_t count = r->request->choices_per_prompt;
    const hx_prompt_info prompt = hx_read_conversation(r, NULL, hx_room_for_prompt(r), "messages");
    int64_t scores = 0;
    hx_reserve_choices(r, count, count);
    for (int64_t i = 0; i < count && hx_is_sound(r); i++) {
        prepare(r, NULL, prompt.count, i == 0 && r->request->form.prompt_logprobs >= 0, &scores);
    }
}

static void echo(hx_choice *choice, json_t *given, const int32_t *tokens) {
    const hx_api_request *request = choice->request;
    json_t *text = json_is_string(given)
                       ? json_incref(given)
                       : hx_spell_tokens(request->service->model, tokens, choice->prompt_tokens);
    if (request->form.top_logprobs >= 0) {
        hx_add_text_logprobs(choice, tokens[0], NULL);
    }
    if (text) {
        hx_choice_add_text(choice, HX_PIECE_CONTENT, json_string_value(text),
                           json_string_length(text));
    }
    json_decref(text);
}

static void add_text(hx_reading *r, json_t *given, int64_t *scores) {
    const hx_response_form *form = &r->request->form;
    const bool is_scored = form->prompt_logprobs >= 0 || (form->echo && form->top_logprobs >= 0);
    int64_t count = 0;
    int32_t *tokens = hx_read_prompt(r, given, hx_room_for_prompt(r), "prompt", &count);
    for (int64_t i = 0; tokens && i < r->request->choices_per_prompt && hx_is_sound(r); i++) {
        hx_choice *choice = prepare(r, tokens, count, is_scored, scores);
        if (choice && form->echo) {
            echo(choice, given, tokens);
        }
    }
    free(tokens);
}

void hx_read_text_completion(hx_reading *r) {
    read_settings(r, false);
    hx_read_text_format(r);
    json_t *prompts = hx_prompts_in(r, "prompt");
    const int64_t count = (int64_t)json_array_size(prompts) * r->request->choices_per_prompt;
    int64_t scores = 0;
    if (count == 0 || count > HX_MAX_CHOICES) {
        HX_INVALID(r->fields.fault, "`prompt` must list from 1 to %d prompts, divided by `n`",
                   HX_MAX_CHOICES);
    }
    hx_reserve_choices(r, count, count);
    for (size_t i = 0; i < json_array_size(prompts) && hx_is_sound(r); i++) {
        add_text(r, json_array_get(prompts, i), &scores);
    }
    json_decref(prompts);
}
