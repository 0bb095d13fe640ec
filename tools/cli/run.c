/* `hexpert run`: a chat in the terminal, or one answer. */
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "cli/generation.h"
#include "cli/line_editor.h"
#include "scheduler/scheduler.h"

/* Beside the chat's own sequence, for models that can't go back to where a turn began. */
enum { SNAPSHOTS = 2 };

typedef struct conversation {
    hx_session session;
    hx_sampling sampling;
    const char *prompt;
    const char *prompt_file;
    const char *template_file;
    int effort;
    int64_t limit;
    int64_t seed;

    hx_chat *chat;
    hx_transcript transcript;
    hx_scheduler scheduler;
    hx_feed draw;
} conversation;

typedef struct turn {
    hx_prompt *prompt;
    hx_prompt_info info;
    hx_job job;
    hx_reply *reply;
    FILE *record; /* of the content */
    hx_message content;
    bool reasoning;
    hx_status status;
    hx_outcome outcome;
    double first_token;
} turn;

static volatile sig_atomic_t interrupted;
static hx_engine *_Atomic prefilling; /* only such steps are long enough to cut short */

static void on_interrupt(int number) {
    (void)number;
    interrupted = 1;
    hx_engine_cancel(prefilling);
}

static void parse(conversation *c, const hx_call *call) {
    static const char *const EFFORTS[] = {NULL, "none", "low", "medium", "high"};
    const hx_option options[] = {
        hx_model_option(&c->session, true),
        {"--prompt", 'p', "TEXT", "answer this one message, and exit", .text = &c->prompt},
        {"--file", 'f', "FILE", "the same from a file, after any -p; - is stdin",
         .text = &c->prompt_file},
        {"--system", 's', "TEXT", "the system message", .text = &c->transcript.system},
        hx_template_option(&c->template_file),
        {"--reasoning", .value = "auto|none|low|medium|high", .choice = &c->effort,
         .help = "how hard the model thinks first, if its template has that setting"},
        {"--tokens", 'n', "N", "the most tokens in a reply (default: until the context is full)",
         .integer = &c->limit, .min = 1, .max = 1 << 24},
        HX_SAMPLING_OPTIONS(c->sampling),
        HX_PENALTY_OPTION(c->sampling),
        {"--seed", .value = "N", .integer = &c->seed, .max = 0x1p63,
         .help = "the same seed gives the same replies (default: a random one)"},
        {0},
    };
    hx_session_parse(&c->session, call, options);
    c->transcript.effort = EFFORTS[c->effort];
}

/* ---- One turn ------------------------------------------------------------------------------- */

/* Reasoning goes to stderr, so that a pipe gets only the answer. */
static void show_reasoning(turn *t, bool reasoning) {
    if (reasoning != t->reasoning) {
        fputs(!isatty(STDERR_FILENO) ? "" : reasoning ? "\033[2m" : "\033[0m", stderr);
        fputs(reasoning ? "" : "\n\n", stderr);
    }
    t->reasoning = reasoning;
}

static hx_status print_pieces(turn *t) {
    const char *text = NULL;
    size_t length = 0;
    for (hx_piece kind; (kind = hx_reply_next(t->reply, &text, &length));) {
        show_reasoning(t, kind == HX_PIECE_REASONING);
        hx_print_generated(t->reasoning ? stderr : stdout, text, length);
        fwrite(text, 1, t->reasoning ? 0 : length, t->record);
    }
    return hx_flush_output();
}

static void on_token(hx_job *job, int32_t token) {
    turn *t = job->owner;
    t->first_token = t->first_token == 0 ? hx_seconds() : t->first_token;
    t->status = hx_reply_add(t->reply, token);
    t->status = t->status == HX_OK ? print_pieces(t) : t->status;
}

static void on_done(hx_job *job, hx_outcome outcome) {
    turn *t = job->owner;
    t->outcome = outcome;
    t->status = outcome == HX_JOB_FAILED ? HX_ERROR_DEVICE : t->status;
}

