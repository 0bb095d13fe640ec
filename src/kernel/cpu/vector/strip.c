#include "kernel/cpu/vector/strip.h"

INLINE void store_half(sixteen codes, int group, int half, strip *out, prefetcher *ahead) {
    UNROLLED for (int quad = 0; quad < 4; quad++) {
        out->codes[group][4 * half + quad] = codes.quads[quad];
    }
    UNROLLED for (int i = 0; i < UNPACKING_PREFETCHES / 2; i++) {
        prefetch_next(ahead);
    }
}

INLINE void unpack_whole(const unpacker *format, blocks start, strip *out, prefetcher *ahead) {
    expansion room;
    const blocks from = prepared(format, start, &room);
    const sub_blocks subs = format->subs(from);
    out->scales[0] = scales_of(format, from);
    widen_mins(format, &subs, out->min_pairs);
    UNROLLED for (int step = 0; step < 2 * HX_BLOCK_GROUPS; step++) {
        const int half = step / HX_BLOCK_GROUPS;
        const int group = step % HX_BLOCK_GROUPS;
        if (16 * half % format->sub_values == 0) {
            out->sub_scales[group][half] = sub_scale_of(format, &subs, group, half);
        }
        store_half(codes_of(format, from, group, half), group, half, out, ahead);
    }
}

INLINE void unpack_groups(const unpacker *format, blocks start, int groups, strip *out,
                          prefetcher *ahead) {
    const int block_groups = small_block_groups(format);
    for (int64_t group = 0, offset = 0; group < groups; offset += format->block_bytes) {
        const blocks from = moved_on(start, offset);
        UNROLLED for (int own = 0; own < block_groups; own++, group++) {
            out->scales[group] = group_scales_of(format, from, own);
            UNROLLED for (int half = 0; half < 2; half++) {
                if (format->group_scales) {
                    out->sub_scales[group][half] = half_scale_of(format, &out->scales[group], half);
                }
                store_half(codes_of(format, from, own, half), (int)group, half, out, ahead);
            }
        }
    }
}

INLINE void unpack(const unpacker *format, const char *const rows[LANES], int64_t index, int groups,
                   strip *out, prefetcher *ahead) {
    const blocks from = {rows, .offset = index * stretch_bytes(format)};
    if (format->subs) {
        unpack_whole(format, from, out, ahead);
    } else {
        unpack_groups(format, from, groups, out, ahead);
    }
}

#define DEFINE_UNPACK(NAME, name, block_values)                                                    \
    void TIER(unpack_##name)(const char *const rows[LANES], int64_t index, int groups,             \
                             strip *restrict out, prefetcher *restrict ahead) {                    \
        unpack(&UNPACK_##name, rows, index, groups, out, ahead);                                   \
    }
HX_QUANTIZED_FORMATS(DEFINE_UNPACK)
