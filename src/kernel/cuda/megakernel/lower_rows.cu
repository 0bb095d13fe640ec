/* Turns the operations on rows and recurrent states into the megakernel's instructions, or declines
 * them. */
#include "kernel/cuda/megakernel/run.cuh"
#include "kernel/cuda/short_conv/short_conv.cuh"

namespace hx {
namespace mega {
namespace {

/* A thread keeps its own columns of a history, so each sequence may have only one token. */
bool admit(Run &run, const hx_conv_batch &batch) {
    return run.admit(batch.tokens) && run.require(Edition::SECOND) && keeps_own_history(batch);
}

ConvBatch batch_of(const hx_conv_batch &batch) {
    return {batch.positions, batch.state_indices, batch.state_stride};
}

Conv conv_of(Run &run, const hx_short_conv &conv) {
    run.require(!run.touches(conv.history));
    return {conv.taps, conv.history, (int)conv.columns};
}

Operand read_rows(Run &run, const float *rows, int64_t step, int64_t floats) {
    return run.read_quads(rows, step * sizeof(float), floats);
}

Operand write_rows(Run &run, float *rows, int64_t step, int64_t floats) {
    return run.write(rows, step * sizeof(float), floats);
}

/* All but the sum and the outputs. The block of the first query is `last_rank`. */
DepthMix read_mix(Run &run, const hx_depth_mix &mix, int columns, int last_rank) {
    DepthMix op = {
        .columns = columns, .source_count = (int)mix.source_count, .last_rank = last_rank};
    for (int i = 0; i < mix.source_count; i++) {
        op.sources[i] = read_rows(run, mix.sources[i], columns, columns);
    }
    bool has_one_query = true;
    for (int i = 0; i < mix.query_count; i++) {
        op.queries[i] = mix.queries[i];
        has_one_query &= mix.queries[i] == mix.queries[0];
    }
    op.blocks = has_one_query ? 1 : (int)mix.query_count;
    op.outputs_each = has_one_query ? (int)mix.query_count : 1;
    return op;
}

void append_mix(Run &run, const hx_depth_mix &mix, DepthMix op) {
    for (int i = 0; i < mix.query_count; i++) {
        op.outputs[i] = write_rows(run, mix.outputs[i], mix.output_stride, op.columns);
    }
    run.append(Opcode::DEPTH_MIX, DepthMix::OPERANDS).depth_mix = op;
}

} // namespace

bool lower(Run &run, const hx_add_norm_args &args) {
    AddNorm op = {
        .addend_norms = {args.addend_norm, args.second_norm},
        .sum_norm = args.sum_norm,
        .norm = args.norm,
        .columns = (int)args.columns,
        .scale = args.scale,
    };
    for (const hx_matrix &matrix : {args.input, args.addend, args.second_addend, args.output}) {
        run.require(!matrix.data || matrix.type == HX_F32);
    }
    for (const hx_norm &norm : {args.addend_norm, args.second_norm, args.sum_norm, args.norm}) {
        run.require(reinterpret_cast<uintptr_t>(norm.weight) % sizeof(Quad) == 0);
    }
    if (!run.admit(args.rows) || args.columns % 4 != 0 || args.columns > MOST_ROW_COLUMNS) {
        return false;
    }
    const auto read = [&](const hx_matrix &matrix) {
        return matrix.data ? run.read_quads(matrix.data, matrix.row_stride, args.columns)
                           : Operand{};
    };
    op.input = read(args.input), op.addends[0] = read(args.addend),
    op.addends[1] = read(args.second_addend);
    if (args.addend.data) {
        op.sum = run.write(args.input.data, args.input.row_stride, args.columns);
    }
    if (args.output.data) {
        op.output = run.write(args.output.data, args.output.row_stride, args.columns);
    }
    need(run.needs.results, AddNorm::NORMS * CONSUMER_WARPS * sizeof(float));
    run.append(Opcode::ADD_NORM, AddNorm::OPERANDS).add_norm = op;
    return run.has_room();
}

bool lower(Run &run, const hx_delta_net_args &args) {
    bool is_plain = !args.exact && args.head_size == DeltaNet::SIZE && !run.touches(args.states);
    for (const hx_matrix &matrix : {args.qkv, args.gate, args.alpha, args.beta, args.output}) {
        is_plain &= matrix.type == HX_F32;
    }
    if (!run.admit(args.total_tokens) || !run.require(Edition::FIRST) || !is_plain) {
        return false;
    }
    const int64_t heads = args.value_heads, width = heads * args.head_size;
    const DeltaNet op = {
        .qkv = run.read(args.qkv.data, args.qkv.row_stride,
                        width + 2 * args.key_heads * args.head_size),
        .gate = run.read_quads(args.gate.data, args.gate.row_stride, width),
        .alpha = run.read(args.alpha.data, args.alpha.row_stride, heads),
        .beta = run.read(args.beta.data, args.beta.row_stride, heads),
        .output = run.write(args.output.data, args.output.row_stride, width),
        .args = args,
        .heads = Divisor::of(heads),
    };
    for (const Operand &operand : {op.gate, op.alpha, op.beta}) {
        run.require(operand.is_mail == op.qkv.is_mail);
    }
    need(run.needs.scratch, HX_DELTA_PARTS * DeltaNet::SIZE * sizeof(float));
    need(run.needs.results, CONSUMER_WARPS * sizeof(float));
    run.append(Opcode::DELTA_NET, DeltaNet::OPERANDS).delta_net = op;
    return run.has_room();
}

/* The other queries don't wait for the result, so they come first, on blocks of their own. */
bool lower(Run &run, const hx_depth_attention_args &args) {
    const int columns = (int)args.result.columns;
    if (!admit(run, args.batch) || columns > MOST_ROW_COLUMNS ||
        run.team() < 2 * HX_DEPTH_QUERIES) {
        return false;
    }
    if (args.others.query_count > 0) {
        append_mix(run, args.others,
                   read_mix(run, args.others, columns, run.team() - 1 - HX_DEPTH_QUERIES));
    }
    DepthMix op = read_mix(run, args.inputs, columns, run.team() - 1);
    op.conv = conv_of(run, args.result);
    op.batch = batch_of(args.batch);
    op.result = read_rows(run, args.result.input, args.result.stride, columns);
    op.old_sum = args.starts_sum ? Operand{} : read_rows(run, args.sum, columns, columns);
    op.sum = write_rows(run, args.sum, columns, columns);
    append_mix(run, args.inputs, op);
    need(run.needs.results, sizeof(WarpSums));
    return run.has_room();
}

bool lower(Run &run, const hx_clip_heads_args &args) {
    if (!admit(run, args.batch)) {
        return false;
    }
    ClipHeads op = {.batch = batch_of(args.batch),
                    .token_tap_gain = args.token_tap_gain,
                    .log_from = (float)args.log_from};
    for (int i = 0; i < ClipHeads::PARTS; i++) {
        const hx_clipped_part &part = args.parts[i];
        const hx_short_conv &conv = part.conv;
        const int floats = (int)(part.heads * part.head_size);
        op.parts[i] = {conv.input ? conv_of(run, conv) : Conv{},
                       part.weights,
                       op.heads,
                       floats,
                       (int)part.head_size,
                       part.longest,
                       part.gain,
                       part.log_gain};
        op.heads += (int)part.heads;
        op.inputs[i] = conv.input ? read_rows(run, conv.input, conv.stride, floats)
                                  : read_rows(run, part.values, args.stride, floats);
        if (part.token_taps) {
            op.token_taps[i] =
                read_rows(run, part.token_taps, args.stride, part.heads * HX_CONV_TAPS);
        }
        op.outputs[i] = write_rows(run, part.values, args.stride, floats);
    }
    run.append(Opcode::CLIP_HEADS, ClipHeads::OPERANDS).clip_heads = op;
    return run.has_room();
}

/* The arguments are those that hx_has_few_messages allows. */
bool lower(Run &run, const hx_gate_messages_args &args) {
    if (!run.admit(args.tokens) || !run.require(Edition::SECOND) || run.team() < args.count) {
        return false;
    }
    const int width = (int)args.width, group = run.team() / (int)args.count;
    MessageGates op = {.g = run.take_mailboxes(args.count * args.rank),
                       .norm = args.norm,
                       .count = Divisor::of(args.count),
                       .width = width,
                       .rank = (int)args.rank,
                       .group = group,
                       .columns_each = (int)hx_ceil_div(width, group)};
    for (int i = 0; i < args.count; i++) {
        const hx_message_gate &gate = args.gates[i];
        op.down[i] = static_cast<const float *>(gate.down.data);
        op.forget[i] = static_cast<const float *>(gate.forget.data);
        op.gain[i] = static_cast<const float *>(gate.gain.data);
        op.inputs[i] = read_rows(run, gate.pairs, 2 * width, width);
        op.messages[i] = read_rows(run, gate.pairs + width, 2 * width, width);
        op.outputs[i] = write_rows(run, gate.output, width, width);
    }
    need(run.needs.results, sizeof(WarpSums));
    run.append(Opcode::MESSAGE_GATES, MessageGates::OPERANDS).message_gates = op;
    return run.has_room();
}

} // namespace mega
} // namespace hx
