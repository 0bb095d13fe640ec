#include "chat/convention.h"

#include <string.h>

#include "chat/repair.h"

enum {
    TEXT = HX_PART_START | HX_PART_CONTENT,
    CALL = HX_PART_ENVELOPE | HX_PART_NAME | HX_PART_JSON | HX_PART_GAP | HX_PART_BARE,
};

/* ---- Reasoning ------------------------------------------------------------------------------ */

static const hx_rule THINK[] = {
    {HX_PART_START | HX_PART_REASONING, "<think>", HX_PART_REASONING},
    {HX_PART_START | HX_PART_REASONING | HX_PART_ENVELOPE, "</think>", HX_PART_START},
    {0},
};

static const hx_rule MISTRAL_THINK[] = {
    {TEXT, "[THINK]", HX_PART_REASONING},
    {HX_PART_START | HX_PART_REASONING | HX_PART_ENVELOPE, "[/THINK]", HX_PART_START},
    {0},
};

static const hx_rule GEMMA_THOUGHT[] = {
    {TEXT, "<|channel>thought", HX_PART_REASONING},
    {TEXT | HX_PART_REASONING, "<channel|>", HX_PART_START},
    {0},
};

/* A header's words decide which part really follows <|message|>. */
static const hx_rule HARMONY[] = {
    {TEXT | HX_PART_REASONING | HX_PART_HEADER | HX_PART_JSON, "<|end|>", HX_PART_HEADER},
    {TEXT | HX_PART_REASONING | HX_PART_HEADER, "<|start|>", HX_PART_HEADER},
    {TEXT | HX_PART_REASONING | HX_PART_HEADER, "<|channel|>", HX_PART_HEADER},
    {HX_PART_HEADER, "<|constrain|>", HX_PART_HEADER},
    {HX_PART_HEADER, "<|message|>", HX_PART_CONTENT},
    {0},
};

#define HARMONY_NEXT "<|end|><|start|>assistant"
#define HARMONY_FINAL "<|channel|>final<|message|>"

static const hx_framing HARMONY_FRAMING = {
    .before_reasoning = "<|channel|>analysis<|message|>",
    .before_content = HARMONY_FINAL,
    .next = HARMONY_NEXT,
    .next_content = HARMONY_NEXT HARMONY_FINAL,
    .start = "",
    .end = "",
    .ends_with_content = true,
};

/* A header holds at most a name, and the marker after it tells the message's kind. */
#define INKLING_START "<|message_model|>"
#define INKLING_THINKING "<|content_thinking|>"
#define INKLING_TEXT "<|content_text|>"
#define INKLING_END "<|end_message|>"

enum { FRAMED = TEXT | HX_PART_REASONING | HX_PART_HEADER };

static const hx_rule INKLING_MESSAGES[] = {
    {FRAMED | HX_PART_ENVELOPE, INKLING_END, HX_PART_HEADER},
    {FRAMED | HX_PART_ENVELOPE, INKLING_START, HX_PART_HEADER},
    {FRAMED, INKLING_THINKING, HX_PART_REASONING},
    {FRAMED, INKLING_TEXT, HX_PART_START},
    {0},
};

static const hx_framing INKLING_FRAMING = {
    .before_reasoning = INKLING_THINKING,
    .before_content = INKLING_TEXT,
    .next = INKLING_END INKLING_START,
    .next_content = INKLING_END INKLING_START INKLING_TEXT,
    .start = INKLING_START,
    .end = INKLING_END,
};

/* ---- Calls ---------------------------------------------------------------------------------- */

static const hx_rule NO_MARKERS[] = {{0}};

static const hx_rule HERMES[] = {
    {TEXT | HX_PART_ENVELOPE, "<tool_call>", HX_PART_ENVELOPE},
    {HX_PART_ENVELOPE, "</tool_call>", HX_PART_START},
    {0},
};

static const hx_rule GRANITE[] = {
    {TEXT | HX_PART_ENVELOPE, "<|tool_call|>", HX_PART_ENVELOPE},
    {TEXT | HX_PART_ENVELOPE, "<tool_call>", HX_PART_ENVELOPE},
    {0},
};

