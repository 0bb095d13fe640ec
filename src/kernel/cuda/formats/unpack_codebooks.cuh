/* Unpacking the formats that have a codebook. `index` picks one of a block's eight groups, and
 * `book` is the format's codebook, in global or shared memory. */
#ifndef HX_KERNEL_CUDA_FORMATS_UNPACK_CODEBOOKS_CUH
#define HX_KERNEL_CUDA_FORMATS_UNPACK_CODEBOOKS_CUH

#include "format/codebooks.h"
#include "kernel/cuda/formats/group.cuh"

namespace hx {

constexpr hx_codebooks expanded_codebooks() {
    hx_codebooks books = {};
    hx_expand_codebooks(&books);
    return books;
}

static __device__ __align__(128) const hx_codebooks CODEBOOKS = expanded_codebooks();

/* A format's part of CODEBOOKS. */
struct Codebook {
    int first;
    int end; /* 0 for a format that has none */
};

__host__ __device__ constexpr Codebook codebook_of(hx_type type) {
    switch (type) {
    case HX_IQ1_S:
    case HX_IQ1_M:
        return {HX_BOOK_IQ1, HX_BOOK_IQ2_XXS};
    case HX_IQ2_XXS:
        return {HX_BOOK_IQ2_XXS, HX_BOOK_IQ2_XS};
    case HX_IQ2_XS:
        return {HX_BOOK_IQ2_XS, HX_BOOK_IQ2_S};
    case HX_IQ2_S:
        return {HX_BOOK_IQ2_S, HX_BOOK_IQ3_XXS};
    case HX_IQ3_XXS:
        return {HX_BOOK_IQ3_XXS, HX_BOOK_IQ3_S};
    case HX_IQ3_S:
        return {HX_BOOK_IQ3_S, HX_BOOK_ENTRIES};
    default:
        return {};
    }
}

/* The codebooks of a launch in shared memory, where scattered reads cost least. */
struct CodebookCopy {
    Codebook range;
    int at; /* the offset in shared memory */

    void cover(hx_type type) {
        const Codebook own = codebook_of(type);
        if (own.end > 0) {
            range.first = range.end > 0 ? (int)hx_min(range.first, own.first) : own.first;
            range.end = (int)hx_max(range.end, own.end);
        }
    }

    int bytes() const {
        return 4 * (range.end - range.first);
    }

    /* The whole block calls these two, and passes a barrier before it unpacks. The copy may start
     * ahead of the wait for the previous kernel. */
    HX_DEVICE void start(char *shared) const {
#pragma unroll 1
        for (int entry = range.first + 4 * threadIdx.x; entry < range.end;
             entry += 4 * blockDim.x) {
            copy_async(shared + at + 4 * (entry - range.first), CODEBOOKS.entries + entry);
        }
    }

    HX_DEVICE void await() const {
        if (range.end > 0) {
            await_copies();
        }
    }

