/* The meaning of each keyword of JSON Schema, from draft 4 to 2020-12, and of its negation. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "grammar/numbers.h"
#include "grammar/shapes.h"

static const hx_value NOTHING = {.kind = HX_BOOLEAN};

static void keep(const hx_clause *c, hx_shape shape) {
    hx_shapes_add(c->schema, c->out, shape);
}

static void keep_all(const hx_clause *c, hx_shapes shapes) {
    for (int64_t i = 0; i < shapes.count; i++) {
        keep(c, shapes.items[i]);
    }
}

static void keep_unless_negated(const hx_clause *c, hx_shape shape) {
    if (!c->negated) {
        keep(c, shape);
    }
}

static hx_shape with_fact(const hx_clause *c, hx_fact_kind kind) {
    return hx_shape_with(c->schema, c->shape, (hx_fact){kind, .term = {c->value, c->negated, 0}});
}

static hx_shapes narrowed(const hx_clause *c, const hx_value *schema, bool negated) {
    hx_shapes out = {0};
    hx_narrow(c->schema, c->shape, (hx_term){schema, negated, false}, &out);
    return out;
}

static const hx_value *sibling(const hx_clause *c, const char *keyword) {
    return hx_schema_field(c->schema->heap, c->parent, keyword);
}

static bool is_keyword(const hx_clause *c, const char *part) {
    return strstr(c->keyword, part) != NULL;
}

/* ---- Any type ------------------------------------------------------------------------------- */

static bool names_type(hx_value type, const char *name) {
    bool names = hx_is_word(type, name);
    for (int64_t i = 0; type.kind == HX_LIST && i < type.list->count; i++) {
        names |= hx_is_word(type.list->items[i], name);
    }
    return names;
}

bool hx_type_allows(hx_heap *h, hx_value type, hx_json_type wanted) {
    static const char *const NAMES[] = {"null",   "boolean", "boolean", "number",
                                        "string", "array",   "object",  "integer"};
    const hx_list names = type.kind == HX_LIST ? *type.list : (hx_list){&type, .count = 1};
    hx_spend(h, names.count);
    for (int64_t i = 0; i < names.count; i++) {
        size_t known = 0;
        while (known < HX_COUNT_OF(NAMES) && !hx_is_word(names.items[i], NAMES[known])) {
            known++;
        }
        if (known == HX_COUNT_OF(NAMES)) {
            hx_raise(h, "`type` must be null, boolean, integer, number, string, array or object");
        }
    }
    return names_type(type, NAMES[wanted]) ||
           (wanted == HX_JSON_NUMBER && names_type(type, "integer"));
}

/* hx_narrow() has dealt with all but integers. */
static void apply_type(const hx_clause *c) {
    if (c->shape.type == HX_JSON_NUMBER && !names_type(*c->value, "number")) {
        keep(c, with_fact(c, HX_FACT_WHOLE));
    } else {
        keep_unless_negated(c, c->shape);
    }
}

/* Either all of the list's terms hold, or one does. */
static void combine(const hx_clause *c, bool all, bool literal) {
    hx_shapes shapes = {(hx_shape[]){c->shape}, all, 1};
    for (int64_t i = 0; i < c->value->list->count; i++) {
        const hx_term term = {&c->value->list->items[i], c->negated, literal};
        if (all) {
            shapes = hx_narrow_all(c->schema, shapes, term);
        } else {
            hx_narrow(c->schema, c->shape, term, c->out);
        }
    }
    keep_all(c, shapes);
}

static void apply_const(const hx_clause *c) {
    hx_narrow(c->schema, c->shape, (hx_term){c->value, c->negated, true}, c->out);
}

static void apply_enum(const hx_clause *c) {
    bool has_type = false;
    hx_spend(c->schema->heap, c->value->list->count / 4);
    for (int64_t i = 0; i < c->value->list->count; i++) {
        has_type |= hx_json_type_of(c->value->list->items[i]) == c->shape.type;
    }
    if (has_type && (c->shape.type == HX_JSON_NUMBER || c->shape.type == HX_JSON_STRING)) {
        keep(c, with_fact(c, HX_FACT_AMONG));
    } else if (has_type) {
        combine(c, c->negated, true);
    } else if (c->negated) {
        keep(c, c->shape);
    }
}

static void apply_all_of(const hx_clause *c) {
    combine(c, !c->negated, false);
}

static void apply_any_of(const hx_clause *c) {
    combine(c, c->negated, false);
}

