/* The public face of generating: the settings that a model's makers advise, and reading replies. */
#include <stdlib.h>

#include "chat/prompt.h"
#include "chat/reply.h"
#include "model/model.h"
#include "text/keys.h"

struct hx_reply {
    const hx_model *model;
    hx_prompt *prompt; /* a reference, for its toolset */
    hx_parser parser;
};

/* A value outside its range counts as not given: it is only advice. */
static float advised(const hx_model *model, const char *key, double most, float usual) {
    double value = usual;
    const bool usable = hx_gguf_get_float(model->file, key, HX_GGUF_OPTIONAL, &value) == HX_OK &&
                        value >= 0 && value <= most;
    return usable ? (float)value : usual;
}

hx_status hx_model_sampling(const hx_model *model, hx_sampling_info *info) {
    HX_REQUIRE(model, "the model is NULL");
    const hx_sampling_info own = {
        .temperature = advised(model, HX_KEY_TEMPERATURE, 100, 0.8F),
        .top_k = (int32_t)advised(model, HX_KEY_TOP_K, 1 << 24, 0),
        .top_p = advised(model, HX_KEY_TOP_P, 1, 0.95F),
        .min_p = advised(model, HX_KEY_MIN_P, 1, 0),
        .repetition_penalty = advised(model, HX_KEY_REPETITION_PENALTY, 10, 1),
    };
    return hx_write_result(info, &own, sizeof own, "hx_sampling_info");
}

hx_status hx_reply_create(const hx_reply_args *args, hx_reply **reply) {
    hx_reply_args own;
    HX_REQUIRE(reply, "hx_reply_create needs somewhere to put the reply");
    *reply = NULL;
    HX_TRY(hx_read_args(&own, sizeof own, args, "hx_reply_args"));
    HX_REQUIRE(own.model, "a reply needs a model");
    HX_REQUIRE(own.stop_count >= 0 && own.stop_count <= HX_MAX_STOPS &&
                   (own.stops || own.stop_count == 0),
               "a reply takes up to %d stop strings", HX_MAX_STOPS);
    for (int64_t i = 0; i < own.stop_count; i++) {
        HX_REQUIRE(own.stops[i] && own.stops[i][0] && strlen(own.stops[i]) <= HX_MAX_STOP_BYTES,
                   "a stop string has from 1 to %d bytes", HX_MAX_STOP_BYTES);
    }
    hx_reply *created = malloc(sizeof *created);
    if (!created) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a reply");
    }
    created->model = own.model;
    created->prompt = own.prompt ? hx_prompt_share(own.prompt) : NULL;
    const hx_reply_form form = own.prompt ? own.prompt->form : (hx_reply_form){0};
    const hx_status status = hx_parser_init(&created->parser, &form, own.stops, own.stop_count);
    if (status != HX_OK) {
        hx_reply_destroy(created);
        return status;
    }
    *reply = created;
    return HX_OK;
}

void hx_reply_destroy(hx_reply *reply) {
    if (reply) {
        hx_parser_free(&reply->parser);
        hx_prompt_destroy(reply->prompt);
        free(reply);
    }
}

hx_status hx_reply_add(hx_reply *reply, int32_t token) {
    HX_REQUIRE(reply, "the reply is NULL");
    const hx_tokenizer *tokenizer = reply->model->tokenizer;
    if (hx_token_is_end(reply->model, token)) {
        return hx_parser_finish(&reply->parser, true);
    }
    size_t length = 0;
    const char *bytes = tokenizer ? hx_tokenizer_bytes(tokenizer, token, &length) : "";
    return length > 0 && hx_tokenizer_is_control(tokenizer, token)
               ? hx_parser_add_control(&reply->parser, bytes, length)
               : hx_parser_add(&reply->parser, bytes, length);
}

void hx_reply_hold(hx_reply *reply, bool with_content) {
    reply->parser.form.is_held = true;
    reply->parser.form.is_verbatim = with_content;
    reply->parser.out.stop_count = with_content ? 0 : reply->parser.out.stop_count;
}

bool hx_reply_is_reasoning(const hx_reply *reply) {
    return reply->parser.part == HX_PART_REASONING && reply->parser.tried_bytes == 0;
}

hx_status hx_reply_complete(hx_reply *reply) {
    return hx_parser_finish(&reply->parser, true);
}

/* It is what remains of the text that was held back. */
const char *hx_reply_stop_string(const hx_reply *reply) {
    const hx_pieces *out = &reply->parser.out;
    return out->ended && out->tail.length > 0 ? out->tail.data : "";
}

hx_status hx_reply_cut_off(hx_reply *reply) {
    HX_REQUIRE(reply, "the reply is NULL");
    return hx_parser_finish(&reply->parser, false);
}

hx_piece hx_reply_next(hx_reply *reply, const char **text, size_t *length) {
    return reply && text && length ? hx_pieces_next(&reply->parser.out, text, length)
                                   : HX_PIECE_NONE;
}
