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

/* Given to FOR_ARITHMETICS, picks the function multiply_WHOLE_VALUES_BITS_FOLDS that suits `kind`.
 */
#define SELECTION(is_whole, values, bits, folding)                                                 \
    kind.whole == (is_whole) && kind.sub_values == (values) && kind.code_bits == (bits) &&         \
            kind.folds == (folding)                                                                \
        ? multiply_##is_whole##_##values##_##bits##_##folding                                      \
        :

#endif
