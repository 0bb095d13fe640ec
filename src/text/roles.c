#include "text/roles.h"

#include <inttypes.h>
#include <stdlib.h>

#include "text/keys.h"
#include "text/vocabulary.h"

/* Many files name only one of their end tokens in a key. The last line ends a completion of code.
 */
// clang-format off
static const char *const END_SPELLINGS[] = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
    "<|EOT|>", "<EOT>", "<｜end▁of▁sentence｜>", "<end_of_utterance>", "[EOS]", "[EOT]",
    "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
    "<|return|>", "<|call|>", "<|user|>", "<|observation|>", "<|content_model_end_sampling|>",
    "<|file_sep|>", "<|repo_name|>", "<|fim_pad|>", "<|fim_repo|>", "<fim_pad>", "<reponame>",
};
// clang-format on

static hx_status out_of_memory(void) {
    return HX_FAIL(HX_ERROR_MEMORY, "out of memory while listing the end tokens");
}

/* ---- By key --------------------------------------------------------------------------------- */

/* `usual` is the id that SentencePiece vocabularies have for it, if the file does not say. */
static hx_status read_id(const hx_vocabulary *vocabulary, const hx_gguf *file, const char *key,
                         int32_t usual, int32_t *token) {
    int64_t id = vocabulary->lists_merges || usual >= vocabulary->size ? -1 : usual;
    /* Some converters write "none" as an unsigned -1. */
    HX_TRY(hx_gguf_get_int(file, key, HX_GGUF_OPTIONAL, -1, UINT32_MAX, &id));
    if (id >= vocabulary->size && id != UINT32_MAX) {
        return HX_FAIL(HX_ERROR_DATA, "%s is %" PRId64 ", but there are only %d tokens", key, id,
                       vocabulary->size);
    }
    *token = id == UINT32_MAX ? -1 : (int32_t)id;
    return HX_OK;
}

/* Leaves out ids that are no tokens, as llama.cpp does. The caller frees `ids` in any case. */
static hx_status read_ids(const hx_vocabulary *vocabulary, const hx_gguf *file, const char *key,
                          int32_t **ids, int64_t *count) {
    const int64_t listed = hx_gguf_value_count(file, key);
    if (listed > HX_MAX_TOKENS) {
        return HX_FAIL(HX_ERROR_DATA, "%s has %" PRId64 " ids; the limit is %d", key, listed,
                       HX_MAX_TOKENS);
    }
    int32_t *list = *ids = calloc((size_t)listed + 1, sizeof *list);
    HX_TRY(list ? hx_gguf_get_ints(file, key, HX_GGUF_OPTIONAL, listed, list) : out_of_memory());
    for (int64_t i = 0; i < listed; i++) {
        if (list[i] >= 0 && list[i] < vocabulary->size) {
            list[(*count)++] = list[i];
        }
    }
    return HX_OK;
}

static hx_status mark_listed_ends(hx_vocabulary *vocabulary, const hx_gguf *file, const char *key) {
    int32_t *ids = NULL;
    int64_t count = 0;
    const hx_status status = read_ids(vocabulary, file, key, &ids, &count);
    for (int64_t i = 0; i < count; i++) {
        vocabulary->roles.is_end[ids[i]] = true;
    }
    free(ids);
    return status;
}

static hx_status mark_keyed_ends(hx_vocabulary *vocabulary, const hx_gguf *file) {
    static const char *const ENDS[] = {HX_KEY_EOS_ID, HX_KEY_EOT_ID, HX_KEY_EOM_ID};
    static const char *const FIM_ENDS[] = {HX_KEY_FIM_PADDING_ID, HX_KEY_FIM_REPOSITORY_ID,
                                           HX_KEY_FIM_SEPARATOR_ID};
    for (size_t i = 0; i < HX_COUNT_OF(ENDS); i++) {
        int32_t token = -1;
        HX_TRY(read_id(vocabulary, file, ENDS[i], i == 0 ? 2 : -1, &token));
        if (token >= 0) {
            vocabulary->roles.is_end[token] = true;
        }
    }
    for (size_t i = 0; i < HX_COUNT_OF(FIM_ENDS); i++) {
        int64_t token = -1; /* a wrong one is no reason to refuse a model */
        hx_gguf_get_int(file, FIM_ENDS[i], HX_GGUF_OPTIONAL, 0, vocabulary->size - 1, &token);
        if (token >= 0) {
            vocabulary->roles.is_end[token] = true;
        }
    }
    return mark_listed_ends(vocabulary, file, HX_KEY_EOS_IDS);
}

