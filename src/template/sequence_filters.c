/* The filters of lists and dicts. */
#include "template/builtins.h"
#include "template/json.h"
#include "template/print.h"

static hx_list input_items(const hx_invocation *call) {
    return hx_iterate(call->heap, call->self);
}

/* Follows a path such as "function.name" or "pairs.0". A `fallback` that is not absent stands in
 * for any step that leads nowhere. */
static hx_value follow(hx_heap *h, hx_value item, hx_value path, hx_value fallback) {
    static const hx_char DOT = '.';
    if (path.kind != HX_STRING) {
        return hx_is_absent(path) ? item : hx_item(h, item, path);
    }
    for (int64_t start = 0, end = 0; start <= path.string.length; start = end + 1) {
        end = hx_str_find(h, path.string, (hx_str){&DOT, 1}, start);
        end = end < 0 ? path.string.length : end;
        const hx_str step = hx_str_slice(path.string, start, end);
        const bool is_index = hx_str_at(step, 0) - '0' < 10;
        item = hx_item(h, item, is_index ? hx_read_number(h, step, true) : hx_string(step));
        item = item.kind == HX_UNDEFINED && !hx_is_absent(fallback) ? fallback : item;
    }
    return item;
}

static hx_list keys_of(hx_heap *h, hx_list items, hx_value path, bool case_sensitive) {
    const hx_value keys = hx_container(h, HX_LIST);
    for (int64_t i = 0; i < items.count; i++) {
        hx_value key = follow(h, items.items[i], path, hx_none());
        if (key.kind == HX_STRING && !case_sensitive) {
            key.string = hx_str_recase(h, key.string, HX_LOWER);
        }
        hx_append(h, keys, key);
    }
    return *keys.list;
}

/* For the filters whose arguments from `position` on are case_sensitive and attribute. */
static hx_list keys_by_arguments(const hx_invocation *call, hx_list items, int64_t position) {
    return keys_of(call->heap, items, hx_argument(call, position + 1, "attribute"),
                   hx_truth(hx_argument(call, position, "case_sensitive")));
}

/* ---- Order ---------------------------------------------------------------------------------- */

hx_value hx_sorted(hx_heap *h, hx_list items, hx_list keys, bool reverse) {
    const int64_t count = keys.count;
    int64_t *order = hx_take(h, count, sizeof *order);
    int64_t *merged = hx_take(h, count, sizeof *merged);
    for (int64_t i = 0; i < count; i++) {
        order[i] = i;
    }
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t start = 0; start < count; start += 2 * width) {
            const int64_t middle = hx_min(start + width, count);
            const int64_t end = hx_min(middle + width, count);
            for (int64_t a = start, b = middle, to = start; to < end; to++) {
                const bool takes_b =
                    a == middle || (b < end && hx_less(h, keys.items[order[reverse ? a : b]],
                                                       keys.items[order[reverse ? b : a]]));
                merged[to] = order[takes_b ? b++ : a++];
            }
        }
        int64_t *const spare = order;
        order = merged;
        merged = spare;
    }
    const hx_value sorted = hx_container(h, HX_LIST);
    for (int64_t i = 0; i < count; i++) {
        hx_append(h, sorted, items.items[order[i]]);
    }
    return sorted;
}

static hx_value sort(const hx_invocation *call) {
    const hx_list items = input_items(call);
    return hx_sorted(call->heap, items, keys_by_arguments(call, items, 1),
                     hx_truth(hx_argument(call, 0, "reverse")));
}

static hx_value sort_dict(const hx_invocation *call) {
    const hx_list pairs = *hx_pairs(call->heap, call->self).list;
    const hx_value by = hx_integer(hx_is_word(hx_argument(call, 1, "by"), "value"));
    const bool case_sensitive = hx_truth(hx_argument(call, 0, "case_sensitive"));
    return hx_sorted(call->heap, pairs, keys_of(call->heap, pairs, by, case_sensitive),
                     hx_truth(hx_argument(call, 2, "reverse")));
}

static hx_value extreme(const hx_invocation *call) {
    const hx_list items = input_items(call);
    const hx_list keys = keys_by_arguments(call, items, 0);
    return hx_item(call->heap, hx_sorted(call->heap, items, keys, call->variant), hx_integer(0));
}

static hx_value reverse(const hx_invocation *call) {
    const hx_value whole = call->self.kind == HX_STRING
                               ? call->self
                               : hx_copy_as(call->heap, input_items(call), HX_GENERATOR);
    return hx_slice(call->heap, whole, (hx_value[]){hx_none(), hx_none(), hx_integer(-1)});
}

/* ---- Choosing and mapping ------------------------------------------------------------------- */

