/* What a shape's facts add up to. */
#include <math.h>

#include "grammar/formats.h"
#include "grammar/numbers.h"
#include "grammar/regex.h"
#include "grammar/shapes.h"
#include "template/print.h"

enum {
    LONGEST_NUMBER = 40,
    LONGEST_EXACT_NUMBER = 16, /* with a point, so that no two of them round to one double */
};

typedef struct pattern_task {
    hx_grammar *grammar;
    hx_str pattern;
    const hx_dfa *dfa;
} pattern_task;

static void compile_pattern(hx_heap *h, void *context) {
    (void)h;
    pattern_task *task = context;
    task->dfa = hx_grammar_pattern(task->grammar, task->pattern, false);
}

const hx_dfa *hx_schema_pattern(hx_schema *s, const char *keyword, hx_str pattern) {
    pattern_task task = {s->grammar, pattern, NULL};
    if (hx_heap_run(s->heap, compile_pattern, &task) != HX_OK) {
        char start[4 * 60 + 1] = ""; /* the heap may have run out */
        for (int64_t i = 0, length = 0; i < hx_min(pattern.length, 60); i++) {
            length += (int64_t)hx_char_encode(pattern.chars[i], start + length);
        }
        hx_raise(s->heap, "`%s` \"%s\": %s", keyword, start, hx_last_error());
    }
    return task.dfa;
}

/* NULL if the schema is loose and the pattern can't be enforced. */
static const hx_dfa *value_pattern(hx_schema *s, hx_str pattern) {
    pattern_task task = {s->grammar, pattern, NULL};
    if (!s->is_loose) {
        return hx_schema_pattern(s, "pattern", pattern);
    }
    return hx_heap_try(s->heap, compile_pattern, &task) ? task.dfa : NULL;
}

bool hx_format_clashes(hx_schema *s, const hx_value *format, const hx_value *pattern) {
    const bool is_time = hx_is_word(*format, "time") || hx_is_word(*format, "date-time");
    if (!is_time || !pattern || pattern->kind != HX_STRING) {
        return false;
    }
    const int64_t known = s->clashes.count;
    const int32_t index = hx_intern(s->heap, &s->clashes, &format, sizeof(void *));
    const hx_dfa *own = index == known ? value_pattern(s, pattern->string) : NULL;
    if (own) {
        const hx_dfa *standard =
            hx_grammar_regex(s->grammar, hx_string_format_named(format->string)->pattern);
        s->clashes.entries[index].number =
            hx_dfa_is_empty(hx_dfa_intersect(s->heap, own, standard, false));
    }
    return s->clashes.entries[index].number;
}

/* ---- Strings and numbers -------------------------------------------------------------------- */

static hx_list values_of(const hx_fact *fact) {
    const hx_value *value = fact->term.value;
    return value->kind == HX_LIST ? *value->list : (hx_list){(hx_value *)value, .count = 1};
}

/* The texts of a fact's strings, or of its numbers. A whole number has two, and so has one
 * that JSON would give an exponent. */
static const hx_dfa *spell_values(hx_heap *h, const hx_fact *fact, hx_json_type type) {
    const hx_list values = values_of(fact);
    const hx_value words = hx_container(h, HX_LIST);
    for (int64_t i = 0; i < values.count; i++) {
        const hx_value value = values.items[i];
        if (hx_json_type_of(value) != type) {
            continue;
        }
        hx_append(h, words,
                  hx_string(type == HX_JSON_STRING ? value.string
                                                   : hx_to_json(h, value, &(hx_json_style){0})));
        const double real = type == HX_JSON_NUMBER ? hx_need_number(h, value) : NAN;
        if (fabs(real) < 0x1p53 && real == floor(real)) {
            const hx_value other =
                value.kind == HX_REAL ? hx_integer((int64_t)real) : hx_real(real);
            hx_append(h, words, hx_string(hx_to_json(h, other, &(hx_json_style){0})));
        } else if (value.kind == HX_REAL && !value.digits && isfinite(real)) {
            hx_append(h, words, hx_string(hx_number_in_full(h, value)));
        }
    }
    return hx_dfa_of_words(h, *words.list);
}

