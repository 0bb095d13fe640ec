/* What llama.cpp's and Ollama's options and commands mean here. */
#ifndef HX_CLI_ALIASES_H
#define HX_CLI_ALIASES_H

#include "cli/usage.h"

typedef enum hx_alias_kind {
    HX_ALIAS_RENAMES, /* another name for `option` */
    HX_ALIAS_SETS,    /* gives `option` the value `text`, or without one leaves its default */
    HX_ALIAS_NOTED,   /* needless here, for the reason in `text` */
    HX_ALIAS_REFUSED, /* would change results in a way that hexpert lacks; `text` has the mend */
} hx_alias_kind;

typedef struct hx_alias {
    const char *names;  /* "-c|--ctx-size"; NULL ends the table */
    const char *values; /* those that the row is for: "on|off", "*" for any, or NULL for none */
    hx_alias_kind kind;
    const char *option; /* the row holds in the commands that have this option */
    const char *text;
} hx_alias;

extern const hx_alias hx_aliases[];

/* The first row for the option `name` followed by `value` (NULL if nothing follows), or NULL. A
 * command's own option yields only to a row that lists the value. */
const hx_alias *hx_find_alias(const hx_usage *usage, const char *name, const char *value);

/* hexpert's name for a command. */
const char *hx_command_alias(const char *name);

#endif
