/* Attention for one query in each sequence, or a few, with the usual caches and no options but a
 * window, sinks and a bias by distance. At short contexts its time is that of one warp's
 * instructions and dependent loads, so it has few of either.
 *
 * A block takes eight heads of one query and KV head. The warps of all its splits take turns at
 * tiles of keys, each copying its own, and meet only to merge. Products are transposed, with the
 * heads as their eight columns, so no part of the tensor cores' work is padding. */
#include "kernel/cuda/attention/decode_bias.cuh"
#include "kernel/cuda/attention/decode_rope.cuh"
#include "kernel/cuda/attention/decode_warp.cuh"
#include "kernel/cuda/mbarrier.cuh"

namespace hx {
namespace {

constexpr int HEADS = DECODE_HEADS;
constexpr int WARPS = 8;
static_assert(WARPS == HEADS && MOST_CLUSTER_SPLITS == HEADS, "each merges at least one head");

template <typename Tile>
struct Shared {
    union {
        Tile tiles[2];
        Part<Tile::SIZE> parts[HEADS];
    } warps[WARPS];
    Part<Tile::SIZE> from_splits[HEADS]; /* from each split, for each head that this block merges */
    alignas(16) Queries<Tile::SIZE> queries; /* after a fused RoPE */
    float2 turns[MOST_FUSED_ROTARY_DIM / 2];
    Mbarrier splits_done;
};

/* Remembers the words that a warp has read, one in each lane, to see later if they have changed.
 * Reads bypass L1, so that a stale word can't linger there. */
class Readings {
    const int32_t *place = nullptr;
    int value = 0;

  public:
    HX_DEVICE int read(int lane, const int32_t *word) {
        const int seen = __ldcg(word);
        place = lane_id() == lane ? word : place;
        value = lane_id() == lane ? seen : value;
        return seen;
    }

    HX_DEVICE bool still_hold() const {
        return __all_sync(ALL_LANES, !place || __ldcg(place) == value);
    }
};

/* Where a tile lies in the cache, and a bit for each of its keys that the query sees. */
struct TilePlace {
    const char *keys, *values;
    uint32_t seen;
};

/* Which heads and keys a warp takes, and where they lie. */
struct Share {
    int sequence, kv_head, split;
    int query_in_sequence, query_in_batch;
    int first_head, last_head;
    int merged_head; /* that this warp merges */
    bool has_query;
    int first_key, end_key;
    int tile_key; /* of the first tile */
    TilePlace tile;
    const char *query; /* this lane's */
    ResultRow result;
    Readings readings;

    HX_DEVICE explicit Share(const Attention &job) {
        sequence = blockIdx.x;
        split = job.splits.split_off(sequence);
        query_in_sequence = job.row_tiles.split_off(sequence);
        const int head_tile = job.head_tiles.split_off(query_in_sequence);
        kv_head = job.kv_heads.split_off(sequence);
        first_head = kv_head * job.group.value + head_tile * HEADS;
        last_head = (kv_head + 1) * job.group.value - 1;
        merged_head = min(first_head + warp_id(), last_head);
    }

    /* NULL where there is none to read. */
    HX_DEVICE const int32_t *page_entry(const Attention &job, int key) const {
        const hx_attention_args &args = job.args;
        return args.page_table && key < (int)args.max_keys
                   ? args.page_table + sequence * args.pages_per_sequence + (key >> job.page_bits)
                   : nullptr;
    }

    HX_DEVICE TilePlace place_of(const Attention &job, int key, int page) const {
        const hx_attention_args &args = job.args;
        const int token = args.page_table ? key & ((int)args.page_size - 1) : key;
        return {hx_tensor_head(&args.k, page, token, kv_head),
                hx_tensor_head(&args.v, page, token, kv_head),
                first_keys(end_key - key) & ~first_keys(first_key - key)};
    }

