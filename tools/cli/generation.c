#include "cli/generation.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static const double *if_given(const double *setting) {
    return *setting >= 0 ? setting : NULL;
}

hx_request_args hx_sampling_request(const hx_sampling *sampling) {
    return (hx_request_args){
        .size = sizeof(hx_request_args),
        .temperature = if_given(&sampling->temperature),
        .top_k = sampling->top_k >= 0 ? &sampling->top_k : NULL,
        .top_p = if_given(&sampling->top_p),
        .min_p = if_given(&sampling->min_p),
        .repetition_penalty = if_given(&sampling->repetition_penalty),
        .presence_penalty = sampling->presence_penalty,
        .frequency_penalty = sampling->frequency_penalty,
    };
}

hx_option hx_template_option(const char **path) {
    return (hx_option){"--template", .value = "FILE", .text = path,
                       .help = "a Jinja chat template to use in place of the model's"};
}

hx_option hx_schema_option(const char **path) {
    return (hx_option){"--schema", .value = "FILE", .text = path,
                       .help = "a JSON Schema that the reply must satisfy"};
}

hx_status hx_open_chat(const hx_session *session, const char *path, hx_chat **chat) {
    char *text = NULL;
    HX_TRY(hx_read_source_file(path, &text));
    const hx_status status = hx_chat_create(session->model, text, chat);
    free(text);
    return status;
}

/* ---- Printing a reply ----------------------------------------------------------------------- */

typedef struct printing {
    FILE *record;
    bool is_reasoning;
    int64_t tokens;
    double first_token;
    hx_event event;
} printing;

static hx_request *_Atomic being_printed;

void hx_interrupt_reply(int signal_number) {
    (void)signal_number;
    hx_request_cancel(being_printed);
}

/* On a terminal it leaves out control codes, with which a model could rewrite the screen. */
static void print_generated(FILE *stream, const char *text, size_t length) {
    const bool is_terminal = isatty(fileno(stream));
    for (size_t i = 0; i < length; i++) {
        const unsigned char byte = (unsigned char)text[i];
        if (is_terminal && byte == 0xc2 && i + 1 < length && (unsigned char)text[i + 1] < 0xa0) {
            i++;
        } else if (!is_terminal || (byte >= ' ' && byte != 0x7f) || byte == '\n' || byte == '\t') {
            fputc(byte, stream);
        }
    }
}

static void dim_stderr(bool dim) {
    fputs(!isatty(STDERR_FILENO) ? "" : dim ? "\033[2m" : "\033[0m", stderr);
}

/* Reasoning goes to stderr, so that a pipe gets only the answer. */
static void show_reasoning(printing *p, bool is_reasoning) {
    if (is_reasoning != p->is_reasoning) {
        dim_stderr(is_reasoning);
        fputs(is_reasoning ? "" : "\n\n", stderr);
    }
    p->is_reasoning = is_reasoning;
}

static hx_status print_text(printing *p) {
    const hx_event *event = &p->event;
    show_reasoning(p, event->piece == HX_PIECE_REASONING);
    print_generated(p->is_reasoning ? stderr : stdout, event->text, event->length);
    if (p->record && !p->is_reasoning) {
        fwrite(event->text, 1, event->length, p->record);
    }
    return hx_flush_output();
}

static hx_status print_events(printing *p, hx_generator *generator, hx_request *request) {
    while (p->event.kind != HX_EVENT_DONE) {
        HX_TRY(hx_request_next(request, &p->event));
        if (p->event.kind == HX_EVENT_NONE) {
            hx_generator_step(generator);
        } else if (p->event.kind == HX_EVENT_TEXT) {
            HX_TRY(print_text(p));
        } else if (p->event.kind == HX_EVENT_TOKEN && p->tokens++ == 0) {
            p->first_token = hx_seconds();
        }
    }
    return HX_OK;
}

hx_status hx_print_reply(const hx_session *session, hx_request_args args, int64_t prompt_tokens,
                         int64_t room, FILE *record, hx_reply_speed *speed) {
    const bool is_cramped = args.max_tokens > room;
    args.max_tokens = hx_min(args.max_tokens, hx_max(room, 1));
    printing p = {record, .event.size = sizeof p.event};
    hx_request *request = NULL;
    const double start = hx_seconds();
    HX_TRY(hx_request_submit(session->generator, &args, &request));
    being_printed = request;
    const hx_status status = print_events(&p, session->generator, request);
    const double end = hx_seconds();
    being_printed = NULL;
    hx_request_destroy(request);
    show_reasoning(&p, false);
    HX_TRY(status);
    putchar('\n');
    HX_TRY(hx_flush_output());

    if (p.event.finish == HX_FINISH_LENGTH && is_cramped) {
        fputs("stopped because the context is full; a larger --ctx goes further\n", stderr);
    } else if (p.event.finish == HX_FINISH_LENGTH && args.schema) {
        fputs("the JSON may be incomplete; a larger --tokens goes further\n", stderr);
    }
    *speed = (hx_reply_speed){.length = prompt_tokens + p.tokens,
                              .drafted_tokens = p.event.drafted_tokens,
                              .accepted_tokens = p.event.accepted_tokens};
    if (p.tokens > 0 || p.event.finish != HX_FINISH_CANCELLED) {
        speed->prefill = (hx_phase){prompt_tokens - p.event.cached_tokens,
                                    (p.tokens > 0 ? p.first_token : end) - start};
        speed->decode = (hx_phase){p.tokens - 1, end - p.first_token};
    }
    return HX_OK;
}

/* ---- Speeds --------------------------------------------------------------------------------- */

static void report_phase(const char *name, hx_phase phase) {
    if (phase.tokens > 0) {
        fprintf(stderr, "%s: %" PRId64 " tokens in %.2f s, %.1f tokens/s\n", name, phase.tokens,
                phase.seconds, (double)phase.tokens / phase.seconds);
    }
}

void hx_report_speed(const hx_reply_speed *speed) {
    report_phase("prefill", speed->prefill);
    report_phase("decode", speed->decode);
    if (speed->drafted_tokens > 0) {
        fprintf(stderr, "drafts: %" PRId64 " of %" PRId64 " accepted\n", speed->accepted_tokens,
                speed->drafted_tokens);
    }
}

static void report_rate(const char *name, hx_phase phase) {
    if (phase.tokens > 0) {
        fprintf(stderr, "%s %.1f tokens/s, ", name, (double)phase.tokens / phase.seconds);
    }
}

void hx_report_speed_briefly(const hx_reply_speed *speed, int64_t context) {
    dim_stderr(true);
    report_rate("prefill", speed->prefill);
    report_rate("decode", speed->decode);
    if (speed->drafted_tokens > 0) {
        fprintf(stderr, "drafts %" PRId64 "%% accepted, ",
                100 * speed->accepted_tokens / speed->drafted_tokens);
    }
    fprintf(stderr, "context %" PRId64 " of %" PRId64, speed->length, context);
    dim_stderr(false);
    fputc('\n', stderr);
}
