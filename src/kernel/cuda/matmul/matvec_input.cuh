/* A matvec's input in shared memory, and a row's dot product with it. */
#ifndef HX_KERNEL_CUDA_MATMUL_MATVEC_INPUT_CUH
#define HX_KERNEL_CUDA_MATMUL_MATVEC_INPUT_CUH

#include "format/format.h"
#include "kernel/cuda/formats/unpack.cuh"
#include "kernel/cuda/values.cuh"

namespace hx {

/* 32 input values, quantized in two halves. */
struct InputGroup {
    uint4 codes[2];
    struct alignas(16) Scales {
        struct {
            float scale;
            float sum; /* of the quantized values */
        } half[2];
    } scales;

    HX_DEVICE Scales read_scales() const { /* in one load */
        return bit_cast<Scales>(float4(reinterpret_cast<const float4 &>(scales)));
    }
};

/* Where a group lies in its row. Sixteen spare bytes after every eight keep lanes on different
 * banks, whether they read neighbouring groups or neighbouring blocks of 256. */
__host__ __device__ inline int input_group_offset(int group) {
    return group * (int)sizeof(InputGroup) + (group >> 3) * 16;
}

/* One row of the input, as floats or as groups. */
struct StagedRow {
    const char *start;
    int columns;
    int first_group; /* if rows of groups lie end to end from `start` */
};

HX_DEVICE uint32_t round_to_bytes(const Quad &quad) {
    const auto byte = [&](int i) { return __float_as_uint(quad.at[i] + 0x1.8p23F); };
    return permute(permute(byte(0), byte(1), 0x40), permute(byte(2), byte(3), 0x40), 0x5410);
}

/* Quantizes a lane's neighbouring quads of a group. The whole warp calls this. */
template <int QUADS>
HX_DEVICE void quantize(InputGroup &group, bool wanted, const Quad (&quads)[QUADS]) {
    constexpr int HALF_LANES = 4 / QUADS;
    const int own = threadIdx.x % (2 * HALF_LANES);
    float largest = largest_magnitude(quads[0]);
#pragma unroll
    for (int i = 1; i < QUADS; i++) {
        largest = fmaxf(largest, largest_magnitude(quads[i]));
    }
    largest = max_lanes(largest, HALF_LANES);
    const float inverse = 127 * fast_reciprocal(fmaxf(largest, 0x1p-120F));
    struct alignas(4 * QUADS) Codes {
        uint32_t at[QUADS];
    } codes;
    int sum = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        codes.at[i] = round_to_bytes(quads[i] * inverse);
        sum = dot_bytes(EACH_BYTE, codes.at[i], sum);
    }
    sum = sum_lanes(sum, HALF_LANES);
    const float scale = largest * (1.0F / 127);

    if (wanted) { /* with four lanes in a half, two write each of its scales, alike */
        reinterpret_cast<Codes *>(group.codes)[own] = codes;
        const int place = own * QUADS / 2;
        reinterpret_cast<float *>(&group.scales)[place] = place & 1 ? scale * (float)sum : scale;
    }
}

HX_DEVICE int dot_sixteen(uint4 w, uint4 x, int sum = 0) {
    return dot_bytes(w.w, x.w, dot_bytes(w.z, x.z, dot_bytes(w.y, x.y, dot_bytes(w.x, x.x, sum))));
}

template <typename Weights>
HX_DEVICE float dot_group(const Weights &weights, const InputGroup &input, float sum) {
    const auto scales = input.read_scales();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int products = dot_sixteen(weights.dot_codes(half), input.codes[half]);
        float unscaled = (float)products * scales.half[half].scale;
        if constexpr (Weights::DOT_ZERO != 0) {
            unscaled -= Weights::DOT_ZERO * scales.half[half].sum;
        }
        sum += weights.scale[half] * unscaled;
        if constexpr (Weights::HAS_MIN) {
            sum -= weights.min[half] * scales.half[half].sum;
        }
    }
    return sum;
}

/* In F16, which holds both factors exactly, and sums only eight of their products. */
HX_DEVICE float dot_group(const Float8Group &weights, const InputGroup &input, float sum) {
    const auto scales = input.read_scales();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const auto codes = bit_cast<Words<4>>(uint4(input.codes[half]));
        __half2 products = __float2half2_rn(0);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            /* Magic-number conversion: a byte under the exponent 0x64 reads as 1024 + byte. */
            const uint32_t biased =
                permute(codes.at[i / 2] ^ 0x80 * EACH_BYTE, 0x64, i % 2 ? 0x4342 : 0x4140);
            const __half2 x = __hsub2(bit_cast<__half2>(biased), __float2half2_rn(1024 + 128));
            products = __hfma2(weights.pair(8 * half + i), x, products);
        }
        sum += (__low2float(products) + __high2float(products)) *
               (HX_E4M3_OVER_F16 * scales.half[half].scale);
    }
    return sum;
}

