#include "generate/constraint.h"

#include <stdlib.h>
#include <string.h>

#include "chat/prompt.h"
#include "kernel/logits.h"
#include "model/model.h"
#include "template/print.h"

enum { MOST_FORCED_BYTES = 64 };

/* ---- Reading the arguments ------------------------------------------------------------------ */

typedef struct listing {
    const hx_request_args *args;
    const char *json;
} listing;

static void list_choices(hx_heap *h, void *context) {
    listing *l = context;
    const hx_value list = hx_container(h, HX_LIST);
    for (int64_t i = 0; i < l->args->choice_count; i++) {
        hx_append(h, list, hx_string(hx_str_own(h, l->args->choices[i])));
    }
    l->json = hx_str_encode(h, hx_to_json(h, list, &(hx_json_style){0}), NULL);
}

static hx_status demand(hx_demands *demands, hx_content_form form, const char *field,
                        const char *content) {
    if (content) {
        HX_REQUIRE(!demands->content, "`%s` can't be used together with `%s`", field,
                   demands->field);
        demands->form = form;
        demands->field = field;
        demands->content = content;
    }
    return HX_OK;
}

static hx_status read_demands(hx_heap *h, const hx_request_args *args, hx_reply_form *form) {
    HX_REQUIRE(args->choices ? args->choice_count > 0 : args->choice_count == 0,
               "`choices` must list at least one string, and choice_count tell how many");
    for (int64_t i = 0; i < args->choice_count; i++) {
        HX_REQUIRE(args->choices[i], "`choices` has a NULL in it");
    }
    listing choices = {args, NULL};
    HX_TRY(args->choices ? hx_heap_run(h, list_choices, &choices) : HX_OK);
    hx_demands *demands = &form->demands;
    HX_TRY(demand(demands, HX_CONTENT_SCHEMA, "schema", args->schema));
    HX_TRY(demand(demands, HX_CONTENT_REGEX, "regex", args->regex));
    HX_TRY(demand(demands, HX_CONTENT_CHOICES, "choices", choices.json));
    const bool fixes_all = demands->content || demands->forces_call;
    HX_REQUIRE(!fixes_all || args->min_tokens == 0,
               "`min_tokens` can't be used with a constraint, which decides where a reply may end");
    HX_REQUIRE(!fixes_all || !form->continues,
               "`continue_final_message` can't be used with a constraint or a forced call");
    return HX_OK;
}

static hx_status look_up(hx_constraint *c, hx_grammar_cache *cache, const hx_reply_form *form) {
    if (!cache->model->tokenizer) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "`%s` needs a model that has a vocabulary",
                       form->demands.field);
    }
    c->holds_content = form->demands.content != NULL;
    c->form = *form;
    c->form.demands.content = NULL;
    return hx_grammar_cache_find(cache, form, &c->grammar);
}

static hx_status set_budget(hx_constraint *c, const hx_model *model, const hx_reply_form *form,
                            int64_t budget) {
    HX_REQUIRE(budget >= 0, "`reasoning_budget` must not be negative");
    HX_REQUIRE(form->convention, "`reasoning_budget` needs a conversation, not plain text");
    const char *text = hx_end_of_reasoning(form);
    c->budget = budget;
    c->is_reasoning = form->starts_in_reasoning;
    return hx_tokenizer_encode(model->tokenizer, text, strlen(text), HX_ENCODE_CONTROL, &c->ending);
}

hx_status hx_constraint_init(hx_constraint *c, hx_grammar_cache *cache,
                             const hx_request_args *args) {
    hx_reply_form form = args->prompt ? args->prompt->form : (hx_reply_form){0};
    hx_heap heap = {.limits = hx_template_limits};
    hx_status status = read_demands(&heap, args, &form);
    if (status == HX_OK && hx_demands_anything(&form.demands)) {
        status = look_up(c, cache, &form);
    }
    hx_heap_free(&heap);
    HX_TRY(status);
    HX_TRY(args->reasoning_budget ? set_budget(c, cache->model, &form, *args->reasoning_budget)
                                  : HX_OK);
    c->words = hx_mask_words(cache->model->info.vocabulary);
    return HX_OK;
}

static hx_status count_matcher(hx_constraint *c) {
    return hx_grammar_count_matcher(c->grammar, hx_matcher_bytes(c->matcher), &c->matcher_bytes);
}

hx_status hx_constraint_compile(hx_constraint *c, bool brief) {
    const hx_grammar *grammar = NULL;
    if (!hx_constraint_is_ready(c)) {
        HX_TRY(hx_grammar_compile(c->grammar, c->form, brief, &grammar));
    }
    if (grammar) {
        HX_TRY(hx_matcher_create(grammar, &c->matcher));
        HX_TRY(count_matcher(c));
    }
    return HX_OK;
}

void hx_constraint_free(hx_constraint *c) {
    if (c->matcher) {
        hx_grammar_count_matcher(c->grammar, 0, &c->matcher_bytes);
    }
    hx_matcher_destroy(c->matcher);
    hx_grammar_release(c->grammar);
    free(c->ending.ids);
}

