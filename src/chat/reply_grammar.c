#include "chat/reply_grammar.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "chat/markers.h"
#include "grammar/schema.h"
#include "template/json.h"

/* ---- How each family writes calls ----------------------------------------------------------- */

/* Phrases (see grammar.h). A family may have several rows, and then the model picks one. */
typedef struct call_syntax {
    const char *convention;
    const char *open, *before_name, *after_name, *after_arguments;
    const char *between; /* two calls; NULL where a reply has just one */
    const char *close;
    hx_notation notation;
    const char *between_names; /* where a call has its name twice */
} call_syntax;

#define ENVELOPE(before, arguments, after)                                                         \
    before "{~\"name\":~\"", "\",~\"" arguments "\":~", "~}" after
#define DEEPSEEK(before_name, after_name, after_arguments)                                         \
    "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>" before_name, after_name,                     \
        after_arguments "<｜tool▁call▁end｜>", "~", "<｜tool▁calls▁end｜>"

static const hx_object_syntax QWEN_TAGS = {"", "<parameter=", ">\n", "\n</parameter>\n", "", "",
                                           ""};
static const hx_object_syntax GLM_TAGS = {
    "", "<arg_key>", "</arg_key>~<arg_value>", "</arg_value>~", "", "", ""};
static const hx_object_syntax MINIMAX_TAGS = {
    "", "<parameter name=\"", "\">", "</parameter>\n", "", "", ""};

static const call_syntax CALLS[] = {
    {"harmony", "", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "",
     NULL, "", .notation = {0}},
    {"inkling", "", "", "\",~\"args\":~", "~}<|end_message|>", "<|message_model|>", "",
     .between_names = "<|content_invoke_tool_json|>{~\"name\":~\""},
    {"gemma", "", "<|tool_call>call:", "", "<tool_call|>", "", "", .notation = {.quote = "<|\"|>"}},
    {"kimi", "<|tool_calls_section_begin|>", "<|tool_call_begin|>functions.",
     "<|tool_call_argument_begin|>", "<|tool_call_end|>", "", "<|tool_calls_section_end|>",
     .notation = {0}},
    {"deepseek-v3", DEEPSEEK("function<｜tool▁sep｜>", "\n```json\n", "\n```"), .notation = {0}},
    {"deepseek-v3.1", DEEPSEEK("", "<｜tool▁sep｜>", ""), .notation = {0}},
    {"glm", "", "<tool_call>", "~", "</tool_call>", "~", "",
     .notation = {.tags = &GLM_TAGS, .value_end = "</arg_value>"}},
    {"minimax", "<minimax:tool_call>\n", "<invoke name=\"", "\">\n", "</invoke>\n", "",
     "</minimax:tool_call>", .notation = {.tags = &MINIMAX_TAGS, .value_end = "</parameter>"}},
    {"qwen-xml", "", "<tool_call>\n<function=", ">\n", "</function>\n</tool_call>", "~", "",
     .notation = {.tags = &QWEN_TAGS, .value_end = "</parameter>"}},
    {"mistral", "", "[TOOL_CALLS]", "[ARGS]", "", "", "", .notation = {0}},
    {"mistral", "[TOOL_CALLS]~[~", ENVELOPE("", "arguments", ""), ",~", "~]", .notation = {0}},
    {"granite", "<|tool_call|>~[~", ENVELOPE("", "arguments", ""), ",~", "~]", .notation = {0}},
    {"granite", "<tool_call>~[~", ENVELOPE("", "arguments", ""), ",~", "~]", .notation = {0}},
    {"hermes", "", ENVELOPE("<tool_call>~", "arguments", "~</tool_call>"), "~", "",
     .notation = {0}},
    {"llama", "", ENVELOPE("", "parameters", ""), NULL, "", .notation = {0}},
    {"llama", "<|python_tag|>", ENVELOPE("", "parameters", ""), NULL, "", .notation = {0}},
};

const char *hx_end_of_reasoning(const hx_reply_form *form) {
    const hx_framing *framing = form->convention->framing;
    if (!framing) {
        return hx_reasoning_marker(form->convention, HX_PART_START);
    }
    return form->tools ? framing->next : framing->next_content;
}

/* ---- Building ------------------------------------------------------------------------------- */

enum { BRIEF_STEPS = 1000000, BRIEF_BYTES = 8 << 20 };

typedef struct builder {
    hx_grammar *grammar;
    const hx_reply_form *form;
    bool brief;
    bool frees_loose_tools; /* their arguments may be any object */
    bool held_loose_tools;
    char field[64]; /* that is being worked on */
} builder;

