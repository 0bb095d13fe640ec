/* The nodes of an object. The properties that a schema names come in its order, and then any
 * others. */
#include <stdio.h>

#include "grammar/writer.h"
#include "template/print.h"

enum { MAX_KEY_CLASSES = 256, LONGEST_BARE_KEY = 128 };

static const hx_object_syntax JSON = {"{~", "\"", "\":~", "", ",~", "~}", "}"};
static const hx_object_syntax BARE = {"{", "", ":", "", ",", "}", "}"};

/* The keys that a model may make up where they have no quotes. */
static const char BARE_KEY[] = "[\\w$@.\\u00c0-\\u167f\\u3040-\\ud7ff-]+";

/* Those of a schema's own keys that a reader can tell from what surrounds them. */
static const char KEY_IN_TAGS[] = "(?![\\s\"'])[^<>\\x00-\\x1f]*[^<>\\s\"'\\x00-\\x1f]";
static const char KEY_BEFORE_COLON[] =
    "(?![\\s\"'{[(/#])(?![^]*\\s([\"/#]|$))[^<,:=}\\]\\x00-\\x1f]+";

typedef struct object {
    hx_writer *writer;
    hx_schema *schema;
    hx_grammar *grammar;
    hx_shape shape;
    const hx_object_syntax *syntax;
    HX_LIST_OF(hx_lexeme) keys; /* the texts that the schema lets a key have */
    const hx_dfa *readable_keys;
    int64_t most_counted;
    int key_classes;
} object;

static void list_keys(object *o) {
    hx_terms terms = {0};
    for (const hx_fact *fact = o->shape.facts; fact; fact = fact->earlier) {
        if (fact->kind == HX_FACT_NAMES) {
            HX_PUSH(o->schema->heap, &terms, fact->term);
        }
    }
    const hx_shapes shapes = hx_shapes_of(o->schema, HX_JSON_STRING, terms);
    for (int64_t i = 0; i < shapes.count; i++) {
        hx_lexeme key = hx_shape_lexeme(o->schema, shapes.items[i]);
        key = o->syntax == &JSON ? hx_writable(o->writer, key) : key;
        key.escaped = o->syntax == &JSON;
        HX_PUSH(o->schema->heap, &o->keys, key);
    }
}

static hx_lexeme made_up_key(const object *o, hx_lexeme key) {
    if (o->syntax != &JSON) {
        key.dfa = hx_dfa_intersect(o->schema->heap, key.dfa, hx_grammar_regex(o->grammar, BARE_KEY),
                                   false);
        key.max = (int32_t)hx_min(key.max, LONGEST_BARE_KEY);
    }
    return key;
}

static bool can_write_key(const object *o, hx_str name) {
    static const char OBSTACLE[] = "this model's calls have no escapes in keys, so they can't "
                                   "hold the property \"%.200s\"; rename it";
    hx_heap *h = o->schema->heap;
    if (hx_dfa_matches(o->readable_keys, name)) {
        return true;
    }
    char *message = hx_take(h, sizeof OBSTACLE + 200, 1);
    snprintf(message, sizeof OBSTACLE + 200, OBSTACLE, hx_str_encode(h, name, NULL));
    o->grammar->obstacle = message;
    return false;
}

static bool allows_key(const object *o, hx_str name) {
    bool allows = false;
    hx_spend(o->schema->heap, o->keys.count * name.length / 4);
    for (const hx_lexeme *key = o->keys.items; key && key < o->keys.items + o->keys.count; key++) {
        allows |=
            name.length >= key->min && name.length <= key->max && hx_dfa_matches(key->dfa, name);
    }
    return allows && can_write_key(o, name);
}

static int32_t value_rule(const object *o, hx_terms terms, hx_str key) {
    return o->syntax == o->writer->notation->tags ? hx_write_tagged_rule(o->writer, terms, key)
                                                  : hx_write_rule(o->writer, terms);
}

/* All that follows a key. */
static int32_t write_value(const object *o, int32_t rule, int32_t next) {
    hx_grammar *g = o->grammar;
    next = hx_grammar_phrase(g, o->syntax->after_value, hx_grammar_count(g, o->most_counted, next));
    return hx_grammar_phrase(g, o->syntax->after_key, hx_grammar_call(g, rule, next));
}

/* ---- Properties that the schema does not name ----------------------------------------------- */

/* Keys that match the same of the patterns so far. */
typedef struct key_class {
    const hx_dfa *dfa;
    hx_terms terms;
    const hx_fact *fact; /* whose patterns are being tried */
    int64_t tried;
    bool has_matched;
} key_class;

static key_class with_term(hx_heap *h, key_class class, const hx_value *schema) {
    class.terms.capacity = class.terms.count; /* other classes share the array */
    HX_PUSH(h, &class.terms, (hx_term){.value = schema});
    return class;
}

static int32_t write_class(object *o, key_class class, hx_list named, int32_t next) {
    hx_heap *h = o->schema->heap;
    if (++o->key_classes > MAX_KEY_CLASSES) {
        hx_raise(h, "`patternProperties` has patterns that overlap in more than %d ways",
                 MAX_KEY_CLASSES);
    }
    const int32_t value = write_value(o, value_rule(o, class.terms, (hx_str){0}), next);
    if (value != HX_DEAD_END && named.count > 0) {
        class.dfa = hx_dfa_intersect(h, class.dfa, hx_dfa_of_words(h, named), true);
    }
    int32_t start = HX_DEAD_END;
    for (int64_t i = 0; i < o->keys.count && value != HX_DEAD_END; i++) {
        hx_lexeme key = made_up_key(o, o->keys.items[i]);
        key.dfa = hx_dfa_intersect(h, key.dfa, class.dfa, false);
        start = hx_grammar_either(o->grammar, start, hx_grammar_lexeme(o->grammar, key, value));
    }
    return start;
}

