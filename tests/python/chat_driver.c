/* Lets the Python tests reach the template interpreter and the reply parser, without a model.
 *
 * It reads a JSON list of cases, and prints a list of results, or of {"error": ...}:
 *   {"template", "variables"}: the rendered text
 *   {"template", "request"}: the same for a request in OpenAI's form, with the text that is not the
 *       template's own as "foreign", and the steps and bytes that it took as "work"
 *   {"template", "request", "reply", "stop", "completed"}: the pieces of a reply to that request,
 *       whose bytes are given as Latin-1. It is an error if any cut of the bytes changes them.
 *       "tokens" may follow the reply; those that start with < are control tokens. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "chat/dialect.h"
#include "template/json.h"
#include "template/print.h"

enum { MAX_INPUT_BYTES = 64 << 20 };

typedef struct test_case {
    hx_value given;
    hx_value result;
    hx_parser parser;
} test_case;

static void take_pieces(hx_heap *h, hx_parser *parser, hx_value pieces) {
    static const char *const NAMES[] = {"", "content", "reasoning", "call", "arguments", "end"};
    const char *bytes = NULL;
    size_t length = 0;
    for (hx_piece kind; (kind = hx_pieces_next(&parser->out, &bytes, &length));) {
        const hx_str text = hx_str_decode(h, bytes, length, HX_OWN);
        hx_value *last =
            hx_truth(pieces) ? pieces.list->items[pieces.list->count - 1].list->items : NULL;
        if (last && hx_is_word(last[0], NAMES[kind]) && kind != HX_PIECE_CALL) {
            last[1].string = hx_str_join(h, last[1].string, text);
        } else {
            hx_append(h, pieces,
                      hx_pair(h, hx_string(hx_str_own(h, NAMES[kind])), hx_string(text)));
        }
    }
}

/* Feeds the first `cut` bytes, and then the others `step` at a time. */
static hx_value parse(hx_heap *h, test_case *c, const hx_reply_form *form, int64_t cut,
                      int64_t step) {
    const hx_str reply = hx_field(c->given, "reply").string;
    const hx_list given_stops = hx_iterate(h, hx_field(c->given, "stop"));
    char *bytes = hx_take(h, reply.length, 1);
    const char **stops = hx_take(h, given_stops.count, sizeof *stops);
    for (int64_t i = 0; i < reply.length; i++) {
        bytes[i] = (char)hx_str_at(reply, i);
    }
    for (int64_t i = 0; i < given_stops.count; i++) {
        stops[i] = hx_str_encode(h, given_stops.items[i].string, NULL);
    }
    const hx_value pieces = hx_container(h, HX_LIST);
    hx_parser_free(&c->parser);
    bool good = hx_parser_init(&c->parser, form, stops, given_stops.count) == HX_OK;
    for (int64_t at = 0, end = cut; at < reply.length; end = hx_min(at + step, reply.length)) {
        good = good && hx_parser_add(&c->parser, bytes + at, (size_t)(end - at)) == HX_OK;
        take_pieces(h, &c->parser, pieces);
        at = end;
    }
    const hx_list tokens = hx_iterate(h, hx_field(c->given, "tokens"));
    for (int64_t i = 0; i < tokens.count; i++) {
        const char *text = hx_str_encode(h, tokens.items[i].string, NULL);
        good = good && (text[0] == '<' ? hx_parser_add_control
                                       : hx_parser_add)(&c->parser, text, strlen(text)) == HX_OK;
    }
    if (!good || hx_parser_finish(&c->parser, hx_truth(hx_field(c->given, "completed"))) != HX_OK) {
        hx_raise(h, "%s", hx_last_error());
    }
    take_pieces(h, &c->parser, pieces);
    return pieces;
}

