/* Quantized weights times many tokens, on tiles of bytes. Codes with a row in each lane are laid
 * out as a tile wants them. The sums are those of the AVX-512 tier, so few tokens stay there. */
#include "kernel/cpu/amx/tiles.h"
#include "kernel/cpu/vector/strip.h"

enum { LOW = 0, HIGH = 1 };

/* One input block of each token, evenly spaced. */
typedef struct spaced_inputs {
    const char *first;
    int64_t stride;
    int64_t last_tile; /* the last token at which a whole tile can be read */
    int64_t lead;      /* from a block to one that is read later */
} spaced_inputs;

/* The columns of a tile that meet one input block. */
typedef struct pass {
    const hx_tile *tile;
    const char *const *rows;
    int64_t index;
    spaced_inputs inputs;
} pass;

INLINE const hx_input_block *input_at(const spaced_inputs *inputs, int64_t token) {
    return (const hx_input_block *)(inputs->first + token * inputs->stride);
}

/* ---- Blocks of 256 -------------------------------------------------------------------------- */

/* Tiles have no room for sub-scales. So each code is multiplied by its own first, and the products
 * are split into a low plane of unsigned bytes and a high one of signed bytes. */
typedef words planes[2][HX_BLOCK_GROUPS * QUADS];

/* What turns the planes' sums into floats. */
typedef struct block_terms {
    words high_shift;
    block_scales scales;
    shorts min_pairs[HX_BLOCK_GROUPS];
} block_terms;

typedef void split_function(const char *const rows[LANES], int64_t index, planes out,
                            block_terms *terms, prefetcher *ahead);

/* A small code times half of its sub-scale fits a byte, which saves moving bytes about. */
INLINE bool splits_by_nibble(const unpacker *format) {
    return format->code_bits <= 4 && !format->signed_subs;
}

/* Takes the bytes that `mask` names from `other`, at the places in their lanes that `pattern` has.
 */
INLINE words merge_bytes(words kept, uint64_t mask, words other, uint32_t pattern) {
    return (words)_mm512_mask_shuffle_epi8((__m512i)kept, mask, (__m512i)other,
                                           (__m512i)places_in_lanes(pattern));
}

/* The sub-scale is byte `place` of each lane. */
INLINE void split_quad(const unpacker *format, words codes, words sub_scales, uint32_t place,
                       words *low, words *high) {
    const uint64_t even_bytes = 0x5555555555555555;
    const uint32_t in_even_bytes = 0x80008000 | place * 0x00010001;
    if (splits_by_nibble(format)) {
        const __m512i scales = (__m512i)shuffle_in_lanes(sub_scales, in_even_bytes);
        *low = (words)_mm512_mullo_epi16((__m512i)codes, (__m512i)((shorts)scales & 15));
        *high = (words)_mm512_mullo_epi16((__m512i)codes, (__m512i)((shorts)scales >> 4));
        return;
    }
    const words even = (words)_mm512_maddubs_epi16(
        (__m512i)codes, (__m512i)shuffle_in_lanes(sub_scales, in_even_bytes));
    const words odd = (words)_mm512_maddubs_epi16(
        (__m512i)codes, (__m512i)shuffle_in_lanes(sub_scales, in_even_bytes << 8 | 0x80));
    *low = merge_bytes(even, ~even_bytes, odd, 0x02020000);
    *high = merge_bytes(odd, even_bytes, even, 0x03030101);
}

