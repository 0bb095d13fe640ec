#include "template/value.h"

#include <string.h>

/* ---- Hash tables ---------------------------------------------------------------------------- */

enum { MIN_INDEXED_ITEMS = 64 };

/* Open addressing. Every comparison is a step, so keys that collide meet the limit on steps. */
typedef struct hx_index {
    int64_t covered; /* items of the list */
    int64_t mask;
    int32_t slots[]; /* an item's position, or -1 */
} hx_index;

/* The slot that holds the string, or the empty one where it belongs. */
static int32_t *slot_of(hx_heap *h, const hx_list *list, hx_str key) {
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    hx_spend(h, key.length / 8);
    for (int64_t i = 0; i < key.length; i++) {
        hash = (hash ^ hx_code(key.chars[i])) * 0x100000001b3;
    }
    for (hash ^= hash >> 32;; hash++) {
        int32_t *slot = &list->index->slots[hash & (uint64_t)list->index->mask];
        if (*slot < 0 || hx_equal(h, list->items[*slot], hx_string(key))) {
            return slot;
        }
    }
}

/* Covers every item of a list, with a `stride` of 1, or every key of a dict, with 2. */
static void update_index(hx_heap *h, hx_list *list, int64_t stride) {
    if (list->count < MIN_INDEXED_ITEMS) {
        return;
    }
    if (!list->index || list->index->mask < 2 * list->count) {
        int64_t size = MIN_INDEXED_ITEMS;
        while (size < 4 * list->count) {
            size *= 2;
        }
        list->index = hx_take(h, (int64_t)sizeof(hx_index) + size * (int64_t)sizeof(int32_t), 1);
        *list->index = (hx_index){.mask = size - 1};
        memset(list->index->slots, -1, (size_t)size * sizeof(int32_t));
    }
    for (int64_t *at = &list->index->covered; *at < list->count; *at += stride) {
        if (list->items[*at].kind == HX_STRING) {
            *slot_of(h, list, list->items[*at].string) = (int32_t)*at;
        }
    }
}

/* ---- Containers ----------------------------------------------------------------------------- */

hx_value hx_container(hx_heap *h, hx_kind kind) {
    hx_list *list = HX_NEW(h, hx_list);
    *list = (hx_list){0};
    return (hx_value){.kind = kind, .list = list};
}

void hx_append(hx_heap *h, hx_value container, hx_value item) {
    hx_list *list = container.list;
    list->items =
        hx_grow(h, list->items, list->count, list->count + 1, &list->capacity, sizeof item);
    list->items[list->count++] = item;
}

void hx_clear(hx_value container) {
    container.list->count = 0;
    container.list->index = NULL;
}

hx_value hx_copy_as(hx_heap *h, hx_list items, hx_kind kind) {
    const hx_value copy = hx_container(h, kind);
    copy.list->items =
        hx_grow(h, items.items, items.count, items.count + 1, &copy.list->capacity, sizeof copy);
    copy.list->count = items.count;
    return copy;
}

hx_value hx_pair(hx_heap *h, hx_value first, hx_value second) {
    return hx_copy_as(h, (hx_list){(hx_value[]){first, second}, 2, 2, NULL}, HX_TUPLE);
}

hx_value *hx_lookup(hx_heap *h, hx_value dict, hx_value key) {
    if (dict.list->index && key.kind == HX_STRING) {
        const int32_t at = *slot_of(h, dict.list, key.string);
        return at < 0 ? NULL : &dict.list->items[at + 1];
    }
    for (int64_t i = 0; i < dict.list->count; i += 2) {
        if (hx_equal(h, dict.list->items[i], key)) {
            return &dict.list->items[i + 1];
        }
    }
    return NULL;
}

void hx_store(hx_heap *h, hx_value dict, hx_value key, hx_value value) {
    hx_value *place = hx_lookup(h, dict, key);
    if (place) {
        *place = value;
    } else {
        hx_append(h, dict, key);
        hx_append(h, dict, value);
        update_index(h, dict.list, 2);
    }
}

hx_value hx_field(hx_value v, const char *key) {
    for (int64_t i = 0; v.kind == HX_DICT && i < v.list->count; i += 2) {
        if (hx_is_word(v.list->items[i], key)) {
            return v.list->items[i + 1];
        }
    }
    return (hx_value){0};
}

void hx_set_field(hx_heap *h, hx_value dict, const char *key, hx_value value) {
    hx_store(h, dict, hx_string(hx_str_own(h, key)), value);
}

int64_t hx_length(hx_heap *h, hx_value v) {
    if (hx_is_listed(v) || v.kind == HX_DICT) {
        return v.kind == HX_DICT ? v.list->count / 2 : v.list->count;
    }
    if (v.kind != HX_STRING && v.kind != HX_UNDEFINED) {
        hx_refuse_value(h, v, "a string, a list or a dict");
    }
    return v.kind == HX_STRING ? v.string.length : 0;
}

hx_list hx_iterate(hx_heap *h, hx_value v) {
    const int64_t count = hx_length(h, v);
    hx_spend(h, count);
    if (hx_is_listed(v)) {
        return *v.list;
    }
    hx_value *items = hx_take(h, count, sizeof *items);
    for (int64_t i = 0; i < count; i++) {
        items[i] =
            v.kind == HX_DICT ? v.list->items[2 * i] : hx_string(hx_str_slice(v.string, i, i + 1));
    }
    return (hx_list){items, count, count, NULL};
}

