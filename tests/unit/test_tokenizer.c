/* What the command line does not show of a tokenizer: tokens' bytes and roles, and any bytes at all
 * in buffers of exact size. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "gguf/writer.h"
#include "text/alphabet.h"
#include "text/pretokenizers.h"
#include "text/tokenizer.h"

/* The first 256 tokens are the bytes. */
enum { SPACE_A = 256, START, STOP, TURN_END, THINK, PADDING, SIZE };

static void put_tokens(hx_gguf_writer *writer, bool byte_level) {
    const char *const rest[] = {
        byte_level ? "Ġa" : "▁a", "<s>", "</s>", "<|im_end|>", "<thïnk>", "[PAD]",
    };
    char spellings[256][8];
    hx_gguf_text tokens[SIZE];
    int32_t kinds[SIZE] = {
        [SPACE_A] = HX_TOKEN_NORMAL,   [START] = HX_TOKEN_CONTROL, [STOP] = HX_TOKEN_CONTROL,
        [TURN_END] = HX_TOKEN_CONTROL, [THINK] = HX_TOKEN_ADDED,   [PADDING] = HX_TOKEN_UNUSED,
    };
    for (int byte = 0; byte < 256; byte++) {
        char *text = spellings[byte];
        const size_t length = byte_level ? hx_spell_byte((uint8_t)byte, text)
                                         : (size_t)snprintf(text, 8, "<0x%02X>", byte);
        tokens[byte] = (hx_gguf_text){text, length};
        kinds[byte] = byte_level ? HX_TOKEN_NORMAL : HX_TOKEN_BYTE;
    }
    if (!byte_level) {
        tokens[' '] = (hx_gguf_text){"▁", strlen("▁")};
        kinds[' '] = HX_TOKEN_NORMAL;
    }
    for (int id = SPACE_A; id < SIZE; id++) {
        tokens[id] = (hx_gguf_text){rest[id - SPACE_A], strlen(rest[id - SPACE_A])};
    }
    hx_gguf_put_texts(writer, "tokenizer.ggml.tokens", tokens, SIZE);
    hx_gguf_put_i32s(writer, "tokenizer.ggml.token_type", kinds, SIZE);
    hx_gguf_put_texts(writer, "tokenizer.ggml.merges", &(hx_gguf_text){"Ġ a", strlen("Ġ a")}, 1);
}

/* SentencePiece if `pretokenizer` is NULL. */
static hx_tokenizer *make_tokenizer(const char *pretokenizer) {
    char path[] = "/tmp/hexpert-tokenizer-XXXXXX";
    close(mkstemp(path));
    hx_gguf_writer *writer = NULL;
    assert_int_equal(hx_gguf_writer_create(path, &writer), HX_OK);
    hx_gguf_put_string(writer, "tokenizer.ggml.model", pretokenizer ? "gpt2" : "llama");
    hx_gguf_put_string(writer, "tokenizer.ggml.pre", pretokenizer ? pretokenizer : "default");
    hx_gguf_put_u32(writer, "tokenizer.ggml.bos_token_id", START);
    hx_gguf_put_u32(writer, "tokenizer.ggml.eos_token_id", STOP);
    hx_gguf_put_bool(writer, "tokenizer.ggml.add_space_prefix", false);
    put_tokens(writer, pretokenizer != NULL);
    assert_int_equal(hx_gguf_writer_finish(writer), HX_OK);
    hx_gguf_writer_destroy(writer);

    hx_gguf *file = NULL;
    hx_tokenizer *tokenizer = NULL;
    assert_int_equal(hx_gguf_open(path, &file), HX_OK);
    assert_int_equal(hx_tokenizer_load(file, &tokenizer), HX_OK);
    hx_gguf_close(file);
    unlink(path);
    return tokenizer;
}

static void assert_bytes(const hx_tokenizer *tokenizer, int32_t token, const char *expected) {
    size_t length = 99;
    const char *bytes = hx_tokenizer_bytes(tokenizer, token, &length);
    assert_int_equal(length, strlen(expected));
    assert_memory_equal(bytes, expected, length);
}

static void tokens_have_bytes_and_roles(void **state) {
    (void)state;
    for (int byte_level = 0; byte_level <= 1; byte_level++) {
        hx_tokenizer *tokenizer = make_tokenizer(byte_level ? "gpt-2" : NULL);
        assert_int_equal(hx_tokenizer_size(tokenizer), SIZE);
        assert_int_equal(hx_tokenizer_bos(tokenizer), START);
        assert_int_equal(hx_tokenizer_adds_bos(tokenizer), !byte_level);
        assert_bytes(tokenizer, '\n', "\n");
        assert_bytes(tokenizer, SPACE_A, " a");
        assert_bytes(tokenizer, THINK, "<thïnk>");
        assert_bytes(tokenizer, -1, "");
        assert_bytes(tokenizer, SIZE, "");
        for (int32_t id = -1; id <= SIZE; id++) {
            assert_int_equal(hx_tokenizer_is_end(tokenizer, id), id == STOP || id == TURN_END);
            assert_int_equal(hx_tokenizer_is_control(tokenizer, id),
                             id == START || id == STOP || id == TURN_END || id == PADDING);
        }
        hx_tokenizer_free(tokenizer);
    }
}