INLINE void split(const unpacker *format, const char *const rows[LANES], int64_t index,
                  words (*restrict out)[HX_BLOCK_GROUPS * QUADS], block_terms *restrict terms,
                  prefetcher *restrict ahead) {
    expansion room;
    const blocks from =
        prepared(format, (blocks){rows, .offset = index * format->block_bytes}, &room);
    const sub_blocks subs = format->subs(from);
    terms->high_shift = (words){0} + (splits_by_nibble(format) ? 4U : 8U);
    terms->scales = scales_of(format, from);
    widen_mins(format, &subs, terms->min_pairs);
    UNROLLED for (int step = 0; step < 2 * HX_BLOCK_GROUPS; step++) {
        const int half = step / HX_BLOCK_GROUPS;
        const int group = step % HX_BLOCK_GROUPS;
        const int sub = (group * HX_GROUP + 16 * half) / format->sub_values;
        const int at = group * QUADS + 4 * half;
        const sixteen codes = codes_of(format, from, group, half);
        UNROLLED for (int i = 0; i < 4; i++) {
            split_quad(format, codes.quads[i], subs.scales.quads[sub / 4], (uint32_t)sub % 4,
                       &out[LOW][at + i], &out[HIGH][at + i]);
        }
        UNROLLED for (int i = 0; i < UNPACKING_PREFETCHES / 2; i++) {
            prefetch_next(ahead);
        }
    }
}

/* The sums of up to two tiles of tokens. They are added to the totals during the next products. */
typedef struct batch {
    /* From TILE on. A last tile that starts early repeats some tokens, or lands before them. */
    ints sums[2][3 * TILE];
    const block_terms *terms;
    int64_t row;
    int64_t first;
    int64_t count;
} batch;

INLINE void add_to_totals(arithmetic kind, const pass *work, const batch *done, int64_t start,
                          int64_t end, prefetcher *ahead) {
    const spaced_inputs inputs = work->inputs;
    const block_terms *terms = done->terms;
    const int64_t first = done->first;
    const int64_t line = done->row / LANES * HX_CACHE_LINE;
    float *totals = work->tile->results + first * HX_TILE_ROWS + done->row;
    for (int64_t t = start, stop = hx_min(end, done->count); t < stop; t++) {
        const hx_input_block *input = input_at(&inputs, first + t);
        const ints products = done->sums[LOW][TILE + t] +
                              (ints)((words)done->sums[HIGH][TILE + t] << terms->high_shift);
        float *total = totals + t * HX_TILE_ROWS;
        store(total, add_whole_block(kind, load(total), products, terms->min_pairs, &terms->scales,
                                     input));
        __builtin_prefetch((const char *)input + inputs.lead + line, 0, 2);
        __builtin_prefetch((const char *)&input->whole + inputs.lead, 0, 2);
        prefetch_next(ahead);
    }
}

INLINE void multiply_planes(arithmetic kind, const pass *work, planes weights, batch *now,
                            const batch *before, prefetcher *ahead) {
    const spaced_inputs *inputs = &work->inputs;
    const int64_t starts[2] = {hx_min(now->first, inputs->last_tile),
                               hx_min(now->first + TILE, inputs->last_tile)};
    const bool two = now->count > TILE;
    settle(weights);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    UNROLLED for (int at = 0; at < HX_MAX_BLOCK_VALUES; at += TILE_BYTES) {
        _tile_loadd(6, input_at(inputs, starts[0])->codes + at, inputs->stride);
        _tile_loadd(4, weights[LOW] + at / 4, sizeof(words));
        _tile_dpbsud(0, 6, 4);
        _tile_loadd(5, weights[HIGH] + at / 4, sizeof(words));
        _tile_dpbssd(1, 6, 5);
        if (two) {
            _tile_loadd(7, input_at(inputs, starts[1])->codes + at, inputs->stride);
            _tile_dpbsud(2, 7, 4);
            _tile_dpbssd(3, 7, 5);
        }
        add_to_totals(kind, work, before, at / 8, at / 8 + 8, ahead);
    }
    _tile_stored(0, now->sums[LOW] + (TILE + starts[0] - now->first), sizeof(ints));
    _tile_stored(1, now->sums[HIGH] + (TILE + starts[0] - now->first), sizeof(ints));
    if (two) {
        _tile_stored(2, now->sums[LOW] + (TILE + starts[1] - now->first), sizeof(ints));
        _tile_stored(3, now->sums[HIGH] + (TILE + starts[1] - now->first), sizeof(ints));
    }
    settle(now);
}