/* Text that the reply parser leaves in one part. */
static const hx_dfa *free_text(const builder *b, hx_part part) {
    const hx_rule *tables[] = {hx_rules_of(b->form, HX_REASONING_TABLE),
                               hx_rules_of(b->form, HX_CALL_TABLE)};
    const hx_dfa *text = &hx_any_text;
    for (size_t i = 0; i < HX_COUNT_OF(tables); i++) {
        for (const hx_rule *rule = tables[i]; rule->marker; rule++) {
            const bool anywhere = rule->from & (int)part;
            if (anywhere || (part == HX_PART_CONTENT && rule->from & HX_PART_START)) {
                text = hx_grammar_avoid(b->grammar, text, rule->marker, !anywhere);
            }
        }
    }
    return text;
}

/* The reply parser takes plain text for whatever other type it spells, if the parameter may have
 * that type. `parameters` is a tool's entry in a toolset. */
static const char *misread(hx_heap *h, const void *parameters, hx_str key) {
    static const struct {
        int64_t kinds;
        const char *pattern;
    } SPELLINGS[] = {
        {1 << HX_NONE, "|null|None"},
        {1 << HX_BOOLEAN, "|[tT]rue|[fF]alse"},
        {1 << HX_INTEGER | 1 << HX_REAL, "|-?\\d+(\\.\\d+)?([eE][+-]?\\d+)?"},
        {1 << HX_LIST, "|\\[[^]*\\]"},
        {1 << HX_DICT, "|\\{[^]*\\}"},
    };
    const hx_value *known = hx_lookup(h, *(const hx_value *)parameters, hx_string(key));
    const int64_t kinds = known && known->integer ? known->integer : -1;
    hx_builder pattern = {.heap = h};
    hx_put_ascii(&pattern, "[\\s\\x1c-\\x1f\\x85]*([]", HX_OWN);
    for (size_t i = 0; i < HX_COUNT_OF(SPELLINGS); i++) {
        hx_put_ascii(&pattern, kinds & SPELLINGS[i].kinds ? SPELLINGS[i].pattern : "", HX_OWN);
    }
    hx_put_ascii(&pattern, ")[\\s\\x1c-\\x1f\\x85]*", HX_OWN);
    return kinds == 1 << HX_STRING ? NULL : hx_str_encode(h, hx_built(&pattern), NULL);
}

typedef struct arguments {
    hx_grammar *grammar;
    hx_value schema;
    hx_notation notation;
    int32_t rule;
} arguments;

static void compile_arguments(hx_heap *h, void *context) {
    (void)h;
    arguments *a = context;
    a->rule =
        hx_grammar_require(a->grammar, hx_grammar_schema(a->grammar, a->schema, &a->notation));
}

/* A tool that isn't strict is never refused for its schema: at worst it takes any object. */
static int32_t arguments_rule(builder *b, hx_value tool, hx_notation notation) {
    hx_heap *h = &b->grammar->heap;
    if (hx_is_absent(hx_field(tool, "index"))) {
        return HX_DEAD_END;
    }
    snprintf(b->field, sizeof b->field, "tools[%" PRId64 "].function.parameters",
             hx_field(tool, "index").integer);
    notation.only_objects = true;
    notation.is_loose = hx_truth(hx_field(tool, "loose"));
    notation.misread = misread;
    notation.reader = hx_lookup(h, *b->form->tools, hx_field(tool, "name"));
    arguments a = {b->grammar, hx_field(tool, "parameters"), notation, HX_DEAD_END};
    if (notation.is_loose && !b->frees_loose_tools) {
        b->held_loose_tools = true;
        if (hx_heap_try(h, compile_arguments, &a)) {
            return a.rule;
        }
    }
    a.schema = notation.is_loose || hx_is_absent(a.schema) ? hx_boolean(true) : a.schema;
    compile_arguments(h, &a);
    return a.rule;
}

static int32_t write_calls(const builder *b, const call_syntax *syntax, hx_list tools,
                           const int32_t *rules) {
    hx_grammar *g = b->grammar;
    const int32_t after = hx_grammar_declare(g);
    const int32_t after_arguments = hx_grammar_phrase(g, syntax->after_arguments, after);
    int32_t names = HX_DEAD_END;
    for (int64_t i = 0; i < tools.count; i++) {
        int32_t rest =
            hx_grammar_phrase(g, syntax->after_name, hx_grammar_call(g, rules[i], after_arguments));
        if (b->form->convention->ids == HX_IDS_BY_NAME) {
            rest = hx_grammar_match(g, hx_grammar_regex(g, ":\\d{1,4}"), rest);
        }
        const hx_str name = hx_field(tools.items[i], "name").string;
        if (syntax->between_names) {
            rest = hx_grammar_phrase(g, syntax->between_names, hx_grammar_text(g, name, rest));
        }
        names = hx_grammar_either(g, names, hx_grammar_text(g, name, rest));
    }
    const int32_t call = hx_grammar_phrase(g, syntax->before_name, names);
    const int32_t more = syntax->between && !b->form->one_call
                             ? hx_grammar_phrase(g, syntax->between, call)
                             : HX_DEAD_END;
    hx_grammar_define(g, after,
                      hx_grammar_either(g, more, hx_grammar_phrase(g, syntax->close, HX_RULE_END)));
    return hx_grammar_phrase(g, syntax->open, call);
}

