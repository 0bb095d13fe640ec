/* prompt_driver MODEL MOST_TOKENS REPLY, with a request on standard input.
 *
 * It makes a prompt and many replies, destroys the prompt, and prints each reply's pieces for the
 * text REPLY on a line. If the prompt is too long, it prints its count and the error. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "chat/prompt.h"
#include "model/vocabulary.h"

enum { MAX_INPUT_BYTES = 32 << 20, REPLIES = 128 };

static void check(hx_status status) {
    if (status != HX_OK) {
        fputs(hx_last_error(), stderr);
        exit(EXIT_FAILURE);
    }
}

static void print_pieces(hx_reply *reply, const int32_t *tokens, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        check(hx_reply_add(reply, tokens[i]));
    }
    check(hx_reply_cut_off(reply));
    const char *text = NULL;
    for (size_t length = 0; hx_reply_next(reply, &text, &length);) {
        fwrite(text, 1, length, stdout);
    }
    puts("");
}

/* Destroys the prompt. */
static void answer(const hx_model *model, hx_prompt *prompt, const char *text) {
    hx_reply *replies[REPLIES];
    for (int i = 0; i < REPLIES; i++) {
        const hx_reply_args args = {.size = sizeof args, .model = model, .prompt = prompt};
        check(hx_reply_create(&args, &replies[i]));
    }
    hx_prompt_destroy(prompt);
    const hx_tokenize_args args = {sizeof args, text, strlen(text), .no_bos = true};
    int32_t *tokens = NULL;
    int64_t count = 0;
    check(hx_tokenize_bounded(model, &args, (hx_text_bounds){.tokens = args.length}, &tokens,
                              &count));
    for (int i = 0; i < REPLIES; i++) {
        print_pieces(replies[i], tokens, count);
        hx_reply_destroy(replies[i]);
    }
    free(tokens);
}

int main(int argc, char **argv) {
    static char request[MAX_INPUT_BYTES];
    if (argc != 4) {
        return EXIT_FAILURE;
    }
    const size_t length = fread(request, 1, sizeof request, stdin);
    hx_model *model = NULL;
    hx_chat *chat = NULL;
    hx_prompt *prompt = NULL;
    int64_t count = 0;
    check(hx_model_open(argv[1], &model));
    check(hx_chat_create(model, NULL, &chat));
    const hx_prompt_bounds most = {.text.tokens = strtoull(argv[2], NULL, 10),
                                   .limits = hx_template_limits};
    const hx_status status =
        hx_prompt_create_bounded(chat, request, length, &most, &prompt, &count);
    if (status == HX_ERROR_FULL) {
        printf("%" PRId64 " %s\n", count, hx_last_error());
    } else {
        check(status);
        answer(model, prompt, argv[3]);
    }
    hx_chat_destroy(chat);
    hx_model_close(model);
    return EXIT_SUCCESS;
}
