/* Divides a matmul for few pairs between the blocks and warps of the matvec kernel. */
#include "kernel/cuda/matmul/matvec.cuh"
#include "kernel/cuda/mbarrier.cuh"

namespace hx {
namespace {

int64_t widest_row(const Matvec &job) {
    return hx_max(job.row_bytes[0], hx_max(job.row_bytes[1], job.row_bytes[2]));
}

void set_lanes(Matvec &job, int bits) {
    job.lanes = StripLanes::of(bits, job.args.weights[0].type, job.args.columns);
    job.strip_bytes = (int)hx_round_up(job.lanes.rows() * widest_row(job) + 15, 16);
}

/* Where there are strips to spare, a lane takes more than usual, as a block would otherwise spend
 * its time on the input. */
int choose_lane_bits(const Matvec &job, int multiprocessors, int64_t shared_bytes) {
    constexpr int MOST_LANE_BYTES = 400;
    const int64_t spare_strips = job.gated ? 40 : 48; /* for each multiprocessor */
    const int64_t widest = widest_row(job);
    const int64_t rows = job.output_rows.value * job.sources() * hx_matmul_width(&job.args);
    const int64_t room = hx_min(shared_bytes, PORTABLE_SHARED_BYTES) * 7 / 8 -
                         (int64_t)job.inputs * job.groups_bytes();
    int bits = StripLanes::bits_for(job.args.columns, widest);
    while (bits > 0 && 2 * widest <= MOST_LANE_BYTES << bits &&
           2 * job.sources() * (WARP >> bits) * widest <= room &&
           rows >= spare_strips * multiprocessors * (WARP >> bits)) {
        bits--;
    }
    return bits;
}

/* The strips of each source in a block: so many that every multiprocessor gets the same number of
 * blocks. Where there are many rounds, smaller blocks overlap better. */
int64_t choose_strips(const Matvec &job, int multiprocessors) {
    const int64_t strips =
        job.output_rows.value * hx_ceil_div(hx_matmul_width(&job.args), job.lanes.rows());
    const int64_t each = hx_ceil_div(strips, multiprocessors);
    const int64_t most = MATVEC_WARPS / job.sources();
    const int64_t rounds = hx_ceil_div(each, most);
    return rounds > 4 ? hx_ceil_div(most, 2) : hx_ceil_div(each, rounds);
}

/* Hands out offsets in a block's shared memory. */
struct SharedLayout {
    int used = 0;

