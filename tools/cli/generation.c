#include "cli/generation.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static float given_or(double given, float advised) {
    return given >= 0 ? (float)given : advised;
}

hx_status hx_sampling_feed(const hx_sampling *sampling, const hx_model *model, hx_feed *feed) {
    hx_sampling_info advised = {.size = sizeof advised};
    HX_TRY(hx_model_sampling(model, &advised));
    const float penalty = given_or(sampling->repetition_penalty, advised.repetition_penalty);
    feed->temperature = given_or(sampling->temperature, advised.temperature);
    feed->top_k = sampling->top_k >= 0 ? (int32_t)sampling->top_k : advised.top_k;
    feed->top_p = given_or(sampling->top_p, advised.top_p);
    feed->min_p = given_or(sampling->min_p, advised.min_p);
    feed->repetition_penalty = penalty == 1 ? 0 : penalty;
    /* The engine takes a top_p of 0 for none. Here it leaves only the best token. */
    feed->temperature = feed->top_p == 0 ? 0 : feed->temperature;
    return HX_OK;
}

hx_option hx_template_option(const char **path) {
    return (hx_option){"--template", .value = "FILE", .text = path,
                       .help = "a Jinja chat template to use in place of the model's"};
}

hx_status hx_open_chat(const hx_session *session, const char *path, hx_chat **chat) {
    char *text = NULL;
    size_t length = 0;
    if (path) {
        HX_TRY(hx_read_text_file(path, &text, &length));
    }
    const hx_status status = hx_chat_create(session->model, text, chat);
    free(text);
    return status;
}

void hx_print_generated(FILE *stream, const char *text, size_t length) {
    const bool is_terminal = isatty(fileno(stream));
    for (size_t i = 0; i < length; i++) {
        const unsigned char byte = (unsigned char)text[i];
        if (is_terminal && byte == 0xc2 && i + 1 < length && (unsigned char)text[i + 1] < 0xa0) {
            i++;
        } else if (!is_terminal || byte >= ' ' || byte == '\n' || byte == '\t') {
            fputc(byte, stream);
        }
    }
}

void hx_report_speed(const char *phase, int64_t tokens, double seconds) {
    if (tokens > 0) {
        fprintf(stderr, "%s: %" PRId64 " tokens in %.2f s, %.1f tokens/s\n", phase, tokens, seconds,
                (double)tokens / seconds);
    }
}
