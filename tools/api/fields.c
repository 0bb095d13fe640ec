#include "api/fields.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* ---- Parsing -------------------------------------------------------------------------------- */

/* Whether the text starts with the escape of a surrogate whose second digit is in `digits`. */
static bool is_surrogate(const char *text, size_t length, const char *digits) {
    return length >= 6 && text[0] == '\\' && text[1] == 'u' && (text[2] | 0x20) == 'd' && text[3] &&
           strchr(digits, text[3]);
}

/* JavaScript clients that cut a string in the middle of an emoji send half a surrogate pair, which
 * Jansson refuses. Gives the number of bytes to pass. */
static size_t mend_escape(char *text, size_t length) {
    const bool is_high = is_surrogate(text, length, "89abAB");
    if (is_high && is_surrogate(text + 6, length - 6, "cdefCDEF")) {
        return 12;
    }
    if (is_high || is_surrogate(text, length, "cdefCDEF")) {
        memset(text + 2, 'f', 3);
        text[5] = 'd';
    }
    return 2;
}

/* Tools' schemas have bounds such as 2^64 - 1, and Jansson refuses a whole number past 64 bits. So
 * its last two digits become an exponent. Gives the number of bytes to pass. */
static size_t mend_number(char *text, size_t length) {
    char digits[24] = "";
    size_t end = 0;
    bool is_whole = true;
    for (; end < length && text[end] &&
           (isdigit((unsigned char)text[end]) || strchr("+-.eE", text[end]));
         end++) {
        is_whole &= isdigit((unsigned char)text[end]) || (end == 0 && text[0] == '-');
    }
    memcpy(digits, text, (size_t)hx_min((int64_t)end, sizeof digits - 1));
    errno = 0;
    if (is_whole && (strtoll(digits, NULL, 10), errno == ERANGE)) {
        text[end - 2] = 'e';
        text[end - 1] = '2';
    }
    return end;
}

/* What a text would cost as a tree is known before it is built. */
static void mend_and_measure(char *text, size_t length, hx_fault *fault) {
    int64_t depth = 0;
    int64_t containers = 0;
    int64_t values = 1;
    bool in_string = false;
    for (size_t at = 0; at < length && depth <= HX_MAX_JSON_DEPTH;) {
        const char c = text[at];
        const bool opens = !in_string && (c == '{' || c == '[');
        in_string ^= c == '"';
        depth += opens - (!in_string && (c == '}' || c == ']'));
        containers += opens;
        values += opens || (!in_string && c == ',');
        if (in_string) {
            at += c == '\\' ? mend_escape(text + at, length - at) : 1;
        } else {
            at += c == '-' || isdigit((unsigned char)c) ? mend_number(text + at, length - at) : 1;
        }
    }
    if (depth > HX_MAX_JSON_DEPTH) {
        hx_fault_set(fault, 413, "request_too_large",
                     "the JSON nests deeper than the limit of %d levels", HX_MAX_JSON_DEPTH);
    } else if (values > HX_MAX_BODY_VALUES || containers > HX_MAX_BODY_CONTAINERS) {
        hx_fault_set(
            fault, 413, "request_too_large",
            "the JSON is over the limit of %d values, of which %d may be objects and lists",
            HX_MAX_BODY_VALUES, HX_MAX_BODY_CONTAINERS);
    }
}

json_t *hx_fields_parse(char *text, size_t length, hx_fault *fault) {
    static const char MARK[] = "\xef\xbb\xbf";
    if (length >= strlen(MARK) && memcmp(text, MARK, strlen(MARK)) == 0) {
        memset(text, ' ', strlen(MARK));
    }
    mend_and_measure(text, length, fault);
    if (fault->status != 0) {
        return NULL;
    }
    json_error_t error = {0};
    json_t *root = hx_parse_json(text, length, &error);
    if (!json_is_object(root)) {
        hx_fault_set(fault, 400, "invalid_json", "the body is not a JSON object%s%s",
                     root ? "" : ": ", root ? "" : error.text);
        json_decref(root);
        return NULL;
    }
    return root;
}

