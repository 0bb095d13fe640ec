#include "api/parsing.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "api/allocation.h"
#include "api/json.h"

enum { MAX_DEPTH = 64, MAX_VALUES = 1 << 20, MAX_CONTAINERS = 1 << 17 };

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

/* The text as Jansson gets it, if that must differ. */
typedef struct marked_copy {
    struct evbuffer *text;
    const char *uncopied;
} marked_copy;

/* Tools' schemas have bounds such as 2^64 - 1, and Jansson refuses a whole number past 64 bits, so
 * it gets a marked string instead. Gives the number of bytes to pass. */
static size_t mark_big_number(const char *text, size_t length, marked_copy *copy) {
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
        evbuffer_add(copy->text, copy->uncopied, (size_t)(text - copy->uncopied));
        evbuffer_add_printf(copy->text, "\"%s%.*s\"", hx_big_number_mark(), (int)end, text);
        copy->uncopied = text + end;
    }
    return end;
}

/* What a text would cost as a tree is known before it is built. */
static void mend_and_measure(char *text, size_t length, marked_copy *copy, hx_fault *fault) {
    int64_t depth = 0;
    int64_t containers = 0;
    int64_t values = 1;
    bool in_string = false;
    for (size_t at = 0; at < length && depth <= MAX_DEPTH;) {
        const char c = text[at];
        const bool opens = !in_string && (c == '{' || c == '[');
        in_string ^= c == '"';
        depth += opens - (!in_string && (c == '}' || c == ']'));
        containers += opens;
        values += opens || (!in_string && c == ',');
        if (in_string) {
            at += c == '\\' ? mend_escape(text + at, length - at) : 1;
        } else {
            at += c == '-' || isdigit((unsigned char)c)
                      ? mark_big_number(text + at, length - at, copy)
                      : 1;
        }
    }
    if (depth > MAX_DEPTH) {
        hx_fault_set(fault, 413, "request_too_large",
                     "the JSON nests deeper than the limit of %d levels", MAX_DEPTH);
    } else if (values > MAX_VALUES || containers > MAX_CONTAINERS) {
        hx_fault_set(
            fault, 413, "request_too_large",
            "the JSON is over the limit of %d values, of which %d may be objects and lists",
            MAX_VALUES, MAX_CONTAINERS);
    }
}

json_t *hx_parse_object(char *text, size_t length, hx_fault *fault) {
    static const char MARK[] = "\xef\xbb\xbf";
    if (length >= strlen(MARK) && memcmp(text, MARK, strlen(MARK)) == 0) {
        memset(text, ' ', strlen(MARK));
    }
    marked_copy copy = {evbuffer_new(), text};
    if (!copy.text) {
        return NULL;
    }
    mend_and_measure(text, length, &copy, fault);
    if (copy.uncopied != text) {
        evbuffer_add(copy.text, copy.uncopied, (size_t)(text + length - copy.uncopied));
        length = evbuffer_get_length(copy.text);
        text = (char *)evbuffer_pullup(copy.text, -1);
    }
    json_error_t error = {0};
    json_t *root = text && fault->status == 0 ? hx_parse_json(text, length, &error) : NULL;
    evbuffer_free(copy.text);
    if (!json_is_object(root)) {
        hx_fault_set(fault, 400, "invalid_json", "the body is not a JSON object%s%s",
                     root ? "" : ": ", root ? "" : error.text);
        json_decref(root);
        return NULL;
    }
    return root;
}
