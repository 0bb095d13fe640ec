/* Reading and writing F32, F16 or BF16 values whose type is known only at run time. */
#ifndef HX_KERNEL_CUDA_VALUES_CUH
#define HX_KERNEL_CUDA_VALUES_CUH

#include "kernel/cuda/ptx.cuh"
#include "kernel/shapes.h"

namespace hx {

/* Calls `visit` with the type as a constant, which takes the tests of it out of a loop. */
template <typename Visit>
HX_DEVICE void with_float_type(hx_type type, Visit visit) {
    type == HX_F32 ? visit(HX_F32) : type == HX_F16 ? visit(HX_F16) : visit(HX_BF16);
}

HX_DEVICE float load_value(const void *row, hx_type type, int index) {
    if (type == HX_F32) {
        return static_cast<const float *>(row)[index];
    }
    const uint16_t bits = static_cast<const uint16_t *>(row)[index];
    return type == HX_F16 ? unpack_pair<false>(bits).x : unpack_pair<true>(bits).x;
}

HX_DEVICE void store_value(void *row, hx_type type, int index, float value) {
    if (type == HX_F32) {
        static_cast<float *>(row)[index] = value;
    } else {
        static_cast<uint16_t *>(row)[index] =
            type == HX_F16 ? pack_pair<false>(value, 0) : pack_pair<true>(value, 0);
    }
}

/* Four neighbouring values, the unit of one wide access. */
struct alignas(16) Quad {
    float at[4];
};

HX_DEVICE bool holds_aligned_quads(const void *row, hx_type type) {
    return reinterpret_cast<uintptr_t>(row) % (type == HX_F32 ? 16 : 8) == 0;
}

template <bool BFLOAT>
HX_DEVICE Quad unpack_quad(uint2 pairs) {
    const float2 low = unpack_pair<BFLOAT>(pairs.x);
    const float2 high = unpack_pair<BFLOAT>(pairs.y);
    return {low.x, low.y, high.x, high.y};
}

template <bool BFLOAT>
HX_DEVICE uint2 pack_quad(const Quad &quad) {
    return {pack_pair<BFLOAT>(quad.at[0], quad.at[1]), pack_pair<BFLOAT>(quad.at[2], quad.at[3])};
}

HX_DEVICE Quad load_aligned_quad(const void *row, hx_type type, int first) {
    if (type == HX_F32) {
        return bit_cast<Quad>(static_cast<const float4 *>(row)[first >> 2]);
    }
    const uint2 pairs = static_cast<const uint2 *>(row)[first >> 2];
    return type == HX_F16 ? unpack_quad<false>(pairs) : unpack_quad<true>(pairs);
}

/* Several, `step` values apart. With no branch between them, the loads are in flight together. */
template <int COUNT>
HX_DEVICE void load_aligned_quads(Quad (&quads)[COUNT], const void *row, hx_type type, int first,
                                  int step) {
    with_float_type(type, [&](hx_type known_type) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            quads[i] = load_aligned_quad(row, known_type, first + i * step);
        }
    });
}

/* Values `first` (a multiple of 4) onward, of a row of any alignment. Those at `end` or past it
 * read as 0. */
HX_DEVICE Quad load_quad(const void *row, hx_type type, int first, int end) {
    if (first + 4 <= end && holds_aligned_quads(row, type)) {
        return load_aligned_quad(row, type, first);
    }
    Quad quad = {};
#pragma unroll 1
    for (int i = first + 3; i >= first; i--) {
        quad = {i < end ? load_value(row, type, i) : 0, quad.at[0], quad.at[1], quad.at[2]};
    }
    return quad;
}

HX_DEVICE void store_quad(void *row, hx_type type, int first, int end, Quad quad) {
    if (first + 4 > end || !holds_aligned_quads(row, type)) {
#pragma unroll 1
        for (int i = first; i < min(first + 4, end); i++) {
            store_value(row, type, i, quad.at[0]);
            quad = {quad.at[1], quad.at[2], quad.at[3], 0};
        }
    } else if (type == HX_F32) {
        static_cast<float4 *>(row)[first >> 2] = bit_cast<float4>(quad);
    } else {
        static_cast<uint2 *>(row)[first >> 2] =
            type == HX_F16 ? pack_quad<false>(quad) : pack_quad<true>(quad);
    }
}

