/* The parser of reasoning and tool calls. The first byte picks a convention, and the rest is a
 * reply. Its pieces must be UTF-8, in a possible order, and the same whether it comes whole or a
 * byte at a time. The arguments of every call that was not cut off must be a JSON object. */
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "chat/parser.h"
#include "chat/toolset.h"
#include "fuzz.h"
#include "template/json.h"

static const char TOOLS[] =
    "[{\"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"n\": {\"type\": [\"number\", \"string\"]},"
    "\"l\": {\"type\": \"array\"}, \"i\": {\"type\": \"integer\"}}}}}]";

/* One template for each convention, as far as telling them apart goes. */
static const char *const SIGNS[] = {
    "<|channel|><|message|>",
    "<|tool_call>",
    "<|tool_calls_section_begin|>",
    "<｜tool▁calls▁begin｜>",
    "<arg_key><tool_call>",
    "<function=<parameter=",
    "[TOOL_CALLS]",
    "<|tool_call|>",
    "<tool_call>",
    "<|start_header_id|>\"parameters\"",
};

typedef struct record {
    FILE *out;
    char *text;
    size_t length;
    hx_piece last;
} record;

static void expect_utf8(const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        const ptrdiff_t size =
            utf8proc_iterate((const uint8_t *)text + at, (ptrdiff_t)(length - at), &(int32_t){0});
        EXPECT(size > 0);
        at += (size_t)size;
    }
}

static void take_pieces(hx_parser *parser, record *r) {
    const char *text = NULL;
    size_t length = 0;
    for (hx_piece kind; (kind = hx_pieces_next(&parser->out, &text, &length)); r->last = kind) {
        expect_utf8(text, length);
        EXPECT(r->last != HX_PIECE_END);
        EXPECT(kind != HX_PIECE_ARGUMENTS || r->last == HX_PIECE_CALL || r->last == kind);
        if (kind != r->last || kind == HX_PIECE_CALL) {
            fprintf(r->out, "\xff%d", kind);
        }
        fwrite(text, 1, length, r->out);
    }
}

static void parse(const hx_reply_form *form, const uint8_t *data, size_t size, size_t step,
                  record *r) {
    static const char *const STOPS[] = {"éé!", "\n\nQ"};
    hx_parser parser;
    EXPECT((r->out = open_memstream(&r->text, &r->length)) != NULL);
    EXPECT(hx_parser_init(&parser, form, STOPS, HX_COUNT_OF(STOPS)) == HX_OK);
    for (size_t at = 0; at < size; at += step) {
        EXPECT(hx_parser_add(&parser, (const char *)data + at, step) == HX_OK);
        take_pieces(&parser, r);
    }
    EXPECT(hx_parser_finish(&parser, size % 2) == HX_OK);
    take_pieces(&parser, r);
    hx_parser_free(&parser);
    fclose(r->out);
}

/* In a record, \xff and a digit start each piece. */
static void expect_valid_arguments(hx_heap *h, const record *r) {
    const char *end = r->text + r->length;
    for (const char *at = r->text; (at = memmem(at, (size_t)(end - at),
                                                "\xff"
                                                "4",
                                                2));) {
        at += 2;
        const char *next = memchr(at, '\xff', (size_t)(end - at));
        const bool is_last = !next || (r->last != HX_PIECE_END && !memmem(at, (size_t)(end - at),
                                                                          "\xff"
                                                                          "3",
                                                                          2));
        const hx_str json = hx_str_decode(h, at, (size_t)((next ? next : end) - at), HX_OWN);
        EXPECT(is_last || hx_try_json(h, json).kind == HX_DICT);
    }
}

typedef struct input {
    const uint8_t *data;
    size_t size;
} input;

static void check(hx_heap *h, void *context) {
    const uint8_t *data = ((input *)context)->data;
    const size_t size = ((input *)context)->size;
    const hx_reply_form form = {
        .convention = hx_convention_of(SIGNS[data[0] % HX_COUNT_OF(SIGNS)]),
        .starts_in_reasoning = size % 5 == 0,
        .one_call = size % 7 == 0,
        .tools = hx_toolset_create(h, hx_from_json(h, hx_str_own(h, TOOLS))),
    };
    record whole = {0};
    record bytewise = {0};
    parse(&form, data + 1, size - 1, size - 1, &whole);
    parse(&form, data + 1, size - 1, 1, &bytewise);
    EXPECT(whole.length == bytewise.length && memcmp(whole.text, bytewise.text, whole.length) == 0);
    expect_valid_arguments(h, &whole);
    free(whole.text);
    free(bytewise.text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    hx_heap heap = {.limits = hx_template_limits};
    heap.limits.depth = 1 << 12;
    EXPECT(size < 2 || hx_heap_run(&heap, check, &(input){data, size}) == HX_OK);
    hx_heap_free(&heap);
    return 0;
}
