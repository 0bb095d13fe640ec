#include "convert/origins.h"

#include <inttypes.h>
#include <stdlib.h>

typedef enum part { WHOLE, FIRST_HALF, SECOND_HALF } part; /* of each expert's rows */

/* In a layer, names follow "model.layers.N.". With `after_expert`, each expert has a tensor of its
 * own, named with its number between the two strings. */
typedef struct spelling {
    hx_role role;
    const char *name;
    const char *after_expert;
    part part;
} spelling;

static const spelling spellings[] = {
    {HX_ROLE_EMBEDDING, .name = HX_STORED_EMBEDDING},
    {HX_ROLE_OUTPUT_NORM, .name = "model.norm.weight"},
    {HX_ROLE_OUTPUT, .name = HX_STORED_OUTPUT},
    {HX_ROLE_ATTENTION_NORM, .name = "input_layernorm.weight"},
    {HX_ROLE_Q, .name = "self_attn.q_proj.weight"},
    {HX_ROLE_K, .name = "self_attn.k_proj.weight"},
    {HX_ROLE_V, .name = "self_attn.v_proj.weight"},
    {HX_ROLE_Q_BIAS, .name = "self_attn.q_proj.bias"},
    {HX_ROLE_K_BIAS, .name = "self_attn.k_proj.bias"},
    {HX_ROLE_V_BIAS, .name = "self_attn.v_proj.bias"},
    {HX_ROLE_Q_NORM, .name = "self_attn.q_norm.weight"},
    {HX_ROLE_K_NORM, .name = "self_attn.k_norm.weight"},
    {HX_ROLE_ATTENTION_OUTPUT, .name = "self_attn.o_proj.weight"},
    {HX_ROLE_ATTENTION_OUTPUT_BIAS, .name = "self_attn.o_proj.bias"},
    {HX_ROLE_HIDDEN_NORM, .name = "post_attention_layernorm.weight"},
    {HX_ROLE_GATE, .name = "mlp.gate_proj.weight"},
    {HX_ROLE_UP, .name = "mlp.up_proj.weight"},
    {HX_ROLE_DOWN, .name = "mlp.down_proj.weight"},
    /* Qwen3 MoE */
    {HX_ROLE_ROUTER, .name = "mlp.gate.weight"},
    {HX_ROLE_GATE, "mlp.experts.", .after_expert = ".gate_proj.weight"},
    {HX_ROLE_UP, "mlp.experts.", .after_expert = ".up_proj.weight"},
    {HX_ROLE_DOWN, "mlp.experts.", .after_expert = ".down_proj.weight"},
    /* Mixtral */
    {HX_ROLE_ROUTER, .name = "block_sparse_moe.gate.weight"},
    {HX_ROLE_GATE, "block_sparse_moe.experts.", .after_expert = ".w1.weight"},
    {HX_ROLE_UP, "block_sparse_moe.experts.", .after_expert = ".w3.weight"},
    {HX_ROLE_DOWN, "block_sparse_moe.experts.", .after_expert = ".w2.weight"},
    /* Granite */
    {HX_ROLE_ROUTER, .name = "block_sparse_moe.router.layer.weight"},
    {HX_ROLE_GATE, "block_sparse_moe.input_linear.weight", .part = FIRST_HALF},
    {HX_ROLE_UP, "block_sparse_moe.input_linear.weight", .part = SECOND_HALF},
    {HX_ROLE_DOWN, .name = "block_sparse_moe.output_linear.weight"},
    /* All three, as transformers 5 holds them in memory */
    {HX_ROLE_GATE, "mlp.experts.gate_up_proj", .part = FIRST_HALF},
    {HX_ROLE_UP, "mlp.experts.gate_up_proj", .part = SECOND_HALF},
    {HX_ROLE_DOWN, .name = "mlp.experts.down_proj"},
    {HX_ROLE_ROUTER, .name = "block_sparse_moe.router.weight"},
    {HX_ROLE_GATE, "block_sparse_moe.experts.gate_up_proj", .part = FIRST_HALF},
    {HX_ROLE_UP, "block_sparse_moe.experts.gate_up_proj", .part = SECOND_HALF},
    {HX_ROLE_DOWN, .name = "block_sparse_moe.experts.down_proj"},
};

typedef struct words {
    char text[HX_STORED_NAME_CAPACITY + 32];
} words;

