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

bool Run::Value::holds(const hx_region &inner, Gaps inner_gaps) const {
    return contains(region, inner) &&
           (gaps.step == 0 || (inner.start == region.start && inner_gaps.step == gaps.step &&
                               inner_gaps.filled == gaps.filled));
}

Export::Value Run::Value::exported(const Mailroom &mailroom) const {
    const int floats = (int)(region.row_bytes / sizeof(float));
    return {in_memory(region),
            {floats, gaps.step ? (int)gaps.filled : 1, Divisor::of(hx_max(gaps.step, 1))},
            (int)(mailboxes.row - mailroom.arenas[0]),
            mailboxes.stride};
}

bool Run::admit(int64_t own_tokens) {
    tokens = instructions == 0 ? (int)hx_min(own_tokens, MOST_TOKENS) : tokens;
    return require(own_tokens == tokens && tokens <= gpu->multiprocessors);
}

Operand Run::read(const void *data, int64_t stride, int64_t floats, Gaps gaps) {
    const hx_region region = region_of(data, tokens, stride, floats);
    for (const Value *value = values + value_count; value-- > values;) {
        if (value->holds(region, gaps)) {
            const int skipped = (int)((region.start - value->region.start) / sizeof(float));
            return {value->mailboxes.row + skipped, value->mailboxes.stride, true};
        }
        require(hx_are_disjoint(value->region, region));
    }
    require(region.stride > 0 && region.stride <= INT32_MAX / MOST_TOKENS);
    last_reader = instructions;
    return in_memory(region);
}

Operand Run::read_quads(const void *data, int64_t stride, int64_t floats, Gaps gaps) {
    const Operand operand = read(data, stride, floats, gaps);
    require(reinterpret_cast<uintptr_t>(operand.row) % sizeof(Quad) == 0 &&
            operand.stride % 4 == 0);
    return operand;
}

Operand Run::write(const void *data, int64_t stride, int64_t floats, Gaps gaps) {
    const Value written = {region_of(data, tokens, stride, floats), take_mailboxes(floats), gaps};
    int kept = 0;
    for (const Value *value = values; value < values + value_count; value++) {
        if (!written.holds(value->region, value->gaps)) {
            values[kept++] = *value;
        }
    }
    if (!require(kept < Export::MOST && written.region.stride <= INT32_MAX / MOST_TOKENS)) {
        return {};
    }
    values[kept] = written;
    value_count = kept + 1;
    return written.mailboxes;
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

bool Run::touches(const void *state) const {
    bool any = false;
    for (const Instruction *each = program; each < program + instructions; each++) {
        any |= each->opcode == Opcode::ATTEND && each->attend.keys == state;
        any |= each->opcode == Opcode::DELTA_NET && each->delta_net.args.states == state;
        any |= each->opcode == Opcode::DEPTH_MIX && each->depth_mix.conv.history == state;
        for (int i = 0; each->opcode == Opcode::CLIP_HEADS && i < ClipHeads::PARTS; i++) {
            any |= each->clip_heads.parts[i].conv.history == state;
        }
    }
    return any;
}

Instruction &Run::append(Opcode opcode, int operands) {
    Instruction &instruction = program[instructions++];
    memset(&instruction, 0, sizeof instruction);
    instruction.opcode = opcode;
    instruction.operands = operands;
    instruction.clock = clock;
    clock = nullptr;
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

bool Run::has_room() {
    return fits && require(lay_out_shared().ring_bytes >= needs.ring);
}

/* Puts data after the program, and gives its address on the device. */
const void *Run::append_data(const Instruction *on_device, const void *data, size_t bytes) {
    const int first = instructions;
    memcpy(program + first, data, bytes);
    instructions += (int)hx_ceil_div(bytes, sizeof(Instruction));
    return on_device + first;
}

void Run::append_export(const Instruction *on_device) {
    Export::Value list[Export::MOST];
    for (int i = 0; i < value_count; i++) {
        list[i] = values[i].exported(*mailroom);
        for (int later = i + 1; later < value_count; later++) {
            list[i].covering |= (uint64_t)!hx_are_disjoint(values[i].region, values[later].region)
                                << later;
        }
    }
    clock = nullptr;
    Export &op = append(Opcode::EXPORT, Export::OPERANDS).exports;
    op = {{mailroom->arenas[0], 0, true},
          static_cast<const Export::Value *>(
              append_data(on_device, list, value_count * sizeof *list)),
          value_count};
}

Launch Run::close(const Instruction *on_device) {
    Launch launch = {
        .program = on_device,
        .mailroom = mailroom,
        .instructions = instructions + 1, /* with the export */
        .last_reader = last_reader,
        .mailbox_floats = mailbox_floats,
        .tokens = tokens,
        .team = Divisor::of(team()),
        .layout = lay_out_shared(),
        .most_in_flight = tokens > 1 ? MOST_IN_FLIGHT_OF_TEAMS : MOST_IN_FLIGHT,
        .tma = gpu->has.tma,
        .rotation_count = rotation_count,
    };
    append_export(on_device);
    for (int i = 0; i < rotation_count; i++) {
        launch.rotations[i] = rotations[i].rotation;
        launch.rotations[i].speeds = static_cast<const uint64_t *>(
            append_data(on_device, rotations[i].speeds, sizeof rotations[i].speeds));
    }
    return launch;
}

} // namespace mega
} // namespace hx
