/* Engines whose stages a string describes, a letter for each, in the order of the layers:
 *
 *   c  the CPU            g  a fake GPU of its own    =  the fake GPU of the stage before
 *   n  the first NVIDIA GPU                           C, G  as c and g, on a rank of its own
 *
 * Ranks are child processes, which talk over socket pairs. */
#ifndef HX_TESTS_LAYOUTS_H
#define HX_TESTS_LAYOUTS_H

#include <sys/types.h>

#include "engine/ranks.h"

typedef struct layout {
    hx_engine_args args;
    hx_queue *queues[HX_MAX_QUEUES];
    int count;
    hx_ranks *ranks; /* NULL if there are none */
    pid_t children[HX_MAX_QUEUES];
} layout;

/* Completes `args` with the queues, which are all on one tier of the CPU; NULL is the fastest. */
void layout_open(layout *l, const char *letters, const char *tier, hx_engine_args args);
void layout_close(layout *l);

#endif
