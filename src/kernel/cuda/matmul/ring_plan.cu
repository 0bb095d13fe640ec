/* The host's side of the ring: the shape of its tiles, its layout, and the launch. */
#include "kernel/cuda/matmul/ring.cuh"
#include "kernel/cuda/wgmma.cuh"

namespace hx {
namespace {

/* ---- Layout --------------------------------------------------------------------------------- */

SlabShape slab_shape_of(hx_type type) {
    const hx_format *format = hx_format_of(type);
    return {(int)format->block_values, (int)format->block_bytes};
}

/* Unless they are gate and up, the sides are the even and the odd rows. */
int fold_bits_of(const Tiled &job, int part, bool gated) {
    return (int)hx_max(4 - __builtin_ctz(job.row_bytes[part]), gated ? 0 : 1);
}

Boxes boxes_of(const Tiled &job, int part) {
    const SlabShape slab = slab_shape_of(job.args.weights[part].type);
    const int fold_bits = fold_bits_of(job, part, job.fused_gate);
    Boxes boxes = {fold_bits, fold_bits - !job.fused_gate, slab.bytes, slab.stride};
    boxes.stride = (int)hx_round_up(boxes.rows() * slab.stride, 128);
    return boxes;
}

/* An unpacker may read a word past its block, even past the last of all. */
size_t shared_bytes(const Ring &ring) {
    return ring.slabs_at + (size_t)ring.slabs * ring.slab_bytes + sizeof(uint32_t);
}

void lay_out(Ring &ring, int stages) {
    ring.stages = stages;
    ring.slabs = (int)hx_ceil_div(stages - 1, ring.slab_stages) + 1;
    ring.stages_at = (int)hx_round_up(sizeof(RingHeader) + (stages + 1) * ring.record_bytes, 1024);
    ring.slabs_at = ring.stages_at + stages * ring.stage_bytes;
}

/* As long a ring as fits, for the parts that share a launch with `first`. */
Ring plan_ring(const Tiled &job, const Gpu &gpu, int first) {
    Ring ring = {.stage_steps = job.kernel == TileKernel::NARROW_RING ? 2 : 1};
    ring.slab_stages = slab_shape_of(job.args.weights[first].type).steps / ring.stage_steps;
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        if (share_a_launch(job, part, first)) {
            const Boxes &boxes = ring.boxes[part] = boxes_of(job, part);
            ring.slab_bytes = (int)hx_max(ring.slab_bytes, 2 * boxes.stride << boxes.side_bits);
        }
    }
    ring.stage_descriptor = wgmma::layout_of(OCTET_BYTES);
    ring.step_bytes = job.tile_pairs / 8 * OCTET_BYTES;
    ring.stage_bytes = ring.stage_steps * ring.step_bytes;
    ring.record_bytes =
        (int)(sizeof(TileRecord) + TileRecord::ARRAYS * sizeof(int) * TileRecord::entries(job));
    lay_out(ring, MOST_STAGES);
    const size_t spared = job.tile_pairs == NARROW_PAIRS[0] ? 8 << 10 : 0; /* see Registers */
    while (shared_bytes(ring) + spared > shared_limit(gpu)) {
        lay_out(ring, ring.stages - 1);
    }
    return ring;
}

/* ---- The shape of the tiles ----------------------------------------------------------------- */

/* With fewer than three stages, the consumers would wait for every one. Gate and up may yet be
 * fused, which takes a little more room. */
bool can_run(Tiled job, const Gpu &gpu) {
    job.fused_gate = job.args.activation != HX_ACTIVATION_NONE;
    for (int part = 0; part < hx_matmul_parts(&job.args); part++) {
        if (suits_tensor_cores(job.args, part) && plan_ring(job, gpu, part).stages < 3) {
            return false;
        }
    }
    return true;
}

/* Only some sizes of batch are split, and the engine reserves its workspace from a sample of sizes.
 * So the products of splits must stay small. */
int most_splits_of(const Tiled &job) {
    constexpr int64_t MOST_PRODUCTS = 8 << 20;
    const int64_t fitting = MOST_PRODUCTS / job.pairs / job.product_rows;
    return (int)hx_max(hx_min(hx_min(job.args.columns / HX_MAX_BLOCK_VALUES, fitting), 8), 1);
}

/* The numbers are fitted to Q4_K on an H200. */
int64_t estimate_cycles(const Tiled &job, const Gpu &gpu) {
    constexpr int LAUNCH = 5000;
    const hx_matmul_args &args = job.args;
    const int64_t splits = job.splits.value,
                  pair_tiles = hx_max(hx_ceil_div(job.pairs, job.tile_pairs),
                                      hx_min(job.pairs, args.experts));
    const int64_t count = hx_ceil_div(job.pairs, pair_tiles);
    const int64_t step = job.kernel == TileKernel::NARROW_RING
                             ? 650 + 6 * job.tile_pairs
                             : 850 + 19 * hx_max(count, LEAST_WIDE_PAIRS) / 2;
    const int64_t tile =
        step * 2 * hx_ceil_div(args.columns, 2 * TILE_DEPTH * splits) + 1500 + 12 * count;
    int64_t cycles = splits > 1 ? LAUNCH + splits * job.pairs * job.product_rows / 500 : 0;
    for (int first = 0; first < hx_matmul_parts(&args); first++) {
        int64_t row_tiles = 0;
        for (int part = 0; part < HX_MATMUL_MAX_PARTS && leads_a_launch(job, first); part++) {
            row_tiles += share_a_launch(job, part, first)
                             ? hx_ceil_div(args.weights[part].rows, RING_ROWS)
                             : 0;
        }
        cycles += hx_ceil_div(row_tiles * pair_tiles * splits, gpu.multiprocessors) * tile +
                  (row_tiles > 0 ? LAUNCH : 0);
    }
    return cycles;
}

/* Gives `job` the quickest of the shapes that are tried. */
struct ShapeSearch {
    Tiled &job;
    const Gpu &gpu;
    int64_t least_cycles = INT64_MAX;

