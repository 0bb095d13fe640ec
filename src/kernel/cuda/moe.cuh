/* The plan of the kernel that takes one token through a whole mixture-of-experts layer. */
#ifndef HX_KERNEL_CUDA_MOE_CUH
#define HX_KERNEL_CUDA_MOE_CUH

#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/mailbox.cuh"

namespace hx {

constexpr int MOE_WARPS = 16;
constexpr int MOE_THREADS = MOE_WARPS * WARP;
constexpr int UNIT = 16; /* hidden values that share a scale, and so come from one block */

enum { SHARED_EXPERT, ROUTED_EXPERTS, KINDS };
enum { INWARD, OUTWARD, PHASES }; /* gate and up, then down */

/* A block's share of one phase for one kind of expert. It consists of runs of rows: a unit's gate
 * and then its up, or the block's outputs in one slot. */
struct Product {
    hx_weights weights[2]; /* for even and for odd runs */
    int row_bytes[2];
    int columns;
    int lane_bits;
    int run_rows;
    Divisor strips_per_run;
    int first_strip; /* a block numbers its strips through all products */

    /* In shared memory. */
    int input_at, input_stride;
    int results_at; /* [runs, run_rows] */
};

/* The hidden values of one kind of expert, slot after slot. */
struct Hidden {
    int units;
    int units_per_block;
    Divisor units_per_slot;
    int first_message;
};

struct Moe {
    Product products[PHASES][KINDS];
    int end_strip[PHASES];
    Hidden hidden[KINDS];
    int hidden_messages;

    const void *input;
    hx_type input_type;
    hx_norm norm;
    int width;
    float inverse_width;
    int experts, top_k;
    hx_activation activation;
    void *output;
    hx_type output_type;
    float output_scale;
    bool accumulate;

    /* The router's rows, and then the shared expert's gate, are the "scores". */
    hx_weights router, shared_gate;
    int scores;
    int score_warp_bits; /* 2^this warps share one */
    hx_route_args route; /* without a router, only its ids and weights */

    Mailbox *mailbox;
    bool bulk;
    int buffer_bytes; /* of a warp's strips, which start shared memory */
    int notes_at, scores_at, ids_at, weights_at;
};

/* The small things in a block's shared memory. */
struct Notes {
    alignas(16) float squares[MOE_WARPS];
    float score_parts[MOE_WARPS];
    uint64_t signals[MOE_WARPS];
};

/* Gives the bytes of shared memory, or 0 if the layer doesn't suit the kernel. */
int plan_moe(Moe &job, const hx_moe_args &args, const Gpu &gpu);

} // namespace hx

#endif
