/* What the kernels of Gated DeltaNet share. */
#ifndef HX_KERNEL_CUDA_DELTA_NET_DELTA_NET_CUH
#define HX_KERNEL_CUDA_DELTA_NET_DELTA_NET_CUH

#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/values.cuh"
#include "kernel/delta_net.h"

namespace hx {

HX_DEVICE float element(const hx_matrix &matrix, int row, int column) {
    return load_value(hx_matrix_row(&matrix, row), matrix.type, column);
}

/* One column of `qkv` on its way through the convolution. */
struct Channel {
    int column;
    int place; /* in a row of the history */
    float taps[HX_DELTA_TAPS];
    float past[HX_DELTA_HISTORY];

    /* Value `index` of a head's q, k or v. */
    HX_DEVICE void locate(const hx_delta_net_args &args, int head, int part, int index) {
        column = hx_delta_first_column(&args, head, part) + index;
        place = part * (int)args.head_size + index;
    }

    /* Gets ready for a token of the run. Those before the run's first are in the history. */
    HX_DEVICE void seek(const hx_delta_net_args &args, const hx_delta_run &run, int token) {
        const int channels = HX_DELTA_PARTS * (int)args.head_size;
#pragma unroll
        for (int i = 0; i < HX_DELTA_TAPS; i++) {
            taps[i] = hx_delta_tap(&args, column, i);
        }
#pragma unroll
        for (int i = 0; i < HX_DELTA_HISTORY; i++) {
            const int earlier = token + i - HX_DELTA_HISTORY;
            past[i] = earlier >= 0 ? element(args.qkv, run.first + earlier, column)
                      : run.fresh  ? 0
                                   : run.history[(token + i) * channels + place];
        }
    }

    HX_DEVICE float mix(float input) {
        float sum = input * taps[HX_DELTA_HISTORY];
#pragma unroll
        for (int i = 0; i < HX_DELTA_HISTORY; i++) {
            sum = fmaf(past[i], taps[i], sum);
            past[i] = i + 1 < HX_DELTA_HISTORY ? past[(i + 1) % HX_DELTA_HISTORY] : input;
        }
        return activate(HX_ACTIVATION_SILU, sum, 1);
    }

    HX_DEVICE void remember(const hx_delta_net_args &args, const hx_delta_run &run) const {
#pragma unroll
        for (int i = 0; i < HX_DELTA_HISTORY; i++) {
            run.history[i * HX_DELTA_PARTS * (int)args.head_size + place] = past[i];
        }
    }
};

/* These two load first and compute later, so that no load waits for the one before. */
struct Gates {
    float alpha, raw_beta, rate, bias;

    HX_DEVICE Gates(const hx_delta_net_args &args, int head)
        : alpha(0), raw_beta(0), rate(args.decay_rates[head]), bias(args.decay_biases[head]) {}

    HX_DEVICE Gates(const hx_delta_net_args &args, int token, int head) : Gates(args, head) {
        alpha = element(args.alpha, token, head), raw_beta = element(args.beta, token, head);
    }

    HX_DEVICE float decay() const {
        const float drive = alpha + bias;
        return expf(rate * (drive > 20 ? drive : log1pf(expf(drive))));
    }

    HX_DEVICE float beta() const {
        return activate(HX_ACTIVATION_SIGMOID, raw_beta, 1);
    }
};

/* What four of a head's normalized outputs are multiplied by. */
struct OutputFactors {
    Quad gates, weights;
    bool is_sigmoid;

    HX_DEVICE OutputFactors(const hx_delta_net_args &args, int first)
        : gates{}, is_sigmoid(args.gate_activation == HX_ACTIVATION_SIGMOID) {
        weights = args.norm.weight ? load_quad(args.norm.weight, HX_F32, first, (int)args.head_size)
                                   : Quad{1, 1, 1, 1};
    }

    HX_DEVICE OutputFactors(const hx_delta_net_args &args, int token, int head, int first)
        : OutputFactors(args, first) {
        const int size = (int)args.head_size;
        gates = load_quad(hx_matrix_row(&args.gate, token), args.gate.type, head * size + first,
                          (head + 1) * size);
    }

    HX_DEVICE Quad product() const {
        return activate(is_sigmoid ? HX_ACTIVATION_SIGMOID : HX_ACTIVATION_SILU, gates, weights);
    }
};

HX_DEVICE void store_outputs(const hx_delta_net_args &args, int token, int head, int first,
                             const Quad &values) {
    const int size = (int)args.head_size;
    store_quad(hx_matrix_row(&args.output, token), args.output.type, head * size + first,
               (head + 1) * size, values);
}

hx_status delta_net_in_chunks(hx_queue *queue, const hx_delta_net_args &args);

} // namespace hx

#endif