    /* With any number of splits. Gives whether the shape can run at all. */
    bool try_shape(TileKernel kernel, int tile_pairs) {
        Tiled trial = job;
        trial.kernel = kernel;
        trial.tile_pairs = tile_pairs;
        if ((kernel == TileKernel::NARROW_RING && !suits_narrow_ring(job.args)) ||
            !can_run(trial, gpu)) {
            return false;
        }
        for (trial.splits.value = 1; trial.splits.value <= most_splits_of(job);
             trial.splits.value++) {
            const int64_t cycles = estimate_cycles(trial, gpu);
            if (cycles < least_cycles) {
                least_cycles = cycles;
                job = trial;
            }
        }
        return true;
    }
};

/* Expert groups get tiles with room for more than their mean size, since they are uneven. */
void shape_expert_tiles(Tiled &job, const Gpu &gpu) {
    ShapeSearch search = {job, gpu};
    const int64_t mean = hx_ceil_div(job.pairs, job.args.experts);
    for (const int pairs : NARROW_PAIRS) {
        if (mean <= pairs * 7 / 8 - 4 && search.try_shape(TileKernel::NARROW_RING, pairs)) {
            return;
        }
    }
    int pairs = (int)hx_min(hx_round_up(hx_max(2 * mean, LEAST_WIDE_PAIRS), RING_PAIR_UNIT),
                            MOST_RING_PAIRS);
    while (pairs >= LEAST_WIDE_PAIRS && !search.try_shape(TileKernel::WIDE_RING, pairs)) {
        pairs -= RING_PAIR_UNIT;
    }
}

/* A dense matrix gets the tiles that fill the card best. */
void shape_dense_tiles(Tiled &job, const Gpu &gpu) {
    ShapeSearch search = {job, gpu};
    for (const int pairs : NARROW_PAIRS) {
        search.try_shape(TileKernel::NARROW_RING, pairs);
    }
    for (int pairs = MOST_RING_PAIRS; pairs >= LEAST_WIDE_PAIRS; pairs -= RING_PAIR_UNIT) {
        search.try_shape(TileKernel::WIDE_RING, pairs);
    }
}

/* ---- Launching ------------------------------------------------------------------------------ */

Destination destination_of(const Tiled &job) {
    const hx_matmul_args &args = job.args;
    if (job.products) {
        const int64_t stride = hx_type_bytes(job.product_type, job.product_rows);
        return {.data = static_cast<char *>(job.products),
                .pair_stride = stride,
                .split_stride = job.pairs * stride,
                .type = job.product_type,
                .scale = 1,
                .in_pairs = job.whole_quads};
    }
    const uintptr_t placement =
        reinterpret_cast<uintptr_t>(args.output.data) | args.output.row_stride;
    return {.data = static_cast<char *>(args.output.data),
            .pair_stride = args.output.row_stride,
            .type = args.output.type,
            .scale = args.output_scale,
            .accumulate = (bool)args.accumulate,
            .in_pairs = !job.fused_gate && job.whole_quads && placement % 8 == 0};
}

hx_status map_weights(const Tiled &job, const Boxes &boxes, int part, CUtensorMap *map) {
    const hx_weights &weights = job.args.weights[part];
    return make_tensor_map({.data = weights.data,
                            .row_bytes = (int64_t)job.row_bytes[part] << boxes.fold_bits,
                            .rows = weights.rows >> boxes.fold_bits,
                            .count = job.args.local_experts,
                            .stride = weights.expert_stride,
                            .box_bytes = boxes.row_stride,
                            .box_rows = boxes.rows()},
                           map);
}

} // namespace

