/* The public face of a model's tokenizer. */
#include "model/vocabulary.h"

#include <stdlib.h>

#include "model/model.h"
#include "text/keys.h"
#include "text/tokenizer.h"

hx_status hx_tokenize(const hx_model *model, const hx_tokenize_args *args, int32_t **tokens,
                      int64_t *count) {
    return hx_tokenize_bounded(model, args, (hx_text_bounds){0}, tokens, count);
}

hx_status hx_tokenize_bounded(const hx_model *model, const hx_tokenize_args *args,
                              hx_text_bounds most, int32_t **tokens, int64_t *count) {
    hx_tokenize_args own;
    HX_REQUIRE(model && tokens && count, "hx_tokenize needs a model and somewhere to put tokens");
    *tokens = NULL;
    *count = 0;
    HX_TRY(hx_read_args(&own, sizeof own, args, "hx_tokenize_args"));
    HX_REQUIRE(own.text || own.length == 0, "text is NULL");
    if (!model->tokenizer) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "the model has no vocabulary (" HX_KEY_TOKENIZER "), so it takes only ids");
    }
    const unsigned flags =
        (own.no_bos ? 0 : HX_ENCODE_BOS) | (own.parse_control ? HX_ENCODE_CONTROL : 0);
    hx_token_list list = {.most = most};
    const hx_status status =
        hx_tokenizer_encode(model->tokenizer, own.text ? own.text : "", own.length, flags, &list);
    if (status != HX_OK) {
        free(list.ids);
        *count = (int64_t)list.needed;
        return status;
    }
    *tokens = list.ids;
    *count = (int64_t)list.count;
    return HX_OK;
}

static bool is_known(const hx_model *model, int32_t token) {
    return model && model->tokenizer && token >= 0 && token < model->info.vocabulary;
}

const char *hx_token_text(const hx_model *model, int32_t token, size_t *length) {
    if (!is_known(model, token) || hx_tokenizer_is_control(model->tokenizer, token)) {
        *length = 0;
        return "";
    }
    return hx_tokenizer_bytes(model->tokenizer, token, length);
}

bool hx_token_is_end(const hx_model *model, int32_t token) {
    return is_known(model, token) && hx_tokenizer_is_end(model->tokenizer, token);
}
