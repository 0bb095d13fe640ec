/* The first half of unpacking the formats that have a codebook: looking their indices up. It is
 * kept apart from the kernels, and rolled, since a gather can be dozens of instructions. */
#include "kernel/cpu/vector/unpack.h"

enum { RUNS = HX_GROUP / 8, SIGN_BITS = 0x08888888, MOST_WORDS = 27 };

/* Reads `count` words of each lane's block. */
INLINE void read_words(blocks from, int at, int count, words *out) {
    ROLLED for (int i = 0; i < count; i += 4) {
        const int first = (int)hx_min(i, count - 4);
        load_across(from.rows, from.offset + at + 4 * first, out + first);
    }
}

INLINE words bits_at(words source, int first, int width) {
    return first + width == 32 ? source >> first : source >> first & ((1U << width) - 1);
}

/* An index of a byte, with the `width` bits at `top` in another word above it. */
INLINE words long_index(words lows, int byte, words tops, int top, int width) {
    const words moved = top < 8 ? tops << (8 - top) : tops >> (top - 8);
    return bits_at(lows, 8 * byte, 8) | (moved & ((1U << width) - 1) << 8);
}

/* Puts seven signs on top of their digits: the product lays four copies of them end to end. */
INLINE words seven_signs(words source, int first) {
    return bits_at(source, first, 7) * pinned((words){0} + 0x01020408) & SIGN_BITS;
}

/* The second product counts the signs in its top nibble. */
INLINE words even_signs(words source, int first) {
    const words seven = seven_signs(source, first);
    return seven | (seven * 0x11111110 & 1U << 31);
}

INLINE words stored_signs(words source, int byte) {
    return seven_signs(source, 8 * byte) | (source << (24 - 8 * byte) & 1U << 31);
}

/* The same sign, from one bit, on all eight digits. */
INLINE words common_sign(words source, int bit) {
    return (words)((ints)(source << (31 - bit)) >> 31) & 0x88888888;
}

INLINE words odd(words sub_scales) {
    return sub_scales + sub_scales + EACH_BYTE;
}

/* Sub-scales from nibbles, eight to a word. */
INLINE void take_nibbles(const words *packed, int count, expansion *out) {
    UNROLLED for (int i = 0; i < 2 * count; i++) {
        out->sub_scales.quads[i] = odd(spread_nibbles(packed[i / 2], i % 2));
    }
}

/* Sub-scales from the top nibbles of eight words. */
INLINE void take_top_nibbles(const words *packed, int64_t stride, expansion *out) {
    UNROLLED for (int64_t quad = 0; quad < 2; quad++) {
        words bytes = {0};
        UNROLLED for (int i = 0; i < 4; i++) {
            bytes |= packed[(4 * quad + i) * stride] >> 28 << 8 * i;
        }
        out->sub_scales.quads[quad] = odd(bytes);
    }
}

/* Sub-scales from the four lowest fields of 3 bits. */
INLINE words spread_triples(words packed) {
    const words apart = (packed & 0x3f) | (packed & 0xfc0) << 10;
    return odd((apart | apart << 5) & 7 * EACH_BYTE);
}

void TIER(expand_iq2_xxs)(const char *const *rows, int64_t offset, expansion *restrict out) {
    const blocks from = {rows, .offset = offset};
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ2_XXS;
    words raw[MOST_WORDS];
    read_words(from, AT(iq2_xxs, groups), 16, raw);
    take_top_nibbles(raw + 1, 2, out);
    out->scales = centred(widen_f16(first_word(from), 0) * 0.125F, IQ2_CENTRE);
    ROLLED for (int64_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = gather(book, bits_at(raw[2 * group], 8 * run, 8)) |
                                       even_signs(raw[2 * group + 1], 7 * run);
        }
    }
}

void TIER(expand_iq2_xs)(const char *const *rows, int64_t offset, expansion *restrict out) {
    const blocks from = {rows, .offset = offset};
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ2_XS;
    words raw[MOST_WORDS];
    read_words(from, AT(iq2_xs, picks), 18, raw);
    take_nibbles(raw + 16, 2, out);
    out->scales = centred(widen_f16(first_word(from), 0) * 0.125F, IQ2_CENTRE);
    ROLLED for (int64_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        UNROLLED for (int run = 0; run < RUNS; run++) {
            const words picks = raw[2 * group + run / 2];
            out->nibbles[group][run] =
                gather(book, bits_at(picks, run % 2 * 16, 9)) | even_signs(picks, run % 2 * 16 + 9);
        }
    }
}

