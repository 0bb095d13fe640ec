/* A warp's product of 16 rows and a few pairs, over a slice of 256 columns. Lane 4g + q has a
 * quarter of the slice: in rows g and g + 8, and in the input of pair g of each octet. */
#ifndef HX_KERNEL_CUDA_MATMUL_SLICE_CUH
#define HX_KERNEL_CUDA_MATMUL_SLICE_CUH

#include "kernel/cuda/matmul/lane_weights.cuh"

namespace hx {

/* A lane's two groups of one pair, as a B operand for each 4 values. */
struct LaneInput {
    uint2 at[2][GROUP / 4];
    /* For Q4_K alone: both groups' means as F16, and then what that rounded off. It would be the
     * same error in every row, which the next matmul could add up. */
    uint2 group_means;
};

/* `sums` come as zeros. */
template <typename F, int OCTETS>
HX_DEVICE void multiply_slice(float (&sums)[OCTETS][4], const LaneQuarter<F> (&rows)[2],
                              const LaneInput (&input)[OCTETS]) {
#pragma unroll
    for (int group = 0; group < 2; group++) {
        const LaneWeights<F> weights[2] = {rows[0].group(group), rows[1].group(group)};
#pragma unroll
        for (int i = 0; i < GROUP / 4; i++) {
            const uint32_t a[4] = {weights[0].two_halves(2 * i), weights[1].two_halves(2 * i),
                                   weights[0].two_halves(2 * i + 1),
                                   weights[1].two_halves(2 * i + 1)};
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                const uint2 b = input[octet].at[group][i];
                multiply_add<false>(sums[octet], a, b.x, b.y);
            }
        }
    }
}

/* ---- Q4_K ----------------------------------------------------------------------------------- */

/* The commonest format has a way with a quarter fewer instructions. A slice is one block, so the
 * block's units can apply to the sums. A nibble, masked where it stands, is a subnormal F16, and
 * its product with a 6-bit scale is exact. The minimums take one more product, with the groups'
 * means. */

/* A mask takes bytes 0 and 2 of a word, or 1 and 3, so this pairs the input likewise. The means
 * come from a product in which the input is the A operand, and B picks each lane's own values. */
template <int OCTETS>
HX_DEVICE void arrange_for_q4_k(LaneInput (&input)[OCTETS]) {
    float means[4] = {};
#pragma unroll
    for (int group = 0; group < 2; group++) {
        const bool is_own = lane_id() / 4 == lane_id() % 4 * 2 + group;
        const uint32_t share = is_own ? pack_pair<false>(1.0F / GROUP, 1.0F / GROUP) : 0;
#pragma unroll
        for (int i = 0; i < GROUP / 4; i++) {
            const uint2 first = input[0].at[group][i], last = input[OCTETS - 1].at[group][i];
            multiply_add<false>(means, {first.x, last.x, first.y, last.y}, share, share);
#pragma unroll
            for (int octet = 0; octet < OCTETS; octet++) {
                uint2 &four = input[octet].at[group][i];
                four = {permute(four.x, four.y, 0x5410), permute(four.x, four.y, 0x7632)};
            }
        }
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        const float *own = means + 2 * octet;
        const uint32_t high = pack_pair<false>(own[0], own[1]);
        const float2 rounded = unpack_pair<false>(high);
        input[octet].group_means = {high, pack_pair<false>(own[0] - rounded.x, own[1] - rounded.y)};
    }
}

/* A lane's two groups of one row. */
class Q4KRow {
    Words<8> nibbles;
    __half2 scales; /* each times what makes its nibbles count in units of 2^-14 */

  public:
    uint32_t mins; /* as F16, times GROUP */
    float scale_unit, min_unit;

    HX_DEVICE explicit Q4KRow(const Q4KGroups &groups) : nibbles(groups.nibbles) {
        const auto two_bytes = [&](uint32_t selector) {
            return __hsub2(bit_cast<__half2>(permute(0x64006400U, groups.factors, selector)),
                           __float2half2_rn(1024));
        };
        scales = __hmul2(two_bytes(0x1514), __floats2half2_rn(1024, 64));
        mins = bit_cast<uint32_t>(__hmul2(two_bytes(0x1716), __float2half2_rn(GROUP)));
        const float2 units = unpack_pair<false>(groups.units);
        scale_unit = units.x * 0x1p14F, min_unit = units.y;
    }

    /* Of a word's even bytes, or its odd ones. */
    HX_DEVICE uint32_t two_halves(int group, int word, bool odd) const {
        const uint32_t codes = nibbles.at[word] >> 8 * odd & 0x000f000fU << 4 * group;
        return bit_cast<uint32_t>(
            __hmul2(bit_cast<__half2>(codes), group ? __high2half2(scales) : __low2half2(scales)));
    }
};

/* For input that has been arranged. */
template <int OCTETS>
HX_DEVICE void multiply_slice(float (&sums)[OCTETS][4], const LaneQuarter<Q4_K> (&quarters)[2],
                              const LaneInput (&input)[OCTETS]) {
    const Q4KRow rows[2] = {Q4KRow(quarters[0].groups), Q4KRow(quarters[1].groups)};
    float products[OCTETS][4] = {}, offsets[OCTETS][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * GROUP / 4; i++) {
        const int word = i / 2, group = i % 2;
        const uint32_t a[4] = {
            rows[0].two_halves(group, word, false), rows[1].two_halves(group, word, false),
            rows[0].two_halves(group, word, true), rows[1].two_halves(group, word, true)};
#pragma unroll
        for (int octet = 0; octet < OCTETS; octet++) {
            const uint2 b = input[octet].at[group][word];
            multiply_add<false>(products[octet], a, b.x, b.y);
        }
    }
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        const uint2 means = input[octet].group_means;
        multiply_add<false>(offsets[octet],
                            {rows[0].mins, rows[1].mins, rows[0].mins, rows[1].mins}, means.x,
                            means.y);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const Q4KRow &row = rows[i / 2];
            sums[octet][i] =
                fmaf(products[octet][i], row.scale_unit, -offsets[octet][i] * row.min_unit);
        }
    }
}

} // namespace hx

#endif
