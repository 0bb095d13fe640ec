#include "text/pretokenizers.h"

#define CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define WORD_LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define WORDS_WITH(digits)                                                                         \
    CONTRACTIONS "|" WORD_LEAD "\\p{L}+|" digits "|" SYMBOLS "[\\r\\n]*|" SPACES

#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED_WORDS(upper, lower, ending)                                                          \
    WORD_LEAD upper "*" lower "+" ending "|" WORD_LEAD upper "+" lower "*" ending
#define TEKKEN_WORDS CASED_WORDS(UPPER, LOWER, "") "|\\p{N}|" SYMBOLS "[\\r\\n/]*|" SPACES
#define O200K_WORDS                                                                                \
    CASED_WORDS(UPPER, LOWER, CONTRACTIONS "?") "|\\p{N}{1,3}|" SYMBOLS "[\\r\\n/]*|" SPACES
#define KIMI_WORDS                                                                                 \
    "[\\p{Han}]+|" CASED_WORDS(HX_UPPER_BUT_HAN, HX_LOWER_BUT_HAN,                                 \
                               CONTRACTIONS "?") "|\\p{N}{1,3}|" SYMBOLS "[\\r\\n]*|" SPACES
#define QWEN35_WORDS                                                                               \
    CONTRACTIONS "|" WORD_LEAD "[\\p{L}\\p{M}]+|\\p{N}| "                                          \
                 "?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES

#define DEEPSEEK_CASED_LETTERS                                                                     \
    "\\x{B5}\\x{C0}-\\x{D6}\\x{D8}-\\x{F6}\\x{F8}-\\x{1BA}\\x{1BC}-\\x{1BF}\\x{1C4}-\\x{293}"      \
    "\\x{295}-\\x{2AF}\\x{370}-\\x{373}\\x{376}\\x{377}\\x{37B}-\\x{37D}\\x{37F}\\x{386}"          \
    "\\x{388}-\\x{38A}\\x{38C}\\x{38E}-\\x{3A1}\\x{3A3}-\\x{3F5}\\x{3F7}-\\x{481}"                 \
    "\\x{48A}-\\x{52F}\\x{531}-\\x{556}\\x{10A0}-\\x{10C5}\\x{13A0}-\\x{13F5}"                     \
    "\\x{13F8}-\\x{13FD}\\x{1C90}-\\x{1CBA}\\x{1CBD}-\\x{1CBF}\\x{1D00}-\\x{1D2B}"                 \
    "\\x{1D6B}-\\x{1D77}\\x{1D79}-\\x{1D9A}\\x{1E00}-\\x{1F15}\\x{1F18}-\\x{1F1D}"                 \
    "\\x{1F20}-\\x{1F45}\\x{1F48}-\\x{1F4D}\\x{1F50}-\\x{1F57}\\x{1F59}\\x{1F5B}\\x{1F5D}"         \
    "\\x{1F5F}-\\x{1F7D}\\x{1F80}-\\x{1FB4}\\x{1FB6}-\\x{1FBC}\\x{1FBE}\\x{1FC2}-\\x{1FC4}"        \
    "\\x{1FC6}-\\x{1FCC}\\x{1FD0}-\\x{1FD3}\\x{1FD6}-\\x{1FDB}\\x{1FE0}-\\x{1FEC}"                 \
    "\\x{1FF2}-\\x{1FF4}\\x{1FF6}-\\x{1FFC}\\x{2102}\\x{2107}\\x{210A}-\\x{2113}\\x{2115}"         \
    "\\x{2119}-\\x{211D}\\x{2124}\\x{2126}\\x{2128}\\x{212A}-\\x{212D}\\x{212F}-\\x{2134}"         \
    "\\x{2139}\\x{213C}-\\x{213F}\\x{2145}-\\x{2149}\\x{214E}\\x{2183}\\x{2184}"                   \
    "\\x{2C00}-\\x{2C7B}\\x{2C7E}-\\x{2CE4}\\x{2CEB}-\\x{2CEE}\\x{2CF2}\\x{2CF3}"                  \
    "\\x{A640}-\\x{A66D}\\x{A680}-\\x{A69B}\\x{A722}-\\x{A76F}\\x{A771}-\\x{A787}"                 \
    "\\x{A78B}-\\x{A78E}\\x{AB70}-\\x{ABBF}\\x{FB00}-\\x{FB06}\\x{FB13}-\\x{FB17}"                 \
    "\\x{FF21}-\\x{FF3A}\\x{FF41}-\\x{FF5A}\\x{10400}-\\x{1044F}\\x{104B0}-\\x{104D3}"             \
    "\\x{104D8}-\\x{104FB}\\x{10C80}-\\x{10CB2}\\x{10CC0}-\\x{10CF2}\\x{118A0}-\\x{118DF}"         \
    "\\x{1E900}-\\x{1E943}"