/* ---- Masks ---------------------------------------------------------------------------------- */

static bool ends_reasoning(const hx_constraint *c) {
    return c->ending.count > 0 && (c->forced > 0 || (c->is_reasoning && c->budget == 0));
}

bool hx_constraint_is_masked(const hx_constraint *c) {
    return c->grammar || ends_reasoning(c);
}

/* Gives whether the matcher can be used. A failure is kept for when the next token comes. */
static bool catch_up(hx_constraint *c) {
    for (int64_t i = 0; i < c->untaken_count && c->failure.status == HX_OK; i++) {
        hx_keep_failure(&c->failure, hx_matcher_advance(c->matcher, c->untaken[i]));
    }
    c->untaken_count = 0;
    return c->matcher && c->failure.status == HX_OK;
}

static bool allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static hx_status fill_from_grammar(hx_constraint *c, uint32_t *mask) {
    HX_TRY(hx_matcher_mask(c->matcher, mask));
    for (int64_t i = 0; i < c->words; i++) {
        if (mask[i]) {
            return HX_OK;
        }
    }
    return HX_FAIL(HX_ERROR_DATA, "the model has no token for what the constraint needs next");
}

/* The grammar puts off the end of the reasoning while a character is incomplete. */
static void fill_first(hx_constraint *c, uint32_t *mask) {
    const size_t bytes = (size_t)c->words * sizeof *mask;
    if (catch_up(c)) {
        hx_keep_failure(&c->failure, fill_from_grammar(c, mask));
    }
    if (!c->matcher || c->failure.status != HX_OK) {
        memset(mask, -1, bytes);
    }
    const int32_t token = ends_reasoning(c) ? c->ending.ids[c->forced] : -1;
    if (token >= 0 && allows(mask, token)) {
        memset(mask, 0, bytes);
        mask[token / 32] = 1U << token % 32;
    }
}

/* Fills the mask that follows `count` drafts, and gives whether it could. */
static bool fill_after(hx_constraint *c, const int32_t *drafts, int64_t count, uint32_t *masks) {
    uint32_t *mask = masks + count * c->words;
    if (!c->matcher || c->failure.status != HX_OK || !allows(mask - c->words, drafts[count - 1])) {
        return false;
    }
    hx_keep_failure(&c->failure, hx_matcher_mask_after(c->matcher, drafts, count, mask));
    return hx_matcher_looks_ahead(c->matcher);
}

void hx_constraint_fill(hx_constraint *c, const int32_t *drafts, int64_t count, uint32_t *masks) {
    fill_first(c, masks);
    c->foreseen = 1;
    while (c->foreseen <= count && fill_after(c, drafts, c->foreseen, masks)) {
        c->foreseen++;
    }
    if (c->matcher && c->failure.status == HX_OK) {
        hx_keep_failure(&c->failure, count_matcher(c));
    }
    memset(masks + c->foreseen * c->words, -1,
           (size_t)((count + 1 - c->foreseen) * c->words) * sizeof *masks);
}

/* Only the reply parser knows when the reasoning is due to end, so no mask foresees that. */
bool hx_constraint_foresaw_next(const hx_constraint *c) {
    return !ends_reasoning(c) && (!c->matcher || c->untaken_count < c->foreseen);
}

bool hx_constraint_takes_drafts(const hx_constraint *c) {
    return !ends_reasoning(c) && (!c->matcher || hx_matcher_looks_ahead(c->matcher));
}

/* The last token is left out, since the model may join it with what follows. */
int64_t hx_constraint_forced(hx_constraint *c, const hx_tokenizer *tokenizer, int32_t *tokens,
                             int64_t most) {
    char text[MOST_FORCED_BYTES];
    size_t length = 0;
    if (most == 0 || !catch_up(c)) {
        return 0;
    }
    hx_keep_failure(&c->failure, hx_matcher_forced_text(c->matcher, text, sizeof text, &length));
    hx_token_list list = {0};
    const bool is_encoded = length > 1 && hx_tokenizer_encode(tokenizer, text, length,
                                                              HX_ENCODE_MIDDLE, &list) == HX_OK;
    const int64_t count = is_encoded ? hx_min((int64_t)list.count - 1, most) : 0;
    for (int64_t i = 0; i < count; i++) {
        tokens[i] = list.ids[i];
    }
    free(list.ids);
    return count;
}

void hx_constraint_add(hx_constraint *c, int32_t token, bool is_reasoning) {
    const bool was_forced = ends_reasoning(c) && token == c->ending.ids[c->forced];
    c->forced = was_forced ? (c->forced + 1) % c->ending.count : 0;
    c->budget -= c->is_reasoning && c->budget > 0;
    c->is_reasoning = is_reasoning;
    if (c->matcher) {
        c->untaken[c->untaken_count++] = token;
    }
}
