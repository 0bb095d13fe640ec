/* The megakernel's Gated DeltaNet. The state goes from L2 to registers while the inputs are still
 * on their way, and back after the outputs have left. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_DELTA_NET_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_DELTA_NET_CUH

#include "kernel/cuda/delta_net/cells.cuh"
#include "kernel/cuda/megakernel/block.cuh"

namespace hx {
namespace mega {

/* Calls visit(run, head) for each of the block's. */
template <typename Visit>
HX_DEVICE void visit_heads(const DeltaNet &op, Visit visit) {
    const int blocks = this_launch().tokens * this_launch().team.value;
#pragma unroll 1
    for (int index = blockIdx.x; index < (int)op.args.sequences * op.heads.value; index += blocks) {
        int sequence = index;
        const int head = op.heads.split_off(sequence);
        /* The shuffle tells the compiler that the lanes agree. */
        visit(from_lane(hx_delta_run_of(&op.args, sequence, head), 0), head);
    }
}

HX_DEVICE void prefetch_lines(const float *start, int floats) {
#pragma unroll 1
    for (int first = 0; first < floats; first += WARP * WARP) {
        prefetch(start + min(first + WARP * lane_id(), floats - 1));
    }
}

HX_DEVICE void load(const DeltaNet &op) {
    const hx_delta_net_args &args = op.args;
    visit_heads(op, [&](const hx_delta_run &run, int head) {
        if (run.memory) {
            prefetch_by_warp(run.memory, (int)hx_delta_head_floats(DeltaNet::SIZE) * sizeof(float));
        }
#pragma unroll 1
        for (int part = 0; part < HX_DELTA_PARTS; part++) {
            prefetch_lines(args.convolution + hx_delta_first_column(&args, head, part) * args.taps,
                           DeltaNet::SIZE * (int)args.taps);
        }
        prefetch(args.decay_rates + head);
        prefetch(args.decay_biases + head);
        prefetch_lines(args.norm.weight, args.norm.weight ? DeltaNet::SIZE : 0);
    });
}

/* One head of one sequence. A thread has one channel of the convolution; the last warps repeat the
 * values'. */
class DeltaHead {
    static constexpr int SIZE = DeltaNet::SIZE, ROW_LANES = SIZE / CONSUMER_WARPS / 4;

    const DeltaNet &op;
    const hx_delta_run &run;
    const int head;
    Channel channel;
    Cells<ROW_LANES> cells;

    HX_DEVICE float *own_outputs(int token) const {
        return row_of(op.output, token) + head * SIZE + cells.first_value();
    }

    HX_DEVICE void store_state(const hx_delta_run &target) const {
        cells.store(target, SIZE);
        if (threadIdx.x < HX_DELTA_PARTS * SIZE) {
            channel.remember(op.args, target);
        }
    }

    HX_DEVICE float norm_factor_of(const Quad &outputs) const {
        float *squares = shared_at<float>(this_launch().layout.results_at);
        return norm_factor(op.args.norm,
                           sum_warps(squares, sum_lanes(dot(outputs, outputs), ROW_LANES)), SIZE);
    }

    HX_DEVICE void step(int token) {
        Mixed &mixed = *reinterpret_cast<Mixed *>(scratch());
        Gates gates(op.args, head);
        OutputFactors factors(op.args, cells.first_value());
        Mail<float> inputs[3];
        inputs[0].ask(row_of(op.qkv, token) + channel.column);
        inputs[1].ask(row_of(op.alpha, token) + head);
        inputs[2].ask(row_of(op.beta, token) + head);
        Mail<Quad> gate;
        gate.ask(row_of(op.gate, token) + head * SIZE + cells.first_value());
        await(inputs, op.qkv.is_mail);
        reinterpret_cast<float *>(mixed)[channel.place] = channel.mix(inputs[0].value);
        gates.alpha = inputs[1].value, gates.raw_beta = inputs[2].value;
        const float decay = gates.decay(), beta = gates.beta();
        factors.gates = await(gate, op.qkv.is_mail);
        const Quad gating = factors.product();
        sync_consumers();

        const Quad outputs = cells.step(mixed, SIZE, decay, beta);
        const Quad gated = outputs * gating;
        const float factor = norm_factor_of(outputs);
        if (lane_id() < ROW_LANES) {
            publish(own_outputs(token), gated * factor);
        }
    }

  public:
    HX_DEVICE DeltaHead(const DeltaNet &op, const hx_delta_run &run, int head)
        : op(op), run(run), head(head), channel{}, cells{} {}

    HX_DEVICE void advance() {
        if (run.memory) {
            channel.locate(op.args, head, min((int)threadIdx.x / SIZE, HX_DELTA_V),
                           threadIdx.x % SIZE);
            channel.seek(op.args, run, 0);
            cells.load(run, SIZE);
        }
#pragma unroll 1
        for (int token = run.first, end = run.first + run.tokens; token < end; token++) {
            if (!run.memory) {
                publish(own_outputs(token), Quad{});
                continue;
            }
            step(token);
            if (const auto copy = hx_delta_checkpoint(&op.args, run, token, head); copy.memory) {
                store_state(copy);
            }
            if (token == end - 1) {
                store_state(run);
            }
        }
    }
};

HX_DEVICE void consume(const DeltaNet &op, int) {
    visit_heads(op, [&](const hx_delta_run &run, int head) { DeltaHead(op, run, head).advance(); });
}

} // namespace mega
} // namespace hx

#endif
