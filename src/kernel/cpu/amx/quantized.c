/* Quantized weights times many tokens, on tiles of bytes. A strip of the AVX-512 tier is already
 * laid out as a tile wants it. The sums are that tier's too, so few tokens stay there. */
#include "kernel/cpu/amx/tiles.h"
#include "kernel/cpu/vector/strip.h"

enum { LOW = 0, HIGH = 1 };

struct stretch {
    const strip *weights;
    const hx_input_block *inputs; /* [tokens], and room for whole tiles */
    int64_t tokens;
    int groups;
    float *results;
};

/* ---- Blocks of 256 -------------------------------------------------------------------------- */

/* Tiles have no room for sub-scales. So each code is multiplied by its own first, and the low and
 * the high bytes of those products become two planes of weights. */
typedef words planes[2][HX_BLOCK_GROUPS * QUADS];

/* Takes the bytes that `mask` names from `other`, at the places in their lanes that `pattern` has.
 */
INLINE words merge_bytes(words kept, uint64_t mask, words other, uint32_t pattern) {
    return (words)_mm512_mask_shuffle_epi8((__m512i)kept, mask, (__m512i)other,
                                           (__m512i)places_in_lanes(pattern));
}

INLINE void scale_codes(arithmetic kind, const strip *weights, planes out, prefetcher *ahead) {
    const uint64_t even_bytes = 0x5555555555555555;
    ROLLED for (int group = 0; group < HX_BLOCK_GROUPS; group++) {
        UNROLLED for (int quad = 0; quad < QUADS; quad++) {
            const words sub_scale = weights->sub_scales[group][quad * 4 / kind.sub_values];
            const __m512i codes = (__m512i)weights->codes[group][quad];
            const words even = (words)_mm512_maddubs_epi16(
                codes, (__m512i)shuffle_in_lanes(sub_scale, 0x80008000));
            const words odd = (words)_mm512_maddubs_epi16(
                codes, (__m512i)shuffle_in_lanes(sub_scale, 0x00800080));
            out[LOW][group * QUADS + quad] = merge_bytes(even, ~even_bytes, odd, 0x02020000);
            out[HIGH][group * QUADS + quad] = merge_bytes(odd, even_bytes, even, 0x03030101);
            if (quad % 2 == 0) {
                prefetch_next(ahead);
            }
        }
    }
}

/* For one tile of tokens, or two. */
INLINE void multiply_planes(planes weights, const hx_input_block *inputs, bool two,
                            ints sums[2][2 * TILE]) {
    settle(weights);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    UNROLLED for (int at = 0; at < HX_MAX_BLOCK_VALUES; at += TILE_BYTES) {
        _tile_loadd(6, inputs->codes + at, sizeof *inputs);
        _tile_loadd(4, weights[LOW] + at / 4, sizeof(words));
        _tile_dpbsud(0, 6, 4);
        _tile_loadd(5, weights[HIGH] + at / 4, sizeof(words));
        _tile_dpbssd(1, 6, 5);
        if (two) {
            _tile_loadd(7, inputs[TILE].codes + at, sizeof *inputs);
            _tile_dpbsud(2, 7, 4);
            _tile_dpbssd(3, 7, 5);
        }
    }
    _tile_stored(0, sums[LOW], sizeof(ints));
    _tile_stored(1, sums[HIGH], sizeof(ints));
    if (two) {
        _tile_stored(2, sums[LOW] + TILE, sizeof(ints));
        _tile_stored(3, sums[HIGH] + TILE, sizeof(ints));
    }
    settle(sums);
}

INLINE void multiply_whole(arithmetic kind, const stretch *place, prefetcher *ahead) {
    planes scaled;
    scale_codes(kind, place->weights, scaled, ahead);
    const block_scales scales = place->weights->scales[0];
    shorts min_pairs[HX_BLOCK_GROUPS];
    UNROLLED for (int pair = 0; pair < min_pairs_of(kind); pair++) {
        min_pairs[pair] = place->weights->min_pairs[pair];
    }
    for (int64_t first = 0; first < place->tokens; first += 2 * TILE) {
        const int64_t count = hx_min(place->tokens - first, 2 * TILE);
        const hx_input_block *inputs = place->inputs + first;
        float *totals = place->results + first * HX_TILE_ROWS;
        ints sums[2][2 * TILE];
        multiply_planes(scaled, inputs, count > TILE, sums);
        for (int64_t t = 0; t < count; t++, totals += HX_TILE_ROWS) {
            const ints products = sums[LOW][t] + sums[HIGH][t] * 256;
            store(totals,
                  add_whole_block(kind, load(totals), products, min_pairs, &scales, inputs + t));
            prefetch_next(ahead);
        }
    }
}

/* ---- Blocks of 32 --------------------------------------------------------------------------- */

