#include "server/mailbox.h"

#include <sys/eventfd.h>

void hx_bundle_add(hx_bundle *bundle, hx_letter *letter) {
    letter->next = NULL;
    *(bundle->first ? &bundle->last->next : &bundle->first) = letter;
    bundle->last = letter;
}

hx_letter *hx_bundle_take(hx_bundle *bundle) {
    hx_letter *letter = bundle->first;
    bundle->first = letter ? letter->next : NULL;
    return letter;
}

void hx_mailbox_post(hx_mailbox *box, hx_bundle *bundle) {
    if (!bundle->first) {
        return;
    }
    pthread_mutex_lock(&box->lock);
    const bool was_empty = !box->letters.first;
    *(was_empty ? &box->letters.first : &box->letters.last->next) = bundle->first;
    box->letters.last = bundle->last;
    pthread_cond_signal(&box->changed);
    pthread_mutex_unlock(&box->lock);
    if (was_empty && box->bell >= 0) {
        eventfd_write(box->bell, 1);
    }
    *bundle = (hx_bundle){0};
}

void hx_mailbox_post_one(hx_mailbox *box, hx_letter *letter) {
    hx_bundle bundle = {0};
    hx_bundle_add(&bundle, letter);
    hx_mailbox_post(box, &bundle);
}

hx_bundle hx_mailbox_collect(hx_mailbox *box, bool waits) {
    if (box->bell >= 0) {
        eventfd_read(box->bell, &(eventfd_t){0});
    }
    pthread_mutex_lock(&box->lock);
    while (waits && !box->letters.first && !box->closed) {
        pthread_cond_wait(&box->changed, &box->lock);
    }
    const hx_bundle letters = box->letters;
    box->letters = (hx_bundle){0};
    pthread_mutex_unlock(&box->lock);
    return letters;
}

void hx_mailbox_close(hx_mailbox *box) {
    pthread_mutex_lock(&box->lock);
    box->closed = true;
    pthread_cond_signal(&box->changed);
    pthread_mutex_unlock(&box->lock);
}