HX_DEVICE Quad operator+(const Quad &a, const Quad &b) {
    return {a.at[0] + b.at[0], a.at[1] + b.at[1], a.at[2] + b.at[2], a.at[3] + b.at[3]};
}

HX_DEVICE Quad operator*(const Quad &a, const Quad &b) {
    return {a.at[0] * b.at[0], a.at[1] * b.at[1], a.at[2] * b.at[2], a.at[3] * b.at[3]};
}

HX_DEVICE Quad operator*(const Quad &a, float b) {
    return a * Quad{b, b, b, b};
}

HX_DEVICE float dot(const Quad &a, const Quad &b, float sum = 0) {
    return sum + a.at[0] * b.at[0] + a.at[1] * b.at[1] + a.at[2] * b.at[2] + a.at[3] * b.at[3];
}

template <int LANES>
HX_DEVICE Quad sum_rows(const Quad &a) {
    return {sum_rows<LANES>(a.at[0]), sum_rows<LANES>(a.at[1]), sum_rows<LANES>(a.at[2]),
            sum_rows<LANES>(a.at[3])};
}

HX_DEVICE float largest_magnitude(const Quad &a) {
    return fmaxf(fmaxf(fabsf(a.at[0]), fabsf(a.at[1])), fmaxf(fabsf(a.at[2]), fabsf(a.at[3])));
}

/* cap * tanh(x / cap), in far less code than tanhf. Near 0, a series keeps the digits that the form
 * with the exponential would cancel. */
HX_DEVICE float capped(float x, float cap) {
    const float y = x * (1 / cap), square = y * y;
    return square < 0x1p-6F ? fmaf(x * square, fmaf(square, 2 / 15.0F, -1 / 3.0F), x)
                            : cap - __fdividef(2 * cap, 1 + fast_exp2(2 * LOG2_E * y));
}

/* Every activation has a sigmoid in it, GELU because (1 + tanh(y)) / 2 = sigmoid(2 y). */
HX_DEVICE float activate(hx_activation activation, float gate, float up) {
    float drive = gate;
    if (activation == HX_ACTIVATION_GELU) {
        drive = 1.5957691216F * (gate + 0.044715F * gate * gate * gate);
    } else if (activation == HX_ACTIVATION_CLAMPED_SILU) {
        gate = gate > HX_CLAMPED_LIMIT ? HX_CLAMPED_LIMIT : gate; /* lets NaN through */
        drive = HX_CLAMPED_SLOPE * gate;
        up = 1 + (fabsf(up) > HX_CLAMPED_LIMIT ? copysignf(HX_CLAMPED_LIMIT, up) : up);
    } else if (activation == HX_ACTIVATION_SIGMOID) {
        gate = 1;
    } else if (activation == HX_ACTIVATION_CAPPED_SILU) {
        gate = capped(gate, HX_GATE_CAP);
        up = capped(up, HX_UP_CAP);
    }
    return __fdividef(gate, 1 + fast_exp2(-LOG2_E * drive)) * up;
}

HX_DEVICE Quad activate(hx_activation activation, const Quad &gate, const Quad &up) {
    const auto one = [&](int i) { return activate(activation, gate.at[i], up.at[i]); };
    return {one(0), one(1), one(2), one(3)};
}

/* What RMSNorm multiplies a row by, besides its weights. */
HX_DEVICE float norm_factor(const hx_norm &norm, float sum_of_squares, int length) {
    return norm.weight ? rsqrtf(sum_of_squares / (float)length + norm.epsilon) : 1;
}

HX_DEVICE Quad apply_norm_weights(const hx_norm &norm, const Quad &values, int first, int end) {
    return norm.weight ? values * load_quad(norm.weight, HX_F32, first, end) : values;
}

} // namespace hx

#endif