static void encoding_appends_and_follows_its_flags(void **state) {
    (void)state;
    hx_tokenizer *tokenizer = make_tokenizer("llama-bpe");
    hx_token_list list = {0};
    assert_int_equal(hx_tokenizer_encode(tokenizer, "<s> a", 5, HX_ENCODE_BOS, &list), HX_OK);
    assert_int_equal(hx_tokenizer_encode(tokenizer, NULL, 0, 0, &list), HX_OK);
    assert_int_equal(hx_tokenizer_encode(tokenizer, "</s>", 4, HX_ENCODE_CONTROL, &list), HX_OK);
    const int32_t expected[] = {START, '<', 's', '>', SPACE_A, STOP};
    assert_int_equal(list.count, HX_COUNT_OF(expected));
    assert_memory_equal(list.ids, expected, sizeof expected);
    assert_int_equal(hx_tokenizer_encode(tokenizer, "", SIZE_MAX, 0, &list), HX_ERROR_ARGUMENT);
    free(list.ids);
    hx_tokenizer_free(tokenizer);
}

static hx_status encode_within(const hx_tokenizer *tokenizer, const char *text, size_t length,
                               hx_token_list *list) {
    const hx_status status = hx_tokenizer_encode(tokenizer, text, length, 0, list);
    free(list->ids);
    return status;
}

static void a_limit_stops_encoding_early(void **state) {
    (void)state;
    static char text[1 << 16];
    memset(text, 'x', sizeof text);
    for (int byte_level = 0; byte_level < 2; byte_level++) {
        hx_tokenizer *tokenizer = make_tokenizer(byte_level ? "qwen2" : NULL);
        hx_token_list exact = {.most.tokens = 100};
        assert_int_equal(encode_within(tokenizer, text, 100, &exact), HX_OK);
        hx_token_list over = {.most.tokens = 100};
        assert_int_equal(encode_within(tokenizer, text, 101, &over), HX_ERROR_FULL);
        assert_string_equal(hx_last_error(),
                            "the prompt has at least 101 tokens, and the limit is 100");
        hx_token_list hopeless = {.most.tokens = 100};
        assert_int_equal(encode_within(tokenizer, text, sizeof text, &hopeless), HX_ERROR_FULL);
        assert_int_equal(hopeless.count, 0);
        assert_in_range(hopeless.needed, 101, sizeof text);
        hx_tokenizer_free(tokenizer);
    }
}

static void assert_round_trip(const hx_tokenizer *tokenizer, const char *text, size_t length) {
    char *exact = malloc(length);
    memcpy(exact, text, length);
    hx_token_list list = {0};
    assert_int_equal(hx_tokenizer_encode(tokenizer, exact, length, HX_ENCODE_CONTROL, &list),
                     HX_OK);
    size_t at = 0;
    for (size_t i = 0; i < list.count; i++) {
        size_t count = 0;
        const char *bytes = hx_tokenizer_bytes(tokenizer, list.ids[i], &count);
        assert_true(at + count <= length);
        assert_memory_equal(bytes, text + at, count);
        at += count;
    }
    assert_int_equal(at, length);
    free(list.ids);
    free(exact);
}

/* Overlong forms, surrogates, values past U+10FFFF and stray bytes, cut at every length. */
static void assert_keeps_any_bytes(hx_tokenizer *tokenizer) {
    static const char text[] = "a a\0\xC0\x80 \xED\xA0\x80\xF4\x90\x80\x80\xFF\x80中\xE4\xB8 😀é"
                               "<|im_end|><thïnk><|im_\xF0\x9F'\xC3 \r\n";
    for (size_t start = 0; start < sizeof text; start++) {
        for (size_t end = start + 1; end < sizeof text; end++) {
            assert_round_trip(tokenizer, text + start, end - start);
        }
    }
    for (int byte = 0; byte < 256; byte++) {
        assert_round_trip(tokenizer, &(char){(char)byte}, 1);
    }
    hx_tokenizer_free(tokenizer);
}

static void invalid_utf8_survives_a_round_trip(void **state) {
    (void)state;
    assert_keeps_any_bytes(make_tokenizer(NULL));
    for (size_t i = 0; hx_pretokenizer_at(i); i++) {
        assert_keeps_any_bytes(make_tokenizer(hx_pretokenizer_at(i)->names[0]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_have_bytes_and_roles),
        cmocka_unit_test(encoding_appends_and_follows_its_flags),
        cmocka_unit_test(a_limit_stops_encoding_early),
        cmocka_unit_test(invalid_utf8_survives_a_round_trip),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
