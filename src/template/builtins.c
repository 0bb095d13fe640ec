/* Finding and calling builtins; the tests; the global functions. */
#include "template/builtins.h"

#include <time.h>

#include "template/print.h"

enum { MAX_RANGE = 100000 }; /* as in Jinja's sandbox */

const hx_builtin *hx_builtin_named(const hx_builtin *table, hx_str name) {
    for (; table && table->name; table++) {
        if (hx_str_is(name, table->name)) {
            return table;
        }
    }
    return NULL;
}

hx_value hx_invoke(const hx_builtin *builtin, hx_invocation call) {
    call.variant = builtin->variant;
    hx_descend(call.heap);
    const hx_value result = builtin->run(&call);
    hx_ascend(call.heap);
    return result;
}

static hx_value apply(const hx_builtin *builtin, const char *what, hx_str name,
                      hx_invocation call) {
    if (!builtin) {
        hx_raise(call.heap, "there is no %s `%.80s`", what, hx_str_encode(call.heap, name, NULL));
    }
    return hx_invoke(builtin, call);
}

hx_value hx_apply_filter(hx_str name, hx_invocation call) {
    const hx_builtin *filter = hx_builtin_named(hx_filters, name);
    return apply(filter ? filter : hx_builtin_named(hx_sequence_filters, name), "filter", name,
                 call);
}

bool hx_apply_test(hx_str name, hx_invocation call) {
    return hx_truth(apply(hx_builtin_named(hx_tests, name), "test", name, call));
}

hx_value hx_argument(const hx_invocation *call, int64_t position, const char *keyword) {
    return position < call->positional.count ? call->positional.items[position]
                                             : hx_field(call->keywords, keyword);
}

int64_t hx_integer_argument(const hx_invocation *call, int64_t position, const char *keyword,
                            int64_t usual) {
    const hx_value given = hx_argument(call, position, keyword);
    return hx_is_absent(given) ? usual : hx_need_integer(call->heap, given);
}

/* ---- Tests ---------------------------------------------------------------------------------- */

#define KIND(name) (1 << HX_##name)

enum {
    SEQUENCES = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT),
    LESS = 1,
    EQUAL = 2,
    GREATER = 4,
};

static hx_value has_kind(const hx_invocation *call) {
    return hx_boolean(call->variant & 1 << call->self.kind);
}

static hx_value is_boolean(const hx_invocation *call) {
    return hx_boolean(call->self.kind == HX_BOOLEAN && call->self.integer == call->variant);
}

static hx_value is_equal(const hx_invocation *call) {
    return hx_boolean(hx_equal(call->heap, call->self, hx_argument(call, 0, "")) == call->variant);
}

static hx_value is_ordered(const hx_invocation *call) {
    const hx_value a = call->variant & LESS ? call->self : hx_argument(call, 0, "");
    const hx_value b = call->variant & LESS ? hx_argument(call, 0, "") : call->self;
    return hx_boolean(hx_less(call->heap, a, b) ||
                      (call->variant & EQUAL && hx_equal(call->heap, a, b)));
}

static hx_value is_same(const hx_invocation *call) {
    const hx_value other = hx_argument(call, 0, "other");
    const bool is_container = hx_is_listed(other) || other.kind == HX_DICT;
    return hx_boolean(
        other.kind == call->self.kind &&
        (is_container ? other.list == call->self.list : hx_equal(call->heap, call->self, other)));
}

static hx_value is_in(const hx_invocation *call) {
    return hx_boolean(hx_contains(call->heap, hx_argument(call, 0, "seq"), call->self));
}

static hx_value leaves(const hx_invocation *call, hx_value divisor, int64_t rest) {
    hx_heap *h = call->heap;
    return hx_boolean(
        hx_equal(h, hx_arithmetic(h, hx_str_own(h, "%"), call->self, divisor), hx_integer(rest)));
}

static hx_value has_parity(const hx_invocation *call) {
    return leaves(call, hx_integer(2), call->variant);
}

static hx_value is_divisible(const hx_invocation *call) {
    return leaves(call, hx_argument(call, 0, "num"), 0);
}

static hx_value has_case(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_str name = hx_str_own(h, call->variant == HX_LOWER ? "islower" : "isupper");
    const hx_invocation method = {.heap = h, .self = hx_string(hx_to_str(h, call->self))};
    return apply(hx_builtin_named(hx_string_methods, name), "method", name, method);
}

