#include "grammar/shapes.h"

#include <stdarg.h>
#include <stdio.h>

enum { MAX_SHAPES = 1000, MAX_PROBE_DEPTH = 4, MAX_REFERENCES_IN_A_ROW = 32 };

void hx_cannot_enforce(hx_schema *s, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (!s->is_loose) {
        hx_raise(s->heap, "%s", message);
    }
}

const hx_value *hx_schema_resolve(hx_schema *s, const hx_value *reference) {
    static const hx_value ANYTHING = {.kind = HX_BOOLEAN, .integer = true};
    if (reference->kind != HX_STRING) {
        hx_raise(s->heap, "`$ref` must be a string");
    }
    const hx_value *target = hx_document_find(s->heap, &s->document, reference);
    if (!target) {
        hx_cannot_enforce(s, "`$ref` points to \"%.200s\", which is not in the schema itself",
                          hx_str_encode(s->heap, reference->string, NULL));
    }
    return target ? target : &ANYTHING;
}

void hx_shapes_add(hx_schema *s, hx_shapes *out, hx_shape shape) {
    if (out->count == MAX_SHAPES) {
        hx_raise(s->heap,
                 "`anyOf`, `oneOf`, `not`, `if` and `dependencies` leave one value with more than "
                 "the limit of %d alternatives",
                 MAX_SHAPES);
    }
    if (shape.min <= shape.max) {
        HX_PUSH(s->heap, out, shape);
    }
}

hx_shape hx_shape_with(hx_schema *s, hx_shape shape, hx_fact fact) {
    hx_fact *added = HX_NEW(s->heap, hx_fact);
    *added = fact;
    added->earlier = shape.facts;
    shape.facts = added;
    return shape;
}

hx_shape hx_shape_having(hx_schema *s, hx_shape shape, hx_str name, hx_term term) {
    shape = hx_shape_with(s, shape, (hx_fact){HX_FACT_REQUIRED, .name = name});
    return term.value ? hx_shape_with(s, shape, (hx_fact){HX_FACT_PROPERTY, term, .name = name})
                      : shape;
}

/* ---- Finding that a shape has no values ----------------------------------------------------- */

static bool may_exist(hx_schema *s, hx_shape shape);

/* False only if no value can satisfy the terms. */
static bool may_hold(hx_schema *s, hx_terms terms) {
    enum { NOT_KNOWN, MAY, CANNOT };
    terms = hx_terms_simplify(s, terms);
    if (terms.count == 0 || s->probe_depth == MAX_PROBE_DEPTH) {
        return true;
    }
    const int32_t index =
        hx_intern(s->heap, &s->probes, terms.items, (size_t)terms.count * sizeof *terms.items);
    if (s->probes.entries[index].number == NOT_KNOWN) {
        const bool was_lenient = s->is_lenient;
        s->probes.entries[index].number = MAY; /* for any recursion */
        s->is_lenient = true;
        s->probe_depth++;
        bool found = false;
        for (hx_json_type type = 0; type < HX_JSON_TYPES && !found; type++) {
            const hx_shapes shapes = hx_shapes_of(s, type, terms);
            for (int64_t i = 0; i < shapes.count && !found; i++) {
                found = may_exist(s, shapes.items[i]);
            }
        }
        s->probe_depth--;
        s->is_lenient = was_lenient;
        s->probes.entries[index].number = found ? MAY : CANNOT;
    }
    return s->probes.entries[index].number == MAY;
}

static bool may_exist(hx_schema *s, hx_shape shape) {
    if (shape.type == HX_JSON_ARRAY) {
        return shape.min == 0 || may_hold(s, hx_shape_item(s, shape, 0));
    }
    if (shape.type == HX_JSON_NUMBER) {
        return hx_shape_lists_agree(s, shape);
    }
    if (shape.type != HX_JSON_OBJECT) {
        return !shape.facts || hx_lexeme_create(s->heap, hx_shape_lexeme(s, shape));
    }
    for (const hx_fact *fact = shape.facts; fact; fact = fact->earlier) {
        for (int64_t i = 0; i < hx_count_required(fact); i++) {
            if (!may_hold(s, hx_shape_property(s, shape, hx_required_name(fact, i)))) {
                return false;
            }
        }
    }
    return true;
}

static bool may_overlap(hx_schema *s, hx_shape shape, hx_term term) {
    const bool was_lenient = s->is_lenient;
    hx_shapes both = {0};
    s->is_lenient = true;
    hx_narrow(s, shape, term, &both);
    s->is_lenient = was_lenient;
    bool overlaps = false;
    for (int64_t i = 0; i < both.count && !overlaps; i++) {
        overlaps = may_exist(s, both.items[i]);
    }
    return overlaps;
}

/* ---- Literals ------------------------------------------------------------------------------- */