hx_value hx_pairs(hx_heap *h, hx_value dict) {
    if (dict.kind != HX_DICT) {
        hx_refuse_value(h, dict, "a dict");
    }
    const hx_value pairs = hx_container(h, HX_LIST);
    for (int64_t i = 0; i < dict.list->count; i += 2) {
        hx_append(h, pairs, hx_pair(h, dict.list->items[i], dict.list->items[i + 1]));
    }
    return pairs;
}

/* ---- Comparing ------------------------------------------------------------------------------ */

bool hx_truth(hx_value v) {
    switch (v.kind) {
    case HX_BOOLEAN:
    case HX_INTEGER:
        return v.integer != 0;
    case HX_REAL:
        return v.real != 0;
    case HX_STRING:
        return v.string.length > 0;
    case HX_LIST:
    case HX_TUPLE:
    case HX_DICT:
        return v.list->count > 0;
    default:
        return !hx_is_absent(v);
    }
}

static int64_t equal_items(hx_heap *h, const hx_list *a, const hx_list *b) {
    int64_t same = 0;
    hx_descend(h);
    while (same < hx_min(a->count, b->count) && hx_equal(h, a->items[same], b->items[same])) {
        same++;
    }
    hx_ascend(h);
    return same;
}

static bool equal_dicts(hx_heap *h, hx_value a, hx_value b) {
    bool equal = a.list->count == b.list->count;
    hx_descend(h);
    for (int64_t i = 0; equal && i < a.list->count; i += 2) {
        const hx_value *other = hx_lookup(h, b, a.list->items[i]);
        equal = other && hx_equal(h, a.list->items[i + 1], *other);
    }
    hx_ascend(h);
    return equal;
}

bool hx_equal(hx_heap *h, hx_value a, hx_value b) {
    hx_spend(h, 1);
    if (hx_is_number(a) && hx_is_number(b)) {
        return hx_is_whole(a) && hx_is_whole(b) ? a.integer == b.integer
                                                : hx_need_number(h, a) == hx_need_number(h, b);
    }
    if (a.kind != b.kind) {
        return false;
    }
    switch (a.kind) {
    case HX_STRING:
        return hx_str_equal(h, a.string, b.string);
    case HX_LIST:
    case HX_TUPLE:
        return a.list->count == b.list->count && equal_items(h, a.list, b.list) == a.list->count;
    case HX_DICT:
        return equal_dicts(h, a, b);
    case HX_MACRO:
        return a.macro == b.macro;
    case HX_FUNCTION:
        return a.function == b.function && a.self == b.self;
    default:
        return hx_is_absent(a) || a.list == b.list;
    }
}

bool hx_less(hx_heap *h, hx_value a, hx_value b) {
    hx_spend(h, 1);
    if (a.kind == HX_STRING) {
        return hx_str_compare(h, a.string, hx_need_string(h, b)) < 0;
    }
    if (hx_is_listed(a) && a.kind == b.kind) {
        const int64_t same = equal_items(h, a.list, b.list);
        hx_descend(h);
        const bool less = same < hx_min(a.list->count, b.list->count)
                              ? hx_less(h, a.list->items[same], b.list->items[same])
                              : a.list->count < b.list->count;
        hx_ascend(h);
        return less;
    }
    return hx_is_whole(a) && hx_is_whole(b) ? a.integer < b.integer
                                            : hx_need_number(h, a) < hx_need_number(h, b);
}

bool hx_contains(hx_heap *h, hx_value container, hx_value item) {
    if (container.kind == HX_STRING) {
        return hx_str_find(h, container.string, hx_need_string(h, item), 0) >= 0;
    }
    if (container.kind == HX_DICT) {
        return hx_lookup(h, container, item) != NULL;
    }
    if (hx_is_listed(container) && item.kind == HX_STRING) {
        update_index(h, container.list, 1);
        if (container.list->index) {
            return *slot_of(h, container.list, item.string) >= 0;
        }
    }
    const hx_list items = hx_iterate(h, container);
    for (int64_t i = 0; i < items.count; i++) {
        if (hx_equal(h, items.items[i], item)) {
            return true;
        }
    }
    return false;
}

/* ---- Converting ----------------------------------------------------------------------------- */

void hx_refuse_value(hx_heap *h, hx_value v, const char *wanted) {
    static const char *const KINDS[] = {
        "an undefined value", "none",   "a boolean", "an integer",  "a float",
        "a string",           "a list", "a tuple",   "a generator", "a dict",
        "a namespace",        "a loop", "a macro",   "a function",
    };
    if (v.kind == HX_UNDEFINED && v.string.length > 0) {
        hx_raise(h, "`%.80s` is undefined", hx_str_encode(h, v.string, NULL));
    }
    hx_raise(h, "expected %s, and got %s", wanted, KINDS[v.kind]);
}

hx_str hx_need_string(hx_heap *h, hx_value v) {
    if (v.kind != HX_STRING) {
        hx_refuse_value(h, v, "a string");
    }
    return v.string;
}

int64_t hx_need_integer(hx_heap *h, hx_value v) {
    if (!hx_is_whole(v)) {
        hx_refuse_value(h, v, "an integer");
    }
    return v.integer;
}

double hx_need_number(hx_heap *h, hx_value v) {
    if (!hx_is_number(v)) {
        hx_refuse_value(h, v, "a number");
    }
    return v.kind == HX_REAL ? v.real : (double)v.integer;
}
