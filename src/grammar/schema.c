#include <inttypes.h>
#include <string.h>

#include "grammar/writer.h"
#include "template/json.h"

hx_value hx_grammar_read_json(hx_grammar *g, const char *text) {
    const size_t length = strlen(text);
    if (length > (size_t)g->heap.limits.characters) {
        hx_raise(&g->heap, "it is longer than the limit of %" PRId64 " MiB",
                 g->heap.limits.characters >> 20);
    }
    return hx_from_json(&g->heap, hx_str_decode(&g->heap, text, length, HX_OWN));
}

hx_lexeme hx_writable(hx_writer *w, hx_lexeme lexeme) {
    const char *marker = w->notation->quote ? w->notation->quote : w->notation->value_end;
    lexeme.dfa = marker ? hx_grammar_avoid(w->grammar, lexeme.dfa, marker, false) : lexeme.dfa;
    return lexeme;
}

static int32_t write_string(hx_writer *w, hx_shape shape) {
    hx_grammar *g = w->grammar;
    const char *quote = w->notation->quote ? w->notation->quote : "\"";
    hx_lexeme lexeme = hx_writable(w, hx_shape_lexeme(&w->schema, shape));
    lexeme.escaped = !w->notation->quote;
    const int32_t close = hx_grammar_phrase(g, quote, HX_RULE_END);
    return hx_grammar_phrase(g, quote, hx_grammar_lexeme(g, lexeme, close));
}

static int32_t write_value(hx_writer *w, hx_shape shape) {
    static const char *const WORDS[] = {"null", "false", "true"};
    switch (shape.type) {
    case HX_JSON_NUMBER:
        return hx_grammar_lexeme(w->grammar, hx_shape_lexeme(&w->schema, shape), HX_RULE_END);
    case HX_JSON_STRING:
        return write_string(w, shape);
    case HX_JSON_ARRAY:
        return hx_write_array(w, shape);
    case HX_JSON_OBJECT:
        return hx_write_object(w, shape, false);
    default:
        return hx_grammar_phrase(w->grammar, WORDS[shape.type], HX_RULE_END);
    }
}

static int32_t write_shape(hx_writer *w, hx_shape shape) {
    hx_grammar *g = w->grammar;
    const char *outer = g->keyword;
    g->keyword = shape.type == HX_JSON_OBJECT                    ? "properties"
                 : shape.type == HX_JSON_ARRAY                   ? "items"
                 : shape.type == HX_JSON_STRING && shape.min > 0 ? "minLength"
                                                                 : outer;
    const int32_t start = write_value(w, shape);
    g->keyword = outer;
    return start;
}

static int32_t write_types(hx_writer *w, hx_terms terms, bool with_strings) {
    int32_t start = HX_DEAD_END;
    hx_descend(w->schema.heap);
    for (hx_json_type type = 0; type < HX_JSON_TYPES; type++) {
        const bool wanted = with_strings || type != HX_JSON_STRING;
        const hx_shapes shapes = wanted ? hx_shapes_of(&w->schema, type, terms) : (hx_shapes){0};
        for (int64_t i = 0; i < shapes.count; i++) {
            start = hx_grammar_either(w->grammar, start, write_shape(w, shapes.items[i]));
        }
    }
    hx_ascend(w->schema.heap);
    return start;
}

int32_t hx_write_rule(hx_writer *w, hx_terms terms) {
    terms = hx_terms_simplify(&w->schema, terms);
    const int64_t known = w->rules.count;
    const int32_t index = hx_intern(w->schema.heap, &w->rules, terms.items,
                                    (size_t)terms.count * sizeof *terms.items);
    if (index == known) {
        const int32_t declared = hx_grammar_declare(w->grammar);
        w->rules.entries[index].number = declared;
        const int32_t start = write_types(w, terms, true);
        hx_grammar_define(w->grammar, declared, start);
        w->rules.entries[index].number = start == HX_DEAD_END ? HX_DEAD_END : declared;
    }
    return (int32_t)w->rules.entries[index].number;
}