    /* Without a window, none of these reads waits for another. Whatever they give, the next stays
     * within its array. The query's last `uncached` keys are left out. */
    HX_DEVICE void locate(const Attention &job, int uncached) {
        const hx_attention_args &args = job.args;
        const int32_t *starts = args.query_starts;
        const int count =
            args.key_counts ? readings.read(0, args.key_counts + sequence) : INT32_MAX;
        const int most = (int)args.max_queries;
        const int start = starts ? readings.read(1, starts + sequence) : sequence * most;
        const int end = starts ? readings.read(2, starts + sequence + 1) : start + most;
        query_in_batch = start + query_in_sequence;
        const int later_queries = args.causal ? max(end - query_in_batch - 1, 0) : 0;
        const auto read_page = [&] {
            const int32_t *entry = page_entry(job, tile_key);
            return entry ? readings.read(3, entry) : sequence;
        };
        tile_key = (warp_id() * job.splits.value + split) * TILE_KEYS;
        int page = read_page();
        first_key = 0;
        end_key = max(max(min(count, (int)args.max_keys), 0) - later_queries, 0);
        if (args.window && end_key > args.window) {
            first_key = end_key - (int)args.window;
            tile_key += first_key & -TILE_KEYS;
            page = read_page();
        }
        end_key -= uncached;
        tile = place_of(job, tile_key, page);

        const auto head_in = [&](const hx_tensor &tensor, int head) {
            return hx_tensor_head(&tensor, starts ? 0 : sequence,
                                  starts ? query_in_batch : query_in_sequence, head);
        };
        has_query = query_in_batch < end;
        query = head_in(args.q, min(first_head + lane_id() / 4, last_head));
        result = {job, split, query_in_batch, merged_head, head_in(args.output, merged_head)};
        /* Compiler barrier: compute these before the PDL wait. */
        asm volatile("" : "+l"(query), "+l"(result.values), "+l"(result.log_sum_exp));
    }
};

HX_DEVICE void await_tile() {
    await_older_copies<1>();
    __syncwarp();
}

/* The first tiles are already on their way. */
template <typename Tile, typename Bias>
HX_DEVICE void visit_keys(WarpDecode<Tile> &warp, const Attention &job, const Share &share,
                          Tile &keys, Tile &values, const Bias &bias) {
    const auto stride = (uint32_t)job.args.k.token_stride;
    TilePlace tile = share.tile;
#pragma unroll 1
    for (int key = share.tile_key; tile.seen;) {
        const uint32_t seen = tile.seen;
        float chains[2][4] = {};
        bias.add(job, key, chains[0]);
        key += WARPS * TILE_KEYS * job.splits.value;
        const int32_t *entry = share.page_entry(job, key);
        const int page = entry && key < share.end_key ? __ldcg(entry) : share.sequence;
        await_tile();
        warp.multiply_keys(keys, job.args.scale * LOG2_E, chains);
        __syncwarp();
        tile.seen = 0;
        if (key < share.end_key) {
            tile = share.place_of(job, key, page);
        }
        keys.fetch(tile.keys, stride, tile.seen);
        warp.weigh(seen);
        await_tile();
        warp.multiply_values(values);
        __syncwarp();
        values.fetch(tile.values, stride, tile.seen);
    }
}

/* Warp i sends its head to block i % splits of the cluster, where warp i merges what came. Tells
 * whether this is such a warp. */
template <typename Tile>
HX_DEVICE bool merge_in_cluster(Merged &merged, Shared<Tile> &shared, int splits, int split,
                                int column) {
    const int owner = warp_id() & (splits - 1);
#if __CUDA_ARCH__ >= 900 && HX_HAS_ST_ASYNC
    Part<Tile::SIZE> *parts = shared.from_splits + (warp_id() - owner);
    if (column == 4 * lane_id()) {
        shared.splits_done.send(owner, parts[split].values + column,
                                bit_cast<float4>(merged.values));
    }
    if (lane_id() == 0) {
        shared.splits_done.send(owner, &parts[split].softmax, {merged.top, merged.sum, 0, 0});
    }
    if (owner == split) {
        shared.splits_done.await(0);
        /* Counting each of fewer parts several times is quicker than a test for each. */
        merged = Merged(
            column, -INFINITY, WARPS, [&](int i) -> auto & { return parts[i & (splits - 1)]; });
        const float once = (float)splits / WARPS;
        merged.values = merged.values * once;
        merged.sum *= once;
    }
#endif
    return owner == split;
}

/* Every block of a cluster has its barrier ready once all have passed join_cluster(). */
template <typename Tile>
HX_DEVICE void open_cluster([[maybe_unused]] Shared<Tile> &shared,
                            [[maybe_unused]] const Attention &job) {
#if __CUDA_ARCH__ >= 900
    if (job.clustered) {
        if (threadIdx.x == 0) {
            shared.splits_done.expect(1);
        }
        __syncwarp();
        if (threadIdx.x == 0) {
            shared.splits_done.arrive_for_bytes(sizeof shared.from_splits);
        }
        __syncwarp();
        __cluster_barrier_arrive_relaxed();
    }
#endif
}

HX_DEVICE void join_cluster([[maybe_unused]] const Attention &job) {
#if __CUDA_ARCH__ >= 900
    if (job.clustered) {
        __cluster_barrier_wait();
    }
#endif
}

template <typename Tile>
HX_DEVICE void fetch_first_tiles(const Share &share, Shared<Tile> &shared, const Attention &job) {
    Tile *tiles = shared.warps[warp_id()].tiles;
    const auto stride = (uint32_t)job.args.k.token_stride;
    tiles[0].fetch(share.tile.keys, stride, share.tile.seen);
    tiles[1].fetch(share.tile.values, stride, share.tile.seen);
}

/* Speculative prefetch: lengths and pages are seldom the work of the kernel just ahead, so it finds
 * and prefetches its first tiles before the PDL wait, and afterwards only checks them. */
template <typename Tile>
HX_DEVICE void start(Share &share, Shared<Tile> &shared, WarpDecode<Tile> &warp,
                     const Attention &job, uint64_t *clock) {
#if __CUDA_ARCH__ >= 900
    share.locate(job, 0);
    Tile *tiles = shared.warps[warp_id()].tiles;
    const auto stride = (uint32_t)job.args.k.token_stride;
    tiles[0].prefetch(share.tile.keys, stride, share.tile.seen);
    tiles[1].prefetch(share.tile.values, stride, share.tile.seen);
    constexpr bool GUESSED = true;
#else
    constexpr bool GUESSED = false;
#endif
    join_cluster(job);
    pdl_wait(job, clock);
    if (!GUESSED || __builtin_expect(!share.readings.still_hold(), false)) {
        share.locate(job, 0);
    }
    if (share.has_query && share.tile.seen) {
        fetch_first_tiles(share, shared, job);
        warp.load_queries(share.query, job.args.q.type);
    }
}

/* With a fused RoPE the kernel ahead writes only q, k and v, so the first tiles can be in shared
 * memory by the end of the PDL wait. */
template <typename Tile>
HX_DEVICE void start_with_rope(Share &share, Shared<Tile> &shared, WarpDecode<Tile> &warp,
                               NewToken<Tile::SIZE> &token, const RopeAttention &job,
                               uint64_t *clock) {
    token.locate(job, share.sequence, share.merged_head, share.kv_head);
    share.locate(job, 1);
    fetch_first_tiles(share, shared, job);
    token.find_turns(job.rope, shared.turns);
    join_cluster(job);
    pdl_wait<Attention>(job, clock);
    token.fetch(job.rope);
    token.template store_query<Tile::BFLOAT>(shared.queries[warp_id()]);
    __syncthreads();
    warp.load_queries(shared.queries);
    if (share.split == 0 && warp_id() == HEADS - 1 &&
        share.first_head == share.kv_head * job.group.value) {
        token.template write_cache<Tile::BFLOAT>(job, share.kv_head);
    }
}

template <typename Tile, typename Job, bool BIASED>
__global__ void __launch_bounds__(WARPS *WARP, 2)
    decode_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    constexpr bool WITH_ROPE = std::is_same_v<Job, RopeAttention>;
    extern __shared__ __align__(16) char memory[];
    auto &shared = *reinterpret_cast<Shared<Tile> *>(memory);
    auto &own = shared.warps[warp_id()];
    Share share(job);
    WarpDecode<Tile> warp;
    NewToken<Tile::SIZE> token;
    open_cluster(shared, job);
    if constexpr (WITH_ROPE) {
        start_with_rope(share, shared, warp, token, job, clock);
    } else {
        start(share, shared, warp, job, clock);
    }
    if (!share.has_query) {
        return;
    }
    const int query = share.query_in_batch;
    const DecodeBias<BIASED> bias(job, query,
                                  min(share.first_head + lane_id() / 4, share.last_head),
                                  share.end_key - !WITH_ROPE);
    float new_product = WITH_ROPE ? token.product() : 0;
    if constexpr (WITH_ROPE && BIASED) {
        new_product += bias.of_own_key(job, query, share.merged_head);
    }
    const float new_score = new_product * (job.args.scale * LOG2_E);
    const float sink = sink_score<BIASED>(job, share.split, query, share.merged_head);
    visit_keys(warp, job, share, own.tiles[0], own.tiles[1], bias);
    warp.tabulate(own.parts);
    __syncthreads();

