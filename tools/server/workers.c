/* The two threads beside the event loop. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/state.h"

void *hx_read_requests(void *context) {
    hx_server *server = context;
    for (hx_bundle letters; (letters = hx_mailbox_collect(&server->to_reader, true)).first;) {
        for (hx_letter *letter; (letter = hx_bundle_take(&letters));) {
            hx_order *order = (hx_order *)letter;
            if (!order->abandoned) {
                hx_request_read(order);
            }
            hx_mailbox_post_one(&server->to_loop, letter);
        }
    }
    return NULL;
}

/* ---- Log-probabilities ---------------------------------------------------------------------- */

/* The row is kept, because the drawn token is known only after the row has gone. */
static hx_status keep_logits(void *receiver, const float *logits) {
    hx_choice *choice = receiver;
    memcpy(choice->logits, logits,
           (size_t)choice->order->server->shape.vocabulary * sizeof *logits);
    return HX_OK;
}

/* They are the model's own, before temperature, biases and penalties. */
static void fill_logprobs(hx_token_letter *letter, const float *logits, int32_t vocabulary,
                          int64_t wanted) {
    float most = -INFINITY;
    for (int32_t token = 0; token < vocabulary; token++) {
        most = logits[token] > most ? logits[token] : most;
        int64_t at = letter->top_count;
        for (; at > 0 && logits[token] > letter->top[at - 1].value; at--) {
            letter->top[at] = letter->top[at - 1];
        }
        letter->top[at] = (hx_logprob){token, logits[token]};
        letter->top_count = hx_min(letter->top_count + 1, wanted);
    }
    double total = 0;
    for (int32_t token = 0; token < vocabulary; token++) {
        total += expf(logits[token] - most);
    }
    const double shift = most + log(total);
    letter->chosen.value = (float)(logits[letter->chosen.token] - shift);
    for (int64_t i = 0; i < letter->top_count; i++) {
        letter->top[i].value = (float)(letter->top[i].value - shift);
    }
}

/* ---- The scheduler's thread ----------------------------------------------------------------- */

static void on_token(hx_job *job, int32_t token) {
    hx_choice *choice = job->owner;
    hx_server *server = choice->order->server;
    const int64_t wanted = choice->order->top_logprobs;
    hx_token_letter *letter = malloc(sizeof *letter + (size_t)(wanted + 1) * sizeof(hx_logprob));
    if (!letter) {
        snprintf(choice->error, sizeof choice->error, "the server is out of memory");
        job->cancelled = true;
        return;
    }
    *letter = (hx_token_letter){{.kind = HX_LETTER_TOKEN}, choice, job->cached, {token, 0}, 0};
    if (wanted >= 0) {
        fill_logprobs(letter, choice->logits, (int32_t)server->shape.vocabulary, wanted);
    }
    hx_bundle_add(&server->outgoing, &letter->letter);
}

static void on_done(hx_job *job, hx_outcome outcome) {
    hx_choice *choice = job->owner;
    if (outcome == HX_JOB_FAILED) {
        snprintf(choice->error, sizeof choice->error, "%s", hx_last_error());
        fprintf(stderr, "hexpert: a request failed: %s\n", choice->error);
    }
    hx_bundle_add(&choice->order->server->outgoing, &choice->letter);
}

static void add_choice(hx_server *server, hx_choice *choice) {
    hx_job *job = &choice->job;
    job->owner = job->sampling.receiver = choice;
    job->sampling.receive_logits = choice->logits ? keep_logits : NULL;
    job->on_token = on_token;
    job->on_done = on_done;
    hx_scheduler_add(&server->scheduler, job);
}

void *hx_run_scheduler(void *context) {
    hx_server *server = context;
    for (bool has_work = false;;) {
        hx_bundle letters = hx_mailbox_collect(&server->to_scheduler, !has_work);
        if (!has_work && !letters.first) {
            return NULL;
        }
        for (hx_letter *letter; (letter = hx_bundle_take(&letters));) {
            add_choice(server, (hx_choice *)letter);
        }
        has_work = hx_scheduler_step(&server->scheduler);

        pthread_mutex_lock(&server->progress_lock);
        server->progress = server->scheduler.counts;
        server->cache_room = hx_cache_room(server->settings.engine);
        pthread_mutex_unlock(&server->progress_lock);
        hx_mailbox_post(&server->to_loop, &server->outgoing);
    }
}
