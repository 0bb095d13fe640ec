/* Uses every field of a feed. Junk follows each struct, where a later release's fields would be, so
 * a library that reads or writes past `size` shows. Usage: feeds MODEL.gguf */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <hexpert/engine.h>

enum { JUNK = 0xA5, JUNK_BYTES = 512 };

#define REQUIRE(condition)                                                                         \
    if (!(condition)) {                                                                            \
        fprintf(stderr, "%s is false: %s\n", #condition, hx_last_error());                         \
        exit(1);                                                                                   \
    }

static void *before_junk(const void *value, size_t size) {
    char *copy = malloc(size + JUNK_BYTES);
    REQUIRE(copy);
    memset(copy + size, JUNK, JUNK_BYTES);
    return memcpy(copy, value, size);
}

#define NEW(type, ...) (type *)before_junk(&(type){.size = sizeof(type), __VA_ARGS__}, sizeof(type))
#define KEEPS_JUNK(info) (*(unsigned char *)((info) + 1) == JUNK)

static hx_status count_row(void *rows, const float *logits) {
    ++*(int *)rows;
    return logits ? HX_OK : HX_ERROR_ARGUMENT;
}

int main(int argc, char **argv) {
    hx_model *model;
    hx_queue *queue;
    hx_engine *engine;
    REQUIRE(argc == 2 && hx_model_open(argv[1], &model) == HX_OK);
    REQUIRE(hx_queue_create(NEW(hx_queue_args, .threads = 1), &queue) == HX_OK);
    const hx_engine_args *args =
        NEW(hx_engine_args, .model = model, .queue = queue, .sequences = 3, .context = 128);
    REQUIRE(hx_engine_create(args, &engine) == HX_OK);

    hx_queue_info *device = NEW(hx_queue_info, .threads = 0);
    hx_model_info *shape = NEW(hx_model_info, .layers = 0);
    hx_sampling_info *advice = NEW(hx_sampling_info, .top_k = 0);
    hx_engine_info *plan = NEW(hx_engine_info, .context = 0);
    REQUIRE(hx_queue_describe(queue, device) == HX_OK && KEEPS_JUNK(device) && device->tier);
    REQUIRE(hx_model_describe(model, shape) == HX_OK && KEEPS_JUNK(shape) && shape->width == 32);
    REQUIRE(hx_model_sampling(model, advice) == HX_OK && KEEPS_JUNK(advice) && advice->top_p > 0);
    REQUIRE(hx_engine_plan(args, plan) == HX_OK && KEEPS_JUNK(plan) && plan->context == 128);
    REQUIRE(hx_engine_describe(engine, plan) == HX_OK && KEEPS_JUNK(plan) && plan->sequences == 3);

    int32_t *text, drawn[3];
    int64_t count;
    const hx_tokenize_args *words =
        NEW(hx_tokenize_args, .text = "P7:", .length = 3, .no_bos = true);
    REQUIRE(hx_tokenize(model, words, &text, &count) == HX_OK && count == 3);

    /* The model wants "P" next. A bias, and a penalty with a smaller bias, each make it "7". */
    int rows = 0;
    const hx_feed feeds[] = {
        {sizeof(hx_feed), 0, text, count, drawn, .temperature = 1, .top_k = 5, .top_p = 0.9F,
         .min_p = 0.1F, .seed = 1, .logit_rows = 2, .receive_logits = count_row, .receiver = &rows},
        {sizeof(hx_feed), 1, text, count, drawn + 1, .biases = &(hx_token_bias){text[1], 99},
         .bias_count = 1},
        {sizeof(hx_feed), 2, text, count, drawn + 2, .biases = &(hx_token_bias){text[1], 5},
         .bias_count = 1, .history = text, .history_length = 1, .repetition_penalty = 2,
         .presence_penalty = 10, .frequency_penalty = 10},
    };
    REQUIRE(hx_engine_step(engine, before_junk(feeds, sizeof feeds), 3) == HX_OK);
    for (int i = 0; i < 3; i++) {
        size_t length;
        const char *piece = hx_token_text(model, drawn[i], &length);
        fwrite(piece, 1, length, stdout);
    }
    printf(", %d rows of logits\n", rows);
    return 0;
}
