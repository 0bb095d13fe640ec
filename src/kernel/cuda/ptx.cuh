/* Wrappers of the PTX instructions that CUDA C++ has no intrinsics for. The basic tier has plain
 * C++ in place of those that its kernels use. */
#ifndef HX_KERNEL_CUDA_PTX_CUH
#define HX_KERNEL_CUDA_PTX_CUH

#include "kernel/cuda/runtime.cuh"

#ifdef HX_BASIC
#include "kernel/cuda/basic/plain.cuh"
#else
#include <cuda_bf16.h>

/* st.async, by which the blocks of a cluster send each other data, came with nvcc 12.1. */
#define HX_HAS_ST_ASYNC (__CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ >= 1)

namespace hx {

/* ---- Programmatic dependent launch (PDL) ---------------------------------------------------- */

/* The next kernel launches once a thread of every block has called this. */
HX_DEVICE void launch_next() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* The PDL wait: waits until the kernels ahead have ended, then lets the next one launch. So when a
 * kernel starts, only the one just ahead can still be running, with any that it overlaps, and
 * before this it may touch only what those don't. Every block calls it, even one with no work,
 * since the next kernel's wait covers the earlier ones only through ours. */
template <typename Argument>
HX_DEVICE void pdl_wait([[maybe_unused]] const Argument &argument, uint64_t *clock) {
#if __CUDA_ARCH__ >= 900
    /* The first read of each line of the argument misses the constant cache; better now. */
    uint32_t touched = 0;
#pragma unroll
    for (int word = 0; word < min((int)sizeof argument, 768) / 4; word += 16) {
        touched |= reinterpret_cast<const uint32_t *>(&argument)[word];
    }
    if (touched == 0x9e3779b9U) {
        __nanosleep(0);
    }
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    launch_next();
    record_time(clock);
}

/* Compiler barrier: compute these before the PDL wait, and not at their first use. */
HX_DEVICE void compute_now(int &value) {
    asm volatile("" : "+r"(value));
}

template <typename T>
HX_DEVICE void compute_now(T *&pointer) {
    asm volatile("" : "+l"(pointer));
    __builtin_assume(__isGlobal(pointer));
}

template <typename First, typename... Rest>
HX_DEVICE void compute_now(First &first, Rest &...rest) {
    compute_now(first);
    (compute_now(rest), ...);
}

/* Safe before pdl_wait(), since L2 is coherent. */
HX_DEVICE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* L2's evict-first policy. Weights pass through once, and would otherwise push
 * out the activations and the code. */
HX_DEVICE uint64_t evict_first() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

/* A warp's TMA prefetch of weights. L2 is coherent, so this is safe before the PDL wait. */
HX_DEVICE void prefetch_by_warp(const void *start, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0 && bytes >= 16) {
        const uintptr_t aligned = reinterpret_cast<uintptr_t>(start) & ~(uintptr_t)15;
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(aligned),
                     "r"(bytes & ~15), "l"(evict_first()));
    }
#else
    (void)start, (void)bytes; /* without an early start, there is no time to gain */
#endif
}

/* ---- Asynchronous copies to shared memory (cp.async) ---------------------------------------- */

HX_DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* Fills 16 aligned bytes: the first `bytes` from the source, the rest with zeros. All 16 of the
 * source must exist. */
HX_DEVICE void copy_async(void *target, const void *source, int bytes = 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(bytes)
                 : "memory");
}

/* The word becomes 0 unless it is `wanted`. */
HX_DEVICE void copy_word_async(void *target, const void *source, bool wanted) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target)),
                 "l"(source), "r"(4 * wanted)
                 : "memory");
}

/* Starts copying 4, 8 or 16 aligned bytes to shared memory. Unless `wanted`, they become zeros, and
 * the source is not read. */
template <int BYTES, bool EVICT_FIRST = false>
HX_DEVICE void copy_or_clear(void *target, const void *source, bool wanted) {
#define HX_COPY(level, hint, policy)                                                               \
    asm volatile("{ .reg .pred skip; setp.eq.s32 skip, %2, 0;"                                     \
                 "cp.async." level ".shared.global" hint " [%0], [%1], %3, skip" policy            \
                 "; }" ::"r"(shared_address(target)),                                              \
                 "l"(source), "r"((int)wanted), "n"(BYTES), "l"(EVICT_FIRST ? evict_first() : 0)   \
                 : "memory")
    if constexpr (BYTES < 16) {
        HX_COPY("ca", "", "");
    } else if constexpr (EVICT_FIRST) {
        HX_COPY("cg", ".L2::cache_hint", ", %4");
    } else {
        HX_COPY("cg", "", "");
    }
#undef HX_COPY
}

/* Waits for this thread's copies. Others see them after a barrier. */
HX_DEVICE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Commits a group of this thread's copies. */
HX_DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all but the latest PENDING groups. */
template <int PENDING>
HX_DEVICE void await_older_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Orders this thread's writes to shared memory before what TMA and wgmma do with it after the next
 * barrier. */
HX_DEVICE void fence_async_proxy() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* ---- Tensor cores --------------------------------------------------------------------------- */

/* The 128-byte swizzle: where a row's 16-byte chunk lies in an operand tile of ROWS rows. A tile is
 * cut into panels 128 bytes wide, and chunks are XORed with their row, which keeps every access
 * free of bank conflicts and is the layout that Hopper's tensor cores read. */
template <int ROWS>
HX_DEVICE int swizzled(int row, int chunk) {
    return (chunk >> 3) * ROWS * 128 + row * 128 + ((chunk ^ row) & 7) * 16;
}

/* ldmatrix: loads four 8x8 matrices of 16-bit values; lane i names row i % 8 of matrix i / 8. */
HX_DEVICE void load_matrices(uint32_t (&to)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

HX_DEVICE void load_matrices_transposed(uint32_t (&to)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

#define HX_MMA(type)                                                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                           \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/* c[16x8] += a[16x16] * b[16x8], in F16 or BF16. Lane 4g + q holds columns 2q and 2q + 1 of c's
 * rows g (c[0], c[1]) and g + 8 (c[2], c[3]). */
template <bool BFLOAT>
HX_DEVICE void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (BFLOAT) {
        HX_MMA("bf16");
    } else {
        HX_MMA("f16");
    }
}

#undef HX_MMA

/* ---- Arithmetic ----------------------------------------------------------------------------- */

template <bool BFLOAT>
HX_DEVICE uint32_t pack_pair(float low, float high) {
    return BFLOAT ? bit_cast<uint32_t>(__floats2bfloat162_rn(low, high))
                  : bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

/* sum + the dot product of four unsigned and four signed bytes. */
HX_DEVICE int dot_bytes(uint32_t unsigned_bytes, uint32_t signed_bytes, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
    return sum;
}

/* Each of the selector's four low nibbles picks a byte of the two words, or with its top bit, that
 * byte's sign. */
HX_DEVICE uint32_t permute_with_signs(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

/* The same where those top bits are 0. Unlike __byte_perm, it costs no instruction to clear them.
 */
HX_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    return permute_with_signs(low, high, selector);
}

HX_DEVICE float max_or_nan(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

HX_DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

HX_DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

} // namespace hx

#endif /* HX_BASIC */
#endif
