#include "hub/progress.h"

#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/status.h"

static const double TERMINAL_INTERVAL = 0.2;
static const double LOG_INTERVAL = 10;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void print_line(const hx_progress *progress, int64_t done, int64_t total, double seconds) {
    const bool large = total >= 1000000;
    const double unit = large ? 1e6 : 1e3;
    char subject[HX_MESSAGE_BYTES];
    snprintf(subject, sizeof subject, "%s", progress->subject);
    hx_make_printable(subject);
    fprintf(stderr, "%s %s: %.0f%% of %.1f %s", progress->action, subject,
            total > 0 ? (double)(int)(100 * (double)done / (double)total) : 100.0,
            (double)total / unit, large ? "MB" : "kB");
    if (seconds >= TERMINAL_INTERVAL && done > progress->done_at_start) {
        fprintf(stderr, ", %.1f MB/s", (double)(done - progress->done_at_start) / seconds / 1e6);
    }
}

void hx_progress_show(void *progress, int64_t done, int64_t total) {
    hx_progress *p = progress;
    const double time = now();
    if (p->start_time == 0) {
        p->start_time = p->shown_time = time;
        p->done_at_start = done;
    }
    const bool finished = done >= total;
    if (!finished && time - p->shown_time < TERMINAL_INTERVAL) {
        return;
    }
    const bool terminal = isatty(STDERR_FILENO);
    if (!finished && !terminal && time - p->shown_time < LOG_INTERVAL) {
        return;
    }
    p->shown_time = time;
    fputs(p->line_is_open ? "\r\033[K" : "", stderr);
    print_line(p, done, total, time - p->start_time);
    p->line_is_open = terminal && !finished;
    fputs(p->line_is_open ? "" : "\n", stderr);
}

void hx_progress_end(hx_progress *progress) {
    fputs(progress->line_is_open ? "\n" : "", stderr);
    progress->line_is_open = false;
}
