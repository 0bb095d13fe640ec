/* Walks a template's tree. */
#include <inttypes.h>

#include "template/builtins.h"
#include "template/print.h"
#include "template/syntax.h"
#include "template/template.h"

typedef struct hx_scope {
    hx_heap *heap;
    hx_value variables; /* a dict */
    struct hx_scope *outer;
} scope;

typedef enum flow { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static hx_value evaluate(scope *s, const hx_node *node);
static flow execute(scope *s, const hx_node *body, hx_builder *out);

/* ---- Variables ------------------------------------------------------------------------------ */

/* Scopes are on the heap, because a macro may outlive the block that defines it. */
static scope *inner_scope(scope *outer) {
    scope *s = HX_NEW(outer->heap, scope);
    *s = (scope){outer->heap, hx_container(outer->heap, HX_DICT), outer};
    return s;
}

static hx_value look_up(const scope *s, hx_str name) {
    for (; s; s = s->outer) {
        const hx_list *variables = s->variables.list;
        hx_spend(s->heap, variables->count / 16);
        for (int64_t i = 0; i < variables->count; i += 2) {
            if (hx_str_equal(s->heap, variables->items[i].string, name)) {
                return variables->items[i + 1];
            }
        }
    }
    const hx_builtin *function = hx_builtin_named(hx_globals, name);
    return function ? (hx_value){.kind = HX_FUNCTION, .function = function} : hx_undefined(name);
}

static void assign(scope *s, const hx_node *target, hx_value value) {
    hx_heap *h = s->heap;
    if (target->kind == HX_NODE_NAME) {
        hx_store(h, s->variables, hx_string(target->name), value);
    } else if (target->a) { /* a.name */
        const hx_value owner = evaluate(s, target->a);
        if (owner.kind != HX_NAMESPACE) {
            hx_refuse_value(h, owner, "a namespace");
        }
        hx_store(h, owner, hx_string(target->name), value);
    } else {
        const hx_list values = hx_iterate(h, value);
        const hx_node *part = target->items;
        int64_t used = 0;
        for (; part && used < values.count; part = part->next) {
            assign(s, part, values.items[used++]);
        }
        if (part || used < values.count) {
            hx_raise(h, "%" PRId64 " values don't match the names that they go to", values.count);
        }
    }
}

/* ---- Calls ---------------------------------------------------------------------------------- */

static void add_keyword(hx_invocation *call, hx_str name, hx_value value) {
    if (call->keywords.kind != HX_DICT) {
        call->keywords = hx_container(call->heap, HX_DICT);
    }
    hx_store(call->heap, call->keywords, hx_string(name), value);
}

static hx_invocation evaluate_arguments(scope *s, const hx_node *argument, hx_value self) {
    hx_heap *h = s->heap;
    hx_invocation call = {.heap = h, .self = self};
    const hx_value positional = {.kind = HX_LIST, .list = &call.positional};
    for (; argument; argument = argument->next) {
        const hx_value value = evaluate(s, argument);
        if (argument->keyword.length == 0) {
            hx_append(h, positional, value);
        } else if (hx_str_is(argument->keyword, "*")) {
            const hx_list items = hx_iterate(h, value);
            for (int64_t i = 0; i < items.count; i++) {
                hx_append(h, positional, items.items[i]);
            }
        } else if (hx_str_is(argument->keyword, "**")) {
            const hx_list keys = hx_iterate(h, value);
            for (int64_t i = 0; i < keys.count; i++) {
                add_keyword(&call, hx_need_string(h, keys.items[i]),
                            hx_item(h, value, keys.items[i]));
            }
        } else {
            add_keyword(&call, argument->keyword, value);
        }
    }
    return call;
}

/* What no parameter takes goes to `varargs` and `kwargs`. */
static void bind_leftovers(scope *s, const hx_invocation *call, int64_t parameters) {
    hx_heap *h = s->heap;
    const hx_value varargs = hx_container(h, HX_TUPLE);
    for (int64_t i = parameters; i < call->positional.count; i++) {
        hx_append(h, varargs, call->positional.items[i]);
    }
    const hx_value kwargs = hx_container(h, HX_DICT);
    const hx_list keys = hx_iterate(h, call->keywords);
    for (int64_t i = 0; i < keys.count; i++) {
        if (!hx_lookup(h, s->variables, keys.items[i])) {
            hx_store(h, hx_is_word(keys.items[i], "caller") ? s->variables : kwargs, keys.items[i],
                     hx_item(h, call->keywords, keys.items[i]));
        }
    }
    hx_set_field(h, s->variables, "varargs", varargs);
    hx_set_field(h, s->variables, "kwargs", kwargs);
}

static hx_value capture(scope *s, const hx_node *body) {
    hx_builder out = {.heap = s->heap};
    execute(s, body, &out);
    return hx_string(hx_built(&out));
}

static hx_value call_macro(hx_value macro, const hx_invocation *call) {
    scope *s = inner_scope(macro.closure);
    int64_t position = 0;
    for (const hx_node *p = macro.macro->items; p; p = p->next, position++) {
        const hx_value *given = NULL;
        if (position < call->positional.count) {
            given = &call->positional.items[position];
        } else if (call->keywords.kind == HX_DICT) {
            given = hx_lookup(s->heap, call->keywords, hx_string(p->name));
        }
        assign(s, p, given ? *given : p->a ? evaluate(s, p->a) : hx_undefined(p->name));
    }
    bind_leftovers(s, call, position);
    return capture(s, macro.macro->body);
}

static hx_value evaluate_call(scope *s, const hx_node *node, hx_value callee) {
    if (callee.kind != HX_MACRO && callee.kind != HX_FUNCTION) {
        hx_refuse_value(s->heap, callee, "a function or a macro");
    }
    const bool is_method = callee.kind == HX_FUNCTION && callee.self;
    const hx_invocation call =
        evaluate_arguments(s, node->items, is_method ? *callee.self : hx_none());
    return callee.kind == HX_MACRO ? call_macro(callee, &call) : hx_invoke(callee.function, call);
}

/* ---- Expressions ---------------------------------------------------------------------------- */

static hx_value evaluate_container(scope *s, const hx_node *node) {
    const hx_value container = hx_container(s->heap, node->value.kind);
    for (const hx_node *item = node->items; item; item = item->next) {
        const hx_value value = evaluate(s, item);
        if (container.kind == HX_DICT) {
            item = item->next;
            hx_store(s->heap, container, value, evaluate(s, item));
        } else {
            hx_append(s->heap, container, value);
        }
    }
    return container;
}

static bool evaluate_comparison(scope *s, const hx_node *link, hx_value left) {
    for (; link; link = link->next) {
        hx_value right = evaluate(s, link->a);
        const hx_invocation call = {
            .heap = s->heap, .self = left, .positional = {&right, 1, 1, NULL}};
        if (hx_str_is(link->name, "not") ? hx_contains(s->heap, right, left)
                                         : !hx_apply_test(link->name, call)) {
            return false;
        }
        left = right;
    }
    return true;
}

static hx_value evaluate_slice(scope *s, const hx_node *bound, hx_value target) {
    hx_value bounds[3];
    for (int i = 0; i < 3; i++, bound = bound->next) {
        bounds[i] = evaluate(s, bound);
    }
    return hx_slice(s->heap, target, bounds);
}

/* Evaluates a node whose first operand has given `a`. */
static hx_value operate(scope *s, const hx_node *node, hx_value a) {
    hx_heap *h = s->heap;
    switch (node->kind) {
    case HX_NODE_CONSTANT:
        return node->value;
    case HX_NODE_NAME:
        return look_up(s, node->name);
    case HX_NODE_CONTAINER:
        return evaluate_container(s, node);
    case HX_NODE_ATTRIBUTE:
        return hx_attribute(h, a, node->name);
    case HX_NODE_INDEX:
        return hx_item(h, a, evaluate(s, node->b));
    case HX_NODE_SLICE:
        return evaluate_slice(s, node->items, a);
    case HX_NODE_CALL:
        return evaluate_call(s, node, a);
    case HX_NODE_FILTER:
        return hx_apply_filter(node->name, evaluate_arguments(s, node->items, a));
    case HX_NODE_TEST:
        return hx_boolean(hx_apply_test(node->name, evaluate_arguments(s, node->items, a)));
    case HX_NODE_NOT:
        return hx_boolean(!hx_truth(a));
    case HX_NODE_AND:
        return hx_truth(a) ? evaluate(s, node->b) : a;
    case HX_NODE_OR:
        return hx_truth(a) ? a : evaluate(s, node->b);
    case HX_NODE_BINARY:
        return hx_arithmetic(h, node->name, a, evaluate(s, node->b));
    case HX_NODE_COMPARE:
        return hx_boolean(evaluate_comparison(s, node->items, a));
    case HX_NODE_CHOICE:
        return evaluate(s, hx_truth(a) ? node->b : node->c);
    case HX_NODE_MACRO:
        return (hx_value){.kind = HX_MACRO, .macro = node, .closure = s};
    default:
        return capture(inner_scope(s), node->body);
    }
}

static hx_value evaluate(scope *s, const hx_node *node) {
    hx_descend(s->heap);
    const hx_value a = node->a ? evaluate(s, node->a) : hx_none();
    s->heap->line = node->line;
    const hx_value value = operate(s, node, a);
    hx_ascend(s->heap);
    return value;
}

/* ---- Statements ----------------------------------------------------------------------------- */

static flow execute_for(scope *outer, const hx_node *node, hx_builder *out) {
    static const hx_char LOOP[] = {'l', 'o', 'o', 'p'};
    hx_heap *h = outer->heap;
    scope *s = inner_scope(outer);
    const hx_list items = hx_iterate(h, evaluate(outer, node->b));
    hx_value loop = hx_container(h, HX_LOOP);
    *loop.list = node->c ? (hx_list){0} : items;
    for (int64_t i = 0; node->c && i < items.count; i++) {
        assign(s, node->a, items.items[i]);
        if (hx_truth(evaluate(s, node->c))) {
            hx_append(h, loop, items.items[i]);
        }
    }
    for (; loop.position < loop.list->count; loop.position++) {
        hx_clear(s->variables); /* each pass starts afresh */
        assign(s, node->a, loop.list->items[loop.position]);
        hx_store(h, s->variables, hx_string((hx_str){LOOP, HX_COUNT_OF(LOOP)}), loop);
        if (execute(s, node->body, out) == FLOW_BREAK) {
            break;
        }
    }
    hx_clear(s->variables);
    return loop.list->count == 0 ? execute(s, node->otherwise, out) : FLOW_ON;
}

static flow execute_with(scope *outer, const hx_node *node, hx_builder *out) {
    scope *s = inner_scope(outer);
    for (const hx_node *item = node->items; item; item = item->next) {
        assign(s, item->a, evaluate(outer, item->b));
    }
    return execute(s, node->body, out);
}

static flow execute_one(scope *s, const hx_node *node, hx_builder *out) {
    switch (node->kind) {
    case HX_NODE_PRINT:
        hx_put(out, hx_to_str(s->heap, evaluate(s, node->a)));
        return FLOW_ON;
    case HX_NODE_SET:
        assign(s, node->a, evaluate(s, node->b));
        return FLOW_ON;
    case HX_NODE_IF:
        return execute(s, hx_truth(evaluate(s, node->a)) ? node->body : node->otherwise, out);
    case HX_NODE_FOR:
        return execute_for(s, node, out);
    case HX_NODE_WITH:
        return execute_with(s, node, out);
    default:
        return node->kind == HX_NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

static flow execute(scope *s, const hx_node *body, hx_builder *out) {
    flow result = FLOW_ON;
    hx_descend(s->heap);
    for (; body && result == FLOW_ON; body = body->next) {
        result = execute_one(s, body, out);
    }
    hx_ascend(s->heap);
    return result;
}

hx_str hx_template_render(hx_heap *h, const hx_template *parsed, hx_value variables) {
    scope *given = HX_NEW(h, scope);
    *given = (scope){h, variables, NULL};
    const hx_str text = evaluate(given, parsed).string;
    h->line = 0;
    return text;
}
