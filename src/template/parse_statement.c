/* Statements. Block assignments, filter blocks, macros and call blocks become plain `set` and
 * print statements of special expressions. */
#include "template/syntax.h"
#include "template/template.h"

static hx_node *parse_body(hx_cursor *p);

/* Parses from the end of an opening tag to the word of its closing one. */
static hx_node *parse_block(hx_cursor *p, const char *end) {
    hx_expect(p, "%}");
    hx_node *body = parse_body(p);
    hx_expect(p, end);
    return body;
}

/* The same for a block that `break` and `continue` can't leave. */
static hx_node *parse_closed_block(hx_cursor *p, const char *end) {
    const int loops = p->loops;
    p->loops = 0;
    hx_node *body = parse_block(p, end);
    p->loops = loops;
    return body;
}

static hx_node *parse_target(hx_cursor *p);

static hx_node *parse_one_target(hx_cursor *p) {
    if (hx_accept(p, "(")) {
        hx_descend(p->heap);
        hx_node *inner = parse_target(p);
        hx_ascend(p->heap);
        hx_expect(p, ")");
        return inner;
    }
    hx_node *node = hx_node_new(p, HX_NODE_NAME, NULL, NULL);
    node->name = hx_expect_word(p);
    if (hx_accept(p, ".")) {
        node = hx_node_new(p, HX_NODE_ATTRIBUTE, node, NULL);
        node->name = hx_expect_word(p);
    }
    return node;
}

static hx_node *parse_target(hx_cursor *p) {
    hx_node *last = parse_one_target(p);
    if (!hx_sees(p, ",")) {
        return last;
    }
    hx_node *tuple = hx_node_new(p, HX_NODE_CONTAINER, NULL, NULL);
    tuple->items = last;
    while (hx_accept(p, ",")) {
        last = last->next = parse_one_target(p);
    }
    return tuple;
}

static hx_node *parse_if(hx_cursor *p) {
    hx_node *first = NULL;
    hx_node **tail = &first;
    do {
        hx_node *branch = *tail = hx_node_new(p, HX_NODE_IF, NULL, NULL);
        branch->a = hx_parse_tuple(p, false);
        hx_expect(p, "%}");
        branch->body = parse_body(p);
        tail = &branch->otherwise;
    } while (hx_accept(p, "elif"));
    if (hx_accept(p, "else")) {
        *tail = parse_block(p, "endif");
    } else {
        hx_expect(p, "endif");
    }
    return first;
}

static hx_node *parse_for(hx_cursor *p) {
    hx_node *node = hx_node_new(p, HX_NODE_FOR, parse_target(p), NULL);
    hx_expect(p, "in");
    node->b = hx_parse_tuple(p, false);
    node->c = hx_accept(p, "if") ? hx_parse_expression(p) : NULL;
    hx_expect(p, "%}");
    p->loops++;
    node->body = parse_body(p);
    p->loops--;
    if (hx_accept(p, "else")) {
        node->otherwise = parse_block(p, "endfor");
    } else {
        hx_expect(p, "endfor");
    }
    return node;
}

/* A block's text, through the filters of its opening tag. */
static hx_node *parse_capture(hx_cursor *p, bool starts_with_filter, const char *end) {
    hx_node *capture = hx_node_new(p, HX_NODE_CAPTURE, NULL, NULL);
    hx_node *node = starts_with_filter ? hx_parse_filter(p, capture) : capture;
    while (hx_accept(p, "|")) {
        node = hx_parse_filter(p, node);
    }
    capture->body = parse_closed_block(p, end);
    return node;
}

static hx_node *parse_set(hx_cursor *p) {
    hx_node *node = hx_node_new(p, HX_NODE_SET, parse_target(p), NULL);
    node->b = hx_accept(p, "=") ? hx_parse_tuple(p, true) : parse_capture(p, false, "endset");
    return node;
}

/* Follows the opening parenthesis. */
static hx_node *parse_parameters(hx_cursor *p) {
    hx_node *first = NULL;
    for (hx_node **tail = &first; !hx_accept(p, ")"); tail = &(*tail)->next) {
        if (first) {
            hx_expect(p, ",");
        }
        *tail = hx_node_new(p, HX_NODE_NAME, NULL, NULL);
        (*tail)->name = hx_expect_word(p);
        (*tail)->a = hx_accept(p, "=") ? hx_parse_expression(p) : NULL;
    }
    return first;
}

