/* Turns matmuls and routing into the megakernel's instructions, or declines them. */
#include "kernel/cuda/matmul/matvec.cuh"
#include "kernel/cuda/megakernel/run.cuh"

namespace hx {
namespace mega {
namespace {

constexpr int LEAST_RING_TASKS = 4;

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
    return !args.exact && has_aligned_floats(args) && args.columns % GROUP == 0 &&
           !args.expert_map && (args.expert_ids || !args.slot_weights) &&
           !(gated && args.slot_weights) && !(args.input_per_slot && args.input_norm.weight);
}

/* As in MLA's maps for each head: ids that no routing in the run has made, and pairs that share
 * neither their input nor their output. */
bool suits_blocks_per_pair(const Run &run, const hx_matmul_args &args, const Matmul &op) {
    return args.expert_ids && !op.ids.is_mail && args.input_per_slot && !args.slot_weights &&
           args.activation == HX_ACTIVATION_NONE && args.top_k <= run.team() && !args.accumulate;
}

bool loaders_can_pick(Run &run, const hx_route_args &routing) {
    return !hx_ranks_by_score(&routing) ||
           (routing.groups <= 1 && routing.scoring == HX_SCORING_SIGMOID &&
            run.edition != Edition::FIRST && run.require(Edition::SECOND));
}

/* The ids must be the latest routing's, which are sure to name experts. */
void connect_routing(Run &run, const hx_matmul_args &args, Matmul &op) {
    const int64_t stride = args.top_k * sizeof(float);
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
    if (op.experts <= MOST_PICKED_FROM && loaders_can_pick(run, route->args)) {
        op.logits = route->logits;
        op.selection_bias = route->args.selection_bias;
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
    const int64_t values = (op.has_input_per_pair ? args.top_k : 1) * args.columns;
    const int groups_bytes = op.has_groups ? input_group_offset((int)values / GROUP) : 0;
    op.quads = (int)values / 4;
    op.floats_at = has_floats ? groups_bytes : -1;
    need(run.needs.scratch, groups_bytes + (has_floats ? values * sizeof(float) : 0));
}

void divide_pairs(Run &run, const hx_matmul_args &args, Matmul &op) {
    if (args.expert_ids) {
        op.ids = run.read(args.expert_ids, args.top_k * sizeof(float), args.top_k);
    }
    op.has_blocks_per_pair = suits_blocks_per_pair(run, args, op);
    op.has_input_per_pair = args.input_per_slot && !op.has_blocks_per_pair;
    op.input_step = (int)(args.input.row_stride / sizeof(float));
    op.output_step = (int)(args.output.row_stride / sizeof(float));
    op.blocks = Divisor::of(run.team() - (op.has_blocks_per_pair ? run.team() % args.top_k : 0));
    run.require(hx_max(args.input.row_stride, args.output.row_stride) <= INT32_MAX / args.top_k);
    if (op.has_blocks_per_pair) {
        run.require(Edition::SECOND);
        op.experts = (int)args.experts;
        return;
    }
    run.require((!args.input_per_slot || op.input_step == op.columns) &&
                (op.pairs.value == 1 || op.output_step == op.width));
    if (args.expert_ids) {
        connect_routing(run, args, op);
    }
}

void connect(Run &run, const hx_matmul_plan &plan, Matmul &op) {
    const hx_matmul_args &args = plan.args;
    const int64_t input_rows = args.input_per_slot ? args.top_k : 1;
    op.input = run.read_quads(args.input.data, input_rows * args.input.row_stride,
                              (input_rows - 1) * op.input_step + op.columns);
    if (plan.output_gates && plan.applies_gates) {
        op.gates = run.read(plan.output_gates, sizeof(float), 1);
    }
    const int64_t pairs = op.pairs.value, stride = pairs * args.output.row_stride;
    const int64_t floats = (pairs - 1) * op.output_step + op.width;
    if (args.accumulate) {
        op.earlier = run.read(args.output.data, stride, floats);
    }
    op.output = run.write(args.output.data, stride, floats,
                          pairs > 1 ? Gaps::of(op.width, op.output_step) : Gaps{});
}

} // namespace

bool lower(Run &run, const hx_route_args &args) {
    if (!run.admit(args.tokens) || args.experts > HX_MAX_SCORED_EXPERTS ||
        args.top_k > Control::MOST_PICKS) {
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
    run.route = &(run.append(Opcode::ROUTE, Route::OPERANDS).route = op);
    run.loaders_know_ids = false;
    return run.require(op.logits.is_mail) && run.has_room();
}

bool lower(Run &run, const hx_matmul_plan &plan) {
    const hx_matmul_args &args = plan.args;
    if (!run.admit(args.tokens) || !is_plain(args) || !is_worth_fusing(args)) {
        return false;
    }
    const bool is_gated = args.activation != HX_ACTIVATION_NONE;
    Matmul op = {
        .norm_weights = args.input_norm.weight,
        .columns = (int)args.columns,
        .epsilon = args.input_norm.epsilon,
        .output_scale = args.output_scale,
        .activation = args.activation,
        .width = (int)hx_matmul_width(&args),
        .sources = Divisor::of(args.slot_weights ? args.top_k : 1 + is_gated),
        .pairs = Divisor::of(args.slot_weights ? 1 : args.top_k),
    };
    divide_pairs(run, args, op);
    describe_parts(run, args, op);
    lay_out_input(run, args, op);
    connect(run, plan, op);
    op.strips = op.pairs.value * (int)hx_ceil_div(op.width, op.lanes.rows());
    const int64_t most_tasks = hx_ceil_div(op.strips, op.blocks.value) * op.sources.value;
    need(run.needs.results, most_tasks * op.lanes.rows() * sizeof(float2));
    need(run.needs.task, op.task_bytes);
    need(run.needs.ring, LEAST_RING_TASKS * op.task_bytes);
    run.append(Opcode::MATMUL, Matmul::OPERANDS).matmul = op;
    return run.has_room();
}

} // namespace mega
} // namespace hx
