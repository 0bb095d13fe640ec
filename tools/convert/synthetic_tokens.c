/* A made-up byte-level BPE vocabulary: the 256 bytes, then strings of lowercase letters with or
 * without a leading space, shortest first, and last the end of text. */
#include <stdlib.h>

#include "base/status.h"
#include "convert/synthetic.h"
#include "text/keys.h"

enum { BYTES = 256, LETTERS = 26, NORMAL_TOKEN = 1, CONTROL_TOKEN = 3 };

/* Eight letters would be needed only past 2^32 tokens. */
typedef struct spelling {
    char token[12];
    char merge[12];
} spelling;

typedef struct vocabulary {
    spelling *spellings;
    hx_gguf_text *tokens;
    hx_gguf_text *merges; /* the one that makes each token */
    int32_t *types;
} vocabulary;

/* Byte-level BPE writes the bytes that don't print as the characters from U+0100 on. */
static void spell_bytes(const vocabulary *words) {
    int next_stand_in = BYTES;
    for (int byte = 0; byte < BYTES; byte++) {
        const bool prints = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        const int character = prints ? byte : next_stand_in++;
        char *text = words->spellings[byte].token;
        text[0] = (char)(character < 0x80 ? character : 0xc0 | character >> 6);
        text[1] = (char)(character < 0x80 ? 0 : 0x80 | (character & 0x3f));
        words->tokens[byte] = (hx_gguf_text){text, strlen(text)};
    }
}

/* The tokens that get a letter appended, in turn: the space, the letters, then the results. */
static int64_t stem_token(int64_t index) {
    if (index <= LETTERS) {
        return index == 0 ? ' ' : 'a' + index - 1;
    }
    return BYTES + index - LETTERS - 1;
}

static void spell_word(const vocabulary *words, int64_t id) {
    const hx_gguf_text stem = words->tokens[stem_token((id - BYTES) / LETTERS)];
    const char letter = (char)('a' + (id - BYTES) % LETTERS);
    spelling *own = &words->spellings[id];
    memcpy(own->token, stem.data, stem.length);
    memcpy(own->merge, stem.data, stem.length);
    own->token[stem.length] = letter;
    own->merge[stem.length] = ' ';
    own->merge[stem.length + 1] = letter;
    words->tokens[id] = (hx_gguf_text){own->token, stem.length + 1};
    words->merges[id] = (hx_gguf_text){own->merge, stem.length + 2};
}

static void put_vocabulary(const vocabulary *words, int64_t size, hx_gguf_writer *writer) {
    static const char end_of_text[] = "<|endoftext|>";
    const int64_t last = size - 1;
    spell_bytes(words);
    for (int64_t id = BYTES; id < last; id++) {
        spell_word(words, id);
    }
    words->tokens[last] = (hx_gguf_text){end_of_text, strlen(end_of_text)};
    for (int64_t id = 0; id < size; id++) {
        words->types[id] = id == last ? CONTROL_TOKEN : NORMAL_TOKEN;
    }
    hx_gguf_put_string(writer, HX_KEY_TOKENIZER, "gpt2");
    hx_gguf_put_string(writer, HX_KEY_PRETOKENIZER, "gpt-2");
    hx_gguf_put_texts(writer, HX_KEY_TOKENS, words->tokens, size);
    hx_gguf_put_i32s(writer, HX_KEY_TOKEN_TYPES, words->types, size);
    hx_gguf_put_texts(writer, HX_KEY_MERGES, words->merges + BYTES, last - BYTES);
    hx_gguf_put_u32(writer, HX_KEY_BOS_ID, (uint32_t)last);
    hx_gguf_put_u32(writer, HX_KEY_EOS_ID, (uint32_t)last);
    hx_gguf_put_bool(writer, HX_KEY_ADDS_BOS, false);
}

hx_status hx_put_synthetic_vocabulary(int64_t size, hx_gguf_writer *writer) {
    HX_REQUIRE(size > BYTES, "a byte-level vocabulary needs more than %d tokens", BYTES);
    const vocabulary words = {
        .spellings = calloc((size_t)size, sizeof *words.spellings),
        .tokens = calloc((size_t)size, sizeof *words.tokens),
        .merges = calloc((size_t)size, sizeof *words.merges),
        .types = calloc((size_t)size, sizeof *words.types),
    };
    const bool has_memory = words.spellings && words.tokens && words.merges && words.types;
    if (has_memory) {
        put_vocabulary(&words, size, writer);
    }
    free(words.spellings);
    free(words.tokens);
    free(words.merges);
    free(words.types);
    return has_memory ? HX_OK : HX_FAIL(HX_ERROR_MEMORY, "out of memory for the vocabulary");
}
