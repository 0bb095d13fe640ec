#include "text/vocabulary.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>

#include "text/keys.h"

enum { MAX_VOCABULARY_BYTES = 32 << 20 };

typedef struct hx_merge_slot {
    uint64_t pair; /* 0 in an empty slot */
    hx_merge merge;
} merge_slot;

static hx_status out_of_memory(void) {
    return HX_FAIL(HX_ERROR_MEMORY, "out of memory while loading the vocabulary");
}

/* ---- Look-up -------------------------------------------------------------------------------- */

static uint64_t mix(uint64_t value) {
    value = (value ^ (value >> 32)) * 0x9E3779B97F4A7C15;
    return value ^ (value >> 29);
}

/* Keeps a table at most half full. */
static size_t slot_count(int64_t entries) {
    size_t count = 2;
    while (count < 2 * (size_t)entries) {
        count *= 2;
    }
    return count;
}

/* The slot that holds a spelling, or the empty one where it belongs. */
static int32_t *token_slot_of(const hx_vocabulary *vocabulary, const char *text, size_t length) {
    uint64_t hash = vocabulary->seed;
    for (size_t i = 0; i < length; i++) {
        hash = mix(hash + (uint8_t)text[i]);
    }
    for (size_t at = mix(hash);; at++) {
        int32_t *slot = &vocabulary->token_slots[at & vocabulary->token_mask];
        if (*slot < 0) {
            return slot;
        }
        const hx_gguf_text held = hx_string_at(&vocabulary->spellings, *slot);
        if (held.length == length && memcmp(held.data, text, length) == 0) {
            return slot;
        }
    }
}

int32_t hx_vocabulary_find(const hx_vocabulary *vocabulary, const char *spelling, size_t length) {
    const int32_t token = *token_slot_of(vocabulary, spelling, length);
    return token >= 0 && hx_vocabulary_is_text(vocabulary, token) ? token : -1;
}

static uint64_t pair_of(int32_t left, int32_t right) {
    return (uint64_t)(left + 1) << 32 | (uint32_t)right;
}

static merge_slot *merge_slot_of(const hx_vocabulary *vocabulary, uint64_t pair) {
    for (size_t at = mix(mix(pair + vocabulary->seed));; at++) {
        merge_slot *slot = &vocabulary->merge_slots[at & vocabulary->merge_mask];
        if (slot->pair == pair || slot->pair == 0) {
            return slot;
        }
    }
}

hx_merge hx_vocabulary_find_merge(const hx_vocabulary *vocabulary, int32_t left, int32_t right) {
    const merge_slot *slot = merge_slot_of(vocabulary, pair_of(left, right));
    return slot->pair ? slot->merge : (hx_merge){.token = -1};
}

/* ---- Tokens --------------------------------------------------------------------------------- */

static hx_status read_model(hx_vocabulary *vocabulary, const hx_gguf *file) {
    hx_gguf_text model = {0};
    HX_TRY(hx_gguf_get_text(file, HX_KEY_TOKENIZER, HX_GGUF_REQUIRED, &model));
    vocabulary->byte_level = hx_gguf_text_is(model, "gpt2");
    const bool is_gemma = /* the second is how Ollama writes it */
        hx_gguf_text_is(model, "gemma4") ||
        (hx_gguf_text_is(model, "llama") && hx_gguf_says(file, HX_KEY_PRETOKENIZER, "gemma4"));
    vocabulary->lists_merges = vocabulary->byte_level || is_gemma;
    if (!vocabulary->lists_merges && !hx_gguf_text_is(model, "llama")) {
        return HX_FAIL(HX_ERROR_UNSUPPORTED,
                       HX_KEY_TOKENIZER " is '%.*s'; hexpert has gpt2 (byte-level BPE), "
                                        "llama (SentencePiece) and gemma4",
                       HX_GGUF_TEXT_ARGS(model));
    }
    return HX_OK;
}