INLINE void multiply_whole(arithmetic kind, const pass *work, split_function *split_block,
                           prefetcher *ahead) {
    const hx_tile *tile = work->tile;
    planes weights;
    block_terms terms[2];
    batch batches[2];
    int latest = 0;
    batches[0].terms = terms;
    batches[0].row = batches[0].first = batches[0].count = 0;
    for (int64_t row = 0; row < tile->rows; row += LANES) {
        block_terms *own = &terms[row / LANES % 2];
        split_block(work->rows + row, work->index, weights, own, ahead);
        for (int64_t first = 0; first < tile->tokens; first += 2 * TILE) {
            batch *now = &batches[latest ^= 1];
            now->terms = own;
            now->row = row;
            now->first = first;
            now->count = hx_min(tile->tokens - first, 2 * TILE);
            multiply_planes(kind, work, weights, now, &batches[!latest], ahead);
        }
    }
    add_to_totals(kind, work, &batches[latest], 0, 2 * TILE, ahead);
}

/* ---- Smaller blocks ------------------------------------------------------------------------- */

#define MULTIPLY_GROUP(group, sum_tile, weight_tile, input_tile)                                   \
    if ((group) < groups) {                                                                        \
        _tile_zero(sum_tile);                                                                      \
        _tile_loadd(input_tile, first->codes + (group)*HX_GROUP, stride);                          \
        _tile_loadd(weight_tile, weights->codes[group], sizeof(words));                            \
        _tile_dpbsud(sum_tile, input_tile, weight_tile);                                           \
        _tile_stored(sum_tile, sums[group], sizeof(ints));                                         \
    }

INLINE void multiply_each_group(const strip *weights, const hx_input_block *first, int64_t stride,
                                int groups, ints sums[HX_BLOCK_GROUPS][TILE]) {
    settle(weights);
    for (int group = 0; group < groups; group += 4) {
        MULTIPLY_GROUP(group, 0, 4, 6)
        MULTIPLY_GROUP(group + 1, 1, 5, 7)
        MULTIPLY_GROUP(group + 2, 2, 4, 6)
        MULTIPLY_GROUP(group + 3, 3, 5, 7)
    }
    settle(sums);
}

INLINE void multiply_strip(const pass *work, const strip *weights, int groups, float *totals,
                           prefetcher *ahead) {
    const arithmetic kind = {false, HX_GROUP, 7, false};
    const spaced_inputs inputs = work->inputs;
    const int64_t tokens = work->tile->tokens;
    for (int64_t first = 0; first < tokens; first += TILE) {
        const int64_t start = hx_min(first, inputs.last_tile);
        ints sums[HX_BLOCK_GROUPS][TILE];
        multiply_each_group(weights, input_at(&inputs, start), inputs.stride, groups, sums);
        for (int64_t t = first; t < hx_min(first + TILE, tokens); t++) {
            floats total = load(totals + t * HX_TILE_ROWS);
            UNROLLED for (int group = 0; group < groups; group++) {
                total = add_group(kind, total, sums[group][t - start], &weights->scales[group],
                                  input_at(&inputs, t), group);
            }
            store(totals + t * HX_TILE_ROWS, total);
            prefetch_next(ahead);
        }
    }
}

static void multiply_groups(const pass *work, unpack_function *unpack_strip, prefetcher *ahead) {
    const int groups = groups_in(work->tile, work->index);
    for (int64_t row = 0; row < work->tile->rows; row += LANES) {
        strip weights;
        unpack_strip(work->rows + row, work->index, groups, &weights, ahead);
        if (groups == HX_BLOCK_GROUPS) {
            multiply_strip(work, &weights, HX_BLOCK_GROUPS, work->tile->results + row, ahead);
        } else {
            multiply_strip(work, &weights, groups, work->tile->results + row, ahead);
        }
    }
}

/* ---- Tiles ---------------------------------------------------------------------------------- */

/* 0 unless the inputs can be read where they are. */
static int64_t input_stride(const hx_tile *tile) {
    const char *const *inputs = (const char *const *)tile->inputs;
    const int64_t stride = inputs[1] - inputs[0];
    for (int64_t t = 2; t < tile->tokens; t++) {
        if (inputs[t] - inputs[t - 1] != stride) {
            return 0;
        }
    }
    return tile->tokens >= TILE ? stride : 0;
}

