/* Warp-specialized flash attention for prefill on the Hopper tier. One warpgroup copies tiles of K
 * and V, and two multiply 64 rows each. Each of those two weighs a tile's scores while the tensor
 * cores multiply the tile before by its values. */
#include <type_traits>

#include "kernel/cuda/attention/query_rope.cuh"
#include "kernel/cuda/attention/warp.cuh"
#include "kernel/cuda/mbarrier.cuh"
#include "kernel/cuda/wgmma.cuh"

namespace hx {
namespace {

constexpr int GROUP_THREADS = 4 * WARP;
constexpr int MULTIPLIERS = 2 * GROUP_THREADS;
constexpr int THREADS = MULTIPLIERS + GROUP_THREADS;
constexpr int QUERY_BARRIER = 1, TURN_BARRIER = 3; /* two of each, one for each group */

/* The largest heads leave room for only half as many keys, in registers and in shared memory. */
template <int KEY_SIZE, int VALUE_SIZE>
using GroupShape =
    AttentionShape<KEY_SIZE, VALUE_SIZE, 128, (VALUE_SIZE > 128 ? 64 : 128), 1, MULTIPLIERS / WARP>;

/* The mbarriers of a multi-stage pipeline, through which tiles pass in order. */
template <int STAGES>
struct Ring {
    Mbarrier full[STAGES], empty[STAGES];

    HX_DEVICE void open(int stage) {
        full[stage].expect(GROUP_THREADS);
        empty[stage].expect(MULTIPLIERS / WARP);
    }
    HX_DEVICE void await_room(uint32_t tile) {
        empty[tile % STAGES].await(tile / STAGES - 1);
    }
    HX_DEVICE void announce(uint32_t tile) {
        full[tile % STAGES].arrive_after_copies();
    }
    HX_DEVICE void await_tile(uint32_t tile) {
        full[tile % STAGES].await(tile / STAGES);
    }
    HX_DEVICE void release(uint32_t tile) {
        empty[tile % STAGES].arrive_as_warp();
    }
};

template <typename Shape>
struct Shared {
    static constexpr uint32_t STAGES = Shape::KEY_SIZE <= 128 ? 3 : 2;

    char queries[Shape::QUERY_BYTES];
    char keys[STAGES][2 * Shape::KEYS * Shape::KEY_SIZE];
    char values[STAGES][2 * Shape::KEYS * Shape::VALUE_SIZE];
    Ring<STAGES> key_ring, value_ring;
};

/* Copies K one tile ahead of V, as they are used. */
template <typename Shape>
HX_DEVICE void copy_tiles(Shared<Shape> &shared, const Attention &job, const AttentionBlock &block,
                          uint32_t tiles) {
    constexpr uint32_t STAGES = Shared<Shape>::STAGES;
    for (uint32_t tile = 0; tile <= tiles; tile++) {
        const int key = block.first_key + tile * Shape::KEYS;
        if (tile < tiles) {
            fill_tile<Shape::KEYS, Shape::KEY_SIZE, false>(
                shared.keys[tile % STAGES], job, block, false, key,
                [&] { shared.key_ring.await_room(tile); });
            shared.key_ring.announce(tile);
        }
        if (tile > 0) {
            fill_tile<Shape::KEYS, Shape::VALUE_SIZE, false>(
                shared.values[(tile - 1) % STAGES], job, block, true, key - Shape::KEYS,
                [&] { shared.value_ring.await_room(tile - 1); });
            shared.value_ring.announce(tile - 1);
        }
    }
    await_copies();
}

template <typename Shape, bool WITH_ROPE>
class GroupAttention : WarpAttention<Shape, false> {
    using Warp = WarpAttention<Shape, false>;
    using Warp::block, Warp::job, Warp::outputs, Warp::scores;
    static constexpr uint32_t STAGES = Shared<Shape>::STAGES;
    static constexpr int KEY_STEPS = Shape::KEYS / 16;