/* Once the conversation leaves the reply little room, its older half is forgotten. Forgetting so
 * much at once lets the turns after it use the cache again. */
static hx_status make_prompt(conversation *c, turn *t) {
    const int64_t context = c->session.plan.context;
    for (;;) {
        t->info.size = sizeof t->info;
        HX_TRY(hx_transcript_prompt(&c->transcript, c->chat, &t->prompt));
        HX_TRY(hx_prompt_describe(t->prompt, &t->info));
        const int64_t exchanges = c->transcript.count / 2;
        if (exchanges == 0 || t->info.count + hx_min(c->limit, context / 4) <= context) {
            break;
        }
        fputs("the context is nearly full, so the oldest messages are left out\n", stderr);
        hx_transcript_remove(&c->transcript, 0, 2 * hx_ceil_div(exchanges, 2));
        hx_prompt_destroy(t->prompt);
        t->prompt = NULL;
    }
    if (t->info.count >= context) {
        return HX_FAIL(HX_ERROR_FULL,
                       "the message takes %" PRId64 " tokens, and the context of %" PRId64
                       " must hold the reply too; use a larger --ctx",
                       t->info.count, context);
    }
    return HX_OK;
}

static hx_status prepare(conversation *c, turn *t) {
    HX_TRY(make_prompt(c, t));
    hx_job *job = &t->job;
    job->prompt_length = t->info.count;
    job->limit = hx_min(t->info.count + c->limit, c->session.plan.context);
    job->boundaries = t->info.boundaries;
    job->boundary_count = t->info.boundary_count;
    job->sampling = c->draw;
    job->on_token = on_token;
    job->on_done = on_done;
    job->owner = t;
    job->tokens = malloc((size_t)job->limit * sizeof *job->tokens);
    t->record = open_memstream(&t->content.text, &t->content.length);
    if (!job->tokens || !t->record) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a reply");
    }
    memcpy(job->tokens, t->info.tokens, (size_t)t->info.count * sizeof *job->tokens);
    const hx_reply_args args = {sizeof args, c->session.model, .prompt = t->prompt};
    return hx_reply_create(&args, &t->reply);
}

static hx_status generate(conversation *c, turn *t) {
    const hx_job *job = &t->job;
    const double start = hx_seconds();
    interrupted = 0;
    hx_scheduler_add(&c->scheduler, &t->job);
    prefilling = c->session.engine;
    while (hx_scheduler_step(&c->scheduler)) {
        prefilling = job->length > job->prompt_length ? NULL : c->session.engine;
        t->job.cancelled = interrupted || t->status != HX_OK;
    }
    prefilling = NULL;
    const double end = hx_seconds();
    t->status = t->status == HX_OK ? hx_reply_cut_off(t->reply) : t->status;
    t->status = t->status == HX_OK ? print_pieces(t) : t->status;
    show_reasoning(t, false);
    HX_TRY(t->status);
    putchar('\n');
    HX_TRY(hx_flush_output());
    if (t->outcome == HX_JOB_AT_LIMIT && job->limit == c->session.plan.context) {
        fputs("stopped because the context is full; a larger --ctx goes further\n", stderr);
    }
    if (job->length > job->prompt_length) {
        hx_report_speed("prefill", job->prompt_length - job->cached, t->first_token - start);
        hx_report_speed("decode", job->length - job->prompt_length - 1, end - t->first_token);
    }
    return HX_OK;
}

/* Takes the message over. After a failure, the transcript has neither it nor a reply. */
static hx_status answer(conversation *c, hx_message message) {
    HX_TRY(hx_transcript_add(&c->transcript, message));
    turn t = {0};
    hx_status status = prepare(c, &t);
    status = status == HX_OK ? generate(c, &t) : status;
    if (t.record) {
        fclose(t.record);
    }
    if (status == HX_OK) {
        status = hx_transcript_add(&c->transcript, t.content);
    } else {
        free(t.content.text);
        hx_transcript_remove(&c->transcript, c->transcript.count - 1, c->transcript.count);
    }
    hx_reply_destroy(t.reply);
    hx_prompt_destroy(t.prompt);
    free(t.job.tokens);
    return status;
}

