/* What templates can call and apply: operators, filters, tests, methods and global functions. */
#ifndef HX_TEMPLATE_BUILTINS_H
#define HX_TEMPLATE_BUILTINS_H

#include "template/value.h"

/* One call of a builtin. */
typedef struct hx_invocation {
    hx_heap *heap;
    hx_value self; /* what is filtered or tested, or has the method */
    hx_list positional;
    hx_value keywords; /* a dict, or undefined if there are none */
    int variant;       /* the builtin's */
} hx_invocation;

/* Tables end with a NULL name. Builtins that differ little share a function. */
typedef struct hx_builtin {
    const char *name;
    hx_value (*run)(const hx_invocation *call);
    int variant;
} hx_builtin;

extern const hx_builtin hx_filters[], hx_sequence_filters[], hx_tests[], hx_globals[];
extern const hx_builtin hx_string_methods[], hx_list_methods[], hx_dict_methods[],
    hx_loop_methods[];

/* NULL if there is none. */
const hx_builtin *hx_builtin_named(const hx_builtin *table, hx_str name);

hx_value hx_invoke(const hx_builtin *builtin, hx_invocation call);
hx_value hx_apply_filter(hx_str name, hx_invocation call);
bool hx_apply_test(hx_str name, hx_invocation call);

/* An argument by position or keyword, which is undefined if it was not given. */
hx_value hx_argument(const hx_invocation *call, int64_t position, const char *keyword);
int64_t hx_integer_argument(const hx_invocation *call, int64_t position, const char *keyword,
                            int64_t usual);

/* ---- Operators ------------------------------------------------------------------------------ */

hx_value hx_arithmetic(hx_heap *h, hx_str sign, hx_value a, hx_value b);

/* v.name looks for a method first, and v[key] for an item. */
hx_value hx_attribute(hx_heap *h, hx_value v, hx_str name);
hx_value hx_item(hx_heap *h, hx_value v, hx_value key);
hx_value hx_slice(hx_heap *h, hx_value v, const hx_value bounds[3]);

/* ---- Shared by filters and methods ---------------------------------------------------------- */

/* A stable sort of `items` by `keys`. */
hx_value hx_sorted(hx_heap *h, hx_list items, hx_list keys, bool reverse);

typedef enum hx_casing { HX_LOWER, HX_UPPER, HX_CAPITALIZED, HX_TITLE, HX_WORD_TITLE } hx_casing;

hx_str hx_str_recase(hx_heap *h, hx_str s, hx_casing casing);
hx_value hx_str_lines(hx_heap *h, hx_str s, bool keep_ends);

/* Python's `format % values`. */
hx_str hx_str_interpolate(hx_heap *h, hx_str format, hx_value values);

/* Python's str.format. */
hx_value hx_format_method(const hx_invocation *call);

#endif
