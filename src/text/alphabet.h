/* How vocabularies spell bytes, and the kinds of token that GGUF tells apart. */
#ifndef HX_TEXT_ALPHABET_H
#define HX_TEXT_ALPHABET_H

#include <stddef.h>
#include <stdint.h>

/* The numbers are those of tokenizer.ggml.token_type. */
typedef enum hx_token_kind {
    HX_TOKEN_NORMAL = 1,
    HX_TOKEN_UNKNOWN = 2,
    HX_TOKEN_CONTROL = 3,
    HX_TOKEN_ADDED = 4, /* found by its spelling before the text is split, like <think> */
    HX_TOKEN_UNUSED = 5,
    HX_TOKEN_BYTE = 6,
} hx_token_kind;

/* The largest vocabularies in use have 262,144 tokens, 515,000 merges and tokens of 1,024 bytes. */
enum { HX_MAX_TOKENS = 1 << 20, HX_MAX_MERGES = 1 << 21, HX_MAX_TOKEN_BYTES = 4096 };

/* SentencePiece's spelling of a space. */
#define HX_SPACE_MARK "\xE2\x96\x81"
enum { HX_SPACE_MARK_CHARACTER = 0x2581, HX_SPACE_MARK_BYTES = sizeof HX_SPACE_MARK - 1 };

/* Byte-level BPE spells a printable Latin-1 byte as itself, and the 68 others, in order, as the
 * characters from U+0100 on. Writes one or two bytes of UTF-8, and gives their number. */
size_t hx_spell_byte(uint8_t byte, char *spelling);

/* The byte that a character of that alphabet spells, or -1. */
int hx_spelled_byte(int32_t character);

/* The byte that a SentencePiece token such as <0x0A> stands for, or -1. */
int hx_fallback_byte(const char *spelling, size_t length);

/* The length of the UTF-8 character at the start of `text`, or 0 if it is invalid or cut off. */
size_t hx_read_character(const char *text, size_t length, int32_t *character);

#endif