    HX_DEVICE const uint32_t *books(const char *shared) const {
        return reinterpret_cast<const uint32_t *>(shared + at) - range.first;
    }
};

using BookGroup = Group<64, false>;

/* Word `index` of a field of a block that has a scale and then whole words. Each comes from two
 * aligned words, which it shares with its neighbours; the last may reach past the block. */
template <typename Block>
HX_DEVICE uint32_t word_of(const Block &block, const void *field, int index) {
    const char *first = reinterpret_cast<const char *>(&block) + sizeof block.scale;
    const int skew = (int)(reinterpret_cast<uintptr_t>(first) & 2);
    const uint32_t *aligned =
        reinterpret_cast<const uint32_t *>(static_cast<const char *>(field) - skew);
    return __funnelshift_r(aligned[index], aligned[index + 1], 8 * skew);
}

HX_DEVICE uint32_t byte_of(uint32_t word, int index) {
    return permute(word, 0, 0x4440 + index);
}

/* Byte `index` of one word below the same byte of another, whose top bits are 0. */
HX_DEVICE uint32_t index_of(uint32_t lows, uint32_t tops, int index) {
    const uint32_t selector = 0x40 + 0x11 * index;
    return IS_BASIC ? permute(lows, tops, selector) & 0xffff
                    : permute_with_signs(lows, tops, 0xcc00 + selector);
}

HX_DEVICE float odd_multiple(float scale, uint32_t sub_scale) {
    return scale * (float)(2 * sub_scale + 1);
}

HX_DEVICE void set_half_scales(BookGroup &group, float scale, uint32_t nibbles) {
    group.scale[0] = odd_multiple(scale, nibbles & 15);
    group.scale[1] = odd_multiple(scale, nibbles >> 4);
}

/* Eight signs in the order of a codebook's digits, each at bit 2 of its nibble, with junk between.
 * The product lays four copies of the first seven end to end. */
HX_DEVICE uint32_t spread_signs(uint32_t seven, uint32_t eighth) {
    return seven * 0x00810204U + (eighth << 30);
}

HX_DEVICE uint32_t even_signs(uint32_t seven) {
    return spread_signs(seven, __popc(seven));
}

HX_DEVICE uint32_t stored_signs(uint32_t signs, int run) {
    return spread_signs(signs >> 8 * run & 127, signs >> (8 * run + 7));
}

/* ---- Two bits: a digit and its sign pick one of eight bytes --------------------------------- */

HX_DEVICE void set_iq2_run(BookGroup &group, int run, uint32_t entry, uint32_t signs) {
    constexpr int8_t LEVELS[4] = {HX_IQ2_LEVELS(HX_LEVEL)};
    constexpr uint32_t MAGNITUDES = pack_levels(LEVELS, 0);
    constexpr uint32_t ZEROS = BookGroup::ZERO * EACH_BYTE;
    const uint32_t picks = entry | (signs & 0x44444444U);
    part_nibbles(permute(ZEROS + MAGNITUDES, ZEROS - MAGNITUDES, picks),
                 permute(ZEROS + MAGNITUDES, ZEROS - MAGNITUDES, picks >> 16), group.codes[2 * run],
                 group.codes[2 * run + 1]);
}

HX_DEVICE auto unpack(const hx_block_iq2_xxs &block, int index, const uint32_t *book) {
    const uint32_t indices = word_of(block, block.groups, 2 * index);
    const uint32_t signs = word_of(block, block.groups, 2 * index + 1);
    BookGroup group;
#pragma unroll
    for (int run = 0; run < 4; run++) {
        set_iq2_run(group, run, book[byte_of(indices, run)], even_signs(signs >> 7 * run & 127));
    }
    group.set_scale(odd_multiple(to_float(block.scale) * 0.125F, signs >> 28));
    return group;
}

HX_DEVICE auto unpack(const hx_block_iq2_xs &block, int index, const uint32_t *book) {
    BookGroup group;
#pragma unroll
    for (int run = 0; run < 4; run++) {
        const uint32_t pick = word_of(block, block.picks, 2 * index + run / 2) >> run % 2 * 16;
        set_iq2_run(group, run, book[pick & 511], even_signs(pick >> 9 & 127));
    }
    set_half_scales(group, to_float(block.scale) * 0.125F,
                    byte_of(word_of(block, block.sub_scales, index >> 2), index & 3));
    return group;
}

HX_DEVICE auto unpack(const hx_block_iq2_s &block, int index, const uint32_t *book) {
    const uint32_t lows = word_of(block, block.indices, index);
    const uint32_t signs = word_of(block, block.signs, index);
    const uint32_t pairs =
        byte_of(word_of(block, block.index_tops, index >> 2), index & 3) * 0x1001U;
    const uint32_t tops = (pairs | pairs << 6) & 0x03030303U;
    BookGroup group;
#pragma unroll
    for (int run = 0; run < 4; run++) {
        set_iq2_run(group, run, book[index_of(lows, tops, run)], stored_signs(signs, run));
    }
    set_half_scales(group, to_float(block.scale) * 0.125F,
                    byte_of(word_of(block, block.sub_scales, index >> 2), index & 3));
    return group;
}

/* ---- Three bits: an entry is four digits, a byte each --------------------------------------- */

/* 1 in the bytes that are negative, for the first or second entry of a run. */
HX_DEVICE uint32_t negative_bytes(uint32_t signs, int which) {
    return signs >> (2 + 4 * which) & EACH_BYTE;
}

HX_DEVICE auto unpack(const hx_block_iq3_xxs &block, int index, const uint32_t *book) {
    const uint32_t signs = word_of(block, block.signs, index);
    BookGroup group;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        /* The levels are 8 * digit + 4, but for the last, which is 2 more. */
        const uint32_t digits =
            book[byte_of(word_of(block, block.indices, 2 * index + i / 4), i % 4)];
        const uint32_t above = (8 * digits + (BookGroup::ZERO + 4) * EACH_BYTE) |
                               ((digits + EACH_BYTE) >> 2 & 2 * EACH_BYTE);
        const uint32_t negative = negative_bytes(even_signs(signs >> i / 2 * 7 & 127), i % 2);
        group.codes[i] = (above ^ 127 * negative) + negative;
    }
    group.set_scale(odd_multiple(to_float(block.scale) * 0.25F, signs >> 28));
    return group;
}

