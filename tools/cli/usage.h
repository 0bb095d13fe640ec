/* A command's options as one list, which the parser, the help, the man pages and completion read.
 */
#ifndef HX_CLI_USAGE_H
#define HX_CLI_USAGE_H

#include <stdio.h>

#include "cli/cli.h"

enum { HX_MAX_OPTIONS = 64 };

struct hx_usage {
    const hx_option *options[HX_MAX_OPTIONS];
    int count;
};

static inline bool hx_is_positional(const hx_option *option) {
    return option->name[0] != '-';
}

/* The option of that name, or NULL. */
const hx_option *hx_find_option(const hx_usage *usage, const char *name);

/* The same for a word as typed, which may be the option's letter. */
const hx_option *hx_find_spelling(const hx_usage *usage, const char *word);

/* Reads `word` into the option's target, or exits with a usage error. */
void hx_store_value(const hx_call *call, const hx_option *option, const char *word);

/* Steps through a list such as "on|off": gives the length of the item at `*list`, which it stores
 * in `*item` and moves past, or 0 at the end. */
int hx_next_item(const char **list, const char **item);

/* The index of `word` in such a list, or -1. */
int hx_item_index(const char *list, const char *word, bool any_case);

/* The first three are values for hx_call's `describe`. `commands` ends with NULL. */
void hx_print_help(const hx_call *call, const hx_usage *usage);
void hx_print_man_page(const hx_call *call, const hx_usage *usage);
void hx_print_completions(const hx_call *call, const hx_usage *usage);
void hx_print_overview(FILE *stream, const hx_command *const *commands);
void hx_print_main_man_page(const hx_command *const *commands);
void hx_complete_command_name(const hx_command *const *commands, const char *start);

/* Writes the command's name and its required arguments to `text`. */
void hx_write_synopsis(const hx_call *call, const hx_usage *usage, char *text, size_t size);

#endif
