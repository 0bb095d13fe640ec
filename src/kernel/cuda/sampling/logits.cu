/* Sparse biases, token masks and log-probabilities. */
#include "kernel/cuda/block_scan.cuh"
#include "kernel/cuda/launch.cuh"
#include "kernel/cuda/ranking.cuh"

namespace hx {
namespace {

constexpr int THREADS = WARP * WARP;

__global__ void __launch_bounds__(THREADS)
    bias_kernel(const __grid_constant__ hx_bias_logits_args args, uint64_t *clock) {
    pdl_wait(args, clock);
    const int64_t index = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    if (index < args.count) {
        const hx_logit_bias entry = args.biases[index];
        args.logits[entry.row * args.vocabulary + entry.token] += entry.bias;
    }
}

/* A block for each THREADS tokens of each mask. */
__global__ void __launch_bounds__(THREADS)
    mask_kernel(const __grid_constant__ hx_mask_logits_args args, uint64_t *clock) {
    const int blocks = (int)hx_ceil_div(args.vocabulary, THREADS);
    const int mask = blockIdx.x / blocks, token = blockIdx.x % blocks * THREADS + threadIdx.x;
    pdl_wait(args, clock);
    const uint32_t *words = args.masks + mask * hx_mask_words(args.vocabulary);
    if (token < args.vocabulary && !(words[token / 32] >> token % 32 & 1)) {
        args.logits[args.rows[mask] * args.vocabulary + token] = -INFINITY;
    }
}

/* ---- Log-probabilities ---------------------------------------------------------------------- */

/* The best key under `bound` among every `stride`th token from `first`, or 0. */
HX_DEVICE uint64_t best_key_under(uint64_t bound, const float *logits, int vocabulary, int first,
                                  int stride) {
    uint64_t best = 0;
#pragma unroll 8
    for (int token = first; token < vocabulary; token += stride) {
        const uint64_t key = ranking_key(logits[token], token);
        best = key < bound && key > best ? key : best;
    }
    return best;
}

/* All threads call this together. */
HX_DEVICE uint64_t max_key_of_block(uint64_t key) {
    __shared__ uint64_t of_warps[WARP];
    key = max_key_of_warp(key);
    __syncthreads();
    if (lane_id() == 0) {
        of_warps[warp_id()] = key;
    }
    __syncthreads();
    return max_key_of_warp(of_warps[lane_id()]);
}

HX_DEVICE float log_of_sum(const float *logits, int vocabulary, float largest) {
    float sum = 0;
#pragma unroll 8
    for (int token = threadIdx.x; token < vocabulary; token += THREADS) {
        sum += expf(logits[token] - largest);
    }
    return logf(scan_block(sum).total);
}

/* A block for each row. Top-k is a tournament: each thread offers the best of its tokens, and the
 * winner's warp then finds that thread's next one. */
__global__ void __launch_bounds__(THREADS)
    score_kernel(const __grid_constant__ hx_score_logits_args args, uint64_t *clock) {
    pdl_wait(args, clock);
    const hx_scored_row row = args.rows[blockIdx.x];
    const int vocabulary = (int)args.vocabulary;
    const float *logits = args.logits + row.row * args.vocabulary;
    uint64_t offer = best_key_under(UINT64_MAX, logits, vocabulary, threadIdx.x, THREADS);
    const float largest = value_of_key(max_key_of_block(offer));
    const float log_sum = log_of_sum(logits, vocabulary, largest);

    int token = hx_chosen_token(&args, row); /* thread i reports entry i */
    for (int rank = 1; rank <= row.top; rank++) {
        const uint64_t best = max_key_of_block(offer);
        const int winner = index_of_key(best) % THREADS;
        token = threadIdx.x == rank ? index_of_key(best) : token;
        if (warp_id() == winner / WARP) {
            const uint64_t next = max_key_of_warp(best_key_under(
                best, logits, vocabulary, winner + lane_id() * THREADS, WARP * THREADS));
            offer = threadIdx.x == winner ? next : offer;
        }
    }
    if (threadIdx.x <= row.top) {
        hx_row_scores &scores = args.scores[blockIdx.x];
        scores.tokens[threadIdx.x] = token;
        scores.logprobs[threadIdx.x] = token < 0 ? NAN : logits[token] - largest - log_sum;
    }
}

} // namespace

hx_status bias_logits(hx_queue *queue, const hx_bias_logits_args *args) {
    return launch(queue, bias_kernel, {hx_ceil_div(args->count, THREADS), THREADS}, *args);
}

hx_status mask_logits(hx_queue *queue, const hx_mask_logits_args *args) {
    return launch(queue, mask_kernel,
                  {args->count * hx_ceil_div(args->vocabulary, THREADS), THREADS}, *args);
}

hx_status score_logits(hx_queue *queue, const hx_score_logits_args *args) {
    return launch(queue, score_kernel, {args->count, THREADS}, *args);
}

} // namespace hx
