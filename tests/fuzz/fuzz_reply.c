/* The parser of reasoning and tool calls. The first byte picks a convention, and the rest is a
 * reply. Its pieces must be UTF-8, in a possible order, and the same whether it comes whole or a
 * byte at a time. */
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "chat/parser.h"
#include "fuzz.h"

static const char TOOLS[] =
    "[{\"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"n\": {\"type\": [\"number\", \"string\"]}}}}}]";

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

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) {
        return 0;
    }
    const hx_convention *convention = hx_convention_of(SIGNS[data[0] % HX_COUNT_OF(SIGNS)]);
    const hx_reply_form form = {convention, size % 5 == 0, size % 7 == 0, TOOLS};
    record whole = {0};
    record bytewise = {0};
    parse(&form, data + 1, size - 1, size - 1, &whole);
    parse(&form, data + 1, size - 1, 1, &bytewise);
    EXPECT(whole.length == bytewise.length && memcmp(whole.text, bytewise.text, whole.length) == 0);
    free(whole.text);
    free(bytewise.text);
    return 0;
}
