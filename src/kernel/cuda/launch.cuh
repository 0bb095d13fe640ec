/* The host side that all CUDA operations share: the queue's state, errors and launching. */
#ifndef HX_KERNEL_CUDA_LAUNCH_CUH
#define HX_KERNEL_CUDA_LAUNCH_CUH

#include "kernel/backend.h"
#include "kernel/cuda/divisor.cuh"

#include "kernel/shapes.h"

namespace hx {

/* The most shared memory that a block can have on every card of the portable tier. */
constexpr int PORTABLE_SHARED_BYTES = 99 * 1024;

struct Recorder;

/* What kernels may use beyond the basic tier's means. */
struct Features {
    bool tensor_cores; /* mma.sync, and with it cp.async */
    bool pdl;
    bool tma; /* its bulk copies */
    bool clusters;
    bool wgmma;
};

struct Gpu {
    int index;
    int multiprocessors;
    int most_shared_bytes; /* of a block, on this card */
    int shared_bytes;      /* how much of that the tier in use takes */
    Features has;          /* likewise of that tier */
    cudaStream_t stream;
    cudaStream_t own_stream;
    cudaEvent_t event; /* by which it follows another queue; made on first use */

    uint64_t *clock;       /* for the next kernel to fill */
    bool took_larger_half; /* the latest launch did; see spread_out() */

    bool lacks_megakernel;   /* it could not be launched */
    Recorder *recorder;      /* of runs for the megakernel; made on first use */
    bool follows_megakernel; /* the latest launch was one */
    bool forgoes_pdl;        /* the next launch does */
};

inline Gpu &gpu_of(const hx_queue *queue) {
    return *static_cast<Gpu *>(queue->state);
}

/* The most shared memory that the tier in use gives a block. */
inline size_t shared_limit(const Gpu &gpu) {
    return gpu.shared_bytes;
}

inline hx_status check(cudaError_t error, const char *doing) {
    if (error == cudaSuccess) {
        return HX_OK;
    }
    cudaGetLastError(); /* or the caller's next CUDA call would report it again */
    return HX_FAIL(HX_ERROR_DEVICE, HX_RUNTIME " failed while %s: %s", doing,
                   cudaGetErrorString(error));
}

/* Makes a GPU current for a scope, then gives the caller back theirs. */
class DeviceScope {
  public:
    explicit DeviceScope(int index) {
        switched = cudaGetDevice(&previous) == cudaSuccess && previous != index &&
                   cudaSetDevice(index) == cudaSuccess;
    }
    ~DeviceScope() {
        if (switched) {
            cudaSetDevice(previous);
        }
    }

