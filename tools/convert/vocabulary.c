#include "convert/vocabulary.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "convert/vocabulary_parts.h"
#include "text/alphabet.h"

enum { MAX_JSON_BYTES = 128 << 20, MAX_TEMPLATE_BYTES = 1 << 20, PAD_CAPACITY = 20 };

/* The arrays that go into the file, and the memory behind them. */
typedef struct tables {
    int32_t *kinds;
    float *scores;
    char *padding;
    hx_gguf_text *merges;
    char *merge_text;
} tables;

static hx_status out_of_memory(void) {
    return HX_FAIL(HX_ERROR_MEMORY, "out of memory while converting the tokenizer");
}

/* ---- Files ---------------------------------------------------------------------------------- */

/* Leaves `json` NULL if there is no such file. */
static hx_status read_json(const char *folder, const char *name, json_t **json) {
    if (!hx_folder_has(folder, name)) {
        return HX_OK;
    }
    return hx_blame_file(folder, name, hx_json_load(folder, name, MAX_JSON_BYTES, json));
}

static hx_status read_source(hx_tokenizer_source *source) {
    HX_TRY(read_json(source->folder, "tokenizer.json", &source->tokenizer));
    if (!source->tokenizer) {
        return HX_FAIL(HX_ERROR_DATA,
                       "%s has no tokenizer.json; transformers writes one with "
                       "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)",
                       source->folder);
    }
    const json_t *model = source->model = json_object_get(source->tokenizer, "model");
    /* The oldest files have no model.type. */
    if ((json_object_get(model, "type") && !hx_json_says(model, "type", "BPE")) ||
        !json_is_object(json_object_get(model, "vocab")) ||
        !json_is_array(json_object_get(model, "merges")) ||
        json_string_length(json_object_get(model, "continuing_subword_prefix")) > 0 ||
        json_string_length(json_object_get(model, "end_of_word_suffix")) > 0) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED, "the model in tokenizer.json is not plain BPE with a "
                                             "vocab and merges, which is all that hexpert has");
    }
    HX_TRY(read_json(source->folder, "tokenizer_config.json", &source->settings));
    HX_TRY(read_json(source->folder, "special_tokens_map.json", &source->roles));
    HX_TRY(read_json(source->folder, "config.json", &source->config));
    return read_json(source->folder, "generation_config.json", &source->generation);
}

/* ---- Tokens --------------------------------------------------------------------------------- */

static hx_status place_token(hx_tokenizer_source *source, hx_gguf_text spelling,
                             const json_t *number, int64_t *id) {
    *id = hx_json_id(number, HX_MAX_TOKENS);
    if (*id < 0 || !spelling.data || spelling.length > HX_MAX_TOKEN_BYTES) {
        return HX_FAIL(HX_ERROR_DATA,
                       "tokenizer.json has a token '%.60s' that lacks an id below %d, or a text "
                       "of at most %d bytes",
                       spelling.data ? spelling.data : "", HX_MAX_TOKENS, HX_MAX_TOKEN_BYTES);
    }
    if (source->spellings[*id].data && !hx_same_text(source->spellings[*id], spelling)) {
        return HX_FAIL(HX_ERROR_DATA, "tokenizer.json gives id %" PRId64 " to '%.60s' and '%.60s'",
                       *id, source->spellings[*id].data, spelling.data);
    }
    source->spellings[*id] = spelling;
    source->size = hx_max(source->size, *id + 1);
    return HX_OK;
}

/* Checkpoints often leave "special" off markers such as <|fim_prefix|>, which text must not give.
 */
static bool looks_like_marker(hx_gguf_text text) {
    const char *wide_bar = "<\xEF\xBD\x9C";
    return text.length > 4 && text.data[text.length - 1] == '>' &&
           (memcmp(text.data, "<|", 2) == 0 || memcmp(text.data, wide_bar, 4) == 0);
}

