#include "chat/toolset.h"

/* Of subschemas and of enum values for one parameter. They end cycles, and keep the time linear.
 * What lies past them may be of any kind. */
enum { MAX_VISITS = 200, MAX_VALUES = 2000 };

static const unsigned ANY = ~0U;

typedef struct walk {
    hx_heap *heap;
    hx_value root;
    int visits, values;
} walk;

/* Follows a JSON pointer into the same schema, such as #/$defs/Shelf. */
static hx_value resolve(const walk *w, hx_str pointer) {
    hx_value at = hx_str_at(pointer, 0) == '#' ? w->root : hx_none();
    for (int64_t start = 2, end = 2; start < pointer.length; start = ++end) {
        while (end < pointer.length && hx_str_at(pointer, end) != '/') {
            end++;
        }
        const hx_value key = hx_string(hx_str_slice(pointer, start, end));
        const hx_value *next = at.kind == HX_DICT ? hx_lookup(w->heap, at, key) : NULL;
        at = next ? *next : hx_none();
    }
    return at;
}

static unsigned kinds_of_type(hx_value type) {
    static const struct {
        const char *name;
        unsigned kinds;
    } TYPES[] = {
        {"string", 1 << HX_STRING},   {"integer", 1 << HX_INTEGER},
        {"boolean", 1 << HX_BOOLEAN}, {"number", 1 << HX_INTEGER | 1 << HX_REAL},
        {"array", 1 << HX_LIST},      {"object", 1 << HX_DICT},
        {"null", 1 << HX_NONE},
    };
    for (size_t i = 0; i < HX_COUNT_OF(TYPES); i++) {
        if (hx_is_word(type, TYPES[i].name)) {
            return TYPES[i].kinds;
        }
    }
    return ANY;
}

/* To a schema, 1 and 1.0 are one value. */
static unsigned kinds_of_value(hx_value value) {
    const unsigned numbers = 1 << HX_INTEGER | 1 << HX_REAL;
    return numbers >> value.kind & 1 ? numbers : 1U << value.kind;
}

/* NOLINTBEGIN(misc-no-recursion): MAX_VISITS bounds it */
static unsigned allowed_kinds(walk *w, hx_value schema);

typedef enum choice { OF_TYPES, OF_VALUES, OF_SCHEMAS } choice;

static unsigned kinds_of_any(walk *w, hx_value list, choice of) {
    unsigned kinds = 0;
    for (int64_t i = 0; list.kind == HX_LIST && i < list.list->count; i++) {
        if (of == OF_SCHEMAS ? w->visits >= MAX_VISITS : w->values++ >= MAX_VALUES) {
            return ANY;
        }
        const hx_value item = list.list->items[i];
        kinds |= of == OF_TYPES    ? kinds_of_type(item)
                 : of == OF_VALUES ? kinds_of_value(item)
                                   : allowed_kinds(w, item);
    }
    return kinds ? kinds : ANY;
}

static unsigned allowed_kinds(walk *w, hx_value schema) {
    if (w->visits++ >= MAX_VISITS) {
        return ANY;
    }
    const hx_value type = hx_field(schema, "type");
    const hx_value constant = hx_field(schema, "const");
    const hx_value reference = hx_field(schema, "$ref");
    const hx_value all = hx_field(schema, "allOf");
    unsigned kinds = kinds_of_type(type) & kinds_of_any(w, type, OF_TYPES);
    kinds &= kinds_of_any(w, hx_field(schema, "anyOf"), OF_SCHEMAS);
    kinds &= kinds_of_any(w, hx_field(schema, "oneOf"), OF_SCHEMAS);
    kinds &= reference.kind == HX_STRING ? allowed_kinds(w, resolve(w, reference.string)) : ANY;
    for (int64_t i = 0; all.kind == HX_LIST && i < hx_min(all.list->count, MAX_VISITS); i++) {
        kinds &= allowed_kinds(w, all.list->items[i]);
    }
    kinds &= constant.kind == HX_UNDEFINED ? ANY : kinds_of_value(constant);
    return kinds & kinds_of_any(w, hx_field(schema, "enum"), OF_VALUES);
}
/* NOLINTEND(misc-no-recursion) */

static hx_value parameter_kinds(hx_heap *h, hx_value root) {
    const hx_value reference = hx_field(root, "$ref");
    const hx_value schema =
        reference.kind == HX_STRING ? resolve(&(walk){h, .root = root}, reference.string) : root;
    const hx_value properties = hx_field(schema, "properties");
    const hx_value parameters = hx_container(h, HX_DICT);
    for (int64_t i = 0; properties.kind == HX_DICT && i < properties.list->count; i += 2) {
        const hx_value *property = &properties.list->items[i];
        const unsigned kinds = allowed_kinds(&(walk){h, .root = root}, property[1]);
        hx_store(h, parameters, property[0], hx_integer(kinds == ANY ? 0 : kinds));
    }
    return parameters;
}

const hx_value *hx_toolset_create(hx_heap *h, hx_value tools) {
    hx_value *toolset = HX_NEW(h, hx_value);
    *toolset = hx_container(h, HX_DICT);
    for (int64_t i = 0; i < tools.list->count; i++) {
        const hx_value function = hx_field(tools.list->items[i], "function");
        hx_store(h, *toolset, hx_field(function, "name"),
                 parameter_kinds(h, hx_field(function, "parameters")));
    }
    return toolset;
}

static hx_value copy_dict(hx_heap *h, hx_value dict) {
    const hx_value copy = hx_container(h, HX_DICT);
    for (int64_t i = 0; i < dict.list->count; i += 2) {
        const hx_value *item = &dict.list->items[i];
        hx_store(h, copy, hx_string(hx_str_with_origin(h, item[0].string, HX_OWN)), item[1]);
    }
    return copy;
}

const hx_value *hx_toolset_copy(hx_heap *h, const hx_value *toolset) {
    hx_value *copy = HX_NEW(h, hx_value);
    *copy = copy_dict(h, *toolset);
    for (int64_t i = 1; i < copy->list->count; i += 2) {
        copy->list->items[i] = copy_dict(h, copy->list->items[i]);
    }
    return copy;
}
