/* Quantized weights times one token: they are unpacked in registers as they arrive from memory. */
#include "kernel/cpu/vector/integers.h"

/* 16 codes times their inputs and their sub-scale. */
INLINE ints multiply_half(const unpacker *format, sixteen codes, const int8_t *inputs,
                          shorts sub_scale) {
    const int chain = (int)hx_min(chain_length(format), 4);
    ints sum = {0};
    shorts partial = {0};
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        partial += multiply_quad(format, codes.quads[quad], splat_word(inputs + 4 * quad));
        if ((quad + 1) % chain == 0) {
            sum += multiply_shorts(partial, sub_scale);
            partial = (shorts){0};
        }
    }
    return sum;
}

INLINE floats stream_whole(const unpacker *format, floats total, blocks from,
                           const hx_input_block *input, int64_t lead, int groups) {
    (void)groups;
    const sub_blocks subs = format->subs(from);
    const block_scales scales = format->scales(from);
    ints products = {0};
    /* Groups share their bytes with their neighbours, so this order frees registers soonest. */
    UNROLLED for (int step = 0; step < 2 * HX_BLOCK_GROUPS; step++) {
        const int half = step / HX_BLOCK_GROUPS;
        const int group = step % HX_BLOCK_GROUPS;
        prefetch_lanes(format, from, lead, step, 2 * HX_BLOCK_GROUPS);
        products += multiply_half(format, format->codes(from, group, half),
                                  input->codes + group * HX_GROUP + 16 * half,
                                  sub_scale_of(format, &subs, group, half));
    }
    shorts min_pairs[HX_BLOCK_GROUPS];
    widen_mins(format, &subs, min_pairs);
    return add_whole_block(format, total, products, min_pairs, &scales, input);
}

INLINE floats stream_groups(const unpacker *format, floats total, blocks from,
                            const hx_input_block *input, int64_t lead, int groups) {
    prefetch_lanes(format, from, lead, 0, 1);
    for (int group = 0; group < groups; group++) {
        ints products = {0};
        UNROLLED for (int half = 0; half < 2; half++) {
            products += multiply_half(format, format->codes(from, 0, half),
                                      input->codes + group * HX_GROUP + 16 * half, (shorts){0} + 1);
        }
        const block_scales scales = format->scales(from);
        total = add_group(format, total, products, &scales, input, group);
        from.offset += format->block_bytes;
    }
    return total;
}

#define DEFINE_STREAM(NAME, name, block_values)                                                    \
    static void stream_##name(const hx_tile *tile) {                                               \
        stream(&UNPACK_##name, tile, (block_values) == HX_GROUP ? stream_groups : stream_whole);   \
    }
HX_QUANTIZED_FORMATS(DEFINE_STREAM)

void TIER(fill_stream)(hx_cpu_table *table) {
#define FILL_STREAM(NAME, name, block_values) table->matmul_one_token[HX_##NAME] = stream_##name;
    HX_QUANTIZED_FORMATS(FILL_STREAM)
}