static const hx_dfa *other_numbers(hx_heap *h, const hx_fact *fact) {
    const hx_list values = values_of(fact);
    const hx_dfa *dfa = &hx_any_text;
    for (int64_t i = 0; i < values.count; i++) {
        if (hx_json_type_of(values.items[i]) == HX_JSON_NUMBER) {
            dfa = hx_dfa_intersect(h, dfa, hx_numbers_compared(h, values.items[i], HX_EQUAL), true);
        }
    }
    return dfa;
}

static const hx_dfa *format_dfa(hx_schema *s, const hx_fact *fact, hx_lexeme *lexeme) {
    const hx_string_format *format = hx_string_format_named(fact->term.value->string);
    if (format && !format->pattern) {
        hx_cannot_enforce(s, "`format` \"%s\" is not supported", format->name);
        return NULL;
    }
    if (format && format->longest > 0 && !fact->term.negated) {
        lexeme->max = (int32_t)hx_min(lexeme->max, format->longest);
    }
    return format ? hx_grammar_regex(s->grammar, format->pattern) : &hx_any_text;
}

static const hx_dfa *multiples_of(hx_schema *s, hx_value divisor) {
    const hx_dfa *dfa = hx_numbers_divisible(s->heap, divisor);
    if (!dfa) {
        hx_cannot_enforce(
            s, "`multipleOf` must be positive, and at most %d when read without its point",
            HX_MAX_DIVISOR);
    }
    return dfa;
}

static const hx_dfa *make_dfa(hx_schema *s, const hx_fact *fact, hx_json_type type) {
    const hx_value *value = fact->term.value;
    switch (fact->kind) {
    case HX_FACT_AMONG:
        return type == HX_JSON_NUMBER && fact->term.negated
                   ? hx_dfa_intersect(s->heap, &hx_any_text, other_numbers(s->heap, fact), true)
                   : spell_values(s->heap, fact, type);
    case HX_FACT_PATTERN:
        return value_pattern(s, value->string);
    case HX_FACT_MULTIPLE:
        return multiples_of(s, *value);
    case HX_FACT_BOUND:
        return hx_numbers_compared(s->heap, *value, (int)fact->first);
    default:
        return hx_grammar_regex(s->grammar, fact->term.negated ? "[^.]*(\\.0*)?" : "-?\\d+");
    }
}

/* The texts for which a fact holds, leaving aside whether it is negated. NULL if it is left out
 * of a loose schema. */
static const hx_dfa *dfa_of(hx_schema *s, const hx_fact *fact, hx_json_type type) {
    const int64_t key[] = {(intptr_t)fact->term.value, fact->term.negated, fact->first, type};
    const int64_t known = s->dfas.count;
    const int32_t index = hx_intern(s->heap, &s->dfas, key, sizeof key);
    if (index == known) {
        s->dfas.entries[index].pointer = make_dfa(s, fact, type);
    }
    return s->dfas.entries[index].pointer;
}

/* Arithmetic on digits needs a number without an exponent. Those who read a fraction round it to a
 * double, so a fact that rounding could spoil gets fewer digits. */
static hx_lexeme number_syntax(hx_schema *s, hx_shape shape) {
    bool is_whole = false;
    bool computes = false;
    bool is_fragile = false;
    for (const hx_fact *f = shape.facts; f; f = f->earlier) {
        is_whole |= f->kind == HX_FACT_WHOLE && !f->term.negated;
        is_fragile |= f->kind == HX_FACT_MULTIPLE || f->term.negated;
        computes |= f->kind == HX_FACT_BOUND;
    }
    const char *pattern = is_whole     ? "0|-?[1-9]\\d*"
                          : is_fragile ? "(0|-?[1-9]\\d*)(\\.\\d+)?|-0\\.0*[1-9]\\d*"
                          : computes ? "0|-?[1-9]\\d*|(0|-?[1-9]\\d{0,14})\\.\\d+|-0\\.0*[1-9]\\d*"
                                     : "-?(0|[1-9]\\d*)(\\.\\d+)?([eE][+-]?\\d\\d?)?";
    return (hx_lexeme){.dfa = hx_grammar_regex(s->grammar, pattern),
                       .max = is_fragile && !is_whole ? LONGEST_EXACT_NUMBER : LONGEST_NUMBER};
}

