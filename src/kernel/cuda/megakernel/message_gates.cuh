/* The megakernel's message gates. Their weights go from L2 to registers while the inputs are still
 * on their way. */
#ifndef HX_KERNEL_CUDA_MEGAKERNEL_MESSAGE_GATES_CUH
#define HX_KERNEL_CUDA_MEGAKERNEL_MESSAGE_GATES_CUH

#include "kernel/cuda/megakernel/row.cuh"
#include "kernel/cuda/rows/message_gates.cuh"

namespace hx {
namespace mega {

/* A block's part in one gate. */
class GateBlock {
    static constexpr int COLUMN_LANES = 8; /* that share a row of `forget` and `gain` */
    static constexpr int LANE_QUADS = 2;

    const MessageGates &op;
    int member, gate;

    HX_DEVICE const float *down_row(int row) const {
        return row < op.rank ? op.down[gate] + 2 * row * op.width : nullptr;
    }

    HX_DEVICE int first_column() const {
        return min(member * op.columns_each, op.width);
    }

    HX_DEVICE int end_column() const {
        return min((member + 1) * op.columns_each, op.width);
    }

    /* Two of the block's values of g. */
    HX_DEVICE void multiply_down(int first_row, RowSums &sums) const {
        const int width = op.width;
        const RowPart scales(op.norm.weight, width);
        RowPart weights[2][2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const float *row = down_row(first_row + i * op.group);
            weights[i][0] = RowPart(row, width);
            weights[i][1] = RowPart(row ? row + width : nullptr, width);
        }
        RowPart pair[] = {{op.inputs[gate].row, width}, {op.messages[gate].row, width}};
        Quad terms[2] = {};
#pragma unroll
        for (int half = 1; half >= 0; half--) {
            await(pair[half].quads, (half ? op.messages : op.inputs)[gate].is_mail);
            terms[1].at[half] = pair[half].times(pair[half]);
            pair[half].scale(scales, 1);
            terms[0].at[half] = pair[half].times(weights[0][half]);
            terms[0].at[2 + half] = pair[half].times(weights[1][half]);
        }
        sums.sum(terms);
        const bool is_second = lane_id() % 2;
        const auto half_of_g = [&](int half) {
            return (is_second ? terms[0].at[2 + half] : terms[0].at[half]) *
                   rsqrtf(__fdividef(terms[1].at[half], (float)width) + op.norm.epsilon);
        };
        const float own = half_of_g(0) + half_of_g(1);
        if (const int row = first_row + is_second * op.group; threadIdx.x < 2 && row < op.rank) {
            publish(op.g.row + gate * op.rank + row, own);
        }
        __syncwarp();
    }

    HX_DEVICE void blend(int column, bool exists) const {
        Mail<Quad> g[LANE_QUADS];
        Quad forget[LANE_QUADS] = {}, gain[LANE_QUADS] = {};
        Mail<float> input, message;
        input.ask(op.inputs[gate].row + column);
        message.ask(op.messages[gate].row + column);
#pragma unroll
        for (int i = 0; i < LANE_QUADS; i++) {
            if (const int first = 4 * (i * COLUMN_LANES + lane_id() % COLUMN_LANES);
                first < op.rank) {
                peek(forget[i], op.forget[gate] + column * op.rank + first);
                peek(gain[i], op.gain[gate] + column * op.rank + first);
                g[i].ask(op.g.row + gate * op.rank + first);
            }
        }
        const float own = await(input, op.inputs[gate].is_mail);
        const float told = await(message, op.messages[gate].is_mail);
        await(g);
        const auto times_g = [&](const Quad(&row)[LANE_QUADS]) {
            return sum_lanes(dot(row[0], g[0].value, dot(row[1], g[1].value)), COLUMN_LANES);
        };
        const float output = blended(own, told, times_g(forget), times_g(gain));
        if (exists && lane_id() % COLUMN_LANES == 0) {
            publish(op.outputs[gate].row + column, output);
        }
        __syncwarp();
    }

  public:
    HX_DEVICE explicit GateBlock(const MessageGates &op) : op(op), member(control().rank) {
        gate = op.count.split_off(member);
    }

    HX_DEVICE bool has_work() const {
        return member < op.group;
    }

    HX_DEVICE void prefetch_weights() const {
#pragma unroll 1
        for (int row = member; row < op.rank; row += op.group) {
            prefetch_floats(down_row(row), 2 * op.width);
        }
        for (const float *matrix : {op.forget[gate], op.gain[gate]}) {
            prefetch_floats(matrix + first_column() * op.rank,
                            (end_column() - first_column()) * op.rank);
        }
    }

    HX_DEVICE void run(int warp) const {
        constexpr int WARP_COLUMNS = WARP / COLUMN_LANES;
        RowSums sums;
#pragma unroll 1
        for (int row = member; row < op.rank; row += 2 * op.group) {
            multiply_down(row, sums);
        }
        const int end = end_column();
#pragma unroll 1
        for (int first = first_column() + warp * WARP_COLUMNS; first < end;
             first += CONSUMER_WARPS * WARP_COLUMNS) {
            const int column = first + lane_id() / COLUMN_LANES;
            blend(min(column, end - 1), column < end);
        }
    }
};

HX_DEVICE void load(const MessageGates &op) {
    if (const GateBlock block(op); block.has_work()) {
        block.prefetch_weights();
    }
}

HX_DEVICE void consume(const MessageGates &op, int warp) {
    if (const GateBlock block(op); block.has_work()) {
        block.run(warp);
    }
}

} // namespace mega
} // namespace hx

#endif
