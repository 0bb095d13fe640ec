/* Parses a command's words by its tables of options, and prints its help from the same tables. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"

enum { MAX_OPTIONS = 48, HELP_COLUMN = 28 };

typedef struct parser {
    const hx_call *call;
    const hx_option *options[MAX_OPTIONS];
    bool given[MAX_OPTIONS];
    int count;
} parser;

void hx_usage_error(const hx_call *call, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    hx_set_error("%s", message); /* which strips control codes from the words that it quotes */
    fprintf(stderr, "hexpert %s: %s\nSee `hexpert %s --help`.\n", call->command->name,
            hx_last_error(), call->command->name);
    exit(HX_EXIT_USAGE);
}

static bool is_positional(const hx_option *option) {
    return option->name[0] != '-';
}

/* ---- Help ----------------------------------------------------------------------------------- */

static void print_synopsis(const parser *p) {
    printf("Usage: hexpert %s", p->call->command->name);
    for (int i = 0; i < p->count; i++) {
        const hx_option *option = p->options[i];
        if (is_positional(option)) {
            printf(option->required ? " %s" : " [%s]", option->name);
        } else if (option->required && option->letter) {
            printf(" -%c %s", option->letter, option->value);
        } else if (option->required) {
            printf(" %s %s", option->name, option->value);
        }
    }
    puts(" [OPTIONS]\n");
}

static void print_option(const hx_option *option) {
    int width = option->letter ? printf("  -%c, ", option->letter) : printf("  ");
    width += printf("%s", option->name);
    if (option->value && !is_positional(option)) {
        width += printf(" %s", option->value);
    }
    if (width >= HELP_COLUMN - 1) {
        putchar('\n');
        width = 0;
    }
    printf("%*s%s\n", HELP_COLUMN - width, "", option->help);
}

_Noreturn static void exit_with_help(const parser *p) {
    printf("%s\n\n", p->call->command->summary);
    print_synopsis(p);
    for (int i = 0; i < p->count; i++) {
        print_option(p->options[i]);
    }
    printf("\nExample:\n  %s\n", p->call->command->example);
    exit(hx_flush_output() == HX_OK ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* ---- Values --------------------------------------------------------------------------------- */

/* Reads the integer at `*cursor`, which ends the word or stands before a comma. */
static int64_t read_integer(const hx_call *call, const hx_option *option, const char **cursor) {
    char *end = NULL;
    errno = 0;
    const long long value = strtoll(*cursor, &end, 10);
    const bool ends_well = *end == '\0' || (option->integers && *end == ',');
    if (errno || end == *cursor || !ends_well || (double)value < option->min ||
        (double)value > option->max) {
        hx_usage_error(call, "%s takes %s from %.0f to %.0f, not `%.40s`", option->name,
                       option->integers ? "comma-separated integers" : "an integer", option->min,
                       option->max, *cursor);
    }
    *cursor = *end ? end + 1 : end;
    return value;
}

static void read_integers(const hx_call *call, const hx_option *option, const char *word) {
    hx_integers *list = option->integers;
    list->count = 1;
    for (const char *c = word; *c; c++) {
        list->count += *c == ',';
    }
    free(list->values);
    list->values = calloc((size_t)list->count, sizeof *list->values);
    if (!list->values) {
        hx_usage_error(call, "the list after %s is too long for the free memory", option->name);
    }
    for (int64_t i = 0; i < list->count; i++) {
        list->values[i] = read_integer(call, option, &word);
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
    const char *choice = option->value;
    for (int index = 0; *choice; index++) {
        const size_t length = strcspn(choice, "|");
        if (length == strlen(word) && strncasecmp(choice, word, length) == 0) {
            return index;
        }
        choice += length + (choice[length] == '|');
    }
    hx_usage_error(call, "%s takes one of %s, not `%.40s`", option->name, option->value, word);
}

static void store(const hx_call *call, const hx_option *option, const char *word) {
    if (option->text) {
        *option->text = word;
    } else if (option->integer) {
        *option->integer = read_integer(call, option, &word);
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

/* ---- Words ---------------------------------------------------------------------------------- */

static void add_table(parser *p, const hx_option *table) {
    for (; table && table->name && p->count < MAX_OPTIONS; table++) {
        p->options[p->count++] = table;
    }
}

static void take_positional(parser *p, const char *word) {
    for (int i = 0; i < p->count; i++) {
        if (is_positional(p->options[i]) && !p->given[i]) {
            p->given[i] = true;
            store(p->call, p->options[i], word);
            return;
        }
    }
    hx_usage_error(p->call, "`%.80s` is one argument too many; quote text that has spaces", word);
}

static const hx_option *take_named(parser *p, const char *word, size_t length) {
    for (int i = 0; i < p->count; i++) {
        const hx_option *option = p->options[i];
        if ((length == 2 && word[1] == option->letter) ||
            (length == strlen(option->name) && strncmp(word, option->name, length) == 0)) {
            p->given[i] = true;
            return option;
        }
    }
    hx_usage_error(p->call, "there is no option `%.*s`", (int)hx_min((int64_t)length, 80), word);
}

/* Takes `--flag`, `--name=value` or `--name value`, and returns how many words that was. */
static int take_option(parser *p, const char *word, const char *next) {
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
        exit_with_help(p);
    }
    const size_t length = strcspn(word, "=");
    const hx_option *option = take_named(p, word, length);
    const char *attached = word[length] ? word + length + 1 : NULL;
    if (option->flag) {
        if (attached) {
            hx_usage_error(p->call, "%s takes no value", option->name);
        }
        *option->flag = true;
        return 1;
    }
    if (!attached && !next) {
        hx_usage_error(p->call, "%s needs a value: %s", word, option->value);
    }
    store(p->call, option, attached ? attached : next);
    return attached ? 1 : 2;
}

void hx_parse_options(const hx_call *call, const hx_option *own, const hx_option *shared) {
    parser p = {.call = call};
    add_table(&p, own);
    add_table(&p, shared);

    bool options_ended = false;
    for (int i = 0; i < call->count;) {
        const char *word = call->words[i];
        if (options_ended || word[0] != '-' || word[1] == '\0') {
            take_positional(&p, word);
            i++;
        } else if (strcmp(word, "--") == 0) {
            options_ended = true;
            i++;
        } else {
            i += take_option(&p, word, i + 1 < call->count ? call->words[i + 1] : NULL);
        }
    }
    for (int i = 0; i < p.count; i++) {
        if (p.options[i]->required && !p.given[i]) {
            hx_usage_error(call, "%s is missing", p.options[i]->name);
        }
    }
}