static hx_status place_added_token(hx_tokenizer_source *source, const json_t *token,
                                   int32_t *kinds) {
    const hx_gguf_text spelling = hx_json_text(json_object_get(token, "content"));
    int64_t id = 0;
    HX_TRY(place_token(source, spelling, json_object_get(token, "id"), &id));
    if (kinds[id] == HX_TOKEN_BYTE) {
        return HX_OK;
    }
    const bool control =
        json_is_true(json_object_get(token, "special")) || looks_like_marker(spelling);
    const json_t *unknown = json_object_get(source->model, "unk_token");
    kinds[id] = control ? HX_TOKEN_CONTROL : HX_TOKEN_ADDED;
    if (hx_same_text(spelling, hx_json_text(unknown)) &&
        json_is_true(json_object_get(source->model, "byte_fallback"))) {
        kinds[id] = HX_TOKEN_UNKNOWN;
    }
    return HX_OK;
}

static hx_status place_tokens(hx_tokenizer_source *source, int32_t *kinds) {
    const bool byte_fallback = json_is_true(json_object_get(source->model, "byte_fallback"));
    json_t *vocab = json_object_get(source->model, "vocab");
    for (void *entry = json_object_iter(vocab); entry;
         entry = json_object_iter_next(vocab, entry)) {
        const char *key = json_object_iter_key(entry);
        const hx_gguf_text spelling = {key, strlen(key)};
        int64_t id = 0;
        HX_TRY(place_token(source, spelling, json_object_iter_value(entry), &id));
        const bool is_byte = byte_fallback && hx_fallback_byte(key, spelling.length) >= 0;
        kinds[id] = is_byte ? HX_TOKEN_BYTE : HX_TOKEN_NORMAL;
    }
    const json_t *added = json_object_get(source->tokenizer, "added_tokens");
    for (size_t i = 0; i < json_array_size(added); i++) {
        HX_TRY(place_added_token(source, json_array_get(added, i), kinds));
    }
    return HX_OK;
}

static hx_status pad_tokens(hx_tokenizer_source *source, tables *t, int64_t model_size) {
    if (source->size == 0 || (model_size > 0 && source->size > model_size)) {
        return HX_FAIL(HX_ERROR_DATA,
                       "tokenizer.json has %" PRId64 " tokens and the model has %" PRId64
                       "; they are not from one checkpoint",
                       source->size, model_size);
    }
    source->size = hx_max(source->size, model_size);
    if (!(t->padding = malloc((size_t)source->size * PAD_CAPACITY))) {
        return out_of_memory();
    }
    for (int32_t id = 0; id < source->size; id++) {
        if (!source->spellings[id].data) {
            char *name = t->padding + (size_t)id * PAD_CAPACITY;
            const int length = snprintf(name, PAD_CAPACITY, "[PAD%d]", id);
            source->spellings[id] = (hx_gguf_text){name, (size_t)length};
            t->kinds[id] = HX_TOKEN_UNUSED;
        }
    }
    return HX_OK;
}

/* ---- Merges --------------------------------------------------------------------------------- */

typedef struct merge {
    hx_gguf_text left;
    hx_gguf_text right;
    int64_t token;
} merge;

static int64_t find_token(const hx_tokenizer_source *source, hx_gguf_text left,
                          hx_gguf_text right) {
    char joined[HX_MAX_TOKEN_BYTES + 1];
    if (!left.data || !right.data || left.length + right.length > HX_MAX_TOKEN_BYTES) {
        return -1;
    }
    memcpy(joined, left.data, left.length);
    memcpy(joined + left.length, right.data, right.length);
    joined[left.length + right.length] = '\0';
    const json_t *vocab = json_object_get(source->model, "vocab");
    return hx_json_id(json_object_get(vocab, joined), source->size);
}

