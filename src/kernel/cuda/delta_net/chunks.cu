/* Runs Gated DeltaNet in chunks, and finishes their outputs. */
#include "kernel/cuda/delta_net/chunks.cuh"

namespace hx {
namespace chunks {
namespace {

constexpr int THREADS = CHUNK * CHUNK;

HX_DEVICE void renew_history(const hx_delta_net_args &args, const hx_delta_run &run, int head) {
    const int size = (int)args.head_size;
    for (int i = threadIdx.x; i < HX_DELTA_PARTS * size; i += THREADS) {
        Channel channel;
        channel.locate(args, head, i / size, i % size);
        channel.seek(args, run, run.tokens);
        channel.remember(args, run);
    }
}

/* Sixteen threads share a token. */
HX_DEVICE void finish_outputs(const hx_delta_net_args &args, const hx_delta_run &run, int head,
                              int start, const RawOutputs &raw) {
    constexpr int QUADS = SIZE / 4 / CHUNK;
    const int size = (int)args.head_size, t = threadIdx.x / CHUNK;
    const int token = run.first + start + t;
    const int end = start + t < run.tokens ? size : 0;
    const auto first_of = [](int quad) { return 4 * (int)(threadIdx.x % CHUNK + quad * CHUNK); };
    Quad outputs[QUADS];
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        const bool exists = run.memory && first_of(i) < end;
        outputs[i] = exists ? load_aligned_quad(raw.rows[t], HX_F32, first_of(i)) : Quad{};
        if (exists) {
            prefetch(hx_matrix_row(&args.gate, token) +
                     (head * size + first_of(i)) * (args.gate.type == HX_F32 ? 4 : 2));
        }
    }
    float squares = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        squares = dot(outputs[i], outputs[i], squares);
    }
    const float factor = norm_factor(args.norm, sum_lanes(squares, CHUNK), size);
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        if (first_of(i) < end) {
            const Quad factors = OutputFactors(args, token, head, first_of(i)).product();
            store_outputs(args, token, head, first_of(i),
                          run.memory ? outputs[i] * factors * factor : Quad{});
        }
    }
}

/* The most threads that a multiprocessor holds. ptxas refuses a bound past that. */
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int RESIDENT_THREADS = 2048;
#else
[[maybe_unused]] constexpr int RESIDENT_THREADS = 1536;
#endif

/* A block takes a head of a chunk. The last go first, while L2 has them. */
__global__ void __launch_bounds__(THREADS, RESIDENT_THREADS / THREADS)
    finish_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    const hx_delta_net_args &args = job.args;
    const int index = gridDim.x - 1 - blockIdx.x;
    const int chunk = index / (int)args.value_heads, head = index % (int)args.value_heads;
    pdl_wait(job, clock);
    const int sequence = sequence_of_chunk(args, chunk);
    const int start = (chunk - first_chunk_of(args, sequence)) * CHUNK;
    const hx_delta_run run = hx_delta_run_of(&args, sequence, head);
    finish_outputs(args, run, head, start, job.outputs[index]);
    if (run.memory && run.tokens > 0 && start == 0) {
        renew_history(args, run, head);
    }
}

} // namespace
} // namespace chunks

hx_status delta_net_in_chunks(hx_queue *queue, const hx_delta_net_args &args) {
    using namespace chunks;
    hx_arena arena = queue->workspace;
    Job job = {args, (int)(args.total_tokens / CHUNK + args.sequences)};
    const int64_t head_chunks = job.chunks * args.value_heads;
    job.first_keys = HX_ARENA_ARRAY(&arena, KeyChunk, args.sequences * args.value_heads);
    job.keys = HX_ARENA_ARRAY(&arena, KeyChunk, job.chunks * args.key_heads);
    job.values = HX_ARENA_ARRAY(&arena, ValueChunk, head_chunks);
    job.outputs = HX_ARENA_ARRAY(&arena, RawOutputs, head_chunks);
    HX_TRY(hx_queue_claim(queue, &arena));
    HX_TRY(prepare(queue, job));
    HX_TRY(carry(queue, job));
    return launch(queue, finish_kernel, {head_chunks, THREADS}, job);
}

} // namespace hx
