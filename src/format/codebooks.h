/* The codebooks of the IQ formats, and the levels that other formats look their codes up in.
 *
 * An entry of a codebook is a point on a small lattice: eight digits of base 3, or four of base 8,
 * each of which picks a level. Read as a number with its first digit lowest, each point is larger
 * than the one before. So a codebook is stored as a set, with a bit for each point. */
#ifndef HX_FORMAT_CODEBOOKS_H
#define HX_FORMAT_CODEBOOKS_H

#include "base/common.h"
#include "format/codebook_points.h"

/* Where each codebook starts in one table of them all. */
enum {
    HX_BOOK_IQ1 = 0,
    HX_BOOK_IQ2_XXS = HX_BOOK_IQ1 + 2048,
    HX_BOOK_IQ2_XS = HX_BOOK_IQ2_XXS + 256,
    HX_BOOK_IQ2_S = HX_BOOK_IQ2_XS + 512,
    HX_BOOK_IQ3_XXS = HX_BOOK_IQ2_S + 1024,
    HX_BOOK_IQ3_S = HX_BOOK_IQ3_XXS + 256,
    HX_BOOK_ENTRIES = HX_BOOK_IQ3_S + 512,
};

/* Byte j of an entry holds digit j below digit j + 4. */
typedef struct hx_codebooks {
    uint32_t entries[HX_BOOK_ENTRIES];
} hx_codebooks;

/* Each lists X(level) by digit or code. */
#define HX_IQ2_LEVELS(X) X(8) X(25) X(43)
#define HX_IQ3_XXS_LEVELS(X) X(4) X(12) X(20) X(28) X(36) X(44) X(52) X(62)
#define HX_IQ4_LEVELS(X)                                                                           \
    X(-127)                                                                                        \
    X(-104)                                                                                        \
    X(-83) X(-65) X(-49) X(-35) X(-22) X(-10) X(1) X(13) X(25) X(38) X(53) X(69) X(89) X(113)
/* Twice the values of a 4-bit float. */
#define HX_MXFP4_LEVELS(X)                                                                         \
    X(0) X(1) X(2) X(3) X(4) X(6) X(8) X(12) X(0) X(-1) X(-2) X(-3) X(-4) X(-6) X(-8) X(-12)
#define HX_LEVEL(level) level,

/* CUDA has the compiler fill its table. */
#ifdef __cplusplus
#define HX_AT_COMPILE_TIME static constexpr
#else
#define HX_AT_COMPILE_TIME static inline
#endif

HX_AT_COMPILE_TIME void hx_expand_codebooks(hx_codebooks *books) {
    enum { MOST_WORDS = 103 }; /* 3^8 bits */
    const struct {
        uint32_t base;
        uint64_t points[MOST_WORDS];
    } sets[] = {{3, HX_POINTS_IQ1},   {3, HX_POINTS_IQ2_XXS}, {3, HX_POINTS_IQ2_XS},
                {3, HX_POINTS_IQ2_S}, {8, HX_POINTS_IQ3_XXS}, {8, HX_POINTS_IQ3_S}};
    uint32_t *entry = books->entries;
    for (uint32_t book = 0; book < HX_COUNT_OF(sets); book++) {
        for (uint32_t point = 0; point < 64 * MOST_WORDS; point++) {
            if (sets[book].points[point / 64] >> point % 64 & 1) {
                for (uint32_t i = 0, rest = point; rest > 0; i++, rest /= sets[book].base) {
                    *entry |= rest % sets[book].base << (i % 4 * 8 + i / 4 * 4);
                }
                entry++;
            }
        }
    }
}

HX_BEGIN_C

/* The table in host memory, which the first call fills. */
const uint32_t *hx_codebook_entries(void);

HX_END_C

#endif