static hx_status measure_tokens(hx_gguf_texts tokens, size_t *total) {
    if (tokens.count < 1 || tokens.count > HX_MAX_TOKENS) {
        return HX_FAIL(HX_ERROR_DATA, HX_KEY_TOKENS " has %" PRId64 " tokens, not 1 to %d",
                       tokens.count, HX_MAX_TOKENS);
    }
    for (int64_t id = 0; id < tokens.count; id++) {
        const size_t length = hx_gguf_next_text(&tokens).length;
        if (length > HX_MAX_TOKEN_BYTES) {
            return HX_FAIL(HX_ERROR_DATA,
                           HX_KEY_TOKENS "[%" PRId64 "] has %zu bytes; the limit is %d", id, length,
                           HX_MAX_TOKEN_BYTES);
        }
        *total += length;
    }
    if (*total > MAX_VOCABULARY_BYTES) {
        return HX_FAIL(HX_ERROR_DATA, HX_KEY_TOKENS " has %zu bytes; the limit is %d", *total,
                       MAX_VOCABULARY_BYTES);
    }
    return HX_OK;
}

static hx_status allocate_strings(hx_strings *strings, int32_t count, size_t bytes) {
    strings->data = malloc(bytes + 1);
    strings->starts = calloc((size_t)count + 1, sizeof *strings->starts);
    return strings->data && strings->starts ? HX_OK : out_of_memory();
}

static hx_status read_spellings(hx_vocabulary *vocabulary, const hx_gguf *file) {
    hx_gguf_texts tokens = {0};
    size_t total = 0;
    HX_TRY(hx_gguf_get_texts(file, HX_KEY_TOKENS, HX_GGUF_REQUIRED, &tokens));
    HX_TRY(measure_tokens(tokens, &total));
    vocabulary->size = (int32_t)tokens.count;

    hx_strings *spellings = &vocabulary->spellings;
    HX_TRY(allocate_strings(spellings, vocabulary->size, total));
    for (int32_t id = 0; id < vocabulary->size; id++) {
        const hx_gguf_text text = hx_gguf_next_text(&tokens);
        memcpy(spellings->data + spellings->starts[id], text.data, text.length);
        spellings->starts[id + 1] = spellings->starts[id] + (uint32_t)text.length;
    }
    return HX_OK;
}

static hx_status read_kinds(hx_vocabulary *vocabulary, const hx_gguf *file) {
    int32_t *kinds = vocabulary->kinds = malloc((size_t)vocabulary->size * sizeof *kinds);
    if (!kinds) {
        return out_of_memory();
    }
    for (int32_t id = 0; id < vocabulary->size; id++) {
        kinds[id] = HX_TOKEN_NORMAL;
    }
    HX_TRY(hx_gguf_get_ints(file, HX_KEY_TOKEN_TYPES, HX_GGUF_OPTIONAL, vocabulary->size, kinds));
    for (int32_t id = 0; id < vocabulary->size; id++) {
        if (kinds[id] < HX_TOKEN_NORMAL || kinds[id] > HX_TOKEN_BYTE) {
            return HX_FAIL(HX_ERROR_DATA, HX_KEY_TOKEN_TYPES "[%d] is %d, not 1 to 6", id,
                           kinds[id]);
        }
    }
    return HX_OK;
}

/* Ollama types Gemma's byte tokens as text. */
static void mark_byte_tokens(hx_vocabulary *vocabulary) {
    for (int32_t id = 0; hx_is_gemma(vocabulary) && id < vocabulary->size; id++) {
        const hx_gguf_text text = hx_string_at(&vocabulary->spellings, id);
        if (hx_fallback_byte(text.data, text.length) >= 0) {
            vocabulary->kinds[id] = HX_TOKEN_BYTE;
        }
    }
}

