/* Parses a command's words by its tables of options, and by the table of aliases. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "cli/aliases.h"
#include "cli/nearest.h"

typedef struct parser {
    const hx_call *call;
    hx_usage usage;
    bool given[HX_MAX_OPTIONS];
    const char *positionals[HX_MAX_OPTIONS];
    int positional_count;
} parser;

/* An option as it was typed. */
typedef struct spelling {
    char name[80];
    const char *value; /* what follows a = in the word, or else the next word; NULL if neither */
    bool is_attached;
} spelling;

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

static int index_of(const hx_usage *usage, const char *name) {
    for (int i = 0; i < usage->count; i++) {
        if (strcmp(name, usage->options[i]->name) == 0) {
            return i;
        }
    }
    return -1;
}

const hx_option *hx_find_option(const hx_usage *usage, const char *name) {
    const int index = index_of(usage, name);
    return index >= 0 ? usage->options[index] : NULL;
}

const hx_option *hx_find_spelling(const hx_usage *usage, const char *word) {
    for (int i = 0; i < usage->count; i++) {
        const char letter = usage->options[i]->letter;
        if (letter && strcmp(word, (char[]){'-', letter, '\0'}) == 0) {
            return usage->options[i];
        }
    }
    return word[0] == '-' ? hx_find_option(usage, word) : NULL;
}

_Noreturn static void describe_and_exit(const parser *p, hx_describer *describe) {
    describe(p->call, &p->usage);
    exit(hx_flush_output() == HX_OK ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* ---- Named options -------------------------------------------------------------------------- */

_Noreturn static void refuse_unknown(const parser *p, const char *name) {
    hx_nearest nearest = {.word = name};
    for (int i = 0; i < p->usage.count; i++) {
        hx_offer_names(&nearest,
                       hx_is_positional(p->usage.options[i]) ? "" : p->usage.options[i]->name);
    }
    hx_offer_names(&nearest, "--help");
    for (const hx_alias *alias = hx_aliases; alias->names; alias++) {
        if (alias->kind != HX_ALIAS_REFUSED && hx_find_option(&p->usage, alias->option)) {
            if (hx_item_index(alias->names, name, false) >= 0) {
                hx_usage_error(p->call, "%s takes one of %s", name, alias->values);
            }
            hx_offer_names(&nearest, alias->names);
        }
    }
    hx_usage_error(p->call, "there is no option `%s`%s", name, nearest.hint);
}

/* `name` is what any error calls the option. */
static void set(parser *p, const hx_option *option, const char *name, const char *value) {
    hx_option named = *option;
    named.name = name;
    p->given[index_of(&p->usage, option->name)] = true;
    if (option->flag) {
        *option->flag = true;
    } else {
        hx_store_value(p->call, &named, value);
    }
}

static void follow_alias(parser *p, const hx_alias *alias, const spelling *typed) {
    const hx_option *option = hx_find_option(&p->usage, alias->option);
    if (alias->kind == HX_ALIAS_NOTED) {
        fprintf(stderr, "note: %s is ignored: %s\n", typed->name, alias->text);
    } else if (alias->kind == HX_ALIAS_REFUSED) {
        hx_usage_error(p->call, "%s is not supported: %s", typed->name, alias->text);
    } else if (alias->kind == HX_ALIAS_RENAMES) {
        set(p, option, typed->name, typed->value);
    } else if (alias->text) {
        set(p, option, typed->name, alias->text);
    }
}

/* As in llama.cpp, --top_k is --top-k. */
static spelling read_spelling(const char *word, const char *next) {
    const size_t length = strcspn(word, "=");
    spelling typed = {.value = word[length] ? word + length + 1 : next,
                      .is_attached = word[length] != '\0'};
    snprintf(typed.name, sizeof typed.name, "%.*s", (int)length, word);
    for (char *c = typed.name; (c = strchr(c, '_'));) {
        *c = '-';
    }
    return typed;
}

/* Takes `--flag`, `--name=value` or `--name value`, and returns how many words that was. */
static int take_option(parser *p, const char *word, const char *next) {
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
        describe_and_exit(p, hx_print_help);
    }
    const spelling typed = read_spelling(word, next);
    const hx_alias *alias = hx_find_alias(&p->usage, typed.name, typed.value);
    const hx_option *option = hx_find_spelling(&p->usage, typed.name);
    if (!alias && !option) {
        refuse_unknown(p, typed.name);
    }
    const bool takes_value = alias ? alias->values != NULL : !option->flag;
    if (!takes_value && typed.is_attached) {
        hx_usage_error(p->call, "%s takes no value", typed.name);
    }
    if (takes_value && !typed.value) {
        hx_usage_error(p->call, "%s needs a value%s%s", typed.name, option ? ": " : "",
                       option ? option->value : "");
    }
    if (alias) {
        follow_alias(p, alias, &typed);
    } else {
        set(p, option, option->name, typed.value);
    }
    return takes_value && !typed.is_attached ? 2 : 1;
}

/* ---- The whole line ------------------------------------------------------------------------- */

static void add_table(hx_usage *usage, const hx_option *table) {
    for (; table && table->name && usage->count < HX_MAX_OPTIONS; table++) {
        usage->options[usage->count++] = table;
    }
}

static void place_positional(parser *p, const char *word) {
    for (int i = 0; i < p->usage.count; i++) {
        const hx_option *option = p->usage.options[i];
        if (hx_is_positional(option) && !p->given[i]) {
            set(p, option, option->name, word);
            return;
        }
    }
    hx_usage_error(p->call, "`%.80s` is one argument too many; quote text that has spaces", word);
}

/* Positional words wait for the end, since an alias such as -m may yet take one's place. */
static void take_words(parser *p) {
    const hx_call *call = p->call;
    bool options_ended = false;
    for (int i = 0; i < call->count && p->positional_count < HX_MAX_OPTIONS;) {
        const char *word = call->words[i];
        if (options_ended || word[0] != '-' || word[1] == '\0') {
            p->positionals[p->positional_count++] = word;
            i++;
        } else if (strcmp(word, "--") == 0) {
            options_ended = true;
            i++;
        } else {
            i += take_option(p, word, i + 1 < call->count ? call->words[i + 1] : NULL);
        }
    }
    for (int i = 0; i < p->positional_count; i++) {
        place_positional(p, p->positionals[i]);
    }
}

void hx_parse_options(const hx_call *call, const hx_option *own, const hx_option *shared) {
    parser p = {.call = call};
    add_table(&p.usage, own);
    add_table(&p.usage, shared);
    if (call->describe) {
        describe_and_exit(&p, call->describe);
    }
    take_words(&p);
    for (int i = 0; i < p.usage.count; i++) {
        if (p.usage.options[i]->required && !p.given[i]) {
            hx_usage_error(call, "%s is missing", p.usage.options[i]->name);
        }
    }
}
