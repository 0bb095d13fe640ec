/* The public face of chat templates: from a model's file to the tokens of a prompt. */
#include <stdlib.h>

#include "chat/dialect.h"
#include "chat/prompt.h"
#include "chat/toolset.h"
#include "chat/turns.h"
#include "model/model.h"
#include "template/json.h"
#include "text/keys.h"

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

struct hx_chat {
    const hx_model *model;
    hx_heap heap;
    hx_gguf_text
        sources[2]; /* for conversations without tools, and with them; only while loading */
    int64_t eos;
    hx_dialect dialects[2];
};

/* ---- Templates ------------------------------------------------------------------------------ */

static hx_str spelling_of(hx_heap *h, const hx_model *model, int64_t token) {
    size_t length = 0;
    const char *bytes = hx_tokenizer_bytes(model->tokenizer, (int32_t)token, &length);
    return hx_str_decode(h, bytes, length, HX_OWN);
}

static void learn_dialects(hx_heap *h, void *context) {
    hx_chat *chat = context;
    const hx_str bos = spelling_of(h, chat->model, chat->model->info.bos_token);
    const hx_str eos = spelling_of(h, chat->model, chat->eos);
    for (int i = 0; i < 2; i++) {
        const hx_gguf_text source = chat->sources[i];
        chat->dialects[i] =
            source.data ? hx_dialect_learn(h, hx_str_decode(h, source.data, source.length, HX_OWN),
                                           bos, eos)
                        : chat->dialects[0];
    }
}

static hx_status load_chat(hx_chat *chat, const char *template_text) {
    const hx_gguf *file = chat->model->file;
    hx_gguf_text *sources = chat->sources;
    if (template_text) {
        sources[0] = (hx_gguf_text){template_text, strlen(template_text)};
    } else {
        HX_TRY(hx_gguf_get_text(file, HX_KEY_CHAT_TEMPLATE, HX_GGUF_OPTIONAL, &sources[0]));
        HX_TRY(hx_gguf_get_text(file, HX_KEY_TOOL_TEMPLATE, HX_GGUF_OPTIONAL, &sources[1]));
    }
    if (!sources[0].data) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "the model has no chat template, as base models "
                                             "don't; give one as `template_text`");
    }
    if (sources[0].length > MAX_TEMPLATE_BYTES || sources[1].length > MAX_TEMPLATE_BYTES) {
        return HX_FAIL(HX_ERROR_DATA, "the chat template is longer than the limit of 1 MiB");
    }
    HX_TRY(hx_gguf_get_int(file, HX_KEY_EOS_ID, HX_GGUF_OPTIONAL, -1, UINT32_MAX, &chat->eos));
    return hx_heap_run(&chat->heap, learn_dialects, chat);
}

hx_status hx_chat_create(const hx_model *model, const char *template_text, hx_chat **chat) {
    HX_REQUIRE(model && chat, "hx_chat_create needs a model and somewhere to put the chat");
    *chat = NULL;
    if (!model->tokenizer) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "the model has no vocabulary, so it can't chat");
    }
    hx_chat *created = malloc(sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a chat template");
    }
    *created = (hx_chat){.model = model, .heap.limits = hx_template_limits, .eos = -1};
    const hx_status status = load_chat(created, template_text);
    if (status != HX_OK) {
        hx_chat_destroy(created);
        return status;
    }
    *chat = created;
    return HX_OK;
}

void hx_chat_destroy(hx_chat *chat) {
    if (chat) {
        hx_heap_free(&chat->heap);
        free(chat);
    }
}

/* ---- Prompts -------------------------------------------------------------------------------- */

typedef struct rendering {
    const hx_chat *chat;
    hx_gguf_text json;

    hx_value request;
    hx_reply_form form;
    char *text;
    bool *is_own; /* for each byte */
    size_t length;

    /* In bytes: where the first turn's content starts, where the last message's does, and where
     * the caller's text ends. 0 where there is no such place. */
    size_t marks[HX_MAX_BOUNDARIES];
} rendering;

static void read_request(hx_heap *h, void *context) {
    rendering *r = context;
    r->request = hx_select_json(h, r->json.data, r->json.length, hx_request_fields);
}

static void render(hx_heap *h, void *context) {
    rendering *r = context;
    const hx_value request = r->request;
    const hx_dialect *dialect = &r->chat->dialects[hx_truth(hx_field(request, "tools"))];
    const hx_str text = hx_dialect_render(h, dialect, request, &r->form);
    r->text = hx_take(h, 4 * text.length, 1);
    r->is_own = hx_take(h, 4 * text.length, sizeof *r->is_own);
    for (int64_t i = 0; i < text.length; i++) {
        const hx_char origin = hx_origin(text.chars[i]);
        if (origin >= HX_FROM_FIRST_TURN && r->marks[origin == HX_FROM_LAST_MESSAGE] == 0) {
            r->marks[origin == HX_FROM_LAST_MESSAGE] = r->length;
        }
        const size_t size = hx_char_encode(text.chars[i], r->text + r->length);
        memset(r->is_own + r->length, origin == HX_OWN, size);
        r->length += size;
        r->marks[2] = origin == HX_OWN ? r->marks[2] : r->length;
    }
}

