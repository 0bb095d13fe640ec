/* What the host works out for the matvec kernel. */
#ifndef HX_KERNEL_CUDA_MATMUL_MATVEC_CUH
#define HX_KERNEL_CUDA_MATMUL_MATVEC_CUH

#include "kernel/cuda/matmul/matmul.cuh"
#include "kernel/cuda/matmul/matvec_input.cuh"

namespace hx {

constexpr int MATVEC_WARPS = 16; /* the most in a block */

struct Matvec {
    hx_matmul_args args;
    int row_bytes[HX_MATMUL_MAX_PARTS];
    int first_run[HX_MATMUL_MAX_PARTS]; /* of each part that stands alone in the output */
    int gated;                          /* 1 with an activation, else 0 */
    int pairs;                          /* that one output sums */
    bool affine;                        /* some part has a scale or a bias */
    bool overlaps;                      /* it overlaps the operation ahead, as in hx_matmul_plan */
    int early_blocks;                   /* so many start their copies before the PDL wait */
    const float *output_gates;          /* as in hx_matmul_plan */
    Divisor output_rows;
    Divisor pairs_per_input;

    int lane_bits;  /* 2^lane_bits lanes share a row */
    int lane_shift; /* where those bits start in a lane's number */
    int row_shift;  /* and where the others do */
    Divisor strips; /* of each source */
    int strip_bytes;
    bool tma; /* TMA moves the strips */

    int inputs;      /* rows that a block reads */
    Divisor eighths; /* of a row */
    float inverse_columns;

    /* Offsets in shared memory, after the strips; 0 for a form of the input that no part needs. */
    int groups_at, floats_at, squares_at, barriers_at, results_at;
    CodebookCopy codebooks;

    __host__ __device__ int sources() const {
        return pairs << gated;
    }
    __host__ __device__ int strip_rows() const {
        return WARP >> lane_bits;
    }
    HX_DEVICE int row_in_strip() const {
        return lane_id() >> row_shift & (strip_rows() - 1);
    }
    HX_DEVICE int lane_in_row() const {
        return lane_id() >> lane_shift & ((1 << lane_bits) - 1);
    }
    __host__ __device__ int run_length() const {
        return strips.value * strip_rows();
    }
    __host__ __device__ int groups_bytes() const {
        return input_group_offset(eighths.value / 4);
    }
};

hx_status run_matvec(hx_queue *queue, const PlannedMatmul &planned);

} // namespace hx

#endif