hx_json_type hx_json_type_of(hx_value value) {
    switch (value.kind) {
    case HX_BOOLEAN:
        return value.integer ? HX_JSON_TRUE : HX_JSON_FALSE;
    case HX_INTEGER:
    case HX_REAL:
        return HX_JSON_NUMBER;
    case HX_STRING:
        return HX_JSON_STRING;
    default:
        return value.kind == HX_LIST   ? HX_JSON_ARRAY
               : value.kind == HX_DICT ? HX_JSON_OBJECT
                                       : HX_JSON_NULL;
    }
}

static hx_shape with_member_of(hx_schema *s, hx_shape shape, hx_term whole, int64_t i) {
    const hx_value *items = whole.value->list->items;
    if (shape.type == HX_JSON_OBJECT) {
        const hx_term member = {&items[2 * i + 1], whole.negated, true};
        return hx_shape_having(s, shape, items[2 * i].string, member);
    }
    const hx_term item = {&items[i], whole.negated, true};
    return hx_shape_with(s, shape, (hx_fact){HX_FACT_ITEMS, item, .first = i, .end = i + 1});
}

/* Another array or object has another size, or the same size and one member that differs. */
static void narrow_to_container(hx_schema *s, hx_shape shape, hx_term term, hx_shapes *out) {
    const int32_t size = (int32_t)hx_length(s->heap, *term.value);
    hx_shape same = shape;
    same.min = (int32_t)hx_max(shape.min, size);
    same.max = (int32_t)hx_min(shape.max, size);
    for (int64_t i = 0; i < size; i++) {
        if (term.negated) {
            hx_shapes_add(s, out, with_member_of(s, same, term, i));
        } else {
            same = with_member_of(s, same, term, i);
        }
    }
    if (term.negated) {
        same = shape;
        same.max = (int32_t)hx_min(shape.max, size - 1);
        shape.min = (int32_t)hx_max(shape.min, size + 1);
        hx_shapes_add(s, out, shape);
    }
    hx_shapes_add(s, out, same);
}

static void narrow_to_literal(hx_schema *s, hx_shape shape, hx_term term, hx_shapes *out) {
    const bool has_type = hx_json_type_of(*term.value) == shape.type;
    if (!has_type || shape.type < HX_JSON_NUMBER) {
        if (has_type != term.negated) {
            hx_shapes_add(s, out, shape);
        }
    } else if (shape.type < HX_JSON_ARRAY) {
        hx_shapes_add(s, out, hx_shape_with(s, shape, (hx_fact){HX_FACT_AMONG, .term = term}));
    } else if (term.negated && s->is_lenient) {
        hx_shapes_add(s, out, shape);
    } else {
        narrow_to_container(s, shape, term, out);
    }
}

/* ---- Schemas -------------------------------------------------------------------------------- */

/* Fills the clause from a schema's key at index `i`. NULL if that says nothing of this type. */
static const hx_keyword *read_keyword(hx_clause *clause, int64_t i) {
    const hx_value *key = &clause->parent->list->items[i];
    const hx_keyword *keyword = hx_keyword_named(key->string);
    hx_spend(clause->schema->heap, 2);
    if (!keyword || !(keyword->types >> clause->shape.type & 1)) {
        return NULL;
    }
    if (!(keyword->kinds >> key[1].kind & 1)) {
        hx_raise(clause->schema->heap, "`%s` has the wrong type of value", keyword->name);
    }
    clause->keyword = keyword->name;
    clause->value = &key[1];
    return keyword;
}

/* The keywords that come late multiply all the work within them, so they take the blame for it. */
static void apply(const hx_keyword *keyword, const hx_clause *clause) {
    hx_schema *s = clause->schema;
    const bool was_multiplied = s->is_multiplied;
    const char *outer = s->grammar->keyword;
    s->grammar->keyword = was_multiplied ? outer : keyword->name;
    s->is_multiplied |= keyword->comes_late;
    keyword->apply(clause);
    s->is_multiplied = was_multiplied;
    s->grammar->keyword = outer;
}

static void satisfy(hx_clause clause) {
    hx_shapes *out = clause.out;
    hx_shapes shapes = {&(hx_shape){0}, 1, 1};
    shapes.items[0] = clause.shape;
    for (int late = 0; late < 2; late++) {
        for (int64_t i = 0; i < clause.parent->list->count && shapes.count > 0; i += 2) {
            const hx_keyword *keyword = read_keyword(&clause, i);
            if (!keyword || keyword->comes_late != late) {
                continue;
            }
            hx_shapes narrowed = {0};
            for (int64_t j = 0; j < shapes.count; j++) {
                hx_clause part = clause;
                part.shape = shapes.items[j];
                part.out = &narrowed;
                apply(keyword, &part);
            }
            shapes = narrowed;
        }
    }
    for (int64_t i = 0; i < shapes.count; i++) {
        hx_shapes_add(clause.schema, out, shapes.items[i]);
    }
}

static bool is_same(hx_shape a, hx_shape b) {
    return a.facts == b.facts && a.min == b.min && a.max == b.max;
}