static const char *keyword_of(const hx_fact *fact) {
    switch (fact->kind) {
    case HX_FACT_AMONG:
        return fact->term.literal ? "const" : "enum";
    case HX_FACT_PATTERN:
        return "pattern";
    case HX_FACT_FORMAT:
        return "format";
    case HX_FACT_MULTIPLE:
        return "multipleOf";
    case HX_FACT_BOUND:
        return fact->first & HX_ABOVE ? "minimum" : "maximum";
    default:
        return "type";
    }
}

hx_lexeme hx_shape_lexeme(hx_schema *s, hx_shape shape) {
    hx_lexeme lexeme = shape.type == HX_JSON_NUMBER
                           ? number_syntax(s, shape)
                           : (hx_lexeme){.dfa = &hx_any_text, .min = shape.min, .max = shape.max};
    const char *outer = s->grammar->keyword;
    for (const hx_fact *fact = shape.facts; fact; fact = fact->earlier) {
        s->grammar->keyword = s->is_multiplied ? outer : keyword_of(fact);
        const hx_dfa *dfa = fact->kind == HX_FACT_FORMAT ? format_dfa(s, fact, &lexeme)
                                                         : dfa_of(s, fact, shape.type);
        if (dfa) {
            lexeme.dfa = hx_dfa_intersect(s->heap, lexeme.dfa, dfa, fact->term.negated);
        }
    }
    s->grammar->keyword = outer;
    return lexeme;
}

static bool is_listing(const hx_fact *fact) {
    return fact->kind == HX_FACT_AMONG && !fact->term.negated;
}

bool hx_shape_lists_agree(hx_schema *s, hx_shape shape) {
    const hx_fact *first = shape.facts;
    while (first && !is_listing(first)) {
        first = first->earlier;
    }
    const hx_list values = first ? values_of(first) : (hx_list){0};
    bool agree = !first;
    for (int64_t i = 0; i < values.count && !agree; i++) {
        agree = hx_json_type_of(values.items[i]) == HX_JSON_NUMBER;
        for (const hx_fact *fact = first->earlier; fact && agree; fact = fact->earlier) {
            hx_list others = is_listing(fact) ? values_of(fact) : values;
            agree = hx_contains(s->heap, (hx_value){HX_LIST, .list = &others}, values.items[i]);
        }
    }
    return agree;
}

/* ---- Arrays and objects --------------------------------------------------------------------- */

typedef HX_LIST_OF(hx_fact) fact_list;

/* The order of a schema's text decides that of an object's properties. */
static fact_list oldest_first(hx_heap *h, hx_shape shape) {
    fact_list list = {0};
    for (const hx_fact *fact = shape.facts; fact; fact = fact->earlier) {
        list.count++;
    }
    list.items = hx_take(h, list.count, sizeof *list.items);
    int64_t i = list.count;
    for (const hx_fact *fact = shape.facts; fact; fact = fact->earlier) {
        list.items[--i] = *fact;
    }
    return list;
}

static void reverse(hx_terms terms) {
    for (int64_t i = 0, j = terms.count - 1; i < j; i++, j--) {
        const hx_term first = terms.items[i];
        terms.items[i] = terms.items[j];
        terms.items[j] = first;
    }
}

hx_terms hx_shape_item(hx_schema *s, hx_shape shape, int64_t index) {
    hx_terms terms = {0};
    for (const hx_fact *fact = shape.facts; fact; fact = fact->earlier) {
        hx_spend(s->heap, 1);
        if (fact->kind == HX_FACT_ITEMS && index >= fact->first && index < fact->end) {
            HX_PUSH(s->heap, &terms, fact->term);
        }
    }
    reverse(terms);
    return terms;
}

int64_t hx_count_required(const hx_fact *fact) {
    return fact->kind != HX_FACT_REQUIRED ? 0
           : fact->term.value             ? fact->term.value->list->count
                                          : 1;
}

hx_str hx_required_name(const hx_fact *fact, int64_t index) {
    return fact->term.value ? fact->term.value->list->items[index].string : fact->name;
}

static void add_name(hx_heap *h, hx_interner *seen, hx_value names, hx_str name) {
    if (hx_intern(h, seen, name.chars, (size_t)name.length * sizeof *name.chars) ==
        names.list->count) {
        hx_append(h, names, hx_string(name));
    }
}

