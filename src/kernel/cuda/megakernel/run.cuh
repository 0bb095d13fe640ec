/* A run of operations on its way to becoming a program: where each value lies, and what the
 * instructions need of a block. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_RUN_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_RUN_CUH

#include "kernel/cuda/megakernel/program.cuh"
#include "kernel/region.h"

namespace hx {
namespace mega {

/* Bytes of shared memory: the most that any instruction needs. */
struct Needs {
    int scratch, results, routing, task, ring;
    CodebookCopy codebooks;
};

/* Lowering an operation works on a copy of this, and clears `fits` if the operation can't join. */
class Run {
    /* What an operation wrote, which so far is only in mailboxes. */
    struct Value {
        hx_region region;
        Operand mailboxes;
    };

    Value values[Export::MOST];
    int value_count;
    int mailbox_floats;
    int last_reader;
    struct {
        Rotation rotation;
        uint64_t speeds[Rotation::PAIRS];
    } rotations[Rotation::MOST];
    int rotation_count;

  public:
    /* Room in the program that a run needs past its operations': the export, and RoPE's speeds. */
    static constexpr int CLOSING_INSTRUCTIONS = 1 + Rotation::MOST * Rotation::INSTRUCTIONS;

    const Gpu *gpu;
    Mailroom *mailroom;
    Instruction *program;
    int instructions;
    int tokens;
    bool fits;
    Needs needs;
    const Route *route;    /* the latest */
    bool loaders_know_ids; /* of that one */

    int team() const {
        return gpu->multiprocessors / tokens;
    }
    bool require(bool condition) {
        return fits &= condition;
    }

    /* Each of these takes a row of `floats` for each token, `stride` bytes apart. */
    Operand read(const void *data, int64_t stride, int64_t floats);
    Operand write(const void *data, int64_t stride, int64_t floats);
    Operand take_mailboxes(int64_t floats);

    /* Gives the number of RoPE's table of angles. */
    int find_rotation(const hx_rope_args &rope);

    Instruction &append(Opcode opcode, int operands, uint64_t *clock);
    Layout lay_out_shared() const;

    /* Ends the program, which will stand at `on_device`. */
    Launch close(const Instruction *on_device);
};

bool lower_route(Run &run, const hx_route_args &args, uint64_t *clock);
bool lower_matmul(Run &run, const hx_matmul_plan &plan, uint64_t *clock);
bool lower_attention(Run &run, const hx_rope_args &rope, const hx_attention_args &args,
                     uint64_t *clock);
bool lower_gating(Run &run, const hx_elementwise_args &args);
bool lower_add_norm(Run &run, const hx_add_norm_args &args, uint64_t *clock);
bool lower_delta_net(Run &run, const hx_delta_net_args &args, uint64_t *clock);

} // namespace mega
} // namespace hx

#endif
