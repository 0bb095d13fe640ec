/* Answers `hexpert --complete WORD...`, which the scripts in tools/completion call with the words
 * up to the cursor. Each line is a candidate for the last word, a tab and a description. A line
 * that is only FILES asks the shell to add the names of files. */
#include <string.h>

#include "cli/aliases.h"
#include "hub/inventory.h"

static const char FILES[] = ":files";

static void offer(const char *start, const char *word, const char *description) {
    if (hx_starts_with(word, start)) {
        printf("%s\t%s\n", word, description);
    }
}

void hx_complete_command_name(const hx_command *const *commands, const char *start) {
    if (start[0] == '-') {
        offer(start, "--help", "List the commands");
        offer(start, "--version", "Print the version");
    }
    for (; *commands; commands++) {
        offer(start, (*commands)->name, (*commands)->summary);
    }
}

static void offer_cached_models(const char *start) {
    hx_inventory inventory = {0};
    const bool is_whole = hx_inventory_take(&inventory) == HX_OK;
    for (size_t i = 0; is_whole && i < inventory.count; i++) {
        hx_path name;
        if (hx_cached_name(&inventory.models[i], &name) == HX_OK) {
            hx_make_printable(name.text);
            offer(start, name.text, inventory.models[i].format);
        }
    }
    hx_inventory_free(&inventory);
}

static const hx_option *option_taking_value(const hx_usage *usage, const char *name) {
    const hx_alias *alias = hx_find_alias(usage, name, NULL);
    const hx_option *option = alias && alias->kind == HX_ALIAS_RENAMES
                                  ? hx_find_option(usage, alias->option)
                                  : hx_find_spelling(usage, name);
    return option && !option->flag ? option : NULL;
}

/* `word` is the value so far, after `kept` characters that the candidates must repeat. */
static void complete_value(const hx_option *option, const char *word, int kept) {
    const char *choices = option->value && strchr(option->value, '|') ? option->value : "";
    const char *item = NULL;
    if (hx_item_index("MODEL|NAME|SOURCE", option->name, false) >= 0) {
        offer_cached_models(word);
    }
    if (option->text && !choices[0]) {
        puts(FILES);
    }
    for (int length; (length = hx_next_item(&choices, &item));) {
        char candidate[128];
        snprintf(candidate, sizeof candidate, "%.*s%.*s", kept, word, length, item);
        offer(word, candidate, "");
    }
}

void hx_print_completions(const hx_call *call, const hx_usage *usage) {
    const char *word = call->words[call->count - 1];
    const char *before = call->count > 1 ? call->words[call->count - 2] : "";
    const int length = (int)strcspn(word, "=");
    char name[64];
    snprintf(name, sizeof name, "%.*s", length, word);
    const hx_option *option = option_taking_value(usage, before);
    if (option) {
        complete_value(option, word, 0);
    } else if (word[0] != '-' && call->count == 1 && usage->count > 0) {
        complete_value(usage->options[0], word, 0);
    } else if (word[0] != '-') {
        puts(FILES);
    } else if (!word[length]) {
        for (int i = 0; i < usage->count; i++) {
            offer(word, usage->options[i]->name, usage->options[i]->help);
        }
        offer(word, "--help", "list the options");
    } else if ((option = option_taking_value(usage, name))) {
        complete_value(option, word, length + 1);
    }
}