/* ---- Fields --------------------------------------------------------------------------------- */

json_t *hx_field_value(const hx_fields *f, const char *name) {
    json_t *value = json_object_get(f->root, name);
    return json_is_null(value) ? NULL : value;
}

static json_t *value_of_type(const hx_fields *f, const char *name, json_type type,
                             const char *type_name) {
    json_t *value = hx_field_value(f, name);
    if (value && json_typeof(value) != type) {
        HX_INVALID(f->fault, "`%s` must be %s", name, type_name);
        return NULL;
    }
    return value;
}

hx_fields hx_field_object(const hx_fields *f, const char *name) {
    return (hx_fields){value_of_type(f, name, JSON_OBJECT, "an object"), f->fault};
}

json_t *hx_field_list(const hx_fields *f, const char *name) {
    return value_of_type(f, name, JSON_ARRAY, "a list");
}

const char *hx_field_text(const hx_fields *f, const char *name) {
    return json_string_value(value_of_type(f, name, JSON_STRING, "a string"));
}

bool hx_member_is(const json_t *object, const char *name, const char *text) {
    const char *value = json_string_value(json_object_get(object, name));
    return value && strcmp(value, text) == 0;
}

bool hx_field_flag(const hx_fields *f, const char *name, bool usual) {
    const json_t *value = hx_field_value(f, name);
    if (value && !json_is_boolean(value)) {
        HX_INVALID(f->fault, "`%s` must be true or false", name);
    }
    return json_is_boolean(value) ? json_is_true(value) : usual;
}

double hx_field_number(const hx_fields *f, const char *name, double low, double high,
                       double usual) {
    const json_t *value = hx_field_value(f, name);
    const double number = json_number_value(value);
    const bool fits = json_is_number(value) && number >= low && number <= high;
    if (value && !fits) {
        HX_INVALID(f->fault, "`%s` must be a number from %g to %g", name, low, high);
    }
    return fits ? number : usual;
}

bool hx_is_whole_number(const json_t *value, int64_t low, int64_t high, int64_t *whole) {
    const double real = json_real_value(value);
    if (!json_is_number(value) || real != floor(real) || fabs(real) >= 0x1p63) {
        return false;
    }
    *whole = json_is_integer(value) ? json_integer_value(value) : (int64_t)real;
    return *whole >= low && *whole <= high;
}

int64_t hx_field_integer(const hx_fields *f, const char *name, int64_t low, int64_t high,
                         int64_t usual) {
    const json_t *value = hx_field_value(f, name);
    int64_t whole = 0;
    const bool fits = hx_is_whole_number(value, low, high, &whole);
    if (value && !fits) {
        HX_INVALID(f->fault, "`%s` must be an integer from %" PRId64 " to %" PRId64, name, low,
                   high);
    }
    return fits ? whole : usual;
}

/* ---- What can't be honoured ----------------------------------------------------------------- */

static bool is_empty(const json_t *value) {
    return json_is_false(value) || (json_is_string(value) && json_string_length(value) == 0) ||
           (json_is_array(value) && json_array_size(value) == 0);
}

static bool is_harmless(const json_t *value, const char *harmless) {
    json_t *usual = harmless ? hx_parse_json(harmless, strlen(harmless), NULL) : NULL;
    const bool are_numbers = json_is_number(value) && json_is_number(usual);
    const bool is = are_numbers ? json_number_value(value) == json_number_value(usual)
                                : json_equal(value, usual);
    json_decref(usual);
    return is || is_empty(value);
}

void hx_fields_refuse(const hx_fields *f, const hx_unsupported *table) {
    for (const hx_unsupported *field = table; field->name; field++) {
        const json_t *value = hx_field_value(f, field->name);
        if (value && !is_harmless(value, field->harmless)) {
            hx_fault_set(f->fault, 400, "unsupported_parameter", "`%s` can't be honoured: %s",
                         field->name, field->reason);
        }
    }
}
