/* Reads a request's JSON. A reader that finds a fault records it and gives the usual value, so
 * callers check once, at the end. A field that is null counts as absent. */
#ifndef HX_SERVER_FIELDS_H
#define HX_SERVER_FIELDS_H

#include "server/state.h"

typedef struct hx_fields {
    json_t *root;
    hx_fault *fault;
} hx_fields;

/* Gives an object, or NULL after a fault. It may mend the text in place. */
json_t *hx_fields_parse(char *text, size_t length, hx_fault *fault);

json_t *hx_field_value(const hx_fields *f, const char *name);
bool hx_field_flag(const hx_fields *f, const char *name, bool usual);
double hx_field_number(const hx_fields *f, const char *name, double low, double high, double usual);
int64_t hx_field_integer(const hx_fields *f, const char *name, int64_t low, int64_t high,
                         int64_t usual);

/* Whether a value is a whole number in the range, however it is written. */
bool hx_is_whole_number(const json_t *value, int64_t low, int64_t high, int64_t *whole);

/* Refuses the fields of OpenAI's and its kin's APIs that ask for something that hexpert lacks. */
void hx_fields_refuse_unsupported(const hx_fields *f, bool is_chat);

#endif
