/* One token through a whole mixture-of-experts layer, in one kernel with a block on every
 * multiprocessor. As separate kernels, each step would wait for a launch and then for its first
 * weights, with the memory idle in between. Here the weights stream without a break from the moment
 * that the experts are known.
 *
 * 1. Each block makes a score or a few, and posts them. Every block then routes for itself.
 * 2. Each makes some units of hidden values, and posts them, already quantized.
 * 3. Each makes some outputs, summed over the slots.
 *
 * Warps take turns at the block's strips, and start copying their next one as soon as their buffer
 * is free, also across these steps. */
#include "kernel/cuda/matmul.cuh"
#include "kernel/cuda/matvec_input.cuh"
#include "kernel/cuda/moe.cuh"
#include "kernel/cuda/route.cuh"
#include "kernel/cuda/strip.cuh"

namespace hx {
namespace {

extern __shared__ __align__(16) char shared[];

template <typename T>
HX_DEVICE T *shared_at(int offset) {
    return reinterpret_cast<T *>(shared + offset);
}

HX_DEVICE Notes &notes_of(const Moe &job) {
    return *shared_at<Notes>(job.notes_at);
}

HX_DEVICE StripCopier copier_of(const Moe &job) {
    return {reinterpret_cast<Signal *>(notes_of(job).signals) + warp_id(), job.bulk};
}

/* ---- Routing -------------------------------------------------------------------------------- */

/* The score that this thread's warp works on. */
struct Score {
    int index;
    hx_type type;
    const char *weights;

    HX_DEVICE explicit Score(const Moe &job)
        : index(blockIdx.x + (warp_id() >> job.score_warp_bits) * gridDim.x) {
        const bool routes = index < (int)job.router.rows;
        type = routes ? job.router.type : job.shared_gate.type;
        weights = routes ? expert_weights(job.router, 0) + (int64_t)index * row_bytes(job)
                         : expert_weights(job.shared_gate, 0);
        settle(index, weights);
    }

    HX_DEVICE int row_bytes(const Moe &job) const {
        return job.width * (type == HX_F32 ? 4 : 2);
    }

    static HX_DEVICE int thread(const Moe &job) {
        return threadIdx.x & ((WARP << job.score_warp_bits) - 1);
    }

    HX_DEVICE void prefetch(const Moe &job) const {
        if (index < job.scores && thread(job) < WARP) {
            prefetch_by_warp(weights, row_bytes(job));
        }
    }

