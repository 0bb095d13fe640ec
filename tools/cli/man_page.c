/* Prints man pages, in roff, from the tables of options, aliases and commands. */
#include <ctype.h>
#include <string.h>

#include "cli/aliases.h"

/* Prints text that roff must take literally, with `bar` in the place of each |. */
static void print_list(const char *text, const char *bar) {
    fputs("\\&", stdout); /* lest a first dot make the line a request */
    for (; *text; text++) {
        const char *escape = *text == '-'    ? "\\-"
                             : *text == '\\' ? "\\e"
                             : *text == '`'  ? "\\(ga"
                             : *text == '\'' ? "\\(aq"
                             : *text == '|'  ? bar
                                             : NULL;
        fputs(escape ? escape : (char[]){*text, '\0'}, stdout);
    }
}

static void print_text(const char *before, const char *text, const char *after) {
    fputs(before, stdout);
    print_list(text, "|");
    fputs(after, stdout);
}

static void print_title(const char *command, const char *summary) {
    const char *dash = command[0] ? "-" : "";
    printf(".TH HEXPERT%s", dash);
    for (const char *c = command; *c; c++) {
        putchar(toupper((unsigned char)*c));
    }
    printf(" 1 \"\" \"hexpert %s\" \"hexpert manual\"\n.nh\n.ad l\n", hx_version());
    printf(".SH NAME\nhexpert%s%s \\- %s\n", dash, command, summary);
}

static void print_option(const hx_option *option) {
    fputs(".TP\n", stdout);
    if (option->letter) {
        printf("\\fB\\-%c\\fR, ", option->letter);
    }
    print_text("\\fB", option->name, "\\fR");
    if (option->value && !hx_is_positional(option)) {
        print_text(" \\fI", option->value, "\\fR");
    }
    print_text("\n", option->help, "\n");
}

/* The names that reach this row in this command, since an earlier row or an option may take some.
 */
static int print_alias_names(const hx_usage *usage, const hx_alias *alias) {
    char name[64];
    char value[16] = "";
    const char *item = NULL;
    int count = 0;
    (void)sscanf(alias->values ? alias->values : "", "%15[^|]", value);
    const char *names = alias->names;
    for (int length; (length = hx_next_item(&names, &item));) {
        snprintf(name, sizeof name, "%.*s", length, item);
        if (hx_find_alias(usage, name, value) == alias) {
            print_text(count++ ? ", \\fB" : ".TP\n\\fB", name, "\\fR");
        }
    }
    return count;
}

static void print_alias(const hx_usage *usage, const hx_alias *alias) {
    if (print_alias_names(usage, alias) == 0) {
        return;
    }
    if (alias->values) {
        print_text(" \\fI", strcmp(alias->values, "*") == 0 ? "VALUE" : alias->values, "\\fR");
    }
    if (alias->kind == HX_ALIAS_NOTED || alias->kind == HX_ALIAS_REFUSED) {
        print_text(alias->kind == HX_ALIAS_NOTED ? "\nignored: " : "\nrefused: ", alias->text,
                   "\n");
    } else if (alias->kind == HX_ALIAS_SETS && !alias->text) {
        fputs("\nthe default\n", stdout);
    } else {
        print_text("\nthe same as \\fB", alias->option, "\\fR");
        print_text(alias->text ? " " : "", alias->text ? alias->text : "", "\n");
    }
}

void hx_print_man_page(const hx_call *call, const hx_usage *usage) {
    char synopsis[128];
    hx_write_synopsis(call, usage, synopsis, sizeof synopsis);
    print_title(call->command->name, call->command->summary);
    print_text(".SH SYNOPSIS\n", synopsis, " [OPTIONS]\n.SH OPTIONS\n");
    for (int i = 0; i < usage->count; i++) {
        print_option(usage->options[i]);
    }
    print_option(&(hx_option){"--help", 'h', .help = "list the options, and exit"});
    print_text(".SH EXAMPLE\n", call->command->example, "\n");
    const char *heading = ".SH OPTIONS OF LLAMA.CPP AND OLLAMA\n";
    for (const hx_alias *alias = hx_aliases; alias->names; alias++) {
        if (hx_find_option(usage, alias->option)) {
            fputs(heading, stdout);
            heading = "";
            print_alias(usage, alias);
        }
    }
    fputs(".SH SEE ALSO\n.BR hexpert (1)\n", stdout);
}

void hx_print_main_man_page(const hx_command *const *commands) {
    print_title("", "run quantized GGUF language models on CPUs and GPUs");
    fputs(".SH SYNOPSIS\nhexpert COMMAND [ARGUMENTS]\n.br\nhexpert \\-\\-version\n.SH COMMANDS\n",
          stdout);
    for (; *commands; commands++) {
        printf(".TP\n.BR hexpert\\-%s (1)\n", (*commands)->name);
        print_text("", (*commands)->summary, "\n");
    }
    fputs(".SH ENVIRONMENT\n"
          ".TP\n.B HEXPERT_CACHE\nwhere downloaded and converted models are kept\n"
          ".TP\n.B HEXPERT_API_KEY\nthe key that the server's clients must send\n"
          ".TP\n.B HF_TOKEN, HF_HOME, HF_HUB_CACHE, HF_HUB_OFFLINE, HF_ENDPOINT\n"
          "as for Hugging Face's own tools, whose cache is used too\n"
          ".SH EXIT STATUS\n1 for bad input or a failure, and 2 for bad usage.\n"
          ".SH SEE ALSO\nThe full manual is in share/doc/hexpert, beside this page's share/man.\n",
          stdout);
}
