/* The ways in which model families cut text into words before byte-level BPE. */
#ifndef HX_TEXT_PRETOKENIZERS_H
#define HX_TEXT_PRETOKENIZERS_H

#include "base/status.h"
#include "gguf/gguf.h"
#include "text/keys.h"

enum { HX_MAX_SPLIT_STAGES = 6, HX_MAX_PRETOKENIZER_NAMES = 4 };

/* What Hugging Face's ByteLevel and Digits steps amount to. */
#define HX_BYTE_LEVEL_PATTERN                                                                      \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define HX_DIGIT_PATTERN "\\p{N}"

/* Kimi's classes, which PCRE2 has to be given in another form. */
#define HX_UPPER_BUT_HAN "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define HX_LOWER_BUT_HAN "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"

typedef struct hx_pretokenizer {
    /* Values of tokenizer.ggml.pre, ended by NULL. Conversion writes the first. */
    const char *names[HX_MAX_PRETOKENIZER_NAMES];
    /* As the family's tokenizer.json has them. Each cuts the pieces that the one before it left
     * into its matches and the gaps between them. */
    const char *patterns[HX_MAX_SPLIT_STAGES];
    bool nfc;         /* the text is normalized first */
    bool whole_words; /* a word that is a token is taken as it is, whatever the merges say */
    bool adds_bos;    /* unless the file says otherwise */
} hx_pretokenizer;

/* NULL past the last. */
const hx_pretokenizer *hx_pretokenizer_at(size_t index);

/* NULL if there is none. */
const hx_pretokenizer *hx_pretokenizer_named(hx_gguf_text name);

/* Adds the list of names to the latest error. */
hx_status hx_refuse_pretokenizer(void);

#endif
