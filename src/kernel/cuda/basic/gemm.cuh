/* The basic tier's grouped GEMM, for many pairs: the description that its kernels share. */
#ifndef HX_KERNEL_CUDA_BASIC_GEMM_CUH
#define HX_KERNEL_CUDA_BASIC_GEMM_CUH

#include "kernel/cuda/matmul/matmul.cuh"
#include "kernel/cuda/matmul/matvec_input.cuh"

namespace hx {

/* A tile has two halves of so many rows: the same ones of gate and up, or else neighbours. */
constexpr int HALF_ROWS = 64;
constexpr int FEW_PAIRS = 16, MANY_PAIRS = 64; /* in a tile */

struct Gemm {
    hx_matmul_args args;
    int pairs;
    int width; /* of a pair's results */
    bool gated;
    Divisor pairs_per_input;

    int tile_pairs;
    int pair_tiles;
    /* As hx_group_slots makes them. Without, a tile's pairs are neighbours. */
    int32_t *order, *tile_experts, *order_length;

    Divisor row_tiles;
    int first_tile[HX_MATMUL_MAX_PARTS];
    int row_bytes[HX_MATMUL_MAX_PARTS];
    int block_bytes[HX_MATMUL_MAX_PARTS];

    InputGroup *groups; /* the input in 8 bits, if some weights have integer codes */
    float *factors;     /* that complete each input row's norm */
    float *results;     /* [pairs, width], if pairs are summed */
};

/* Such weights meet the input in 8 bits, and the others in float32. */
__host__ __device__ inline bool has_integer_codes(hx_type type) {
    return !hx_type_is_float(type) && type != HX_F8_E4M3;
}

HX_DEVICE void write_output(const hx_matmul_args &args, int row, int column, float result) {
    char *output = hx_matrix_row(&args.output, row);
    const float earlier = args.accumulate ? load_value(output, args.output.type, column) : 0;
    store_value(output, args.output.type, column, fmaf(result, args.output_scale, earlier));
}

hx_status multiply_tiles(hx_queue *queue, const Gemm &job);

} // namespace hx

#endif
