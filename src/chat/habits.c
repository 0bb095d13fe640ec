/* Learns what a template can express, by rendering small conversations and looking for their words
 * in the result. */
#include <stdio.h>
#include <string.h>

#include "chat/dialect.h"
#include "chat/effort.h"
#include "chat/toolset.h"

enum { MAX_PROBES = 64, MAX_LEAD_IN = 256 };

#define CALL(id) "{'id':'" id "','function':{'name':'f','arguments':{'a':'@'}}}"
#define TOOLS "[{'type':'function','function':{'name':'@'}}]"

/* A probe's script has a letter for each message. In their JSON, ' is a quote and @ a new word. */
static const struct {
    char letter;
    const char *json;
} MESSAGES[] = {
    {'s', "{'role':'system','content':'@'}"},
    {'u', "{'role':'user','content':'@'}"},
    {'a', "{'role':'assistant','content':'@'}"},
    {'e', "{'role':'assistant','content':''}"},
    {'c', "{'role':'assistant','tool_calls':[" CALL("1") "]}"},
    {'b', "{'role':'assistant','content':'@','tool_calls':[" CALL("1") "]}"},
    {'t', "{'role':'assistant','reasoning':'@','tool_calls':[" CALL("1") "]}"},
    {'p', "{'role':'assistant','tool_calls':[" CALL("1") "," CALL("2") "]}"},
    {'1', "{'role':'tool','tool_call_id':'1','content':'@'}"},
    {'2', "{'role':'tool','tool_call_id':'2','content':'@'}"},
};

typedef struct probe {
    const hx_dialect *dialect;
    const char *script;
    const char *fields; /* more of the request */
    bool in_order;      /* the words must keep their order, but for the first */
    bool reads_back;

    int words;
    bool shown;    /* every word */
    uint64_t hash; /* of the text, or 0 if the template failed */
} probe;

static hx_str word(hx_heap *h, int number) {
    char text[32];
    snprintf(text, sizeof text, "Zymurgy%d", number);
    return hx_str_own(h, text);
}

static void put_json(hx_builder *out, probe *p, const char *json) {
    for (; *json; json++) {
        if (*json == '@') {
            hx_put(out, word(out->heap, p->words++));
        } else {
            hx_put_char(out, *json == '\'' ? '"' : (hx_char)*json);
        }
    }
}

static hx_value request_of(hx_heap *h, probe *p) {
    hx_builder json = {.heap = h};
    put_json(&json, p, "{");
    put_json(&json, p, p->fields ? p->fields : "");
    put_json(&json, p, "'messages':[");
    for (const char *letter = p->script; *letter; letter++) {
        for (size_t i = 0; i < HX_COUNT_OF(MESSAGES); i++) {
            put_json(&json, p, MESSAGES[i].letter == *letter ? MESSAGES[i].json : "");
        }
        put_json(&json, p, letter[1] ? "," : "]}");
    }
    return hx_from_json(h, hx_built(&json));
}

/* Whether the text, as a reply, is a call whose arguments hold the second word. */
static bool is_call(hx_heap *h, const hx_reply_form *form, hx_str text) {
    size_t length = 0;
    const char *bytes = hx_str_encode(h, text, &length);
    hx_parser parser;
    const bool is_read = hx_parser_init(&parser, form, NULL, 0) == HX_OK &&
                         hx_parser_add(&parser, bytes, length) == HX_OK &&
                         hx_parser_finish(&parser, true) == HX_OK;
    bool found = false;
    for (hx_piece kind; is_read && (kind = hx_pieces_next(&parser.out, &bytes, &length));) {
        found |= kind == HX_PIECE_ARGUMENTS && memmem(bytes, length, "Zymurgy1", 8);
    }
    hx_parser_free(&parser);
    return found;
}

/* The markers of one convention may turn up in a template that follows another. So the call that it
 * shows must read as one, without any repair of its markers. Where the call starts is not known. */
static bool reads_back(hx_heap *h, const hx_dialect *d, hx_str text) {
    hx_convention strict = *d->convention;
    strict.slips = NULL;
    const hx_value tools = hx_from_json(h, hx_str_own(h, "[{\"function\":{\"name\":\"f\"}}]"));
    const hx_reply_form form = {&strict, .tools = hx_toolset_create(h, tools)};
    const int64_t at = hx_str_find(h, text, word(h, 1), 0);
    const int64_t first = hx_max(hx_str_find(h, text, word(h, 0), 0), at - MAX_LEAD_IN);
    for (int64_t start = at; start > first; start--) {
        if (is_call(h, &form, hx_str_slice(text, start, hx_min(at + MAX_LEAD_IN, text.length)))) {
            return true;
        }
    }
    return false;
}

static void run_probe(hx_heap *h, void *context) {
    probe *p = context;
    hx_reply_form form;
    const hx_str text = hx_dialect_render(h, p->dialect, request_of(h, p), &form);
    int64_t at = hx_str_find(h, text, word(h, 0), 0) < 0 ? -1 : 0;
    for (int i = 1; i < p->words && at >= 0; i++) {
        at = hx_str_find(h, text, word(h, i), p->in_order ? at : 0);
    }
    p->shown = at >= 0 && (!p->reads_back || reads_back(h, p->dialect, text));
    p->hash = 1;
    for (int64_t i = 0; i < text.length; i++) {
        p->hash = (p->hash ^ hx_code(text.chars[i])) * 0x100000001b3;
    }
}

static probe tried(const hx_heap *h, probe p) {
    hx_heap scratch = {.limits = h->limits};
    scratch.limits.steps /= MAX_PROBES; /* so that all probes together stay within the limit */
    hx_heap_run(&scratch, run_probe, &p);
    hx_heap_free(&scratch);
    return p;
}

