/* The bias by distance, in the decode kernel. */
#ifndef HX_KERNEL_CUDA_ATTENTION_DECODE_BIAS_CUH
#define HX_KERNEL_CUDA_ATTENTION_DECODE_BIAS_CUH

#include "kernel/cuda/attention/attention.cuh"

namespace hx {

/* Without BIASED, it costs no instruction. */
template <bool BIASED>
class DecodeBias {
    uint2 weights; /* of this lane's head */
    int position;  /* of the query */

  public:
    HX_DEVICE DecodeBias(const Attention &job, int query, int head, int position)
        : weights(BIASED ? bias_weights(job, query, head) : uint2{}), position(position) {}

    /* Adds to the products of the 16 keys from `first_key` on with the eight heads. */
    HX_DEVICE void add(const Attention &job, int first_key, float (&products)[4]) const {
        if constexpr (BIASED) {
            const int distance = position - first_key - lane_id() / 4;
            const uint2 early = bias_profile(job, distance), late = bias_profile(job, distance - 8);
            multiply_add<false>(products, {early.x, late.x, early.y, late.y}, weights.x, weights.y);
        }
    }

    /* What a head's product with the query's own key gains. */
    static HX_DEVICE float of_own_key(const Attention &job, int query, int head) {
        const int i = lane_id() % HX_BIAS_RANK;
        return sum_lanes(hx_bias_weights(&job.bias, query, head)[i] * job.bias.profiles[i],
                         HX_BIAS_RANK);
    }
};

} // namespace hx

#endif
