/* `hexpert run`: a chat in the terminal, or one answer. */
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/chat_commands.h"
#include "cli/flag_names.h"
#include "cli/generation.h"
#include "cli/line_editor.h"

typedef struct conversation {
    hx_session session;
    hx_sampling sampling;
    const char *question;
    const char *prompt;
    const char *prompt_file;
    const char *template_file;
    const char *schema_file;
    char *schema;
    int effort;
    int64_t limit;
    int64_t seed;

    hx_chat *chat;
    hx_transcript transcript;
    hx_reply_speed speed; /* of the last reply */
} conversation;

typedef struct turn {
    hx_prompt *prompt;
    hx_prompt_info info;
    int64_t forgotten; /* the oldest messages, which the prompt leaves out */
    hx_message content;
} turn;

static void parse(conversation *c, const hx_call *call) {
    static const char *const EFFORTS[] = {NULL, "none", "low", "medium", "high"};
    const hx_option options[] = {
        hx_model_option(&c->session, true),
        {"QUESTION", .help = "answer this, followed by any piped input, and exit",
         .text = &c->question},
        {"--prompt", 'p', "TEXT", "the same, but without reading stdin", .text = &c->prompt},
        {"--file", 'f', "FILE", "the same from a file, after any text; - is stdin",
         .text = &c->prompt_file},
        {"--system", 's', "TEXT", "the system message", .text = &c->transcript.system},
        hx_template_option(&c->template_file),
        hx_schema_option(&c->schema_file),
        {"--reasoning", .value = "auto|none|low|medium|high", .choice = &c->effort,
         .help = "how hard the model thinks first, if its template has that setting"},
        {"--tokens", 'n', "N", "the most tokens in a reply (default: until the context is full)",
         .integer = &c->limit, .min = 1, .max = 1 << 24},
        HX_SAMPLING_OPTIONS(c->sampling),
        HX_DRAFT_OPTIONS(c->session.drafts, "auto"),
        HX_PENALTY_OPTION(c->sampling),
        {"--seed", .value = "N", .integer = &c->seed, .min = -1, .max = 0x1p63,
         .help = "the same seed gives the same replies (default -1, for a random one)"},
        {0},
    };
    hx_session_parse(&c->session, call, options);
    if (c->question && c->prompt) {
        hx_usage_error(call,
                       "`%.80s` is one argument too many beside -p; quote text that has spaces",
                       c->question);
    }
    c->transcript.effort = EFFORTS[c->effort];
}

/* ---- One turn ------------------------------------------------------------------------------- */

/* Once the conversation leaves the reply little room, its older half is forgotten. Forgetting so
 * much at once lets the turns after it use the cache again. */
static hx_status make_prompt(conversation *c, turn *t) {
    const int64_t context = c->session.plan.context;
    for (;;) {
        t->info.size = sizeof t->info;
        HX_TRY(hx_transcript_prompt(&c->transcript, t->forgotten, c->chat, &t->prompt));
        HX_TRY(hx_prompt_describe(t->prompt, &t->info));
        const int64_t exchanges = (c->transcript.count - t->forgotten) / 2;
        if (exchanges == 0 || t->info.count + hx_min(c->limit, context / 4) <= context) {
            break;
        }
        t->forgotten += 2 * hx_ceil_div(exchanges, 2);
        hx_prompt_destroy(t->prompt);
        t->prompt = NULL;
    }
    if (t->info.count >= context) {
        return HX_FAIL(HX_ERROR_FULL,
                       "the message takes %" PRId64 " tokens, and the context of %" PRId64
                       " must hold the reply too; use a larger --ctx",
                       t->info.count, context);
    }
    if (t->forgotten > 0) {
        fputs("the context is nearly full, so the oldest messages are left out\n", stderr);
    }
    return HX_OK;
}

static hx_status generate(conversation *c, turn *t) {
    HX_TRY(make_prompt(c, t));
    hx_request_args args = hx_sampling_request(&c->sampling);
    args.schema = c->schema;
    args.prompt = t->prompt;
    args.max_tokens = c->limit;
    args.seed = c->seed >= 0 ? (const uint64_t *)&c->seed : NULL;
    FILE *record = open_memstream(&t->content.text, &t->content.length);
    if (!record) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a reply");
    }
    const hx_status status =
        hx_print_reply(&c->session, args, t->info.count, c->session.plan.context - t->info.count,
                       record, &c->speed);
    fclose(record);
    return status;
}