    Shared<Shape> &shared;
    const int group;
    uint32_t weights[KEY_STEPS][1][4];

    /* Ping-pong scheduling: the two groups take turns to start products, so one's softmax meets the
     * other's products. */
    HX_DEVICE void await_turn() const {
        asm volatile("bar.sync %0, %1;" ::"r"(TURN_BARRIER + group), "n"(MULTIPLIERS) : "memory");
    }
    HX_DEVICE void pass_turn() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(TURN_BARRIER + 1 - group), "n"(MULTIPLIERS)
                     : "memory");
    }

    static HX_DEVICE int row_at(int pass) {
        return Warp::first_row(0) + (pass * WARP + lane_id()) / ROW_LOADERS;
    }

    /* The heads of one query are neighbours, and share their angles. */
    template <int PASSES, int QUADS>
    HX_DEVICE void rotate_queries(Quad (&quads)[PASSES][QUADS]) const {
        const FusedRope &settings = static_cast<const RopeAttention &>(job).rope;
        int positions[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            const int query = QueryRow(job, block, row_at(pass)).query;
            positions[pass] = settings.positions[block.first_query + query];
        }
        QueryRope rope(settings);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            if (pass == 0 ||
                __any_sync(ALL_LANES, positions[pass] != positions[max(pass - 1, 0)])) {
                rope.go_to(positions[pass]);
            }
            rope.apply(quads[pass]);
        }
    }

    /* Each warp loads its own rows, with all the loads in flight together. */
    HX_DEVICE void load_queries() {
        constexpr int PASSES = 16 * ROW_LOADERS / WARP;
        constexpr int QUADS = Shape::KEY_SIZE / 4 / ROW_LOADERS;
        const int own = lane_id() % ROW_LOADERS;
        const int last_quad = (int)job.args.key_size / 4 - 1;
        Quad quads[PASSES][QUADS];
        with_float_type(WITH_ROPE ? HX_F32 : job.args.q.type, [&](hx_type type) {
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                const char *query = QueryRow(job, block, row_at(pass)).in(job.args.q, block);
#pragma unroll
                for (int i = 0; i < QUADS; i++) {
                    quads[pass][i] =
                        load_aligned_quad(query, type, 4 * min(own + i * ROW_LOADERS, last_quad));
                }
            }
        });
        if constexpr (WITH_ROPE) {
            rotate_queries(quads);
        }
