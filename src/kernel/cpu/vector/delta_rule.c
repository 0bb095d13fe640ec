/* Gated DeltaNet's inner loops. A lane owns one value's column of the recurrent state. */
#include "kernel/cpu/vector/vector.h"
#include "kernel/delta_net.h"

/* A step takes two keys of a strip, with separate accumulators to hide the latency of additions. */
enum { VECTORS = HX_DELTA_STRIP / LANES, SUMS = 2 * VECTORS };

static void convolve(float *out, const float *window, const float *taps, int64_t channels) {
    for (int64_t i = 0; i < channels; i += LANES) {
        floats sum = {0};
        UNROLLED for (int64_t tap = 0; tap < HX_DELTA_TAPS; tap++) {
            const int64_t at = tap * channels + i;
            sum = multiply_add(load(window + at), load(taps + at), sum);
        }
        store(out + i, sum);
    }
}

/* The strip's state times a key, summed in the same order as in `update`. */
INLINE void recall(const float *strip, const float *key, int64_t size, floats recalled[SUMS]) {
    for (int64_t row = 0; row < size; row += 2) {
        const float *at = strip + row * HX_DELTA_STRIP;
        __builtin_prefetch(at + size * HX_DELTA_STRIP);
        __builtin_prefetch(at + (size + 1) * HX_DELTA_STRIP);
        UNROLLED for (int64_t i = 0; i < SUMS; i++) {
            recalled[i] =
                multiply_add(load(at + i * LANES), splat(key[row + i / VECTORS]), recalled[i]);
        }
    }
}

/* One pass over a strip of the state adds a token's update, and multiplies the result by that
 * token's query and by the next token's key. */
INLINE void update(const hx_delta_chunk *chunk, int64_t first_value, int64_t token,
                   floats recalled[SUMS]) {
    const int64_t size = chunk->size;
    const float *query = chunk->mixed + token * HX_DELTA_PARTS * size;
    const float *key = query + HX_DELTA_K * size;
    const float *next_key = token + 1 < chunk->tokens ? key + HX_DELTA_PARTS * size : key;
    const floats decay = splat(chunk->decays[token]);
    floats errors[VECTORS];
    floats answers[SUMS];
    UNROLLED for (int64_t i = 0; i < VECTORS; i++) {
        const floats value = load(query + HX_DELTA_V * size + first_value + i * LANES);
        errors[i] = (value - decay * (recalled[i] + recalled[VECTORS + i])) * chunk->betas[token];
    }
    UNROLLED for (int i = 0; i < SUMS; i++) {
        answers[i] = recalled[i] = splat(0);
    }
    float *at = chunk->memory + first_value * size;
    for (int64_t pair = 0; pair < size; pair += 2) {
        UNROLLED for (int i = 0; i < SUMS; i++, at += LANES) {
            const int64_t row = pair + i / VECTORS;
            const floats cell =
                multiply_add(splat(key[row]), errors[i % VECTORS], load(at) * decay);
            answers[i] = multiply_add(cell, splat(query[row]), answers[i]);
            recalled[i] = multiply_add(cell, splat(next_key[row]), recalled[i]);
            store(at, cell);
        }
    }
    UNROLLED for (int64_t i = 0; i < VECTORS; i++) {
        store(chunk->outputs + token * size + first_value + i * LANES,
              answers[i] + answers[VECTORS + i]);
    }
}

static void delta_rule(const hx_delta_chunk *chunk) {
    const int64_t size = chunk->size;
    for (int64_t first_value = 0; first_value < size; first_value += HX_DELTA_STRIP) {
        floats recalled[SUMS] = {{0}};
        recall(chunk->memory + first_value * size, chunk->mixed + HX_DELTA_K * size, size,
               recalled);
        for (int64_t token = 0; token < chunk->tokens; token++) {
            update(chunk, first_value, token, recalled);
        }
    }
}

void TIER(fill_delta_rule)(hx_cpu_table *table) {
    table->convolve = convolve;
    table->delta_rule = delta_rule;
}
