/* RoPE, a token at a time: its sines and cosines serve all of its heads. */
#include <string.h>

#include "kernel/cpu/cpu.h"
#include "kernel/cpu/hadamard.h"
#include "kernel/rope_speeds.h"

typedef struct rope {
    const hx_rope_args *args;
    hx_rope_speeds speeds;
} rope;

/* Both times the magnitude. */
typedef struct rotation {
    float cosines[HX_MAX_ROTARY_DIM / 2];
    float sines[HX_MAX_ROTARY_DIM / 2];
} rotation;

static void rotate_head(const hx_cpu_table *table, const hx_rope_args *args, const rotation *turn,
                        const hx_norm *norm, float gain, hx_type type, char *head) {
    const int64_t changed =
        norm->weight || gain != 1 || args->hadamard ? args->head_size : args->rotary_dim;
    float copy[HX_MAX_ROPE_HEAD_SIZE];
    float *values = type == HX_F32 ? (float *)head : copy;
    if (values == copy) {
        table->decode(type, head, copy, changed);
    }
    hx_cpu_rms_norm(table, norm, values, changed);
    table->rotate(args->pairing, values, turn->cosines, turn->sines, args->rotary_dim / 2);
    if (gain != 1) {
        table->scale(values, values, gain, NULL, changed);
    }
    hx_cpu_hadamard(args->hadamard, values, changed);
    if (values == copy) {
        table->encode(type, copy, head, changed);
    }
}

static void store_heads(const hx_cpu_table *table, const hx_rope_args *args, int64_t row,
                        const hx_tensor *source, const hx_tensor *cache, int64_t size) {
    const int64_t kv_position = args->cache_slots[row];
    for (int64_t head = 0; kv_position >= 0 && size > 0 && head < args->k_heads; head++) {
        const char *from = hx_tensor_head(source, row / args->tokens, row % args->tokens, head);
        char *to = hx_tensor_head(cache, kv_position / args->page_size,
                                  kv_position % args->page_size, head);
        float values[HX_MAX_ROPE_HEAD_SIZE];
        table->decode(source->type, from, values, size);
        if (source == &args->v) {
            hx_cpu_rms_norm(table, &args->v_norm, values, size);
            hx_cpu_hadamard(args->hadamard, values, size);
        }
        (args->hadamard ? hx_encode_fitted : table->encode)(cache->type, values, to, size);
    }
}

/* Gives the memory in which a head of Q is rotated, and copies it there if need be. */
static char *place_query(const hx_rope_args *args, int64_t batch, int64_t token, int64_t head) {
    char *query = hx_tensor_head(&args->q, batch, token, head);
    if (!args->q_output.data) {
        return query;
    }
    return memmove(hx_tensor_head(&args->q_output, batch, token, head), query,
                   (size_t)hx_type_bytes(args->q.type, args->head_size));
}

static void rope_token(const hx_cpu_table *table, const void *context, int64_t row,
                       int32_t thread) {
    (void)thread;
    const rope *job = context;
    const hx_rope_args *args = job->args;
    const int64_t batch = row / args->tokens;
    const int64_t token = row % args->tokens;
    const int64_t position = args->positions ? args->positions[row] : args->start_position + token;
    rotation turn;
    for (int64_t pair = 0; pair < args->rotary_dim / 2; pair++) {
        const float angle = (float)(2 * M_PI * hx_rope_turns(job->speeds.turns[pair], position));
        turn.cosines[pair] = args->magnitude * cosf(angle);
        turn.sines[pair] = args->magnitude * sinf(angle);
    }
    const float gain = hx_query_gain(hx_temperature_of(args), position);
    for (int64_t head = 0; head < args->q_heads; head++) {
        rotate_head(table, args, &turn, &args->q_norm, gain, args->q.type,
                    place_query(args, batch, token, head));
    }
    for (int64_t head = 0; head < args->k_heads; head++) {
        rotate_head(table, args, &turn, &args->k_norm, 1, args->k.type,
                    hx_tensor_head(&args->k, batch, token, head));
    }
    if (args->cache_slots) {
        store_heads(table, args, row, &args->k, &args->k_cache, args->head_size);
        store_heads(table, args, row, &args->v, &args->v_cache, args->value_size);
    }
}

hx_status hx_cpu_rope(hx_queue *queue, const hx_rope_args *args) {
    rope job = {.args = args};
    hx_rope_speeds_of(args, &job.speeds);
    hx_cpu_for_rows(queue, args->batch * args->tokens,
                    (args->q_heads + args->k_heads) * args->head_size, rope_token, &job);
    return HX_OK;
}