hx_list hx_shape_names(hx_schema *s, hx_shape shape) {
    const fact_list facts = oldest_first(s->heap, shape);
    const hx_value names = hx_container(s->heap, HX_LIST);
    hx_interner seen = {0};
    for (const hx_fact *fact = facts.items; fact < facts.items + facts.count; fact++) {
        const hx_value *declared = fact->kind == HX_FACT_MEMBERS
                                       ? hx_schema_field(s->heap, fact->term.value, "properties")
                                       : NULL;
        for (int64_t i = 0; declared && declared->kind == HX_DICT && i < declared->list->count;
             i += 2) {
            add_name(s->heap, &seen, names, declared->list->items[i].string);
        }
    }
    for (const hx_fact *fact = facts.items; fact < facts.items + facts.count; fact++) {
        if (fact->kind == HX_FACT_PROPERTY) {
            add_name(s->heap, &seen, names, fact->name);
        }
        for (int64_t i = 0; i < hx_count_required(fact); i++) {
            add_name(s->heap, &seen, names, hx_required_name(fact, i));
        }
    }
    return *names.list;
}

static bool is_about(hx_schema *s, const hx_fact *fact, hx_fact_kind kind, hx_str name) {
    hx_spend(s->heap, 1);
    return fact->kind == kind && hx_str_equal(s->heap, fact->name, name);
}

/* Each list becomes a set once, since every property of a wide object asks it. */
static bool lists_name(hx_schema *s, const hx_value *names, hx_str name) {
    const int32_t index = hx_intern(s->heap, &s->name_sets, &names, sizeof(void *));
    hx_entry *entry = &s->name_sets.entries[index];
    if (!entry->pointer) {
        hx_value *set = HX_NEW(s->heap, hx_value);
        *set = hx_container(s->heap, HX_DICT);
        for (int64_t i = 0; i < names->list->count; i++) {
            hx_store(s->heap, *set, names->list->items[i], hx_none());
        }
        entry->pointer = set;
    }
    return hx_lookup(s->heap, *(const hx_value *)entry->pointer, hx_string(name)) != NULL;
}

bool hx_shape_requires(hx_schema *s, hx_shape shape, hx_str name) {
    for (const hx_fact *fact = shape.facts; fact; fact = fact->earlier) {
        const bool is_list = fact->kind == HX_FACT_REQUIRED && fact->term.value;
        if (is_list ? lists_name(s, fact->term.value, name)
                    : is_about(s, fact, HX_FACT_REQUIRED, name)) {
            return true;
        }
    }
    return false;
}

hx_list hx_member_patterns(hx_schema *s, const hx_value *schema) {
    const hx_value *patterns = hx_schema_field(s->heap, schema, "patternProperties");
    return patterns && patterns->kind == HX_DICT ? *patterns->list : (hx_list){0};
}

void hx_add_member_terms(hx_schema *s, const hx_value *schema, hx_str name, hx_terms *terms) {
    const hx_value *declared = hx_schema_field(s->heap, schema, "properties");
    const hx_value *own = declared && declared->kind == HX_DICT
                              ? hx_lookup(s->heap, *declared, hx_string(name))
                              : NULL;
    const hx_list patterns = hx_member_patterns(s, schema);
    const int64_t before = terms->count;
    for (int64_t i = 0; i < patterns.count; i += 2) {
        hx_spend(s->heap, name.length);
        if (hx_dfa_matches(hx_schema_pattern(s, "patternProperties", patterns.items[i].string),
                           name)) {
            HX_PUSH(s->heap, terms, (hx_term){.value = &patterns.items[i + 1]});
        }
    }
    own = own || terms->count > before ? own
                                       : hx_schema_field(s->heap, schema, "additionalProperties");
    if (own) {
        HX_PUSH(s->heap, terms, (hx_term){.value = own});
    }
}

hx_terms hx_shape_property(hx_schema *s, hx_shape shape, hx_str name) {
    hx_terms terms = {0};
    for (const hx_fact *fact = shape.facts; fact; fact = fact->earlier) {
        if (fact->kind == HX_FACT_MEMBERS) {
            hx_add_member_terms(s, fact->term.value, name, &terms);
        } else if (is_about(s, fact, HX_FACT_PROPERTY, name)) {
            HX_PUSH(s->heap, &terms, fact->term);
        }
    }
    reverse(terms);
    return terms;
}