#define DEEPSEEK_WORDS "\\s?[A-Za-z" DEEPSEEK_CASED_LETTERS "]+"
#define DEEPSEEK_PUNCTUATION                                                                       \
    "\\s?[!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}\\x{3000}-\\x{3002}]+"
#define DEEPSEEK_ASIAN "[\\x{4E00}-\\x{9FA5}\\x{800}-\\x{4E00}\\x{AC00}-\\x{D7FF}]+"
#define DEEPSEEK_V3_ASIAN "[\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{309F}\\x{30A0}-\\x{30FF}]+"
#define DEEPSEEK_V3_WORDS                                                                          \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|"                                       \
    "[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES

static const hx_pretokenizer pretokenizers[] = {
    {
        .names = {"gpt-2"},
        .patterns = {HX_BYTE_LEVEL_PATTERN},
    },
    {
        .names = {"smollm", "starcoder", "refact"},
        .patterns = {HX_DIGIT_PATTERN, HX_BYTE_LEVEL_PATTERN},
    },
    {
        .names = {"glm4"}, /* conversion takes the next, which is the same but for its BOS */
        .patterns = {WORDS_WITH("\\p{N}{1,3}")},
        .whole_words = true,
    },
    {
        .names = {"llama-bpe", "llama3", "llama-v3"},
        .patterns = {WORDS_WITH("\\p{N}{1,3}")},
        .whole_words = true,
        .adds_bos = true,
    },
    {
        .names = {"dbrx", "smaug-bpe"},
        .patterns = {WORDS_WITH("\\p{N}{1,3}")},
    },
    {
        .names = {"qwen2", "deepseek-r1-qwen"},
        .patterns = {WORDS_WITH("\\p{N}")},
        .nfc = true,
    },
    {
        .names = {"qwen35"},
        .patterns = {QWEN35_WORDS},
        .nfc = true,
    },
    {
        .names = {"gpt-4o", "inkling2"},
        .patterns = {O200K_WORDS},
        .whole_words = true,
    },
    {
        .names = {"minimax-m2"},
        .patterns = {O200K_WORDS},
        .nfc = true,
    },
    {
        .names = {"kimi-k2"},
        .patterns = {KIMI_WORDS},
        .whole_words = true,
    },
    {
        .names = {"tekken", "pixtral"},
        .patterns = {TEKKEN_WORDS},
        .whole_words = true,
        .adds_bos = true,
    },
    {
        .names = {"deepseek-llm"},
        .patterns = {"[\\r\\n]", DEEPSEEK_WORDS, DEEPSEEK_PUNCTUATION, "\\s+$", DEEPSEEK_ASIAN,
                     HX_DIGIT_PATTERN},
    },
    {
        .names = {"deepseek-coder"},
        .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_ASIAN, HX_DIGIT_PATTERN},
    },
    {
        .names = {"deepseek-v3"},
        .patterns = {"\\p{N}{1,3}", DEEPSEEK_V3_ASIAN, DEEPSEEK_V3_WORDS},
    },
};

const hx_pretokenizer *hx_pretokenizer_at(size_t index) {
    return index < HX_COUNT_OF(pretokenizers) ? &pretokenizers[index] : NULL;
}

const hx_pretokenizer *hx_pretokenizer_named(hx_gguf_text name) {
    for (size_t i = 0; i < HX_COUNT_OF(pretokenizers); i++) {
        for (const char *const *known = pretokenizers[i].names; *known; known++) {
            if (hx_gguf_text_is(name, *known)) {
                return &pretokenizers[i];
            }
        }
    }
    return NULL;
}

hx_status hx_refuse_pretokenizer(void) {
    const char *separator = "; hexpert has ";
    for (size_t i = 0; i < HX_COUNT_OF(pretokenizers); i++) {
        for (const char *const *known = pretokenizers[i].names; *known; known++) {
            hx_set_error("%s%s%s", hx_last_error(), separator, *known);
            separator = ", ";
        }
    }
    return HX_ERROR_UNSUPPORTED;
}
