/* Shows on stderr how far some work on bytes has come: one changing line on a terminal, and a new
 * line now and then in a log. */
#ifndef HX_HUB_PROGRESS_H
#define HX_HUB_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

/* Set `action` and `subject`, and zero the rest. */
typedef struct hx_progress {
    const char *action;
    const char *subject;
    int64_t done_at_start;
    double start_time;
    double shown_time;
    bool line_is_open;
} hx_progress;

/* Takes an hx_progress, with the signature of hx_convert_options.progress. */
void hx_progress_show(void *progress, int64_t done, int64_t total);

/* Ends an unfinished line, so that a message can follow. */
void hx_progress_end(hx_progress *progress);

#endif
