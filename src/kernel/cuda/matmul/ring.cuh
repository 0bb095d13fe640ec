/* The Hopper tier's tiles: the ring in shared memory by which a producer feeds the consumers.
 *
 * A stage of the ring holds the pairs' input for a step or two. Weights come in slabs, each with
 * the first of its one or two stages, and there are enough slabs that a free stage implies a free
 * slab. Likewise each tile's record comes with its first stage. */
#ifndef HX_KERNEL_CUDA_MATMUL_RING_CUH
#define HX_KERNEL_CUDA_MATMUL_RING_CUH

#include "kernel/cuda/matmul/tiles.cuh"
#include "kernel/cuda/tensor_map.cuh"

namespace hx {

constexpr int WARPGROUP = 4 * WARP;
constexpr int CONSUMER_THREADS = RING_ROWS / 64 * WARPGROUP;
constexpr int RING_THREADS = CONSUMER_THREADS + WARPGROUP;
constexpr int MOST_STAGES = 13;

/* How many pairs the kernels' tiles hold. */
constexpr int NARROW_PAIRS[] = {16, 48};
constexpr int LEAST_WIDE_PAIRS = 64;
constexpr int MOST_RING_PAIRS = 160;
constexpr int RING_PAIR_UNIT = 16;

/* A tile's rows are two sides, of which each lane has one row: the same row of gate and up, or else
 * neighbours, whose results it can store together. */
constexpr int SIDE_ROWS = RING_ROWS / 2;

/* The piece of each row that a slab holds. It keeps its offset from a multiple of 16, its skew. */
struct SlabShape {
    int steps;
    int bytes;
    int most_skew;
    int stride; /* an odd multiple of 16, to spread the rows over the banks */

    __host__ __device__ constexpr SlabShape(int block_values, int block_bytes)
        : steps(block_values == 1 ? 1 : 2), bytes(steps * TILE_DEPTH / block_values * block_bytes),
          most_skew(block_values == 1 || block_bytes % 16 == 0 ? 0
                                                               : 16 - (block_bytes & -block_bytes)),
          stride(((bytes + most_skew + 15) / 16 | 1) * 16) {}
};

/* TMA needs rows that are a multiple of 16 bytes apart, and a file's often are not. So it is told
 * that every 2^fold_bits rows are one, and a side comes as several boxes, which take turns at its
 * rows. */
struct Boxes {
    int fold_bits;
    int side_bits; /* a side has 2^side_bits boxes */
    int slab_row_bytes;
    int row_stride, stride; /* in shared memory */

    __host__ __device__ int rows() const {
        return SIDE_ROWS >> side_bits;
    }
};

struct Ring {
    int stages, slabs;
    int stage_steps, slab_stages;
    int step_bytes, stage_bytes, slab_bytes, record_bytes;
    int stages_at, slabs_at; /* the header and the records come first */
    /* wgmma's, but for the place. As a constant it would cost more instructions. */
    uint64_t stage_descriptor;
    Boxes boxes[HX_MATMUL_MAX_PARTS];
};

/* Where results go: to the output, or as plain products to the kernel that comes after. */
struct Destination {
    char *data;
    int64_t pair_stride, split_stride;
    hx_type type;
    float scale;
    bool accumulate;
    bool in_pairs; /* a lane's two results are aligned neighbours */
};

struct RingJob {
    Tiled tiled;
    Ring ring;
    Destination destination;
    int tiles;
    CUtensorMap maps[HX_MATMUL_MAX_PARTS];
};

/* All that is worked out once for a tile. It has no pairs if there are no more. */
struct alignas(16) TilePlan {
    int count;
    int first_stage, end_stage; /* of a row's; whole slabs, and at least one stage */
    int end_product;            /* stages from here on multiply nothing */

    hx_type type;
    int part, expert;
    int first_row;

    char *results; /* of the first row, for pair 0 */
    float2 scales;
    const float *biases[2];
    int rows;  /* from the tile's first to the end of the matrix */
    int first; /* of its places in the order */
};

/* The start of shared memory. */
struct RingHeader {
    Mbarrier filled[MOST_STAGES];
    Mbarrier emptied[MOST_STAGES];
    Mbarrier unheeded;    /* stands for the stage before a tile's first */
    TilePlan plans[WARP]; /* of the block's next tiles; only the producer reads them */
};

/* What the consumers are told of a tile. Three arrays follow, with an entry for every pair. */
struct TileRecord : TilePlan {
    static constexpr int ARRAYS = 3;
    static constexpr int BATCH = 32; /* entries that are read at a time */

    static __host__ __device__ int entries(const Tiled &job) {
        return (job.tile_pairs + BATCH - 1) & -BATCH;
    }
    HX_DEVICE int *input_rows() {
        return reinterpret_cast<int *>(this + 1);
    }
    HX_DEVICE int *pairs(const Tiled &job) {
        return input_rows() + entries(job);
    }
    HX_DEVICE float *factors(const Tiled &job) {
        return reinterpret_cast<float *>(input_rows() + 2 * entries(job));
    }
};

/* A thread's place in the ring. */
class RingCursor {
    char *shared;
    int stage_index = 0, slab_index = 0, record_index = 0;

    static HX_DEVICE int after(int index, int count) {
        return index + 1 == count ? 0 : index + 1;
    }

  public:
    const Ring &ring;
    int lap = 0; /* its parity */

    HX_DEVICE RingCursor(const Ring &ring, char *shared) : shared(shared), ring(ring) {}

    HX_DEVICE RingHeader &header() const {
        return *reinterpret_cast<RingHeader *>(shared);
    }
    HX_DEVICE char *stage() const {
        return shared + ring.stages_at + stage_index * ring.stage_bytes;
    }
    HX_DEVICE char *slab() const {
        return shared + ring.slabs_at + slab_index * ring.slab_bytes;
    }
    HX_DEVICE TileRecord &record() const {
        return *reinterpret_cast<TileRecord *>(shared + sizeof(RingHeader) +
                                               record_index * ring.record_bytes);
    }
    HX_DEVICE Mbarrier &filled() const {
        return header().filled[stage_index];
    }
    HX_DEVICE Mbarrier &emptied() const {
        return header().emptied[stage_index];
    }

    HX_DEVICE void next_stage() {
        stage_index = after(stage_index, ring.stages);
        lap ^= stage_index == 0;
    }
    HX_DEVICE void next_slab() {
        slab_index = after(slab_index, ring.slabs);
    }
    HX_DEVICE void next_record() {
        record_index = after(record_index, ring.stages + 1);
    }
};

using RingKernel = void (*)(RingJob, uint64_t *);

/* Each of these formats costs a second or two to compile. */
constexpr bool has_narrow_kernels(hx_type type) {
    return type == HX_Q4_0 || type == HX_Q5_0 || type == HX_Q8_0 ||
           (type >= HX_Q2_K && type <= HX_Q6_K) || type == HX_IQ4_XS || type == HX_MXFP4;
}

RingKernel narrow_ring_kernel(hx_type type, int tile_pairs);
RingKernel wide_ring_kernel();

} // namespace hx

#endif
