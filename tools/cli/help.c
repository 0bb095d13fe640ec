/* Prints the help from the tables of options and commands. */
#include <string.h>

#include "cli/usage.h"

enum { HELP_COLUMN = 28 };

void hx_write_synopsis(const hx_call *call, const hx_usage *usage, char *text, size_t size) {
    snprintf(text, size, "hexpert %s", call->command->name);
    for (int i = 0; i < usage->count; i++) {
        const hx_option *option = usage->options[i];
        char *end = text + strlen(text);
        const size_t room = size - strlen(text);
        if (hx_is_positional(option)) {
            snprintf(end, room, option->required ? " %s" : " [%s]", option->name);
        } else if (option->required && option->letter) {
            snprintf(end, room, " -%c %s", option->letter, option->value);
        } else if (option->required) {
            snprintf(end, room, " %s %s", option->name, option->value);
        }
    }
}

static void print_option(const hx_option *option) {
    int width = option->letter ? printf("  -%c, ", option->letter) : printf("  ");
    width += printf("%s", option->name);
    if (option->value && !hx_is_positional(option)) {
        width += printf(" %s", option->value);
    }
    if (width >= HELP_COLUMN - 1) {
        putchar('\n');
        width = 0;
    }
    printf("%*s%s\n", HELP_COLUMN - width, "", option->help);
}

void hx_print_help(const hx_call *call, const hx_usage *usage) {
    char synopsis[128];
    hx_write_synopsis(call, usage, synopsis, sizeof synopsis);
    printf("%s\n\nUsage: %s [OPTIONS]\n\n", call->command->summary, synopsis);
    for (int i = 0; i < usage->count; i++) {
        print_option(usage->options[i]);
    }
    if (hx_find_option(usage, "--device")) {
        printf("\nllama.cpp's common options work too; `man hexpert-%s` lists them.\n",
               call->command->name);
    }
    printf("\nExample:\n  %s\n", call->command->example);
}

void hx_print_overview(FILE *stream, const hx_command *const *commands) {
    fputs("Runs quantized GGUF language models on CPUs and GPUs.\n\n"
          "Usage: hexpert COMMAND [ARGUMENTS]\n\n",
          stream);
    for (; *commands; commands++) {
        fprintf(stream, "  %-12s%s\n", (*commands)->name, (*commands)->summary);
    }
    fputs("\n`hexpert COMMAND --help` describes one command, and `hexpert --version` gives the "
          "version.\n",
          stream);
}
