/* The fake GPU's streams: lists of tasks that run in order, and can wait for each other. */
#ifndef HX_TESTS_FAKE_STREAMS_H
#define HX_TESTS_FAKE_STREAMS_H

#include "kernel/backend.h"

typedef struct fake_stream fake_stream;

typedef struct fake_task {
    /* Gives false, and does nothing, if it must wait for the host. NULL only waits for `after`. */
    bool (*run)(const struct fake_task *task);
    union {
        hx_matmul_args matmul;
        struct {
            hx_attention_args args;
            hx_distance_bias bias;
        } attention;
        hx_sample_logits_args sample_logits;
        hx_route_args route;
        hx_rope_args rope;
        hx_gather_args gather;
        hx_add_norm_args add_norm;
        hx_elementwise_args elementwise;
        hx_bias_logits_args bias_logits;
        hx_mask_logits_args mask_logits;
        hx_score_logits_args score_logits;
        hx_delta_net_args delta_net;
        hx_index_blocks_args index_blocks;
        hx_inject_streams_args inject_streams;
        hx_blend_streams_args blend_streams;
        hx_add_ngrams_args add_ngrams;
        hx_depth_attention_args depth_attention;
        hx_clip_heads_args clip_heads;
        hx_blend_args blend;
        hx_handoff handoff;
        hx_fetch fetch;
        struct {
            void *target;
            const void *source;
            size_t bytes;
        } copy;
        struct {
            fake_stream *stream;
            int64_t position;
        } after;
    };
    const hx_queue *queue;
    int workspace; /* the serial number of its block, if it uses one */
} fake_task;

/* A graph is one that never runs. */
struct fake_stream {
    fake_task *tasks;
    int64_t first; /* the position of tasks[0]; positions count all tasks ever */
    int64_t next;
    int64_t end;
    fake_stream *eager; /* another, which runs whenever it can */
};

void fake_stream_append(fake_stream *stream, const fake_task *task);

/* Runs up to a position, and as much of other streams as that needs. Gives false if a task
 * waits for the host. */
bool fake_stream_run(fake_stream *stream, int64_t position);

/* Runs what needs nothing more of other streams. */
void fake_stream_run_freely(fake_stream *stream);

/* Forgets the tasks that are left. */
void fake_stream_clear(fake_stream *stream);

#endif