/* ---- The chat ------------------------------------------------------------------------------- */

static hx_status converse(conversation *c, hx_line_editor *editor) {
    HX_TRY(hx_line_editor_open(editor));
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
              NULL);
    fputs("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit ends the chat.\n",
          stderr);
    for (hx_message message; (message = hx_line_editor_read(editor)).text;) {
        const bool exits = strcmp(message.text, "/exit") == 0;
        const bool clears = strcmp(message.text, "/clear") == 0;
        if (exits || clears || message.length == 0) {
            free(message.text);
            hx_transcript_remove(&c->transcript, 0, clears ? c->transcript.count : 0);
        } else if (answer(c, message) != HX_OK) {
            fprintf(stderr, "hexpert: %s\n", hx_last_error());
        }
        if (exits) {
            break;
        }
    }
    return HX_OK;
}

/* Leaves the text NULL if the user is to be asked. */
static hx_status read_only_message(const conversation *c, hx_message *message) {
    const char *path = c->prompt_file || c->prompt || isatty(STDIN_FILENO) ? c->prompt_file : "-";
    hx_message file = {0};
    if (!path && !c->prompt) {
        return HX_OK;
    }
    HX_TRY(path ? hx_read_text_file(path, &file.text, &file.length) : HX_OK);
    FILE *out = open_memstream(&message->text, &message->length);
    if (out) {
        fprintf(out, "%s%s", c->prompt ? c->prompt : "", c->prompt && path ? "\n\n" : "");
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
    HX_TRY(hx_session_open(session));
    HX_TRY(hx_open_chat(session, c->template_file, &c->chat));
    HX_TRY(hx_sampling_feed(&c->sampling, session->model, &c->draw));
    c->draw.seed = (uint64_t)c->seed;
    if (c->seed < 0) {
        (void)!getrandom(&c->draw.seed, sizeof c->draw.seed, 0);
    }
    hx_engine_args args = hx_session_engine_args(session, 0);
    hx_engine_info alone = {.size = sizeof alone};
    HX_TRY(hx_engine_plan(&args, &alone));
    args.context = alone.context;
    args.sequences = 1 + (has_turns && alone.sequence_bytes > 0 ? SNAPSHOTS : 0);
    args.cache_tokens = alone.context + (args.sequences - 1) * HX_CACHE_PAGE;
    HX_TRY(hx_session_start(session, args));
    hx_runner runner;
    HX_TRY(hx_runner_of(session->engine, session->model, &runner));
    return hx_scheduler_init(&c->scheduler, &runner, 1, runner.batch);
}

static hx_status run(const hx_call *call) {
    conversation c = {.sampling = HX_MODELS_SAMPLING, .limit = INT32_MAX, .seed = -1};
    hx_line_editor editor = {0};
    hx_message only = {0};
    parse(&c, call);
    hx_status status = read_only_message(&c, &only);
    status = status == HX_OK ? start(&c, !only.text) : status;
    if (status == HX_OK) {
        status = only.text ? answer(&c, only) : converse(&c, &editor);
    } else {
        free(only.text);
    }
    hx_line_editor_close(&editor);
    hx_scheduler_free(&c.scheduler);
    hx_transcript_free(&c.transcript);
    hx_chat_destroy(c.chat);
    hx_session_close(&c.session);
    return status;
}

const hx_command hx_run_command = {
    .name = "run",
    .summary = "Chat with a model in the terminal, or get one answer",
    .example = "hexpert run HuggingFaceTB/SmolLM2-135M-Instruct -p \"Why is the sky blue?\"",
    .run = run,
};