    const int column = 4 * lane_id() % Tile::SIZE;
    Merged merged(
        column, sink, WARPS, [&](int i) -> auto & { return shared.warps[i].parts[warp_id()]; });
    if (WITH_ROPE && share.split == 0) {
        merged.absorb(new_score, token.values());
    }
    if (job.clustered && !merge_in_cluster(merged, shared, job.splits.value, share.split, column)) {
        return;
    }
    if (share.merged_head == share.first_head + warp_id() && column == 4 * lane_id()) {
        store_quad(share.result.values, share.result.type, column, Tile::SIZE,
                   merged.values * mean_factor(merged.sum));
        if (column == 0) {
            share.result.set_log_sum_exp(merged.top, merged.sum);
        }
    }
}

template <hx_type TYPE, int SIZE, bool BIASED = false>
AttentionKernel offer_for(const Attention &job) {
    const hx_attention_args &args = job.args;
    using Tile = DecodeTile<TYPE, SIZE>;
    static_assert(sizeof(Shared<Tile>) <= PORTABLE_SHARED_BYTES);
    if (!is_aligned(args.k, Tile::PIECE_BYTES) || !is_aligned(args.v, Tile::PIECE_BYTES)) {
        return {};
    }
    AttentionKernel kernel = {.entry = decode_kernel<Tile, Attention, BIASED>,
                              .rows = HEADS,
                              .keys = WARPS * TILE_KEYS,
                              .threads = WARPS * WARP,
                              .shared_bytes = sizeof(Shared<Tile>),
                              .residents = Tile::QUANTIZED ? 2 : 1,
                              .can_cluster = HX_HAS_ST_ASYNC,
                              .parts_queries = true};
    if constexpr (!Tile::QUANTIZED) {
        kernel.entry_with_rope = decode_kernel<Tile, RopeAttention, BIASED>;
    }
    return kernel;
}

template <hx_type TYPE>
AttentionKernel offer(const Attention &job) {
    if (job.bias.weights) {
        return job.args.key_size == 128 ? offer_for<TYPE, 128, true>(job) : AttentionKernel{};
    }
    return job.args.key_size == 128  ? offer_for<TYPE, 128>(job)
           : job.args.key_size == 64 ? offer_for<TYPE, 64>(job)
                                     : AttentionKernel{};
}

/* Each query reads the cache anew. While that is short, it costs less than a launch to merge. */
bool has_few_queries(const hx_attention_args &args) {
    constexpr int64_t MOST_QUERIES = 8, MOST_KEYS_READ = 16384;
    const int64_t keys = args.window ? hx_min(args.window, args.max_keys) : args.max_keys;
    return args.max_queries == 1 ||
           (args.max_queries <= MOST_QUERIES &&
            args.sequences * args.max_queries * args.kv_heads * keys <= MOST_KEYS_READ);
}

} // namespace

AttentionKernel decode_attention(const Attention &job) {
    const hx_attention_args &args = job.args;
    const bool caches_alike = args.k.type == args.v.type && args.key_size == args.value_size &&
                              args.k.token_stride == args.v.token_stride;
    const bool tiles_compact = (!args.page_table || args.page_size >= TILE_KEYS) &&
                               (uint64_t)args.k.token_stride <= INT32_MAX / TILE_KEYS;
    if (args.exact || !has_few_queries(args) || !job.plain_scores || !caches_alike ||
        !tiles_compact || !has_aligned_quads(args.q)) {
        return {};
    }
    return args.k.type == HX_F16    ? offer<HX_F16>(job)
           : args.k.type == HX_BF16 ? offer<HX_BF16>(job)
           : args.k.type == HX_Q8_0 ? offer<HX_Q8_0>(job)
                                    : offer<HX_Q4_0>(job);
}

} // namespace hx
