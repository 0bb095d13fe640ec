/* The template interpreter. The input is a template, and after a NUL maybe a request in JSON. */
#include <string.h>

#include "chat/dialect.h"
#include "fuzz.h"
#include "template/json.h"

static const char REQUEST[] =
    "{\"messages\": [{\"role\": \"system\", \"content\": \" é\\n\"},"
    " {\"role\": \"user\", \"content\": [{\"text\": \"<|x|>\"}]},"
    " {\"role\": \"assistant\", \"reasoning\": \"r\", \"tool_calls\": [{\"id\": \"1\", "
    "\"function\":"
    " {\"name\": \"f\", \"arguments\": \"{\\\"a\\\": [0.7, null, true, -1]}\"}}]},"
    " {\"role\": \"tool\", \"tool_call_id\": \"1\", \"content\": \"x\"}],"
    " \"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\"}}]}";

typedef struct input {
    const char *bytes;
    size_t length;
} input;

static void render(hx_heap *h, void *context) {
    const input *in = context;
    const size_t length = strnlen(in->bytes, in->length);
    const hx_value request = hx_from_json(
        h, length < in->length
               ? hx_str_decode(h, in->bytes + length + 1, in->length - length - 1, HX_FOREIGN)
               : hx_str_decode(h, REQUEST, strlen(REQUEST), HX_FOREIGN));
    const hx_dialect dialect = hx_dialect_learn(h, hx_str_decode(h, in->bytes, length, HX_OWN),
                                                hx_str_own(h, "<s>"), (hx_str){0});
    if (request.kind == HX_DICT && !dialect.convention->calls) {
        hx_set_field(h, request, "tools", hx_none());
    }
    hx_reply_form form;
    const hx_str text = hx_dialect_render(h, &dialect, request, &form);
    EXPECT(text.length <= h->limits.characters && h->depth == 0);
    hx_str_encode(h, text, NULL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    /* Lower limits than the real ones, so that reaching them takes little time. */
    hx_heap heap = {.limits = {160000, hx_template_limits.depth, 1 << 14, 1 << 20}};
    const hx_status status =
        hx_heap_run(&heap, render, &(input){size > 0 ? (const char *)data : "", size});
    EXPECT(status == HX_OK || status == HX_ERROR_DATA);
    hx_heap_free(&heap);
    return 0;
}
