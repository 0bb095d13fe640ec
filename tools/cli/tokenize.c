#include <stdio.h>
#include <stdlib.h>

#include "cli/cli.h"
#include "gguf/gguf.h"
#include "hub/resolve.h"
#include "text/tokenizer.h"

static hx_status load_tokenizer(const char *model, hx_tokenizer **tokenizer) {
    char *path = NULL;
    hx_gguf *file = NULL;
    HX_TRY(hx_resolve_vocabulary(model, &path));
    hx_status status = hx_gguf_open_metadata(path, &file);
    free(path);
    HX_TRY(status);
    status = hx_tokenizer_load(file, tokenizer);
    hx_gguf_close(file);
    return status == HX_OK ? HX_OK : HX_FAIL(status, "%s: %s", model, hx_last_error());
}

static hx_status print_tokens(const char *model, const char *text, size_t length, unsigned flags) {
    hx_tokenizer *tokenizer = NULL;
    hx_token_list tokens = {0};
    HX_TRY(load_tokenizer(model, &tokenizer));
    const hx_status status = hx_tokenizer_encode(tokenizer, text, length, flags, &tokens);
    if (status == HX_OK) {
        putchar('[');
        for (size_t i = 0; i < tokens.count; i++) {
            printf("%s%d", i > 0 ? ", " : "", tokens.ids[i]);
        }
        puts("]");
    }
    free(tokens.ids);
    hx_tokenizer_free(tokenizer);
    return status;
}

static hx_status run(const hx_call *call) {
    const char *model = NULL;
    const char *prompt = NULL;
    const char *path = NULL;
    bool no_bos = false;
    bool no_control = false;
    const hx_option options[] = {
        {"MODEL", .text = &model, .required = true,
         .help = "A GGUF file, a Hugging Face folder, or owner/name[:quant]"},
        {"--prompt", 'p', "TEXT", "The text", .text = &prompt},
        {"--file", 'f', "FILE", "A file that holds the text; - is stdin", .text = &path},
        {"--no-bos", .flag = &no_bos, .help = "Leave out the beginning-of-sequence token"},
        {"--no-control", .flag = &no_control,
         .help = "Read the spelling of a control token, such as <|im_end|>, as plain text"},
        {0},
    };
    hx_parse_options(call, options, NULL);
    if (!prompt == !path) {
        hx_usage_error(call, "give either -p TEXT or -f FILE");
    }
    const unsigned flags = (no_bos ? 0 : HX_ENCODE_BOS) | (no_control ? 0 : HX_ENCODE_CONTROL);
    if (prompt) {
        return print_tokens(model, prompt, strlen(prompt), flags);
    }
    char *text = NULL;
    size_t length = 0;
    HX_TRY(hx_read_text_file(path, &text, &length));
    const hx_status status = print_tokens(model, text, length, flags);
    free(text);
    return status;
}

const hx_command hx_tokenize_command = {
    .name = "tokenize",
    .summary = "Print a text's token ids as a JSON array",
    .example = "hexpert tokenize HuggingFaceTB/SmolLM2-135M-Instruct -f prompt.txt",
    .run = run,
};
