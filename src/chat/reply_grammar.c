#include "chat/reply_grammar.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "chat/markers.h"
#include "grammar/schema.h"

/* ---- How each family writes calls ----------------------------------------------------------- */

/* Phrases (see grammar.h). A family may have several rows, and then the model picks one. */
typedef struct call_syntax {
    const char *convention;
    const char *open, *before_name, *after_name, *after_arguments;
    const char *between; /* two calls; NULL where a reply has just one */
    const char *close;
    hx_notation notation;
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

static const call_syntax CALLS[] = {
    {"harmony",
     "",
     "<|channel|>commentary to=functions.",
     " <|constrain|>json<|message|>",
     "",
     NULL,
     "",
     {0}},
    {"gemma", "", "<|tool_call>call:", "", "<tool_call|>", "", "", {.quote = "<|\"|>"}},
    {"kimi",
     "<|tool_calls_section_begin|>",
     "<|tool_call_begin|>functions.",
     "<|tool_call_argument_begin|>",
     "<|tool_call_end|>",
     "",
     "<|tool_calls_section_end|>",
     {0}},
    {"deepseek-v3", DEEPSEEK("function<｜tool▁sep｜>", "\n```json\n", "\n```"), {0}},
    {"deepseek-v3.1", DEEPSEEK("", "<｜tool▁sep｜>", ""), {0}},
    {"glm",
     "",
     "<tool_call>",
     "~",
     "</tool_call>",
     "~",
     "",
     {.tags = &GLM_TAGS, .value_end = "</arg_value>"}},
    {"qwen-xml",
     "",
     "<tool_call>\n<function=",
     ">\n",
     "</function>\n</tool_call>",
     "~",
     "",
     {.tags = &QWEN_TAGS, .value_end = "</parameter>"}},
    {"mistral", "", "[TOOL_CALLS]", "[ARGS]", "", "", "", {0}},
    {"mistral", "[TOOL_CALLS]~[~", ENVELOPE("", "arguments", ""), ",~", "~]", {0}},
    {"granite", "<|tool_call|>~[~", ENVELOPE("", "arguments", ""), ",~", "~]", {0}},
    {"granite", "<tool_call>~[~", ENVELOPE("", "arguments", ""), ",~", "~]", {0}},
    {"hermes", "", ENVELOPE("<tool_call>~", "arguments", "~</tool_call>"), "~", "", {0}},
    {"llama", "", ENVELOPE("", "parameters", ""), NULL, "", {0}},
    {"llama", "<|python_tag|>", ENVELOPE("", "parameters", ""), NULL, "", {0}},
};

/* gpt-oss frames every message. */
#define HARMONY_NEXT "<|end|><|start|>assistant"
#define HARMONY_FINAL "<|channel|>final<|message|>"
#define HARMONY_ANALYSIS "<|channel|>analysis<|message|>"

const char *hx_end_of_reasoning(const hx_reply_form *form) {
    if (!form->convention->has_headers) {
        return hx_reasoning_marker(form->convention, HX_PART_START);
    }
    return form->tools ? HARMONY_NEXT : HARMONY_NEXT HARMONY_FINAL;
}

/* ---- Building ------------------------------------------------------------------------------- */

enum { BRIEF_STEPS = 1000000, BRIEF_BYTES = 8 << 20 };

typedef struct builder {
    hx_grammar *grammar;
    const hx_reply_form *form;
    bool brief;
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

static int32_t checked(const builder *b, int32_t start) {
    if (start == HX_DEAD_END) {
        hx_raise(&b->grammar->heap, "no output was found that would satisfy it");
    }
    return start;
}

static int32_t arguments_rule(builder *b, hx_value tool, hx_notation notation) {
    const hx_value parameters = hx_field(tool, "parameters");
    snprintf(b->field, sizeof b->field, "tools[%" PRId64 "].function.parameters",
             hx_field(tool, "index").integer);
    notation.only_objects = true;
    notation.misread = misread;
    notation.reader = hx_lookup(&b->grammar->heap, *b->form->tools, hx_field(tool, "name"));
    const hx_value schema = hx_is_absent(parameters) ? hx_boolean(true) : parameters;
    return checked(b, hx_grammar_schema(b->grammar, schema, &notation));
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
        names = hx_grammar_either(
            g, names, hx_grammar_text(g, hx_field(tools.items[i], "name").string, rest));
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

static int32_t write_content(builder *b) {
    hx_grammar *g = b->grammar;
    const hx_demands *demands = &b->form->demands;
    snprintf(b->field, sizeof b->field, "%s", demands->field);
    if (demands->form == HX_CONTENT_REGEX) {
        return hx_grammar_match(g, hx_grammar_regex(g, demands->content), HX_RULE_END);
    }
    const hx_value value = hx_grammar_read_json(g, demands->content);
    if (demands->form == HX_CONTENT_CHOICES) {
        return hx_grammar_match(g, hx_dfa_of_words(&g->heap, *value.list), HX_RULE_END);
    }
    return hx_grammar_call(g, hx_grammar_schema(g, value, &(hx_notation){0}), HX_RULE_END);
}

/* All that follows the reasoning. */
static int32_t write_answer(builder *b) {
    hx_grammar *g = b->grammar;
    const hx_demands *demands = &b->form->demands;
    const bool has_headers = b->form->convention && b->form->convention->has_headers;
    const int32_t calls = demands->tools ? write_any_calls(b) : HX_DEAD_END;
    if (demands->forces_call) {
        return calls;
    }
    const int32_t after_text = hx_grammar_either(g, HX_RULE_END, has_headers ? HX_DEAD_END : calls);
    const int32_t content = demands->form == HX_CONTENT_FREE
                                ? hx_grammar_match(g, free_text(b, HX_PART_CONTENT), after_text)
                                : checked(b, write_content(b));
    const char *header = has_headers && !b->form->continues ? HARMONY_FINAL : "";
    return hx_grammar_either(g, calls, hx_grammar_phrase(g, header, content));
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
    const int32_t answer = write_answer(b);
    if (!form->convention) {
        /* Many vocabularies start a word with a space, and JSON may follow one. */
        return hx_grammar_phrase(g, form->demands.form == HX_CONTENT_SCHEMA ? "~" : "", answer);
    }
    if (!form->demands.may_reason && !form->starts_in_reasoning) {
        return answer;
    }
    const bool has_headers = form->convention->has_headers;
    const int32_t end = has_headers ? hx_grammar_phrase(g, HARMONY_NEXT, answer)
                                    : hx_grammar_phrase(g, hx_end_of_reasoning(form),
                                                        hx_grammar_phrase(g, "~", answer));
    const int32_t reasoning = hx_grammar_match(g, free_text(b, HX_PART_REASONING), end);
    const char *open =
        has_headers ? HARMONY_ANALYSIS : hx_reasoning_marker(form->convention, HX_PART_REASONING);
    if (form->starts_in_reasoning) {
        return reasoning;
    }
    /* Some models start with a line end, which only a pattern or a choice would mind. */
    const bool allows_space = !has_headers && form->demands.form <= HX_CONTENT_SCHEMA;
    return hx_grammar_phrase(g, allows_space ? "~" : "",
                             hx_grammar_either(g, answer, hx_grammar_phrase(g, open, reasoning)));
}

hx_status hx_reply_grammar(const hx_lexicon *lexicon, const hx_reply_form *form, bool brief,
                           hx_grammar **grammar) {
    builder b = {.form = form, .brief = brief};
    const hx_status status = hx_grammar_create(lexicon, write_reply, &b, grammar);
    return status == HX_OK
               ? HX_OK
               : HX_FAIL(status, "`%s` can't be enforced: %s", b.field, hx_last_error());
}