static int32_t write_any_calls(builder *b) {
    hx_grammar *g = b->grammar;
    snprintf(b->field, sizeof b->field, "tools");
    const hx_list tools = *hx_grammar_read_json(g, b->form->demands.tools).list;
    int32_t *rules = hx_take(&g->heap, tools.count, sizeof *rules);
    int32_t start = HX_DEAD_END;
    for (size_t row = 0, found = 0; row < HX_COUNT_OF(CALLS); row++) {
        if (strcmp(CALLS[row].convention, b->form->convention->name) != 0) {
            continue;
        }
        for (int64_t i = 0; i < tools.count && found == 0; i++) {
            rules[i] = arguments_rule(b, tools.items[i], CALLS[row].notation);
        }
        found++;
        start = hx_grammar_either(g, start, write_calls(b, &CALLS[row], tools, rules));
    }
    return start;
}

/* ---- Content that a reader must not take for anything else ---------------------------------- */

/* Llama's calls have no marker. markers.c knows them by how they start. */
static bool has_bare_calls(const hx_reply_form *form) {
    return form->tools && form->convention && form->convention->only_known_names;
}

/* The schema of the objects that might start so. */
static const hx_value *bare_call(hx_heap *h, hx_value toolset) {
    static const char SCHEMA[] = "{\"type\": \"object\", \"required\": [\"name\", \"parameters\"], "
                                 "\"properties\": {\"name\": {\"enum\": []}}}";
    hx_value *schema = HX_NEW(h, hx_value);
    *schema = hx_from_json(h, hx_str_own(h, SCHEMA));
    const hx_value names = hx_field(hx_field(hx_field(*schema, "properties"), "name"), "enum");
    for (int64_t i = 0; i < toolset.list->count; i += 2) {
        hx_append(h, names, toolset.list->items[i]);
    }
    return schema;
}

static const hx_dfa *unlike_calls(const builder *b, const hx_dfa *text) {
    static const char BARE_CALL[] =
        "[ \t\r\n]*\\{[ \t\r\n]*\"name\":[ \t\r\n]*\"[^\"]*\",[ \t\r\n]*\"parameters\":[^]*";
    hx_grammar *g = b->grammar;
    const bool could_match = !hx_dfa_is_empty(text);
    for (const hx_rule *rule = hx_rules_of(b->form, HX_CALL_TABLE); rule->marker; rule++) {
        if (rule->from & HX_PART_START) {
            text = rule->marker[0] == '{'
                       ? hx_dfa_intersect(&g->heap, text, hx_grammar_regex(g, BARE_CALL), true)
                       : hx_grammar_avoid(g, text, rule->marker, true);
        }
    }
    if (could_match && hx_dfa_is_empty(text)) {
        g->obstacle = "all that it allows would be read as a tool call; leave out the tools";
    }
    return text;
}

typedef struct content {
    const hx_dfa *text; /* of a pattern or of choices, and else NULL */
    int32_t start;
} content;

static content compile_content(builder *b, int32_t calls) {
    hx_grammar *g = b->grammar;
    const hx_reply_form *form = b->form;
    const hx_demands *demands = &form->demands;
    if (demands->forces_call) {
        return (content){NULL, HX_DEAD_END};
    }
    const hx_framing *framing = form->convention ? form->convention->framing : NULL;
    const int32_t end = hx_grammar_phrase(g, framing ? framing->end : "", HX_RULE_END);
    if (demands->form == HX_CONTENT_FREE) {
        if (framing) {
            calls = framing->ends_with_content ? HX_DEAD_END
                                               : hx_grammar_phrase(g, framing->next, calls);
        }
        const int32_t next = hx_grammar_either(g, end, calls);
        return (content){NULL, hx_grammar_match(g, free_text(b, HX_PART_CONTENT), next)};
    }
    snprintf(b->field, sizeof b->field, "%s", demands->field);
    if (demands->form == HX_CONTENT_SCHEMA) {
        const hx_notation json = {
            .excluded = has_bare_calls(form) ? bare_call(&g->heap, *form->tools) : NULL};
        const int32_t rule = hx_grammar_schema(g, hx_grammar_read_json(g, demands->content), &json);
        return (content){NULL, hx_grammar_call(g, hx_grammar_require(g, rule), end)};
    }
    const hx_dfa *text = unlike_calls(
        b, demands->form == HX_CONTENT_REGEX
               ? hx_grammar_regex(g, demands->content)
               : hx_dfa_of_words(&g->heap, *hx_grammar_read_json(g, demands->content).list));
    return (content){text, hx_grammar_require(g, hx_grammar_match(g, text, end))};
}

