#include "grammar/lexicon.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "grammar/dfa.h"

typedef HX_LIST_OF(int32_t) token_list;

/* The number of characters of a plain token, and 0 for any other. */
static int plain_length(hx_spelling token) {
    int count = 0;
    for (size_t at = 0; at < token.length; count++) {
        int32_t c = 0;
        const ptrdiff_t size =
            utf8proc_iterate((const uint8_t *)token.bytes + at, (ptrdiff_t)(token.length - at), &c);
        if (size <= 0 || !hx_char_is_plain((hx_char)c) || count == HX_LONGEST_PLAIN) {
            return 0;
        }
        at += (size_t)size;
    }
    return count;
}

static int compare_spellings(const void *first, const void *second, void *tokens) {
    const hx_spelling *a = (const hx_spelling *)tokens + *(const int32_t *)first;
    const hx_spelling *b = (const hx_spelling *)tokens + *(const int32_t *)second;
    const int order = memcmp(a->bytes, b->bytes, a->length < b->length ? a->length : b->length);
    return order ? order : (int)a->length - (int)b->length;
}

/* A token that is spelled like the one before it gets a last node of its own. */
static hx_trie build_trie(hx_heap *h, const hx_spelling *tokens, token_list list) {
    hx_trie trie = {0};
    if (list.count > 0) {
        qsort_r(list.items, (size_t)list.count, sizeof(int32_t), compare_spellings, (void *)tokens);
    }
    int32_t path[HX_LONGEST_TOKEN];
    hx_spelling last = {0};
    for (int64_t i = 0; i <= list.count; i++) {
        const hx_spelling token = i < list.count ? tokens[list.items[i]] : (hx_spelling){0};
        size_t depth = 0;
        while (depth + 1 < token.length && depth < last.length &&
               token.bytes[depth] == last.bytes[depth]) {
            depth++;
        }
        for (size_t closed = depth; closed < last.length; closed++) {
            trie.items[path[closed]].after = (int32_t)trie.count;
        }
        for (; depth < token.length; depth++) {
            path[depth] = (int32_t)trie.count;
            const int32_t id = depth + 1 == token.length ? list.items[i] : -1;
            HX_PUSH(h, &trie, (hx_trie_node){id, 0, (uint8_t)token.bytes[depth], (uint8_t)depth});
        }
        last = token;
    }
    return trie;
}

static bool is_bracketed(hx_spelling token) {
    return token.length > 4 && ((token.bytes[0] == '<' && token.bytes[token.length - 1] == '>') ||
                                (token.bytes[0] == '[' && token.bytes[token.length - 1] == ']'));
}

static void arrange(hx_heap *h, void *context) {
    hx_lexicon *l = context;
    const int64_t slice_words = (HX_LONGEST_PLAIN + 1) * l->words;
    l->tokens = memcpy(hx_take(h, l->size, sizeof *l->tokens), l->tokens,
                       (size_t)l->size * sizeof *l->tokens);
    l->slices = hx_take(h, slice_words, sizeof *l->slices);
    memset(l->slices, 0, (size_t)slice_words * sizeof *l->slices);
    token_list plain = {0};
    token_list others = {0};
    for (int32_t id = 0; id < l->size; id++) {
        const hx_spelling token = l->tokens[id];
        if (token.role == HX_LEXICON_END) {
            HX_PUSH(h, &l->ends, id);
        } else if (is_bracketed(token)) {
            HX_PUSH(h, &l->bracketed, id);
        }
        if (token.role == HX_LEXICON_TEXT && token.length > 0 && token.length <= HX_LONGEST_TOKEN) {
            const int length = plain_length(token);
            token_list *list = length > 0 ? &plain : &others;
            HX_PUSH(h, list, id);
            l->slices[length * l->words + id / 32] |= (uint32_t)(length > 0) << id % 32;
        }
    }
    for (int64_t i = l->words; i < slice_words; i++) {
        l->slices[i] |= l->slices[i - l->words];
    }
    l->plain = build_trie(h, l->tokens, plain);
    l->others = build_trie(h, l->tokens, others);
}

hx_status hx_lexicon_create(const hx_spelling *tokens, int32_t size, hx_lexicon **lexicon) {
    hx_lexicon *l = malloc(sizeof *l);
    if (!l) {
        return HX_FAIL(HX_ERROR_MEMORY, "no memory for a trie of the vocabulary");
    }
    *l = (hx_lexicon){.heap.limits = hx_template_limits,
                      .tokens = tokens,
                      .size = size,
                      .words = hx_ceil_div(size, 32)};
    const hx_status status = hx_heap_run(&l->heap, arrange, l);
    if (status != HX_OK) {
        hx_lexicon_destroy(l);
        return status;
    }
    *lexicon = l;
    return HX_OK;
}

void hx_lexicon_destroy(hx_lexicon *lexicon) {
    if (lexicon) {
        hx_heap_free(&lexicon->heap);
        free(lexicon);
    }
}

int32_t hx_lexicon_find_marker(const hx_lexicon *lexicon, const char *text) {
    const size_t length = *text == '<' || *text == '[' ? strlen(text) : 0;
    for (int64_t i = 0; length > 0 && i < lexicon->bracketed.count; i++) {
        const hx_spelling token = lexicon->tokens[lexicon->bracketed.items[i]];
        if (token.length <= length && memcmp(token.bytes, text, token.length) == 0) {
            return lexicon->bracketed.items[i];
        }
    }
    return -1;
}
