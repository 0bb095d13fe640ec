/* Runs a model with a share of its experts on the GPU, a real one or the fake.
 *
 *   placement_driver MODEL cuda|fake|eager SHARE STREAM_FROM CHUNK [exact|borrow] < ids > logits
 *
 * It reads int32 token ids and feeds them CHUNK at a time. It writes their logits as float32, and
 * to stderr the engine's counts of experts in RAM and on the GPU, of picks and of hits. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static void feed_in_chunks(hx_engine *engine, hx_model_info *shape, const int32_t *ids,
                           int64_t count, int64_t chunk) {
    for (int64_t done = 0; done < count; done += chunk) {
        const int64_t rows = hx_min(chunk, count - done);
        const hx_feed feed = {sizeof feed,        .tokens = ids + done,        .count = rows,
                              .logit_rows = rows, .receive_logits = write_row, .receiver = shape};
        must(hx_engine_step(engine, &feed, 1));
    }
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
    hx_engine *engine = NULL;
    must(hx_engine_create(&args, &engine));
    set_borrowing(engine, count > 6 && !args.exact);
    feed_in_chunks(engine, &shape, ids, tokens, args.batch);

    const hx_engine_info info = info_of(engine);
    fprintf(stderr, "%" PRId64 " %" PRId64 " %" PRId64 " %" PRId64 "\n", info.ram_experts,
            info.gpu_experts, info.picks, info.hits);
    hx_engine_destroy(engine);
    hx_queue_destroy(args.queue);
    hx_model_close(model);
    return EXIT_SUCCESS;
}
