/* The tensors of the blocks that several families have. */
#include "convert/family.h"

hx_attention_rows hx_usual_attention_rows(const hx_blueprint *model) {
    const int64_t keys = model->kv_heads * model->head_size;
    return (hx_attention_rows){model->head_size, model->heads * model->head_size, keys, keys};
}

typedef struct projection {
    hx_role role;
    const char *name, *source;
    const char *bias_name, *bias_source;
} projection;

#define PROJECTION(role, name, source)                                                             \
    {                                                                                              \
        role, name ".weight", "self_attn." source ".weight", name ".bias",                         \
            "self_attn." source ".bias"                                                            \
    }

static void plan_projection(hx_planner *p, projection part, int64_t rows, hx_reordering order) {
    if (rows > 0) {
        hx_plan(p, part.role, part.name, part.source, p->model->width, rows, 0)->row_order = order;
    }
    if (rows > 0 && p->model->has_qkv_bias) {
        hx_plan(p, HX_ROLE_BIAS, part.bias_name, part.bias_source, rows, 0, 0)->column_order =
            order;
    }
}

void hx_plan_attention(hx_planner *p, hx_attention_rows rows) {
    const hx_blueprint *m = p->model;
    /* transformers turns value i of a head with value i + size / 2; GGUF's llama, neighbours. */
    const hx_reordering pairs = {0, m->interleaves_pairs ? 2 : 0, rows.head_size / 2, 1};
    plan_projection(p, (projection)PROJECTION(HX_ROLE_MATRIX, "attn_q", "q_proj"), rows.q, pairs);
    plan_projection(p, (projection)PROJECTION(HX_ROLE_K, "attn_k", "k_proj"), rows.k, pairs);
    plan_projection(p, (projection)PROJECTION(HX_ROLE_V, "attn_v", "v_proj"), rows.v,
                    (hx_reordering){0});
    if (m->has_qk_norm) {
        hx_plan_norm(p, "attn_q_norm.weight", "self_attn.q_norm.weight", rows.head_size);
    }
    if (m->has_qk_norm && rows.k > 0) {
        hx_plan_norm(p, "attn_k_norm.weight", "self_attn.k_norm.weight", rows.head_size);
    }
    hx_plan(p, HX_ROLE_ATTENTION_OUTPUT, "attn_output.weight", "self_attn.o_proj.weight",
            m->heads * rows.head_size, m->width, 0);
    if (m->has_output_bias) {
        hx_plan(p, HX_ROLE_BIAS, "attn_output.bias", "self_attn.o_proj.bias", m->width, 0, 0);
    }
}

void hx_plan_feed_forward(hx_planner *p, int64_t hidden) {
    const int64_t width = p->model->width;
    hx_plan(p, HX_ROLE_MATRIX, "ffn_gate.weight", "mlp.gate_proj.weight", width, hidden, 0);
    hx_plan(p, HX_ROLE_MATRIX, "ffn_up.weight", "mlp.up_proj.weight", width, hidden, 0);
    hx_plan(p, HX_ROLE_DOWN, "ffn_down.weight", "mlp.down_proj.weight", hidden, width, 0);
}

void hx_plan_shared_expert(hx_planner *p, const char *const sources[3]) {
    const int64_t width = p->model->width;
    const int64_t hidden = p->model->shared_width;
    hx_plan(p, HX_ROLE_MATRIX, "ffn_gate_shexp.weight", sources[0], width, hidden, 0);
    hx_plan(p, HX_ROLE_MATRIX, "ffn_up_shexp.weight", sources[1], width, hidden, 0);
    hx_plan(p, HX_ROLE_DOWN, "ffn_down_shexp.weight", sources[2], hidden, width, 0);
}

/* Qwen and DeepSeek, then Mixtral, give each expert its own tensors. Granite stacks them, with gate
 * and up as two halves, and transformers 5 holds all of them that way in memory. */
static const char *const ROUTERS[] = {"mlp.gate.weight", "block_sparse_moe.gate.weight",
                                      "block_sparse_moe.router.layer.weight",
                                      "block_sparse_moe.router.weight"};
static const char *const SEPARATE[][3] = {
    {"mlp.experts.#.gate_proj.weight", "mlp.experts.#.up_proj.weight",
     "mlp.experts.#.down_proj.weight"},
    {"block_sparse_moe.experts.#.w1.weight", "block_sparse_moe.experts.#.w3.weight",
     "block_sparse_moe.experts.#.w2.weight"},
};
static const char *const STACKED[][2] = {
    {"block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"},
    {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"},
    {"block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"},
};

/* `part` is 0 for gate, 1 for up and 2 for down. */
static void list_expert_sources(hx_planned_tensor *tensor, int part) {
    _Static_assert(HX_COUNT_OF(SEPARATE) + HX_COUNT_OF(STACKED) <= HX_MAX_SOURCES, "all fit");
    const int64_t *own = tensor->shape;
    const hx_source half = {
        .shape = {own[2], 2 * own[1], own[0]},
        .first = part * own[0] * own[1],
        .steps = {1, own[0], 2 * own[0] * own[1]},
    };
    hx_source *next = tensor->sources;
    for (size_t i = 0; i < HX_COUNT_OF(SEPARATE); i++) {
        next++->name = SEPARATE[i][part];
    }
    for (size_t i = 0; i < HX_COUNT_OF(STACKED); i++) {
        *next = part < 2 ? half : (hx_source){0};
        next++->name = STACKED[i][part / 2];
    }
}

void hx_plan_experts(hx_planner *p) {
    const hx_blueprint *m = p->model;
    const int64_t hidden = m->expert_width ? m->expert_width : m->hidden_width;
    hx_planned_tensor *router =
        hx_plan(p, HX_ROLE_ROUTER, "ffn_gate_inp.weight", NULL, m->width, m->experts, 0);
    for (size_t i = 0; i < HX_COUNT_OF(ROUTERS); i++) {
        router->sources[i].name = ROUTERS[i];
    }
    list_expert_sources(
        hx_plan(p, HX_ROLE_MATRIX, "ffn_gate_exps.weight", NULL, m->width, hidden, m->experts), 0);
    list_expert_sources(
        hx_plan(p, HX_ROLE_MATRIX, "ffn_up_exps.weight", NULL, m->width, hidden, m->experts), 1);
    list_expert_sources(
        hx_plan(p, HX_ROLE_DOWN, "ffn_down_exps.weight", NULL, hidden, m->width, m->experts), 2);
}