    int take(int64_t bytes) {
        const int at = used;
        used += (int)hx_round_up(bytes, 16);
        return at;
    }
};

/* Gives the bytes of shared memory. */
int lay_out_shared(Matvec &job) {
    bool floats = false;
    bool groups = false;
    for (int part = 0; part < hx_matmul_parts(&job.args); part++) {
        (hx_type_is_float(job.args.weights[part].type) ? floats : groups) = true;
        job.codebooks.cover(job.args.weights[part].type);
    }
    SharedLayout layout = {job.sources() * job.strips.value * job.strip_bytes};
    job.groups_at = groups ? layout.take(job.inputs * job.groups_bytes()) : 0;
    job.floats_at = floats ? layout.take(job.inputs * job.args.columns * sizeof(float)) : 0;
    job.codebooks.at = layout.take(job.codebooks.bytes());
    job.squares_at = layout.take(MATVEC_WARPS * sizeof(float));
    job.barriers_at = layout.take(MATVEC_WARPS * sizeof(Mbarrier));
    job.results_at = layout.take(job.sources() * job.run_length() * sizeof(float));
    return layout.used;
}

/* Gives the runs in one output row. */
int number_runs(Matvec &job) {
    int runs = 0;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        job.first_run[part] = runs;
        if (part == 0 || (!job.gated && part < hx_matmul_parts(&job.args))) {
            runs += (int)hx_ceil_div(job.args.weights[part].rows, job.run_length());
        }
    }
    return runs;
}

/* With as many strips as `most_bytes` of shared memory hold. It has no blocks if that is none. */
Grid fit_strips(Matvec &job, const Gpu &gpu, int most_bytes) {
    /* Registers hold two full blocks. Where shared memory holds four, helpers would crowd them out.
     */
    const int most_helpers =
        gpu.most_shared_bytes >= 4 * gpu.shared_bytes ? MATVEC_WARPS / 2 : MATVEC_WARPS;
    for (int64_t strips = choose_strips(job, gpu.multiprocessors); strips > 0; strips--) {
        job.strips = Divisor::of(strips);
        const int shared_bytes = lay_out_shared(job);
        if (shared_bytes <= most_bytes) {
            const int64_t input_warps =
                hx_min(hx_ceil_div(job.inputs * job.eighths.value, WARP), most_helpers);
            return {(int64_t)number_runs(job) * job.output_rows.value,
                    (int)hx_max(input_warps, job.sources() * strips) * WARP, (size_t)shared_bytes};
        }
    }
    return {};
}

/* Where shared memory is scarce, strips get fewer rows, and in the end a block takes the room that
 * it would leave to the next kernel. */
Grid fit_grid(Matvec &job, const Gpu &gpu) {
    const int half = half_shared_limit(gpu);
    const bool is_scarce = half < PORTABLE_SHARED_BYTES;
    int bits = choose_lane_bits(job, gpu.multiprocessors, half);
    Grid grid;
    do {
        set_lanes(job, bits++);
        grid = fit_strips(job, gpu, half);
    } while (grid.blocks == 0 && is_scarce && job.lanes.rows() > 1);
    return grid.blocks == 0 && is_scarce ? fit_strips(job, gpu, gpu.shared_bytes) : grid;
}

/* Gives a grid of no blocks if the shape doesn't fit. A pair's weight goes into its up result,
 * which the clamped and capped activations don't pass through in proportion. */
Grid lay_out_grid(Matvec &job, const Gpu &gpu) {
    const hx_matmul_args &args = job.args;
    job.gated = args.activation != HX_ACTIVATION_NONE;
    job.pairs = args.slot_weights ? (int)args.top_k : 1;
    job.inputs = args.input_per_slot ? job.pairs : 1;
    if (args.columns % GROUP != 0 || args.columns > PORTABLE_SHARED_BYTES ||
        job.sources() > MATVEC_WARPS || (job.inputs > 1 && args.input_norm.weight) ||
        (args.slot_weights && (args.activation == HX_ACTIVATION_CLAMPED_SILU ||
                               args.activation == HX_ACTIVATION_CAPPED_SILU))) {
        return {};
    }
    job.output_rows = Divisor::of(args.tokens * args.top_k / job.pairs);
    job.pairs_per_input = Divisor::of(args.input_per_slot ? 1 : args.top_k);
    job.eighths = Divisor::of(args.columns / 8);
    job.inverse_columns = 1 / (float)args.columns;
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        job.row_bytes[part] = (int)hx_type_bytes(args.weights[part].type, args.columns);
        job.affine |= args.weights[part].bias || args.weight_scales[part];
    }
    return fit_grid(job, gpu);
}

/* A dense matrix that takes several waves of blocks does better with a prefetch to L2. */
bool gains_from_early_copies(const hx_matmul_args &args, const Gpu &gpu) {
    return args.expert_ids ||
           weight_bytes(args) <= (int64_t)gpu.multiprocessors * half_shared_limit(gpu);
}

} // namespace

bool plan_matvec(const Gpu &gpu, hx_matmul_plan *plan, PlannedMatmul *planned) {
    Matvec job = {plan->args};
    job.tma = gpu.has.tma;
    job.overlaps = gpu.has.pdl && plan->overlaps;
    job.output_gates = plan->output_gates;
    if (gpu.has.pdl && plan->constant_weights && !job.overlaps &&
        gains_from_early_copies(job.args, gpu)) {
        job.early_blocks = 2 * gpu.multiprocessors; /* later ones start after the wait anyway */
    }
    const Grid grid = lay_out_grid(job, gpu);
    planned->run = run_matvec;
    planned->grid = job.overlaps ? grid : spread_out(grid);
    planned->keep(job);
    plan->applies_gates = grid.blocks > 0;
    return grid.blocks > 0;
}

} // namespace hx