/* Exactly one holds; or for the negation, none or two do. */
static void apply_one_of(const hx_clause *c) {
    const hx_list *list = c->value->list;
    const bool as_any_of = c->schema->is_lenient && c->shape.type >= HX_JSON_ARRAY;
    if (c->negated || as_any_of) {
        apply_any_of(c);
    }
    for (int64_t i = 0; i < list->count && !as_any_of; i++) {
        hx_shapes shapes = narrowed(c, &list->items[i], false);
        const hx_branch *branches = shapes.count > 0 ? hx_branches_of(c->schema, list) : NULL;
        for (int64_t j = 0; j < list->count && shapes.count > 0; j++) {
            if (hx_branches_exclude(c->schema->heap, branches, i, j, c->shape.type)) {
                continue;
            }
            if (c->negated && j > i) {
                keep_all(c, hx_narrow_all(c->schema, shapes, (hx_term){&list->items[j], 0, 0}));
            } else if (!c->negated && j != i) {
                shapes = hx_narrow_all(c->schema, shapes, (hx_term){&list->items[j], true, 0});
            }
        }
        keep_all(c, c->negated ? (hx_shapes){0} : shapes);
    }
}

static void apply_not(const hx_clause *c) {
    keep_all(c, narrowed(c, c->value, !c->negated));
}

static void apply_if(const hx_clause *c) {
    for (int fails = 0; fails < 2; fails++) {
        const hx_value *branch = sibling(c, fails ? "else" : "then");
        if (branch) {
            const hx_term term = {branch, c->negated, false};
            keep_all(c, hx_narrow_all(c->schema, narrowed(c, c->value, fails), term));
        } else if (!c->negated) {
            keep_all(c, narrowed(c, c->value, fails));
        }
    }
}

static void apply_ref(const hx_clause *c) {
    keep_all(c, narrowed(c, hx_schema_resolve(c->schema, c->value), c->negated));
}

static void refuse(const hx_clause *c) {
    if (!is_keyword(c, "unevaluated") || c->value->kind != HX_BOOLEAN || !c->value->integer) {
        hx_cannot_enforce(c->schema, "`%s` is not supported", c->keyword);
    }
    keep_unless_negated(c, c->shape);
}

/* ---- Sizes, numbers and strings ------------------------------------------------------------- */

static void apply_size(const hx_clause *c) {
    const double given = hx_need_number(c->schema->heap, *c->value);
    if (given < 0 || given != floor(given)) {
        hx_raise(c->schema->heap, "`%s` must be a whole number that is not negative", c->keyword);
    }
    const int64_t size = (int64_t)fmin(given, HX_UNBOUNDED);
    hx_shape shape = c->shape;
    if (is_keyword(c, "min") != c->negated) {
        shape.min = (int32_t)hx_max(shape.min, hx_min(size + c->negated, HX_UNBOUNDED / 4));
    } else if (size < HX_UNBOUNDED / 4) { /* no reply is as long as a greater one */
        shape.max = (int32_t)hx_min(shape.max, size - c->negated);
    }
    keep(c, shape);
}

/* In draft 4, an exclusive bound is an inclusive one with a flag beside it. */
static void apply_bound(const hx_clause *c) {
    if (c->value->kind == HX_BOOLEAN) {
        keep_unless_negated(c, c->shape);
        return;
    }
    const bool is_low = is_keyword(c, "inimum");
    const hx_value *flag = sibling(c, is_low ? "exclusiveMinimum" : "exclusiveMaximum");
    const bool is_open = flag == c->value || (flag && flag->kind == HX_BOOLEAN && flag->integer);
    const int relations = (is_low ? HX_ABOVE : HX_BELOW) | (is_open ? 0 : HX_EQUAL);
    const int others = relations ^ (HX_BELOW | HX_EQUAL | HX_ABOVE);
    const hx_fact fact = {
        HX_FACT_BOUND, {c->value, 0, 0}, .first = c->negated ? others : relations};
    keep(c, hx_shape_with(c->schema, c->shape, fact));
}

static void apply_multiple(const hx_clause *c) {
    keep(c, with_fact(c, HX_FACT_MULTIPLE));
}

static void apply_pattern(const hx_clause *c) {
    keep(c, with_fact(c, HX_FACT_PATTERN));
}

/* zod calls a time without seconds or a zone a `time`, and describes it by the pattern. */
static void apply_format(const hx_clause *c) {
    if (hx_format_clashes(c->schema, c->value, sibling(c, "pattern"))) {
        keep_unless_negated(c, c->shape);
    } else {
        keep(c, with_fact(c, HX_FACT_FORMAT));
    }
}

/* ---- Arrays --------------------------------------------------------------------------------- */

static hx_shape with_items(const hx_clause *c, hx_shape shape, const hx_value *schema,
                           int64_t first, int64_t end) {
    const hx_fact fact = {HX_FACT_ITEMS,
                          {schema, c->negated, false},
                          .first = first,
                          .end = c->negated ? first + 1 : end};
    shape.min = (int32_t)hx_max(shape.min, c->negated ? first + 1 : 0);
    return hx_shape_with(c->schema, shape, fact);
}