/* A merge is ["left", "right"], or "left right" in older files. */
static hx_status read_merge(const hx_tokenizer_source *source, size_t rank, merge *m) {
    const json_t *entry = json_array_get(json_object_get(source->model, "merges"), rank);
    const hx_gguf_text text = hx_json_text(entry);
    const char *space = text.data ? memchr(text.data, ' ', text.length) : NULL;
    if (space) {
        m->left = (hx_gguf_text){text.data, (size_t)(space - text.data)};
        m->right = (hx_gguf_text){space + 1, text.length - m->left.length - 1};
    } else {
        m->left = hx_json_text(json_array_get(entry, 0));
        m->right = hx_json_text(json_array_get(entry, 1));
    }
    const hx_gguf_text nothing = {"", 0};
    m->token = find_token(source, m->left, m->right);
    if (m->token < 0 || find_token(source, m->left, nothing) < 0 ||
        find_token(source, m->right, nothing) < 0) {
        return HX_FAIL(
            HX_ERROR_DATA,
            "model.merges[%zu] of tokenizer.json is not two tokens that join into a third", rank);
    }
    return HX_OK;
}

static hx_status put_merges(const hx_tokenizer_source *source, size_t count, tables *t,
                            hx_gguf_writer *writer) {
    merge m;
    size_t total = 0;
    for (size_t rank = 0; rank < count; rank++) {
        HX_TRY(read_merge(source, rank, &m));
        total += m.left.length + 1 + m.right.length;
    }
    t->merges = malloc((count + 1) * sizeof *t->merges);
    char *out = t->merge_text = malloc(total + 1);
    if (!t->merges || !out) {
        return out_of_memory();
    }
    for (size_t rank = 0; rank < count; rank++) {
        HX_TRY(read_merge(source, rank, &m));
        t->merges[rank] = (hx_gguf_text){out, m.left.length + 1 + m.right.length};
        out = mempcpy(out, m.left.data, m.left.length);
        *out++ = ' ';
        out = mempcpy(out, m.right.data, m.right.length);
    }
    hx_gguf_put_texts(writer, HX_KEY_MERGES, t->merges, (int64_t)count);
    return HX_OK;
}

/* SentencePiece ranks tokens, not pairs: a token scores by the first merge that makes it. */
static hx_status put_scores(const hx_tokenizer_source *source, size_t count, tables *t,
                            hx_gguf_writer *writer) {
    if (!(t->scores = malloc((size_t)source->size * sizeof *t->scores))) {
        return out_of_memory();
    }
    for (int64_t id = 0; id < source->size; id++) {
        t->scores[id] = -(float)count;
    }
    for (size_t rank = count; rank-- > 0;) {
        merge m;
        HX_TRY(read_merge(source, rank, &m));
        t->scores[m.token] = -(float)rank;
    }
    hx_gguf_put_f32s(writer, HX_KEY_SCORES, t->scores, source->size);
    return HX_OK;
}

/* ---- Chat templates ------------------------------------------------------------------------- */

/* One template, or a list of {"name": ..., "template": ...}. */
static void put_listed_templates(const json_t *templates, hx_gguf_writer *writer) {
    if (json_is_string(templates)) {
        hx_gguf_put_text(writer, HX_KEY_CHAT_TEMPLATE, hx_json_text(templates));
    }
    const char *const names[] = {"default", "tool_use"};
    const char *const keys[] = {HX_KEY_CHAT_TEMPLATE, HX_KEY_TOOL_TEMPLATE};
    for (size_t n = 0; n < HX_COUNT_OF(names); n++) {
        for (size_t i = 0; i < json_array_size(templates); i++) {
            const json_t *entry = json_array_get(templates, i);
            const json_t *text = json_object_get(entry, "template");
            if (hx_json_says(entry, "name", names[n]) && json_is_string(text)) {
                hx_gguf_put_text(writer, keys[n], hx_json_text(text));
                break;
            }
        }
    }
}

