/* Divides a mixture-of-experts layer between the blocks of its kernel. */
#include "kernel/cuda/matvec_input.cuh"
#include "kernel/cuda/moe.cuh"
#include "kernel/cuda/strip.cuh"

namespace hx {
namespace {

const hx_experts &experts_of(const hx_moe_args &args, int kind) {
    return kind == SHARED_EXPERT ? args.shared : args.routed;
}

int slots_of(const hx_moe_args &args, int kind) {
    return kind == SHARED_EXPERT ? args.shared.gate.rows > 0 : (int)args.top_k;
}

bool is_quantized(const hx_experts &experts) {
    return experts.gate.rows == 0 ||
           !(hx_type_is_float(experts.gate.type) || hx_type_is_float(experts.up.type) ||
             hx_type_is_float(experts.down.type));
}

bool suits_kernel(const hx_moe_args &args, const Gpu &gpu) {
    constexpr int64_t WIDEST = 1 << 15;
    const auto is_float = [](const hx_weights &weights) {
        return weights.rows == 0 || hx_type_is_float(weights.type);
    };
    const uintptr_t placement = reinterpret_cast<uintptr_t>(args.input.data) |
                                reinterpret_cast<uintptr_t>(args.input_norm.weight);
    const int64_t hidden = args.top_k * args.routed.gate.rows + args.shared.gate.rows;
    const int64_t scores = args.router.rows + args.shared_gate.rows;
    return args.tokens == 1 && is_quantized(args.routed) && is_quantized(args.shared) &&
           is_float(args.router) && is_float(args.shared_gate) && placement % 16 == 0 &&
           args.width <= WIDEST && args.top_k < MOE_THREADS &&
           hidden / 8 + scores <= Mailbox::MESSAGES && scores <= MOE_WARPS * gpu.multiprocessors &&
           gpu.multiprocessors <= Mailbox::MOST_BLOCKS;
}

Product product_of(const hx_weights &even, const hx_weights &odd, int64_t columns) {
    Product product = {
        {even, odd},
        {(int)hx_type_bytes(even.type, columns), (int)hx_type_bytes(odd.type, columns)},
        (int)columns};
    const int64_t widest = hx_max(product.row_bytes[0], product.row_bytes[1]);
    product.lane_bits =
        (int)hx_max(lane_bits_for(columns, widest), 1); /* a strip is within a unit */
    return product;
}

void describe_experts(Moe &job, const hx_moe_args &args, int kind, int blocks) {
    const hx_experts &experts = experts_of(args, kind);
    job.products[INWARD][kind] = product_of(experts.gate, experts.up, args.width);
    job.products[OUTWARD][kind] = product_of(experts.down, experts.down, experts.gate.rows);
    const int units = slots_of(args, kind) * (int)experts.gate.rows / UNIT;
    job.hidden[kind] = {.units = units,
                        .units_per_block = (int)hx_ceil_div(units, blocks),
                        .units_per_slot = Divisor::of(hx_max(experts.gate.rows / UNIT, 1)),
                        .first_message = job.hidden_messages};
    job.hidden_messages += 2 * units;
}

int runs_of(const Moe &job, const hx_moe_args &args, int phase, int kind) {
    return phase == INWARD ? 2 * job.hidden[kind].units_per_block : slots_of(args, kind);
}

void number_strips(Moe &job, const hx_moe_args &args, int blocks) {
    int output_rows = (int)hx_ceil_div(args.width, blocks);
    for (int kind = !slots_of(args, SHARED_EXPERT); kind < KINDS; kind++) {
        output_rows = (int)hx_round_up(output_rows, WARP >> job.products[OUTWARD][kind].lane_bits);
    }
    int strips = 0;
    for (int phase = 0; phase < PHASES; phase++) {
        for (int kind = 0; kind < KINDS; kind++) {
            Product &product = job.products[phase][kind];
            const int runs = runs_of(job, args, phase, kind);
            product.run_rows = phase == INWARD ? UNIT : output_rows;
            product.strips_per_run =
                Divisor::of(hx_ceil_div(product.run_rows, WARP >> product.lane_bits));
            product.first_strip = strips;
            strips += runs * product.strips_per_run.value;
            const int widest = (int)hx_max(product.row_bytes[0], product.row_bytes[1]);
            job.buffer_bytes = (int)hx_max(
                job.buffer_bytes, runs ? strip_buffer_bytes(product.lane_bits, widest) : 0);
        }
        job.end_strip[phase] = strips;
    }
}

int lay_out_shared(Moe &job, const hx_moe_args &args) {
    SharedLayout layout = {MOE_WARPS * job.buffer_bytes};
    const int input_at = layout.take(input_group_offset(job.width / GROUP));
    for (int kind = 0; kind < KINDS; kind++) {
        Product &outward = job.products[OUTWARD][kind];
        job.products[INWARD][kind].input_at = input_at;
        outward.input_stride = input_group_offset(outward.columns / GROUP);
        outward.input_at = layout.take(slots_of(args, kind) * outward.input_stride);
        for (int phase = 0; phase < PHASES; phase++) {
            Product &product = job.products[phase][kind];
            product.results_at =
                layout.take(runs_of(job, args, phase, kind) * product.run_rows * sizeof(float));
        }
    }
    job.notes_at = layout.take(sizeof(Notes));
    job.scores_at = layout.take(2 * job.scores * sizeof(float)); /* and room to rank them */
    job.ids_at = layout.take(job.top_k * sizeof(int32_t));
    job.weights_at = layout.take(job.top_k * sizeof(float));
    return layout.used;
}

} // namespace

int plan_moe(Moe &job, const hx_moe_args &args, const Gpu &gpu) {
    if (!suits_kernel(args, gpu)) {
        return 0;
    }
    job = {
        .input = args.input.data,
        .input_type = args.input.type,
        .norm = args.input_norm,
        .width = (int)args.width,
        .inverse_width = 1 / (float)args.width,
        .experts = (int)args.experts,
        .top_k = (int)args.top_k,
        .activation = args.activation,
        .output = args.output.data,
        .output_type = args.output.type,
        .output_scale = args.output_scale,
        .accumulate = args.accumulate,
        .router = args.router,
        .shared_gate = args.shared_gate,
        .scores = (int)(args.router.rows + args.shared_gate.rows),
        .route = *args.routing,
        .mailbox = gpu.mailbox,
        .bulk = gpu.hopper,
    };
    while (job.scores <= gpu.multiprocessors * (MOE_WARPS >> (job.score_warp_bits + 1)) &&
           1 << job.score_warp_bits < MOE_WARPS) {
        job.score_warp_bits++;
    }
    for (int kind = 0; kind < KINDS; kind++) {
        describe_experts(job, args, kind, gpu.multiprocessors);
    }
    number_strips(job, args, gpu.multiprocessors);
    const int shared_bytes = lay_out_shared(job, args);
    const bool fits = shared_bytes <= (int)shared_limit(gpu) &&
                      job.products[OUTWARD][ROUTED_EXPERTS].run_rows <= MOE_THREADS;
    return fits ? shared_bytes : 0;
}

} // namespace hx
