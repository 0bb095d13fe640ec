/* The values of templates, which behave as Python's do. */
#ifndef HX_TEMPLATE_VALUE_H
#define HX_TEMPLATE_VALUE_H

#include "template/str.h"

typedef enum hx_kind {
    HX_UNDEFINED,
    HX_NONE,
    HX_BOOLEAN,
    HX_INTEGER,
    HX_REAL,
    HX_STRING,
    HX_LIST,
    HX_TUPLE,
    HX_GENERATOR, /* what `select` and the like give: a list that is true even when empty */
    HX_DICT,
    HX_NAMESPACE,
    HX_LOOP,
    HX_MACRO,
    HX_FUNCTION,
} hx_kind;

typedef struct hx_value hx_value;

/* A dict or namespace is a list of keys and values in turn. */
typedef struct hx_list {
    hx_value *items;
    int64_t count;
    int64_t capacity;
    struct hx_index *index; /* of the strings among many keys or items; NULL after a removal */
} hx_list;

struct hx_value {
    hx_kind kind;
    union {
        hx_str string;   /* or the name of what is undefined */
        int64_t integer; /* or a boolean */
        struct {
            double real;
            const char *digits; /* of an integer in JSON that is too large for 64 bits, or NULL */
        };
        struct {
            hx_list *list;
            int64_t position; /* of a loop in its list */
        };
        struct {
            const struct hx_node *macro;
            struct hx_scope *closure;
        };
        struct {
            const struct hx_builtin *function;
            const hx_value *self; /* of a method */
        };
    };
};

static inline hx_value hx_undefined(hx_str name) {
    return (hx_value){.kind = HX_UNDEFINED, .string = name};
}

static inline hx_value hx_none(void) {
    return (hx_value){.kind = HX_NONE};
}

static inline hx_value hx_boolean(bool truth) {
    return (hx_value){.kind = HX_BOOLEAN, .integer = truth};
}

static inline hx_value hx_integer(int64_t integer) {
    return (hx_value){.kind = HX_INTEGER, .integer = integer};
}

static inline hx_value hx_real(double real) {
    return (hx_value){.kind = HX_REAL, .real = real};
}

static inline hx_value hx_string(hx_str string) {
    return (hx_value){.kind = HX_STRING, .string = string};
}

static inline bool hx_is_absent(hx_value v) {
    return v.kind == HX_UNDEFINED || v.kind == HX_NONE;
}

static inline bool hx_is_whole(hx_value v) {
    return v.kind == HX_BOOLEAN || v.kind == HX_INTEGER;
}

static inline bool hx_is_number(hx_value v) {
    return hx_is_whole(v) || v.kind == HX_REAL;
}

static inline bool hx_is_listed(hx_value v) {
    return v.kind >= HX_LIST && v.kind <= HX_GENERATOR;
}

static inline bool hx_is_word(hx_value v, const char *ascii) {
    return v.kind == HX_STRING && hx_str_is(v.string, ascii);
}

/* ---- Containers ----------------------------------------------------------------------------- */

/* An empty container of any kind. */
hx_value hx_container(hx_heap *h, hx_kind kind);
void hx_append(hx_heap *h, hx_value container, hx_value item);
void hx_clear(hx_value container);
hx_value hx_pair(hx_heap *h, hx_value first, hx_value second);

/* A container's items as another kind, in a list of their own. */
hx_value hx_copy_as(hx_heap *h, hx_list items, hx_kind kind);

/* The value under a key, or NULL. */
hx_value *hx_lookup(hx_heap *h, hx_value dict, hx_value key);
void hx_store(hx_heap *h, hx_value dict, hx_value key, hx_value value);

/* Undefined unless `v` is a dict that has the key. */
hx_value hx_field(hx_value v, const char *key);
void hx_set_field(hx_heap *h, hx_value dict, const char *key, hx_value value);

/* What a `for` loop visits. */
hx_list hx_iterate(hx_heap *h, hx_value v);
int64_t hx_length(hx_heap *h, hx_value v);

/* A dict's (key, value) tuples. */
hx_value hx_pairs(hx_heap *h, hx_value dict);

/* ---- Comparing and converting --------------------------------------------------------------- */

bool hx_truth(hx_value v);
bool hx_equal(hx_heap *h, hx_value a, hx_value b);
bool hx_less(hx_heap *h, hx_value a, hx_value b);
bool hx_contains(hx_heap *h, hx_value container, hx_value item);

/* Fails, saying that `v` is not `wanted`, such as "a string". */
_Noreturn void hx_refuse_value(hx_heap *h, hx_value v, const char *wanted);

hx_str hx_need_string(hx_heap *h, hx_value v);
int64_t hx_need_integer(hx_heap *h, hx_value v);
double hx_need_number(hx_heap *h, hx_value v);

#endif
