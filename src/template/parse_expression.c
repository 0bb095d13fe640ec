/* Expressions, by recursive descent in the order of Jinja's precedence. */
#include "template/syntax.h"

/* ---- The cursor ----------------------------------------------------------------------------- */

hx_node *hx_node_new(hx_cursor *p, hx_node_kind kind, hx_node *a, hx_node *b) {
    hx_node *node = HX_NEW(p->heap, hx_node);
    *node = (hx_node){.kind = kind, .line = p->at->line, .a = a, .b = b};
    return node;
}

bool hx_sees(const hx_cursor *p, const char *text) {
    return (p->at->kind == HX_LEX_WORD || p->at->kind == HX_LEX_MARK) &&
           hx_str_is(p->at->text, text);
}

bool hx_accept(hx_cursor *p, const char *text) {
    const bool found = hx_sees(p, text);
    p->at += found;
    p->heap->line = p->at->line;
    return found;
}

void hx_unexpected(const hx_cursor *p, const char *wanted) {
    p->heap->line = p->at->line;
    if (p->at->kind == HX_LEX_END) {
        hx_raise(p->heap, "expected %s before the end", wanted);
    }
    hx_raise(p->heap, "expected %s, and found `%.40s`", wanted,
             hx_str_encode(p->heap, p->at->text, NULL));
}

void hx_expect(hx_cursor *p, const char *text) {
    if (!hx_accept(p, text)) {
        hx_unexpected(p, text);
    }
}

hx_str hx_expect_word(hx_cursor *p) {
    if (p->at->kind != HX_LEX_WORD) {
        hx_unexpected(p, "a name");
    }
    return p->at++->text;
}

static bool sees_second(hx_cursor p, const char *text) {
    p.at += p.at->kind != HX_LEX_END;
    return hx_sees(&p, text);
}

static bool sees_any(const hx_cursor *p, const char *const *texts) {
    while (*texts && !hx_sees(p, *texts)) {
        texts++;
    }
    return *texts != NULL;
}

/* ---- Operands ------------------------------------------------------------------------------- */

static hx_node *constant(hx_cursor *p, hx_value value) {
    hx_node *node = hx_node_new(p, HX_NODE_CONSTANT, NULL, NULL);
    node->value = value;
    return node;
}

/* Whether a list that ends with `close` has one more item. It may end with a comma. */
static bool has_more(hx_cursor *p, const hx_node *first, const char *close) {
    if (first && !hx_sees(p, close)) {
        hx_expect(p, ",");
    }
    return !hx_accept(p, close);
}

static hx_node *parse_container(hx_cursor *p, hx_kind kind, const char *close) {
    hx_node *node = hx_node_new(p, HX_NODE_CONTAINER, NULL, NULL);
    node->value.kind = kind;
    for (hx_node **tail = &node->items; has_more(p, node->items, close); tail = &(*tail)->next) {
        *tail = hx_parse_expression(p);
        if (kind == HX_DICT) {
            hx_expect(p, ":");
            tail = &(*tail)->next;
            *tail = hx_parse_expression(p);
        }
    }
    return node;
}

static hx_node *parse_word(hx_cursor *p) {
    const bool truth = hx_accept(p, "true") || hx_accept(p, "True");
    if (truth || hx_accept(p, "false") || hx_accept(p, "False")) {
        return constant(p, hx_boolean(truth));
    }
    if (hx_accept(p, "none") || hx_accept(p, "None")) {
        return constant(p, hx_none());
    }
    hx_node *node = hx_node_new(p, HX_NODE_NAME, NULL, NULL);
    node->name = hx_expect_word(p);
    return node;
}

