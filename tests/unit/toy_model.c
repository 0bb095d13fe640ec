#include "toy_model.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "gguf/writer.h"
#include "kernel/random.h"

enum { LAYERS = TOY_LAYERS, EXPERTS = TOY_EXPERTS };
enum { HIDDEN = 32, HEADS = 2, HEAD = 32, INTERMEDIATE = 16 };

typedef struct toy_tensor {
    const char *name;
    int32_t dims;
    int64_t shape[3];
} toy_tensor;

static const toy_tensor ENDS[] = {
    {"token_embd", 2, {HIDDEN, TOY_VOCABULARY, 1}},
    {"output_norm", 1, {HIDDEN, 1, 1}},
};
static const toy_tensor LAYER[] = {
    {"attn_norm", 1, {HIDDEN, 1, 1}},
    {"attn_q", 2, {HIDDEN, HEADS *HEAD, 1}},
    {"attn_k", 2, {HIDDEN, HEAD, 1}},
    {"attn_v", 2, {HIDDEN, HEAD, 1}},
    {"attn_q_norm", 1, {HEAD, 1, 1}},
    {"attn_k_norm", 1, {HEAD, 1, 1}},
    {"attn_output", 2, {HEADS * HEAD, HIDDEN, 1}},
    {"ffn_norm", 1, {HIDDEN, 1, 1}},
    {"ffn_gate_inp", 2, {HIDDEN, EXPERTS, 1}},
    {"ffn_gate_exps", 3, {HIDDEN, INTERMEDIATE, EXPERTS}},
    {"ffn_up_exps", 3, {HIDDEN, INTERMEDIATE, EXPERTS}},
    {"ffn_down_exps", 3, {INTERMEDIATE, HIDDEN, EXPERTS}},
};
static const size_t TENSORS = HX_COUNT_OF(ENDS) + LAYERS * HX_COUNT_OF(LAYER);

static const toy_tensor *tensor_at(size_t index, char name[HX_GGUF_NAME_CAPACITY]) {
    if (index < HX_COUNT_OF(ENDS)) {
        snprintf(name, HX_GGUF_NAME_CAPACITY, "%s.weight", ENDS[index].name);
        return &ENDS[index];
    }
    index -= HX_COUNT_OF(ENDS);
    const toy_tensor *tensor = &LAYER[index % HX_COUNT_OF(LAYER)];
    snprintf(name, HX_GGUF_NAME_CAPACITY, "blk.%zu.%s.weight", index / HX_COUNT_OF(LAYER),
             tensor->name);
    return tensor;
}

static void write_keys(hx_gguf_writer *writer) {
    hx_gguf_put_string(writer, "general.architecture", "qwen3moe");
    hx_gguf_put_u32(writer, "qwen3moe.block_count", LAYERS);
    hx_gguf_put_u32(writer, "qwen3moe.context_length", TOY_CONTEXT);
    hx_gguf_put_u32(writer, "qwen3moe.embedding_length", HIDDEN);
    hx_gguf_put_u32(writer, "qwen3moe.attention.head_count", HEADS);
    hx_gguf_put_u32(writer, "qwen3moe.attention.head_count_kv", 1);
    hx_gguf_put_u32(writer, "qwen3moe.attention.key_length", HEAD);
    hx_gguf_put_f32(writer, "qwen3moe.attention.layer_norm_rms_epsilon", 1e-6F);
    hx_gguf_put_u32(writer, "qwen3moe.expert_count", EXPERTS);
    hx_gguf_put_u32(writer, "qwen3moe.expert_used_count", 2);
    hx_gguf_put_u32(writer, "qwen3moe.expert_feed_forward_length", INTERMEDIATE);
}

static void write_tensors(hx_gguf_writer *writer) {
    char name[HX_GGUF_NAME_CAPACITY];
    for (size_t i = 0; i < TENSORS; i++) {
        const toy_tensor *tensor = tensor_at(i, name);
        hx_gguf_declare_tensor(writer, name, HX_F32, tensor->dims, tensor->shape);
    }
    assert_int_equal(hx_gguf_writer_begin_data(writer), HX_OK);
    for (size_t i = 0; i < TENSORS; i++) {
        const toy_tensor *tensor = tensor_at(i, name);
        const int64_t count = tensor->shape[0] * tensor->shape[1] * tensor->shape[2];
        float values[HIDDEN * HEADS * HEAD];
        for (uint32_t j = 0; j < count; j++) {
            values[j] = (float)(hx_random_uniform(i, j) - 0.5 + (tensor->dims == 1));
        }
        assert_int_equal(hx_gguf_write_data(writer, (int64_t)i, 0, values, count * 4), HX_OK);
    }
}

int toy_model_set_up(void **state) {
    char path[] = "/tmp/hexpert-toy-XXXXXX";
    close(mkstemp(path));
    hx_gguf_writer *writer = NULL;
    assert_int_equal(hx_gguf_writer_create(path, &writer), HX_OK);
    write_keys(writer);
    write_tensors(writer);
    assert_int_equal(hx_gguf_writer_finish(writer), HX_OK);
    hx_gguf_writer_destroy(writer);

    hx_model *model = NULL;
    const hx_status status = hx_model_open(path, &model);
    unlink(path);
    *state = model;
    return (int)status;
}

int toy_model_tear_down(void **state) {
    hx_model_close(*state);
    return 0;
}

hx_engine *toy_engine(hx_engine_args args) {
    hx_engine *engine = NULL;
    args.size = sizeof args;
    assert_int_equal(hx_engine_create(&args, &engine), HX_OK);
    return engine;
}

toy_text *toy_text_new(uint64_t seed) {
    toy_text *text = calloc(1, sizeof *text);
    for (uint32_t i = 0; text && i < TOY_MAX_TOKENS; i++) {
        text->tokens[i] = (int32_t)(hx_random_uniform(hx_random_mix(1, seed), i) * TOY_VOCABULARY);
    }
    return text;
}

static hx_status keep_row(void *receiver, const float *logits) {
    toy_text *text = receiver;
    memcpy(text->logits[text->rows++], logits, sizeof text->logits[0]);
    return HX_OK;
}

hx_feed toy_feed(const hx_engine *engine, int64_t sequence, toy_text *text, int64_t count) {
    return (hx_feed){
        .size = sizeof(hx_feed),
        .sequence = sequence,
        .tokens = text->tokens + hx_sequence_length(engine, sequence),
        .count = count,
        .logit_rows = count,
        .receive_logits = keep_row,
        .receiver = text,
    };
}

void toy_assert_same_logits(const toy_text *a, const toy_text *b) {
    assert_true(a->rows > 0);
    assert_int_equal(a->rows, b->rows);
    for (int64_t row = 0; row < a->rows; row++) {
        assert_true(isfinite(a->logits[row][0]));
        assert_memory_equal(a->logits[row], b->logits[row], sizeof a->logits[row]);
    }
}