#pragma unroll
        for (int i = 0; i < PASSES * QUADS; i++) {
            const int quad = own + i % QUADS * ROW_LOADERS;
            char *chunk = shared.queries + swizzled<Shape::ROWS>(row_at(i / QUADS), quad >> 1);
            reinterpret_cast<uint2 *>(chunk)[quad & 1] =
                quad <= last_quad ? pack_quad<false>(quads[i / QUADS][i % QUADS]) : uint2{};
        }
    }

    HX_DEVICE void start_keys(uint32_t tile) {
        const uint64_t a = wgmma::describe(shared.queries + swizzled<Shape::ROWS>(64 * group, 0));
        const uint64_t b = wgmma::describe(shared.keys[tile % STAGES]);
        wgmma::begin();
        wgmma::multiply_shared<false>(scores[0], a, b);
#pragma unroll
        for (int chunk = 2; chunk < Shape::KEY_SIZE / 8; chunk += 2) {
            wgmma::multiply_shared<true>(scores[0], a + swizzled<Shape::ROWS>(0, chunk) / 16,
                                         b + swizzled<Shape::KEYS>(0, chunk) / 16);
        }
        wgmma::commit();
    }

    HX_DEVICE void start_values(uint32_t tile) {
        constexpr int PARTS = Shape::VALUE_SIZE > 128 ? 2 : 1, WIDTH = Shape::VALUE_SIZE / PARTS;
        const uint64_t b = wgmma::describe(shared.values[tile % STAGES], Shape::KEYS * 128);
        wgmma::pin(outputs);
        wgmma::begin();
#pragma unroll
        for (int i = 0; i < KEY_STEPS * PARTS; i++) {
            const int k = i / PARTS, first = i % PARTS * WIDTH / 8;
            wgmma::multiply<WIDTH, true>(
                reinterpret_cast<float(&)[WIDTH / 8][4]>(outputs[0][first]), weights[k][0],
                b + swizzled<Shape::KEYS>(16 * k, first) / 16);
        }
        wgmma::commit();
    }

    /* Weighs a tile's scores, once at most PENDING later products are unfinished. */
    template <int PENDING>
    HX_DEVICE void finish_keys(uint32_t tile) {
        wgmma::await<PENDING>();
        wgmma::pin(scores);
        shared.key_ring.release(tile);
        Warp::weigh(block.first_key + tile * Shape::KEYS);
        wgmma::pin(scores);
    }

    /* Compiler barrier: its loop also stops the compiler from moving the wait for the values ahead
     * of the softmax. */
    HX_DEVICE void await_keys_after(uint32_t tile, uint32_t tiles) {
        shared.key_ring.await_tile(min(tile + 1, tiles - 1));
    }

    HX_DEVICE void finish_values(uint32_t tile) {
        wgmma::await<0>();
        wgmma::pin(outputs);
        shared.value_ring.release(tile);
    }

    HX_DEVICE void pack_weights() {
#pragma unroll
        for (int k = 0; k < KEY_STEPS; k++) {
            Warp::pack_weights(weights[k], 2 * k);
        }
    }

  public:
    /* The shuffle shows the compiler that a warp's lanes agree on their group. */
    HX_DEVICE GroupAttention(Shared<Shape> &shared, const Attention &job,
                             const AttentionBlock &block)
        : Warp(job, block), shared(shared),
          group(__shfl_sync(ALL_LANES, threadIdx.x / GROUP_THREADS, 0)) {}

    HX_DEVICE void visit_keys(uint32_t tiles) {
        load_queries();
        fence_async_proxy();
        asm volatile("bar.sync %0, %1;" ::"r"(QUERY_BARRIER + group), "n"(GROUP_THREADS)
                     : "memory");
        if (group == 1) {
            pass_turn();
        }
        shared.key_ring.await_tile(0);
        fence_async_proxy();
        start_keys(0);
        finish_keys<0>(0);
        pack_weights();
        await_keys_after(0, tiles);
#pragma unroll 1
        for (uint32_t tile = 1; tile < tiles; tile++) {
            shared.value_ring.await_tile(tile - 1);
            fence_async_proxy(); /* for the copiers, who do not wait for their copies */
            await_turn();
            start_keys(tile);
            start_values(tile - 1);
            pass_turn();
            finish_keys<1>(tile);
            await_keys_after(tile, tiles);
            finish_values(tile - 1);
            Warp::shrink_outputs();
            pack_weights();
        }
        if (group == 0) {
            await_turn(); /* the last that was passed */
        }
        shared.value_ring.await_tile(tiles - 1);
        fence_async_proxy();
        start_values(tiles - 1);
        finish_values(tiles - 1);
    }

    /* Writes one of the lane's two rows, straight from its registers. */
    HX_DEVICE void write_row(int r) {
        const QueryRow row = Warp::row_of(r);
        const ResultRow result = row.result(job, block);
        const float sink = row.sink<Shape>(job, block);
        const float top = fmaxf(Warp::tops[r], sink);
        const float shrink = fast_exp2(Warp::tops[r] - softmax_base(top));
        const float sum =
            sum_lanes(Warp::sums[r], 4) * shrink + fast_exp2(sink - softmax_base(top));
        const float factor = shrink * mean_factor(sum);
        if (block.first_row + Warp::first_row(0) + 8 * r + lane_id() / 4 >= block.rows) {
            return;
        }
        if (lane_id() % 4 == 0) {
            result.set_log_sum_exp(top, sum);
        }
        with_float_type(result.type, [&](hx_type type) {
#pragma unroll
            for (int i = 0; i < Warp::LANE_VALUES; i += 2) {
                const float low = Warp::output(r, i) * factor;
                const float high = Warp::output(r, i + 1) * factor;
                const int pair = 2 * i + lane_id() % 4;
                if (4 * i < (int)job.args.value_size && type == HX_F32) {
                    static_cast<float2 *>(result.values)[pair] = {low, high};
                } else if (4 * i < (int)job.args.value_size) {
                    static_cast<uint32_t *>(result.values)[pair] =
                        type == HX_F16 ? pack_pair<false>(low, high) : pack_pair<true>(low, high);
                }
            }
        });
    }
};

