/* How a block's results leave: through a table in shared memory, where the states of warps that
 * divided the keys meet, and from which rows are written in whole lines. */
#ifndef HX_KERNEL_CUDA_ATTENTION_OUTPUT_CUH
#define HX_KERNEL_CUDA_ATTENTION_OUTPUT_CUH

#include "kernel/cuda/attention/tiles.cuh"

namespace hx {

template <typename Shape>
struct AttentionTable {
    static constexpr int STATES = Shape::KEY_WARPS;
    static constexpr int WRITERS = 16; /* threads that share a row */

    alignas(16) float values[STATES][Shape::ROWS][Shape::VALUE_SIZE + 8];
    float2 softmax[STATES][Shape::ROWS]; /* the top score, in base 2, and the sum of weights */

    /* Gives a row's top score and sum of weights, and what each state's values count for. */
    HX_DEVICE float2 weigh_states(int row, float sink, float (&factors)[STATES]) const {
        float top = sink;
#pragma unroll
        for (int i = 0; i < STATES; i++) {
            top = fmaxf(top, softmax[i][row].x);
        }
        const float base = softmax_base(top);
        float sum = fast_exp2(sink - base);
#pragma unroll
        for (int i = 0; i < STATES; i++) {
            factors[i] = fast_exp2(softmax[i][row].x - base);
            sum += factors[i] * softmax[i][row].y;
        }
        const float inverse = mean_factor(sum);
#pragma unroll
        for (int i = 0; i < STATES; i++) {
            factors[i] *= inverse;
        }
        return {top, sum};
    }

    HX_DEVICE void write(const Attention &job, const AttentionBlock &block) const {
        const hx_attention_args &args = job.args;
        const int rows = min(block.rows - block.first_row, Shape::ROWS);
        const int size = (int)args.value_size;
        for (int row = threadIdx.x / WRITERS; row < rows; row += ATTENTION_THREADS / WRITERS) {
            const QueryRow place(job, block, row);
            const ResultRow result = place.result(job, block);
            float factors[STATES];
            const float2 total = weigh_states(row, place.sink<Shape>(job, block), factors);
            if (threadIdx.x % WRITERS == 0) {
                result.set_log_sum_exp(total.x, total.y);
            }
            for (int first = 4 * (threadIdx.x % WRITERS); first < size; first += 4 * WRITERS) {
                Quad sum = {};
#pragma unroll
                for (int i = 0; i < STATES; i++) {
                    sum = sum + load_aligned_quad(values[i][row], HX_F32, first) * factors[i];
                }
                store_quad(result.values, result.type, first, size, sum);
            }
        }
    }
};

} // namespace hx

#endif