int32_t hx_write_tagged_rule(hx_writer *w, hx_terms terms, hx_str key) {
    hx_grammar *g = w->grammar;
    const char *misread = w->notation->misread(&g->heap, w->notation->reader, key);
    const hx_shapes strings = hx_shapes_of(&w->schema, HX_JSON_STRING, terms);
    int32_t start = write_types(w, terms, false);
    for (int64_t i = 0; i < strings.count; i++) {
        hx_lexeme text = hx_writable(w, hx_shape_lexeme(&w->schema, strings.items[i]));
        if (misread && !hx_dfa_is_empty(text.dfa)) {
            text.dfa = hx_dfa_intersect(&g->heap, text.dfa, hx_grammar_regex(g, misread), true);
            if (hx_dfa_is_empty(text.dfa)) {
                g->obstacle = "this model's calls have no quotes, so a string that it needs would "
                              "be read as another type; give that property one `type`";
            }
        }
        start = hx_grammar_either(g, start, hx_grammar_lexeme(g, text, HX_RULE_END));
    }
    return start;
}

int32_t hx_grammar_schema(hx_grammar *g, hx_value schema, const hx_notation *notation) {
    hx_writer w = {.schema = {g, &g->heap, {.root = &schema}, .is_loose = notation->is_loose},
                   .grammar = g,
                   .notation = notation};
    hx_term both[] = {{.value = &schema}, {notation->excluded, .negated = true}};
    const hx_terms terms = {both, notation->excluded ? 2 : 1, 2};
    if (!notation->only_objects) {
        return hx_write_rule(&w, terms);
    }
    const hx_shapes shapes = hx_shapes_of(&w.schema, HX_JSON_OBJECT, terms);
    int32_t start = HX_DEAD_END;
    g->keyword = "properties";
    for (int64_t i = 0; i < shapes.count; i++) {
        start = hx_grammar_either(g, start, hx_write_object(&w, shapes.items[i], notation->tags));
    }
    g->keyword = NULL;
    return start;
}

/* ---- Arrays --------------------------------------------------------------------------------- */

/* How many leading items have schemas of their own. */
static int64_t tuple_length(hx_schema *s, hx_shape shape) {
    int64_t length = 0;
    for (const hx_fact *fact = shape.facts; fact; fact = fact->earlier) {
        if (fact->kind == HX_FACT_UNIQUE && shape.max > 1) {
            hx_cannot_enforce(s, "`uniqueItems` is not supported");
        }
        length = hx_max(length, fact->end == HX_UNBOUNDED ? fact->first : fact->end);
    }
    return hx_min(length, shape.max);
}

/* The items after the tuple, of which there is at least one. */
static int32_t write_rest(hx_writer *w, hx_shape shape, int64_t tuple, int32_t close) {
    hx_grammar *g = w->grammar;
    const int32_t rule = hx_write_rule(w, hx_shape_item(&w->schema, shape, tuple));
    const int64_t most = shape.max == HX_UNBOUNDED ? shape.min : shape.max;
    const int32_t after = hx_grammar_declare(g);
    const int32_t item = hx_grammar_call(g, rule, hx_grammar_count(g, most - tuple, after));
    const int32_t more =
        hx_grammar_guard(g, 0, shape.max - tuple - 1, hx_grammar_phrase(g, ",~", item));
    const int32_t end = hx_grammar_guard(g, shape.min - tuple, HX_UNBOUNDED, close);
    hx_grammar_define(g, after, hx_grammar_either(g, end, more));
    return item;
}

int32_t hx_write_array(hx_writer *w, hx_shape shape) {
    hx_grammar *g = w->grammar;
    const int64_t tuple = tuple_length(&w->schema, shape);
    const int32_t bracket = hx_grammar_phrase(g, "]", HX_RULE_END);
    const int32_t close = hx_grammar_phrase(g, "~", bracket);
    int32_t item = shape.max > tuple ? write_rest(w, shape, tuple, close) : HX_DEAD_END;
    for (int64_t i = tuple - 1; i >= 0; i--) {
        const int32_t after = hx_grammar_either(g, hx_grammar_phrase(g, ",~", item),
                                                i + 1 >= shape.min ? close : HX_DEAD_END);
        item = hx_grammar_call(g, hx_write_rule(w, hx_shape_item(&w->schema, shape, i)), after);
    }
    return hx_grammar_phrase(g, "[~",
                             hx_grammar_either(g, item, shape.min == 0 ? bracket : HX_DEAD_END));
}