template <typename Shape, typename Job>
__global__ void __launch_bounds__(THREADS, 1)
    warpgroup_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    extern __shared__ __align__(1024) char memory[];
    auto &shared = *reinterpret_cast<Shared<Shape> *>(memory);
    if (threadIdx.x < Shared<Shape>::STAGES) {
        shared.key_ring.open(threadIdx.x);
        shared.value_ring.open(threadIdx.x);
    }
    __syncthreads();
    AttentionBlock block(job, Shape::ROWS);
    pdl_wait<Attention>(job, clock);
    block.read_lengths(job);
    if (block.first_row >= block.rows) {
        return;
    }
    block.choose_keys(job, Shape::ROWS, Shape::KEYS);
    const uint32_t tiles = max(block.end_key - block.first_key + Shape::KEYS - 1, 0) / Shape::KEYS;

    if (threadIdx.x >= MULTIPLIERS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (tiles > 0) {
            copy_tiles(shared, job, block, tiles);
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
        GroupAttention<Shape, std::is_same_v<Job, RopeAttention>> group(shared, job, block);
        if (tiles > 0) {
            group.visit_keys(tiles);
        }
        group.write_row(0);
        group.write_row(1);
    }
}

template <typename Shape>
AttentionKernel offer() {
    return {.entry = warpgroup_kernel<Shape, Attention>,
            .rows = Shape::ROWS,
            .keys = 2 * Shape::KEYS,
            .threads = THREADS,
            .shared_bytes = sizeof(Shared<Shape>),
            .residents = 1};
}

template <typename Shape>
AttentionKernel offer_with_rope() {
    AttentionKernel kernel = offer<Shape>();
    kernel.entry_with_rope = warpgroup_kernel<Shape, RopeAttention>;
    kernel.rotates_only_queries = true;
    return kernel;
}

} // namespace

AttentionKernel warpgroup_attention(const Attention &job) {
    const hx_attention_args &args = job.args;
    const auto fits = [&](int key_size, int value_size) {
        return args.key_size <= key_size && args.value_size <= value_size;
    };
    if (has_few_rows(job) || job.bfloat || !has_aligned_quads(args.q) ||
        !has_aligned_quads(args.output)) {
        return {};
    }
    if (job.bias.weights) {
        return job.plain_scores ? offer<Plain<Biased<GroupShape<128, 128>>>>() : AttentionKernel{};
    }
    if (fits(64, 64)) {
        return offer<GroupShape<64, 64>>();
    }
    if (fits(128, 128)) {
        return job.plain_scores ? offer_with_rope<Plain<GroupShape<128, 128>>>()
                                : offer<GroupShape<128, 128>>();
    }
    if (fits(192, 128)) {
        return job.plain_scores ? offer<Plain<GroupShape<192, 128>>>()
                                : offer<GroupShape<192, 128>>();
    }
    return fits(256, 256) && job.plain_scores ? offer<Plain<GroupShape<256, 256>>>()
                                              : AttentionKernel{};
}

} // namespace hx