static void apply_tuple(const hx_clause *c) {
    hx_shape shape = c->shape;
    for (int64_t i = 0; i < c->value->list->count; i++) {
        if (c->negated) {
            keep(c, with_items(c, shape, &c->value->list->items[i], i, i + 1));
        } else {
            shape = with_items(c, shape, &c->value->list->items[i], i, i + 1);
        }
    }
    keep_unless_negated(c, shape);
}

static void apply_items(const hx_clause *c) {
    const bool is_additional = is_keyword(c, "additional");
    const hx_value *tuple = sibling(c, is_additional ? "items" : "prefixItems");
    const int64_t first = tuple && tuple->kind == HX_LIST ? tuple->list->count : 0;
    if (c->value->kind == HX_LIST) {
        apply_tuple(c);
    } else if (is_additional && !(tuple && tuple->kind == HX_LIST)) {
        keep_unless_negated(c, c->shape);
    } else {
        keep(c, with_items(c, c->shape, c->value, first, HX_UNBOUNDED));
    }
}

static void apply_unique(const hx_clause *c) {
    keep_unless_negated(c, c->value->integer ? with_fact(c, HX_FACT_UNIQUE) : c->shape);
}

/* ---- Objects -------------------------------------------------------------------------------- */

/* The three keywords work together, so the first of them that is there speaks for all. */
static void apply_members(const hx_clause *c) {
    hx_schema *s = c->schema;
    const hx_value *first = sibling(c, "properties");
    first = first ? first : sibling(c, "patternProperties");
    if (first && first != c->value) {
        keep_unless_negated(c, c->shape);
        return;
    }
    const hx_shape shape =
        hx_shape_with(s, c->shape, (hx_fact){HX_FACT_MEMBERS, .term.value = c->parent});
    keep_unless_negated(c, shape);
    const hx_list names = c->negated ? hx_shape_names(s, shape) : (hx_list){0};
    for (int64_t i = 0; i < names.count; i++) {
        hx_terms terms = {0};
        hx_add_member_terms(s, c->parent, names.items[i].string, &terms);
        terms = hx_terms_simplify(s, terms);
        for (int64_t j = 0; j < terms.count; j++) {
            const hx_term broken = {terms.items[j].value, true, false};
            keep(c, hx_shape_having(s, c->shape, names.items[i].string, broken));
        }
    }
}

static hx_shape without(hx_schema *s, hx_shape shape, hx_str name) {
    return hx_shape_with(s, shape, (hx_fact){HX_FACT_PROPERTY, {&NOTHING, 0, 0}, .name = name});
}

static void apply_required(const hx_clause *c) {
    if (c->value->kind == HX_BOOLEAN) {
        hx_raise(c->schema->heap, "`required` must be a list of names, beside `properties`");
    }
    hx_spend(c->schema->heap, c->value->list->count / 4);
    for (int64_t i = 0; i < c->value->list->count; i++) {
        const hx_value name = c->value->list->items[i];
        if (name.kind != HX_STRING) {
            hx_raise(c->schema->heap, "`%s` must list strings", c->keyword);
        }
        if (c->negated && !hx_shape_requires(c->schema, c->shape, name.string)) {
            keep(c, without(c->schema, c->shape, name.string));
        }
    }
    keep_unless_negated(c, with_fact(c, HX_FACT_REQUIRED));
}

/* Keeps the shapes that have the property, and where what depends on it holds, or fails. */
static void keep_dependent(hx_clause c, const hx_value *entry) {
    c.shape = hx_shape_having(c.schema, c.shape, entry[0].string, (hx_term){0});
    c.value = &entry[1];
    if (c.value->kind == HX_LIST) {
        apply_required(&c);
    } else {
        keep_all(&c, narrowed(&c, c.value, c.negated));
    }
}

static void apply_dependencies(const hx_clause *c) {
    hx_shapes shapes = {(hx_shape[]){c->shape}, !c->negated, 1};
    for (int64_t i = 0; i < c->value->list->count; i += 2) {
        const hx_value *entry = &c->value->list->items[i];
        hx_shapes next = {0};
        hx_clause part = *c;
        part.out = &next;
        for (int64_t j = 0; j < shapes.count; j++) {
            part.shape = shapes.items[j];
            keep_dependent(part, entry);
            if (!hx_shape_requires(c->schema, part.shape, entry->string)) {
                keep(&part, without(c->schema, part.shape, entry->string));
            }
        }
        shapes = next;
        if (c->negated) {
            keep_dependent(*c, entry);
        }
    }
    keep_all(c, shapes);
}

