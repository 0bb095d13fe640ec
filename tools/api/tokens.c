/* /tokenize and /detokenize. */
#include <inttypes.h>
#include <stdlib.h>

#include "api/reading.h"
#include "model/model.h"
#include "text/tokenizer.h"

enum { MOST_TEXT_BYTES = 16 << 20 };

static void tokenize(hx_reading *r) {
    const json_t *content = hx_field_value(&r->fields, "content");
    struct evbuffer *out = r->request->out;
    hx_prompt_info prompt = {0};
    int32_t *owned = NULL;
    if (hx_field_value(&r->fields, "messages")) {
        prompt = hx_read_conversation(r, NULL, HX_NO_LIMIT, "messages");
    } else {
        owned = hx_read_prompt(r, content ? content : hx_field_value(&r->fields, "prompt"),
                               HX_NO_LIMIT, "prompt", &prompt.count);
        prompt.tokens = owned;
    }
    evbuffer_add_printf(out, "{\"count\":%" PRId64 ",\"max_model_len\":%" PRId64 ",\"tokens\":[",
                        prompt.count, r->request->service->context);
    for (int64_t i = 0; prompt.tokens && i < prompt.count && hx_is_sound(r); i++) {
        evbuffer_add_printf(out, "%s%d", i > 0 ? "," : "", prompt.tokens[i]);
    }
    evbuffer_add_printf(out, "]}");
    free(owned);
}

/* vLLM's clients read `prompt`, and llama.cpp's `content`. */
static void detokenize(hx_reading *r) {
    int64_t count = 0;
    int32_t *tokens =
        hx_read_prompt(r, hx_field_list(&r->fields, "tokens"), HX_NO_LIMIT, "tokens", &count);
    size_t bytes = 0;
    const hx_tokenizer *tokenizer = r->request->service->model->tokenizer;
    for (int64_t i = 0; tokens && tokenizer && i < count; i++) {
        size_t length = 0;
        hx_tokenizer_bytes(tokenizer, tokens[i], &length);
        bytes += length;
    }
    if (bytes > MOST_TEXT_BYTES) {
        HX_INVALID(r->fields.fault, "`tokens` spell over %d MiB of text; send fewer at once",
                   MOST_TEXT_BYTES >> 20);
    } else if (tokens) {
        json_t *text = hx_spell_tokens(r->request->service->model, tokens, count);
        hx_write_json(r->request->out, json_pack("{s:O, s:o}", "prompt", text, "content", text));
    }
    free(tokens);
}

const hx_protocol hx_tokenize_protocol = {.read = tokenize, .error_json = hx_openai_error};
const hx_protocol hx_detokenize_protocol = {.read = detokenize, .error_json = hx_openai_error};
