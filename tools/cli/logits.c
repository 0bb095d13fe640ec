/* `hexpert logits`: writes the logits after every token as a NumPy array. */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/session.h"
#include "hub/model_name.h"

static const char NUMPY_MAGIC[] = "\x93NUMPY";

typedef struct dump {
    hx_session session;
    hx_integers ids;
    const char *path;

    int32_t *tokens;
    char *target;    /* where `path` leads, if it exists: /dev/stdout may be a link to a file */
    char *temporary; /* NULL when writing straight to a device or a pipe */
    FILE *file;
    int64_t broken_rows;
} dump;

static hx_status write_error(const dump *d) {
    return HX_FAIL(HX_ERROR_IO, "could not write %s: %s", d->path, strerror(errno));
}

static const char *target_of(const dump *d) {
    return d->target ? d->target : d->path;
}

static hx_status open_output(dump *d) {
    struct stat existing;
    const bool special = stat(d->path, &existing) == 0 && !S_ISREG(existing.st_mode);
    d->target = realpath(d->path, NULL);
    if (!special && asprintf(&d->temporary, "%s.%d.part", target_of(d), (int)getpid()) < 0) {
        d->temporary = NULL;
        return write_error(d);
    }
    d->file = fopen(special ? d->path : d->temporary, "wbe");
    return d->file ? HX_OK : write_error(d);
}

static hx_status close_output(dump *d, hx_status status) {
    if (d->file && fclose(d->file) != 0 && status == HX_OK) {
        status = write_error(d);
    }
    if (d->temporary && status == HX_OK && rename(d->temporary, target_of(d)) != 0) {
        status = write_error(d);
    }
    if (d->temporary && status != HX_OK) {
        unlink(d->temporary);
    }
    return status;
}

/* Version 1.0 of the format: ten fixed bytes, then a dictionary padded to end on a multiple of 64.
 */
static void write_header(FILE *file, int64_t rows, int64_t columns) {
    enum { LENGTH = 128 - 10 };
    char dictionary[LENGTH];
    snprintf(dictionary, sizeof dictionary,
             "{'descr': '<f4', 'fortran_order': False, 'shape': (%" PRId64 ", %" PRId64 "), }",
             rows, columns);
    fprintf(file, "%s%c%c%c%c%-*s\n", NUMPY_MAGIC, 1, 0, LENGTH, 0, LENGTH - 1, dictionary);
}

static hx_status write_row(void *receiver, const float *logits) {
    dump *d = receiver;
    const size_t count = (size_t)d->session.shape.vocabulary;
    size_t sound = 0;
    while (sound < count && logits[sound] < INFINITY) { /* minus infinity only bans a token */
        sound++;
    }
    d->broken_rows += sound < count;
    return fwrite(logits, sizeof *logits, count, d->file) == count ? HX_OK : write_error(d);
}

static hx_status dump_logits(dump *d) {
    hx_session *session = &d->session;
    d->tokens = calloc((size_t)d->ids.count, sizeof *d->tokens);
    if (!d->tokens) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for the ids");
    }
    for (int64_t i = 0; i < d->ids.count; i++) {
        d->tokens[i] = (int32_t)d->ids.values[i];
    }
    hx_model_name name;
    HX_TRY(hx_read_model_name(session->model_name, &name));
    HX_TRY(hx_check_overwrite(d->path, NUMPY_MAGIC, name.place.text));
    HX_TRY(hx_session_open(session));
    HX_TRY(open_output(d));
    HX_TRY(hx_session_start(session, hx_session_engine_args(session, d->ids.count)));
    write_header(d->file, d->ids.count, session->shape.vocabulary);
    const hx_feed feed = {
        .tokens = d->tokens,
        .count = d->ids.count,
        .logit_rows = d->ids.count,
        .receive_logits = write_row,
        .receiver = d,
    };
    HX_TRY(hx_session_feed(session, feed));
    if (d->broken_rows > 0) {
        fprintf(stderr,
                "warning: %" PRId64 " of %" PRId64
                " rows hold NaN or infinity; the model's weights may be damaged\n",
                d->broken_rows, d->ids.count);
    }
    return HX_OK;
}

static hx_status run(const hx_call *call) {
    dump d = {0};
    const hx_option options[] = {
        hx_model_option(&d.session, true),
        {"--ids", .value = "ID,ID,...", .help = "the tokens, exactly as the model gets them",
         .required = true, .integers = &d.ids, .min = INT32_MIN, .max = INT32_MAX},
        {"--output", 'o', "OUT.npy", "gets float32 logits, [ids, vocabulary]", .required = true,
         .text = &d.path},
        {0},
    };
    hx_session_parse(&d.session, call, options);
    const hx_status status = close_output(&d, dump_logits(&d));
    hx_session_close(&d.session);
    free(d.ids.values);
    free(d.tokens);
    free(d.target);
    free(d.temporary);
    return status;
}

const hx_command hx_logits_command = {
    .name = "logits",
    .summary = "Write the logits at every position of a list of tokens",
    .example = "hexpert logits model.gguf --ids 1,2,3 -o logits.npy",
    .run = run,
};
