#include "fake_streams.h"

#include <stdlib.h>

enum { GROWTH = 256 };

void fake_stream_append(fake_stream *stream, const fake_task *task) {
    if (stream->next == stream->end) {
        fake_stream_clear(stream);
    }
    const int64_t count = stream->end++ - stream->first;
    if (count % GROWTH == 0) {
        fake_task *more = realloc(stream->tasks, (size_t)(count + GROWTH) * sizeof *task);
        if (!more) {
            abort();
        }
        stream->tasks = more;
    }
    stream->tasks[count] = *task;
}

static const fake_task *next_task(const fake_stream *stream) {
    return &stream->tasks[stream->next - stream->first];
}

static bool is_held_up(const fake_stream *stream) {
    const fake_task *task = next_task(stream);
    return !task->run && task->after.stream->next < task->after.position;
}

static bool run_next(fake_stream *stream) {
    const fake_task *task = next_task(stream);
    const bool has_run = !task->run || task->run(task);
    stream->next += has_run;
    return has_run;
}

void fake_stream_run_freely(fake_stream *stream) {
    while (stream->next < stream->end && !is_held_up(stream) && run_next(stream)) {
    }
}

/* A stream waits only for what was enqueued before, so no two wait for each other. */
bool fake_stream_run(fake_stream *stream, int64_t position) {
    while (stream->next < position) {
        fake_stream *moving = stream;
        while (is_held_up(moving)) {
            moving = next_task(moving)->after.stream;
        }
        if (!run_next(moving)) {
            return false;
        }
        if (moving->eager) {
            fake_stream_run_freely(moving->eager);
        }
    }
    return true;
}

void fake_stream_clear(fake_stream *stream) {
    free(stream->tasks);
    stream->tasks = NULL;
    stream->first = stream->next = stream->end;
}
