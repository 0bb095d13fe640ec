/* Reads an option's value into its target. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "cli/usage.h"

static const char SPACES[] = " \t\r\n";

int hx_next_item(const char **list, const char **item) {
    const size_t length = strcspn(*list, "|");
    *item = *list;
    *list += length + ((*list)[length] == '|');
    return (int)length;
}

int hx_item_index(const char *list, const char *word, bool any_case) {
    const char *item = NULL;
    for (int index = 0, length; (length = hx_next_item(&list, &item)); index++) {
        if ((any_case ? strncasecmp : strncmp)(item, word, (size_t)length) == 0 && !word[length]) {
            return index;
        }
    }
    return -1;
}

/* Reads the integer at `*cursor`, and moves past it. */
static bool scan_integer(const hx_option *option, const char **cursor, int64_t *value) {
    const char *start = *cursor;
    char *end = NULL;
    errno = 0;
    *value = strtoll(start, &end, 10);
    *cursor = end;
    return !errno && end != start && (double)*value >= option->min && (double)*value <= option->max;
}

static int64_t read_integer(const hx_call *call, const hx_option *option, const char *word) {
    const char *end = word;
    int64_t value = 0;
    if (!scan_integer(option, &end, &value) || *end) {
        hx_usage_error(call, "%s takes an integer from %.0f to %.0f, not `%.40s`", option->name,
                       option->min, option->max, word);
    }
    return value;
}

/* Moves past `mark`, if that comes next, and the spaces around it. */
static bool skip_mark(const char **cursor, char mark) {
    *cursor += strspn(*cursor, SPACES);
    const bool found = **cursor == mark;
    *cursor += found;
    *cursor += strspn(*cursor, SPACES);
    return found;
}

/* The list may be in brackets, as `tokenize` and Python print one. */
static void read_integers(const hx_call *call, const hx_option *option, const char *word) {
    hx_integers *list = option->integers;
    free(list->values);
    *list = (hx_integers){.values = calloc(strlen(word) / 2 + 1, sizeof *list->values)};
    if (!list->values) {
        hx_usage_error(call, "the list after %s is too long for the free memory", option->name);
    }
    const char *cursor = word;
    const char *entry = NULL;
    const bool in_brackets = skip_mark(&cursor, '[');
    bool valid = false;
    do {
        entry = *cursor ? cursor : word;
        valid = scan_integer(option, &cursor, &list->values[list->count++]);
    } while (valid && skip_mark(&cursor, ','));
    if (!valid || (in_brackets && !skip_mark(&cursor, ']')) || *cursor) {
        hx_usage_error(call, "%s takes comma-separated integers from %.0f to %.0f, not `%.40s`%s",
                       option->name, option->min, option->max, entry,
                       in_brackets && !strchr(word, ']') ? "; quote a list that has spaces" : "");
    }
}

static double read_real(const hx_call *call, const hx_option *option, const char *word) {
    char *end = NULL;
    const double value = strtod(word, &end);
    if (end == word || *end != '\0' || !(value >= option->min && value <= option->max)) {
        hx_usage_error(call, "%s takes a number from %g to %g, not `%.40s`", option->name,
                       option->min, option->max, word);
    }
    return value;
}

/* The units are powers of 1,024, as on a card's box. */
static int64_t read_size(const hx_call *call, const hx_option *option, const char *word) {
    static const char *const UNITS[] = {"K", "KB", "KiB", "M", "MB", "MiB",
                                        "G", "GB", "GiB", "T", "TB", "TiB"};
    char *end = NULL;
    const double number = strtod(word, &end);
    for (size_t i = 0; i < HX_COUNT_OF(UNITS); i++) {
        const double bytes = number * (double)((int64_t)1024 << 10 * (i / 3));
        if (strcasecmp(end, UNITS[i]) == 0 && bytes >= 1 && bytes < 0x1p62) {
            return (int64_t)bytes;
        }
    }
    hx_usage_error(call, "%s takes a size with its unit, such as 8G or 7500M, not `%.40s`",
                   option->name, word);
}

static int read_choice(const hx_call *call, const hx_option *option, const char *word) {
    const int index = hx_item_index(option->value, word, true);
    if (index < 0) {
        hx_usage_error(call, "%s takes one of %s, not `%.40s`", option->name, option->value, word);
    }
    return index;
}

void hx_store_value(const hx_call *call, const hx_option *option, const char *word) {
    if (option->text) {
        *option->text = word;
    } else if (option->integer) {
        *option->integer = read_integer(call, option, word);
    } else if (option->integers) {
        read_integers(call, option, word);
    } else if (option->bytes) {
        *option->bytes = read_size(call, option, word);
    } else if (option->real) {
        *option->real = read_real(call, option, word);
    } else if (option->choice) {
        *option->choice = read_choice(call, option, word);
    }
}
