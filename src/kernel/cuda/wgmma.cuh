/* Hopper's warpgroup matrix instructions: four warps multiply 64 rows, asynchronously, reading B
 * straight from shared memory. A warp's 16 rows of A and of the sums are laid out as for mma.sync.
 */
#ifndef HX_KERNEL_CUDA_WGMMA_CUH
#define HX_KERNEL_CUDA_WGMMA_CUH

#include "kernel/cuda/ptx.cuh"

namespace hx::wgmma {

/* The half of a descriptor that says where a swizzled() tile lies, which is aligned to 1024 bytes.
 * Adding n to it moves the start by 16n bytes. Only a transposed operand crosses panels. */
HX_DEVICE uint32_t place_of(const void *start, int panel_bytes = 16) {
    return (uint32_t)(panel_bytes / 16) << 16 | (shared_address(start) & 0x3ffff) / 16;
}

/* The other half. `octet_bytes` lie between each eight rows and the next. */
__host__ __device__ constexpr uint64_t layout_of(int octet_bytes = 1024) {
    constexpr uint64_t SWIZZLE_128 = 1ULL << 62;
    return SWIZZLE_128 | (uint64_t)(octet_bytes / 16) << 32;
}

HX_DEVICE uint64_t describe(const void *start, int panel_bytes = 16) {
    return layout_of() | place_of(start, panel_bytes);
}

/* Comes between writing registers and the products that read them. */
HX_DEVICE void begin() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

HX_DEVICE void commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most PENDING of the latest commits are unfinished. */
template <int PENDING>
HX_DEVICE void await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Compiler barrier: stops the compiler from moving a use of the sums across a begin() or an
 * await(). */
HX_DEVICE void pin(float &sum) {
    asm volatile("" : "+f"(sum)::"memory");
}

template <typename T, int COUNT>
HX_DEVICE void pin(T (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        pin(sums[i]);
    }
}

#define HX_TILE(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define HX_SUMS_16 HX_TILE(0), HX_TILE(1)
#define HX_SUMS_32 HX_SUMS_16, HX_TILE(2), HX_TILE(3)
#define HX_SUMS_48 HX_SUMS_32, HX_TILE(4), HX_TILE(5)
#define HX_SUMS_64 HX_SUMS_48, HX_TILE(6), HX_TILE(7)
#define HX_SUMS_80 HX_SUMS_64, HX_TILE(8), HX_TILE(9)
#define HX_SUMS_96 HX_SUMS_80, HX_TILE(10), HX_TILE(11)
#define HX_SUMS_112 HX_SUMS_96, HX_TILE(12), HX_TILE(13)
#define HX_SUMS_128 HX_SUMS_112, HX_TILE(14), HX_TILE(15)
#define HX_SUMS_144 HX_SUMS_128, HX_TILE(16), HX_TILE(17)
#define HX_SUMS_160 HX_SUMS_144, HX_TILE(18), HX_TILE(19)
#define HX_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define HX_NAMES_32 HX_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define HX_NAMES_48 HX_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define HX_NAMES_64 HX_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define HX_NAMES_80 HX_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define HX_NAMES_96 HX_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define HX_NAMES_112 HX_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define HX_NAMES_128 HX_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define HX_NAMES_144 HX_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define HX_NAMES_160 HX_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"

/* The numbers are those of the operands that follow the sums. */
#define HX_WGMMA(width, a0, a1, a2, a3, b0, transposed)                                            \
    if constexpr (WIDTH == width) {                                                                \
        asm volatile(                                                                              \
            "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 {" HX_NAMES_##width        \
            "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b0 ", 1, 1, 1, %" #transposed ";"    \
            : HX_SUMS_##width                                                                      \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSED));           \
    }

/* c[64 x WIDTH] += a[64 x 16] * b, in F16. b is stored as [WIDTH, 16],
 * or as [16, WIDTH] if TRANSPOSED. */
template <int WIDTH, bool TRANSPOSED = false, int TILES>
HX_DEVICE void multiply(float (&c)[TILES][4], const uint32_t (&a)[4], uint64_t b) {
    static_assert(WIDTH % 16 == 0 && WIDTH <= 160 && WIDTH <= 8 * TILES);
    HX_WGMMA(16, 8, 9, 10, 11, 12, 13)
    HX_WGMMA(32, 16, 17, 18, 19, 20, 21)
    HX_WGMMA(48, 24, 25, 26, 27, 28, 29)
    HX_WGMMA(64, 32, 33, 34, 35, 36, 37)
    HX_WGMMA(80, 40, 41, 42, 43, 44, 45)
    HX_WGMMA(96, 48, 49, 50, 51, 52, 53)
    HX_WGMMA(112, 56, 57, 58, 59, 60, 61)
    HX_WGMMA(128, 64, 65, 66, 67, 68, 69)
    HX_WGMMA(144, 72, 73, 74, 75, 76, 77)
    HX_WGMMA(160, 80, 81, 82, 83, 84, 85)
}

/* The same, 64 or 128 wide, with a in shared memory too. Without ADD they replace c. */
template <bool ADD>
HX_DEVICE void multiply_shared(float (&c)[8][4], uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" HX_NAMES_64
                 "}, %32, %33, %34, 1, 1, 0, 0;"
                 : HX_SUMS_64
                 : "l"(a), "l"(b), "n"((int)ADD));
}

template <bool ADD>
HX_DEVICE void multiply_shared(float (&c)[16][4], uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" HX_NAMES_128
                 "}, %64, %65, %66, 1, 1, 0, 0;"
                 : HX_SUMS_128
                 : "l"(a), "l"(b), "n"((int)ADD));
}

} // namespace hx::wgmma

#endif