/* ---- By spelling ---------------------------------------------------------------------------- */

static bool is_bracketed(hx_gguf_text text) {
    return text.length > 2 && ((text.data[0] == '<' && text.data[text.length - 1] == '>') ||
                               (text.data[0] == '[' && text.data[text.length - 1] == ']'));
}

/* Like <|im_start|>. No merge gives a word between bars, so it was added to the vocabulary. */
static bool is_barred_word(hx_gguf_text text) {
    if (text.length < 5 || memcmp(text.data, "<|", 2) != 0 ||
        memcmp(text.data + text.length - 2, "|>", 2) != 0) {
        return false;
    }
    const int first = text.data[2] | ('a' - 'A');
    return first >= 'a' && first <= 'z';
}

static bool has_spelling(const hx_vocabulary *vocabulary, const char *spelling) {
    for (int32_t id = 0; id < vocabulary->size; id++) {
        if (hx_gguf_text_is(hx_string_at(&vocabulary->spellings, id), spelling)) {
            return true;
        }
    }
    return false;
}

static bool is_spelt_as_end(const hx_vocabulary *vocabulary, int32_t id, bool has_channels) {
    const hx_gguf_text spelling = hx_string_at(&vocabulary->spellings, id);
    if (hx_gguf_text_is(spelling, "</s>")) { /* or else HTML's tag */
        return vocabulary->kinds[id] == HX_TOKEN_CONTROL && !hx_is_gemma(vocabulary);
    }
    for (size_t i = 0; i < HX_COUNT_OF(END_SPELLINGS); i++) {
        if (hx_gguf_text_is(spelling, END_SPELLINGS[i])) {
            return true;
        }
    }
    return !has_channels && hx_gguf_text_is(spelling, "<|end|>"); /* gpt-oss goes on after it */
}

/* Fine-tunes often type their new markers as text, which a template could then never write. A key
 * may also name real text, such as a line end, and that stays so. */
static void mark_markers(hx_vocabulary *vocabulary) {
    hx_roles *roles = &vocabulary->roles;
    const bool has_channels =
        has_spelling(vocabulary, "<|channel|>") || has_spelling(vocabulary, "<|calls|>");
    for (int32_t id = 0; id < vocabulary->size; id++) {
        const hx_gguf_text spelling = hx_string_at(&vocabulary->spellings, id);
        int32_t *kind = &vocabulary->kinds[id];
        if (!is_bracketed(spelling) || *kind == HX_TOKEN_BYTE) {
            continue;
        }
        roles->is_end[id] |= is_spelt_as_end(vocabulary, id, has_channels);
        const bool has_role = roles->is_end[id] || id == roles->bos;
        if ((has_role && *kind != HX_TOKEN_UNKNOWN) ||
            (*kind == HX_TOKEN_NORMAL && is_barred_word(spelling))) {
            *kind = HX_TOKEN_CONTROL;
        }
    }
}

hx_status hx_roles_load(hx_vocabulary *vocabulary, const hx_gguf *file) {
    hx_roles *roles = &vocabulary->roles;
    roles->is_end = calloc((size_t)vocabulary->size, sizeof *roles->is_end);
    if (!roles->is_end) {
        return out_of_memory();
    }
    HX_TRY(read_id(vocabulary, file, HX_KEY_UNKNOWN_ID, 0, &roles->unknown));
    HX_TRY(read_id(vocabulary, file, HX_KEY_BOS_ID, 1, &roles->bos));
    HX_TRY(mark_keyed_ends(vocabulary, file));
    mark_markers(vocabulary);
    return read_ids(vocabulary, file, HX_KEY_SUPPRESSED_IDS, &roles->suppressed,
                    &roles->suppressed_count);
}