static void apply_names(const hx_clause *c) {
    keep_unless_negated(c, with_fact(c, HX_FACT_NAMES));
}

/* ---- The table ------------------------------------------------------------------------------ */

enum {
    ALL = (1 << HX_JSON_TYPES) - 1,
    NUMBERS = 1 << HX_JSON_NUMBER,
    STRINGS = 1 << HX_JSON_STRING,
    ARRAYS = 1 << HX_JSON_ARRAY,
    OBJECTS = 1 << HX_JSON_OBJECT,

    A_FLAG = 1 << HX_BOOLEAN,
    A_NUMBER = 1 << HX_INTEGER | 1 << HX_REAL,
    A_STRING = 1 << HX_STRING,
    A_LIST = 1 << HX_LIST,
    A_DICT = 1 << HX_DICT,
    A_SCHEMA = A_DICT | A_FLAG,
    A_VALUE = A_SCHEMA | A_NUMBER | A_STRING | A_LIST | 1 << HX_NONE,
};

/* In the order of strcmp(). */
static const hx_keyword KEYWORDS[] = {
    {"$dynamicRef", ALL, A_VALUE, refuse, false},
    {"$recursiveRef", ALL, A_VALUE, refuse, false},
    {"$ref", ALL, A_STRING, apply_ref, false},
    {"additionalItems", ARRAYS, A_SCHEMA, apply_items, false},
    {"additionalProperties", OBJECTS, A_SCHEMA, apply_members, false},
    {"allOf", ALL, A_LIST, apply_all_of, false},
    {"anyOf", ALL, A_LIST, apply_any_of, false},
    {"const", ALL, A_VALUE, apply_const, false},
    {"contains", ARRAYS, A_VALUE, refuse, false},
    {"dependencies", OBJECTS, A_DICT, apply_dependencies, true},
    {"dependentRequired", OBJECTS, A_DICT, apply_dependencies, true},
    {"dependentSchemas", OBJECTS, A_DICT, apply_dependencies, true},
    {"enum", ALL, A_LIST, apply_enum, false},
    {"exclusiveMaximum", NUMBERS, A_NUMBER | A_FLAG, apply_bound, false},
    {"exclusiveMinimum", NUMBERS, A_NUMBER | A_FLAG, apply_bound, false},
    {"format", STRINGS, A_STRING, apply_format, false},
    {"if", ALL, A_SCHEMA, apply_if, true},
    {"items", ARRAYS, A_SCHEMA | A_LIST, apply_items, false},
    {"maxItems", ARRAYS, A_NUMBER, apply_size, false},
    {"maxLength", STRINGS, A_NUMBER, apply_size, false},
    {"maxProperties", OBJECTS, A_NUMBER, apply_size, false},
    {"maximum", NUMBERS, A_NUMBER, apply_bound, false},
    {"minItems", ARRAYS, A_NUMBER, apply_size, false},
    {"minLength", STRINGS, A_NUMBER, apply_size, false},
    {"minProperties", OBJECTS, A_NUMBER, apply_size, false},
    {"minimum", NUMBERS, A_NUMBER, apply_bound, false},
    {"multipleOf", NUMBERS, A_NUMBER, apply_multiple, false},
    {"not", ALL, A_SCHEMA, apply_not, true},
    {"oneOf", ALL, A_LIST, apply_one_of, true},
    {"pattern", STRINGS, A_STRING, apply_pattern, false},
    {"patternProperties", OBJECTS, A_DICT, apply_members, false},
    {"prefixItems", ARRAYS, A_LIST, apply_tuple, false},
    {"properties", OBJECTS, A_DICT, apply_members, false},
    {"propertyNames", OBJECTS, A_SCHEMA, apply_names, false},
    {"required", OBJECTS, A_LIST | A_FLAG, apply_required, false},
    {"type", ALL, A_STRING | A_LIST, apply_type, false},
    {"unevaluatedItems", ARRAYS, A_VALUE, refuse, false},
    {"unevaluatedProperties", OBJECTS, A_VALUE, refuse, false},
    {"uniqueItems", ARRAYS, A_FLAG, apply_unique, false},
};

static int compare_to_keyword(const void *name, const void *keyword) {
    const hx_str text = *(const hx_str *)name;
    const char *word = ((const hx_keyword *)keyword)->name;
    int64_t i = 0;
    while (word[i] && hx_str_at(text, i) == (hx_char)word[i]) {
        i++;
    }
    return word[i] ? (int)hx_str_at(text, i) - word[i] : i < text.length;
}

const hx_keyword *hx_keyword_named(hx_str name) {
    return bsearch(&name, KEYWORDS, HX_COUNT_OF(KEYWORDS), sizeof *KEYWORDS, compare_to_keyword);
}