/* Of tokens with the same spelling, the last that may come from text is the one found. */
static hx_status index_spellings(hx_vocabulary *vocabulary) {
    const size_t count = slot_count(vocabulary->size);
    vocabulary->token_mask = count - 1;
    vocabulary->token_slots = malloc(count * sizeof *vocabulary->token_slots);
    if (!vocabulary->token_slots) {
        return out_of_memory();
    }
    memset(vocabulary->token_slots, 0xFF, count * sizeof *vocabulary->token_slots);
    for (int32_t id = 0; id < vocabulary->size; id++) {
        const hx_gguf_text text = hx_string_at(&vocabulary->spellings, id);
        int32_t *slot = token_slot_of(vocabulary, text.data, text.length);
        if (*slot < 0 || hx_vocabulary_is_text(vocabulary, id)) {
            *slot = id;
        }
    }
    return HX_OK;
}

/* ---- What tokens stand for ------------------------------------------------------------------ */

static int unspell_character(const hx_vocabulary *vocabulary, int32_t character) {
    if (vocabulary->byte_level) {
        return hx_spelled_byte(character);
    }
    return character == HX_SPACE_MARK_CHARACTER ? ' ' : -1;
}

/* Never writes more bytes than the spelling has. */
static size_t unspell(const hx_vocabulary *vocabulary, hx_gguf_text text, char *out) {
    size_t written = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t character = 0;
        const size_t step = hx_read_character(text.data + at, text.length - at, &character);
        const int byte = step ? unspell_character(vocabulary, character) : -1;
        out[written++] = (char)(byte < 0 ? text.data[at] : byte);
        at += byte < 0 ? 1 : step;
    }
    return written;
}

static hx_status decode_token(hx_vocabulary *vocabulary, int32_t id) {
    const hx_gguf_text text = hx_string_at(&vocabulary->spellings, id);
    const int32_t kind = vocabulary->kinds[id];
    char *out = vocabulary->bytes.data + vocabulary->bytes.starts[id];
    size_t length = text.length;
    if (kind == HX_TOKEN_BYTE) {
        const int byte = hx_fallback_byte(text.data, text.length);
        if (byte < 0) {
            return HX_FAIL(HX_ERROR_DATA,
                           HX_KEY_TOKEN_TYPES "[%d] says that '%.*s' is a byte like <0x0A>", id,
                           HX_GGUF_TEXT_ARGS(text));
        }
        vocabulary->byte_tokens[byte] = id;
        *out = (char)byte;
        length = 1;
    } else if (kind == HX_TOKEN_NORMAL || (kind == HX_TOKEN_ADDED && !vocabulary->byte_level)) {
        length = unspell(vocabulary, text, out);
    } else {
        memcpy(out, text.data, length);
    }
    vocabulary->bytes.starts[id + 1] = vocabulary->bytes.starts[id] + (uint32_t)length;
    return HX_OK;
}

static hx_status decode_tokens(hx_vocabulary *vocabulary) {
    for (int byte = 0; byte < 256; byte++) {
        char spelling[4];
        const size_t length = hx_spell_byte((uint8_t)byte, spelling);
        vocabulary->byte_tokens[byte] =
            vocabulary->byte_level ? hx_vocabulary_find(vocabulary, spelling, length) : -1;
    }
    HX_TRY(allocate_strings(&vocabulary->bytes, vocabulary->size,
                            vocabulary->spellings.starts[vocabulary->size]));
    for (int32_t id = 0; id < vocabulary->size; id++) {
        HX_TRY(decode_token(vocabulary, id));
    }
    return HX_OK;
}

/* ---- Merges --------------------------------------------------------------------------------- */

