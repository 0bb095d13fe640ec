/* Streams a model's answer to a question. Usage: chat MODEL.gguf */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <hexpert/generate.h>

static const char REQUEST[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \"What is the capital of France?\"}]}";

static void check(hx_status status) {
    if (status != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        exit(1);
    }
}

static void answer(hx_generator *generator, const hx_prompt *prompt) {
    const double greedy = 0;
    const hx_request_args args = {
        .size = sizeof args, .prompt = prompt, .max_tokens = 64, .temperature = &greedy};
    hx_request *request;
    check(hx_request_submit(generator, &args, &request));

    hx_event event = {.size = sizeof event};
    while (event.kind != HX_EVENT_DONE) {
        check(hx_request_next(request, &event));
        if (event.kind == HX_EVENT_NONE) {
            hx_generator_step(generator);
        } else if (event.kind == HX_EVENT_TEXT) {
            fwrite(event.text, 1, event.length, event.piece == HX_PIECE_CONTENT ? stdout : stderr);
            fflush(stdout);
        }
    }
    putchar('\n');
    hx_request_destroy(request);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL.gguf\n", argv[0]);
        return 2;
    }
    hx_model *model;
    hx_chat *chat;
    hx_prompt *prompt;
    check(hx_model_open(argv[1], &model));
    check(hx_chat_create(model, NULL, &chat));
    check(hx_prompt_create(chat, REQUEST, strlen(REQUEST), &prompt));

    hx_queue *queue;
    check(hx_queue_create(&(hx_queue_args){.size = sizeof(hx_queue_args)}, &queue));
    const hx_engine_args engine = {.size = sizeof engine, .model = model, .queue = queue};
    const hx_generator_args args = {.size = sizeof args, .engine = &engine};
    hx_generator *generator;
    check(hx_generator_create(&args, &generator));

    answer(generator, prompt);

    hx_generator_destroy(generator);
    hx_queue_destroy(queue);
    hx_prompt_destroy(prompt);
    hx_chat_destroy(chat);
    hx_model_close(model);
    return 0;
}
