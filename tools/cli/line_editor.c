#include "cli/line_editor.h"

#include <errno.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HISTORY_LINES = 1000, PASTE_MILLISECONDS = 10 };

static const char *prompt_of(EditLine *line) {
    hx_line_editor *editor = NULL;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor->continues ? ". " : "> ";
}

static unsigned char abandon_line(EditLine *line, wint_t key) {
    (void)key;
    hx_line_editor *editor = NULL;
    el_get(line, EL_CLIENTDATA, &editor);
    editor->abandoned = true;
    return CC_EOF;
}

hx_status hx_line_editor_open(hx_line_editor *editor) {
    /* In any other locale, libedit would drop or garble what is not ASCII. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0) {
        setlocale(LC_CTYPE, "C.UTF-8");
    }
    *editor = (hx_line_editor){
        .line = el_init("hexpert", stdin, isatty(STDOUT_FILENO) ? stdout : stderr, stderr),
        .history = history_init(),
    };
    if (!editor->line || !editor->history) {
        return HX_FAIL(HX_ERROR_IO, "could not set up the terminal; pass the message with -p");
    }
    history(editor->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_PROMPT, prompt_of);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_SIGNAL, 1);
    el_set(editor->line, EL_HIST, history, editor->history);
    el_set(editor->line, EL_BIND, "^I", "ed-insert", NULL);
    el_set(editor->line, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(editor->line, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(editor->line, EL_BIND, "\\e[3~", "ed-delete-next-char", NULL);
    /* Ctrl-C is read as a key, since a signal that came between two reads would be missed. */
    el_set(editor->line, EL_SETTY, "-d", "-intr", NULL);
    /* el_set would leak its copies of these names. */
    el_wset(editor->line, EL_ADDFN, L"abandon-line", L"Start the message again", abandon_line);
    el_set(editor->line, EL_BIND, "^C", "abandon-line", NULL);
    el_source(editor->line, NULL);
    return HX_OK;
}

void hx_line_editor_close(hx_line_editor *editor) {
    if (editor->line) {
        el_end(editor->line);
    }
    if (editor->history) {
        history_end(editor->history);
    }
}

/* Nobody types the next line within a few milliseconds. Outside raw mode a terminal would show
 * only whole lines as waiting. */
static bool is_pasting(const hx_line_editor *editor) {
    el_set(editor->line, EL_PREP_TERM, 1);
    const bool waiting = poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, PASTE_MILLISECONDS) > 0;
    el_set(editor->line, EL_PREP_TERM, waiting);
    return waiting;
}

/* Gives 1 for a whole message, 0 at the end of the input, and -1 after Ctrl-C. */
static int read_lines(hx_line_editor *editor, FILE *out) {
    for (editor->continues = false;; editor->continues = true) {
        int count = 0;
        editor->abandoned = false;
        el_set(editor->line, EL_PREP_TERM, 1); /* before the prompt invites keys */
        const char *line = el_gets(editor->line, &count);
        if (!line) {
            const bool interrupted = editor->abandoned || (count < 0 && errno == EINTR);
            fputc('\n', stderr);
            return interrupted ? -1 : editor->continues;
        }
        size_t length = strcspn(line, "\n");
        const bool pasting = is_pasting(editor);
        const bool escaped = !pasting && length > 0 && line[length - 1] == '\\';
        fwrite(line, 1, length - escaped, out);
        if (!escaped && !pasting) {
            return 1;
        }
        fputc('\n', out);
    }
}

hx_message hx_line_editor_read(hx_line_editor *editor) {
    hx_message message = {0};
    FILE *out = open_memstream(&message.text, &message.length);
    const int result = out ? read_lines(editor, out) : 0;
    if (!out || fclose(out) != 0 || result == 0) {
        free(message.text);
        return (hx_message){0};
    }
    message.length = result > 0 ? message.length : 0;
    if (message.length > 0) {
        history(editor->history, &(HistEvent){0}, H_ENTER, message.text);
    }
    return message;
}
