/* Tiles of floats in shared memory, and their products without tensor cores. */
#ifndef HX_KERNEL_CUDA_BASIC_FLOAT_TILE_CUH
#define HX_KERNEL_CUDA_BASIC_FLOAT_TILE_CUH

#include "format/format.h"
#include "kernel/cuda/formats/unpack.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {

constexpr int TILE_THREADS = 4 * WARP;

/* Where a tile's values come from. */
struct TileSource {
    const char *const *rows; /* all of them exist */
    hx_type type;            /* a float type, F8_E4M3 or that of a cache */
    int size;                /* of a row; what lies past it reads as 0 */
    bool whole_quads;        /* the rows are aligned floats, and a multiple of four long */
};

template <int ROWS, int COLUMNS>
struct FloatTile {
    static constexpr int QUADS = COLUMNS / 4;
    Quad at[ROWS][QUADS + 1]; /* the padding keeps rows in different banks */

    HX_DEVICE float &value(int row, int column) {
        return reinterpret_cast<float *>(at[row])[column];
    }

    /* The block takes the source's columns from `first` on. A barrier must follow. */
    HX_DEVICE void fill(const TileSource &source, int first) {
        if (source.whole_quads) {
            with_float_type(source.type, [&](hx_type type) { fill_at_once(source, type, first); });
        } else if (hx_type_is_float(source.type)) {
            for_own_quads([&](Quad &quad, int row, int column) {
                quad = load_quad(source.rows[row], source.type, first + column, source.size);
            });
        } else {
            fill_from_blocks(source, first);
        }
    }

    /* Calls visit(quad, row, column) for those that this thread fills from floats. */
    template <typename Visit>
    HX_DEVICE void for_own_quads(Visit visit) {
#pragma unroll 1
        for (int i = threadIdx.x; i < ROWS * QUADS; i += TILE_THREADS) {
            visit(at[i / QUADS][i % QUADS], i / QUADS, 4 * (i % QUADS));
        }
    }

  private:
    /* With no branch between them, a thread's loads are in flight together. */
    HX_DEVICE void fill_at_once(const TileSource &source, hx_type type, int first) {
        static_assert(TILE_THREADS % QUADS == 0 && ROWS * QUADS % TILE_THREADS == 0);
        constexpr int STEP = TILE_THREADS / QUADS;
        const int row = threadIdx.x / QUADS, quad = threadIdx.x % QUADS;
        const bool exists = first + 4 * quad < source.size;
        Quad held[ROWS / STEP];
#pragma unroll
        for (int i = 0; i < ROWS / STEP; i++) {
            held[i] =
                load_aligned_quad(source.rows[row + i * STEP], type, exists ? first + 4 * quad : 0);
        }
#pragma unroll
        for (int i = 0; i < ROWS / STEP; i++) {
            at[row + i * STEP][quad] = exists ? held[i] : Quad{};
        }
    }

    HX_DEVICE void fill_from_blocks(const TileSource &source, int first) {
        constexpr int GROUPS = COLUMNS / GROUP;
#pragma unroll 1
        for (int i = threadIdx.x; i < ROWS * GROUPS; i += TILE_THREADS) {
            const int row = i % ROWS, index = first / GROUP + i / ROWS;
            const bool exists = index * GROUP < source.size;
            const auto decode = [&](auto format) {
                const auto group = format.group(source.rows[row], exists ? index : 0);
#pragma unroll
                for (int j = 0; j < GROUP; j += 4) {
                    const Quad values = {group.value(j), group.value(j + 1), group.value(j + 2),
                                         group.value(j + 3)};
                    at[row][(i / ROWS * GROUP + j) / 4] = exists ? values : Quad{};
                }
            };
            source.type == HX_Q8_0   ? decode(HX_FORMAT_TYPE(Q8_0, q8_0, GROUP){})
            : source.type == HX_Q4_0 ? decode(HX_FORMAT_TYPE(Q4_0, q4_0, GROUP){})
                                     : decode(HX_FORMAT_TYPE(F8_E4M3, f8_e4m3, GROUP){});
        }
    }
};

/* Adds to sums[i][j] the dot product of a's row a_first + i and b's row b_first + j * B_STEP. Each
 * is summed in the order of its columns, whatever the tiles' shape. */
template <int B_STEP, int A_EACH, int B_EACH, typename A, typename B>
HX_DEVICE void multiply_rows(float (&sums)[A_EACH][B_EACH], const A &a, int a_first, const B &b,
                             int b_first) {
#pragma unroll 4
    for (int quad = 0; quad < A::QUADS; quad++) {
        Quad of_b[B_EACH];
#pragma unroll
        for (int j = 0; j < B_EACH; j++) {
            of_b[j] = b.at[b_first + j * B_STEP][quad];
        }
#pragma unroll
        for (int i = 0; i < A_EACH; i++) {
            const Quad of_a = a.at[a_first + i][quad];
#pragma unroll
            for (int k = 0; k < 4 * B_EACH; k++) {
                float &sum = sums[i][k % B_EACH];
                sum = fmaf(of_a.at[k / B_EACH], of_b[k % B_EACH].at[k / B_EACH], sum);
            }
        }
    }
}

} // namespace hx

#endif
