/* A queue of letters from other threads to one. */
#ifndef HX_SERVER_MAILBOX_H
#define HX_SERVER_MAILBOX_H

#include <pthread.h>
#include <stdbool.h>

typedef enum hx_letter_kind {
    HX_LETTER_ORDER,  /* to be read, or read */
    HX_LETTER_CHOICE, /* to be generated, or done */
    HX_LETTER_TOKEN,
} hx_letter_kind;

/* The first member of what it stands for. */
typedef struct hx_letter {
    struct hx_letter *next;
    hx_letter_kind kind;
} hx_letter;

/* Letters that one thread gathers, to post them at once. Start it zeroed. */
typedef struct hx_bundle {
    hx_letter *first, *last;
} hx_bundle;

void hx_bundle_add(hx_bundle *bundle, hx_letter *letter);

/* NULL if it is empty. */
hx_letter *hx_bundle_take(hx_bundle *bundle);

typedef struct hx_mailbox {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    hx_bundle letters;
    bool closed;
    int bell; /* an eventfd for a reader that waits in an event loop, or -1 */
} hx_mailbox;

#define HX_EMPTY_MAILBOX                                                                           \
    { .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER, .bell = -1 }

/* Empties the bundle. */
void hx_mailbox_post(hx_mailbox *box, hx_bundle *bundle);
void hx_mailbox_post_one(hx_mailbox *box, hx_letter *letter);

/* Takes all the letters. If it `waits`, it comes back empty only once the box is closed. */
hx_bundle hx_mailbox_collect(hx_mailbox *box, bool waits);

void hx_mailbox_close(hx_mailbox *box);

#endif