    /* The norm's factor and the bias are left to those who collect it. */
    HX_DEVICE void post(const Moe &job, const Mail &mail) const {
        const int end = index < job.scores ? job.width : 0;
        float sum = 0;
#pragma unroll 2
        for (int first = 4 * thread(job); first < end; first += 4 * WARP << job.score_warp_bits) {
            const Quad row = load_aligned_quad(weights, type, first);
            const Quad scales = job.norm.weight ? load_aligned_quad(job.norm.weight, HX_F32, first)
                                                : Quad{1, 1, 1, 1};
            sum = dot(load_aligned_quad(job.input, job.input_type, first), row * scales, sum);
        }
        float *parts = notes_of(job).score_parts + warp_id();
        sum = sum_lanes(sum);
        if (lane_id() == 0) {
            *parts = sum;
        }
        __syncthreads();
        if (thread(job) < WARP && index < job.scores) {
            sum = sum_lanes(lane_id() >> job.score_warp_bits ? 0 : parts[lane_id()], MOE_WARPS);
            if (lane_id() == 0) {
                mail.post(job.hidden_messages + index, __float_as_uint(sum));
            }
        }
    }
};

/* Quantizes the input, and gives the norm's factor, which waits for the results. */
HX_DEVICE float stage_input(const Moe &job) {
    float squares = 0;
#pragma unroll 1
    for (int eighth = threadIdx.x; 8 * (eighth - lane_id()) < job.width; eighth += MOE_THREADS) {
        const bool wanted = 8 * eighth < job.width;
        Quad values[2], scales[2];
        load_aligned_quads(values, job.input, job.input_type, wanted ? 8 * eighth : 0, 4);
        if (job.norm.weight) {
            load_aligned_quads(scales, job.norm.weight, HX_F32, wanted ? 8 * eighth : 0, 4);
            squares += wanted ? dot(values[0], values[0]) + dot(values[1], values[1]) : 0;
            values[0] = values[0] * scales[0];
            values[1] = values[1] * scales[1];
        }
        const QuantizedEight eight(values[0], values[1]);
        if (wanted) {
            eight.store(shared + job.products[INWARD][0].input_at, eighth);
        }
    }
    squares = sum_lanes(squares);
    if (lane_id() == 0) {
        notes_of(job).squares[warp_id()] = squares;
    }
    __syncthreads();
    return job.norm.weight
               ? rsqrtf(sum_sixteen(notes_of(job).squares) * job.inverse_width + job.norm.epsilon)
               : 1;
}

/* Leaves the scores, the ids and the slots' weights in shared memory. */
HX_DEVICE void choose_experts(const Moe &job, const Mail &mail, float factor) {
    float *scores = shared_at<float>(job.scores_at);
    int32_t *ids = shared_at<int32_t>(job.ids_at);
    float *weights = shared_at<float>(job.weights_at);
    const int rows = (int)job.router.rows;
    mail.collect<MOE_THREADS, 1>(job.hidden_messages, job.scores, [&](int i, const uint4 &message) {
        const float *bias = i < rows ? job.router.bias : job.shared_gate.bias;
        scores[i] = __uint_as_float(message.x) * factor + (bias ? bias[i < rows ? i : 0] : 0);
    });
    if (rows > 0) {
        __syncthreads();
        if (warp_id() == 0) {
            route_token(job.route, scores, scores + job.scores, ids, weights);
        }
    } else if (threadIdx.x < job.top_k) {
        ids[threadIdx.x] = job.route.expert_ids[threadIdx.x];
        weights[threadIdx.x] = job.route.slot_weights[threadIdx.x];
    }
    __syncthreads();
}

HX_DEVICE void report_choice(const Moe &job) {
    if (blockIdx.x == 0 && job.router.rows > 0 && threadIdx.x < job.top_k) {
        job.route.expert_ids[threadIdx.x] = shared_at<int32_t>(job.ids_at)[threadIdx.x];
        job.route.slot_weights[threadIdx.x] = shared_at<float>(job.weights_at)[threadIdx.x];
    }
}

/* ---- Strips --------------------------------------------------------------------------------- */

/* A warp's strip, and this lane's part in it. Offsets are into shared memory. */
struct Strip {
    int number;
    int product; /* KINDS * phase + kind */
    int part, slot, first_row;
    int rows; /* not above 0 if there is nothing to multiply */
    int row_at, input_at, result_at;
    float bias;

    HX_DEVICE const Product &product_in(const Moe &job) const {
        return (&job.products[0][0])[product];
    }

    HX_DEVICE bool is_routed() const {
        return product % KINDS == ROUTED_EXPERTS;
    }

    HX_DEVICE void locate(const Moe &job, int new_number) {
        number = new_number;
        product = (number >= job.products[INWARD][ROUTED_EXPERTS].first_strip) +
                  (number >= job.end_strip[INWARD]) +
                  (number >= job.products[OUTWARD][ROUTED_EXPERTS].first_strip);
        const Product &own = product_in(job);
        const Hidden &hidden = job.hidden[product % KINDS];
        const int strip_rows = WARP >> own.lane_bits;
        int run = number - own.first_strip;
        const int row_in_run = own.strips_per_run.split_off(run) * strip_rows;
        bool exists = number < job.end_strip[OUTWARD];
        part = run & 1;
        if (product < KINDS) {
            slot = blockIdx.x * hidden.units_per_block + (run >> 1);
            exists = slot < hidden.units;
            first_row = hidden.units_per_slot.split_off(slot) * UNIT + row_in_run;
        } else {
            slot = run;
            first_row = blockIdx.x * own.run_rows + row_in_run;
        }
        rows = exists ? min(strip_rows, (int)own.weights[0].rows - first_row) : 0;
        const int row = lane_id() >> own.lane_bits;
        row_at = warp_id() * job.buffer_bytes + min(row, rows - 1) * own.row_bytes[part];
        input_at = own.input_at + slot * own.input_stride;
        result_at = own.results_at + (run * own.run_rows + row_in_run + row) * (int)sizeof(float);
    }

