/* The megakernel's residual addition and RMSNorm, for the layers whose matmuls can't do them. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_ADD_NORM_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_ADD_NORM_CUH

#include "kernel/cuda/megakernel/block.cuh"

namespace hx {
namespace mega {

HX_DEVICE void load(const AddNorm &op) {
    for (const hx_norm &norm : {op.addend_norms[0], op.addend_norms[1], op.sum_norm, op.norm}) {
        if (norm.weight && control().rank == 0) {
            prefetch_by_warp(norm.weight, op.columns * sizeof(float));
        }
    }
}

/* A thread's part of a row. It is 0 past the row's end, and if there is no row. */
struct RowPart {
    Mail<Quad> quads[AddNorm::QUADS];

    static HX_DEVICE int column(int i) {
        return 4 * (threadIdx.x + i * CONSUMERS);
    }

    HX_DEVICE RowPart(const float *row, int columns) {
#pragma unroll
        for (int i = 0; i < AddNorm::QUADS; i++) {
            if (row && column(i) < columns) {
                quads[i].ask(row + column(i));
            }
        }
    }

    /* A norm without weights changes nothing. Each of an instruction's norms has its own number. */
    HX_DEVICE void normalize(const hx_norm &norm, const RowPart &weights, int columns, int number) {
        if (!norm.weight) {
            return;
        }
        float squares = 0;
#pragma unroll
        for (const Mail<Quad> &quad : quads) {
            squares = dot(quad.value, quad.value, squares);
        }
        float *parts = shared_at<float>(this_launch().layout.results_at) + number * CONSUMER_WARPS;
        const float factor = norm_factor(norm, sum_warps(parts, sum_lanes(squares)), columns);
#pragma unroll
        for (int i = 0; i < AddNorm::QUADS; i++) {
            quads[i].value = quads[i].value * weights.quads[i].value * factor;
        }
    }

    HX_DEVICE void add(const RowPart &other, float scale) {
#pragma unroll
        for (int i = 0; i < AddNorm::QUADS; i++) {
            quads[i].value = (quads[i].value + other.quads[i].value) * scale;
        }
    }

    HX_DEVICE void publish_to(float *row, int columns) const {
#pragma unroll
        for (int i = 0; i < AddNorm::QUADS; i++) {
            if (row && column(i) < columns) {
                publish(row + column(i), quads[i].value);
            }
        }
    }
};

HX_DEVICE void add_addends(const AddNorm &op, RowPart &row) {
    const int columns = op.columns;
    const RowPart sum_weights(op.sum_norm.weight, columns);
    RowPart sum(nullptr, 0);
#pragma unroll 1
    for (int i = 0; i < 2 && op.addends[i].row; i++) {
        const RowPart weights(op.addend_norms[i].weight, columns);
        RowPart addend(op.addends[i].row, columns);
        await(addend.quads, op.addends[i].is_mail);
        addend.normalize(op.addend_norms[i], weights, columns, i);
        sum.add(addend, 1);
    }
    sum.normalize(op.sum_norm, sum_weights, columns, 2);
    await(row.quads, op.input.is_mail);
    row.add(sum, op.scale);
    row.publish_to(op.sum.row, columns);
}

HX_DEVICE void consume(const AddNorm &op) {
    if (control().rank != this_launch().team.value - 1) {
        return;
    }
    sync_consumers(); /* the instruction ahead may still be reading its results */
    RowPart row(op.input.row, op.columns);
    if (op.sum.row) {
        add_addends(op, row);
    }
    if (op.output.row) {
        const RowPart weights(op.norm.weight, op.columns);
        await(row.quads, op.input.is_mail);
        row.normalize(op.norm, weights, op.columns, 3);
        row.publish_to(op.output.row, op.columns);
    }
}

} // namespace mega
} // namespace hx

#endif
