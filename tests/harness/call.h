/* Any operation with its arguments, as one value. */
#ifndef HX_HARNESS_CALL_H
#define HX_HARNESS_CALL_H

#include "kernel/distance_bias.h"
#include "kernel/indexer.h"
#include "kernel/message_gates.h"
#include "kernel/short_conv.h"
#include "kernel/streams.h"

typedef enum hx_operation {
    HX_CALL_MATMUL,
    HX_CALL_ROUTE,
    HX_CALL_MOE,
    HX_CALL_ATTENTION,
    HX_CALL_ATTENTION_ON_TEAM, /* on as many new threads as the queue has */
    HX_CALL_MERGE,
    HX_CALL_DELTA_NET,
    HX_CALL_INDEX_BLOCKS,
    HX_CALL_MIX_STREAMS,
    HX_CALL_ADD_NGRAMS,
    HX_CALL_DEPTH_ATTENTION,
    HX_CALL_CLIP_HEADS,
    HX_CALL_GATE_MESSAGES,
    HX_CALL_ROPE,
    HX_CALL_ROPE_ATTENTION,
    HX_CALL_TOP_P,
    HX_CALL_LOGITS,
    HX_CALL_GATHER,
    HX_CALL_ADD_NORM,
    HX_CALL_ELEMENTWISE,
    HX_CALL_READ_THROUGH,
} hx_operation;

typedef struct hx_moe_call {
    hx_moe_args args;
    hx_route_args routing; /* used if there is a router */
} hx_moe_call;

/* The `size` of the arguments need not be set. */
typedef struct hx_call {
    hx_operation operation;
    bool fuses;      /* a GPU takes its megakernel, if that has the operation */
    int64_t redraws; /* samples this many more times, with the next offsets, into the next tokens */
    union {
        hx_matmul_args matmul;
        hx_route_args route;
        hx_moe_call moe;
        hx_attention_args attention;
        hx_attention_merge_args merge;
        hx_delta_net_args delta_net;
        hx_index_blocks_args index_blocks;
        hx_mix_streams_args mix_streams;
        hx_add_ngrams_args add_ngrams;
        hx_depth_attention_args depth_attention;
        hx_clip_heads_args clip_heads;
        hx_gate_messages_args gate_messages;
        hx_rope_args rope;
        struct {
            hx_rope_args rope;
            hx_attention_args attention;
        } rope_attention;
        hx_sample_top_p_args top_p;
        hx_sample_logits_args logits;
        hx_gather_args gather;
        hx_add_norm_args add_norm;
        hx_elementwise_args elementwise;
        struct {
            const void *memory;
            size_t bytes;
        } read;
    };
    hx_distance_bias bias; /* of attention, if it has weights */
} hx_call;

hx_status hx_call_run(hx_queue *queue, const hx_call *call);

/* Raises `*bytes` to the workspace that the call needs. */
hx_status hx_call_measure(hx_queue *queue, const hx_call *call, size_t *bytes);

/* Runs it on a CPU queue, in a workspace of its own. Ends the program if that fails. */
void hx_call_run_on_host(hx_queue *queue, const hx_call *call);

/* Records calls on a GPU queue. */
struct hx_graph;
hx_status hx_call_record(hx_queue *queue, const hx_call *calls, int64_t count,
                         struct hx_graph **graph);

#endif
