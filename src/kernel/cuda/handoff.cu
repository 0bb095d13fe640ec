/* The GPU's side of a hand-off: a block for each token, which reads and writes host memory. */
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/ptx.cuh"

namespace hx {
namespace {

constexpr int THREADS = 512;
constexpr int64_t LAUNCH_PATIENCE_NS = 5000000000;

#ifdef HX_BASIC
HX_DEVICE void store_release(int32_t *target, int32_t value) {
    __threadfence_system();
    *static_cast<volatile int32_t *>(target) = value;
}

HX_DEVICE uint64_t load_acquire(const void *source) {
    const uint64_t value = *static_cast<const volatile uint64_t *>(source);
    __threadfence_system();
    return value;
}

HX_DEVICE uint4 read_over_pcie(const uint4 *source) {
    return *source;
}
#else
HX_DEVICE void store_release(int32_t *target, int32_t value) {
    asm volatile("st.release.sys.b32 [%0], %1;" ::"l"(target), "r"(value) : "memory");
}

HX_DEVICE uint64_t load_acquire(const void *source) {
    uint64_t value;
    asm volatile("ld.acquire.sys.b64 %0, [%1];" : "=l"(value) : "l"(source) : "memory");
    return value;
}

/* PCIe is quick only for long requests, so each read asks for all the lines around it. */
HX_DEVICE uint4 read_over_pcie(const uint4 *source) {
    uint4 value;
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "l"(source));
    return value;
}
#endif

/* Also a barrier for the block. */
HX_DEVICE bool picks_absent_expert(const hx_handoff &job) {
    bool absent = false;
    for (int k = threadIdx.x; k < job.top_k; k += THREADS) {
        absent |= job.expert_map[job.expert_ids[blockIdx.x * job.top_k + k]] < 0;
    }
    return __syncthreads_or(absent);
}

/* Calls visit(offset) for this thread's values of the token's row, `Value` at a time. */
template <typename Value, typename Visit>
HX_DEVICE void for_own_values(const hx_handoff &job, Visit visit) {
    constexpr int STEP = sizeof(Value) / sizeof(float);
    for (int column = threadIdx.x * STEP; column < job.hidden_size; column += THREADS * STEP) {
        visit(((int64_t)blockIdx.x * job.hidden_size + column) / STEP);
    }
}

template <typename Value>
__global__ void __launch_bounds__(THREADS)
    post_kernel(const __grid_constant__ hx_handoff job, uint64_t *clock) {
    pdl_wait(job, clock);
    const bool is_needed = picks_absent_expert(job);
    for (int k = threadIdx.x; k < job.top_k; k += THREADS) {
        const int pair = blockIdx.x * job.top_k + k;
        job.buffers.expert_ids[pair] = job.expert_ids[pair];
        if (is_needed) {
            job.buffers.slot_weights[pair] = job.slot_weights[pair];
        }
    }
    if (is_needed) {
        for_own_values<Value>(job, [&](int64_t at) {
            const Value value = reinterpret_cast<const Value *>(job.input)[at];
            reinterpret_cast<Value *>(job.buffers.inputs)[at] = value;
            if (job.kept_input) {
                reinterpret_cast<Value *>(job.kept_input)[at] = value;
            }
        });
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        store_release(job.buffers.posted + blockIdx.x, job.turn);
    }
}

/* A poll crosses PCIe and back, so it takes both fields at once. */
HX_DEVICE void await_answer(const hx_handoff &job) {
    const uint64_t start = nanoseconds();
    for (;;) {
        const uint64_t both = load_acquire(job.buffers.answer);
        const int32_t turn = (int32_t)both;
        if (turn >= job.turn || both >> 32) {
            return;
        }
        const bool is_launching = turn == HX_TURN_NOT_LISTENING;
        const auto waited = (int64_t)(nanoseconds() - start);
        if (waited > job.patience || (is_launching && waited > LAUNCH_PATIENCE_NS)) {
            *static_cast<volatile int32_t *>(&job.buffers.answer->gave_up) =
                is_launching ? HX_GAVE_UP_ON_LAUNCH : HX_GAVE_UP_ON_ANSWER;
            return;
        }
    }
}

/* Gives whether the token has an answer to wait for. */
HX_DEVICE bool await_turn(const hx_handoff &job, uint64_t *clock) {
    pdl_wait(job, clock);
    const bool is_needed = picks_absent_expert(job);
    if (is_needed && threadIdx.x == 0) {
        await_answer(job);
    }
    __syncthreads();
    return is_needed;
}

__global__ void __launch_bounds__(THREADS)
    receive_ids_kernel(const __grid_constant__ hx_handoff job, uint64_t *clock) {
    const bool is_needed = await_turn(job, clock);
    for (int k = threadIdx.x; k < job.top_k; k += THREADS) {
        const int pair = blockIdx.x * job.top_k + k;
        job.fetched_ids[pair] = is_needed ? __ldcv(job.buffers.fetched_ids + pair) : -1;
    }
}

HX_DEVICE float sum(float a, float b) {
    return a + b;
}

HX_DEVICE float4 sum(const float4 &a, const float4 &b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

template <typename Value>
__global__ void __launch_bounds__(THREADS)
    collect_kernel(const __grid_constant__ hx_handoff job, uint64_t *clock) {
    const bool is_needed = await_turn(job, clock);
    for_own_values<Value>(job, [&](int64_t at) {
        Value *output = reinterpret_cast<Value *>(job.output) + at;
        const Value *result = reinterpret_cast<const Value *>(job.buffers.results) + at;
        *output =
            sum(job.output_is_unset ? Value{} : *output, is_needed ? __ldcv(result) : Value{});
    });
}

__global__ void __launch_bounds__(THREADS)
    fetch_kernel(const __grid_constant__ hx_fetch job, uint64_t *clock) {
    pdl_wait(job, clock);
    const int64_t first = blockIdx.x * THREADS + threadIdx.x;
    for (int pair = 0, slot = 0; pair < job.pairs; pair++) {
        const int expert = slot < job.room ? job.expert_ids[pair] : -1;
        if (first == 0) {
            job.slots[pair] = expert < 0 ? -1 : slot;
        }
        for (int part = 0; expert >= 0 && part < job.parts; part++) {
            if (job.bytes[part] == sizeof(float) && first == 0) {
                static_cast<float *>(job.targets[part])[slot] =
                    static_cast<const float *>(job.sources[part])[expert];
            }
            const int64_t count = job.bytes[part] / sizeof(uint4);
            const uint4 *source = static_cast<const uint4 *>(job.sources[part]) + expert * count;
            uint4 *target = static_cast<uint4 *>(job.targets[part]) + slot * count;
            for (int64_t i = first; i < count; i += gridDim.x * THREADS) {
                target[i] = read_over_pcie(source + i);
            }
        }
        slot += expert >= 0;
    }
}

} // namespace

hx_status fetch_experts(hx_queue *queue, const hx_fetch *fetch) {
    constexpr int BLOCKS = 32; /* with 256 KiB on its way, PCIe never idles */
    return launch(queue, fetch_kernel, {BLOCKS, THREADS}, *fetch);
}

hx_status post_handoff(hx_queue *queue, const hx_handoff *handoff) {
    return launch(queue, handoff->hidden_size % 4 ? post_kernel<float> : post_kernel<float4>,
                  {handoff->tokens, THREADS}, *handoff);
}

hx_status receive_fetch_ids(hx_queue *queue, const hx_handoff *handoff) {
    return launch(queue, receive_ids_kernel, {handoff->tokens, THREADS}, *handoff);
}

hx_status collect_handoff(hx_queue *queue, const hx_handoff *handoff) {
    return launch(queue, handoff->hidden_size % 4 ? collect_kernel<float> : collect_kernel<float4>,
                  {handoff->tokens, THREADS}, *handoff);
}

} // namespace hx
