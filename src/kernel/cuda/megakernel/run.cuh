/* A run of operations on its way to becoming a program: where each value lies, and what the
 * instructions need of a block. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_RUN_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_RUN_CUH

#include "kernel/cuda/megakernel/offer.cuh"
#include "kernel/cuda/megakernel/program.cuh"
#include "kernel/region.h"

namespace hx {
namespace mega {

/* Bytes of shared memory: the most that any instruction needs. */
struct Needs {
    int scratch, results, routing, task, ring;
    CodebookCopy codebooks;
};

/* Of a row that has only the first `filled` of every `step` floats. Both are 0 if it has all. */
struct Gaps {
    int64_t filled, step;

    static Gaps of(int64_t filled, int64_t step) {
        return filled < step ? Gaps{filled, step} : Gaps{};
    }
};

/* Lowering an operation works on a copy of this, and clears `fits` if the operation can't join. */
class Run {
    /* What an operation wrote, which so far is only in mailboxes. */
    struct Value {
        hx_region region;
        Operand mailboxes;
        Gaps gaps;

        bool holds(const hx_region &inner, Gaps inner_gaps) const;
        Export::Value exported(const Mailroom &mailroom) const;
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

    const void *append_data(const Instruction *on_device, const void *data, size_t bytes);
    void append_export(const Instruction *on_device);

  public:
    /* Room in the program for an operation's five at most, and what closes the run after it: the
     * export, its list, and RoPE's speeds. */
    static constexpr int SPARE_INSTRUCTIONS =
        5 + 1 + Export::MOST * sizeof(Export::Value) / sizeof(Instruction) +
        Rotation::MOST * Rotation::INSTRUCTIONS;

    const Gpu *gpu;
    Mailroom *mailroom;
    Instruction *program;
    int instructions;
    int tokens;
    uint64_t *clock; /* for the next instruction */
    bool fits;
    Needs needs;
    Edition edition;
    const Route *route;    /* the latest */
    bool loaders_know_ids; /* of that one */

    int team() const {
        return gpu->multiprocessors / tokens;
    }
    bool require(bool condition) {
        return fits &= condition;
    }
    bool require(Edition wanted) {
        edition = edition == Edition::EITHER ? wanted : edition;
        return require(edition == wanted);
    }

    /* Lowering starts with this. The first operation sets the run's tokens. */
    bool admit(int64_t own_tokens);

    /* Each of these takes a row of `floats` for each token, `stride` bytes apart. */
    Operand read(const void *data, int64_t stride, int64_t floats, Gaps gaps = {});
    Operand read_quads(const void *data, int64_t stride, int64_t floats, Gaps gaps = {});
    Operand write(const void *data, int64_t stride, int64_t floats, Gaps gaps = {});
    Operand take_mailboxes(int64_t floats);

    /* Gives the number of RoPE's table of angles. */
    int find_rotation(const hx_rope_args &rope);

    /* Whether an instruction keeps this cache or state, of which it may have yet to store some. */
    bool touches(const void *state) const;

    Instruction &append(Opcode opcode, int operands);
    Layout lay_out_shared() const;
    bool has_room();

    /* Ends the program, which will stand at `on_device`. */
    Launch close(const Instruction *on_device);
};

inline void need(int &most, int64_t value) {
    most = (int)hx_max(most, value);
}

} // namespace mega
} // namespace hx

#endif