#define MULTIPLY_GROUP(group, sum_tile, weight_tile, input_tile)                                   \
    if ((group) < groups) {                                                                        \
        _tile_zero(sum_tile);                                                                      \
        _tile_loadd(input_tile, inputs->codes + (group)*HX_GROUP, sizeof *inputs);                 \
        _tile_loadd(weight_tile, weights->codes[group], sizeof(words));                            \
        _tile_dpbsud(sum_tile, input_tile, weight_tile);                                           \
        _tile_stored(sum_tile, sums[group], sizeof(ints));                                         \
    }

INLINE void multiply_each_group(const strip *weights, const hx_input_block *inputs, int groups,
                                ints sums[HX_BLOCK_GROUPS][TILE]) {
    settle(weights);
    for (int group = 0; group < groups; group += 4) {
        MULTIPLY_GROUP(group, 0, 4, 6)
        MULTIPLY_GROUP(group + 1, 1, 5, 7)
        MULTIPLY_GROUP(group + 2, 2, 4, 6)
        MULTIPLY_GROUP(group + 3, 3, 5, 7)
    }
    settle(sums);
}

INLINE void multiply_groups(arithmetic kind, const stretch *place, int groups, prefetcher *ahead) {
    const strip *weights = place->weights;
    for (int64_t first = 0; first < place->tokens; first += TILE) {
        const int64_t count = hx_min(place->tokens - first, TILE);
        const hx_input_block *inputs = place->inputs + first;
        float *totals = place->results + first * HX_TILE_ROWS;
        ints sums[HX_BLOCK_GROUPS][TILE];
        multiply_each_group(weights, inputs, groups, sums);
        for (int64_t t = 0; t < count; t++, totals += HX_TILE_ROWS) {
            floats total = load(totals);
            UNROLLED for (int group = 0; group < groups; group++) {
                total = add_group(kind, total, sums[group][t], &weights->scales[group], inputs + t,
                                  group);
            }
            store(totals, total);
            prefetch_next(ahead);
        }
    }
}

/* ---- Tiles ---------------------------------------------------------------------------------- */

INLINE void multiply(arithmetic kind, const stretch *place, prefetcher *ahead) {
    if (kind.whole) {
        multiply_whole(kind, place, ahead);
    } else if (place->groups == HX_BLOCK_GROUPS) {
        multiply_groups(kind, place, HX_BLOCK_GROUPS, ahead);
    } else {
        multiply_groups(kind, place, place->groups, ahead);
    }
}

/* A tile's rows must be evenly spaced, and an expert's tokens are not. */
static void collect_inputs(const hx_tile *tile, int64_t index, hx_input_block *inputs) {
    const bool more = (index + 1) * HX_MAX_BLOCK_VALUES < tile->columns;
    for (int64_t t = 0; t < tile->tokens; t++) {
        const hx_input_block *source = (const hx_input_block *)tile->inputs[t] + index;
        UNROLLED for (size_t at = 0; at < sizeof *source / sizeof(float); at += LANES) {
            store((float *)(inputs + t) + at, load((const float *)source + at));
            __builtin_prefetch((const float *)(source + more) + at, 0, 2);
        }
    }
}

static void run_tile(const hx_tile *tile, arithmetic kind, unpack_function *unpack_strip,
                     multiply_function *multiply_strip) {
    const char *rows[HX_TILE_ROWS];
    for (int i = 0; i < HX_TILE_ROWS; i++) {
        rows[i] = row_or_last(tile, i);
    }
    const int64_t prefetches =
        tile->columns / HX_GROUP * (UNPACKING_PREFETCHES + (kind.whole ? QUADS / 2 : 0)) +
        hx_ceil_div(tile->columns, HX_MAX_BLOCK_VALUES) * tile->tokens;
    prefetcher ahead = {tile->upcoming, hx_ceil_div(LANES * tile->row_bytes, prefetches)};
    memset(tile->results, 0, (size_t)tile->tokens * HX_TILE_ROWS * sizeof *tile->results);
    configure_tiles(TILE, kind.whole ? TILE_BYTES : HX_GROUP);
    for (int64_t index = 0; index * HX_MAX_BLOCK_VALUES < tile->columns; index++) {
        _Alignas(HX_CACHE_LINE) hx_input_block inputs[HX_TILE_TOKENS];
        collect_inputs(tile, index, inputs);
        for (int64_t row = 0; row < tile->rows; row += LANES) {
            strip weights;
            const stretch place = {&weights, inputs, tile->tokens, groups_in(tile, index),
                                   tile->results + row};
            unpack_strip(rows + row, index, place.groups, &weights, &ahead);
            multiply_strip(&place, &ahead);
        }
    }
    _tile_release();
}

DEFINE_MATMULS

void hx_amx_fill_quantized(hx_cpu_table *table) {
#define FILL_MANY_TOKENS(NAME, name, block_values)                                                 \
    table->matmul_many_tokens[HX_##NAME] = matmul_##name;
    HX_QUANTIZED_FORMATS(FILL_MANY_TOKENS)
}