static hx_node *parse_macro(hx_cursor *p) {
    hx_node *name = hx_node_new(p, HX_NODE_NAME, NULL, NULL);
    hx_node *macro = hx_node_new(p, HX_NODE_MACRO, NULL, NULL);
    name->name = hx_expect_word(p);
    hx_expect(p, "(");
    macro->items = parse_parameters(p);
    macro->body = parse_closed_block(p, "endmacro");
    return hx_node_new(p, HX_NODE_SET, name, macro);
}

static hx_node *parse_call(hx_cursor *p) {
    hx_node *caller = hx_node_new(p, HX_NODE_MACRO, NULL, NULL);
    caller->keyword = hx_str_own(p->heap, "caller");
    caller->items = hx_accept(p, "(") ? parse_parameters(p) : NULL;
    hx_node *call = hx_parse_expression(p);
    if (call->kind != HX_NODE_CALL) {
        hx_unexpected(p, "a call");
    }
    caller->body = parse_closed_block(p, "endcall");
    caller->next = call->items;
    call->items = caller;
    return hx_node_new(p, HX_NODE_PRINT, call, NULL);
}

static hx_node *parse_with(hx_cursor *p) {
    hx_node *node = hx_node_new(p, HX_NODE_WITH, NULL, NULL);
    for (hx_node **tail = &node->items; !hx_sees(p, "%}"); tail = &(*tail)->next) {
        if (node->items) {
            hx_expect(p, ",");
        }
        *tail = hx_node_new(p, HX_NODE_SET, parse_target(p), NULL);
        hx_expect(p, "=");
        (*tail)->b = hx_parse_expression(p);
    }
    node->body = parse_block(p, "endwith");
    return node;
}

static hx_node *parse_filter_block(hx_cursor *p) {
    return hx_node_new(p, HX_NODE_PRINT, parse_capture(p, true, "endfilter"), NULL);
}

/* transformers' mark on the assistant's text, which changes no output. */
static hx_node *parse_generation(hx_cursor *p) {
    return hx_node_new(p, HX_NODE_PRINT, parse_capture(p, false, "endgeneration"), NULL);
}

/* Gives NULL for a word that begins no statement. */
static hx_node *parse_statement(hx_cursor *p) {
    static const struct {
        const char *word;
        hx_node *(*parse)(hx_cursor *p);
    } STATEMENTS[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"call", parse_call},
        {"with", parse_with},
        {"filter", parse_filter_block},
        {"generation", parse_generation},
    };
    for (size_t i = 0; i < HX_COUNT_OF(STATEMENTS); i++) {
        if (hx_accept(p, STATEMENTS[i].word)) {
            return STATEMENTS[i].parse(p);
        }
    }
    if (p->loops > 0 && hx_accept(p, "break")) {
        return hx_node_new(p, HX_NODE_BREAK, NULL, NULL);
    }
    return p->loops > 0 && hx_accept(p, "continue") ? hx_node_new(p, HX_NODE_CONTINUE, NULL, NULL)
                                                    : NULL;
}

static hx_node *parse_piece(hx_cursor *p) {
    hx_node *node = NULL;
    if (p->at->kind == HX_LEX_TEXT) {
        node = hx_node_new(p, HX_NODE_PRINT, hx_node_new(p, HX_NODE_CONSTANT, NULL, NULL), NULL);
        node->a->value = hx_string(p->at++->text);
    } else if (hx_accept(p, "{{")) {
        node = hx_node_new(p, HX_NODE_PRINT, hx_parse_tuple(p, true), NULL);
        hx_expect(p, "}}");
    } else if (hx_accept(p, "{%") && (node = parse_statement(p))) {
        hx_expect(p, "%}");
    }
    return node;
}

/* Stops at the end, or at the word of a tag such as `endif`. */
static hx_node *parse_body(hx_cursor *p) {
    hx_node *first = NULL;
    hx_descend(p->heap);
    for (hx_node **tail = &first; (*tail = parse_piece(p)); tail = &(*tail)->next) {
    }
    hx_ascend(p->heap);
    return first;
}

const hx_template *hx_template_parse(hx_heap *h, hx_str source) {
    hx_cursor p = {.heap = h, .at = hx_lex(h, source)};
    hx_node *root = hx_node_new(&p, HX_NODE_CAPTURE, NULL, NULL);
    root->body = parse_body(&p);
    if (p.at->kind != HX_LEX_END) {
        hx_unexpected(&p, "a statement that chat templates may use");
    }
    h->line = 0;
    return root;
}
