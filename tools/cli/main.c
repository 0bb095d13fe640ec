/* Finds the command, runs it, and turns its outcome into an exit status. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/units.h"
#include "cli/aliases.h"
#include "cli/flag_names.h"
#include "cli/job.h"
#include "cli/nearest.h"

/* Each NAME is defined as `const hx_command hx_NAME_command` in NAME.c. */
// clang-format off
#define COMMANDS(X) \
    /* commands that run a model */ \
    X(run) X(serve) X(complete) X(bench) X(logits) X(perplexity) X(info) \
    /* commands on text */ \
    X(tokenize) \
    /* commands on the cache */ \
    X(download) X(list) X(rm) \
    /* commands that write a model */ \
    X(convert) \
    X(synth) \
    /* end of the list */
// clang-format on

#define DECLARE(name) extern const hx_command hx_##name##_command;
COMMANDS(DECLARE)
#define LIST(name) &hx_##name##_command,
static const hx_command *const commands[] = {COMMANDS(LIST) NULL};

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

/* The next file to be opened would take a closed stream's descriptor, and with it our messages. Its
 * stand-in is read-only, so that a write still fails. */
static bool occupy_closed_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        if (fcntl(stream, F_GETFD) < 0 && open("/dev/null", O_RDONLY) != stream) {
            return false;
        }
    }
    return true;
}

hx_status hx_flush_output(void) {
    if (fflush(stdout) != 0 || ferror(stdout)) {
        return HX_FAIL(HX_ERROR_IO, "could not write to stdout: %s", strerror(errno));
    }
    return HX_OK;
}

/* Under such a limit, memory runs out on a machine that has plenty. */
static void name_memory_limit(int resource, char ulimit_letter) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) == 0 && limit.rlim_cur <= INT64_MAX) {
        fprintf(stderr, "note: `ulimit -%c` limits this process to %s\n", ulimit_letter,
                hx_in_units((int64_t)limit.rlim_cur).text);
    }
}

int hx_exit_status(hx_status status) {
    if (status == HX_OK && hx_flush_output() == HX_OK && hx_leave_job() == HX_OK) {
        return EXIT_SUCCESS;
    }
    hx_name_rank_in_error();
    fprintf(stderr, "hexpert: %s\n", hx_error_with_flags());
    if (status == HX_ERROR_MEMORY) {
        name_memory_limit(RLIMIT_AS, 'v');
        name_memory_limit(RLIMIT_DATA, 'd');
    }
    return EXIT_FAILURE;
}

static const hx_command *find_command(const char *name) {
    const hx_command *const *command = commands;
    while (*command && strcmp(hx_command_alias(name), (*command)->name) != 0) {
        command++;
    }
    return *command;
}

static int refuse_command(const char *name) {
    hx_nearest nearest = {.word = name};
    for (const hx_command *const *command = commands; *command; command++) {
        hx_offer_names(&nearest, (*command)->name);
    }
    hx_offer_names(&nearest, "--help|--version");
    hx_set_error("there is no command `%.80s`%s", name,
                 nearest.hint[0] || name[0] != '-' ? nearest.hint : "; options follow the command");
    fprintf(stderr, "hexpert: %s\n\n", hx_last_error());
    hx_print_overview(stderr, commands);
    return HX_EXIT_USAGE;
}

/* The first word names the command. */
static int call_command(int count, char **words, hx_describer *describe) {
    const hx_command *command = find_command(words[0]);
    return command
               ? hx_exit_status(command->run(&(hx_call){command, count - 1, words + 1, describe}))
               : refuse_command(words[0]);
}

static int print_help(int count, char **words) {
    if (count > 0 && find_command(words[0])) {
        return call_command(count, words, hx_print_help);
    }
    hx_print_overview(stdout, commands);
    return hx_exit_status(HX_OK);
}

static int print_man_page(int count, char **words) {
    if (count > 0) {
        return call_command(count, words, hx_print_man_page);
    }
    hx_print_main_man_page(commands);
    return hx_exit_status(HX_OK);
}

static int print_completions(int count, char **words) {
    if (count > 1 && find_command(words[0])) {
        return call_command(count, words, hx_print_completions);
    }
    if (count <= 1 || strcmp(words[0], "help") == 0) {
        hx_complete_command_name(commands, count > 0 ? words[count - 1] : "");
    }
    return hx_exit_status(HX_OK);
}

int main(int argc, char **argv) {
    if (!occupy_closed_streams()) {
        return EXIT_FAILURE;
    }
    turn_signals_into_errors();
    if (argc < 2) {
        hx_print_overview(stderr, commands);
        return HX_EXIT_USAGE;
    }
    const char *name = argv[1];
    if (hx_item_index("help|--help|-h", name, false) >= 0) {
        return print_help(argc - 2, argv + 2);
    }
    if (strcmp(name, "--man") == 0) {
        return print_man_page(argc - 2, argv + 2);
    }
    if (strcmp(name, "--complete") == 0) {
        return print_completions(argc - 2, argv + 2);
    }
    if (strcmp(name, "--version") == 0) {
        printf("hexpert %s\n", hx_version());
        return hx_exit_status(HX_OK);
    }
    return call_command(argc - 1, argv + 1, NULL);
}
