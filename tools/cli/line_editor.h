/* Reads messages from a terminal, with editing and history. */
#ifndef HX_CLI_LINE_EDITOR_H
#define HX_CLI_LINE_EDITOR_H

#include <histedit.h>

#include "cli/transcript.h"

typedef struct hx_line_editor {
    EditLine *line;
    History *history;
    bool abandoned; /* by Ctrl-C */
    bool continues; /* a message that has more lines */
} hx_line_editor;

/* The editor must not move afterwards. Close it also after a failure. */
hx_status hx_line_editor_open(hx_line_editor *editor);
void hx_line_editor_close(hx_line_editor *editor);

/* A message goes on after a line that ends with a backslash, and through a paste. Ctrl-C gives an
 * empty one, and the end of the input one whose text is NULL. The caller frees the text. */
hx_message hx_line_editor_read(hx_line_editor *editor);

#endif
