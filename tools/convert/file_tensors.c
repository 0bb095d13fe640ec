/* Lists a blueprint's tensors from its architecture's table, with their places in a checkpoint. */
#include <stdlib.h>

#include "convert/family.h"

/* ---- Sources that several families have ----------------------------------------------------- */

/* Beside the usual names: Mixtral gives each expert its own tensors too. Granite stacks them, with
 * gate and up as two halves, and transformers 5 holds all of them that way in memory. */
static const char *const OTHER_ROUTERS[] = {"block_sparse_moe.gate.weight",
                                            "block_sparse_moe.router.layer.weight",
                                            "block_sparse_moe.router.weight"};
static const char *const MIXTRAL[] = {"block_sparse_moe.experts.#.w1.weight",
                                      "block_sparse_moe.experts.#.w3.weight",
                                      "block_sparse_moe.experts.#.w2.weight"};
static const char *const STACKED[][2] = {
    {"block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"},
    {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"},
    {"block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"},
};

static void add_other_sources(hx_file_tensor *tensor) {
    _Static_assert(2 + HX_COUNT_OF(STACKED) <= HX_MAX_SOURCES, "all fit");
    hx_source *next = &tensor->sources[1];
    for (size_t i = 0; tensor->id == HX_ROUTER && i < HX_COUNT_OF(OTHER_ROUTERS); i++) {
        next++->name = OTHER_ROUTERS[i];
    }
    if (tensor->id < HX_GATE_EXPS || tensor->id > HX_DOWN_EXPS) {
        return;
    }
    const int part = (int)tensor->id - HX_GATE_EXPS; /* gate, up or down */
    const int64_t *own = tensor->shape;
    const hx_source half = {
        .shape = {own[2], 2 * own[1], own[0]},
        .first = part * own[0] * own[1],
        .steps = {1, own[0], 2 * own[0] * own[1]},
    };
    next++->name = MIXTRAL[part];
    for (size_t i = 0; i < HX_COUNT_OF(STACKED); i++) {
        *next = part < 2 ? half : (hx_source){0};
        next++->name = STACKED[i][part / 2];
    }
}

bool hx_permutes_qk(const hx_hparams *h) {
    return h->architecture->pairing == HX_ROPE_INTERLEAVED && h->kv_rank == 0;
}

/* ---- The list ------------------------------------------------------------------------------- */

static hx_file_tensor describe(const hx_blueprint *model, const hx_hparams *h,
                               const hx_tensor_row *row, bool is_bias) {
    const hx_tensor_spec *spec = &hx_tensor_specs[row->id];
    const hx_name name = hx_row_name(row, h->layer);
    const hx_shape weight = hx_tensor_shape(h, row->id);
    const hx_shape shape = is_bias ? hx_bias_shape(weight) : weight;
    hx_file_tensor tensor = {
        .name = is_bias ? hx_bias_name(name.text) : name,
        .id = row->id,
        .is_bias = is_bias,
        .role = is_bias ? HX_ROLE_BIAS : spec->role,
        .layer = h->layer,
        .keeps_type = is_bias || spec->role >= HX_ROLE_ROUTER,
        .dims = shape.dims,
        .shape = {shape.extents[0].length, shape.extents[1].length, shape.extents[2].length},
        .sources = {{.name = row->source ? row->source : spec->source}},
    };
    if (!row->source) {
        add_other_sources(&tensor);
    }
    if ((row->id == HX_ATTN_Q || row->id == HX_ATTN_K) && hx_permutes_qk(h)) {
        *(is_bias ? &tensor.column_order : &tensor.row_order) =
            (hx_reordering){0, 2, h->head_size / 2, 1};
    }
    if (model->family->locate) {
        model->family->locate(model, h, &tensor);
    }
    return tensor;
}

static hx_file_tensor *list_layer(const hx_blueprint *model, hx_hparams *h, hx_file_tensor *next) {
    memcpy(h->has, model->h.has, sizeof h->has);
    h->has[HX_OUTPUT] = !model->is_tied;
    h->has[HX_ROPE_FREQS] = model->divisors.kind != HX_NO_DIVISORS;
    for (const hx_tensor_row *row = h->architecture->tensors; row->id; row++) {
        if (hx_row_applies(h, row)) {
            *next++ = describe(model, h, row, false);
            if (model->has_bias[row->id]) {
                *next++ = describe(model, h, row, true);
            }
        }
    }
    return next;
}

static hx_status list_all(const hx_blueprint *model, const hx_gguf *keys, hx_file_tensor **tensors,
                          int64_t *count) {
    hx_hparams h;
    HX_TRY(hx_read_hparams(keys, &h));
    *tensors = calloc((size_t)(h.blocks + 1) * 2 * HX_TENSOR_COUNT, sizeof **tensors);
    if (!*tensors) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of tensors");
    }
    hx_file_tensor *next = list_layer(model, &h, *tensors);
    for (int64_t layer = 0; layer < h.layers + hx_head_blocks(&h); layer++) {
        HX_TRY(hx_next_layer(&h));
        next = list_layer(model, &h, next);
    }
    *count = next - *tensors;
    return HX_OK;
}

hx_status hx_blueprint_tensors(const hx_blueprint *model, hx_file_tensor **tensors,
                               int64_t *count) {
    *tensors = NULL;
    *count = 0;
    hx_gguf_writer *writer = NULL;
    hx_gguf *keys = NULL;
    HX_TRY(hx_gguf_writer_create_in_memory(&writer));
    hx_blueprint_put_keys(model, writer);
    hx_status status = hx_gguf_writer_read_back(writer, &keys);
    status = status == HX_OK ? list_all(model, keys, tensors, count) : status;
    hx_gguf_close(keys);
    hx_gguf_writer_destroy(writer);
    return status;
}
