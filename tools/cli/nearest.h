/* Finds the name that a misspelt word was meant to be. */
#ifndef HX_CLI_NEAREST_H
#define HX_CLI_NEAREST_H

enum { HX_MAX_NAME = 48 };

/* Start it zeroed, but for `word`. */
typedef struct hx_nearest {
    const char *word;
    char name[HX_MAX_NAME]; /* the best so far; empty while none is near */
    int distance;
    char hint[HX_MAX_NAME + 24]; /* "; did you mean `name`?", or empty */
} hx_nearest;

/* Offers each name of a list such as "-c|--ctx-size". Of equally near ones, the first stays. */
void hx_offer_names(hx_nearest *nearest, const char *names);

#endif
