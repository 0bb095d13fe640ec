/* Turns attention into the megakernel's instruction, or declines it. */
#include "kernel/cuda/megakernel/run.cuh"

namespace hx {
namespace mega {
namespace {

/* For each block, which takes about 0.7 us for one. The ordinary kernel takes longer to start, but
 * reads a tile once for 16 heads and fills the card. */
constexpr int MOST_LATENT_TILES = 24;

bool is_packed_f16(const hx_tensor &cache, const hx_attention_args &args) {
    return cache.type == HX_F16 && cache.token_stride == 2 * args.key_size &&
           is_aligned(cache, 16) && cache.batch_stride == args.k.batch_stride &&
           cache.head_stride == args.k.head_stride;
}

bool has_grouped_heads(const hx_rope_args &rope, const hx_attention_args &args) {
    return can_fuse_rope(rope, args) && args.value_size == args.key_size &&
           (rope.rotary_dim <= SLAB_SIZE || rope.pairing == HX_ROPE_NEOX) &&
           (args.key_size == SLAB_SIZE / 2 || args.key_size == SLAB_SIZE ||
            args.key_size == 2 * SLAB_SIZE);
}

hx_tensor skipping(hx_tensor tensor, int64_t bytes) {
    tensor.data = static_cast<char *>(tensor.data) + bytes;
    return tensor;
}

/* RoPE makes only the end of the queries and keys, and the values are the keys' start. */
bool has_latent_heads(const hx_rope_args &rope, const hx_attention_args &args) {
    hx_rope_args in_place = rope;
    in_place.q = rope.q_output, in_place.q_output = {};
    hx_attention_args of_ends = args;
    of_ends.q = skipping(args.q, LATENT_SIZE * sizeof(float));
    of_ends.k = skipping(args.k, LATENT_SIZE * sizeof(hx_half));
    of_ends.key_size = ROTARY_SIZE;
    return args.kv_heads == 1 && args.key_size == LATENT_SIZE + ROTARY_SIZE &&
           args.value_size == LATENT_SIZE && args.v.data == args.k.data &&
           can_fuse_rope(in_place, of_ends) && has_aligned_quads(rope.q);
}

bool is_plain(const RopeAndAttention &both) {
    const hx_attention_args &args = both.attention;
    const hx_tensor &output = args.output;
    return !args.exact && args.causal && args.key_counts && !args.log_sum_exp &&
           has_plain_scores(args) && args.sequences < WARP && args.page_size >= TILE_KEYS &&
           (has_grouped_heads(both.rope, args) || has_latent_heads(both.rope, args)) &&
           (!both.bias.weights || args.key_size <= SLAB_SIZE) && is_packed_f16(args.k, args) &&
           is_packed_f16(args.v, args) && output.type == HX_F32 &&
           output.head_stride == args.value_size * (int64_t)sizeof(float);
}

Operand read_heads(Run &run, const hx_tensor &tensor, int64_t heads, int size, int *step) {
    *step = (int)(tensor.head_stride / sizeof(float));
    return run.read_quads(tensor.data, tensor.token_stride, (heads - 1) * *step + size,
                          Gaps::of(size, *step));
}

bool is_latent(const Attend &op) {
    return op.head_size == LATENT_SIZE;
}

int slabs_of(const Attend &op) {
    return (int)hx_ceil_div(op.head_size, SLAB_SIZE);
}

/* It divides the ring's 32 entries. It depends on no other instruction, since it sets the order of
 * sums. */
int count_tile_warps(const Gpu &gpu, const Attend &op) {
    int warps = (int)hx_min(DECODE_HEADS, CONSUMER_WARPS / slabs_of(op));
    while (warps * op.task_bytes > (int)shared_limit(gpu) * 5 / 8) {
        warps /= 2;
    }
    return warps;
}

void lay_out_tiles(Run &run, Attend &op) {
    const int head_bytes = slabs_of(op) * padded_head_bytes(op.head_size / slabs_of(op));
    need(run.needs.scratch, is_latent(op) ? LATENT_SCRATCH_BYTES : DECODE_HEADS * head_bytes);
    op.task_bytes = is_latent(op) ? LATENT_TILE_BYTES : 2 * TILE_KEYS * head_bytes;
    op.more_in_flight = is_latent(op) ? 3 * LATENT_TILE_BYTES : 0;
    op.tile_warps = count_tile_warps(*run.gpu, op);
    need(run.needs.task, op.task_bytes);
    need(run.needs.ring, op.tile_warps * op.task_bytes);
}

void connect_bias(Run &run, const hx_distance_bias &bias, Attend &op) {
    const int64_t stride = bias.stride * sizeof(float);
    op.bias_weights = run.read_quads(bias.weights, stride, op.heads * HX_BIAS_RANK);
    op.bias_sinks = run.read(bias.sinks, stride, op.heads);
    op.bias_profiles = bias.profiles;
    op.bias_extent = bias.extent;
}

void connect(Run &run, const RopeAndAttention &both, Attend &op) {
    const hx_rope_args &rope = both.rope;
    const hx_attention_args &args = both.attention;
    op.q = read_heads(run, args.q, args.heads, op.head_size, &op.q_step);
    op.k = read_heads(run, rope.k, args.kv_heads, (int)rope.head_size, &op.k_step);
    op.v = read_heads(run, rope.v, args.kv_heads, op.head_size, &op.v_step);
    if (is_latent(op)) {
        op.rotary_q = read_heads(run, rope.q, args.heads, ROTARY_SIZE, &op.rotary_step);
    }
    if (both.bias.weights) {
        connect_bias(run, both.bias, op);
    }
    op.parts = run.take_mailboxes(op.heads * op.most_splits * (op.head_size + 4 * slabs_of(op)));
    op.output = run.write(args.output.data, args.output.token_stride, op.heads * op.head_size);
}

} // namespace

bool lower(Run &run, const RopeAndAttention &both) {
    const hx_rope_args &rope = both.rope;
    const hx_attention_args &args = both.attention;
    const int group = (int)(args.heads / args.kv_heads);
    const int64_t head_tiles = hx_ceil_div(group, DECODE_HEADS), units = args.kv_heads * head_tiles;
    if (!run.admit(rope.tokens) || !is_plain(both) || units > run.team() ||
        run.touches(args.k.data)) {
        return false;
    }
    const int64_t most_tiles = 1 + hx_ceil_div(args.max_keys, TILE_KEYS);
    Attend op = {
        .rope = head_rope_of(rope),
        .rotation = run.find_rotation(rope),
        .keys = static_cast<char *>(args.k.data),
        .values = static_cast<char *>(args.v.data),
        .page_stride = args.k.batch_stride,
        .head_stride = args.k.head_stride,
        .query_starts = args.query_starts,
        .key_counts = args.key_counts,
        .page_table = args.page_table,
        .sinks = args.sinks,
        .scale = args.scale,
        .sequences = (int)args.sequences,
        .pages_per_sequence = (int)args.pages_per_sequence,
        .page_bits = __builtin_ctzll(args.page_size),
        .window = (int)hx_min(args.window, INT32_MAX),
        .head_size = (int)args.value_size,
        .heads = (int)args.heads,
        .group = group,
        .row_bytes = (int)args.k.token_stride,
        .head_tiles = Divisor::of(head_tiles),
        .units = Divisor::of(units),
        .most_splits = (int)hx_min(hx_min(run.team() / units, MOST_SPLITS),
                                   hx_ceil_div(most_tiles, SPLIT_TILES)),
    };
    run.require(!is_latent(op) || most_tiles <= MOST_LATENT_TILES * op.most_splits);
    if (op.head_size > SLAB_SIZE || both.bias.weights) {
        run.require(op.head_size == 2 * SLAB_SIZE ? Edition::FIRST : Edition::SECOND);
    }
    connect(run, both, op);
    lay_out_tiles(run, op);
    run.append(Opcode::ATTEND, Attend::OPERANDS).attend = op;
    return run.has_room();
}

/* A gate on the output of the attention just ahead becomes a part of it. */
bool lower(Run &run, const hx_elementwise_args &args) {
    if (run.instructions == 0 || !run.admit(args.tokens) ||
        run.program[run.instructions - 1].opcode != Opcode::ATTEND ||
        args.activation != HX_ACTIVATION_SIGMOID || args.one_gate_per_head || args.soft_cap != 0 ||
        args.hadamard || args.values.type != HX_F32 || args.gates.type != HX_F32) {
        return false;
    }
    Attend &op = run.program[run.instructions - 1].attend;
    int step = 0, gate_step = 0;
    const Operand values = read_heads(run, args.values, args.heads, (int)args.head_size, &step);
    const Operand gates = read_heads(run, args.gates, args.heads, (int)args.head_size, &gate_step);
    if (run.require(!op.gates.row && values.row == op.output.row && args.heads == op.heads &&
                    args.head_size == op.head_size && step == op.head_size && gates.is_mail &&
                    gates.row < op.parts.row && gate_step % 4 == 0)) {
        op.gates = gates, op.gate_step = gate_step;
    }
    return run.fits;
}

} // namespace mega
} // namespace hx
