#include "layouts.h"

#include <ctype.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "fake_gpu.h"

enum { MOST_RANKS = 4 };

/* ---- Ranks ---------------------------------------------------------------------------------- */

static hx_ranks ranks;
static int sockets[MOST_RANKS][MOST_RANKS][2]; /* from, to */

static bool transfer(int file, void *data, size_t bytes, bool writes) {
    ssize_t moved = 1;
    for (char *at = data; bytes > 0 && moved > 0; at += moved, bytes -= (size_t)moved) {
        moved = hx_max(writes ? write(file, at, bytes) : read(file, at, bytes), 0);
    }
    return bytes == 0;
}

/* Like MPI's for a long message, it ends only once the message has been taken. */
static hx_status send_message(int32_t to, const void *message, size_t bytes) {
    const int *way = sockets[ranks.rank][to];
    char receipt = 0;
    return transfer(way[0], &bytes, sizeof bytes, true) &&
                   transfer(way[0], (void *)message, bytes, true) &&
                   transfer(way[0], &receipt, 1, false)
               ? HX_OK
               : HX_FAIL(HX_ERROR_IO, "rank %d is gone", to);
}

static hx_status receive_message(int32_t from, void *message, size_t capacity) {
    const int *way = sockets[from][ranks.rank];
    size_t bytes = 0;
    return transfer(way[1], &bytes, sizeof bytes, false) && bytes <= capacity &&
                   transfer(way[1], message, bytes, false) && transfer(way[1], &(char){0}, 1, true)
               ? HX_OK
               : HX_FAIL(HX_ERROR_IO, "rank %d is gone", from);
}

/* Closes this rank's ends, or all the others. */
static void close_ends(bool own) {
    for (int from = 0; from < ranks.count; from++) {
        for (int to = 0; to < ranks.count; to++) {
            if ((from == ranks.rank) == own) {
                close(sockets[from][to][0]);
            }
            if ((to == ranks.rank) == own) {
                close(sockets[from][to][1]);
            }
        }
    }
}

/* ---- Layouts -------------------------------------------------------------------------------- */

static hx_queue *open_queue(char letter, const char *tier, int *cards) {
    if (letter == 'g' || letter == '=') {
        const bool is_first = *cards == 0;
        *cards += letter == 'g';
        return is_first ? fake_gpu_create_on(tier) : fake_gpu_add_queue(*cards - 1);
    }
    const hx_queue_args args = {sizeof args, letter == 'n' ? HX_DEVICE_CUDA : HX_DEVICE_CPU,
                                .threads = 1, .tier = letter == 'n' ? NULL : tier};
    hx_queue *queue = NULL;
    assert_int_equal(hx_queue_create(&args, &queue), HX_OK);
    return queue;
}

static _Noreturn void be_rank(char letter, const char *tier, hx_engine_args args) {
    close_ends(false);
    args.queue = open_queue((char)tolower(letter), tier, &(int){0});
    args.cpu_queue = open_queue('c', tier, NULL);
    const hx_status status = hx_serve_as_rank(&ranks, &args);
    fprintf(stderr, "%s", status == HX_OK ? "" : hx_last_error());
    hx_queue_destroy(args.queue);
    _exit(status != HX_OK);
}

static void start_ranks(layout *l, const char *letters, const char *tier) {
    ranks = (hx_ranks){
        0, (int32_t)strlen(letters), 1, 1, "here", send_message, .receive = receive_message};
    assert_true(ranks.count <= MOST_RANKS);
    for (int i = 0; i < ranks.count * ranks.count; i++) {
        assert_int_equal(
            socketpair(AF_UNIX, SOCK_STREAM, 0, sockets[i / ranks.count][i % ranks.count]), 0);
    }
    for (ranks.rank = 1; ranks.rank < ranks.count; ranks.rank++) {
        l->children[ranks.rank] = fork();
        if (l->children[ranks.rank] == 0) {
            be_rank(letters[ranks.rank - 1], tier, l->args);
        }
    }
    ranks.rank = 0;
    close_ends(false);
    l->ranks = &ranks;
}

void layout_open(layout *l, const char *letters, const char *tier, hx_engine_args args) {
    int cards = 0;
    *l = (layout){.args = args};
    l->args.size = sizeof args;
    if (isupper(letters[0])) {
        start_ranks(l, letters, tier);
        letters += ranks.count - 1;
    }
    for (; letters[l->count]; l->count++) {
        l->queues[l->count] = open_queue(letters[l->count], tier, &cards);
    }
    l->args.cpu_queue = open_queue('c', tier, NULL);
    l->args.queue = l->queues[l->count - 1];
    l->args.earlier_queues = l->queues;
    l->args.earlier_queue_count = l->count - 1;
    assert_int_equal(l->ranks ? hx_meet_ranks(l->ranks, &l->args) : HX_OK, HX_OK);
}

void layout_close(layout *l) {
    if (l->ranks) {
        assert_int_equal(hx_dismiss_ranks(l->ranks), HX_OK);
        close_ends(true);
    }
    for (int rank = 1; l->ranks && rank < l->ranks->count; rank++) {
        int status = -1;
        waitpid(l->children[rank], &status, 0);
        assert_int_equal(status, 0);
    }
    while (l->count > 0) {
        hx_queue_destroy(l->queues[--l->count]);
    }
    hx_queue_destroy(l->args.cpu_queue);
}
