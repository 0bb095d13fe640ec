/* Quantized matmul in plain loops: 256 weights are unpacked to 16 bits, then meet every token. */
#include "kernel/cpu/vector/unpack.h"

typedef struct stretch {
    int16_t codes[HX_MAX_BLOCK_VALUES]; /* times their sub-scales */
    int16_t mins[2][HX_BLOCK_GROUPS];
    float scales[HX_BLOCK_GROUPS]; /* one for each block */
    float min_scales[HX_BLOCK_GROUPS];
} stretch;

INLINE void unpack(const unpacker *format, const char *weights, int groups, stretch *out) {
    const sub_blocks subs = format->subs ? format->subs(weights) : (sub_blocks){{0}, {0}};
    memcpy(out->mins, &subs.mins, sizeof out->mins);
    for (int group = 0; group < groups; group++) {
        const bytes32 vector = format->codes(weights, group);
        int8_t codes[2][HX_GROUP / 2];
        memcpy(codes, &vector, sizeof codes);
        for (int half = 0; half < 2; half++) {
            const int scale = format->subs ? subs.scales[half * HX_BLOCK_GROUPS + group] : 1;
            int16_t *wide = out->codes + group * HX_GROUP + half * HX_GROUP / 2;
            for (int i = 0; i < HX_GROUP / 2; i++) {
                wide[i] = (int16_t)(codes[half][i] * scale);
            }
        }
    }
    for (int index = 0; index < (format->subs ? 1 : groups); index++) {
        const char *block = weights + index * format->block_bytes;
        out->scales[index] = half_to_float(half_at(block, format->scale_at));
        out->min_scales[index] =
            half_to_float(half_at(block, format->min_scale_at)) * format->min_factor;
    }
}

INLINE float dot(const int16_t *weights, const int8_t *codes, int count) {
    int32_t sum = 0;
    for (int i = 0; i < count; i++) {
        sum += weights[i] * codes[i];
    }
    return (float)sum;
}

static float whole_product(const stretch *weights, const hx_input_block *input) {
    int32_t mins = 0;
    for (int half = 0; half < 2; half++) {
        for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
            mins += weights->mins[half][group] * input->whole.half_sums[half][group];
        }
    }
    const float codes = dot(weights->codes, input->codes, HX_MAX_BLOCK_VALUES);
    return (codes * weights->scales[0] + (float)mins * weights->min_scales[0]) * input->whole.scale;
}

static float grouped_product(const stretch *weights, const hx_input_block *input, int groups) {
    float sum = 0;
    for (int group = 0; group < groups; group++) {
        const int at = group * HX_GROUP;
        const float scale = weights->scales[group] * input->grouped.scales[group];
        sum += dot(weights->codes + at, input->codes + at, HX_GROUP) * scale +
               weights->min_scales[group] * input->grouped.sums[group];
    }
    return sum;
}

INLINE void matmul(const unpacker *format, const hx_tile *tile) {
    memset(tile->results, 0, (size_t)tile->tokens * sizeof *tile->results);
    for (int64_t row = 0; row < tile->rows; row++) {
        const char *weights = tile->weights + row * tile->row_bytes;
        for (int64_t index = 0; index * HX_MAX_BLOCK_VALUES < tile->columns; index++) {
            const int groups = groups_in(format, tile, index);
            stretch unpacked;
            unpack(format, weights + index * stretch_bytes(format), groups, &unpacked);
            for (int64_t token = 0; token < tile->tokens; token++) {
                const hx_input_block *input = (const hx_input_block *)tile->inputs[token] + index;
                tile->results[token][row] += format->subs
                                                 ? whole_product(&unpacked, input)
                                                 : grouped_product(&unpacked, input, groups);
            }
        }
    }
}

#define DEFINE_MATMUL(NAME, name, block_values)                                                    \
    static void matmul_##name(const hx_tile *tile) {                                               \
        matmul(&UNPACK_##name, tile);                                                              \
    }
HX_QUANTIZED_FORMATS(DEFINE_MATMUL)

void hx_portable_fill(hx_cpu_table *table) {
    fill_from_vector_code(table);
#define FILL_MATMUL(NAME, name, block_values) table->matmul[HX_##NAME] = matmul_##name;
    HX_QUANTIZED_FORMATS(FILL_MATMUL)
}
