/* Runs a model with a share of its experts on the GPU, a real one or the fake.
 *
 *   placement_driver MODEL cuda|fake|eager SHARE STREAM_FROM CHUNK [exact|fetch|share|cancel]
 *
 * It reads int32 token ids and feeds them CHUNK at a time. It writes their logits as float32, and
 * to stderr the engine's counts of experts in RAM and on the GPU, of picks and of hits, and how
 * many steps were cancelled. `cancel` fetches too, and has a timer go off during each step. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>

#include "../unit/fake_gpu.h"
#include "../unit/placing.h"
#include "base/common.h"

enum { MOST_TOKENS = 1024 };

static void must(hx_status status) {
    if (status != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        exit(EXIT_FAILURE);
    }
}

static hx_queue *open_gpu(const char *kind) {
    hx_queue *queue = NULL;
    if (strcmp(kind, "cuda") == 0) {
        must(hx_queue_create(&(hx_queue_args){sizeof(hx_queue_args), .device = HX_DEVICE_CUDA},
                             &queue));
        return queue;
    }
    queue = fake_gpu_create_on(NULL);
    fake_gpu.eager_side = strcmp(kind, "eager") == 0;
    return queue;
}

static hx_status write_row(void *shape, const float *logits) {
    const size_t count = (size_t)((const hx_model_info *)shape)->vocabulary;
    return fwrite(logits, sizeof *logits, count, stdout) == count ? HX_OK : HX_ERROR_IO;
}

static hx_engine *engine;
static int64_t cancellations;

static void on_timer(int number) {
    (void)number;
    hx_engine_cancel(engine);
}

static void feed_in_chunks(hx_model_info *shape, const int32_t *ids, int64_t count, int64_t chunk,
                           bool cancels) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_timer, .sa_flags = SA_RESTART}, NULL);
    for (int64_t done = 0; done < count; done += chunk) {
        const int64_t rows = hx_min(chunk, count - done);
        const hx_feed feed = {sizeof feed,        .tokens = ids + done,        .count = rows,
                              .logit_rows = rows, .receive_logits = write_row, .receiver = shape};
        const struct itimerval soon = {.it_value.tv_usec = cancels ? 10 + done * 37 % 300 : 0};
        setitimer(ITIMER_REAL, &soon, NULL);
        hx_status status = HX_OK;
        while ((status = hx_engine_step(engine, &feed, 1)) == HX_ERROR_CANCELLED) {
            cancellations++;
        }
        must(status);
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

int main(int count, char **words) {
    if (count < 6) {
        return EXIT_FAILURE;
    }
    static int32_t ids[MOST_TOKENS];
    const int64_t tokens = (int64_t)fread(ids, sizeof *ids, MOST_TOKENS, stdin);
    hx_model *model = NULL;
    hx_model_info shape = {.size = sizeof shape};
    must(hx_model_open(words[1], &model));
    must(hx_model_describe(model, &shape));

    hx_engine_args args = {sizeof args, model, open_gpu(words[2]), .context = tokens};
    args.stream_from = strtoll(words[4], NULL, 10);
    args.batch = strtoll(words[5], NULL, 10);
    args.exact = count > 6 && strcmp(words[6], "exact") == 0;
    const double all = (double)plan_of(with_gpu_experts(args, 0)).ram_experts;
    args = with_gpu_experts(args, (int64_t)(strtod(words[3], NULL) * all));

    must(hx_engine_create(&args, &engine));
    set_fetching(engine, count > 6 && !args.exact);
    if (count > 6 && strcmp(words[6], "share") == 0) {
        set_sharing(engine, 1);
    }
    feed_in_chunks(&shape, ids, tokens, args.batch, count > 6 && strcmp(words[6], "cancel") == 0);

    const hx_engine_info info = info_of(engine);
    fprintf(stderr, "%" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 "\n",
            info.ram_experts, info.gpu_experts, info.picks, info.hits, cancellations);
    hx_engine_destroy(engine);
    hx_queue_destroy(args.queue);
    hx_model_close(model);
    return EXIT_SUCCESS;
}