static bool shows(const hx_heap *h, const hx_dialect *d, const char *script) {
    return tried(h, (probe){d, .script = script}).shown;
}

static void learn_tools(const hx_heap *h, hx_dialect *d) {
    const probe with_tool = {d, "u", .fields = "'tools':" TOOLS ","};
    d->habits.needs_descriptions = !tried(h, with_tool).shown;
    d->habits.shows_tools = tried(h, with_tool).shown;
    /* Llama's template puts the tools in the first user message. */
    d->habits.takes_no_user &=
        !d->habits.shows_tools || tried(h, (probe){d, "s", .fields = with_tool.fields}).shown;
}

static void learn_text_beside_calls(const hx_heap *h, hx_dialect *d) {
    hx_habits *habits = &d->habits;
    const bool has_opener = d->convention->calls && d->convention->calls->marker;
    bool shown = shows(h, d, "ub1");
    if (!shown && has_opener && !habits->takes_repeated_roles) {
        habits->needs_text_spliced = true;
        shown = tried(h, (probe){d, "ub1aub1", .in_order = true}).shown;
        habits->needs_text_spliced = shown;
    }
    habits->shows_text_beside_calls = shown;
}

static void learn_calls(const hx_heap *h, hx_dialect *d) {
    hx_habits *habits = &d->habits;
    bool shown = false;
    for (int variant = 0; variant < 4 && !shown; variant++) {
        habits->needs_null_content = variant & 1;
        habits->needs_string_arguments = variant & 2;
        shown = shows(h, d, "uc1");
    }
    habits->shows_calls = shown;
    habits->needs_null_content &= shown;
    habits->needs_string_arguments &= shown;
    habits->has_unreadable_calls = shown && !tried(h, (probe){d, "uc1", .reads_back = true}).shown;
    habits->shows_results = shows(h, d, "uc1");
    habits->takes_user_after_result = shows(h, d, "uc1u");
    habits->shows_results_without_call = shows(h, d, "ua1");
    habits->shows_parallel_calls = shows(h, d, "up12");
    learn_text_beside_calls(h, d);
    habits->needs_reasoning_as_part = d->convention->has_reasoning_parts && !shows(h, d, "ut1");
    habits->needs_reasoning_as_part &= shows(h, d, "ut1");
}

static uint64_t rendering_at(const hx_heap *h, const hx_dialect *d, const char *effort) {
    char fields[128];
    snprintf(fields, sizeof fields,
             "'reasoning_effort':'high','chat_template_kwargs':{'reasoning_effort':'%s'},", effort);
    return tried(h, (probe){d, "u", .fields = fields}).hash;
}

static bool quotes(const char *source, const char *name) {
    char single[16];
    char twice[16];
    snprintf(single, sizeof single, "'%s'", name);
    snprintf(twice, sizeof twice, "\"%s\"", name);
    return strstr(source, single) || strstr(source, twice);
}

/* A template knows the levels that it names. If it also gives other words a meaning, by passing
 * them on or by having a level without a name, it takes the usual three as they are. */
static unsigned known_efforts(const hx_heap *h, const hx_dialect *d, const char *source) {
    const uint64_t other = rendering_at(h, d, "other");
    bool takes_others = other != 0;
    unsigned known = 0;
    for (int level = 0; level < HX_EFFORTS; level++) {
        const char *name = hx_effort_names[level];
        const uint64_t named = quotes(source, name) ? rendering_at(h, d, name) : 0;
        known |= named ? 1U << level : 0;
        takes_others &= named != other;
    }
    return known | (takes_others ? 7U << HX_EFFORT_LOW : 0);
}

/* llama.cpp takes a name, such as "chatml", in place of a template. As Jinja that is plain text. */
static void check_reads_messages(hx_heap *h, const hx_dialect *d) {
    const uint64_t one = tried(h, (probe){d, .script = "u"}).hash;
    if (one != 0 && one == tried(h, (probe){d, "u", .words = 10}).hash) {
        hx_raise(h, "the chat template leaves out the user's text, as the mere name of one does; "
                    "give the Jinja text of the model's own as `template_text`");
    }
}

hx_dialect hx_dialect_learn(hx_heap *h, hx_str source, hx_str bos, hx_str eos) {
    const char *text = hx_str_encode(h, source, NULL);
    hx_dialect d = {
        .parsed = hx_template_parse(h, source),
        .convention = hx_convention_of(text),
        .habits = {true, true, true, true, true, true, true, true, true, true, true, true,
                   .takes_no_user = true},
        .bos = bos,
        .eos = eos,
    };
    hx_habits *habits = &d.habits;
    habits->needs_tool_list = !shows(h, &d, "u");
    check_reads_messages(h, &d);
    habits->takes_empty_answer = shows(h, &d, "ueu");
    habits->takes_repeated_roles = shows(h, &d, "uuaau");
    habits->takes_answer_first = shows(h, &d, "au");
    habits->shows_later_system = tried(h, (probe){&d, "suasu", .in_order = true}).shown;
    habits->shows_first_system = shows(h, &d, "su") && (shows(h, &d, "sua") || !shows(h, &d, "ua"));
    habits->takes_no_user = shows(h, &d, "s");
    learn_tools(h, &d);
    learn_calls(h, &d);
    d.reasons =
        d.convention->framing || strstr(text, hx_reasoning_marker(d.convention, HX_PART_START));
    d.efforts = strstr(text, "reasoning_effort") ? known_efforts(h, &d, text) : 0;
    return d;
}
