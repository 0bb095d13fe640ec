/* Runs a model's head for multi-token prediction.
 *
 *   head_driver MODEL HEAD cpu|cuda CHUNK DRAFTS < ids > logits
 *
 * HEAD is the file that holds the head, which may be MODEL. It reads int32 token ids, and feeds all
 * but the last, CHUNK at a time. After each step the head makes DRAFTS greedy drafts to follow the
 * next id, and their logits are written as float32. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "model/head.h"

enum { MOST_TOKENS = 512 };

static void must(hx_status status) {
    if (status != HX_OK) {
        fprintf(stderr, "%s\n", hx_last_error());
        exit(EXIT_FAILURE);
    }
}

static hx_status write_row(void *model, const float *logits) {
    const size_t count = (size_t)((const hx_model *)model)->info.vocabulary;
    return fwrite(logits, sizeof *logits, count, stdout) == count ? HX_OK : HX_ERROR_IO;
}

static void run(hx_engine *engine, hx_model *model, int64_t chunk, int64_t drafts) {
    int32_t ids[MOST_TOKENS];
    const int64_t count = (int64_t)fread(ids, sizeof *ids, MOST_TOKENS, stdin);
    for (int64_t done = 0; done < count - 1;) {
        int32_t text[MOST_TOKENS + HX_MAX_DRAFTS];
        hx_feed feed = {sizeof feed, .tokens = ids + done, .count = hx_min(chunk, count - 1 - done),
                        .sampled = text};
        must(hx_engine_step(engine, &feed, 1));
        done += feed.count;
        memcpy(text, ids, sizeof ids);
        feed = (hx_feed){.logit_rows = 1, .receive_logits = write_row, .receiver = model};
        hx_drafting drafting = {&feed, text, done + 1, drafts};
        hx_engine_draft(engine, &drafting, 1);
        must(drafting.count == drafts ? HX_OK : HX_ERROR_DATA);
    }
}

int main(int argc, char **argv) {
    hx_model *model = NULL;
    hx_model *holder = NULL;
    hx_queue *queue = NULL;
    hx_engine *engine = NULL;
    hx_memory_plan plan;
    must(argc == 6 ? HX_OK : HX_FAIL(HX_ERROR_ARGUMENT, "see the top of head_driver.c"));
    must(hx_model_open(argv[1], &model));
    must(hx_model_open(argv[2], &holder));
    must(hx_raise_failure(&holder->head_failure));
    must(holder->head ? hx_check_head(model, holder->head) : HX_FAIL(HX_ERROR_DATA, "no head"));
    const hx_device device = strcmp(argv[3], "cuda") == 0 ? HX_DEVICE_CUDA : HX_DEVICE_CPU;
    must(hx_queue_create(&(hx_queue_args){sizeof(hx_queue_args), device, .threads = 1}, &queue));
    const hx_engine_args args = {sizeof args, model, queue, .context = MOST_TOKENS};
    must(hx_plan_memory(&args, (hx_engine_extras){.head = holder->head}, &plan));
    must(hx_engine_build(&plan, &engine));
    run(engine, model, strtol(argv[4], NULL, 10), strtol(argv[5], NULL, 10));
    hx_engine_destroy(engine);
    hx_queue_destroy(queue);
    hx_model_close(holder);
    hx_model_close(model);
    return EXIT_SUCCESS;
}
