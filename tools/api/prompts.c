/* From conversations, texts and ids to tokens. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "api/reading.h"
#include "chat/prompt.h"
#include "model/model.h"
#include "model/vocabulary.h"

/* These bound the memory and the time that a request's prompts may take. */
enum {
    MOST_COUNTED_TOKENS = 1 << 22,
    MOST_WORD_SYMBOLS = 1 << 21,
    SMALL_TEMPLATE_STEPS = 10000000,
    SMALL_TEMPLATE_BYTES = 64 << 20,
    LARGE_TEMPLATE_BYTES = 256 << 20,
};

/* An agent trims its conversation by the count in the error, so that is exact for one that is a
 * little too long. */
static hx_text_bounds bounds_of(const hx_reading *r, int64_t most) {
    const int64_t tokens = most == HX_NO_LIMIT ? MOST_COUNTED_TOKENS : 2 * most + 2;
    return (hx_text_bounds){(size_t)tokens, MOST_WORD_SYMBOLS, &r->request->abandoned};
}

/* `status` is that of tokenizing, which stops early at a prompt that is far too long. */
static bool fits(const hx_reading *r, hx_status status, int64_t count, int64_t most,
                 const char *field) {
    hx_fault *fault = r->fields.fault;
    if (most == HX_NO_LIMIT && status == HX_ERROR_FULL) {
        HX_INVALID(fault, "`%s` has over %d tokens, which is the limit for counting; split it",
                   field, MOST_COUNTED_TOKENS);
    }
    if (fault->status == 0 && most != HX_NO_LIMIT && count > most) {
        hx_fault_set(
            fault, 400, "context_length_exceeded",
            "`%s` has %s%" PRId64 " tokens, and this model's maximum context length is %" PRId64
            " tokens with the reply; shorten it, or serve with more memory or a larger --ctx",
            field, status == HX_ERROR_FULL ? "at least " : "", count, r->request->service->context);
        fault->prompt_tokens = count;
        fault->most_tokens = most;
    }
    hx_succeeds(r->request, status);
    return hx_is_sound(r);
}

/* A small request whose template needs much turns out to be a large one. */
static hx_status create_prompt(hx_reading *r, const char *text, size_t length, int64_t most,
                               int64_t *count) {
    hx_api_request *request = r->request;
    hx_prompt_bounds bounds = {bounds_of(r, most), .limits = hx_template_limits};
    bounds.limits.bytes = request->is_large ? LARGE_TEMPLATE_BYTES : SMALL_TEMPLATE_BYTES;
    if (!request->is_large) {
        bounds.limits.steps = SMALL_TEMPLATE_STEPS;
        bounds.at_limit = HX_ERROR_MEMORY;
    }
    const hx_status status =
        hx_prompt_create_bounded(request->service->chat, text, length, &bounds, &r->prompt, count);
    if (status == HX_ERROR_MEMORY && !request->is_large) {
        request->deferral = HX_DEFERRED_READING;
        return HX_OK;
    }
    return status;
}

hx_prompt_info hx_read_conversation(hx_reading *r, json_t *conversation, int64_t most,
                                    const char *field) {
    const hx_service *service = r->request->service;
    hx_prompt_info prompt = {.size = sizeof prompt};
    struct evbuffer *written = conversation ? evbuffer_new() : NULL;
    const char *text = r->body;
    if (written) {
        hx_write_json(written, json_incref(conversation));
        text = (const char *)evbuffer_pullup(written, -1);
    }
    json_decref(conversation);
    if (!service->chat) {
        hx_fault_set(r->fields.fault, 400, NULL, "`%s` can't be honoured: %s", field,
                     service->chat_error);
    }
    if (hx_is_sound(r)) {
        const size_t length = written ? evbuffer_get_length(written) : r->length;
        const hx_status status = create_prompt(r, text, length, most, &prompt.count);
        if (fits(r, status, prompt.count, most, field)) {
            hx_prompt_describe(r->prompt, &prompt);
            r->request->kept_bytes += (size_t)r->prompt->heap.bytes;
        }
    }
    hx_free_buffer(written);
    return prompt;
}

/* Whoever sends plain text writes the template too, so the text yields control tokens. */
static hx_status tokenize(const hx_reading *r, const json_t *text, int64_t most, int32_t **tokens,
                          int64_t *count) {
    const hx_service *service = r->request->service;
    const hx_tokenize_args args = {
        .size = sizeof args,
        .text = json_string_value(text),
        .length = json_string_length(text),
        .no_bos = !hx_field_flag(&r->fields, "add_special_tokens", true),
        .parse_control = true,
    };
    HX_TRY(hx_tokenize_bounded(service->model, &args, bounds_of(r, most), tokens, count));
    if (!args.no_bos && service->shape.adds_bos && *count > 1 &&
        (*tokens)[1] == service->shape.bos_token) {
        memmove(*tokens, *tokens + 1, (size_t)(--*count) * sizeof **tokens);
    }
    return HX_OK;
}

static int32_t *read_ids(const hx_reading *r, const json_t *given, const char *field,
                         int64_t *count) {
    const int64_t vocabulary = r->request->service->shape.vocabulary;
    int32_t *tokens = hx_watched_alloc((json_array_size(given) + 1) * sizeof *tokens);
    int64_t id = 0;
    while (tokens &&
           hx_is_whole_number(json_array_get(given, (size_t)*count), 0, vocabulary - 1, &id)) {
        tokens[(*count)++] = (int32_t)id;
    }
    if (!json_is_array(given) || *count < (int64_t)json_array_size(given)) {
        HX_INVALID(r->fields.fault, "`%s` is no list of token ids below %" PRId64, field,
                   vocabulary);
    }
    return tokens;
}

int32_t *hx_read_prompt(hx_reading *r, const json_t *given, int64_t most, const char *field,
                        int64_t *count) {
    int32_t *tokens = NULL;
    hx_status status = HX_OK;
    *count = 0;
    if (hx_text_of(given)) {
        status = tokenize(r, given, most, &tokens, count);
    } else {
        tokens = read_ids(r, given, field, count);
    }
    if (status == HX_OK && *count == 0 && most != HX_NO_LIMIT) {
        HX_INVALID(r->fields.fault, "`%s` is empty", field);
    }
    if (!fits(r, status, *count, most, field)) {
        free(tokens);
        return NULL;
    }
    return tokens;
}

json_t *hx_prompts_in(const hx_reading *r, const char *field) {
    json_t *given = hx_field_value(&r->fields, field);
    const bool is_list = json_is_array(given) && !json_is_number(json_array_get(given, 0));
    return is_list ? json_incref(given) : json_pack("[O?]", given);
}

json_t *hx_spell_tokens(const hx_model *model, const int32_t *tokens, int64_t count) {
    struct evbuffer *text = evbuffer_new();
    for (int64_t i = 0; text && model->tokenizer && i < count; i++) {
        size_t length = 0;
        const char *bytes = hx_tokenizer_bytes(model->tokenizer, tokens[i], &length);
        evbuffer_add(text, bytes, length);
    }
    json_t *spelled = hx_json_of_buffer(text);
    hx_free_buffer(text);
    return spelled;
}
