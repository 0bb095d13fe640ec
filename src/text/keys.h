/* The GGUF keys that describe a model's text, for both the code that reads and that writes them. */
#ifndef HX_TEXT_KEYS_H
#define HX_TEXT_KEYS_H

#define HX_KEY_TOKENIZER "tokenizer.ggml.model"
#define HX_KEY_PRETOKENIZER "tokenizer.ggml.pre"
#define HX_KEY_TOKENS "tokenizer.ggml.tokens"
#define HX_KEY_TOKEN_TYPES "tokenizer.ggml.token_type"
#define HX_KEY_MERGES "tokenizer.ggml.merges"
#define HX_KEY_SCORES "tokenizer.ggml.scores"
#define HX_KEY_ADDS_SPACE "tokenizer.ggml.add_space_prefix"
#define HX_KEY_ADDS_BOS "tokenizer.ggml.add_bos_token"
#define HX_KEY_ADDS_EOS "tokenizer.ggml.add_eos_token"

#define HX_KEY_BOS_ID "tokenizer.ggml.bos_token_id"
#define HX_KEY_EOS_ID "tokenizer.ggml.eos_token_id"
#define HX_KEY_EOT_ID "tokenizer.ggml.eot_token_id"
#define HX_KEY_EOM_ID "tokenizer.ggml.eom_token_id"
#define HX_KEY_UNKNOWN_ID "tokenizer.ggml.unknown_token_id"
#define HX_KEY_PADDING_ID "tokenizer.ggml.padding_token_id"
#define HX_KEY_FIM_PADDING_ID "tokenizer.ggml.fim_pad_token_id"
#define HX_KEY_FIM_REPOSITORY_ID "tokenizer.ggml.fim_rep_token_id"
#define HX_KEY_FIM_SEPARATOR_ID "tokenizer.ggml.fim_sep_token_id"
#define HX_KEY_EOS_IDS "tokenizer.ggml.eos_token_ids" /* Ollama's */
#define HX_KEY_SUPPRESSED_IDS "tokenizer.ggml.suppress_tokens"

/* Settings of tokenizer.json that standard GGUF has no key for. Conversion writes them only where
 * they differ from what the standard keys imply. */
#define HX_KEY_NFC "tokenizer.hexpert.nfc"
#define HX_KEY_WHOLE_WORDS "tokenizer.hexpert.ignore_merges"
#define HX_KEY_PREPEND_SCHEME "tokenizer.hexpert.prepend_scheme"

#define HX_KEY_CHAT_TEMPLATE "tokenizer.chat_template"
#define HX_KEY_TOOL_TEMPLATE "tokenizer.chat_template.tool_use"

#define HX_KEY_TEMPERATURE "general.sampling.temp"
#define HX_KEY_TOP_K "general.sampling.top_k"
#define HX_KEY_TOP_P "general.sampling.top_p"
#define HX_KEY_MIN_P "general.sampling.min_p"
#define HX_KEY_REPETITION_PENALTY "general.sampling.penalty_repeat"

#endif