void TIER(expand_iq2_s)(const char *const *rows, int64_t offset, expansion *restrict out) {
    const blocks from = {rows, .offset = offset};
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ2_S;
    words raw[MOST_WORDS];
    read_words(from, AT(iq2_s, indices), 20, raw);
    take_nibbles(raw + 18, 2, out);
    out->scales = centred(widen_f16(first_word(from), 0) * 0.125F, IQ2_CENTRE);
    ROLLED for (uint32_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const words tops = raw[16 + group / 4] >> group % 4 * 8;
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = gather(book, long_index(raw[group], run, tops, 2 * run, 2)) |
                                       stored_signs(raw[8 + group], run);
        }
    }
}

void TIER(expand_iq3_xxs)(const char *const *rows, int64_t offset, expansion *restrict out) {
    const blocks from = {rows, .offset = offset};
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ3_XXS;
    words raw[MOST_WORDS];
    read_words(from, AT(iq3_xxs, indices), 24, raw);
    take_top_nibbles(raw + 16, 1, out);
    out->scales = centred(widen_f16(first_word(from), 0) * 0.5F, IQ3_XXS_CENTRE);
    ROLLED for (int64_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        UNROLLED for (int run = 0; run < RUNS; run++) {
            const words indices = raw[2 * group + run / 2];
            out->nibbles[group][run] = gather(book, bits_at(indices, run % 2 * 16, 8)) |
                                       gather(book, bits_at(indices, run % 2 * 16 + 8, 8)) << 4 |
                                       even_signs(raw[16 + group], 7 * run);
        }
    }
}

void TIER(expand_iq3_s)(const char *const *rows, int64_t offset, expansion *restrict out) {
    const blocks from = {rows, .offset = offset};
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ3_S;
    words raw[MOST_WORDS];
    read_words(from, AT(iq3_s, indices), 27, raw);
    take_nibbles(raw + 26, 1, out);
    out->scales = centred(widen_f16(first_word(from), 0) * 2, 7.5F);
    ROLLED for (size_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const words tops = raw[16 + group / 4] >> (uint32_t)(group % 4 * 8);
        UNROLLED for (int run = 0; run < RUNS; run++) {
            const words lows = raw[2 * group + run / 2];
            out->nibbles[group][run] =
                gather(book, long_index(lows, run % 2 * 2, tops, 2 * run, 1)) |
                gather(book, long_index(lows, run % 2 * 2 + 1, tops, 2 * run + 1, 1)) << 4 |
                stored_signs(raw[18 + group], run);
        }
    }
}

void TIER(expand_iq1_s)(const char *const *rows, int64_t offset, expansion *restrict out) {
    const blocks from = {rows, .offset = offset};
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ1;
    words raw[MOST_WORDS];
    read_words(from, AT(iq1_s, indices), 12, raw);
    UNROLLED for (int quad = 0; quad < 2; quad++) {
        const words low = raw[8 + 2 * quad] >> 12 & 0x70007;
        const words high = raw[9 + 2 * quad] >> 12 & 0x70007;
        out->sub_scales.quads[quad] = odd(((low | low >> 8) & 0xffff) | (high | high >> 8) << 16);
    }
    out->scales = centred(widen_f16(first_word(from), 0) * 0.25F, 4.5F);
    ROLLED for (uint32_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const words own = raw[8 + group / 2] >> group % 2 * 16;
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] =
                gather(book, long_index(raw[group], run, own, 3 * run, 3)) | common_sign(own, 15);
        }
    }
}

void TIER(expand_iq1_m)(const char *const *rows, int64_t offset, expansion *restrict out) {
    const blocks from = {rows, .offset = offset};
    const uint32_t *book = hx_codebook_entries() + HX_BOOK_IQ1;
    words raw[MOST_WORDS];
    read_words(from, AT(iq1_m, indices), 14, raw);
    words scale = {0};
    UNROLLED for (int i = 0; i < 4; i++) {
        out->sub_scales.quads[i] = spread_triples(raw[12 + i / 2] >> i % 2 * 16);
        scale |= bits_at(raw[12 + i / 2], i % 2 * 16 + 12, 4) << 4 * i;
    }
    out->scales = centred(widen_f16(scale, 0) * 0.25F, 4.5F);
    ROLLED for (uint32_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const words tops = raw[8 + group / 2] >> group % 2 * 16;
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = gather(book, long_index(raw[group], run, tops, 4 * run, 3)) |
                                       common_sign(tops, 4 * run + 3);
        }
    }
}