/* The call of a filter or test that `map` or `select` names, with the arguments after the name. */
static hx_invocation inner_call(const hx_invocation *call, hx_value item, int64_t skipped) {
    hx_invocation inner = *call;
    inner.self = item;
    inner.positional.items += skipped;
    inner.positional.count -= skipped;
    return inner;
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static hx_value select_items(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_list items = hx_truth(call->self) ? input_items(call) : (hx_list){0};
    const int64_t test = call->variant & BY_ATTRIBUTE ? 1 : 0;
    const hx_value chosen = hx_container(h, HX_GENERATOR);
    for (int64_t i = 0; i < items.count; i++) {
        const hx_value v =
            follow(h, items.items[i], test ? hx_argument(call, 0, "") : hx_none(), hx_none());
        const bool passes = test < call->positional.count
                                ? hx_apply_test(hx_need_string(h, hx_argument(call, test, "")),
                                                inner_call(call, v, test + 1))
                                : hx_truth(v);
        if (passes != (call->variant & REJECTS)) {
            hx_append(h, chosen, items.items[i]);
        }
    }
    return chosen;
}

static hx_value map(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_list items = hx_truth(call->self) ? input_items(call) : (hx_list){0};
    const hx_value fallback = hx_field(call->keywords, "default");
    const hx_value mapped = hx_container(h, HX_GENERATOR);
    for (int64_t i = 0; i < items.count; i++) {
        const hx_value v =
            call->positional.count > 0
                ? hx_apply_filter(hx_need_string(h, hx_argument(call, 0, "")),
                                  inner_call(call, items.items[i], 1))
                : follow(h, items.items[i], hx_field(call->keywords, "attribute"), fallback);
        hx_append(h, mapped, v);
    }
    return mapped;
}

static hx_value unique(const hx_invocation *call) {
    const hx_list items = input_items(call);
    const hx_list keys = keys_by_arguments(call, items, 0);
    const hx_value seen = hx_container(call->heap, HX_LIST);
    const hx_value chosen = hx_container(call->heap, HX_GENERATOR);
    for (int64_t i = 0; i < keys.count; i++) {
        if (!hx_contains(call->heap, seen, keys.items[i])) {
            hx_append(call->heap, seen, keys.items[i]);
            hx_append(call->heap, chosen, items.items[i]);
        }
    }
    return chosen;
}

/* ---- The rest ------------------------------------------------------------------------------- */

static hx_value length(const hx_invocation *call) {
    return hx_integer(hx_length(call->heap, call->self));
}

static hx_value to_list(const hx_invocation *call) {
    return hx_copy_as(call->heap, input_items(call), HX_LIST);
}

static hx_value end_item(const hx_invocation *call) {
    return hx_item(call->heap, call->self.kind == HX_STRING ? call->self : to_list(call),
                   hx_integer(call->variant));
}

static hx_value items(const hx_invocation *call) {
    const hx_list pairs =
        call->self.kind == HX_UNDEFINED ? (hx_list){0} : *hx_pairs(call->heap, call->self).list;
    return hx_copy_as(call->heap, pairs, HX_GENERATOR);
}

static hx_value join(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_str separator = hx_to_str(h, hx_argument(call, 0, "d"));
    const hx_list parts = keys_of(h, input_items(call), hx_argument(call, 1, "attribute"), true);
    hx_builder out = {.heap = h};
    for (int64_t i = 0; i < parts.count; i++) {
        hx_put(&out, i > 0 ? separator : (hx_str){0});
        hx_put(&out, hx_to_str(h, parts.items[i]));
    }
    return hx_string(hx_built(&out));
}

static hx_value sum(const hx_invocation *call) {
    hx_heap *h = call->heap;
    const hx_list terms = keys_of(h, input_items(call), hx_argument(call, 0, "attribute"), true);
    const hx_str plus = hx_str_own(h, "+");
    hx_value total = hx_argument(call, 1, "start");
    total = hx_is_absent(total) ? hx_integer(0) : total;
    for (int64_t i = 0; i < terms.count; i++) {
        total = hx_arithmetic(h, plus, total, terms.items[i]);
    }
    return total;
}

const hx_builtin hx_sequence_filters[] = {
    {"length", length, 0},
    {"count", length, 0},
    {"list", to_list, 0},
    {"first", end_item, 0},
    {"last", end_item, -1},
    {"items", items, 0},
    {"join", join, 0},
    {"sum", sum, 0},
    {"map", map, 0},
    {"select", select_items, 0},
    {"reject", select_items, REJECTS},
    {"selectattr", select_items, BY_ATTRIBUTE},
    {"rejectattr", select_items, BY_ATTRIBUTE | REJECTS},
    {"unique", unique, 0},
    {"sort", sort, 0},
    {"dictsort", sort_dict, 0},
    {"min", extreme, false},
    {"max", extreme, true},
    {"reverse", reverse, 0},
    {0},
};