static hx_node *parse_primary(hx_cursor *p) {
    if (p->at->kind == HX_LEX_WORD) {
        return parse_word(p);
    }
    if (p->at->kind == HX_LEX_LITERAL) {
        hx_value value = p->at++->value;
        while (value.kind == HX_STRING && p->at->value.kind == HX_STRING) {
            value.string = hx_str_join(p->heap, value.string, p->at++->value.string);
        }
        return constant(p, value);
    }
    if (hx_accept(p, "(")) {
        if (hx_sees(p, ")")) {
            return parse_container(p, HX_TUPLE, ")");
        }
        hx_node *node = hx_parse_tuple(p, true);
        hx_expect(p, ")");
        return node;
    }
    if (hx_accept(p, "[")) {
        return parse_container(p, HX_LIST, "]");
    }
    if (!hx_accept(p, "{")) {
        hx_unexpected(p, "an expression");
    }
    return parse_container(p, HX_DICT, "}");
}

/* Follows the opening parenthesis. */
static hx_node *parse_arguments(hx_cursor *p) {
    hx_node *first = NULL;
    for (hx_node **tail = &first; has_more(p, first, ")"); tail = &(*tail)->next) {
        hx_str keyword = {0};
        if (hx_sees(p, "*") || hx_sees(p, "**")) {
            keyword = p->at++->text;
        } else if (sees_second(*p, "=")) {
            keyword = hx_expect_word(p);
            hx_expect(p, "=");
        }
        *tail = hx_parse_expression(p);
        (*tail)->keyword = keyword;
    }
    return first;
}

static hx_node *parse_bound(hx_cursor *p) {
    return hx_sees(p, ":") || hx_sees(p, "]") ? constant(p, hx_none()) : hx_parse_expression(p);
}

static hx_node *parse_subscript(hx_cursor *p, hx_node *target) {
    hx_node *node = hx_node_new(p, HX_NODE_INDEX, target, NULL);
    node->b = hx_sees(p, ":") ? parse_bound(p) : hx_parse_expression(p);
    if (hx_accept(p, ":")) {
        node->kind = HX_NODE_SLICE;
        node->items = node->b;
        node->items->next = parse_bound(p);
        node->items->next->next = hx_accept(p, ":") ? parse_bound(p) : constant(p, hx_none());
    }
    hx_expect(p, "]");
    return node;
}

static hx_node *parse_postfix(hx_cursor *p, hx_node *node) {
    for (;;) {
        if (hx_accept(p, "[")) {
            node = parse_subscript(p, node);
        } else if (hx_accept(p, "(")) {
            node = hx_node_new(p, HX_NODE_CALL, node, NULL);
            node->items = parse_arguments(p);
        } else if (!hx_accept(p, ".")) {
            return node;
        } else if (p->at->value.kind == HX_INTEGER) {
            node = hx_node_new(p, HX_NODE_INDEX, node, parse_primary(p));
        } else {
            node = hx_node_new(p, HX_NODE_ATTRIBUTE, node, NULL);
            node->name = hx_expect_word(p);
        }
    }
}

hx_node *hx_parse_filter(hx_cursor *p, hx_node *input) {
    hx_node *node = hx_node_new(p, HX_NODE_FILTER, input, NULL);
    node->name = hx_expect_word(p);
    node->items = hx_accept(p, "(") ? parse_arguments(p) : NULL;
    return node;
}

/* A test may take one argument without parentheses: x is divisibleby 3. */
static hx_node *parse_test(hx_cursor *p, hx_node *input) {
    static const char *const ENDINGS[] = {"else", "or", "and", NULL};
    const bool negated = hx_accept(p, "not");
    hx_node *node = hx_node_new(p, HX_NODE_TEST, input, NULL);
    node->name = hx_expect_word(p);
    if (hx_accept(p, "(")) {
        node->items = parse_arguments(p);
    } else if (p->at->kind == HX_LEX_LITERAL || hx_sees(p, "[") || hx_sees(p, "{") ||
               (p->at->kind == HX_LEX_WORD && !sees_any(p, ENDINGS))) {
        node->items = parse_postfix(p, parse_primary(p));
    }
    return negated ? hx_node_new(p, HX_NODE_NOT, node, NULL) : node;
}