/* A last, partial fold of rows would reach past the matrix. */
bool suits_ring(const Tiled &job) {
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        if (suits_tensor_cores(job.args, part) &&
            job.args.weights[part].rows % (1 << fold_bits_of(job, part, false)) != 0) {
            return false;
        }
    }
    return true;
}

bool suits_narrow_ring(const hx_matmul_args &args) {
    for (int part = 0; part < hx_matmul_parts(&args); part++) {
        if (!has_narrow_kernels(args.weights[part].type)) {
            return false;
        }
    }
    return true;
}

void shape_ring_tiles(Tiled &job, const Gpu &gpu) {
    if (job.args.expert_ids) {
        shape_expert_tiles(job, gpu);
    } else {
        shape_dense_tiles(job, gpu);
    }
    job.splits = Divisor::of(job.splits.value);
}

hx_status multiply_in_ring(hx_queue *queue, const Tiled &job, int first_part) {
    const Gpu &gpu = gpu_of(queue);
    const int64_t tiles = (int64_t)job.most_tiles * job.splits.value * job.row_tiles.value;
    HX_REQUIRE(tiles <= INT32_MAX, "the matmul has too many tiles");
    const DeviceScope scope(gpu.index); /* the driver encodes maps for the current one */
    RingJob ring_job = {job, plan_ring(job, gpu, first_part), destination_of(job), (int)tiles};
    for (int part = 0; part < HX_MATMUL_MAX_PARTS; part++) {
        if (share_a_launch(job, part, first_part)) {
            HX_TRY(map_weights(job, ring_job.ring.boxes[part], part, ring_job.maps + part));
        }
    }
    const RingKernel kernel =
        job.kernel == TileKernel::WIDE_RING
            ? wide_ring_kernel()
            : narrow_ring_kernel(job.args.weights[first_part].type, job.tile_pairs);
    return launch(queue, kernel,
                  {hx_min(tiles, gpu.multiprocessors), RING_THREADS, shared_bytes(ring_job.ring)},
                  ring_job);
}

} // namespace hx