    HX_DEVICE void start_copy(const Moe &job) {
        const int expert = rows > 0 && is_routed() ? shared_at<int32_t>(job.ids_at)[slot] : 0;
        rows = (unsigned)expert < (unsigned)job.experts ? rows : 0;
        if (rows <= 0) {
            return;
        }
        const hx_weights &weights = product_in(job).weights[part];
        const int row_bytes = product_in(job).row_bytes[part];
        row_at +=
            copier_of(job).start(shared + warp_id() * job.buffer_bytes,
                                 expert_weights(weights, expert) + (int64_t)first_row * row_bytes,
                                 rows * row_bytes, first_row + rows == (int)weights.rows);
        const int row = first_row + min(lane_id() >> product_in(job).lane_bits, rows - 1);
        bias = weights.bias ? weights.bias[expert * weights.rows + row] : 0;
    }

    /* `copies` counts those that the warp has waited for. */
    HX_DEVICE void multiply(const Moe &job, float factor, int &copies) const {
        const Product &own = product_in(job);
        const int lanes = 1 << own.lane_bits;
        const int lane = lane_id() & (lanes - 1);
        float result = 0;
        if (rows > 0) {
            copier_of(job).await(copies++);
            const float sum = dot_quantized(shared + row_at, own.weights[part].type,
                                            shared + input_at, own.columns, lane, lanes);
            result = sum_lanes(sum, lanes) * factor + bias;
        }
        if (lane == 0) {
            *shared_at<float>(result_at) = result;
        }
        __syncwarp();
    }
};

/* ---- Hidden values and outputs -------------------------------------------------------------- */

/* Each kind of expert has half of the warps, and a thread makes eight values. */
HX_DEVICE void post_hidden(const Moe &job, const Mail &mail) {
    constexpr int THREADS = MOE_THREADS / KINDS;
    const int kind = threadIdx.x / THREADS;
    const Hidden &hidden = job.hidden[kind];
    const int first = 2 * blockIdx.x * hidden.units_per_block;
    const int count = min(2 * hidden.units_per_block, 2 * hidden.units - first);
#pragma unroll 1
    for (int eighth = threadIdx.x % THREADS; eighth - lane_id() < count; eighth += THREADS) {
        const int own = eighth < count ? eighth : 0;
        const Quad *gate = shared_at<Quad>(job.products[INWARD][kind].results_at) +
                           (own >> 1) * (2 * UNIT / 4) + (own & 1) * 2;
        const Quad *up = gate + UNIT / 4;
        const QuantizedEight eight(activate(job.activation, gate[0], up[0]),
                                   activate(job.activation, gate[1], up[1]));
        if (eighth < count) {
            mail.post(hidden.first_message + first + eighth, eight.codes.x, eight.codes.y,
                      __float_as_uint(eight.scale_or_sum));
        }
    }
}

HX_DEVICE void collect_hidden(const Moe &job, const Mail &mail) {
    mail.collect<MOE_THREADS, 3>(0, job.hidden_messages, [&](int index, const uint4 &message) {
        const int kind = index >= job.hidden[ROUTED_EXPERTS].first_message;
        const Product &product = job.products[OUTWARD][kind];
        int slot = (index - job.hidden[kind].first_message) >> 1;
        const int unit = job.hidden[kind].units_per_slot.split_off(slot);
        QuantizedEight({message.x, message.y}, __uint_as_float(message.z))
            .store(shared + product.input_at + slot * product.input_stride, 2 * unit + (index & 1));
    });
}

HX_DEVICE float sum_slots(const Moe &job) {
    const Product &routed = job.products[OUTWARD][ROUTED_EXPERTS];
    const float *results = shared_at<float>(routed.results_at) + threadIdx.x;
    float sum = 0;
#pragma unroll 4
    for (int slot = 0; slot < job.top_k; slot++) {
        const bool used = (unsigned)shared_at<int32_t>(job.ids_at)[slot] < (unsigned)job.experts;
        sum +=
            (used ? shared_at<float>(job.weights_at)[slot] : 0) * results[slot * routed.run_rows];
    }
    if (job.hidden[SHARED_EXPERT].units > 0) {
        const float result =
            shared_at<float>(job.products[OUTWARD][SHARED_EXPERT].results_at)[threadIdx.x];
        sum += job.shared_gate.rows == 0
                   ? result
                   : activate(HX_ACTIVATION_SIGMOID,
                              shared_at<float>(job.scores_at)[job.scores - 1], result);
    }
    return sum * job.output_scale;
}

__global__ void __launch_bounds__(MOE_THREADS, 2)
    moe_kernel(const __grid_constant__ Moe job, uint64_t *clock) {
    const int output_rows = job.products[OUTWARD][ROUTED_EXPERTS].run_rows;
    const int output = blockIdx.x * output_rows + threadIdx.x;
    const bool writes = threadIdx.x < output_rows && output < job.width;
    const Score score(job);
    Strip strip;
    strip.locate(job, warp_id());
    settle(strip.rows, strip.slot, strip.first_row, strip.row_at, strip.input_at, strip.result_at);
    copier_of(job).prepare();
    score.prefetch(job);
    if (job.norm.weight && blockIdx.x == 0 && warp_id() == 0) {
        prefetch_by_warp(job.norm.weight, job.width * 4);
    }
    await_inputs(job, clock);

    const Mail mail(job.mailbox);
    score.post(job, mail);
    if (!strip.is_routed()) {
        strip.start_copy(job);
    }
    const float factor = stage_input(job);
    choose_experts(job, mail, factor);
    if (strip.is_routed()) {
        strip.start_copy(job);
    }
    const float earlier =
        job.accumulate && writes ? load_value(job.output, job.output_type, output) : 0;
    report_choice(job);
    mail.close();

    int copies = 0;
#pragma unroll 1
    for (int phase = INWARD; phase < PHASES; phase++) {
        while (strip.number < job.end_strip[phase]) {
            strip.multiply(job, phase == INWARD ? factor : 1, copies);
            strip.locate(job, strip.number + MOE_WARPS);
            strip.start_copy(job);
        }
        __syncthreads();
        if (phase == INWARD) {
            post_hidden(job, mail);
            collect_hidden(job, mail);
            __syncthreads();
        }
    }
    if (writes) {
        store_value(job.output, job.output_type, output, earlier + sum_slots(job));
    }
}

} // namespace

bool try_moe(hx_queue *queue, const hx_moe_args *args, hx_status *status) {
    const Gpu &gpu = gpu_of(queue);
    Moe job;
    size_t shared_bytes = plan_moe(job, *args, gpu);
    if (shared_bytes == 0) {
        return false;
    }
    *status = hx_queue_claim(queue, &queue->workspace);
    if (*status == HX_OK) {
        const Grid grid = {.blocks = gpu.multiprocessors,
                           .threads = MOE_THREADS,
                           .shared_bytes = shared_bytes,
                           .all_at_once = true};
        *status = launch(queue, moe_kernel, grid, job);
    }
    return true;
}

} // namespace hx
