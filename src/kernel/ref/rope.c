/* RoPE, with the frequencies of the YaRN paper and of Llama 3, in radians a position. */
#include <math.h>
#include <string.h>

#include "format/format.h"
#include "kernel/ref/reference.h"

typedef struct rotation {
    double cosines[HX_MAX_ROTARY_DIM / 2];
    double sines[HX_MAX_ROTARY_DIM / 2];
} rotation;

static double correction_dimension(const hx_rope_args *args, double turns) {
    return (double)args->rotary_dim * log((double)args->original_context / (turns * 2 * M_PI)) /
           (2 * log(args->base));
}

static double yarn_frequency(const hx_rope_args *args, int64_t pair, double frequency) {
    const double low = fmax(floor(correction_dimension(args, args->fast_turns)), 0);
    double high =
        fmin(ceil(correction_dimension(args, args->slow_turns)), (double)args->rotary_dim - 1);
    high += high == low ? 0.001 : 0;
    const double interpolated = fmin(fmax(((double)pair - low) / (high - low), 0), 1);
    return frequency / args->factor * interpolated + frequency * (1 - interpolated);
}

static double llama3_frequency(const hx_rope_args *args, double frequency) {
    const double context = (double)args->original_context;
    const double wavelength = 2 * M_PI / frequency;
    if (wavelength <= context / args->fast_turns) {
        return frequency;
    }
    if (wavelength >= context / args->slow_turns) {
        return frequency / args->factor;
    }
    const double smooth =
        (context / wavelength - args->slow_turns) / (args->fast_turns - args->slow_turns);
    return (1 - smooth) * frequency / args->factor + smooth * frequency;
}

static double frequency_of(const hx_rope_args *args, int64_t pair) {
    double frequency = pow(args->base, -2 * (double)pair / (double)args->rotary_dim);
    if (args->scaling == HX_ROPE_LINEAR) {
        frequency /= args->factor;
    } else if (args->scaling == HX_ROPE_YARN) {
        frequency = yarn_frequency(args, pair, frequency);
    } else if (args->scaling == HX_ROPE_LLAMA3) {
        frequency = llama3_frequency(args, frequency);
    }
    return args->frequency_divisors ? frequency / args->frequency_divisors[pair] : frequency;
}

static void rotate_head(const hx_rope_args *args, const rotation *turn, const hx_norm *norm,
                        double gain, hx_type type, char *head) {
    const int64_t pairs = args->rotary_dim / 2;
    const int64_t changed =
        norm->weight || gain != 1 || args->hadamard ? args->head_size : args->rotary_dim;
    double values[HX_MAX_ROPE_HEAD_SIZE];
    hx_ref_read(type, head, values, changed);
    hx_ref_normalize(norm, values, changed);
    for (int64_t pair = 0; pair < pairs; pair++) {
        const int64_t first = args->pairing == HX_ROPE_NEOX ? pair : 2 * pair;
        const int64_t second = args->pairing == HX_ROPE_NEOX ? pair + pairs : 2 * pair + 1;
        const double x = values[first];
        const double y = values[second];
        values[first] = args->magnitude * (x * turn->cosines[pair] - y * turn->sines[pair]);
        values[second] = args->magnitude * (x * turn->sines[pair] + y * turn->cosines[pair]);
    }
    for (int64_t i = 0; i < changed; i++) {
        values[i] *= gain;
    }
    hx_ref_hadamard(args->hadamard, values, changed);
    hx_ref_write(type, values, head, changed);
}

static void store_heads(const hx_rope_args *args, const hx_tensor *source, const hx_tensor *cache,
                        int64_t size, int64_t batch, int64_t token) {
    const int64_t kv_position = args->cache_slots[batch * args->tokens + token];
    for (int64_t head = 0; kv_position >= 0 && size > 0 && head < args->k_heads; head++) {
        double values[HX_MAX_ROPE_HEAD_SIZE];
        hx_ref_read(source->type, hx_tensor_head(source, batch, token, head), values, size);
        if (source == &args->v) {
            hx_ref_normalize(&args->v_norm, values, size);
            hx_ref_hadamard(args->hadamard, values, size);
        }
        float narrow[HX_MAX_ROPE_HEAD_SIZE];
        hx_ref_write(HX_F32, values, narrow, size);
        char *cached = hx_tensor_head(cache, kv_position / args->page_size,
                                      kv_position % args->page_size, head);
        (args->hadamard ? hx_encode_fitted : hx_encode)(cache->type, narrow, cached, size);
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

static double query_gain(const hx_rope_args *args, int64_t position) {
    if (args->temperature_scale == 0) {
        return 1;
    }
    const double contexts = floor(fmax((double)position, 0) / (double)args->original_context);
    return 1 + args->temperature_scale * log(1 + contexts);
}

static void rope_token(const hx_rope_args *args, int64_t batch, int64_t token) {
    const int64_t position = args->positions ? args->positions[batch * args->tokens + token]
                                             : args->start_position + token;
    rotation turn;
    for (int64_t pair = 0; pair < args->rotary_dim / 2; pair++) {
        const double angle = (double)position * frequency_of(args, pair);
        turn.cosines[pair] = cos(angle);
        turn.sines[pair] = sin(angle);
    }
    for (int64_t head = 0; head < args->q_heads; head++) {
        rotate_head(args, &turn, &args->q_norm, query_gain(args, position), args->q.type,
                    place_query(args, batch, token, head));
    }
    for (int64_t head = 0; head < args->k_heads; head++) {
        rotate_head(args, &turn, &args->k_norm, 1, args->k.type,
                    hx_tensor_head(&args->k, batch, token, head));
    }
    if (args->cache_slots) {
        store_heads(args, &args->k, &args->k_cache, args->head_size, batch, token);
        store_heads(args, &args->v, &args->v_cache, args->value_size, batch, token);
    }
}

hx_status hx_ref_rope(hx_queue *queue, const hx_rope_args *args) {
    (void)queue;
    for (int64_t batch = 0; batch < args->batch; batch++) {
        for (int64_t token = 0; token < args->tokens; token++) {
            rope_token(args, batch, token);
        }
    }
    return HX_OK;
}