static const hx_rule LLAMA[] = {
    {TEXT, "<|python_tag|>", HX_PART_START},
    {HX_PART_START, "{", HX_PART_ENVELOPE},
    {0},
};

/* Older models write a JSON list, and newer ones name[CALL_ID]id[ARGS]{...}. */
static const hx_rule MISTRAL[] = {
    {TEXT | CALL, "[TOOL_CALLS]", HX_PART_NAME},
    {HX_PART_NAME, "[", HX_PART_ENVELOPE},
    {HX_PART_NAME, "[CALL_ID]", HX_PART_GAP},
    {HX_PART_NAME | HX_PART_GAP, "[ARGS]", HX_PART_JSON},
    {HX_PART_NAME, "{", HX_PART_JSON},
    {0},
};

static const hx_rule QWEN_XML[] = {
    {TEXT, "<tool_call>", HX_PART_NAME},
    {HX_PART_NAME, "<function=", HX_PART_NAME},
    {HX_PART_NAME, ">", HX_PART_GAP},
    {HX_PART_GAP, "<parameter=", HX_PART_KEY},
    {HX_PART_KEY, ">", HX_PART_VALUE},
    {HX_PART_VALUE, "</parameter>", HX_PART_GAP},
    {HX_PART_GAP, "</function>", HX_PART_START},
    {HX_PART_START | CALL, "</tool_call>", HX_PART_START},
    {0},
};

static const hx_rule GLM[] = {
    {TEXT, "<tool_call>", HX_PART_NAME},
    {HX_PART_NAME | HX_PART_GAP, "<arg_key>", HX_PART_KEY},
    {HX_PART_KEY, "</arg_key>", HX_PART_GAP},
    {HX_PART_GAP, "<arg_value>", HX_PART_VALUE},
    {HX_PART_VALUE, "</arg_value>", HX_PART_GAP},
    {CALL, "</tool_call>", HX_PART_START},
    {0},
};

static const hx_rule MINIMAX[] = {
    {TEXT, "<minimax:tool_call>", HX_PART_START},
    {HX_PART_START, "<invoke name=\"", HX_PART_NAME},
    {HX_PART_NAME, "\">", HX_PART_GAP},
    {HX_PART_GAP, "<parameter name=\"", HX_PART_KEY},
    {HX_PART_KEY, "\">", HX_PART_VALUE},
    {HX_PART_VALUE, "</parameter>", HX_PART_GAP},
    {HX_PART_GAP, "</invoke>", HX_PART_START},
    {TEXT | CALL, "</minimax:tool_call>", HX_PART_START},
    {0},
};

static const hx_rule KIMI[] = {
    {TEXT | HX_PART_REASONING, "<|tool_calls_section_begin|>", HX_PART_START},
    {TEXT, "<|tool_call_begin|>", HX_PART_NAME},
    {HX_PART_NAME, "<|tool_call_argument_begin|>", HX_PART_JSON},
    {TEXT | CALL, "<|tool_call_end|>", HX_PART_START},
    {TEXT | CALL, "<|tool_calls_section_end|>", HX_PART_START},
    {0},
};

/* V3 and R1 write the name after the separator, and fence the JSON. V3.1 writes it before. */
static const hx_rule DEEPSEEK[] = {
    {TEXT | HX_PART_REASONING, "<｜tool▁calls▁begin｜>", HX_PART_START},
    {TEXT, "<｜tool▁call▁begin｜>", HX_PART_NAME},
    {TEXT, "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", HX_PART_NAME},
    {HX_PART_NAME, "<｜tool▁sep｜>", HX_PART_JSON},
    {HX_PART_NAME, "\n", HX_PART_JSON},
    {TEXT | CALL, "```<｜tool▁call▁end｜>", HX_PART_START},
    {TEXT | CALL, "<｜tool▁call▁end｜>", HX_PART_START},
    {TEXT | CALL, "<｜tool▁calls▁end｜>", HX_PART_START},
    {0},
};