static hx_status put_template_file(hx_input input, hx_gguf_writer *writer) {
    if (input.size > MAX_TEMPLATE_BYTES) {
        return HX_FAIL(HX_ERROR_DATA, "it is longer than %d bytes", MAX_TEMPLATE_BYTES);
    }
    char *text = calloc((size_t)input.size + 1, 1);
    const hx_status status = text ? hx_input_read(input, 0, input.size, text) : out_of_memory();
    if (status == HX_OK) {
        const size_t mark = strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
        hx_gguf_put_string(writer, HX_KEY_CHAT_TEMPLATE, text + mark);
    }
    free(text);
    return status;
}

static hx_status put_chat_template(const hx_tokenizer_source *source, hx_gguf_writer *writer) {
    const char *name = "chat_template.jinja";
    if (!hx_folder_has(source->folder, name)) {
        put_listed_templates(json_object_get(source->settings, "chat_template"), writer);
        return HX_OK;
    }
    hx_input input;
    hx_status status = hx_input_open(source->folder, name, &input);
    if (status == HX_OK) {
        status = put_template_file(input, writer);
        close(input.descriptor);
    }
    return hx_blame_file(source->folder, name, status);
}

static void put_sampling_defaults(const json_t *generation, hx_gguf_writer *writer) {
    static const char *const KEYS[][2] = {
        {"temperature", HX_KEY_TEMPERATURE},
        {"top_p", HX_KEY_TOP_P},
        {"min_p", HX_KEY_MIN_P},
        {"repetition_penalty", HX_KEY_REPETITION_PENALTY},
    };
    for (size_t i = 0; i < HX_COUNT_OF(KEYS); i++) {
        const json_t *value = json_object_get(generation, KEYS[i][0]);
        if (json_is_number(value) && fabs(json_number_value(value)) <= FLT_MAX) {
            hx_gguf_put_f32(writer, KEYS[i][1], (float)json_number_value(value));
        }
    }
    const int64_t top_k = hx_json_id(json_object_get(generation, "top_k"), INT32_MAX);
    if (top_k >= 0) {
        hx_gguf_put_i32(writer, HX_KEY_TOP_K, (int32_t)top_k);
    }
}

static hx_status convert(hx_tokenizer_source *source, tables *t, int64_t model_size,
                         hx_gguf_writer *writer) {
    HX_TRY(read_source(source));
    const size_t merges = json_array_size(json_object_get(source->model, "merges"));
    if (model_size > HX_MAX_TOKENS || merges > HX_MAX_MERGES) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       "vocab_size is %" PRId64 " with %zu merges; the limits are %d and %d",
                       model_size, merges, HX_MAX_TOKENS, HX_MAX_MERGES);
    }
    source->spellings = calloc(HX_MAX_TOKENS, sizeof *source->spellings);
    t->kinds = calloc(HX_MAX_TOKENS, sizeof *t->kinds);
    if (!source->spellings || !t->kinds) {
        return out_of_memory();
    }
    HX_TRY(place_tokens(source, t->kinds));
    HX_TRY(pad_tokens(source, t, model_size));

    bool lists_merges = false;
    HX_TRY(hx_put_tokenizer_steps(source, writer, &lists_merges));
    hx_gguf_put_texts(writer, HX_KEY_TOKENS, source->spellings, source->size);
    hx_gguf_put_i32s(writer, HX_KEY_TOKEN_TYPES, t->kinds, source->size);
    HX_TRY((lists_merges ? put_merges : put_scores)(source, merges, t, writer));
    HX_TRY(hx_put_token_roles(source, writer));
    put_sampling_defaults(source->generation, writer);
    return put_chat_template(source, writer);
}

hx_status hx_convert_vocabulary(const char *folder, int64_t model_size, hx_gguf_writer *writer) {
    hx_tokenizer_source source = {.folder = folder};
    tables t = {0};
    const hx_status status = convert(&source, &t, model_size, writer);
    free(t.kinds);
    free(t.scores);
    free(t.padding);
    free(t.merges);
    free(t.merge_text);
    free(source.spellings);
    json_decref(source.tokenizer);
    json_decref(source.settings);
    json_decref(source.roles);
    json_decref(source.config);
    json_decref(source.generation);
    return status;
}
