/* Carries the memory through a sequence's chunks, which is the only part that runs in order.
 *
 * A block takes 32 values of a head, so that 32 heads fill a large card. Four warps, one for each
 * tensor core, hold 16 values by 64 keys each in registers. Each stage of the pipeline has a warp
 * of its own, which fetches a chunk, convolves its v, and later stores its outputs. */
#include "kernel/cuda/delta_net/chunks.cuh"
#include "kernel/cuda/mbarrier.cuh"

namespace hx::chunks {
namespace {

constexpr int BLOCK_VALUES = WARP;
constexpr int HEAD_BLOCKS = SIZE / BLOCK_VALUES;
constexpr int CARRIERS = BLOCK_VALUES / HX_DELTA_STRIP * PANELS;
constexpr int STAGES = 4;
static_assert(PANELS == 2, "two warps share a strip of values");

/* The block's values for each token, in a Tile's quads. The padding keeps them in different banks.
 */
struct Sheet {
    Quad quads[4][BLOCK_VALUES + 2];
};

/* The first sheet brings v. Then the two warps of a strip swap their parts of the residuals through
 * both, and leave their parts of the outputs there. */
struct Stage {
    KeyChunk keys;
    ValueChunk values;
    Sheet sheets[PANELS];
    Mbarrier full, empty;
};

struct Share {
    int sequence, head, first_value;
    int chunks;
    hx_delta_run run;

    HX_DEVICE explicit Share(const hx_delta_net_args &args)
        : sequence(blockIdx.x / HEAD_BLOCKS / (int)args.value_heads),
          head(blockIdx.x / HEAD_BLOCKS % (int)args.value_heads),
          first_value(blockIdx.x % HEAD_BLOCKS * BLOCK_VALUES),
          run(hx_delta_run_of(&args, sequence, head)) {
        const bool has_work = run.memory && first_value < args.head_size;
        chunks = has_work ? (run.tokens + CHUNK - 1) / CHUNK : 0;
    }
};

/* ---- Feeding a stage ------------------------------------------------------------------------ */

template <typename T>
HX_DEVICE void fetch(T &target, const T &source) {
#pragma unroll
    for (int first = 0; first < sizeof(T) / 16; first += WARP) {
        if (const int i = first + lane_id(); first + WARP <= sizeof(T) / 16 || i < sizeof(T) / 16) {
            copy_async(reinterpret_cast<uint4 *>(&target) + i,
                       reinterpret_cast<const uint4 *>(&source) + i);
        }
    }
}

HX_DEVICE void put_values(Sheet &sheet, Channel channel,
                          const float (&inputs)[HX_DELTA_HISTORY + CHUNK], bool is_first,
                          int tokens) {
#pragma unroll
    for (int i = 0; i < HX_DELTA_HISTORY; i++) {
        channel.past[i] = is_first ? channel.past[i] : inputs[i];
    }
    float mixed[CHUNK];
#pragma unroll
    for (int t = 0; t < CHUNK; t++) {
        const float value = channel.mix(inputs[HX_DELTA_HISTORY + t]);
        mixed[t] = t < tokens ? value : 0;
    }
#pragma unroll
    for (int q = 0; q < 4; q++) {
        sheet.quads[q][lane_id()] = {mixed[Tile::column(0, q)], mixed[Tile::column(1, q)],
                                     mixed[Tile::column(2, q)], mixed[Tile::column(3, q)]};
    }
}

HX_DEVICE void take_outputs(const Stage &stage, RawOutputs &outputs, int value) {
#pragma unroll
    for (int q = 0; q < 4; q++) {
        const Quad sum = stage.sheets[0].quads[q][lane_id()] + stage.sheets[1].quads[q][lane_id()];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            outputs.rows[Tile::column(i, q)][value] = sum.at[i];
        }
    }
}

/* A lane takes one value. The last round only takes outputs. */
HX_DEVICE void feed(Stage &stage, const Job &job, const Share &share, int number) {
    const hx_delta_net_args &args = job.args;
    const int value = share.first_value + lane_id();
    const int key_heads = (int)args.key_heads, heads = (int)args.value_heads;
    const int64_t first_chunk = first_chunk_of(args, share.sequence);
    const int key_head = hx_delta_first_column(&args, share.head, HX_DELTA_Q) / (int)args.head_size;
    const KeyChunk *first_keys = job.first_keys + share.sequence * heads + share.head;
    const KeyChunk *keys = job.keys + first_chunk * key_heads + key_head;
    const ValueChunk *values = job.values + first_chunk * heads + share.head;
    RawOutputs *outputs = job.outputs + first_chunk * heads + share.head;
    Channel channel;
    channel.locate(args, share.head, HX_DELTA_V, min(value, (int)args.head_size - 1));
    channel.seek(args, share.run, 0);
#pragma unroll 1
    for (int round = 0; number < share.chunks + STAGES; number += STAGES, round++) {
        float inputs[HX_DELTA_HISTORY + CHUNK];
        with_float_type(args.qkv.type, [&](hx_type type) {
            load_inputs(inputs, args, share.run, number * CHUNK,
                        [&](const char *row) { return load_value(row, type, channel.column); });
        });
        stage.empty.await(round - 1);
        if (number < share.chunks) {
            fetch(stage.keys, number == 0 ? *first_keys : keys[number * key_heads]);
            fetch(stage.values, values[number * heads]);
        }
        if (round > 0) {
            take_outputs(stage, outputs[(number - STAGES) * heads], value);
        }
        if (number < share.chunks) {
            put_values(stage.sheets[0], channel, inputs, number == 0,
                       share.run.tokens - number * CHUNK);
            stage.full.arrive_after_copies();
        }
    }
}

/* ---- Carrying ------------------------------------------------------------------------------- */

/* A warp's part of the memory, with a row for each value. */
class Carrier {
    const int strip = warp_id() / PANELS, panel = warp_id() % PANELS;
    Tile memory[PANEL_STEPS] = {};

