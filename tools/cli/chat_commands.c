#include "cli/chat_commands.h"

#include <stdlib.h>
#include <string.h>

#include "cli/nearest.h"
#include "cli/usage.h"

typedef struct chat_command {
    const char *names;    /* ours first, then those of Ollama and llama.cpp */
    const char *argument; /* what the help calls it, or NULL if there is none */
    const char *help;
    void (*obey)(hx_chat_state *state, const char *argument);
} chat_command;

static const char SPACES[] = " \t\n";

static void set_system(hx_chat_state *state, const char *text) {
    const char *present = state->transcript->system;
    char *copy = text[0] ? strdup(text) : NULL;
    if (copy) {
        free(state->system);
        state->transcript->system = state->system = copy;
        fputs("the system message is set\n", stderr);
    } else if (text[0]) {
        fputs("hexpert: no memory for the system message\n", stderr);
    } else {
        fprintf(stderr, "%s\n", present ? present : "no system message is set");
    }
}

static void clear(hx_chat_state *state, const char *argument) {
    (void)argument;
    hx_transcript_remove(state->transcript, 0, state->transcript->count);
}

static void end(hx_chat_state *state, const char *argument) {
    (void)argument;
    state->ended = true;
}

static void print_help(hx_chat_state *state, const char *argument);

static const chat_command COMMANDS[] = {
    {"/system|/set system|/show system", "[TEXT]", "set the system message, or show it",
     set_system},
    {"/clear", NULL, "start a new conversation, with the same system message", clear},
    {"/bye|/exit|/quit", NULL, "end the chat, as Ctrl-D does", end},
    {"/help|/?", NULL, "show this", print_help},
    {0},
};

static void print_help(hx_chat_state *state, const char *argument) {
    (void)state;
    (void)argument;
    for (const chat_command *c = COMMANDS; c->names; c++) {
        const int length = (int)strcspn(c->names, "|");
        fprintf(stderr, "  %.*s %-*s%s\n", length, c->names, 15 - length,
                c->argument ? c->argument : "", c->help);
    }
    fputs("  Ctrl-C          stop a reply, or drop the line\n"
          "  \\               at the end of a line: the message goes on\n",
          stderr);
}

/* What follows the command's name in the line, or NULL if the line is not that command. */
static const char *argument_of(const chat_command *command, const char *line) {
    const char *names = command->names;
    const char *name = NULL;
    for (int length; (length = hx_next_item(&names, &name));) {
        if (strncmp(line, name, (size_t)length) == 0) {
            const size_t gap = strspn(line + length, SPACES);
            if (!line[length + gap] || (gap > 0 && command->argument)) {
                return line + length + gap;
            }
        }
    }
    return NULL;
}

bool hx_obey_chat_command(hx_chat_state *state, const char *line) {
    hx_nearest nearest = {.word = line};
    for (const chat_command *command = COMMANDS; line[0] == '/' && command->names; command++) {
        const char *argument = argument_of(command, line);
        if (argument) {
            command->obey(state, argument);
            return true;
        }
        hx_offer_names(&nearest, command->names);
    }
    const bool is_misspelt = nearest.hint[0] && !strpbrk(line + 1, " \t\n/.");
    if (is_misspelt) {
        fprintf(stderr, "there is no such command%s\n", nearest.hint);
    }
    return is_misspelt;
}