static spaced_inputs collect_inputs(const hx_tile *tile, int64_t index, hx_input_block *copies) {
    for (int64_t t = 0; t < tile->tokens; t++) {
        const hx_input_block *source = (const hx_input_block *)tile->inputs[t] + index;
        UNROLLED for (size_t at = 0; at < sizeof *source / sizeof(float); at += LANES) {
            store((float *)(copies + t) + at, load((const float *)source + at));
            __builtin_prefetch((const float *)(source + 1) + at, 0, 2);
        }
    }
    return (spaced_inputs){(const char *)copies, sizeof *copies, HX_TILE_TOKENS - TILE, 0};
}

static __attribute__((noinline)) void run_tile(const hx_tile *tile, arithmetic kind,
                                               split_function *split_block,
                                               unpack_function *unpack_strip) {
    const char *rows[HX_TILE_ROWS];
    for (int i = 0; i < HX_TILE_ROWS; i++) {
        rows[i] = row_or_last(tile, i);
    }
    const int64_t passes = hx_ceil_div(tile->columns, HX_MAX_BLOCK_VALUES);
    const int64_t prefetches =
        tile->columns / HX_GROUP * UNPACKING_PREFETCHES + passes * tile->tokens;
    const int64_t stride = input_stride(tile);
    prefetcher ahead = {tile->upcoming, hx_ceil_div(LANES * tile->row_bytes, prefetches)};
    memset(tile->results, 0, (size_t)tile->tokens * HX_TILE_ROWS * sizeof *tile->results);
    configure_tiles(TILE, kind.whole ? TILE_BYTES : HX_GROUP);
    for (int64_t index = 0; index < passes; index++) {
        _Alignas(HX_CACHE_LINE) hx_input_block copies[HX_TILE_TOKENS];
        /* Where inputs are in order, the next expert's follow. */
        const spaced_inputs in_place = {
            (const char *)((const hx_input_block *)tile->inputs[0] + index), stride,
            tile->tokens - TILE, tile->tokens * stride};
        const pass work = {tile, rows, index,
                           stride ? in_place : collect_inputs(tile, index, copies)};
        if (!kind.whole) {
            multiply_groups(&work, unpack_strip, &ahead);
        } else if (kind.sub_values == HX_GROUP) {
            multiply_whole((arithmetic){true, HX_GROUP, 7, false}, &work, split_block, &ahead);
        } else if (kind.folds) {
            multiply_whole((arithmetic){true, HX_GROUP / 2, 7, true}, &work, split_block, &ahead);
        } else {
            multiply_whole((arithmetic){true, HX_GROUP / 2, 7, false}, &work, split_block, &ahead);
        }
    }
    _tile_release();
}

#define DEFINE_MATMUL(NAME, name, block_values)                                                    \
    static void split_##name(const char *const rows[LANES], int64_t index, planes out,             \
                             block_terms *terms, prefetcher *ahead) {                              \
        if ((block_values) == HX_MAX_BLOCK_VALUES) {                                               \
            split(&UNPACK_##name, rows, index, out, terms, ahead);                                 \
        }                                                                                          \
    }                                                                                              \
    static void matmul_##name(const hx_tile *tile) {                                               \
        run_tile(tile, arithmetic_of(&UNPACK_##name), split_##name, TIER(unpack_##name));          \
    }
HX_QUANTIZED_FORMATS(DEFINE_MATMUL)

void hx_amx_fill_quantized(hx_cpu_table *table) {
#define FILL_MANY_TOKENS(NAME, name, block_values)                                                 \
    table->matmul_many_tokens[HX_##NAME] = matmul_##name;
    HX_QUANTIZED_FORMATS(FILL_MANY_TOKENS)
    table->matmul_many_tokens[HX_NVFP4] = NULL; /* a tile's sum can't weight a group's halves */
}
