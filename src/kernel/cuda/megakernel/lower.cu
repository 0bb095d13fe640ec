/* Turns operations into the megakernel's instructions, or declines them. */
#include "kernel/cuda/matmul/matvec.cuh"
#include "kernel/cuda/megakernel/run.cuh"

namespace hx {
namespace mega {
namespace {

constexpr int LEAST_RING_TASKS = 4;

void need(int &most, int64_t value) {
    most = (int)hx_max(most, value);
}

bool has_room(Run &run) {
    return run.fits && run.require(run.lay_out_shared().ring_bytes >= run.needs.ring);
}

Operand read_quads(Run &run, const void *data, int64_t stride, int64_t floats) {
    const Operand operand = run.read(data, stride, floats);
    run.require(reinterpret_cast<uintptr_t>(operand.row) % sizeof(Quad) == 0 &&
                operand.stride % 4 == 0);
    return operand;
}

/* ---- Matmul --------------------------------------------------------------------------------- */

/* Every team reads a dense matrix for itself, which beats tiles only while the repeats are few.
 * Logits are too many for mailboxes. */
bool is_worth_fusing(const hx_matmul_args &args) {
    constexpr int64_t MOST_OUTPUTS = 32768, MOST_COLUMNS = 32768;
    constexpr int64_t MOST_REPEATED_BYTES = 96 << 20;
    return hx_matmul_width(&args) <= MOST_OUTPUTS && args.columns <= MOST_COLUMNS &&
           (args.expert_ids || (args.tokens - 2) * weight_bytes(args) <= MOST_REPEATED_BYTES);
}

bool is_plain(const hx_matmul_args &args) {
    const bool gated = args.activation != HX_ACTIVATION_NONE;
    const bool packed_input = args.input.row_stride == args.columns * (int64_t)sizeof(float);
    const bool packed_output =
        args.output.row_stride == hx_matmul_width(&args) * (int64_t)sizeof(float);
    return !args.exact && has_aligned_floats(args) && args.columns % GROUP == 0 &&
           !args.expert_map && args.top_k <= Control::MOST_PICKS &&
           (args.expert_ids || !args.slot_weights) && !(gated && args.slot_weights) &&
           (!args.input_per_slot || (packed_input && !args.input_norm.weight)) &&
           (args.top_k == 1 || args.slot_weights || packed_output);
}

/* The ids must be the latest routing's, which are sure to name experts. */
void connect_routing(Run &run, const hx_matmul_args &args, Matmul &op) {
    const int64_t stride = args.top_k * sizeof(float);
    op.ids = run.read(args.expert_ids, stride, args.top_k);
    const Route *route = run.route;
    if (!run.require(route && route->ids.row == op.ids.row && route->args.top_k == args.top_k &&
                     route->args.experts <= args.experts)) {
        return;
    }
    if (args.slot_weights) {
        op.pair_weights = run.read(args.slot_weights, stride, args.top_k);
        op.is_affine = true;
        run.require(op.pair_weights.is_mail);
    }
    op.experts = (int)route->args.experts;
    op.top_k = (int)args.top_k;
    if (!hx_ranks_by_score(&route->args) && op.experts <= MOST_PICKED_FROM) {
        op.logits = route->logits;
    }
    op.has_new_ids = !run.loaders_know_ids;
    run.loaders_know_ids = true;
}

void describe_parts(Run &run, const hx_matmul_args &args, Matmul &op) {
    const int parts = hx_matmul_parts(&args);
    int64_t widest = 0;
    for (int part = 0; part < parts; part++) {
        const hx_weights &weights = args.weights[part];
        op.parts[part] = {static_cast<const char *>(weights.data),
                          weights.bias,
                          args.weight_scales[part],
                          weights.expert_stride,
                          weights.type,
                          (int)weights.rows,
                          (int)hx_type_bytes(weights.type, args.columns)};
        widest = hx_max(widest, op.parts[part].row_bytes);
        op.is_affine |= weights.bias || args.weight_scales[part];
        run.needs.codebooks.cover(weights.type);
    }
    op.lanes = StripLanes::of(StripLanes::bits_for(args.columns, widest), args.weights[0].type,
                              args.columns);
    op.task_bytes = (int)hx_round_up(op.lanes.rows() * widest + 15, 128);
    for (int part = 1; part < HX_MATMUL_MAX_PARTS && op.activation == HX_ACTIVATION_NONE; part++) {
        const Matrix &ahead = op.parts[part - 1];
        op.parts[part].first_strip =
            part < parts ? ahead.first_strip + ahead.rows / op.lanes.rows() : INT32_MAX;
        run.require(part >= parts || ahead.rows % op.lanes.rows() == 0);
    }
}

void lay_out_input(Run &run, const hx_matmul_args &args, Matmul &op) {
    bool has_floats = false;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        (hx_type_is_float(args.weights[part].type) ? has_floats : op.has_groups) = true;
    }
    const int64_t values = (args.input_per_slot ? args.top_k : 1) * args.columns;
    const int groups_bytes = op.has_groups ? input_group_offset((int)values / GROUP) : 0;
    op.quads = (int)values / 4;
    op.floats_at = has_floats ? groups_bytes : -1;
    need(run.needs.scratch, groups_bytes + (has_floats ? values * sizeof(float) : 0));
}

void connect(Run &run, const hx_matmul_plan &plan, Matmul &op) {
    const hx_matmul_args &args = plan.args;
    const int pairs = op.pairs.value;
    const int64_t input_rows = args.input_per_slot ? args.top_k : 1;
    op.input = read_quads(run, args.input.data, input_rows * args.input.row_stride, 4 * op.quads);
    if (args.expert_ids) {
        connect_routing(run, args, op);
    }
    if (plan.output_gates && plan.applies_gates) {
        op.gates = run.read(plan.output_gates, sizeof(float), 1);
    }
    if (args.accumulate) {
        op.earlier = run.read(args.output.data, pairs * args.output.row_stride, pairs * op.width);
    }
    op.output = run.write(args.output.data, pairs * args.output.row_stride, pairs * op.width);
}

/* ---- Attention ------------------------------------------------------------------------------ */

bool is_packed_f16(const hx_tensor &cache, const hx_attention_args &args) {
    return cache.type == HX_F16 && cache.token_stride == 2 * args.key_size &&
           is_aligned(cache, 16) && cache.batch_stride == args.k.batch_stride &&
           cache.head_stride == args.k.head_stride;
}

bool is_plain(const hx_rope_args &rope, const hx_attention_args &args) {
    const hx_tensor &output = args.output;
    return !args.exact && args.causal && args.key_counts && !args.log_sum_exp &&
           has_plain_scores(args) && can_fuse_rope(rope, args) &&
           (rope.rotary_dim <= SLAB_SIZE || rope.pairing == HX_ROPE_NEOX) &&
           args.sequences < WARP &&
           (args.key_size == SLAB_SIZE / 2 || args.key_size == SLAB_SIZE ||
            args.key_size == 2 * SLAB_SIZE) &&
           args.value_size == args.key_size && args.page_size >= TILE_KEYS &&
           is_packed_f16(args.k, args) && is_packed_f16(args.v, args) && output.type == HX_F32 &&
           output.head_stride == args.value_size * (int64_t)sizeof(float);
}

/* An instruction would read what an earlier one has yet to store there. */
bool repeats_cache(const Run &run, const void *cache) {
    for (const Instruction *earlier = run.program; earlier < run.program + run.instructions;
         earlier++) {
        if ((earlier->opcode == Opcode::ATTEND && earlier->attend.keys == cache) ||
            (earlier->opcode == Opcode::DELTA_NET && earlier->delta_net.args.states == cache)) {
            return true;
        }
    }
    return false;
}

Operand read_heads(Run &run, const hx_tensor &tensor, int64_t heads, int size, int *step) {
    *step = (int)(tensor.head_stride / sizeof(float));
    return read_quads(run, tensor.data, tensor.token_stride, (heads - 1) * *step + size);
}

/* It divides the ring's 32 entries. It depends on no other instruction, since it sets the order of
 * sums. */
int count_tile_warps(const Gpu &gpu, int task_bytes) {
    int warps = DECODE_HEADS;
    while (warps * task_bytes > (int)shared_limit(gpu) * 5 / 8) {
        warps /= 2;
    }
    return warps;
}

int slabs_of(const Attend &op) {
    return (int)hx_ceil_div(op.head_size, SLAB_SIZE);
}

void connect(Run &run, const hx_rope_args &rope, const hx_attention_args &args, Attend &op) {
    op.q = read_heads(run, args.q, args.heads, op.head_size, &op.q_step);
    op.k = read_heads(run, rope.k, args.kv_heads, op.head_size, &op.k_step);
    op.v = read_heads(run, rope.v, args.kv_heads, op.head_size, &op.v_step);
    op.parts = run.take_mailboxes(op.heads * op.most_splits * (op.head_size + 4 * slabs_of(op)));
    op.output = run.write(args.output.data, args.output.token_stride, op.heads * op.head_size);
}

} // namespace

bool lower_route(Run &run, const hx_route_args &args, uint64_t *clock) {
    if (args.experts > HX_MAX_SCORED_EXPERTS || args.top_k > Control::MOST_PICKS) {
        return false;
    }
    const int64_t picks_bytes = args.top_k * sizeof(float);
    const Route op = {
        .logits = run.read(args.logits, args.experts * sizeof(float), args.experts),
        .ids = run.write(args.expert_ids, picks_bytes, args.top_k),
        .weights = run.write(args.slot_weights, picks_bytes, args.top_k),
        .args = args,
    };
    need(run.needs.routing, 2 * (Control::MOST_PICKS + args.experts) * sizeof(float));
    run.route = &(run.append(Opcode::ROUTE, Route::OPERANDS, clock).route = op);
    run.loaders_know_ids = false;
    return run.require(op.logits.is_mail) && has_room(run);
}

bool lower_matmul(Run &run, const hx_matmul_plan &plan, uint64_t *clock) {
    const hx_matmul_args &args = plan.args;
    if (!is_plain(args) || !is_worth_fusing(args)) {
        return false;
    }
    const bool is_gated = args.activation != HX_ACTIVATION_NONE;
    Matmul op = {
        .norm_weights = args.input_norm.weight,
        .columns = (int)args.columns,
        .epsilon = args.input_norm.epsilon,
        .output_scale = args.output_scale,
        .activation = args.activation,
        .has_input_per_pair = args.input_per_slot,
        .width = (int)hx_matmul_width(&args),
        .sources = Divisor::of(args.slot_weights ? args.top_k : 1 + is_gated),
        .pairs = Divisor::of(args.slot_weights ? 1 : args.top_k),
    };
    describe_parts(run, args, op);
    lay_out_input(run, args, op);
    connect(run, plan, op);
    op.strips = op.pairs.value * (int)hx_ceil_div(op.width, op.lanes.rows());
    const int64_t most_tasks = hx_ceil_div(op.strips, run.team()) * op.sources.value;
    need(run.needs.results, most_tasks * op.lanes.rows() * sizeof(float2));
    need(run.needs.task, op.task_bytes);
    need(run.needs.ring, LEAST_RING_TASKS * op.task_bytes);
    run.append(Opcode::MATMUL, Matmul::OPERANDS, clock).matmul = op;
    return has_room(run);
}

bool lower_attention(Run &run, const hx_rope_args &rope, const hx_attention_args &args,
                     uint64_t *clock) {
    const int group = (int)(args.heads / args.kv_heads);
    const int64_t head_tiles = hx_ceil_div(group, DECODE_HEADS), units = args.kv_heads * head_tiles;
    if (!is_plain(rope, args) || units > run.team() || repeats_cache(run, args.k.data)) {
        return false;
    }
    const int64_t most_tiles = 1 + hx_ceil_div(args.max_keys, TILE_KEYS);
    Attend op = {
        .rope = head_rope_of(rope),
        .rotation = run.find_rotation(rope),
        .keys = static_cast<char *>(args.k.data),
        .values = static_cast<char *>(args.v.data),
        .page_stride = args.k.batch_stride,
        .head_stride = args.k.head_stride,
        .query_starts = args.query_starts,
        .key_counts = args.key_counts,
        .page_table = args.page_table,
        .sinks = args.sinks,
        .scale = args.scale,
        .sequences = (int)args.sequences,
        .pages_per_sequence = (int)args.pages_per_sequence,
        .page_bits = __builtin_ctzll(args.page_size),
        .window = (int)hx_min(args.window, INT32_MAX),
        .head_size = (int)args.key_size,
        .heads = (int)args.heads,
        .group = group,
        .head_tiles = Divisor::of(head_tiles),
        .units = Divisor::of(units),
        .most_splits = (int)hx_min(hx_min(run.team() / units, MOST_SPLITS),
                                   hx_ceil_div(most_tiles, SPLIT_TILES)),
    };
    connect(run, rope, args, op);
    const int head_bytes = slabs_of(op) * padded_head_bytes(op.head_size / slabs_of(op));
    need(run.needs.scratch, DECODE_HEADS * head_bytes);
    op.task_bytes = 2 * TILE_KEYS * head_bytes;
    op.tile_warps = count_tile_warps(*run.gpu, op.task_bytes);
    need(run.needs.task, op.task_bytes);
    need(run.needs.ring, op.tile_warps * op.task_bytes);
    run.append(Opcode::ATTEND, Attend::OPERANDS, clock).attend = op;
    return has_room(run);
}

/* A gate on the output of the attention just ahead becomes a part of it. */
bool lower_gating(Run &run, const hx_elementwise_args &args) {
    if (run.instructions == 0 || run.program[run.instructions - 1].opcode != Opcode::ATTEND ||
        args.activation != HX_ACTIVATION_SIGMOID || args.one_gate_per_head || args.soft_cap != 0 ||
        args.hadamard || args.values.type != HX_F32 || args.gates.type != HX_F32) {
        return false;
    }
    Attend &op = run.program[run.instructions - 1].attend;
    int step = 0, gate_step = 0;
    const Operand values = read_heads(run, args.values, args.heads, (int)args.head_size, &step);
    const Operand gates = read_heads(run, args.gates, args.heads, (int)args.head_size, &gate_step);
    if (run.require(!op.gates.row && values.row == op.output.row && args.heads == op.heads &&
                    args.head_size == op.head_size && step == op.head_size && gates.is_mail &&
                    gates.row < op.parts.row && gate_step % 4 == 0)) {
        op.gates = gates, op.gate_step = gate_step;
    }
    return run.fits;
}

bool lower_add_norm(Run &run, const hx_add_norm_args &args, uint64_t *clock) {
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
    if (!run.require(args.columns % 4 == 0 && args.columns <= AddNorm::MOST_COLUMNS)) {
        return false;
    }
    const auto read = [&](const hx_matrix &matrix) {
        return matrix.data ? read_quads(run, matrix.data, matrix.row_stride, args.columns)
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
    run.append(Opcode::ADD_NORM, AddNorm::OPERANDS, clock).add_norm = op;
    return has_room(run);
}

bool lower_delta_net(Run &run, const hx_delta_net_args &args, uint64_t *clock) {
    bool is_plain =
        !args.exact && args.head_size == DeltaNet::SIZE && !repeats_cache(run, args.states);
    for (const hx_matrix &matrix : {args.qkv, args.gate, args.alpha, args.beta, args.output}) {
        is_plain &= matrix.type == HX_F32;
    }
    if (!is_plain) {
        return false;
    }
    const int64_t heads = args.value_heads, width = heads * args.head_size;
    const DeltaNet op = {
        .qkv = run.read(args.qkv.data, args.qkv.row_stride,
                        width + 2 * args.key_heads * args.head_size),
        .gate = read_quads(run, args.gate.data, args.gate.row_stride, width),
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
    run.append(Opcode::DELTA_NET, DeltaNet::OPERANDS, clock).delta_net = op;
    return has_room(run);
}

} // namespace mega
} // namespace hx