    HX_DEVICE Quad &quad_in(Sheet &sheet, int r) const {
        return sheet.quads[lane_id() % 4][strip * HX_DELTA_STRIP + Tile::row(r)];
    }

    static HX_DEVICE Quad quad_of(const float (&factors)[CHUNK]) {
        const float2 low = reinterpret_cast<const float2 *>(factors)[lane_id() % 4];
        const float2 high = reinterpret_cast<const float2 *>(factors)[4 + lane_id() % 4];
        return {low.x, low.y, high.x, high.y};
    }

    static HX_DEVICE Factor mixer(const ValueChunk &chunk, int leading_tile, int rest_tile) {
        Factor factor;
        load_part<Side::OVER_ROWS>(factor.leading, chunk.mixers, leading_tile);
        load_part<Side::OVER_ROWS>(factor.rest, chunk.mixers, rest_tile);
        return factor;
    }

    HX_DEVICE void meet_partner() const {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + strip), "n"(PANELS * WARP) : "memory");
    }

    /* Summed apart: the tensor cores truncate, which would wear the memory down. */
    HX_DEVICE void update(const Factor &changes, const Factor (&keys)[PANEL_STEPS], float decay) {
        Tile added[PANEL_STEPS] = {};
#pragma unroll
        for (int i = 0; i < 3 * PANEL_STEPS; i++) {
            add_term(added[i % PANEL_STEPS], i / PANEL_STEPS, changes, keys[i % PANEL_STEPS]);
        }
#pragma unroll
        for (int i = 0; i < 2 * PANEL_STEPS; i++) {
            memory[i / 2].set(i % 2, memory[i / 2].get(i % 2) * decay + added[i / 2].get(i % 2));
        }
    }

  public:
    /* Calls `visit(cell, stored)` for the lane's cells that lie within the head. */
    template <typename Visit>
    HX_DEVICE void visit_cells(const Share &share, int size, Visit visit) {
        const int first_value = share.first_value + strip * HX_DELTA_STRIP;
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step++) {
            const int first_key = panel * PANEL_COLUMNS + 16 * step;
            float *cells = share.run.memory + first_value * size + first_key * HX_DELTA_STRIP;
#pragma unroll
            for (int i = 0; i < 8 && max(first_key, first_value) < size; i++) {
                const int r = i / 4, c = i % 4;
                visit(memory[step].halves[c / 2][2 * r + c % 2],
                      cells[Tile::column(c) * HX_DELTA_STRIP + Tile::row(r)]);
            }
        }
    }

    /* The products with the queries fill the time in which the partners swap. */
    HX_DEVICE void take_chunk(Stage &stage) {
        const Operand &keys = stage.keys.keys;
        Sheet &own = stage.sheets[panel], &other = stage.sheets[1 - panel];
        Factor parts[PANEL_STEPS], transposed_keys[PANEL_STEPS];
        Product recalled, outputs, changes;
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step++) {
            parts[step] = left_of(memory[step]);
            recalled.add(parts[step], load_factor<Side::OVER_COLUMNS>(keys, panel, step));
        }
        const Quad recall_factors = quad_of(stage.values.recall_factors) * -1.0F;
        const Quad values[] = {panel == 0 ? quad_in(own, 0) : Quad{},
                               panel == 0 ? quad_in(own, 1) : Quad{}};
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step++) {
            outputs.add(parts[step],
                        load_factor<Side::OVER_COLUMNS>(stage.keys.queries, panel, step));
        }
        Tile residuals;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            residuals.set(r, quad_in(own, r) = values[r] + recalled.get(r) * recall_factors);
        }
        const Factor t = mixer(stage.values, T_LEADING, T_REST);
        const Factor a = mixer(stage.values, A_LEADING, A_REST);
        const Quad output_factors = quad_of(stage.values.output_factors);
        const float decay = stage.values.decay;
        meet_partner();
