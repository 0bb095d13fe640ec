/* How a block's results leave: through a table in shared memory, where the states of warps that
 * divided the keys meet, and from which rows are written in whole lines. */
#ifndef HX_KERNEL_CUDA_ATTENTION_OUTPUT_CUH
#define HX_KERNEL_CUDA_ATTENTION_OUTPUT_CUH

#include "kernel/cuda/attention_tiles.cuh"

namespace hx {

template <typename Shape>
struct AttentionTable {
    static constexpr int STATES = Shape::KEY_WARPS;
    static constexpr int WRITERS = 16; /* threads that share a row */

    alignas(16) float values[STATES][Shape::ROWS][Shape::VALUE_SIZE + 8];
    float2 softmax[STATES][Shape::ROWS]; /* the top score, in base 2, and the sum of weights */

    /* Gives a row's log-sum-exp, and what each state's values count for. */
    HX_DEVICE float weigh_states(int row, float sink, float (&factors)[STATES]) const {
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
        const float inverse = sum == 0 ? 0 : __fdividef(1, sum);
#pragma unroll
        for (int i = 0; i < STATES; i++) {
            factors[i] *= inverse;
        }
        return (top + __log2f(sum)) * LN_2;
    }

    HX_DEVICE void write(const Attention &job, const AttentionBlock &block) const {
        const hx_attention_args &args = job.args;
        const int rows = min(block.rows - block.first_row, Shape::ROWS);
        const int size = (int)args.value_size;
        const bool partial = job.splits.value > 1;
        float *log_sum_exps = partial ? job.part_log_sum_exp : args.log_sum_exp;
        for (int row = threadIdx.x / WRITERS; row < rows; row += ATTENTION_THREADS / WRITERS) {
            const QueryRow place(job, block, row);
            const float sink =
                args.sinks && block.split == 0 ? args.sinks[place.head] * LOG2_E : -INFINITY;
            float factors[STATES];
            const float log_sum_exp = weigh_states(row, sink, factors);
            const int64_t index =
                (block.split * args.total_queries + block.first_query + place.query) * args.heads +
                place.head;
            if (log_sum_exps && threadIdx.x % WRITERS == 0) {
                log_sum_exps[index] = log_sum_exp;
            }
            void *target = partial ? static_cast<void *>(job.part_outputs + index * size)
                                   : place.in(args.output, block);
            for (int first = 4 * (threadIdx.x % WRITERS); first < size; first += 4 * WRITERS) {
                Quad sum = {};
#pragma unroll
                for (int i = 0; i < STATES; i++) {
                    sum = sum + load_aligned_quad(values[i][row], HX_F32, first) * factors[i];
                }
                store_quad(target, partial ? HX_F32 : args.output.type, first, size, sum);
            }
        }
    }
};

} // namespace hx

#endif
