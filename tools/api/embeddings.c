/* /v1/embeddings. */
#include <inttypes.h>
#include <math.h>
#include <resolv.h>
#include <stdlib.h>
#include <string.h>

#include "api/reading.h"
#include "model/model.h"
#include "text/keys.h"

enum { MAX_INPUTS = 2048 };

/* Only so many inputs as can run are in the queue. Each that ends makes way for the next. */
static void submit_next(hx_api_request *request) {
    hx_choice *choice = &request->choices[request->submitted++];
    const hx_request_args args = {
        .size = sizeof args,
        .tokens = choice->waiting_prompt,
        .count = choice->prompt_tokens,
        .no_reply = true,
        .embedding = true,
    };
    hx_succeeds(request,
                hx_request_submit(request->service->generator, &args, &choice->generation));
}

/* Models that pool their last token were trained with an end token there, and their files say so.
 */
static int64_t closing_token(const hx_model *model) {
    bool adds = false;
    int64_t token = -1;
    if (hx_gguf_get_bool(model->file, HX_KEY_ADDS_EOS, HX_GGUF_OPTIONAL, &adds) == HX_OK && adds) {
        hx_gguf_get_int(model->file, HX_KEY_EOS_ID, HX_GGUF_OPTIONAL, 0, model->info.vocabulary - 1,
                        &token);
    }
    return token;
}

static void add_input(hx_reading *r, const json_t *given) {
    const hx_service *service = r->request->service;
    const int64_t closing = json_is_string(given) ? closing_token(service->model) : -1;
    int64_t count = 0;
    int32_t *tokens = hx_read_prompt(r, given, service->context - (closing >= 0), "input", &count);
    int32_t *closed = tokens ? hx_watched_alloc((size_t)(count + 1) * sizeof *closed) : NULL;
    if (closed) {
        memcpy(closed, tokens, (size_t)count * sizeof *closed);
        closed[count] = (int32_t)closing;
        hx_add_choice(r, count + (closing >= 0))->waiting_prompt = closed;
        r->request->kept_bytes += sizeof(hx_choice) + (size_t)count * sizeof *closed;
    }
    free(tokens);
}

static void read_request(hx_reading *r) {
    hx_api_request *request = r->request;
    const char *format = hx_field_text(&r->fields, "encoding_format");
    const int64_t hidden_size = request->service->shape.width;
    request->form.base64 = format && strcmp(format, "base64") == 0;
    request->form.dimensions =
        hx_field_integer(&r->fields, "dimensions", 1, hidden_size, hidden_size);
    if (format && !request->form.base64 && strcmp(format, "float") != 0) {
        HX_INVALID(&request->fault, "`encoding_format` must be float or base64");
    }
    json_t *inputs = hx_prompts_in(r, "input");
    const int64_t count = (int64_t)json_array_size(inputs);
    if (count == 0 || count > MAX_INPUTS) {
        HX_INVALID(&request->fault, "`input` must list from 1 to %d texts", MAX_INPUTS);
    }
    hx_reserve_choices(r, count, hx_min(count, request->service->parallel));
    for (int64_t i = 0; i < count && hx_is_sound(r); i++) {
        add_input(r, json_array_get(inputs, (size_t)i));
    }
    while (request->submitted < request->texts && hx_is_sound(r)) {
        submit_next(request);
    }
    json_decref(inputs);
}

/* ---- The response --------------------------------------------------------------------------- */

static json_t *in_base64(const float *values, size_t count) {
    const size_t room = (count * sizeof *values + 2) / 3 * 4 + 1;
    char *text = hx_watched_alloc(room);
    json_t *json =
        text && b64_ntop((const unsigned char *)values, count * sizeof *values, text, room) >= 0
            ? json_string(text)
            : NULL;
    free(text);
    return json;
}

static json_t *in_numbers(const float *values, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        json_array_append_new(list, json_real(values[i]));
    }
    return list;
}

/* As at OpenAI, it has a length of 1, also when it is cut to fewer dimensions. */
static void add_embedding(hx_choice *choice, const float *embedding) {
    hx_api_request *request = choice->request;
    const size_t count = (size_t)request->form.dimensions;
    float *unit = hx_watched_alloc(count * sizeof *unit);
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        squares += (double)embedding[i] * embedding[i];
    }
    for (size_t i = 0; unit && squares > 0 && i < count; i++) {
        unit[i] = (float)(embedding[i] / sqrt(squares));
    }
    if (!isfinite(squares)) {
        hx_fault_set(&request->fault, 500, NULL,
                     "the model's hidden states are not numbers; its weights may be damaged");
    } else if (unit) {
        hx_json_list_add(&choice->lists[0],
                         json_pack("{s:s, s:I, s:o}", "object", "embedding", "index",
                                   (json_int_t)choice->index, "embedding",
                                   (request->form.base64 ? in_base64 : in_numbers)(unit, count)));
    }
    free(unit);
}

static void on_event(hx_choice *choice, const hx_event *event) {
    if (event->kind == HX_EVENT_EMBEDDING) {
        add_embedding(choice, event->embedding);
    } else if (event->kind == HX_EVENT_DONE &&
               choice->request->submitted < choice->request->choice_count) {
        submit_next(choice->request);
    }
}

static void end(hx_api_request *request) {
    struct evbuffer *out = request->out;
    evbuffer_add_printf(out, "{\"object\":\"list\",\"data\":[");
    for (int64_t i = 0; i < request->choice_count && request->choices[i].lists[0].items; i++) {
        evbuffer_add(out, ",", i > 0);
        evbuffer_add_buffer(out, request->choices[i].lists[0].items);
    }
    evbuffer_add_printf(out, "],");
    hx_write_members(out, json_pack("{s:o, s:{s:I, s:I}}", "model",
                                    hx_json_string(request->service->model_name), "usage",
                                    "prompt_tokens", (json_int_t)request->prompt_tokens,
                                    "total_tokens", (json_int_t)request->prompt_tokens));
    evbuffer_add_printf(out, "}");
}

const hx_protocol hx_embeddings_protocol = {
    .read = read_request, .error_json = hx_openai_error, .on_event = on_event, .end = end};