static words spell(const spelling *form, int64_t layer, int64_t expert) {
    words name;
    if (layer < 0) {
        snprintf(name.text, sizeof name.text, "%s", form->name);
    } else if (form->after_expert) {
        snprintf(name.text, sizeof name.text, "model.layers.%" PRId64 ".%s%" PRId64 "%s", layer,
                 form->name, expert, form->after_expert);
    } else {
        snprintf(name.text, sizeof name.text, "model.layers.%" PRId64 ".%s", layer, form->name);
    }
    return name;
}

static words spell_shape(int32_t dims, const int64_t *shape) {
    words list = {""};
    for (int32_t i = 0; i < dims; i++) {
        const size_t used = strlen(list.text);
        snprintf(list.text + used, sizeof list.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return list;
}

static hx_status check_stored(const hx_stored_tensor *stored, const spelling *form,
                              const hx_planned_tensor *tensor) {
    if (!stored->is_readable) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "tensor %s has type %s; convert the model's F32, F16 or BF16 weights",
                       stored->name, stored->type_name);
    }
    const int64_t full[] = {tensor->shape[2], tensor->shape[1] * (form->part == WHOLE ? 1 : 2),
                            tensor->shape[0]};
    const int32_t dims = form->after_expert ? 2 : tensor->dims;
    const int64_t *shape = full + HX_COUNT_OF(full) - dims;
    if (stored->dims != dims || memcmp(stored->shape, shape, (size_t)dims * sizeof *shape) != 0) {
        const words found = spell_shape(stored->dims, stored->shape);
        const words expected = spell_shape(dims, shape);
        return HX_FAIL(HX_ERROR_DATA, "tensor %s has shape [%s], but config.json implies [%s]",
                       stored->name, found.text, expected.text);
    }
    return HX_OK;
}

hx_status hx_find_origin(const hx_checkpoint *checkpoint, const hx_planned_tensor *tensor,
                         int64_t expert, hx_origin *origin) {
    words missing = {""};
    for (const spelling *form = spellings; form < spellings + HX_COUNT_OF(spellings); form++) {
        if (form->role != tensor->role || (form->after_expert && tensor->dims < 3)) {
            continue;
        }
        const words name = spell(form, tensor->layer, expert);
        origin->stored = hx_checkpoint_find(checkpoint, name.text);
        if (origin->stored) {
            const int64_t before = form->part == WHOLE ? expert : 2 * expert + form->part - 1;
            origin->first_row = form->after_expert ? 0 : before * tensor->shape[1];
            return check_stored(origin->stored, form, tensor);
        }
        missing = missing.text[0] ? missing : name;
    }
    if (tensor->dims == 3) {
        return HX_FAIL(HX_ERROR_DATA, "the checkpoint has nothing for expert %" PRId64 " of %s",
                       expert, tensor->name);
    }
    return HX_FAIL(HX_ERROR_DATA, "the checkpoint lacks tensor %s", missing.text);
}

static hx_status mark_used(const hx_checkpoint *checkpoint, const hx_planned_tensor *tensors,
                           int64_t count, bool *is_used) {
    for (const hx_planned_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        const int64_t experts = tensor->role == HX_ROLE_ROPE_DIVISORS ? 0 : tensor->shape[2];
        for (int64_t expert = 0; expert < experts; expert++) {
            hx_origin origin;
            HX_TRY(hx_find_origin(checkpoint, tensor, expert, &origin));
            is_used[origin.stored - checkpoint->tensors] = true;
        }
    }
    return HX_OK;
}

static hx_status refuse_unused(const hx_checkpoint *checkpoint, const bool *is_used) {
    for (int64_t i = 0; i < checkpoint->tensor_count; i++) {
        const char *name = checkpoint->tensors[i].name;
        /* Older checkpoints hold RoPE's frequencies, which follow from the configuration. */
        if (!is_used[i] && !strstr(name, "rotary_emb.inv_freq")) {
            return HX_FAIL(HX_ERROR_UNSUPPORTED,
                           "tensor %s has no place in the model that config.json describes", name);
        }
    }
    return HX_OK;
}

hx_status hx_check_origins(const hx_checkpoint *checkpoint, const hx_blueprint *model) {
    hx_planned_tensor *tensors = NULL;
    int64_t count = 0;
    HX_TRY(hx_blueprint_tensors(model, &tensors, &count));
    bool *is_used = calloc((size_t)checkpoint->tensor_count + 1, sizeof *is_used);
    hx_status status = is_used ? mark_used(checkpoint, tensors, count, is_used)
                               : HX_FAIL(HX_ERROR_MEMORY, "out of memory for the list of tensors");
    status = status == HX_OK ? refuse_unused(checkpoint, is_used) : status;
    free(is_used);
    free(tensors);
    return status;
}
