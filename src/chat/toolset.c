#include "chat/toolset.h"

#include "grammar/references.h"

/* Of subschemas and of enum values for one parameter, and of steps for all the tools. They end
 * cycles, and keep the time linear. What lies past them may be of any kind. */
enum { MAX_VISITS = 200, MAX_VALUES = 2000, MAX_STEPS = 20000000 };

static const unsigned ANY = ~0U;

typedef struct walk {
    hx_heap *heap;
    hx_document document;
    int64_t last_step;
    int visits, values;
} walk;

static bool may_visit(walk *w, const hx_value *schema) {
    return schema && w->visits++ < MAX_VISITS && w->heap->steps < w->last_step;
}

static hx_value field(const walk *w, const hx_value *schema, const char *key) {
    const hx_value *value = hx_schema_field(w->heap, schema, key);
    return value ? *value : (hx_value){0};
}

/* Its items, or the keys and values of a dict, but none if it is of another kind. */
static hx_list items_of(const walk *w, const hx_value *schema, const char *key, hx_kind kind) {
    const hx_value value = field(w, schema, key);
    return value.kind == kind ? *value.list : (hx_list){0};
}

static const hx_value *referenced(walk *w, const hx_value *schema) {
    const hx_value *reference = hx_schema_field(w->heap, schema, "$ref");
    return reference && reference->kind == HX_STRING
               ? hx_document_find(w->heap, &w->document, reference)
               : NULL;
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

static unsigned kinds_of_any(walk *w, hx_list list, unsigned (*kinds_of)(hx_value)) {
    unsigned kinds = 0;
    for (int64_t i = 0; i < list.count; i++) {
        if (w->values++ >= MAX_VALUES) {
            return ANY;
        }
        kinds |= kinds_of(list.items[i]);
    }
    return kinds ? kinds : ANY;
}

static unsigned own_kinds(walk *w, const hx_value *schema) {
    const hx_value constant = field(w, schema, "const");
    const bool is_false = schema->kind == HX_BOOLEAN && !schema->integer;
    return (is_false ? 0 : kinds_of_type(field(w, schema, "type"))) &
           kinds_of_any(w, items_of(w, schema, "type", HX_LIST), kinds_of_type) &
           kinds_of_any(w, items_of(w, schema, "enum", HX_LIST), kinds_of_value) &
           (constant.kind == HX_UNDEFINED ? ANY : kinds_of_value(constant));
}

/* What a schema says about an object's property, or NULL if that is not known. */
static const hx_value *schema_of(const walk *w, const hx_value *schema, hx_value name) {
    const hx_value properties = field(w, schema, "properties");
    const hx_value *own = properties.kind == HX_DICT ? hx_lookup(w->heap, properties, name) : NULL;
    return own || hx_schema_field(w->heap, schema, "patternProperties")
               ? own
               : hx_schema_field(w->heap, schema, "additionalProperties");
}

static const char *const COMBINERS[] = {"allOf", "anyOf", "oneOf"};

/* NOLINTBEGIN(misc-no-recursion): MAX_VISITS bounds it */

/* The kinds that a schema allows a value, or with a `name`, that property of an object. */
static unsigned allowed_kinds(walk *w, const hx_value *schema, const hx_value *name) {
    if (!may_visit(w, schema)) {
        return ANY;
    }
    unsigned kinds =
        name ? allowed_kinds(w, schema_of(w, schema, *name), NULL) : own_kinds(w, schema);
    kinds &= allowed_kinds(w, referenced(w, schema), name);
    for (size_t combiner = 0; combiner < HX_COUNT_OF(COMBINERS); combiner++) {
        const hx_list branches = items_of(w, schema, COMBINERS[combiner], HX_LIST);
        unsigned in_all = ANY;
        unsigned in_any = branches.count > 0 ? 0 : ANY;
        for (int64_t i = 0; i < hx_min(branches.count, MAX_VISITS); i++) {
            const unsigned own = allowed_kinds(w, &branches.items[i], name);
            in_all &= own;
            in_any |= own;
        }
        kinds &= combiner == 0 ? in_all : in_any;
    }
    return kinds;
}

static void find_parameters(walk *w, const hx_value *schema, hx_value parameters) {
    if (!may_visit(w, schema)) {
        return;
    }
    const hx_list properties = items_of(w, schema, "properties", HX_DICT);
    hx_spend(w->heap, properties.count);
    for (int64_t i = 0; i < properties.count; i += 2) {
        hx_store(w->heap, parameters, properties.items[i], hx_integer(0));
    }
    find_parameters(w, referenced(w, schema), parameters);
    for (size_t combiner = 0; combiner < HX_COUNT_OF(COMBINERS); combiner++) {
        const hx_list branches = items_of(w, schema, COMBINERS[combiner], HX_LIST);
        for (int64_t i = 0; i < hx_min(branches.count, MAX_VISITS); i++) {
            find_parameters(w, &branches.items[i], parameters);
        }
    }
}
/* NOLINTEND(misc-no-recursion) */

static hx_value parameter_kinds(hx_heap *h, hx_value root, int64_t last_step) {
    walk w = {h, .document.root = &root, .last_step = last_step};
    const hx_value parameters = hx_container(h, HX_DICT);
    find_parameters(&w, &root, parameters);
    for (int64_t i = 0; i < parameters.list->count; i += 2) {
        hx_value *entry = &parameters.list->items[i];
        w.visits = w.values = 0;
        const unsigned kinds = allowed_kinds(&w, &root, entry);
        entry[1] = hx_integer(kinds == ANY ? 0 : kinds);
    }
    return parameters;
}

const hx_value *hx_toolset_create(hx_heap *h, hx_value tools) {
    const int64_t last_step = h->steps + MAX_STEPS;
    hx_value *toolset = HX_NEW(h, hx_value);
    *toolset = hx_container(h, HX_DICT);
    for (int64_t i = 0; i < tools.list->count; i++) {
        const hx_value function = hx_field(tools.list->items[i], "function");
        hx_store(h, *toolset, hx_field(function, "name"),
                 parameter_kinds(h, hx_field(function, "parameters"), last_step));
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
