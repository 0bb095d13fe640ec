/* Hyper-connections and the n-gram embedding, one value at a time. */
#include <math.h>

#include "kernel/ref/reference.h"

static double sigmoid(double x) {
    return hx_ref_activate(HX_ACTIVATION_SIGMOID, x, 1);
}

static double root_mean_square(const float *values, int64_t count, const hx_norm *norm) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++) {
        squares += (double)values[i] * values[i];
    }
    return sqrt(squares / (double)count + norm->epsilon);
}

static void inject(const hx_inject_streams_args *args, int64_t token, int64_t stream) {
    const int64_t first = (token * args->count + stream) * args->width;
    float *values = args->streams + first;
    for (int64_t i = 0; args->result && i < args->width; i++) {
        const double result = args->result[token * args->width + i];
        if (args->injection) {
            const double gain =
                2 * sigmoid(args->injection[token * args->injection_stride + stream]);
            values[i] = (float)(values[i] + gain * result);
        } else {
            values[i] = (float)result;
        }
    }
    const double divisor = root_mean_square(values, args->width, &args->norm) * (double)args->count;
    for (int64_t i = 0; args->norm.weight && i < args->width; i++) {
        args->normalized[first + i] =
            (float)(values[i] / divisor * args->norm.weight[stream * args->width + i]);
    }
}

hx_status hx_ref_inject_streams(hx_queue *queue, const hx_inject_streams_args *args) {
    (void)queue;
    for (int64_t row = 0; row < args->tokens * args->count; row++) {
        inject(args, row / args->count, row % args->count);
    }
    return HX_OK;
}

hx_status hx_ref_blend_streams(hx_queue *queue, const hx_blend_streams_args *args) {
    (void)queue;
    for (int64_t i = 0; i < args->tokens * args->width; i++) {
        double sum = 0;
        for (int64_t stream = 0; stream < args->count; stream++) {
            const int64_t at = (i / args->width * args->count + stream) * args->width;
            sum +=
                sigmoid(args->gates[at + i % args->width]) * args->normalized[at + i % args->width];
        }
        args->output[i] = (float)sum;
        if (args->cleared) {
            args->cleared[i] = 0;
        }
    }
    return HX_OK;
}

/* ---- N-grams -------------------------------------------------------------------------------- */

/* Leaves the convolution's input in place of the key. */
static void add_gated_value(const hx_add_ngrams_args *args, int64_t token, int64_t stream) {
    const int64_t width = args->width;
    const int64_t first = stream * width;
    float *query = args->streams + token * args->count * width + first;
    float *key = args->projected + token * (args->count + 1) * width + first;
    const float *value = key - first + args->count * width;
    double product = 0;
    for (int64_t i = 0; i < width; i++) {
        product += (double)key[i] * args->key_norm.weight[first + i] * query[i] *
                   args->query_norm.weight[first + i];
    }
    product /= root_mean_square(key, width, &args->key_norm) *
               root_mean_square(query, width, &args->query_norm) * sqrt((double)width);
    const double gate = sigmoid(((product > 0) - (product < 0)) * sqrt(fmax(fabs(product), 1e-6)));
    for (int64_t i = 0; i < width; i++) {
        key[i] = (float)(gate * value[i]);
        query[i] += key[i];
    }
    const double divisor = root_mean_square(key, width, &args->convolution_norm);
    for (int64_t i = 0; i < width; i++) {
        key[i] = (float)(key[i] / divisor * args->convolution_norm.weight[first + i]);
    }
}

/* Moves one channel of a sequence's history on, a token at a time. */
static void convolve(const hx_add_ngrams_args *args, int64_t sequence, int64_t channel) {
    const int64_t channels = args->count * args->width;
    const int64_t rows = hx_ngram_history(args->taps, args->dilation);
    const int64_t first = args->token_starts[sequence];
    const int64_t end = args->token_starts[sequence + 1];
    char *states = (char *)args->states + channel * (int64_t)sizeof(float);
    float *history = (float *)(states + args->state_slots[sequence] * args->state_stride);
    for (int64_t row = 0; args->lengths[sequence] == end - first && row < rows; row++) {
        history[row * channels] = 0;
    }
    for (int64_t token = first; token < end; token++) {
        const float input = args->projected[token * (channels + args->width) + channel];
        const int64_t checkpoint = args->checkpoint_slots ? args->checkpoint_slots[token] : -1;
        double sum = 0;
        for (int64_t tap = 0; tap < args->taps; tap++) {
            const int64_t row = tap * args->dilation;
            sum += (double)args->convolution[channel * args->taps + tap] *
                   (row < rows ? history[row * channels] : input);
        }
        args->streams[token * channels + channel] += (float)(sum * sigmoid(sum));
        for (int64_t row = 0; row < rows; row++) {
            history[row * channels] = row + 1 < rows ? history[(row + 1) * channels] : input;
            if (checkpoint >= 0) {
                ((float *)(states + checkpoint * args->state_stride))[row * channels] =
                    history[row * channels];
            }
        }
    }
}

hx_status hx_ref_add_ngrams(hx_queue *queue, const hx_add_ngrams_args *args) {
    (void)queue;
    const int64_t channels = args->count * args->width;
    for (int64_t row = 0; row < args->tokens * args->count; row++) {
        add_gated_value(args, row / args->count, row % args->count);
    }
    for (int64_t i = 0; i < args->sequences * channels; i++) {
        convolve(args, i / channels, i % channels);
    }
    return HX_OK;
}
