/* Streams a model's answer to a question. Usage: chat MODEL.gguf */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <hexpert/engine.h>

enum { BATCH = 512, MAX_REPLY = 64 };

static const char REQUEST[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": \"What is the capital of France?\"}]}";

static void check(hx_status status) {
    if (status != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        exit(1);
    }
}

/* Appends tokens to sequence 0, a batch at a time, and gives the likeliest one to follow. */
static int32_t feed_tokens(hx_engine *engine, const int32_t *tokens, int64_t count) {
    int32_t next = -1;
    for (int64_t done = 0; done < count; done += BATCH) {
        const hx_feed feed = {
            .size = sizeof feed,
            .tokens = tokens + done,
            .count = count - done < BATCH ? count - done : BATCH,
            .sampled = &next,
        };
        check(hx_engine_step(engine, &feed, 1));
    }
    return next;
}

/* Prints what is ready of the answer, and tells whether it has ended. */
static bool print_pieces(hx_reply *reply) {
    const char *text;
    size_t length;
    hx_piece piece;
    while ((piece = hx_reply_next(reply, &text, &length)) != HX_PIECE_NONE) {
        if (piece == HX_PIECE_END) {
            return true;
        }
        if (piece == HX_PIECE_CONTENT || piece == HX_PIECE_REASONING) {
            fwrite(text, 1, length, piece == HX_PIECE_CONTENT ? stdout : stderr);
            fflush(stdout);
        }
    }
    return false;
}

static void answer(const hx_model *model, hx_engine *engine, const hx_prompt *prompt) {
    hx_prompt_info info = {.size = sizeof info};
    const hx_reply_args args = {.size = sizeof args, .model = model, .prompt = prompt};
    hx_reply *reply;
    check(hx_prompt_describe(prompt, &info));
    check(hx_reply_create(&args, &reply));

    int32_t token = feed_tokens(engine, info.tokens, info.count);
    for (int count = 1;; count++) {
        check(hx_reply_add(reply, token));
        if (count == MAX_REPLY) {
            check(hx_reply_cut_off(reply));
        }
        if (print_pieces(reply) || count == MAX_REPLY) {
            break;
        }
        token = feed_tokens(engine, &token, 1);
    }
    putchar('\n');
    hx_reply_destroy(reply);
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
    const hx_engine_args args = {
        .size = sizeof args, .model = model, .queue = queue, .batch = BATCH};
    hx_engine *engine;
    check(hx_engine_create(&args, &engine));

    answer(model, engine, prompt);

    hx_engine_destroy(engine);
    hx_queue_destroy(queue);
    hx_prompt_destroy(prompt);
    hx_chat_destroy(chat);
    hx_model_close(model);
    return 0;
}