/* How many tokens lie wholly before a byte. Normalizing and added spaces make the tokens' bytes
 * differ a little from the text's, so it counts from both ends and takes the earlier place. */
static int64_t tokens_before(const hx_tokenizer *tokenizer, const hx_token_list *tokens,
                             size_t offset, size_t length) {
    size_t size = 0;
    size_t from_start = 0;
    for (size_t bytes = 0; from_start < tokens->count; from_start++) {
        hx_tokenizer_bytes(tokenizer, tokens->ids[from_start], &size);
        if ((bytes += size) > offset) {
            break;
        }
    }
    size_t from_end = tokens->count;
    for (size_t bytes = 0; from_end > 0 && bytes < length - offset; bytes += size) {
        hx_tokenizer_bytes(tokenizer, tokens->ids[--from_end], &size);
    }
    return hx_min((int64_t)from_start, (int64_t)from_end);
}

static void copy_form(hx_heap *h, void *context) {
    hx_reply_form *form = context;
    form->tools = form->tools ? hx_toolset_copy(h, form->tools) : NULL;
    form->demands = hx_copy_demands(h, form->demands);
}

static hx_status fill_prompt(const rendering *r, hx_prompt *prompt) {
    const hx_tokenizer *tokenizer = r->chat->model->tokenizer;
    prompt->form = r->form;
    HX_TRY(hx_heap_run(&prompt->heap, copy_form, &prompt->form));
    HX_TRY(hx_tokenizer_encode_marked(tokenizer, r->text, r->length, r->is_own, &prompt->tokens));
    if (prompt->tokens.count == 0) {
        return HX_FAIL(HX_ERROR_DATA, "the chat template gave no text for these messages");
    }
    int64_t last = 0;
    for (int i = 0; i < HX_MAX_BOUNDARIES; i++) {
        const int64_t boundary = tokens_before(tokenizer, &prompt->tokens, r->marks[i], r->length);
        if (boundary > last) {
            last = prompt->boundaries[prompt->boundary_count++] = boundary;
        }
    }
    return HX_OK;
}

static hx_status build_prompt(hx_heap *h, rendering *r, hx_prompt *prompt) {
    HX_TRY(hx_heap_run(h, read_request, r));
    const int64_t least = hx_least_text(hx_field(r->request, "messages"));
    HX_TRY(hx_tokenizer_check_fit(r->chat->model->tokenizer, (size_t)least, &prompt->tokens));
    HX_TRY(hx_heap_run(h, render, r));
    return fill_prompt(r, prompt);
}

hx_status hx_prompt_create(const hx_chat *chat, const char *request, size_t length,
                           hx_prompt **prompt) {
    const hx_prompt_bounds most = {.limits = hx_template_limits};
    return hx_prompt_create_bounded(chat, request, length, &most, prompt, &(int64_t){0});
}

hx_status hx_prompt_create_bounded(const hx_chat *chat, const char *request, size_t length,
                                   const hx_prompt_bounds *most, hx_prompt **prompt,
                                   int64_t *count) {
    *count = 0;
    HX_REQUIRE(chat && request && prompt, "hx_prompt_create got a NULL argument");
    *prompt = calloc(1, sizeof **prompt);
    if (!*prompt) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a prompt");
    }
    (*prompt)->heap.limits = hx_template_limits;
    atomic_init(&(*prompt)->references, 1);
    hx_heap heap = {most->limits, most->at_limit, .cancelled = most->text.cancelled};
    rendering r = {.chat = chat, .json = {request, length}};
    hx_token_list *tokens = &(*prompt)->tokens;
    tokens->most = most->text;
    const hx_status status = build_prompt(&heap, &r, *prompt);
    *count = (int64_t)(status == HX_OK ? tokens->count : tokens->needed);
    tokens->most = (hx_text_bounds){0}; /* the prompt may outlive what cancels it */
    hx_heap_free(&heap);
    if (status != HX_OK) {
        hx_prompt_destroy(*prompt);
        *prompt = NULL;
    }
    return status;
}

hx_prompt *hx_prompt_share(const hx_prompt *prompt) {
    hx_prompt *shared = (hx_prompt *)prompt;
    atomic_fetch_add(&shared->references, 1);
    return shared;
}

void hx_prompt_destroy(hx_prompt *prompt) {
    if (prompt && atomic_fetch_sub(&prompt->references, 1) == 1) {
        free(prompt->tokens.ids);
        hx_heap_free(&prompt->heap);
        free(prompt);
    }
}

hx_status hx_prompt_describe(const hx_prompt *prompt, hx_prompt_info *info) {
    HX_REQUIRE(prompt, "the prompt is NULL");
    const hx_prompt_info own = {
        .tokens = prompt->tokens.ids,
        .count = (int64_t)prompt->tokens.count,
        .boundaries = prompt->boundaries,
        .boundary_count = prompt->boundary_count,
    };
    return hx_write_result(info, &own, sizeof own, "hx_prompt_info");
}
