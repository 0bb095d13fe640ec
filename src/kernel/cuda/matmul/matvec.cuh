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

    StripLanes lanes;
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
    __host__ __device__ int run_length() const {
        return strips.value * lanes.rows();
    }
    __host__ __device__ int groups_bytes() const {
        return input_group_offset(eighths.value / 4);
    }
};

/* Of one expert, with all its parts. */
inline int64_t weight_bytes(const hx_matmul_args &args) {
    int64_t bytes = 0;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        bytes += args.weights[part].rows * hx_type_bytes(args.weights[part].type, args.columns);
    }
    return bytes;
}

hx_status run_matvec(hx_queue *queue, const PlannedMatmul &planned);

} // namespace hx

#endif