/* A sign is a multiplication. It binds more tightly than a filter. */
static hx_node *parse_signed(hx_cursor *p) {
    const bool negative = hx_accept(p, "-");
    if (!negative && !hx_accept(p, "+")) {
        return parse_postfix(p, parse_primary(p));
    }
    hx_descend(p->heap);
    hx_node *node = hx_node_new(p, HX_NODE_BINARY, constant(p, hx_integer(1 - 2 * negative)), NULL);
    node->name = hx_str_own(p->heap, "*");
    node->b = parse_signed(p);
    hx_ascend(p->heap);
    return node;
}

static hx_node *parse_filtered(hx_cursor *p) {
    hx_node *node = parse_signed(p);
    while (hx_sees(p, "|") || hx_sees(p, "is")) {
        node = p->at++->kind == HX_LEX_MARK ? hx_parse_filter(p, node) : parse_test(p, node);
    }
    return node;
}

/* ---- Operators ------------------------------------------------------------------------------ */

static hx_node *parse_arithmetic(hx_cursor *p, size_t level) {
    static const char *const LEVELS[][5] = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
    if (level == HX_COUNT_OF(LEVELS)) {
        return parse_filtered(p);
    }
    hx_node *node = parse_arithmetic(p, level + 1);
    while (sees_any(p, LEVELS[level])) {
        node = hx_node_new(p, HX_NODE_BINARY, node, NULL);
        node->name = p->at++->text;
        node->b = parse_arithmetic(p, level + 1);
    }
    return node;
}

/* `not in` goes by the name "not". */
static hx_node *parse_comparison(hx_cursor *p) {
    static const char *const RELATIONS[] = {"==", "!=", "<", "<=", ">", ">=", "in", NULL};
    hx_node *first = parse_arithmetic(p, 0);
    hx_node *links = NULL;
    for (hx_node **tail = &links;
         sees_any(p, RELATIONS) || (hx_sees(p, "not") && sees_second(*p, "in"));
         tail = &(*tail)->next) {
        *tail = hx_node_new(p, HX_NODE_COMPARE, NULL, NULL);
        (*tail)->name = p->at->text;
        p->at += hx_sees(p, "not") ? 2 : 1;
        (*tail)->a = parse_arithmetic(p, 0);
    }
    if (!links) {
        return first;
    }
    hx_node *node = hx_node_new(p, HX_NODE_COMPARE, first, NULL);
    node->items = links;
    return node;
}

static hx_node *parse_not(hx_cursor *p) {
    hx_descend(p->heap);
    hx_node *node =
        hx_accept(p, "not") ? hx_node_new(p, HX_NODE_NOT, parse_not(p), NULL) : parse_comparison(p);
    hx_ascend(p->heap);
    return node;
}

static hx_node *parse_and(hx_cursor *p) {
    hx_node *node = parse_not(p);
    while (hx_accept(p, "and")) {
        node = hx_node_new(p, HX_NODE_AND, node, parse_not(p));
    }
    return node;
}

static hx_node *parse_or(hx_cursor *p) {
    hx_node *node = parse_and(p);
    while (hx_accept(p, "or")) {
        node = hx_node_new(p, HX_NODE_OR, node, parse_and(p));
    }
    return node;
}

hx_node *hx_parse_expression(hx_cursor *p) {
    hx_descend(p->heap);
    hx_node *node = parse_or(p);
    while (hx_accept(p, "if")) {
        node = hx_node_new(p, HX_NODE_CHOICE, parse_or(p), node);
        node->c = hx_accept(p, "else") ? hx_parse_expression(p) : constant(p, (hx_value){0});
    }
    hx_ascend(p->heap);
    return node;
}

hx_node *hx_parse_tuple(hx_cursor *p, bool choices) {
    static const char *const ENDINGS[] = {")", "}}", "%}", NULL};
    hx_node *last = choices ? hx_parse_expression(p) : parse_or(p);
    if (!hx_sees(p, ",")) {
        return last;
    }
    hx_node *tuple = hx_node_new(p, HX_NODE_CONTAINER, NULL, NULL);
    tuple->value.kind = HX_TUPLE;
    tuple->items = last;
    while (hx_accept(p, ",") && !sees_any(p, ENDINGS)) {
        last = last->next = choices ? hx_parse_expression(p) : parse_or(p);
    }
    return tuple;
}
