#include "cli/flag_names.h"

#include <string.h>

#include "base/status.h"

static const struct {
    const char *field;
    const char *flag;
} NAMES[] = {
    {"`batch`", "--batch"},
    {"`cache_tokens`", "--cache-tokens"},
    {"`cache_type`", "--kv"},
    {"`context`", "--ctx"},
    {"`device`", "--device"},
    {"`draft`", "--draft"},
    {"`draft_model`", "--draft FILE"},
    {"`experts`", "--experts"},
    {"`gpu_memory`", "--gpu-memory"},
    {"`no_graphs`", "--no-graphs"},
    {"`ram`", "--ram"},
    {"`seed`", "--seed"},
    {"`template_text`", "--template FILE"},
};

const char *hx_error_with_flags(void) {
    static _Thread_local char message[HX_MESSAGE_BYTES]; /* no flag is longer than its field */
    char *end = message;
    for (const char *rest = hx_last_error(); *rest;) {
        size_t i = 0;
        while (i < HX_COUNT_OF(NAMES) &&
               strncmp(rest, NAMES[i].field, strlen(NAMES[i].field)) != 0) {
            i++;
        }
        if (i < HX_COUNT_OF(NAMES)) {
            end = stpcpy(end, NAMES[i].flag);
            rest += strlen(NAMES[i].field);
        } else {
            *end++ = *rest++;
        }
    }
    *end = '\0';
    return message;
}
