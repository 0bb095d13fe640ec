#include "kernel/cuda/megakernel/run.cuh"

#include <cstring>

namespace hx {
namespace mega {
namespace {

/* Past these, a poll only waits longer, and the memory gets no busier. Several teams get much of
 * theirs from L2, and spend less of their time polling. */
constexpr int MOST_IN_FLIGHT = 32 << 10, MOST_IN_FLIGHT_OF_TEAMS = 64 << 10;

hx_region region_of(const void *data, int tokens, int64_t stride, int64_t floats) {
    const int64_t bytes = floats * sizeof(float);
    return {reinterpret_cast<uintptr_t>(data), tokens, bytes, tokens > 1 ? stride : bytes};
}

/* Whether each row of `inner` lies in the same row of `outer`. */
bool contains(const hx_region &outer, const hx_region &inner) {
    return (outer.rows == 1 || outer.stride == inner.stride) && inner.start >= outer.start &&
           inner.start + inner.row_bytes <= outer.start + outer.row_bytes;
}

Operand in_memory(const hx_region &region) {
    return {reinterpret_cast<float *>(region.start), (int)(region.stride / sizeof(float)), false};
}

} // namespace

Operand Run::read(const void *data, int64_t stride, int64_t floats) {
    const hx_region region = region_of(data, tokens, stride, floats);
    for (const Value *value = values + value_count; value-- > values;) {
        if (contains(value->region, region)) {
            const int skipped = (int)((region.start - value->region.start) / sizeof(float));
            return {value->mailboxes.row + skipped, value->mailboxes.stride, true};
        }
        require(hx_are_disjoint(value->region, region));
    }
    require(region.stride > 0 && region.stride <= INT32_MAX / MOST_TOKENS);
    last_reader = instructions;
    return in_memory(region);
}

Operand Run::write(const void *data, int64_t stride, int64_t floats) {
    const hx_region region = region_of(data, tokens, stride, floats);
    int kept = 0;
    for (const Value *value = values; value < values + value_count; value++) {
        if (!contains(region, value->region)) {
            values[kept++] = *value;
        }
    }
    if (!require(kept < Export::MOST && region.stride <= INT32_MAX / MOST_TOKENS)) {
        return {};
    }
    values[kept] = {region, take_mailboxes(floats)};
    value_count = kept + 1;
    return values[kept].mailboxes;
}

Operand Run::take_mailboxes(int64_t floats) {
    const int64_t stride = hx_round_up(floats, WARP);
    if (!require(mailbox_floats + tokens * stride <= Mailroom::ARENA_FLOATS)) {
        return {};
    }
    const Operand taken = {mailroom->arenas[0] + mailbox_floats, (int)stride, true};
    mailbox_floats += tokens * (int)stride;
    return taken;
}

int Run::find_rotation(const hx_rope_args &rope) {
    hx_rope_speeds all;
    hx_rope_speeds_of(&rope, &all);
    uint64_t speeds[Rotation::PAIRS] = {};
    memcpy(speeds, all.turns, sizeof *speeds * rope.rotary_dim / 2);
    const bool neox = rope.pairing == HX_ROPE_NEOX;
    for (int i = 0; i < rotation_count; i++) {
        const Rotation &known = rotations[i].rotation;
        if (known.positions == rope.positions && known.magnitude == rope.magnitude &&
            known.neox == neox && known.rotary_dim == rope.rotary_dim &&
            memcmp(rotations[i].speeds, speeds, sizeof speeds) == 0) {
            return i;
        }
    }
    if (!require(rotation_count < Rotation::MOST)) {
        return 0;
    }
    rotations[rotation_count].rotation = {nullptr, rope.positions, rope.magnitude,
                                          (int)rope.rotary_dim, neox};
    memcpy(rotations[rotation_count].speeds, speeds, sizeof speeds);
    return rotation_count++;
}

Instruction &Run::append(Opcode opcode, int operands, uint64_t *clock) {
    Instruction &instruction = program[instructions++];
    memset(&instruction, 0, sizeof instruction);
    instruction.opcode = opcode;
    instruction.operands = operands;
    instruction.clock = clock;
    return instruction;
}

/* The ring gets what is left, less a margin for the task that passes its end. */
Layout Run::lay_out_shared() const {
    int used = 0;
    const auto take = [&](int64_t bytes) {
        const int at = used;
        used += (int)hx_round_up(bytes, 128);
        return at;
    };
    take(sizeof(Control) + needs.scratch);
    Layout layout = {.codebooks = needs.codebooks};
    layout.turns_at = take(rotation_count * tokens * Rotation::COLUMNS * sizeof(float2));
    layout.routing_at = take(needs.routing);
    layout.results_at = take(needs.results);
    layout.codebooks.at = take(needs.codebooks.bytes());
    layout.ring_at = used;
    take(needs.task);
    layout.ring_bytes = ((int)shared_limit(*gpu) - used) & -128;
    return layout;
}

Launch Run::close(const Instruction *on_device) {
    Export &exports = append(Opcode::EXPORT, Export::OPERANDS, nullptr).exports;
    for (int i = 0; i < value_count; i++) {
        exports.sources[i] = values[i].mailboxes;
        exports.targets[i] = in_memory(values[i].region);
        exports.floats[i] = (int)(values[i].region.row_bytes / sizeof(float));
        for (int later = i + 1; later < value_count; later++) {
            exports.covering[i] |= !hx_are_disjoint(values[i].region, values[later].region)
                                   << later;
        }
    }
    Launch launch = {
        .program = on_device,
        .mailroom = mailroom,
        .instructions = instructions,
        .last_reader = last_reader,
        .mailbox_floats = mailbox_floats,
        .tokens = tokens,
        .team = Divisor::of(team()),
        .layout = lay_out_shared(),
        .most_in_flight = tokens > 1 ? MOST_IN_FLIGHT_OF_TEAMS : MOST_IN_FLIGHT,
        .tma = gpu->has.tma,
        .rotation_count = rotation_count,
    };
    for (int i = 0; i < rotation_count; i++, instructions += Rotation::INSTRUCTIONS) {
        memcpy(program + instructions, rotations[i].speeds, sizeof rotations[i].speeds);
        launch.rotations[i] = rotations[i].rotation;
        launch.rotations[i].speeds = reinterpret_cast<const uint64_t *>(on_device + instructions);
    }
    return launch;
}

} // namespace mega
} // namespace hx
