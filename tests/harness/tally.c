/* Counting and reporting, and going on after a case that takes the process down. */
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "kernel/backend.h"
#include "session.h"

enum { COMPLAINTS_PER_CASE = 3, MOST_RESTARTS = 12, SECONDS_PER_RUN = 120, MOST_ARGUMENTS = 32 };

static struct {
    const hx_options *options;
    hx_progress progress;
    int complaints;
    char name[256];
    char run[64];
    /* Formatted ahead of time, since a signal handler can't do it. */
    char last_words[384];
    char totals[96];
    char resume[96];
} tally;

static void say(const char *text) {
    (void)!write(STDOUT_FILENO, text, strlen(text));
}

_Noreturn void hx_tally_restart(void) {
    char *argv[MOST_ARGUMENTS + 2] = {0};
    int count = 0;
    for (char **word = tally.options->argv; *word && count < MOST_ARGUMENTS; word++) {
        if (strncmp(*word, "--resume=", strlen("--resume=")) != 0) {
            argv[count++] = *word;
        }
    }
    argv[count] = tally.resume;
    if (tally.progress.restarts < MOST_RESTARTS) {
        alarm(0);
        execv("/proc/self/exe", argv);
    }
    say("stopped early after too many crashes\n");
    say(tally.totals);
    _exit(1);
}

static void on_signal(int number) {
    static atomic_flag handling = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&handling)) {
        pause();
    }
    say(tally.last_words);
    say(number == SIGALRM   ? "did not finish\n"
        : number == SIGSEGV ? "touched memory that it must not\n"
                            : "crashed\n");
    hx_tally_restart();
}

void hx_tally_begin(const hx_options *options) {
    static const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGALRM};
    tally.options = options;
    tally.progress = options->resume;
    tally.progress.cases = 0;
    /* A blocked signal would stay blocked in the next process. */
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_NODEFER};
    for (size_t i = 0; i < HX_COUNT_OF(SIGNALS); i++) {
        sigaction(SIGNALS[i], &action, NULL);
    }
}

static void prepare_for_crash(void) {
    const hx_progress *now = &tally.progress;
    snprintf(tally.last_words, sizeof tally.last_words, "FAIL %s [%s]: ", tally.name, tally.run);
    snprintf(tally.totals, sizeof tally.totals, "%ld passed, %ld failed\n", now->passed,
             now->failed + 1);
    snprintf(tally.resume, sizeof tally.resume, "--resume=%ld,%ld,%ld,%ld", now->cases, now->passed,
             now->failed + 1, now->restarts + 1);
    alarm(SECONDS_PER_RUN);
}

bool hx_tally_next_case(const char *name) {
    if (tally.progress.cases++ < tally.options->resume.cases) {
        return false;
    }
    snprintf(tally.name, sizeof tally.name, "%s", name);
    snprintf(tally.run, sizeof tally.run, "set-up");
    prepare_for_crash();
    if (tally.options->verbose) {
        printf("%s\n", name);
    }
    return true;
}

void hx_tally_enter(const hx_queue *queue) {
    if (queue->device == HX_DEVICE_CUDA) {
        snprintf(tally.run, sizeof tally.run, "cuda %s", queue->tier);
    } else {
        snprintf(tally.run, sizeof tally.run, "cpu %s, %d threads", queue->tier, queue->threads);
    }
    prepare_for_crash();
}

void hx_complain(const char *format, ...) {
    if (tally.complaints++ >= COMPLAINTS_PER_CASE) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    fputs(tally.complaints == 1 ? tally.last_words : "    ", stdout);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

bool hx_tally_has_complaints(void) {
    return tally.complaints > 0;
}

void hx_tally_verdict(void) {
    tally.progress.failed += tally.complaints > 0;
    tally.progress.passed += tally.complaints == 0;
    tally.complaints = 0;
}

int hx_tally_end(void) {
    alarm(0);
    if (tally.progress.passed + tally.progress.failed == 0) {
        puts("nothing ran: no case matches --filter on a tier that --device and --tier allow here");
    }
    printf("%ld passed, %ld failed\n", tally.progress.passed, tally.progress.failed);
    return tally.progress.failed > 0 || tally.progress.passed == 0;
}
