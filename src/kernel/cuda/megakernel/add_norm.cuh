/* The megakernel's residual addition and RMSNorm, for the layers whose matmuls can't do them. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_ADD_NORM_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_ADD_NORM_CUH

#include "kernel/cuda/megakernel/row.cuh"

namespace hx {
namespace mega {

HX_DEVICE void load(const AddNorm &op) {
    for (const hx_norm &norm : {op.addend_norms[0], op.addend_norms[1], op.sum_norm, op.norm}) {
        if (control().rank == 0) {
            prefetch_floats(norm.weight, op.columns);
        }
    }
}

HX_DEVICE void add_addends(const AddNorm &op, RowPart &row) {
    const int columns = op.columns;
    const RowPart sum_weights(op.sum_norm.weight, columns);
    RowPart sum;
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

HX_DEVICE void consume(const AddNorm &op, int) {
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
