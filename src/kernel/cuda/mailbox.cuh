/* Messages between the blocks of a kernel that all run at once.
 *
 * A message is one aligned store of 16 bytes, which arrives whole. It carries the number of its
 * launch, so the reader needs neither a flag nor a fence, and nothing has to be cleared. That takes
 * one trip through L2, where a barrier across the grid and a read take three. */
#ifndef HX_KERNEL_CUDA_MAILBOX_CUH
#define HX_KERNEL_CUDA_MAILBOX_CUH

#include "kernel/cuda/ptx.cuh"

namespace hx {

/* It belongs to a queue, and starts as zeros. */
struct Mailbox {
    static constexpr int MESSAGES = 8192;
    static constexpr int MOST_BLOCKS = 1024;

    uint4 messages[MESSAGES];
    /* Each block counts for itself, so every user launches one block for each multiprocessor. */
    uint32_t launches[MOST_BLOCKS];
};

class Mail {
    Mailbox *box;
    uint32_t stamp;

    HX_DEVICE uint4 peek(int index) const {
        uint4 message;
        asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(message.x), "=r"(message.y), "=r"(message.z), "=r"(message.w)
                     : "l"(box->messages + index));
        return message;
    }

  public:
    /* Made after await_inputs(). */
    HX_DEVICE explicit Mail(Mailbox *box)
        : box(box), stamp(__ldcg(box->launches + blockIdx.x) + 1) {}

    HX_DEVICE void post(int index, uint32_t x, uint32_t y = 0, uint32_t z = 0) const {
        asm volatile(
            "st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(box->messages + index),
            "r"(x), "r"(y), "r"(z), "r"(stamp));
    }

    /* The block waits for `count` messages from `first` on, and a thread calls
     * receive(number from 0, message) for each. */
    template <int THREADS, int AT_ONCE, typename Receive>
    HX_DEVICE void collect(int first, int count, Receive receive) const {
#pragma unroll 1
        for (int start = threadIdx.x; start < count; start += AT_ONCE * THREADS) {
            uint4 messages[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                messages[i].w = stamp - (start + i * THREADS < count);
            }
            for (bool missing = true; missing;) {
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++) {
                    if (messages[i].w != stamp) {
                        messages[i] = peek(first + start + i * THREADS);
                    }
                }
                missing = false;
#pragma unroll
                for (const uint4 &message : messages) {
                    missing |= message.w != stamp;
                }
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                if (start + i * THREADS < count) {
                    receive(start + i * THREADS, messages[i]);
                }
            }
        }
    }

    /* Once, after a barrier of the block. */
    HX_DEVICE void close() const {
        if (threadIdx.x == 0) {
            box->launches[blockIdx.x] = stamp;
        }
    }
};

} // namespace hx

#endif