static int32_t write_others(object *o, key_class class, hx_list named, int32_t next) {
    hx_heap *h = o->schema->heap;
    hx_list patterns = {0};
    for (; class.fact; class.fact = class.fact->earlier, class.tried = class.has_matched = 0) {
        if (class.fact->kind != HX_FACT_MEMBERS) {
            continue;
        }
        patterns = hx_member_patterns(o->schema, class.fact->term.value);
        if (class.tried < patterns.count) {
            break;
        }
        const hx_value *rest = hx_schema_field(h, class.fact->term.value, "additionalProperties");
        class = rest && !class.has_matched ? with_term(h, class, rest) : class;
    }
    if (!class.fact) {
        return write_class(o, class, named, next);
    }
    const hx_value *entry = &patterns.items[class.tried];
    const hx_dfa *pattern = hx_schema_pattern(o->schema, "patternProperties", entry->string);
    class.tried += 2;
    key_class parts[2] = {with_term(h, class, &entry[1]), class};
    parts[0].has_matched = true;
    int32_t start = HX_DEAD_END;
    hx_descend(h);
    for (int negated = 0; negated < 2; negated++) {
        parts[negated].dfa = hx_dfa_intersect(h, class.dfa, pattern, negated);
        if (!hx_dfa_is_empty(parts[negated].dfa)) {
            start =
                hx_grammar_either(o->grammar, start, write_others(o, parts[negated], named, next));
        }
    }
    hx_ascend(h);
    return start;
}

/* ---- The whole ------------------------------------------------------------------------------ */

/* What may still come at some place among the properties. */
typedef struct rest {
    int32_t keys; /* the start of any key that may come next */
    int64_t required, possible;
} rest;

/* What follows a value, or the opening. */
static int32_t write_next(const object *o, rest r, bool is_first) {
    hx_grammar *g = o->grammar;
    int32_t more = hx_grammar_phrase(g, o->syntax->before_key, r.keys);
    more = hx_grammar_phrase(g, is_first ? "" : o->syntax->separator, more);
    if (r.required > 0) {
        return more;
    }
    const int32_t close =
        hx_grammar_phrase(g, is_first ? o->syntax->close_empty : o->syntax->close, HX_RULE_END);
    return hx_grammar_either(g, hx_grammar_guard(g, o->shape.min, HX_UNBOUNDED, close),
                             hx_grammar_guard(g, 0, o->shape.max - 1, more));
}

/* Lets a property come only if the object can still reach a size that is allowed. */
static int32_t guard_size(const object *o, rest after, int32_t property) {
    return hx_grammar_guard(o->grammar, o->shape.min - 1 - after.possible,
                            o->shape.max - 1 - after.required, property);
}

static hx_str spelling_of(const object *o, hx_str name) {
    if (o->syntax != &JSON) {
        return name;
    }
    const hx_str quoted = hx_to_json(o->schema->heap, hx_string(name), &(hx_json_style){0});
    return hx_str_slice(quoted, 1, quoted.length - 1);
}

static rest add_named(object *o, hx_str name, rest after) {
    hx_grammar *g = o->grammar;
    const int32_t rule = allows_key(o, name)
                             ? value_rule(o, hx_shape_property(o->schema, o->shape, name), name)
                             : HX_DEAD_END;
    const int32_t value = write_value(o, rule, write_next(o, after, false));
    const int32_t key = guard_size(o, after, hx_grammar_text(g, spelling_of(o, name), value));
    const bool is_required = hx_shape_requires(o->schema, o->shape, name);
    return (rest){is_required ? key : hx_grammar_either(g, key, after.keys),
                  after.required + is_required, after.possible + (rule != HX_DEAD_END)};
}

int32_t hx_write_object(hx_writer *w, hx_shape shape, bool tagged) {
    hx_grammar *g = w->grammar;
    object o = {w,
                &w->schema,
                g,
                shape,
                w->notation->quote ? &BARE : &JSON,
                .most_counted = shape.max == HX_UNBOUNDED ? shape.min : shape.max};
    o.syntax = tagged ? w->notation->tags : o.syntax;
    o.readable_keys = o.syntax == &JSON
                          ? &hx_any_text
                          : hx_grammar_regex(g, tagged ? KEY_IN_TAGS : KEY_BEFORE_COLON);
    list_keys(&o);
    const hx_list names = hx_shape_names(o.schema, shape);

    /* Keys that the schema does not name could repeat, so only one counts towards the least size.
     */
    const int32_t after_other = hx_grammar_declare(g);
    const key_class all = {.dfa = &hx_any_text, .fact = shape.facts};
    const int32_t others = write_others(&o, all, names, after_other);
    rest r = {guard_size(&o, (rest){0}, others), 0, others != HX_DEAD_END};
    hx_grammar_define(g, after_other, write_next(&o, r, false));
    for (int64_t i = names.count - 1; i >= 0; i--) {
        r = add_named(&o, names.items[i].string, r);
    }
    if (r.possible < shape.min && others != HX_DEAD_END) {
        hx_cannot_enforce(o.schema,
                          "`minProperties` may be at most one more than the properties named");
        shape.min = (int32_t)r.possible;
        return hx_write_object(w, shape, tagged);
    }
    g->counts_on_calls |= shape.min > r.required;
    const bool fits = r.required <= shape.max && r.possible >= shape.min;
    return hx_grammar_phrase(g, o.syntax->open, fits ? write_next(&o, r, true) : HX_DEAD_END);
}