  private:
    int previous = 0;
    bool switched;
};

struct Grid {
    int64_t blocks;
    int threads;
    size_t shared_bytes;
    bool spread;      /* see spread_out() */
    bool cooperative; /* its blocks wait for each other */
};

/* The most shared memory with which a block leaves room for one of the next kernel. */
inline int half_shared_limit(const Gpu &gpu) {
    return gpu.has.pdl ? (gpu.shared_bytes - 3 * 1024) / 2 : gpu.shared_bytes;
}

/* Under PDL, blocks would pile up on whichever multiprocessors are free first. So kernels with one
 * block for each take a little over and a little under half of the shared memory, in turns. Then a
 * multiprocessor holds one block of the running kernel and one of the next. */
inline Grid spread_out(Grid grid) {
    grid.spread = true;
    return grid;
}

hx_status launch_untyped(hx_queue *queue, const void *kernel, const Grid &grid,
                         const void *argument);

/* Enqueues a kernel. PDL may let it start before the one ahead has ended, so every
 * kernel calls pdl_wait() before it writes memory or relies on what it read. */
template <typename Argument>
hx_status launch(hx_queue *queue, void (*kernel)(Argument, uint64_t *), const Grid &grid,
                 const Argument &argument) {
    return launch_untyped(queue, reinterpret_cast<const void *>(kernel), grid, &argument);
}

hx_status launch_untyped_in_clusters(hx_queue *queue, const void *kernel, const Grid &grid,
                                     int cluster_blocks, const void *argument);

/* The same, with each run of `cluster_blocks` blocks as a cluster. Over 1 needs that feature. */
template <typename Argument>
hx_status launch_in_clusters(hx_queue *queue, void (*kernel)(Argument, uint64_t *),
                             const Grid &grid, int cluster_blocks, const Argument &argument) {
    return launch_untyped_in_clusters(queue, reinterpret_cast<const void *>(kernel), grid,
                                      cluster_blocks, &argument);
}

/* While a queue fuses, megakernel/offer.cuh may hold an operation back. Whatever else adds to the
 * stream then first calls flush_run(). */
hx_status flush_run(hx_queue *queue);
hx_status begin_fusing(hx_queue *queue, int least_operations);
hx_status end_fusing(hx_queue *queue);
void close_recorder(Gpu &gpu);

/* A graph owns the programs of its megakernels, which this gives it. They may be NULL. */
hx_status end_graph_programs(Gpu &gpu, void **programs);

extern const hx_device_functions device_functions;

void plan_matmul(const hx_queue *queue, hx_matmul_plan *plan, hx_arena *arena);
hx_status run_matmul(hx_queue *queue, const hx_matmul_plan *plan);
hx_status route(hx_queue *queue, const hx_route_args *args);
hx_status group_slots(hx_queue *queue, const hx_slot_blocks_args *args);
hx_status ungroup_slots(hx_queue *queue, const hx_slot_blocks_args *args);
hx_status attention(hx_queue *queue, const hx_attention_args *args, const hx_distance_bias *bias);
hx_status rope_and_attention(hx_queue *queue, const hx_rope_args *rope,
                             const hx_attention_args *args, const hx_distance_bias *bias);
hx_status attention_merge(hx_queue *queue, const hx_attention_merge_args *args);
hx_status delta_net(hx_queue *queue, const hx_delta_net_args *args);
hx_status depth_attention(hx_queue *queue, const hx_depth_attention_args *args);
hx_status clip_heads(hx_queue *queue, const hx_clip_heads_args *args);
hx_status blend(hx_queue *queue, const hx_blend_args *args);
hx_status gate_few_messages(hx_queue *queue, const hx_gate_messages_args *args);
hx_status rope(hx_queue *queue, const hx_rope_args *args);
hx_status index_blocks(hx_queue *queue, const hx_index_blocks_args *args);
hx_status inject_streams(hx_queue *queue, const hx_inject_streams_args *args);
hx_status blend_streams(hx_queue *queue, const hx_blend_streams_args *args);
hx_status add_ngrams(hx_queue *queue, const hx_add_ngrams_args *args);
bool can_mix_streams(const hx_mix_streams_args *args);
hx_status mix_streams(hx_queue *queue, const hx_mix_streams_args *args);
hx_status sample_top_p(hx_queue *queue, const hx_sample_top_p_args *args);
hx_status sample_logits(hx_queue *queue, const hx_sample_logits_args *args);
hx_status gather(hx_queue *queue, const hx_gather_args *args);
hx_status add_norm(hx_queue *queue, const hx_add_norm_args *args);
hx_status elementwise(hx_queue *queue, const hx_elementwise_args *args);
hx_status bias_logits(hx_queue *queue, const hx_bias_logits_args *args);
hx_status mask_logits(hx_queue *queue, const hx_mask_logits_args *args);
hx_status score_logits(hx_queue *queue, const hx_score_logits_args *args);
hx_status read_through(hx_queue *queue, const void *memory, size_t bytes);
hx_status post_handoff(hx_queue *queue, const hx_handoff *handoff);
hx_status receive_fetch_ids(hx_queue *queue, const hx_handoff *handoff);
hx_status collect_handoff(hx_queue *queue, const hx_handoff *handoff);
hx_status fetch_experts(hx_queue *queue, const hx_fetch *fetch);

} // namespace hx

#endif
