/* Reads a request's JSON. A reader that finds a fault records it and gives the usual value, so
 * callers check once, at the end. A field that is null counts as absent. */
#ifndef HX_API_FIELDS_H
#define HX_API_FIELDS_H

#include "api/allocation.h"
#include "api/json.h"

typedef struct hx_fields {
    json_t *root;
    hx_fault *fault;
} hx_fields;

json_t *hx_field_value(const hx_fields *f, const char *name);
/* NULL also for false, "" and [], which clients send for a feature that is off. */
json_t *hx_field_if_set(const hx_fields *f, const char *name);
/* The members of an object in a field. */
hx_fields hx_field_object(const hx_fields *f, const char *name);

/* NULL if it is absent. */
json_t *hx_field_list(const hx_fields *f, const char *name);
const char *hx_field_text(const hx_fields *f, const char *name);

/* Whether an object has a member that is this string. */
bool hx_member_is(const json_t *object, const char *name, const char *text);

bool hx_field_flag(const hx_fields *f, const char *name, bool usual);
double hx_field_number(const hx_fields *f, const char *name, double low, double high, double usual);
int64_t hx_field_integer(const hx_fields *f, const char *name, int64_t low, int64_t high,
                         int64_t usual);

/* Whether a value is a whole number in the range, however it is written. */
bool hx_is_whole_number(const json_t *value, int64_t low, int64_t high, int64_t *whole);

/* A field that would change the result in a way that hexpert lacks. */
typedef struct hx_unsupported {
    const char *name;     /* NULL ends a table */
    const char *harmless; /* JSON of a value that asks for nothing, besides an empty one */
    const char *reason;
} hx_unsupported;

void hx_fields_refuse(const hx_fields *f, const hx_unsupported *table);

#endif