static hx_value parse_at_every_cut(hx_heap *h, test_case *c, const hx_reply_form *form) {
    const int64_t length = hx_field(c->given, "reply").string.length;
    const hx_value bytewise = parse(h, c, form, 0, 1);
    for (int64_t cut = 0; cut <= length; cut++) {
        if (!hx_equal(h, parse(h, c, form, cut, length), bytewise)) {
            hx_raise(h, "a cut after %d bytes changes the pieces", (int)cut);
        }
    }
    return bytewise;
}

static void set_text(hx_heap *h, hx_value result, hx_str text) {
    hx_builder foreign = {.heap = h};
    for (int64_t i = 0; i < text.length; i++) {
        hx_put(&foreign, hx_str_slice(text, i, i + (hx_origin(text.chars[i]) != HX_OWN)));
    }
    hx_set_field(h, result, "text", hx_string(text));
    hx_set_field(h, result, "foreign", hx_string(hx_built(&foreign)));
}

/* As the library reads a request: from UTF-8, and only the fields that count. */
static hx_value read_request(hx_heap *h, hx_value given) {
    size_t length = 0;
    const hx_heap before = *h;
    const hx_str text =
        given.kind == HX_STRING ? given.string : hx_to_json(h, given, &(hx_json_style){0});
    const char *json = hx_str_encode(h, text, &length);
    h->steps = before.steps; /* that was no work of the library's */
    h->bytes = before.bytes;
    return hx_select_json(h, json, length, hx_request_fields);
}

static void run_case(hx_heap *h, void *context) {
    test_case *c = context;
    const hx_str source = hx_str_with_origin(h, hx_field(c->given, "template").string, HX_OWN);
    const hx_value variables = hx_field(c->given, "variables");
    c->result = hx_container(h, HX_DICT);
    if (variables.kind == HX_DICT) {
        set_text(h, c->result, hx_template_render(h, hx_template_parse(h, source), variables));
    } else {
        const hx_dialect dialect =
            hx_dialect_learn(h, source, hx_str_own(h, "<s>"), hx_str_own(h, "</s>"));
        hx_reply_form form;
        set_text(
            h, c->result,
            hx_dialect_render(h, &dialect, read_request(h, hx_field(c->given, "request")), &form));
        hx_set_field(h, c->result, "convention",
                     hx_string(hx_str_own(h, dialect.convention->name)));
        hx_set_field(h, c->result, "work", hx_integer(h->steps + h->bytes));
        if (hx_field(c->given, "reply").kind == HX_STRING) {
            hx_set_field(h, c->result, "pieces", parse_at_every_cut(h, c, &form));
        }
    }
    fputs(hx_str_encode(h, hx_to_json(h, c->result, &(hx_json_style){.ascii = true}), NULL),
          stdout);
}

static void run_cases(hx_heap *h, void *context) {
    const hx_list cases =
        hx_iterate(h, hx_from_json(h, hx_str_decode(h, context, strlen(context), HX_FOREIGN)));
    for (int64_t i = 0; i < cases.count; i++) {
        test_case c = {.given = cases.items[i]};
        hx_heap heap = {.limits = hx_template_limits};
        fputs(i == 0 ? "[" : ",", stdout);
        if (hx_heap_run(&heap, run_case, &c) != HX_OK) {
            const hx_value message = hx_string(hx_str_own(h, hx_last_error()));
            printf("{\"error\": %s}",
                   hx_str_encode(h, hx_to_json(h, message, &(hx_json_style){0}), NULL));
        }
        hx_parser_free(&c.parser);
        hx_heap_free(&heap);
    }
    puts("]");
}

int main(void) {
    static char input[MAX_INPUT_BYTES];
    hx_heap heap = {.limits = hx_template_limits};
    const bool good = fread(input, 1, sizeof input - 1, stdin) > 0 &&
                      hx_heap_run(&heap, run_cases, input) == HX_OK;
    hx_heap_free(&heap);
    fputs(good ? "" : hx_last_error(), stderr);
    return good ? EXIT_SUCCESS : EXIT_FAILURE;
}
