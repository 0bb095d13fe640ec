/* Hopper's warpgroup matrix instructions: four warps multiply 64 rows, asynchronously, reading B
 * straight from shared memory. A warp's 16 rows of A and of the sums are laid out as for mma.sync.
 */
#ifndef HX_KERNEL_CUDA_WGMMA_CUH
#define HX_KERNEL_CUDA_WGMMA_CUH

#include "kernel/cuda/ptx.cuh"

namespace hx::wgmma {

/* Describes a swizzled() tile that is aligned to 1024 bytes. Adding n to the result moves its start
 * by 16n bytes. Only a transposed operand crosses panels. */
HX_DEVICE uint64_t describe(const void *start, int panel_bytes = 16) {
    constexpr uint64_t SWIZZLE_128 = 1ULL << 62;
    constexpr uint64_t EIGHT_ROWS = (1024ULL / 16) << 32;
    return SWIZZLE_128 | EIGHT_ROWS | (uint32_t)(panel_bytes / 16) << 16 |
           (shared_address(start) & 0x3ffff) / 16;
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
#define HX_FOUR_TILES(n) HX_TILE(n), HX_TILE(n + 1), HX_TILE(n + 2), HX_TILE(n + 3)
#define HX_SUMS_64 HX_FOUR_TILES(0), HX_FOUR_TILES(4)
#define HX_SUMS_128 HX_SUMS_64, HX_FOUR_TILES(8), HX_FOUR_TILES(12)
#define HX_NAMES_64                                                                                \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "   \
    "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define HX_NAMES_128                                                                               \
    HX_NAMES_64                                                                                    \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
    "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define HX_WGMMA(width, operands)                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 {" HX_NAMES_##width   \
                 "}, " operands ";"                                                                \
                 : HX_SUMS_##width                                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSED))

/* c[64 x WIDTH] += a[64 x 16] * b, in F16. b is stored as [WIDTH, 16], or
 * as [16, WIDTH] if TRANSPOSED. */
template <int WIDTH, bool TRANSPOSED = false, int TILES>
HX_DEVICE void multiply(float (&c)[TILES][4], const uint32_t (&a)[4], uint64_t b) {
    static_assert((WIDTH == 64 || WIDTH == 128) && WIDTH <= 8 * TILES);
    if constexpr (WIDTH == 64) {
        HX_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37");
    } else {
        HX_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69");
    }
}

/* The same, 128 wide, with a in shared memory too. Without ADD it replaces c. */
template <bool ADD>
HX_DEVICE void multiply_shared(float (&c)[16][4], uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" HX_NAMES_128
                 "}, %64, %65, %66, 1, 1, 0, 0;"
                 : HX_SUMS_128
                 : "l"(a), "l"(b), "n"((int)ADD));
}

#undef HX_WGMMA
#undef HX_NAMES_128
#undef HX_NAMES_64
#undef HX_SUMS_128
#undef HX_SUMS_64
#undef HX_FOUR_TILES
#undef HX_TILE

} // namespace hx::wgmma

#endif
