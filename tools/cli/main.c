/* Finds the command, runs it, and turns its outcome into an exit status. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/flag_names.h"

/* Each NAME is defined as `const hx_command hx_NAME_command` in NAME.c. */
// clang-format off
#define COMMANDS(X) \
    /* commands that run a model */ \
    X(run) X(serve) X(complete) X(bench) X(logits) X(perplexity) X(info) \
    /* commands on text */ \
    X(tokenize) \
    /* commands that write a model */ \
    X(download) \
    X(convert) \
    X(synth) \
    /* end of the list */
// clang-format on

#define DECLARE(name) extern const hx_command hx_##name##_command;
COMMANDS(DECLARE)
#define LIST(name) &hx_##name##_command,
static const hx_command *const commands[] = {COMMANDS(LIST) NULL};

static void print_overview(FILE *stream) {
    fputs("Runs quantized GGUF language models on CPUs and NVIDIA GPUs.\n\n"
          "Usage: hexpert COMMAND [ARGUMENTS]\n\n",
          stream);
    for (const hx_command *const *command = commands; *command; command++) {
        fprintf(stream, "  %-12s%s\n", (*command)->name, (*command)->summary);
    }
    fputs("\n`hexpert COMMAND --help` describes one command, and `hexpert --version` gives the "
          "version.\n",
          stream);
}

static void on_lost_mapping(int signal_number) {
    static const char MESSAGE[] =
        "\nhexpert: a mapped file was cut short or became unreadable while in use\n";
    (void)signal_number;
    (void)!write(STDERR_FILENO, MESSAGE, sizeof MESSAGE - 1);
    _exit(EXIT_FAILURE);
}

/* A closed pipe or a file size limit then shows as a failed write, like any other. */
static void turn_signals_into_errors(void) {
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGBUS, on_lost_mapping);
}

hx_status hx_flush_output(void) {
    if (fflush(stdout) != 0 || ferror(stdout)) {
        return HX_FAIL(HX_ERROR_IO, "could not write to stdout: %s", strerror(errno));
    }
    return HX_OK;
}

static int finish(hx_status status) {
    if (status == HX_OK && hx_flush_output() == HX_OK) {
        return EXIT_SUCCESS;
    }
    fprintf(stderr, "hexpert: %s\n", hx_error_with_flags());
    return EXIT_FAILURE;
}

int main(int argc, char **argv) {
    turn_signals_into_errors();
    if (argc < 2) {
        print_overview(stderr);
        return HX_EXIT_USAGE;
    }
    const char *name = argv[1];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_overview(stdout);
        return finish(HX_OK);
    }
    if (strcmp(name, "--version") == 0) {
        printf("hexpert %s\n", hx_version());
        return finish(HX_OK);
    }
    for (const hx_command *const *command = commands; *command; command++) {
        if (strcmp(name, (*command)->name) == 0) {
            return finish((*command)->run(&(hx_call){*command, argc - 2, argv + 2}));
        }
    }
    hx_set_error("there is no command `%s`", name);
    fprintf(stderr, "hexpert: %s\n\n", hx_last_error());
    print_overview(stderr);
    return HX_EXIT_USAGE;
}
