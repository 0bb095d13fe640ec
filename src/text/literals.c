#include "text/literals.h"

#include <stdlib.h>

static bool is_literal(const hx_vocabulary *vocabulary, int32_t token) {
    const int32_t kind = vocabulary->kinds[token];
    return (kind == HX_TOKEN_ADDED || kind == HX_TOKEN_CONTROL || kind == HX_TOKEN_UNKNOWN) &&
           hx_string_at(&vocabulary->spellings, token).length > 0;
}

static int compare_literals(const void *left, const void *right) {
    const hx_literal *a = left;
    const hx_literal *b = right;
    const int64_t a_length = (int64_t)a->spelling.length;
    const int64_t b_length = (int64_t)b->spelling.length;
    const int order =
        memcmp(a->spelling.data, b->spelling.data, (size_t)hx_min(a_length, b_length));
    if (order != 0) {
        return order;
    }
    return a_length != b_length ? (int)(a_length - b_length) : a->token - b->token;
}

hx_status hx_literals_collect(hx_literals *literals, const hx_vocabulary *vocabulary) {
    size_t count = 0;
    for (int32_t id = 0; id < vocabulary->size; id++) {
        count += is_literal(vocabulary, id);
    }
    literals->sorted = malloc((count + 1) * sizeof *literals->sorted);
    if (!literals->sorted) {
        return HX_FAIL(HX_ERROR_MEMORY, "out of memory while listing the control tokens");
    }
    for (int32_t id = 0; id < vocabulary->size; id++) {
        if (is_literal(vocabulary, id)) {
            const hx_gguf_text spelling = hx_string_at(&vocabulary->spellings, id);
            literals->sorted[literals->count++] =
                (hx_literal){spelling, id, !hx_vocabulary_is_text(vocabulary, id)};
            literals->starts_one[(uint8_t)spelling.data[0]] = true;
        }
    }
    qsort(literals->sorted, literals->count, sizeof *literals->sorted, compare_literals);
    return HX_OK;
}

/* Among literals that agree before `depth`, the first whose byte there is at least `byte`. One that
 * has ended counts as lower than any byte. */
static const hx_literal *first_from(const hx_literal *low, const hx_literal *high, size_t depth,
                                    int byte) {
    while (low < high) {
        const hx_literal *middle = low + (high - low) / 2;
        if (middle->spelling.length > depth && (uint8_t)middle->spelling.data[depth] >= byte) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

const hx_literal *hx_literals_match(const hx_literals *literals, const char *text, size_t length,
                                    bool with_control) {
    if (length == 0 || !literals->starts_one[(uint8_t)text[0]]) {
        return NULL;
    }
    const hx_literal *longest = NULL;
    const hx_literal *low = literals->sorted;
    const hx_literal *high = low + literals->count;
    for (size_t depth = 0; depth < length && low < high; depth++) {
        low = first_from(low, high, depth, (uint8_t)text[depth]);
        high = first_from(low, high, depth, (uint8_t)text[depth] + 1);
        if (low < high && low->spelling.length == depth + 1 && (with_control || !low->control)) {
            longest = low;
        }
    }
    return longest;
}