static const hx_rule GEMMA[] = {
    {TEXT | HX_PART_REASONING, "<|tool_call>call:", HX_PART_NAME},
    {HX_PART_NAME, "{", HX_PART_BARE},
    {HX_PART_BARE, HX_RAW_QUOTE_MARKER, HX_PART_QUOTED},
    {TEXT | CALL, "<tool_call|>", HX_PART_START},
    {0},
};

static const hx_rule INKLING[] = {
    {FRAMED | HX_PART_ENVELOPE, "<|content_invoke_tool_json|>", HX_PART_ENVELOPE},
    {0},
};

/* ---- Slips ---------------------------------------------------------------------------------- */

enum { TAGGED = HX_PART_GAP | HX_PART_KEY | HX_PART_VALUE };

static const hx_rule HARMONY_SLIPS[] = {
    {HX_PART_JSON, "<|start|>", HX_PART_HEADER},
    {HX_PART_JSON, "<|channel|>", HX_PART_HEADER},
    {0},
};

static const hx_rule HERMES_SLIPS[] = {
    {HX_PART_START, "{", HX_PART_ENVELOPE},
    {HX_PART_START | HX_PART_ENVELOPE, "</tool_call>", HX_PART_START},
    {0},
};

static const hx_rule GRANITE_SLIPS[] = {
    {HX_PART_START, "[", HX_PART_ENVELOPE},
    {HX_PART_START, "{", HX_PART_ENVELOPE},
    {HX_PART_ENVELOPE, "</tool_call>", HX_PART_START},
    {0},
};

static const hx_rule MISTRAL_SLIPS[] = {
    {HX_PART_GAP, "{", HX_PART_JSON},
    {0},
};

static const hx_rule QWEN_XML_SLIPS[] = {
    {TEXT | HX_PART_GAP, "<function=", HX_PART_NAME},
    {TEXT | HX_PART_NAME, "<function name=", HX_PART_NAME},
    {CALL, "<tool_call>", HX_PART_NAME},
    {HX_PART_NAME, "[", HX_PART_ENVELOPE},
    {HX_PART_NAME | HX_PART_GAP, "{", HX_PART_JSON},
    {HX_PART_NAME | TAGGED, "<parameter=", HX_PART_KEY},
    {HX_PART_NAME | TAGGED, "<parameter name=", HX_PART_KEY},
    {HX_PART_KEY, "\n", HX_PART_VALUE},
    {TAGGED, "</parameter>", HX_PART_GAP},
    {HX_PART_VALUE, "</parameter\n", HX_PART_GAP},
    {HX_PART_START | CALL | TAGGED, "</function>", HX_PART_START},
    {TAGGED, "</tool_call>", HX_PART_START},
    {0},
};

static const hx_rule GLM_SLIPS[] = {
    {CALL, "<tool_call>", HX_PART_NAME},
    {HX_PART_NAME, "[", HX_PART_ENVELOPE},
    {HX_PART_NAME, "{", HX_PART_JSON},
    {TAGGED, "<arg_key>", HX_PART_KEY},
    {HX_PART_KEY, "<arg_value>", HX_PART_VALUE},
    {TAGGED, "</arg_value>", HX_PART_GAP},
    {HX_PART_START | TAGGED, "</tool_call>", HX_PART_START},
    {0},
};

static const hx_rule MINIMAX_SLIPS[] = {
    {TEXT | CALL, "<invoke name=", HX_PART_NAME},
    {HX_PART_NAME, ">", HX_PART_GAP},
    {HX_PART_GAP, "{", HX_PART_JSON},
    {HX_PART_NAME | TAGGED, "<parameter name=", HX_PART_KEY},
    {HX_PART_KEY, ">", HX_PART_VALUE},
    {TAGGED, "</parameter>", HX_PART_GAP},
    {HX_PART_START | CALL | TAGGED, "</invoke>", HX_PART_START},
    {TAGGED, "</minimax:tool_call>", HX_PART_START},
    {0},
};