/* Takes the message over. After a failure, the transcript is as it was before. */
static hx_status answer(conversation *c, hx_message message) {
    HX_TRY(hx_transcript_add(&c->transcript, message));
    turn t = {0};
    hx_status status = generate(c, &t);
    if (status == HX_OK) {
        hx_transcript_remove(&c->transcript, 0, t.forgotten);
        status = hx_transcript_add(&c->transcript, t.content);
    } else {
        free(t.content.text);
        hx_transcript_remove(&c->transcript, c->transcript.count - 1, c->transcript.count);
    }
    hx_prompt_destroy(t.prompt);
    return status;
}

/* ---- The chat ------------------------------------------------------------------------------- */

static hx_status converse(conversation *c, hx_line_editor *editor) {
    HX_TRY(hx_line_editor_open(editor));
    sigaction(SIGINT, &(struct sigaction){.sa_handler = hx_interrupt_reply, .sa_flags = SA_RESTART},
              NULL);
    fputs("Ctrl-C stops a reply, /bye ends the chat, and /help tells more.\n", stderr);
    hx_chat_state state = {.transcript = &c->transcript};
    for (hx_message message; !state.ended && (message = hx_line_editor_read(editor)).text;) {
        if (message.length == 0 || hx_obey_chat_command(&state, message.text)) {
            free(message.text);
        } else if (answer(c, message) == HX_OK) {
            hx_report_speed_briefly(&c->speed, c->session.plan.context);
        } else {
            fprintf(stderr, "hexpert: %s\n", hx_error_with_flags());
        }
    }
    free(state.system);
    return HX_OK;
}

/* ---- One answer ----------------------------------------------------------------------------- */

static hx_status answer_once(conversation *c, hx_message message) {
    HX_TRY(answer(c, message));
    hx_report_speed(&c->speed);
    return HX_OK;
}

/* A script that passes a question may have left a pipe open that it never writes to. */
static void explain_silent_stdin(void) {
    enum { PATIENCE_MILLISECONDS = 2000 };
    if (poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, PATIENCE_MILLISECONDS) == 0) {
        fputs("waiting for the input on stdin; -p TEXT reads none\n", stderr);
    }
}

/* Leaves the text NULL if the user is to be asked. */
static hx_status read_only_message(const conversation *c, hx_message *message) {
    const bool is_piped = !c->prompt_file && !c->prompt && !isatty(STDIN_FILENO);
    const char *path = is_piped ? "-" : c->prompt_file;
    const char *text = c->prompt ? c->prompt : c->question;
    hx_message file = {0};
    if (!path && !text) {
        return HX_OK;
    }
    if (is_piped && text) {
        explain_silent_stdin();
    }
    HX_TRY(path ? hx_read_text_file(path, &file.text, &file.length) : HX_OK);
    FILE *out = open_memstream(&message->text, &message->length);
    if (out) {
        fprintf(out, "%s%s", text ? text : "",
                text && (c->prompt_file || file.length) ? "\n\n" : "");
        fwrite(path ? file.text : "", 1, file.length, out);
    }
    free(file.text);
    if (!out || fclose(out) != 0) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the message");
    }
    HX_REQUIRE(message->length > 0, "the message is empty; give one with -p TEXT or on stdin");
    return HX_OK;
}

static hx_status start(conversation *c, bool has_turns) {
    hx_session *session = &c->session;
    HX_TRY(hx_read_source_file(c->schema_file, &c->schema));
    HX_TRY(hx_session_open(session));
    HX_TRY(hx_open_chat(session, c->template_file, &c->chat));
    hx_engine_args engine = hx_session_engine_args(session, 0);
    engine.sequences = has_turns ? 0 : 1; /* a single answer has no use for a prefix cache */
    return hx_session_start_generator(session, engine, (hx_generator_args){.parallel = 1});
}

static hx_status run(const hx_call *call) {
    conversation c = {.sampling = HX_MODELS_SAMPLING, .limit = INT32_MAX, .seed = -1};
    hx_line_editor editor = {0};
    hx_message only = {0};
    parse(&c, call);
    hx_status status = read_only_message(&c, &only);
    status = status == HX_OK ? start(&c, !only.text) : status;
    if (status == HX_OK) {
        status = only.text ? answer_once(&c, only) : converse(&c, &editor);
    } else {
        free(only.text);
    }
    hx_line_editor_close(&editor);
    hx_transcript_free(&c.transcript);
    free(c.schema);
    hx_chat_destroy(c.chat);
    hx_session_close(&c.session);
    return status;
}

const hx_command hx_run_command = {
    .name = "run",
    .summary = "Chat with a model in the terminal, or get one answer",
    .example = "hexpert run HuggingFaceTB/SmolLM2-135M-Instruct \"Why is the sky blue?\"",
    .run = run,
};