HX_DEVICE auto unpack(const hx_block_iq3_s &block, int index, const uint32_t *book) {
    const uint32_t signs = word_of(block, block.signs, index);
    const uint32_t tops = byte_of(word_of(block, block.index_tops, index >> 2), index & 3);
    BookGroup group;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint32_t four_tops = (tops >> i / 4 * 4 & 15) * 0x00204081U & EACH_BYTE;
        const uint32_t digits =
            book[index_of(word_of(block, block.indices, 2 * index + i / 4), four_tops, i % 4)];
        /* The levels are odd, so flipping all bits but the lowest mirrors a code about 64. */
        group.codes[i] = (2 * digits + (BookGroup::ZERO + 1) * EACH_BYTE) ^
                         126 * negative_bytes(stored_signs(signs, i / 2), i % 2);
    }
    group.set_scale(
        odd_multiple(to_float(block.scale), word_of(block, block.sub_scales, 0) >> 4 * index & 15));
    return group;
}

/* ---- One bit: codes count eighths ----------------------------------------------------------- */

HX_DEVICE void set_iq1_run(BookGroup &group, int run, uint32_t entry, uint32_t sign) {
    const uint32_t lowest = (BookGroup::ZERO - 7 - 2 * sign) * EACH_BYTE;
    group.codes[2 * run] = 8 * (entry & 0x03030303U) + lowest;
    group.codes[2 * run + 1] = ((entry & 0x30303030U) >> 1) + lowest;
}

HX_DEVICE auto unpack(const hx_block_iq1_s &block, int index, const uint32_t *book) {
    const uint32_t lows = word_of(block, block.indices, index);
    const uint32_t own = word_of(block, block.groups, index >> 1) >> (index & 1) * 16;
    /* Fields 0 and 2 stay or move up by 10 bits, and fields 1 and 3 by 5 or 15. */
    const uint32_t tops =
        ((own & 0x1c7) * 0x401 & 0x00070007U) | ((own & 0xe38) * 0x8020 & 0x07000700U);
    BookGroup group;
#pragma unroll
    for (int run = 0; run < 4; run++) {
        set_iq1_run(group, run, book[index_of(lows, tops, run)], own >> 15 & 1);
    }
    group.set_scale(odd_multiple(to_float(block.scale) * 0.125F, own >> 12 & 7));
    return group;
}

HX_DEVICE auto unpack(const hx_block_iq1_m &block, int index, const uint32_t *book) {
    const Words<2> indices = load_words<2>(block, block.indices + (index >> 1) * 8);
    const uint32_t lows = index & 1 ? indices.at[1] : indices.at[0];
    const Words<2> all_tops = load_words<2>(block, block.index_tops + (index >> 2) * 8);
    const uint32_t nibbles = (index & 2 ? all_tops.at[1] : all_tops.at[0]) >> (index & 1) * 16;
    const uint32_t tops = permute(nibbles, nibbles >> 4, 0x5140) & 0x07070707U;
    BookGroup group;
#pragma unroll
    for (int run = 0; run < 4; run++) {
        set_iq1_run(group, run, book[index_of(lows, tops, run)], nibbles >> (4 * run + 3) & 1);
    }
    const Words<2> packed = load_words<2>(block, block.scale);
    const uint32_t pieces = permute(packed.at[0], packed.at[1], 0x7531) & 0xf0f0f0f0U;
    const float scale = to_float((hx_half)permute(pieces >> 4 | pieces >> 8, 0, 0x20)) * 0.125F;
    const uint32_t sub_scales =
        (index < 4 ? packed.at[0] : packed.at[1]) >> ((index & 2) * 8 + (index & 1) * 6);
    group.scale[0] = odd_multiple(scale, sub_scales & 7);
    group.scale[1] = odd_multiple(scale, sub_scales >> 3 & 7);
    return group;
}

} // namespace hx

#endif