/* Enters "left right", and tells whether the two and their join are all tokens. */
static bool add_merge(hx_vocabulary *vocabulary, hx_gguf_text text, int32_t rank) {
    char joined[HX_MAX_TOKEN_BYTES];
    const bool fits = text.length >= 3 && text.length - 1 <= sizeof joined;
    const char *space = fits ? memchr(text.data + 1, ' ', text.length - 1) : NULL;
    if (!space) {
        return false;
    }
    const size_t left_length = (size_t)(space - text.data);
    const size_t right_length = text.length - left_length - 1;
    memcpy(joined, text.data, left_length);
    memcpy(joined + left_length, space + 1, right_length);

    const int32_t left = *token_slot_of(vocabulary, text.data, left_length);
    const int32_t right = *token_slot_of(vocabulary, space + 1, right_length);
    const int32_t token = *token_slot_of(vocabulary, joined, text.length - 1);
    if (left < 0 || right < 0 || token < 0) {
        return false;
    }
    merge_slot *slot = merge_slot_of(vocabulary, pair_of(left, right));
    if (hx_vocabulary_is_text(vocabulary, token)) {
        *slot = (merge_slot){pair_of(left, right), {token, (float)rank}};
    }
    return true;
}

static hx_status read_merges(hx_vocabulary *vocabulary, const hx_gguf *file) {
    hx_gguf_texts merges = {0};
    HX_TRY(hx_gguf_get_texts(file, HX_KEY_MERGES, HX_GGUF_REQUIRED, &merges));
    if (merges.count > HX_MAX_MERGES) {
        return HX_FAIL(HX_ERROR_DATA, HX_KEY_MERGES " has %" PRId64 " merges; the limit is %d",
                       merges.count, HX_MAX_MERGES);
    }
    const int32_t count = (int32_t)merges.count;
    vocabulary->merge_mask = slot_count(count) - 1;
    vocabulary->merge_slots = calloc(vocabulary->merge_mask + 1, sizeof(merge_slot));
    if (!vocabulary->merge_slots) {
        return out_of_memory();
    }
    for (int32_t rank = 0; rank < count; rank++) {
        const hx_gguf_text text = hx_gguf_next_text(&merges);
        if (!add_merge(vocabulary, text, rank)) {
            return HX_FAIL(HX_ERROR_DATA,
                           HX_KEY_MERGES "[%d] is '%.*s', which is not two tokens that "
                                         "join into a third",
                           rank, HX_GGUF_TEXT_ARGS(text));
        }
    }
    return HX_OK;
}

static hx_status read_scores(hx_vocabulary *vocabulary, const hx_gguf *file) {
    vocabulary->scores = calloc((size_t)vocabulary->size, sizeof *vocabulary->scores);
    if (!vocabulary->scores) {
        return out_of_memory();
    }
    return hx_gguf_get_floats(file, HX_KEY_SCORES, HX_GGUF_OPTIONAL, vocabulary->size,
                              vocabulary->scores);
}

hx_status hx_vocabulary_load(hx_vocabulary *vocabulary, const hx_gguf *file) {
    if (getrandom(&vocabulary->seed, sizeof vocabulary->seed, GRND_NONBLOCK) < 0) {
        vocabulary->seed = (uintptr_t)vocabulary;
    }
    HX_TRY(read_model(vocabulary, file));
    HX_TRY(read_spellings(vocabulary, file));
    HX_TRY(read_kinds(vocabulary, file));
    mark_byte_tokens(vocabulary);
    HX_TRY(hx_roles_load(vocabulary, file));
    HX_TRY(index_spellings(vocabulary));
    HX_TRY(decode_tokens(vocabulary));
    return vocabulary->lists_merges ? read_merges(vocabulary, file) : read_scores(vocabulary, file);
}

void hx_vocabulary_free(hx_vocabulary *vocabulary) {
    free(vocabulary->spellings.data);
    free(vocabulary->spellings.starts);
    free(vocabulary->bytes.data);
    free(vocabulary->bytes.starts);
    free(vocabulary->kinds);
    free(vocabulary->roles.is_end);
    free(vocabulary->roles.suppressed);
    free(vocabulary->scores);
    free(vocabulary->token_slots);
    free(vocabulary->merge_slots);
}