static const hx_rule KIMI_SLIPS[] = {
    {CALL, "<|tool_call_begin|>", HX_PART_NAME},
    {HX_PART_NAME, "{", HX_PART_JSON},
    {0},
};

static const hx_rule DEEPSEEK_SLIPS[] = {
    {CALL, "<｜tool▁call▁begin｜>", HX_PART_NAME},
    {CALL, "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", HX_PART_NAME},
    {HX_PART_NAME, "{", HX_PART_JSON},
    {0},
};

static const hx_rule GEMMA_SLIPS[] = {
    {TEXT, "<|tool_call>", HX_PART_NAME},
    {HX_PART_START, "call:", HX_PART_NAME},
    {CALL, "<|tool_call>call:", HX_PART_NAME},
    {HX_PART_NAME, "(", HX_PART_BARE},
    {0},
};

/* The first whose signs are all there wins. */
static const hx_convention CONVENTIONS[] = {
    {"harmony",
     {"<|channel|>", "<|message|>"},
     HARMONY,
     NO_MARKERS,
     HARMONY_SLIPS,
     .framing = &HARMONY_FRAMING},
    {"inkling",
     {INKLING_START, INKLING_TEXT},
     INKLING_MESSAGES,
     INKLING,
     .framing = &INKLING_FRAMING},
    {"gemma", {"<|tool_call>"}, GEMMA_THOUGHT, GEMMA, .slips = GEMMA_SLIPS},
    {"kimi", {"<|tool_calls_section_begin|>"}, THINK, KIMI, KIMI_SLIPS, .ids = HX_IDS_BY_NAME},
    {"deepseek-v3",
     {"<｜tool▁calls▁begin｜>", "```json"},
     THINK,
     DEEPSEEK,
     DEEPSEEK_SLIPS,
     .instructions =
         "To call tools, reply in exactly this form, with one inner block for each "
         "call:\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n"
         "```json\nARGUMENTS\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
    {"deepseek-v3.1",
     {"<｜tool▁calls▁begin｜>"},
     THINK,
     DEEPSEEK,
     DEEPSEEK_SLIPS,
     .instructions = "To call tools, reply in exactly this form, with one inner block for each "
                     "call:\n<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>"
                     "JSON_ARGUMENTS<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
    {"glm", {"<arg_key>", "<tool_call>"}, THINK, GLM, .slips = GLM_SLIPS},
    {"minimax", {"<minimax:tool_call>"}, THINK, MINIMAX, .slips = MINIMAX_SLIPS},
    {"qwen-xml",
     {"<function=", "<parameter="},
     THINK,
     QWEN_XML,
     QWEN_XML_SLIPS,
     .values_on_own_lines = true},
    {"mistral",
     {"[TOOL_CALLS]"},
     MISTRAL_THINK,
     MISTRAL,
     MISTRAL_SLIPS,
     .has_reasoning_parts = true,
     .ids = HX_IDS_OF_NINE},
    /* Its templates ask for <|tool_call|>, but the models write, and follow, <tool_call>. */
    {"granite", {"<|tool_call|>"}, THINK, GRANITE, GRANITE_SLIPS, .replay = {"<tool_call>[", "]"}},
    {"hermes",
     {"<tool_call>"},
     THINK,
     HERMES,
     HERMES_SLIPS,
     .replay = {"<tool_call>\n", "\n</tool_call>"}},
    {"llama", {"<|start_header_id|>", "\"parameters\""}, THINK, LLAMA, .only_known_names = true},
    {"plain", .reasoning = THINK},
};

const hx_convention *hx_convention_of(const char *template_source) {
    const hx_convention *c = CONVENTIONS;
    while ((c->signs[0] && !strstr(template_source, c->signs[0])) ||
           (c->signs[1] && !strstr(template_source, c->signs[1]))) {
        c++;
    }
    return c;
}

const char *hx_reasoning_marker(const hx_convention *convention, hx_part to) {
    const hx_rule *rule = convention->reasoning;
    while (rule->marker && rule->to != to) {
        rule++;
    }
    return rule->marker;
}
