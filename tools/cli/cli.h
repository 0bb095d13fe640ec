/* What the commands of the `hexpert` program share: their options, errors and input files. */
#ifndef HX_CLI_CLI_H
#define HX_CLI_CLI_H

#include "base/status.h"

enum { HX_EXIT_USAGE = 2 };

typedef struct hx_call hx_call;
typedef struct hx_usage hx_usage;
typedef void hx_describer(const hx_call *call, const hx_usage *usage);

/* `run` parses its options before it does anything else. If it fails, its hx_last_error() is
 * printed, and the program exits with 1. */
typedef struct hx_command {
    const char *name;
    const char *summary;
    const char *example; /* a whole command line */
    hx_status (*run)(const hx_call *call);
} hx_command;

/* A command, and the words after its name. */
struct hx_call {
    const hx_command *command;
    int count;
    char **words;
    hx_describer *describe; /* if set, parsing hands it the options and exits */
};

/* The value of an option such as `--ids 1,2,3`. The caller frees `values`. */
typedef struct hx_integers {
    int64_t *values;
    int64_t count;
} hx_integers;

/* One of the targets is set, and tells the option's kind. It keeps its value if the option is not
 * given, so the help text should state the default. */
typedef struct hx_option {
    const char *name;  /* "--temp", or "MODEL" for a positional argument; NULL ends a table */
    char letter;       /* 'n' for -n, optional */
    const char *value; /* what the help calls the value, such as "N" */
    const char *help;
    bool required;

    bool *flag;
    const char **text;
    int64_t *integer;
    hx_integers *integers;
    int64_t *bytes; /* from a size such as 8G */
    double *real;
    int *choice; /* gets an index into `value`, which lists the choices: "auto|cpu|cuda" */

    double min; /* of numbers */
    double max;
} hx_option;

/* Fills the targets of a command's own options, and of `shared` ones unless that is NULL. It exits
 * with 0 after printing the help, and with 2 for bad usage. */
void hx_parse_options(const hx_call *call, const hx_option *own, const hx_option *shared);

/* Reports bad usage that a table can't express, and exits with 2. */
_Noreturn void hx_usage_error(const hx_call *call, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Reads a file ("-" is stdin) as it is written, less any byte-order mark; that of UTF-16 or UTF-32
 * has it converted to UTF-8. It warns of bytes that are not text. The caller frees `text`, which
 * also has a final NUL. */
hx_status hx_read_text_file(const char *path, char **text, size_t *length);

/* The same for a template or schema, in which a NUL is an error. Without a path it reads nothing.
 */
hx_status hx_read_source_file(const char *path, char **text);

/* Fails if writing a file that starts with `magic` to `path` would replace one of another kind that
 * is a GGUF file, or lies in `source`, if that names a folder. */
hx_status hx_check_overwrite(const char *path, const char *magic, const char *source);

/* Sends what was printed to stdout on its way, and fails if it could not be written. */
hx_status hx_flush_output(void);

/* Reports a command's outcome, and gives the program's exit status. */
int hx_exit_status(hx_status status);

#endif
