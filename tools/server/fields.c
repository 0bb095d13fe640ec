#include "server/fields.h"

#include <inttypes.h>
#include <math.h>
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

static bool mend_and_check_depth(char *text, size_t length) {
    int64_t depth = 0;
    bool in_string = false;
    for (size_t at = 0; at < length && depth <= HX_MAX_JSON_DEPTH;) {
        const char c = text[at];
        in_string ^= c == '"';
        depth += in_string ? 0 : (c == '{' || c == '[') - (c == '}' || c == ']');
        at += in_string && c == '\\' ? mend_escape(text + at, length - at) : 1;
    }
    return depth <= HX_MAX_JSON_DEPTH;
}

json_t *hx_fields_parse(char *text, size_t length, hx_fault *fault) {
    static const char MARK[] = "\xef\xbb\xbf";
    if (length >= strlen(MARK) && memcmp(text, MARK, strlen(MARK)) == 0) {
        memset(text, ' ', strlen(MARK));
    }
    if (!mend_and_check_depth(text, length)) {
        hx_fault_set(fault, 413, "request_too_large",
                     "the JSON nests deeper than the limit of %d levels", HX_MAX_JSON_DEPTH);
        return NULL;
    }
    json_error_t error;
    json_t *root = json_loadb(text, length, JSON_ALLOW_NUL, &error);
    if (!root && json_error_code(&error) == json_error_numeric_overflow) {
        /* Tools' schemas have bounds such as 2^64 - 1. */
        root = json_loadb(text, length, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &error);
    }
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

bool hx_field_flag(const hx_fields *f, const char *name, bool usual) {
    const json_t *value = hx_field_value(f, name);
    if (value && !json_is_boolean(value)) {
        hx_fault_set(f->fault, 400, "invalid_value", "`%s` must be true or false", name);
    }
    return json_is_boolean(value) ? json_is_true(value) : usual;
}

double hx_field_number(const hx_fields *f, const char *name, double low, double high,
                       double usual) {
    const json_t *value = hx_field_value(f, name);
    const double number = json_number_value(value);
    const bool fits = json_is_number(value) && number >= low && number <= high;
    if (value && !fits) {
        hx_fault_set(f->fault, 400, "invalid_value", "`%s` must be a number from %g to %g", name,
                     low, high);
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
        hx_fault_set(f->fault, 400, "invalid_value",
                     "`%s` must be an integer from %" PRId64 " to %" PRId64, name, low, high);
    }
    return fits ? whole : usual;
}

/* ---- What can't be honoured ----------------------------------------------------------------- */

static bool is_empty(const json_t *value) {
    return json_is_false(value) || (json_is_string(value) && json_string_length(value) == 0) ||
           (json_is_array(value) && json_array_size(value) == 0);
}

void hx_fields_refuse_unsupported(const hx_fields *f, bool is_chat) {
    static const struct {
        const char *name;
        const char *harmless; /* JSON of a value that asks for nothing, besides an empty one */
        const char *reason;
    } FIELDS[] = {
        {"response_format", "{\"type\":\"text\"}", "nothing holds the model to a format"},
        {"json_schema", NULL, "nothing holds the model to a format"},
        {"grammar", NULL, "nothing holds the model to a format"},
        {"functions", NULL, "use `tools`"},
        {"function_call", "\"none\"", "use `tools`"},
        {"modalities", "[\"text\"]", "replies are text"},
        {"audio", NULL, "replies are text"},
        {"web_search_options", NULL, "the server searches nothing"},
        {"prediction", NULL, "replies are not predicted"},
        {"verbosity", "\"medium\"", "ask for it in a message"},
        {"store", NULL, "the server stores nothing"},
        {"continue_final_message", NULL, "use /v1/completions"},
        {"echo", NULL, "the prompt is not sent back"},
        {"suffix", NULL, "write the model's fill-in tokens in the prompt"},
        {"best_of", "1", "use `n` with `logprobs`"},
        {"tools", NULL, NULL},
    };
    for (size_t i = 0; i < HX_COUNT_OF(FIELDS); i++) {
        const json_t *value = hx_field_value(f, FIELDS[i].name);
        if (!value || is_empty(value) || (is_chat && !FIELDS[i].reason)) {
            continue;
        }
        json_t *harmless = json_loads(FIELDS[i].harmless, JSON_DECODE_ANY, NULL);
        if (!json_equal(value, harmless)) {
            hx_fault_set(f->fault, 400, "unsupported_parameter", "`%s` can't be honoured: %s",
                         FIELDS[i].name,
                         FIELDS[i].reason ? FIELDS[i].reason : "use /v1/chat/completions");
        }
        json_decref(harmless);
    }
}
