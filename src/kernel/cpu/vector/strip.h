/* A strip is 256 columns of LANES rows of weights, unpacked so that many tokens can share the work.
 * What multiplies it need not know its format. */
#ifndef HX_KERNEL_CPU_VECTOR_STRIP_H
#define HX_KERNEL_CPU_VECTOR_STRIP_H

#include "kernel/cpu/vector/integers.h"

enum {
    QUADS = HX_GROUP / 4,
    UNPACKING_PREFETCHES = 4, /* for each group of a strip */
};

typedef struct strip {
    words codes[HX_BLOCK_GROUPS][QUADS];  /* four from each row */
    words sub_scales[HX_BLOCK_GROUPS][2]; /* by sub-block of a group */
    shorts min_pairs[HX_BLOCK_GROUPS];
    block_scales scales[HX_BLOCK_GROUPS]; /* by block */
} strip;

/* Spreads the prefetching of later rows evenly over the work on these. */
typedef struct prefetcher {
    const char *next;
    int64_t step;
} prefetcher;

INLINE void prefetch_next(prefetcher *ahead) {
    __builtin_prefetch(ahead->next, 0, 2);
    ahead->next += ahead->step;
}

/* Unpacks the columns that meet the input block with this index. */
typedef void unpack_function(const char *const rows[LANES], int64_t index, int groups,
                             strip *restrict out, prefetcher *restrict ahead);

#define DECLARE_UNPACK(NAME, name, block_values) unpack_function TIER(unpack_##name);
HX_QUANTIZED_FORMATS(DECLARE_UNPACK)

/* Some columns of some rows, once they are unpacked: each kernel has its own. */
typedef struct stretch stretch;
typedef void multiply_function(const stretch *place, prefetcher *restrict ahead);

/* A kernel supplies the template multiply(kind, place, ahead) and run_tile(tile, kind, unpack,
 * multiply). DEFINE_MATMULS then makes a function for each format. Formats of one arithmetic share
 * a copy of the template, and the copies that none asks for are dropped. */
#define SPECIALIZATION(whole, sub_values, code_bits)                                               \
    static __attribute__((noinline)) void multiply_##whole##_##sub_values##_##code_bits(           \
        const stretch *place, prefetcher *restrict ahead) {                                        \
        multiply((arithmetic){whole, sub_values, code_bits}, place, ahead);                        \
    }
#define SELECTION(is_whole, values, bits)                                                          \
    kind.whole == (is_whole) && kind.sub_values == (values) && kind.code_bits == (bits)            \
        ? multiply_##is_whole##_##values##_##bits                                                  \
        :
#define ENTRY(NAME, name, block_values)                                                            \
    static void matmul_##name(const hx_tile *tile) {                                               \
        const arithmetic kind = arithmetic_of(&UNPACK_##name);                                     \
        run_tile(tile, kind, TIER(unpack_##name), FOR_ARITHMETICS(SELECTION) NULL);                \
    }
#define DEFINE_MATMULS FOR_ARITHMETICS(SPECIALIZATION) HX_QUANTIZED_FORMATS(ENTRY)
#define FILL_MATMUL(NAME, name, block_values) table->matmul[HX_##NAME] = matmul_##name;

#endif
