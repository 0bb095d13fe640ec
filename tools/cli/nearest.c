#include "cli/nearest.h"

#include <ctype.h>
#include <string.h>

#include "cli/usage.h"

enum { SHORTEST_NAME = 2, SHORTEST_PREFIX = 3 };

static bool same_letter(char a, char b) {
    return tolower((unsigned char)a) == tolower((unsigned char)b);
}

/* The edit distance, where swapping two neighbours is one edit. */
static int edit_distance(const char *a, int rows, const char *b, int columns) {
    int64_t cost[HX_MAX_NAME][HX_MAX_NAME];
    for (int i = 0; i <= rows; i++) {
        for (int j = 0; j <= columns; j++) {
            int64_t least = i + j;
            if (i > 0 && j > 0) {
                least = hx_min(hx_min(cost[i - 1][j], cost[i][j - 1]) + 1,
                               cost[i - 1][j - 1] + !same_letter(a[i - 1], b[j - 1]));
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
                least = hx_min(least, cost[i - 2][j - 2] + 1);
            }
            cost[i][j] = least;
        }
    }
    return (int)cost[rows][columns];
}

/* Leading dashes don't count. A name is near if a third of it is mistyped, or one starts the other;
 * the result is -1 for any other. */
static int distance_between(const char *word, const char *name) {
    word += strspn(word, "-/");
    name += strspn(name, "-/");
    const int typed = (int)strnlen(word, HX_MAX_NAME - 1);
    const int length = (int)strlen(name);
    const int shorter = (int)hx_min(typed, length);
    const int distance = edit_distance(word, typed, name, length);
    const bool is_prefix = shorter >= SHORTEST_PREFIX && strncmp(word, name, (size_t)shorter) == 0;
    return shorter >= SHORTEST_NAME && (is_prefix || 3 * distance <= length) ? distance : -1;
}

void hx_offer_names(hx_nearest *nearest, const char *names) {
    const char *item = NULL;
    for (int length; (length = hx_next_item(&names, &item));) {
        char name[HX_MAX_NAME];
        snprintf(name, sizeof name, "%.*s", length, item);
        const int distance = distance_between(nearest->word, name);
        if (distance >= 0 && (!nearest->name[0] || distance < nearest->distance)) {
            nearest->distance = distance;
            memcpy(nearest->name, name, sizeof name);
            snprintf(nearest->hint, sizeof nearest->hint, "; did you mean `%s`?", name);
        }
    }
}