#pragma unroll
        for (int r = 0; r < 2; r++) {
            residuals.set(r, residuals.get(r) + quad_in(other, r));
        }
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step++) {
            transposed_keys[step] = load_factor<Side::OVER_ROWS>(keys, panel, step);
        }
        const Factor whole = left_of(residuals);
        changes.add(whole, t);
        Product answers;
        answers.add(whole, a);
        Tile lasting;
#pragma unroll
        for (int r = 0; r < 2; r++) {
            lasting.set(r, changes.get(r));
        }
        update(left_of(lasting), transposed_keys, decay);
#pragma unroll
        for (int r = 0; r < 2; r++) { /* each partner adds half of A R */
            quad_in(other, r) = outputs.get(r) * output_factors + answers.get(r) * 0.5F;
        }
    }
};

HX_DEVICE void carry_memory(Stage *stages, const Job &job, const Share &share) {
    const int size = (int)job.args.head_size;
    Carrier carrier;
    if (!share.run.fresh) {
        carrier.visit_cells(share, size, [](float &cell, float stored) { cell = stored; });
    }
#pragma unroll 1
    for (uint32_t number = 0; number < share.chunks; number++) {
        Stage &stage = stages[number % STAGES];
        stage.full.await(number / STAGES);
        carrier.take_chunk(stage);
        stage.empty.arrive_as_warp();
    }
    carrier.visit_cells(share, size, [](float cell, float &stored) { stored = cell; });
}

__global__ void __launch_bounds__((CARRIERS + STAGES) * WARP, 1)
    carry_kernel(const __grid_constant__ Job job, uint64_t *clock) {
    extern __shared__ Stage stages[];
    if (threadIdx.x < STAGES) {
        stages[threadIdx.x].full.expect(WARP);
        stages[threadIdx.x].empty.expect(CARRIERS);
    }
    __syncthreads();
    pdl_wait(job, clock);
    const Share share(job.args);
    if (share.chunks > 0 && warp_id() < CARRIERS) {
        carry_memory(stages, job, share);
    } else if (share.chunks > 0) {
        feed(stages[warp_id() - CARRIERS], job, share, warp_id() - CARRIERS);
    }
}

} // namespace

hx_status carry(hx_queue *queue, const Job &job) {
    static_assert(STAGES * sizeof(Stage) <= PORTABLE_SHARED_BYTES);
    const int64_t blocks = job.args.sequences * job.args.value_heads * HEAD_BLOCKS;
    return launch(queue, carry_kernel, {blocks, (CARRIERS + STAGES) * WARP, STAGES * sizeof(Stage)},
                  job);
}

} // namespace hx::chunks