template <typename F, typename Block>
HX_DEVICE float dot_block(const Block *block, const InputGroup *groups, const uint32_t *books,
                          float sum) {
#pragma unroll
    for (int group = 0; group < F::BLOCK_VALUES / GROUP; group++) {
        sum = dot_group(F::group(block, group, books), groups[group], sum);
    }
    return sum;
}

/* Q4_K's header, with a 6-bit scale or minimum in each byte. */
struct SubScales {
    float2 units;
    uint32_t scales[2], mins[2];

    HX_DEVICE explicit SubScales(const KHeader &header)
        : units(header.units()), scales{header.scales(false), header.scales(true)},
          mins{header.mins(false), header.mins(true)} {}

    static HX_DEVICE float byte_of(const uint32_t (&words)[2], int index) {
        return (float)(uint8_t)(words[index / 4] >> index % 4 * 8);
    }
    HX_DEVICE float scale(int index) const {
        return byte_of(scales, index);
    }
    HX_DEVICE float min(int index) const {
        return byte_of(mins, index);
    }
};

/* The commonest format has a shorter way: the block's two scales apply once, and where bytes may be
 * unsigned, high nibbles are not shifted. */
template <typename F>
HX_DEVICE float dot_block(const hx_block_q4_k *block, const InputGroup *groups, const uint32_t *,
                          float sum) {
    const SubScales header(KHeader{*block});
    float scaled[2] = {}, offsets = 0; /* the first, of the low nibbles and of the high */
#pragma unroll
    for (int index = 0; index < 8; index++) {
        const Words<8> nibbles = load_words<8>(*block, block->nibbles + index / 2 * 32);
        const auto codes = [&](int i) {
            const int shift = index % 2 * 4;
            return IS_BASIC ? nibbles.at[i] >> shift & 0x0f0f0f0fU
                            : nibbles.at[i] & 0x0f0f0f0fU << shift;
        };
        const InputGroup::Scales input = groups[index].read_scales();
        const auto low = input.half[0], high = input.half[1];
        const auto product = [&](int half) {
            const int i = 4 * half;
            return (float)dot_sixteen({codes(i), codes(i + 1), codes(i + 2), codes(i + 3)},
                                      groups[index].codes[half]);
        };
        scaled[index % 2] +=
            header.scale(index) * (product(0) * low.scale + product(1) * high.scale);
        offsets += header.min(index) * (low.sum + high.sum);
    }
    return sum + header.units.x * (scaled[0] + scaled[1] * (IS_BASIC ? 1 : 1.0F / 16)) -
           header.units.y * offsets;
}

/* Q2_K and Q3_K have so few bytes that unpacking bounds them, so they have shorter ways too. This
 * gives half a group's product with the bits of `mask` from `shift` up, times 2^shift. */
HX_DEVICE int dot_in_place(const Words<8> &plane, uint32_t mask, int shift, const InputGroup &input,
                           int half) {
    const auto codes = [&](int i) {
        const uint32_t word = plane.at[4 * half + i];
        return IS_BASIC ? word >> shift & mask * EACH_BYTE : word & mask * EACH_BYTE << shift;
    };
    return dot_sixteen({codes(0), codes(1), codes(2), codes(3)}, input.codes[half]) *
           (IS_BASIC ? 1 << shift : 1);
}

/* A byte of a word, less `zero`. Under the exponent of 2^23 it needs no conversion. */
HX_DEVICE float byte_as_float(uint32_t word, int index, float zero = 0) {
    return __uint_as_float(permute(word, 0x4b000000U, 0x7540 + index)) - (0x1p23F + zero);
}

template <typename F>
HX_DEVICE float dot_block(const hx_block_q2_k *block, const InputGroup *groups, const uint32_t *,
                          float sum) {
    const Words<4> packed = load_words<4>(*block, block->sub_scales);
    float scaled[4] = {}, offsets = 0; /* the first, for each place in a byte */
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const int index = i / 2, half = i % 2;
        const Words<8> pairs = load_words<8>(*block, block->bit_pairs + index / 4 * 32);
        const auto input = groups[index].read_scales().half[half];
        const int product = dot_in_place(pairs, 3, index % 4 * 2, groups[index], half);
        scaled[index % 4] +=
            byte_as_float(packed.at[i / 4] & 0x0f0f0f0fU, i % 4) * ((float)product * input.scale);
        offsets += byte_as_float(packed.at[i / 4] & 0xf0f0f0f0U, i % 4) * input.sum;
    }
    const float all = scaled[0] + (scaled[1] + (scaled[2] + scaled[3] / 4) / 4) / 4;
    return sum + to_float(block->scale) * all - to_float(block->min_scale) * (offsets / 16);
}