/* ---- The whole reply ------------------------------------------------------------------------ */

/* The reader drops up to two line ends here, so content that starts with one needs both. */
static int32_t write_after_reasoning(const builder *b, content c, int32_t calls) {
    hx_grammar *g = b->grammar;
    if (b->form->demands.form == HX_CONTENT_FREE) {
        return hx_grammar_phrase(g, "~", hx_grammar_either(g, calls, c.start));
    }
    const int32_t on_first_line =
        c.text ? hx_grammar_match(
                     g, hx_dfa_intersect(&g->heap, c.text, hx_grammar_regex(g, "\n[^]*"), true),
                     HX_RULE_END)
               : c.start;
    const int32_t spaced =
        hx_grammar_either(g, hx_grammar_match(g, hx_grammar_regex(g, "\n?"), on_first_line),
                          hx_grammar_phrase(g, "\n\n", c.start));
    return hx_grammar_either(g, hx_grammar_phrase(g, "~", calls), spaced);
}

/* From the text of the reasoning on. */
static int32_t write_reasoning(const builder *b, const char *end, int32_t next) {
    return hx_grammar_match(b->grammar, free_text(b, HX_PART_REASONING),
                            hx_grammar_phrase(b->grammar, end, next));
}

static int32_t write_with_headers(const builder *b, content c, int32_t calls) {
    hx_grammar *g = b->grammar;
    const hx_framing *framing = b->form->convention->framing;
    const char *header = b->form->continues ? "" : framing->before_content;
    const int32_t answer = hx_grammar_either(g, calls, hx_grammar_phrase(g, header, c.start));
    const int32_t reasoning = write_reasoning(b, framing->next, answer);
    if (b->form->starts_in_reasoning) {
        return reasoning;
    }
    const int32_t first =
        hx_grammar_either(g, answer, hx_grammar_phrase(g, framing->before_reasoning, reasoning));
    const bool may_start = *framing->start && !b->form->continues;
    return may_start ? hx_grammar_either(g, first, hx_grammar_phrase(g, framing->start, first))
                     : first;
}

static int32_t write_with_markers(const builder *b, content c, int32_t calls) {
    hx_grammar *g = b->grammar;
    const hx_reply_form *form = b->form;
    if (!form->demands.may_reason && !form->starts_in_reasoning) {
        return hx_grammar_either(g, calls, c.start);
    }
    const int32_t reasoning =
        write_reasoning(b, hx_end_of_reasoning(form), write_after_reasoning(b, c, calls));
    if (form->starts_in_reasoning) {
        return reasoning;
    }
    /* Text that starts as reasoning does can still come after some. */
    const char *open = hx_reasoning_marker(form->convention, HX_PART_REASONING);
    const int32_t at_once =
        c.text ? hx_grammar_match(g, hx_grammar_avoid(g, c.text, open, true), HX_RULE_END)
               : c.start;
    /* Some models start with a line end, which only a pattern or a choice would mind. */
    return hx_grammar_phrase(g, c.text ? "" : "~",
                             hx_grammar_either(g, hx_grammar_either(g, calls, at_once),
                                               hx_grammar_phrase(g, open, reasoning)));
}

static int32_t write_reply(hx_grammar *g, void *context) {
    builder *b = context;
    const hx_reply_form *form = b->form;
    b->grammar = g;
    if (b->brief) {
        g->heap.limits.steps = BRIEF_STEPS;
        g->heap.limits.bytes = BRIEF_BYTES;
        g->heap.at_limit = HX_ERROR_FULL;
    }
    const int32_t calls = form->demands.tools ? write_any_calls(b) : HX_DEAD_END;
    const content c = compile_content(b, calls);
    if (!form->convention) {
        /* Many vocabularies start a word with a space, and JSON may follow one. */
        return hx_grammar_phrase(g, c.text ? "" : "~", c.start);
    }
    return (form->convention->framing ? write_with_headers : write_with_markers)(b, c, calls);
}

hx_status hx_reply_grammar(const hx_lexicon *lexicon, const hx_reply_form *form, bool brief,
                           hx_grammar **grammar) {
    builder b = {.form = form, .brief = brief};
    hx_status status = hx_grammar_create(lexicon, write_reply, &b, grammar);
    if (status == HX_ERROR_DATA && b.held_loose_tools) { /* they may have used up a limit */
        b.frees_loose_tools = true;
        status = hx_grammar_create(lexicon, write_reply, &b, grammar);
    }
    return status == HX_OK
               ? HX_OK
               : HX_FAIL(status, "`%s` can't be enforced: %s", b.field, hx_last_error());
}
