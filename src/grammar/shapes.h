/* What a JSON Schema says about values of one type, in disjunctive normal form: a list of shapes,
 * each a set of facts that all hold. References, allOf, anyOf, oneOf, not and if are gone from it.
 *
 * Negation may leave values out: an array fails `items` here only by its first item. So a shape's
 * values always validate, but a value that validates may have no shape. */
#ifndef HX_GRAMMAR_SHAPES_H
#define HX_GRAMMAR_SHAPES_H

#include "grammar/grammar.h"
#include "grammar/references.h"

typedef enum hx_json_type {
    HX_JSON_NULL,
    HX_JSON_FALSE,
    HX_JSON_TRUE,
    HX_JSON_NUMBER,
    HX_JSON_STRING,
    HX_JSON_ARRAY,
    HX_JSON_OBJECT,
    HX_JSON_TYPES,
} hx_json_type;

/* A schema, or with `literal` one value, that a value must match, or with `negated` must not. */
typedef struct hx_term {
    const hx_value *value;
    int32_t negated, literal;
} hx_term;

typedef HX_LIST_OF(hx_term) hx_terms;

typedef enum hx_fact_kind {
    HX_FACT_AMONG,   /* the term has a string or a number, or a list with some */
    HX_FACT_PATTERN, /* the term's value is the keyword's, in these four */
    HX_FACT_FORMAT,
    HX_FACT_MULTIPLE,
    HX_FACT_BOUND, /* `first` has the relations of numbers.h */
    HX_FACT_WHOLE,
    HX_FACT_ITEMS, /* the term holds for the items from `first`, and before `end` */
    HX_FACT_UNIQUE,
    HX_FACT_MEMBERS,  /* the term's schema has `properties` and its kin */
    HX_FACT_PROPERTY, /* the term holds for the property `name` */
    HX_FACT_REQUIRED, /* the property `name`, or all that the term's value lists */
    HX_FACT_NAMES,
} hx_fact_kind;

typedef struct hx_fact {
    hx_fact_kind kind;
    hx_term term;
    hx_str name;
    int64_t first, end;
    const struct hx_fact *earlier;
} hx_fact;

typedef struct hx_shape {
    hx_json_type type;
    int32_t min, max; /* characters, items or properties */
    const hx_fact *facts;
} hx_shape;

typedef HX_LIST_OF(hx_shape) hx_shapes;

/* Start it zeroed, but for the first four fields. */
typedef struct hx_schema {
    hx_grammar *grammar;
    hx_heap *heap;
    hx_document document;
    bool is_loose; /* see hx_notation */

    bool is_lenient;    /* for now shapes may take in values, and must leave none out */
    bool is_multiplied; /* the work lies within a keyword that comes late */
    int probe_depth;
    hx_interner probes, dfas, name_sets, clashes, unions;
} hx_schema;

/* Refuses the schema for a keyword that can't be enforced, or if the schema is loose, returns. */
void hx_cannot_enforce(hx_schema *s, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The shapes of one type that satisfy all the terms. */
hx_shapes hx_shapes_of(hx_schema *s, hx_json_type type, hx_terms terms);

/* Puts terms in a form that is the same wherever they come from, to serve as a key. */
hx_terms hx_terms_simplify(hx_schema *s, hx_terms terms);

/* ---- Between shapes.c and keywords.c -------------------------------------------------------- */

/* One keyword's work: to add to `out` the parts of `shape` where it holds, or if `negated`, fails.
 */
typedef struct hx_clause {
    hx_schema *schema;
    const hx_value *parent;
    const char *keyword;
    const hx_value *value;
    bool negated;
    hx_shape shape;
    hx_shapes *out;
} hx_clause;

typedef struct hx_keyword {
    const char *name;
    unsigned types; /* to which it applies, as bits */
    unsigned kinds; /* that its value may have, as bits */
    void (*apply)(const hx_clause *clause);
    bool comes_late; /* it branches less when the rest is known */
} hx_keyword;

/* NULL for an annotation. */
const hx_keyword *hx_keyword_named(hx_str name);

hx_json_type hx_json_type_of(hx_value value);
bool hx_type_allows(hx_heap *h, hx_value type, hx_json_type wanted);

void hx_narrow(hx_schema *s, hx_shape shape, hx_term term, hx_shapes *out);
hx_shapes hx_narrow_all(hx_schema *s, hx_shapes shapes, hx_term term);
void hx_shapes_add(hx_schema *s, hx_shapes *out, hx_shape shape);
hx_shape hx_shape_with(hx_schema *s, hx_shape shape, hx_fact fact);

/* With the property required, and with the term holding for it unless the term's value is NULL. */
hx_shape hx_shape_having(hx_schema *s, hx_shape shape, hx_str name, hx_term term);

const hx_value *hx_schema_resolve(hx_schema *s, const hx_value *reference);

/* Follows references that stand alone. Gives a NULL value for a term that says nothing. */
hx_term hx_term_simplify(hx_schema *s, hx_term term);

/* ---- branches.c ----------------------------------------------------------------------------- */

/* What tells a branch of a `oneOf` from the others at a glance. */
typedef struct hx_branch hx_branch;

const hx_branch *hx_branches_of(hx_schema *s, const hx_list *schemas);

/* True only if no value of the type satisfies both branch `i` and branch `j`. */
bool hx_branches_exclude(hx_heap *h, const hx_branch *branches, int64_t i, int64_t j,
                         hx_json_type type);

/* ---- facts.c: what a shape's facts add up to ------------------------------------------------ */

/* The texts of a string or a number, with the bounds on their length. */
hx_lexeme hx_shape_lexeme(hx_schema *s, hx_shape shape);

/* Whether a `format` of times rules out all that the `pattern` beside it matches. */
bool hx_format_clashes(hx_schema *s, const hx_value *format, const hx_value *pattern);

/* Whether a number can be in all the lists of a shape. An empty lexeme would prove nothing, since
 * other facts limit how a number is spelled. */
bool hx_shape_lists_agree(hx_schema *s, hx_shape shape);

/* The names that an object's facts mention, as strings, those of `properties` first. */
hx_list hx_shape_names(hx_schema *s, hx_shape shape);

/* The names in a fact of HX_FACT_REQUIRED. */
int64_t hx_count_required(const hx_fact *fact);
hx_str hx_required_name(const hx_fact *fact, int64_t index);

bool hx_shape_requires(hx_schema *s, hx_shape shape, hx_str name);
hx_terms hx_shape_property(hx_schema *s, hx_shape shape, hx_str name);
hx_terms hx_shape_item(hx_schema *s, hx_shape shape, int64_t index);

/* The keys and values of `patternProperties`, in turn. */
hx_list hx_member_patterns(hx_schema *s, const hx_value *schema);

/* Adds what one schema's `properties` and its kin say about a name. */
void hx_add_member_terms(hx_schema *s, const hx_value *schema, hx_str name, hx_terms *terms);

/* Compiles the regular expression of a keyword. */
const hx_dfa *hx_schema_pattern(hx_schema *s, const char *keyword, hx_str pattern);

#endif
