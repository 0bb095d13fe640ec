/* The code of the release's docs/c-api.md. */
#include <stdio.h>
#include <stdlib.h>

#include <hexpert/engine.h>

int main(void) {
#define CHECK(call) if ((call) != HX_OK) { fprintf(stderr, "%s\n", hx_last_error()); exit(1); }

hx_queue *queue; /* on the GPU if there is one, unless .device says otherwise */
CHECK(hx_queue_create(&(hx_queue_args){.size = sizeof(hx_queue_args)}, &queue));

struct draw { float probabilities[4], top_p; int32_t token; };
struct draw host = {{0.1F, 0.2F, 0.6F, 0.1F}, 0.5F, -1};
void *memory, *workspace;
CHECK(hx_alloc(queue, sizeof host, &memory));
CHECK(hx_copy(queue, memory, &host, sizeof host));

struct draw *device = memory;
const hx_sample_top_p_args draw = {
    .size = sizeof draw, .rows = 1, .vocabulary = 4,
    .probabilities = device->probabilities, .top_p = &device->top_p, .tokens = &device->token,
};
size_t bytes = 0;
hx_queue_measure(queue, &bytes);
CHECK(hx_sample_top_p(queue, &draw)); /* checks the arguments, and runs nothing */
hx_queue_measure(queue, NULL);
CHECK(hx_alloc(queue, bytes, &workspace));
CHECK(hx_queue_set_workspace(queue, workspace, bytes));

CHECK(hx_sample_top_p(queue, &draw));
CHECK(hx_copy(queue, &host, memory, sizeof host));
CHECK(hx_queue_wait(queue));
printf("drew token %d\n", host.token); /* 2, which alone passes the top_p of 0.5 */
hx_free(queue, workspace);
hx_free(queue, memory);

hx_model *model;
hx_engine *engine;
CHECK(hx_model_open("model.gguf", &model));
const hx_engine_args args = {.size = sizeof args, .model = model, .queue = queue, .sequences = 2};
CHECK(hx_engine_create(&args, &engine));

int32_t *prompt, next;
hx_feed feed = {.size = sizeof feed, .sequence = 0, .sampled = &next};
const hx_tokenize_args text = {.size = sizeof text, .text = "Once upon a time", .length = 16};
CHECK(hx_tokenize(model, &text, &prompt, &feed.count));
feed.tokens = prompt;
for (int i = 0; i < 16; i++) {
    CHECK(hx_engine_step(engine, &feed, 1));
    if (hx_token_is_end(model, next)) {
        break;
    }
    size_t length;
    const char *piece = hx_token_text(model, next, &length);
    fwrite(piece, 1, length, stdout);
    feed.tokens = &next;
    feed.count = 1;
}
free(prompt);

CHECK(hx_sequence_copy(engine, 1, 0, hx_sequence_length(engine, 0)));
int32_t best, drawn;
const hx_feed feeds[] = {
    {.size = sizeof(hx_feed), .sequence = 0, .tokens = &next, .count = 1, .sampled = &best},
    {.size = sizeof(hx_feed), .sequence = 1, .tokens = &next, .count = 1, .sampled = &drawn,
     .temperature = 1, .seed = 7},
};
CHECK(hx_engine_step(engine, feeds, 2));
printf("\nnext come tokens %d and %d\n", best, drawn);

hx_engine_destroy(engine);
hx_model_close(model);
hx_queue_destroy(queue);
}
