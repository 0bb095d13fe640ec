/* Turns a mixer of residual streams into five of the megakernel's instructions, or declines it. */
#include "kernel/cuda/megakernel/run.cuh"

namespace hx {
namespace mega {
namespace {

void append_inject(Run &run, const hx_inject_streams_args &args) {
    const int64_t floats = args.count * args.width;
    Inject op = {.norm = args.norm, .count = (int)args.count, .width = (int)args.width};
    if (args.injection || !args.result) {
        op.old_streams = run.read_quads(args.streams, floats * sizeof(float), floats);
    }
    if (args.result) {
        op.result = run.read_quads(args.result, args.width * sizeof(float), args.width);
    }
    if (args.injection) {
        op.injection = run.read(args.injection, args.injection_stride * sizeof(float), args.count);
    }
    op.streams = run.write(args.streams, floats * sizeof(float), floats);
    op.normalized = run.write(args.normalized, floats * sizeof(float), floats);
    need(run.needs.results, CONSUMER_WARPS * sizeof(float));
    run.append(Opcode::INJECT, Inject::OPERANDS).inject = op;
}

void append_blend(Run &run, const hx_matrix &gates, const hx_matrix &values, int64_t count,
                  int64_t width, const hx_matrix &output, float *cleared) {
    const Blend op = {
        run.read_quads(gates.data, gates.row_stride, count * width),
        run.read_quads(values.data, values.row_stride, count * width),
        run.write(output.data, output.row_stride, width),
        cleared ? run.write(cleared, output.row_stride, width) : Operand{},
        (int)count,
        (int)width,
    };
    run.append(Opcode::BLEND, Blend::OPERANDS).blend = op;
}

bool append_matmul(Run &run, const hx_weights &first, const hx_weights &second, int64_t columns,
                   const hx_matrix &input, const hx_matrix &output) {
    return lower(run, hx_matmul_plan{.args = {.weights = {first, second},
                                              .columns = columns,
                                              .experts = 1,
                                              .tokens = run.tokens,
                                              .input = input,
                                              .top_k = 1,
                                              .output = output,
                                              .output_scale = 1}});
}

hx_matrix rows_of(float *data, int64_t step) {
    return {data, HX_F32, step * (int64_t)sizeof(float)};
}

} // namespace

/* The arguments are those that can_mix_streams allows. Its kernels are quicker for several tokens,
 * which share their weights there. SiLU is a blend of `low` with itself, which waits in the
 * output's place. */
bool lower(Run &run, const hx_mix_streams_args &args) {
    const hx_inject_streams_args &first = args.first;
    const int64_t columns = first.count * first.width;
    const hx_matrix normalized = rows_of(first.normalized, columns);
    const hx_matrix low = rows_of(args.low, args.rank + first.count);
    const hx_matrix gates = rows_of(args.gates, columns),
                    output = rows_of(args.output, first.width);
    if (first.tokens > 1 || !run.admit(first.tokens) || !run.require(Edition::FIRST) ||
        first.count > Blend::MOST || first.count > run.team() || first.width > MOST_ROW_COLUMNS) {
        return false;
    }
    append_inject(run, first);
    if (!append_matmul(run, args.down[0], args.down[1], columns, normalized, low)) {
        return false;
    }
    append_blend(run, low, low, 1, args.rank, output, nullptr);
    if (!append_matmul(run, args.up, {}, args.rank, output, gates)) {
        return false;
    }
    append_blend(run, gates, normalized, first.count, first.width, output, args.cleared);
    return run.has_room();
}

} // namespace mega
} // namespace hx
