/* The first half of unpacking the formats that have a codebook: looking their indices up. It is
 * kept apart from the kernels, and not unrolled, since a gather can be dozens of instructions. */
#include "kernel/cpu/vector/unpack.h"

enum { RUNS = HX_GROUP / 8, SIGN_BITS = 0x08888888, MOST_WORDS = 27 };

typedef uint16_t halves __attribute__((vector_size(sizeof(words))));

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

#ifndef gather_fields
/* Looks up each field of 8 or 16 bits. */
INLINE void gather_fields(const uint32_t *table, const words *indices, int width, words *out) {
    UNROLLED for (int i = 0; i < 32 / width; i++) {
        out[i] = gather(table, bits_at(*indices, i * width, width));
    }
}
#endif

/* The entries of four indices: a word of bytes, or two words of 16-bit ones. */
INLINE sixteen look_up_four(const uint32_t *book, const words *indices, int width) {
    sixteen entries;
    UNROLLED for (int i = 0; i < width / 8; i++) {
        gather_fields(book, indices + i, width, entries.quads + 2 * i);
    }
    return entries;
}

/* For entries of four digits, which make a run in pairs. */
INLINE sixteen look_up_eight(const uint32_t *book, const words *indices, int width) {
    sixteen runs;
    UNROLLED for (int64_t half = 0; half < 2; half++) {
        const sixteen four = look_up_four(book, indices + half * width / 8, width);
        runs.quads[2 * half] = four.quads[0] | four.quads[1] << 4;
        runs.quads[2 * half + 1] = four.quads[2] | four.quads[3] << 4;
    }
    return runs;
}

/* Makes 16-bit indices of words of bytes, and of the fields of `width` bits that lie `apart` in
 * `tops`. The product shifts two neighbouring fields by different amounts. */
INLINE void join_indices(const words *lows, int count, const words *tops, int width, int apart,
                         words *out) {
    const halves shifts = (halves)pinned((words){0} + (1U << 8 | 1U << (24 - apart)));
    UNROLLED for (int i = 0; i < count; i++) {
        const int at = (apart == 3 ? 16 : 4 * apart) * i; /* four fields of 3 bits take 16 */
        const words half = bits_at(tops[at / 32], at % 32 / 16 * 16, 16);
        const words twice = half | half << 16;
        UNROLLED for (int pair = 0; pair < 2; pair++) {
            const halves moved = (halves)(twice >> (at % 16 + 2 * pair * apart)) * shifts;
            out[2 * i + pair] =
                widened_pair(lows[i], pair) | ((words)moved & ((1U << width) - 1) * 0x01000100);
        }
    }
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
        const sixteen runs = look_up_four(book, raw + 2 * group, 8);
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = runs.quads[run] | even_signs(raw[2 * group + 1], 7 * run);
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
    words indices[16];
    UNROLLED for (int i = 0; i < 16; i++) {
        indices[i] = raw[i] & 0x01ff01ff;
    }
    ROLLED for (int64_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const sixteen runs = look_up_four(book, indices + 2 * group, 16);
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] =
                runs.quads[run] | even_signs(raw[2 * group + run / 2], run % 2 * 16 + 9);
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
    words indices[16];
    join_indices(raw, 8, raw + 16, 2, 2, indices);
    ROLLED for (int64_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const sixteen runs = look_up_four(book, indices + 2 * group, 16);
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = runs.quads[run] | stored_signs(raw[8 + group], run);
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
        const sixteen runs = look_up_eight(book, raw + 2 * group, 8);
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = runs.quads[run] | even_signs(raw[16 + group], 7 * run);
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
    words indices[32];
    join_indices(raw, 16, raw + 16, 1, 1, indices);
    ROLLED for (int64_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const sixteen runs = look_up_eight(book, indices + 4 * group, 16);
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = runs.quads[run] | stored_signs(raw[18 + group], run);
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
    words indices[16];
    join_indices(raw, 8, raw + 8, 3, 3, indices);
    ROLLED for (int64_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const sixteen runs = look_up_four(book, indices + 2 * group, 16);
        const words own = raw[8 + group / 2] >> (uint32_t)(group % 2 * 16);
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = runs.quads[run] | common_sign(own, 15);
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
    words indices[16];
    join_indices(raw, 8, raw + 8, 3, 4, indices);
    ROLLED for (int64_t group = 0; group < HX_BLOCK_GROUPS; group++) {
        const sixteen runs = look_up_four(book, indices + 2 * group, 16);
        const words tops = raw[8 + group / 2] >> (uint32_t)(group % 2 * 16);
        UNROLLED for (int run = 0; run < RUNS; run++) {
            out->nibbles[group][run] = runs.quads[run] | common_sign(tops, 4 * run + 3);
        }
    }
}