const hx_builtin hx_tests[] = {
    {"==", is_equal, true},
    {"!=", is_equal, false},
    {"<", is_ordered, LESS},
    {"<=", is_ordered, LESS | EQUAL},
    {">", is_ordered, GREATER},
    {">=", is_ordered, GREATER | EQUAL},
    {"in", is_in, 0},
    {"defined", has_kind, ~KIND(UNDEFINED)},
    {"undefined", has_kind, KIND(UNDEFINED)},
    {"none", has_kind, KIND(NONE)},
    {"string", has_kind, KIND(STRING)},
    {"mapping", has_kind, KIND(DICT)},
    {"boolean", has_kind, KIND(BOOLEAN)},
    {"integer", has_kind, KIND(INTEGER)},
    {"float", has_kind, KIND(REAL)},
    {"number", has_kind, KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL)},
    {"sequence", has_kind, SEQUENCES},
    {"iterable", has_kind, SEQUENCES | KIND(GENERATOR)},
    {"callable", has_kind, KIND(UNDEFINED) | KIND(MACRO) | KIND(FUNCTION)},
    {"true", is_boolean, true},
    {"false", is_boolean, false},
    {"eq", is_equal, true},
    {"equalto", is_equal, true},
    {"ne", is_equal, false},
    {"lt", is_ordered, LESS},
    {"lessthan", is_ordered, LESS},
    {"le", is_ordered, LESS | EQUAL},
    {"gt", is_ordered, GREATER},
    {"greaterthan", is_ordered, GREATER},
    {"ge", is_ordered, GREATER | EQUAL},
    {"sameas", is_same, 0},
    {"odd", has_parity, 1},
    {"even", has_parity, 0},
    {"divisibleby", is_divisible, 0},
    {"lower", has_case, HX_LOWER},
    {"upper", has_case, HX_UPPER},
    {0},
};

/* ---- Global functions ----------------------------------------------------------------------- */

static hx_value range(const hx_invocation *call) {
    const bool has_start = call->positional.count > 1;
    const int64_t stop = hx_need_integer(call->heap, hx_argument(call, has_start, ""));
    const int64_t step = hx_integer_argument(call, 2, "", 1);
    const hx_value list = hx_container(call->heap, HX_LIST);
    for (int64_t i = has_start ? hx_integer_argument(call, 0, "", 0) : 0;
         step > 0 ? i < stop : i > stop || step == 0;) {
        if (step == 0 || list.list->count == MAX_RANGE) {
            hx_raise(call->heap, "a range has more than %d items", MAX_RANGE);
        }
        hx_append(call->heap, list, hx_integer(i));
        i = __builtin_add_overflow(i, step, &i) ? stop : i;
    }
    return list;
}

static void store_all(hx_heap *h, hx_value dict, hx_value source) {
    const hx_list pairs = hx_iterate(h, source.kind == HX_DICT ? hx_pairs(h, source) : source);
    for (int64_t i = 0; i < pairs.count; i++) {
        const hx_list pair = hx_iterate(h, pairs.items[i]);
        if (pair.count != 2) {
            hx_refuse_value(h, pairs.items[i], "a key and a value");
        }
        hx_store(h, dict, pair.items[0], pair.items[1]);
    }
}

static hx_value make_mapping(const hx_invocation *call) {
    const hx_value mapping = hx_container(call->heap, (hx_kind)call->variant);
    store_all(call->heap, mapping, hx_argument(call, 0, ""));
    store_all(call->heap, mapping, call->keywords);
    return mapping;
}

static hx_value raise_exception(const hx_invocation *call) {
    hx_heap *h = call->heap;
    hx_raise(h, "%s", hx_str_encode(h, hx_to_str(h, hx_argument(call, 0, "message")), NULL));
}

#pragma GCC diagnostic ignored "-Wformat-nonliteral" /* strftime reads no further arguments */

static hx_value strftime_now(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_str format = hx_need_string(h, hx_argument(call, 0, "format"));
    const time_t now = time(NULL);
    struct tm local = {0};
    localtime_r(&now, &local);
    char text[256];
    hx_spend(h, sizeof text);
    const size_t length = strftime(text, sizeof text, hx_str_encode(h, format, NULL), &local);
    return hx_string(hx_str_decode(h, text, length, HX_FOREIGN));
}

const hx_builtin hx_globals[] = {
    {"range", range, 0},
    {"dict", make_mapping, HX_DICT},
    {"namespace", make_mapping, HX_NAMESPACE},
    {"raise_exception", raise_exception, 0},
    {"strftime_now", strftime_now, 0},
    {0},
};
