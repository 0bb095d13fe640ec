/* Quantized weights times one token: they are unpacked in registers as they arrive from memory. */
#include "kernel/cpu/vector/integers.h"

/* Adds 16 codes times their inputs and their sub-scale. */
INLINE ints add_half(arithmetic kind, ints sum, sixteen codes, const int8_t *inputs,
                     words sub_scale) {
    const int chain = (int)hx_min(chain_length(kind), 4);
    partial_sums partial = {0};
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        partial = add_quad(kind, partial, codes.quads[quad], splat_word(inputs + 4 * quad));
        if ((quad + 1) % chain == 0) {
            sum = add_chain(kind, sum, partial, sub_scale);
            partial = (partial_sums){0};
        }
    }
    return sum;
}

INLINE floats stream_whole(const unpacker *format, floats total, blocks start,
                           const hx_input_block *input, int groups) {
    (void)groups;
    const arithmetic kind = arithmetic_of(format);
    prefetch_lanes(format, start);
    expansion room;
    const blocks from = prepared(format, start, &room);
    const sub_blocks subs = format->subs(from);
    const block_scales scales = scales_of(format, from);
    ints products = {0};
    /* Groups share their bytes with their neighbours, so this order frees registers soonest. */
    UNROLLED for (int step = 0; step < 2 * HX_BLOCK_GROUPS; step++) {
        const int half = step / HX_BLOCK_GROUPS;
        const int group = step % HX_BLOCK_GROUPS;
        products = add_half(kind, products, codes_of(format, from, group, half),
                            input->codes + group * HX_GROUP + 16 * half,
                            sub_scale_of(format, &subs, group, half));
        products = format->code_bits < 6 ? products : (ints)pinned((words)products);
    }
    shorts min_pairs[HX_BLOCK_GROUPS];
    widen_mins(format, &subs, min_pairs);
    return add_whole_block(kind, total, products, min_pairs, &scales, input);
}

INLINE floats stream_groups(const unpacker *format, floats total, blocks start,
                            const hx_input_block *input, int groups) {
    const arithmetic kind = arithmetic_of(format);
    prefetch_lanes(format, start);
    const int block_groups = small_block_groups(format);
    for (int64_t group = 0, offset = 0; group < groups; offset += format->block_bytes) {
        const blocks from = moved_on(start, offset);
        UNROLLED for (int own = 0; own < block_groups; own++, group++) {
            const block_scales scales = group_scales_of(format, from, own);
            ints products = {0};
            UNROLLED for (int half = 0; half < 2; half++) {
                products = add_half(kind, products, codes_of(format, from, own, half),
                                    input->codes + group * HX_GROUP + 16 * half,
                                    half_scale_of(format, &scales, half));
            }
            total = add_group(kind, total, products, &scales, input, (int)group);
        }
    }
    return total;
}

#define DEFINE_STREAM(NAME, name, block_values)                                                    \
    static void stream_##name(const hx_tile *tile) {                                               \
        stream(&UNPACK_##name, tile,                                                               \
               (block_values) == HX_MAX_BLOCK_VALUES ? stream_whole : stream_groups);              \
    }
HX_QUANTIZED_FORMATS(DEFINE_STREAM)

void TIER(fill_stream)(hx_cpu_table *table) {
#define FILL_STREAM(NAME, name, block_values) table->matmul_one_token[HX_##NAME] = stream_##name;
    HX_QUANTIZED_FORMATS(FILL_STREAM)
}
