/* Sixteen cached keys or values in one warp's shared memory, in the cache's own format. */
#ifndef HX_KERNEL_CUDA_ATTENTION_DECODE_TILE_CUH
#define HX_KERNEL_CUDA_ATTENTION_DECODE_TILE_CUH

#include <type_traits>

#include "format/blocks.h"
#include "kernel/cuda/attention/attention.cuh"

namespace hx {

/* A bit for each of a tile's first keys. */
HX_DEVICE uint32_t first_keys(int count) {
    return (1U << min(max(count, 0), TILE_KEYS)) - 1;
}

/* Transposes an 8x8 matrix of 16-bit values, of which lane 4g + q holds pair q of row g. */
HX_DEVICE uint32_t transposed(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

/* Loads the `index`-th 16 columns of 16-bit keys as an A operand, with a key in each of its rows,
 * or with TRANSPOSE in each of its columns. */
template <bool TRANSPOSE, int ROW_BYTES>
HX_DEVICE void load_sixteen_columns(uint32_t (&a)[4], const char (&rows)[TILE_KEYS][ROW_BYTES],
                                    int index) {
    const int lane = lane_id();
    if constexpr (TRANSPOSE) {
        load_matrices_transposed(a,
                                 &rows[lane / 16 * 8 + lane % 8][32 * index + lane / 8 % 2 * 16]);
    } else {
        load_matrices(a, &rows[lane % 16][32 * index + lane / 16 * 16]);
    }
}

template <hx_type TYPE, int SIZE_>
struct DecodeTile {
    using Block = std::conditional_t<TYPE == HX_Q8_0, hx_block_q8_0, hx_block_q4_0>;
    static constexpr int SIZE = SIZE_;
    static constexpr bool BFLOAT = TYPE == HX_BF16;
    static constexpr bool QUANTIZED = TYPE == HX_Q8_0 || TYPE == HX_Q4_0;
    static constexpr int ROW_BYTES = QUANTIZED ? SIZE / 32 * (int)sizeof(Block) : 2 * SIZE;
    static constexpr int PIECE_BYTES = ROW_BYTES % 16 == 0 ? 16 : ROW_BYTES % 8 == 0 ? 8 : 4;
    static constexpr int ROW_PIECES = ROW_BYTES / PIECE_BYTES;
    static constexpr int PIECES = TILE_KEYS * ROW_PIECES;

    /* Either length keeps the rows in different banks. */
    alignas(16) char rows[TILE_KEYS][QUANTIZED ? ROW_BYTES : padded_head_bytes(SIZE)];

    /* Calls visit(target, source, whether its row's bit is set in `seen`) for each of this lane's
     * pieces. */
    template <typename Visit>
    HX_DEVICE void visit_pieces(const char *source, uint32_t token_stride, uint32_t seen,
                                Visit visit) {
        const uint32_t lane = lane_id();
        if constexpr (QUANTIZED) {
#pragma unroll
            for (int first = 0; first < PIECES; first += WARP) {
                const uint32_t piece = first + lane, row = piece / ROW_PIECES;
                if (first + WARP <= PIECES || piece < PIECES) {
                    visit(reinterpret_cast<char *>(rows) + piece * PIECE_BYTES,
                          source + (row * token_stride + piece % ROW_PIECES * PIECE_BYTES),
                          seen >> row & 1);
                }
            }
        } else {
            const uint32_t row = lane / ROW_PIECES, byte = lane % ROW_PIECES * PIECE_BYTES;
            source += row * token_stride + byte;
            seen >>= row;
#pragma unroll
            for (int first = 0; first < TILE_KEYS; first += WARP / ROW_PIECES) {
                visit(&(rows + row)[first][byte], source + (uint64_t)token_stride * first,
                      seen >> first & 1);
            }
        }
    }

    /* Starts copying the rows whose bits are set in `seen`, if any are. The rest become zeros. */
    HX_DEVICE void fetch(const char *source, uint32_t token_stride, uint32_t seen) {
        if (seen) {
            visit_pieces(source, token_stride, seen, [](char *to, const char *from, bool wanted) {
                copy_or_clear<PIECE_BYTES, true>(to, from, wanted);
            });
        }
        commit_copies();
    }

    /* Brings them to L2 instead. This can't fault, whatever the address. */
    HX_DEVICE void prefetch(const char *source, uint32_t token_stride, uint32_t seen) {
        visit_pieces(source, token_stride, seen, [](char *, const char *from, bool wanted) {
            if (wanted) {
                asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
            }
        });
    }

    /* Two values, from 16 * sixteen + first on. A small code in the low bits of 1024 in F16 is
     * added to it, so converting takes a subtraction. */
    static HX_DEVICE uint32_t decode_pair(const Block &block, int sixteen, int first) {
        const char *codes = reinterpret_cast<const char *>(&block) + sizeof block.scale + first;
        const uint32_t two =
            *reinterpret_cast<const uint16_t *>(codes + (TYPE == HX_Q8_0 ? 16 * sixteen : 0));
        const uint32_t spread = __byte_perm(two, 0, 0x4140);
        constexpr uint32_t ZERO = TYPE == HX_Q8_0 ? 0x64806480U : 0x64086408U;
        const uint32_t biased =
            TYPE == HX_Q8_0 ? spread ^ ZERO : (spread >> 4 * sixteen & 0x000f000fU) | 0x64006400U;
        const __half2 code = __hsub2(bit_cast<__half2>(biased), bit_cast<__half2>(+ZERO));
        return bit_cast<uint32_t>(__hmul2(code, __half2half2(__ushort_as_half(block.scale))));
    }

    /* Loads the `index`-th 16 columns as an A operand, whose rows are the keys unless TRANSPOSE. */
    template <bool TRANSPOSE>
    HX_DEVICE void load(uint32_t (&a)[4], int index) const {
        if constexpr (QUANTIZED) {
            const int lane = lane_id();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int lower = TRANSPOSE ? i / 2 : i % 2, right = TRANSPOSE ? i % 2 : i / 2;
                const auto *blocks = reinterpret_cast<const Block *>(rows[8 * lower + lane / 4]);
                const uint32_t pair =
                    decode_pair(blocks[index / 2], index % 2, 8 * right + lane % 4 * 2);
                a[i] = TRANSPOSE ? transposed(pair) : pair;
            }
        } else {
            load_sixteen_columns<TRANSPOSE>(a, rows, index);
        }
    }
};

} // namespace hx

#endif