template <typename F>
HX_DEVICE float dot_block(const hx_block_q3_k *block, const InputGroup *groups, const uint32_t *,
                          float sum) {
    constexpr int BITS = 7; /* by which both products are shifted in the end */
    const Words<3> packed = load_words<3>(*block, block->sub_scales);
    const Words<8> thirds = load_words<8>(*block, block->third_bits);
    float scaled = 0;
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const int index = i / 2, half = i % 2, shift = index % 4 * 2;
        const Words<8> pairs = load_words<8>(*block, block->bit_pairs + index / 4 * 32);
        const auto input = groups[index].read_scales().half[half];
        const int product =
            dot_in_place(pairs, 3, shift, groups[index], half) * (1 << (BITS - shift)) +
            dot_in_place(thirds, 1, index, groups[index], half) * (4 << (BITS - index));
        const uint32_t scales = (packed.at[i / 4 % 2] >> i / 8 * 4 & 0x0f0f0f0fU) |
                                (packed.at[2] >> i / 4 * 2 & 0x03030303U) << 4;
        scaled += byte_as_float(scales, i % 4, 32) *
                  ((float)product * input.scale - (4 << BITS) * input.sum);
    }
    return sum + to_float(block->scale) * (scaled / (1 << BITS));
}

/* The share of a dot product that falls to one of `lanes` lanes. A lane takes whole blocks, so that
 * every shift and offset in unpacking is a constant, and what groups share is unpacked once. */
template <typename F>
HX_DEVICE float dot_blocks(const char *weights, const StagedRow &input, int lane, int lanes,
                           const uint32_t *books) {
    constexpr int GROUPS = F::BLOCK_VALUES / GROUP;
    float sum = 0;
#pragma unroll(GROUPS == 1 ? 4 : 1)
    for (int index = lane; index * F::BLOCK_VALUES < input.columns; index += lanes) {
        const auto *block = reinterpret_cast<const typename F::Block *>(weights) + index;
        const auto *groups = reinterpret_cast<const InputGroup *>(
            input.start + input_group_offset(input.first_group + index * GROUPS));
        sum = dot_block<F>(block, groups, books, sum);
    }
    return sum;
}

/* Gives 0 for a float type. */
HX_DEVICE float dot_quantized(const char *weights, hx_type type, const StagedRow &input, int lane,
                              int lanes, const uint32_t *books) {
    float sum = 0;
    with_quantized_format(type, [&](auto format) {
        sum = dot_blocks<decltype(format)>(weights, input, lane, lanes, books);
    });
    return sum;
}

HX_DEVICE float dot_floats(const char *weights, hx_type type, const StagedRow &input, int lane,
                           int lanes) {
    constexpr int AT_ONCE = 4;
    Quad sums = {};
    with_float_type(type, [&](hx_type known_type) {
        const int step = 4 * lanes;
        const auto add = [&](int column) {
            sums = sums + load_aligned_quad(weights, known_type, column) *
                              load_aligned_quad(input.start, HX_F32, column);
        };
        int column = 4 * lane;
#pragma unroll 1
        for (; column + (AT_ONCE - 1) * step < input.columns; column += AT_ONCE * step) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                add(column + i * step);
            }
        }
#pragma unroll 1
        for (; column < input.columns; column += step) {
            add(column);
        }
    });
    return (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]);
}

/* How a warp's lanes divide a strip of rows. */
struct StripLanes {
    int bits;      /* 2^bits lanes share a row */
    int shift;     /* where those bits start in a lane's number */
    int row_shift; /* and where the others do */

    /* A lane takes about 256 weights, and fewer of the wide formats. */
    static int bits_for(int64_t columns, int64_t row_bytes) {
        constexpr int LANE_BYTES = 272;
        const int64_t lanes =
            hx_max(hx_ceil_div(columns, HX_MAX_BLOCK_VALUES), hx_ceil_div(row_bytes, LANE_BYTES));
        int bits = 0;
        while (1 << bits < hx_min(lanes, WARP)) {
            bits++;
        }
        return bits;
    }

    /* Neighbouring lanes that read the same input halve its cost in shared memory, so they take
     * different rows, unless their wide loads of weights would then meet in the same banks. */
    static StripLanes of(int bits, hx_type type, int64_t columns) {
        const bool collides = hx_type_is_float(type) || (hx_format_of(type)->block_bytes % 8 == 0 &&
                                                         hx_type_bytes(type, columns) % 32 == 0 &&
                                                         codebook_of(type).end == 0);
        return collides ? StripLanes{bits, 0, bits} : StripLanes{bits, 5 - bits, 0};
    }

    __host__ __device__ int row_bits() const {
        return 5 - bits;
    }
    __host__ __device__ int rows() const {
        return WARP >> bits;
    }
    HX_DEVICE int row() const {
        return lane_id() >> row_shift & (rows() - 1);
    }
    HX_DEVICE int lane() const {
        return lane_id() >> shift & ((1 << bits) - 1);
    }

    /* The dot product of the row that this lane shares. */
    HX_DEVICE float multiply(const char *weights, hx_type type, const StagedRow &input,
                             int own_lane, const uint32_t *books) const {
        const int lanes = 1 << bits;
        float sum = hx_type_is_float(type)
                        ? dot_floats(weights, type, input, own_lane, lanes)
                        : dot_quantized(weights, type, input, own_lane, lanes, books);
#pragma unroll 1
        for (int distance = 1 << shift; distance < lanes << shift; distance *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
        }
        return sum;
    }
};

} // namespace hx

#endif
