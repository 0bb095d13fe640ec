/* The megakernel's steps in a mixer of residual streams, other than its two matmuls. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_STREAMS_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_STREAMS_CUH

#include "kernel/cuda/megakernel/row.cuh"

namespace hx {
namespace mega {

/* The block has none unless this is below the count of streams. */
HX_DEVICE int own_stream() {
    return this_launch().team.value - 1 - control().rank;
}

HX_DEVICE void load(const Inject &op) {
    if (own_stream() < op.count) {
        prefetch_floats(op.norm.weight + own_stream() * op.width, op.width);
    }
}

HX_DEVICE void consume(const Inject &op, int) {
    const int stream = own_stream(), width = op.width, first = stream * width;
    if (stream >= op.count) {
        return;
    }
    sync_consumers(); /* the instruction ahead may still be reading its results */
    const RowPart weights(op.norm.weight + first, width);
    RowPart own(op.old_streams.row ? op.old_streams.row + first : nullptr, width);
    RowPart result(op.result.row, width);
    const float share =
        op.injection.row ? activate(HX_ACTIVATION_SIGMOID, fetch(op.injection, stream), 2) : 1;
    await(own.quads, op.old_streams.is_mail);
    await(result.quads, op.result.is_mail);
    result.add({}, share);
    own.add(result, 1);
    own.publish_to(op.streams.row + first, width);
    own.normalize(op.norm, weights, width, 0);
    own.add({}, __fdividef(1, (float)op.count));
    own.publish_to(op.normalized.row + first, width);
}

HX_DEVICE void load(const Blend &) {}

HX_DEVICE void blend_quad(const Blend &op, int column, bool exists) {
    Mail<Quad> mail[2 * Blend::MOST];
#pragma unroll
    for (int i = 0; i < Blend::MOST; i++) {
        if (exists && i < op.count) {
            mail[2 * i].ask(op.gates.row + i * op.width + column);
            mail[2 * i + 1].ask(op.values.row + i * op.width + column);
        }
    }
    await(mail);
    Quad sum = {};
#pragma unroll
    for (int i = 0; i < Blend::MOST; i++) {
        sum = sum + activate(HX_ACTIVATION_SIGMOID, mail[2 * i].value, mail[2 * i + 1].value);
    }
    if (exists) {
        publish(op.output.row + column, sum);
    }
    if (exists && op.cleared.row) {
        publish(op.cleared.row + column, Quad{});
    }
}

HX_DEVICE void consume(const Blend &op, int warp) {
    deal_quads(op.width, warp, [&](int column, bool exists) { blend_quad(op, column, exists); });
}

} // namespace mega
} // namespace hx

#endif