/* A value fails a schema by failing any one keyword. Often it can't match anyway. */
static void violate(hx_clause clause) {
    hx_schema *s = clause.schema;
    hx_shapes *out = clause.out;
    hx_shapes ways = {0};
    clause.out = &ways;
    const bool is_container = clause.shape.type >= HX_JSON_ARRAY;
    const bool guesses = is_container && s->is_lenient;
    bool is_whole = !guesses && !may_overlap(s, clause.shape, (hx_term){clause.parent, 0, 0});
    for (int64_t i = 0; i < clause.parent->list->count && !is_whole; i += 2) {
        const hx_keyword *keyword = read_keyword(&clause, i);
        if (keyword && guesses) {
            is_whole = !hx_is_word(clause.parent->list->items[i], "type");
        } else if (keyword) {
            apply(keyword, &clause);
        }
    }
    for (int64_t i = 0; i < ways.count; i++) {
        is_whole |= is_same(ways.items[i], clause.shape);
    }
    if (is_whole) {
        hx_shapes_add(s, out, clause.shape);
    }
    for (int64_t i = 0; i < ways.count && !is_whole; i++) {
        if (may_exist(s, ways.items[i])) {
            hx_shapes_add(s, out, ways.items[i]);
        }
    }
}

void hx_narrow(hx_schema *s, hx_shape shape, hx_term term, hx_shapes *out) {
    if (term.literal) {
        narrow_to_literal(s, shape, term, out);
        return;
    }
    if (term.value->kind != HX_DICT && term.value->kind != HX_BOOLEAN) {
        hx_raise(s->heap, "a schema must be an object, true or false");
    }
    const hx_value *type = hx_schema_field(s->heap, term.value, "type");
    const bool has_type = !type || hx_type_allows(s->heap, *type, shape.type);
    if (term.value->kind == HX_BOOLEAN || !has_type) {
        if ((has_type && term.value->integer) != term.negated) {
            hx_shapes_add(s, out, shape);
        }
        return;
    }
    if (s->heap->depth == s->heap->limits.depth) {
        hx_raise(s->heap, "`$ref` leads in a circle, or the schema nests too deeply");
    }
    hx_descend(s->heap);
    (term.negated ? violate : satisfy)((hx_clause){
        .schema = s, .parent = term.value, .negated = term.negated, .shape = shape, .out = out});
    hx_ascend(s->heap);
}

hx_shapes hx_narrow_all(hx_schema *s, hx_shapes shapes, hx_term term) {
    hx_shapes out = {0};
    for (int64_t i = 0; i < shapes.count; i++) {
        hx_narrow(s, shapes.items[i], term, &out);
    }
    return out;
}

hx_shapes hx_shapes_of(hx_schema *s, hx_json_type type, hx_terms terms) {
    hx_shapes shapes = {0};
    hx_shapes_add(s, &shapes, (hx_shape){.type = type, .max = HX_UNBOUNDED});
    for (int negated = 0; negated < 2; negated++) {
        for (int64_t i = 0; i < terms.count; i++) {
            shapes = terms.items[i].negated == negated ? hx_narrow_all(s, shapes, terms.items[i])
                                                       : shapes;
        }
    }
    return shapes;
}

static int64_t count_keywords(hx_heap *h, const hx_value *schema) {
    int64_t count = 0;
    hx_spend(h, schema->list->count);
    for (int64_t i = 0; i < schema->list->count; i += 2) {
        count += hx_keyword_named(schema->list->items[i].string) != NULL;
    }
    return count;
}

hx_term hx_term_simplify(hx_schema *s, hx_term term) {
    for (int i = 0; i < MAX_REFERENCES_IN_A_ROW && !term.literal; i++) {
        const int64_t count =
            term.value->kind == HX_DICT ? count_keywords(s->heap, term.value) : -1;
        const hx_value *reference =
            count == 1 ? hx_schema_field(s->heap, term.value, "$ref") : NULL;
        if (!reference) {
            const bool is_true =
                count == 0 || (term.value->kind == HX_BOOLEAN && term.value->integer);
            return is_true && !term.negated ? (hx_term){0} : term;
        }
        term.value = hx_schema_resolve(s, reference);
    }
    return term;
}

hx_terms hx_terms_simplify(hx_schema *s, hx_terms terms) {
    hx_terms out = {0};
    hx_spend(s->heap, terms.count * terms.count / 4);
    for (int64_t i = 0; i < terms.count; i++) {
        const hx_term term = hx_term_simplify(s, terms.items[i]);
        bool is_new = term.value != NULL;
        for (const hx_term *old = out.items; old && old < out.items + out.count; old++) {
            is_new &= old->value != term.value || old->negated != term.negated ||
                      old->literal != term.literal;
        }
        if (is_new) {
            HX_PUSH(s->heap, &out, term);
        }
    }
    return out;
}
