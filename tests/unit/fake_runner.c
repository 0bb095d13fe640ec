#include "fake_runner.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#include "base/status.h"

enum { MAX_SEQUENCES = 32, MAX_PAGES = 256, PAGE = HX_PAGE_TOKENS };

typedef struct sequence {
    int64_t pages[FAKE_CONTEXT / PAGE];
    int64_t length;
    int64_t longest;
} sequence;

static struct {
    fake_kind kind;
    int64_t page_count;
    int32_t tokens[MAX_PAGES][PAGE];
    int holders[MAX_PAGES];
    sequence sequences[MAX_SEQUENCES];
    hx_status failure;
    int64_t most_tokens;
} fake;

int32_t fake_next_token(const int32_t *tokens, int64_t count, uint64_t seed) {
    for (int64_t i = 0; i < count; i++) {
        seed = (seed ^ (uint64_t)tokens[i]) * 0x9e3779b97f4a7c15 + 1;
    }
    return (int32_t)((seed >> 32) % 400);
}

static int64_t reusable(const hx_engine *engine, int64_t index, int64_t length) {
    (void)engine;
    const sequence *s = &fake.sequences[index];
    const int64_t least = fake.kind == FAKE_PLAIN    ? 0
                          : fake.kind == FAKE_WINDOW ? s->longest - PAGE
                                                     : s->length;
    return length >= least ? hx_min(length, s->length) : 0;
}

static void hold(const sequence *s, int change) {
    for (int64_t i = 0; i < hx_ceil_div(s->length, PAGE); i++) {
        fake.holders[s->pages[i]] += change;
    }
}

static hx_status copy(hx_engine *engine, int64_t target, int64_t source, int64_t length) {
    assert_int_equal(reusable(engine, source, length), length);
    sequence copied = fake.sequences[source];
    copied.length = length;
    copied.longest = length > 0 ? copied.longest : 0;
    hold(&copied, 1);
    hold(&fake.sequences[target], -1);
    fake.sequences[target] = copied;
    return HX_OK;
}

static int64_t room(const hx_engine *engine) {
    (void)engine;
    int64_t pages = 0;
    for (int64_t i = 0; i < fake.page_count; i++) {
        pages += fake.holders[i] == 0;
    }
    return pages * PAGE;
}

static bool shares_end(const sequence *s) {
    return s->length % PAGE != 0 && fake.holders[s->pages[s->length / PAGE]] > 1;
}

static int64_t cost(const hx_engine *engine, int64_t index, int64_t count) {
    (void)engine;
    const sequence *s = &fake.sequences[index];
    return hx_round_up(s->length + count, PAGE) - hx_round_up(s->length, PAGE) +
           shares_end(s) * PAGE;
}

static void append(sequence *s, int32_t token) {
    assert_true(s->length < FAKE_CONTEXT);
    int64_t *page = &s->pages[s->length / PAGE];
    if (s->length % PAGE == 0 || shares_end(s)) {
        int64_t fresh = 0;
        while (fake.holders[fresh] > 0) {
            assert_true(++fresh < fake.page_count);
        }
        if (shares_end(s)) {
            memcpy(fake.tokens[fresh], fake.tokens[*page], sizeof fake.tokens[fresh]);
            fake.holders[*page]--;
        }
        fake.holders[ *page = fresh] = 1;
    }
    fake.tokens[*page][s->length++ % PAGE] = token;
    s->longest = hx_max(s->longest, s->length);
}

/* A token's log-probability is made up as the draw is, from all that comes before it. */
static void fill_logprobs(const hx_feed *feed, const int32_t *text, int64_t length) {
    for (int64_t row = 0; row < feed->logprob_rows; row++) {
        const int64_t before = length - (feed->logprob_rows - 1 - row);
        const int32_t token =
            feed->sampled && before == length ? *feed->sampled : feed->targets[row];
        feed->logprobs[row] = (hx_logprob){token, (float)fake_next_token(text, before, 0)};
    }
}

static void run(const hx_feed *feed) {
    sequence *s = &fake.sequences[feed->sequence];
    int32_t text[FAKE_CONTEXT] = {0};
    for (int64_t i = 0; i < feed->count; i++) {
        append(s, feed->tokens[i]);
    }
    for (int64_t i = 0; i < s->length; i += PAGE) {
        memcpy(text + i, fake.tokens[s->pages[i / PAGE]], sizeof fake.tokens[0]);
    }
    if (feed->sampled) {
        *feed->sampled = fake_next_token(text, s->length, feed->seed);
    }
    fill_logprobs(feed, text, s->length);
}

bool fake_step(hx_scheduler *s) {
    hx_scheduler_plan(s);
    int64_t tokens = 0;
    for (int64_t i = 0; i < s->feed_count; i++) {
        assert_in_range(tokens += s->feeds[i].count, 1, FAKE_BATCH);
    }
    if (tokens > fake.most_tokens) {
        hx_scheduler_refused(s, HX_FAIL(HX_ERROR_MEMORY, "the fake step is too large"));
        return hx_scheduler_has_work(s);
    }
    for (const hx_feed *feed = s->feeds; feed < s->feeds + s->feed_count; feed++) {
        if (fake.failure == HX_OK) {
            run(feed);
        } else if (fake.kind == FAKE_RECURRENT) {
            copy(NULL, feed->sequence, feed->sequence, 0);
        }
    }
    hx_scheduler_advance(s, fake.failure);
    fake.failure = HX_OK;
    return hx_scheduler_has_work(s);
}

hx_runner fake_runner(fake_kind kind, int64_t sequences, int64_t cache_tokens) {
    assert_true(sequences <= MAX_SEQUENCES && cache_tokens / PAGE <= MAX_PAGES);
    memset(&fake, 0, sizeof fake);
    fake.kind = kind;
    fake.page_count = cache_tokens / PAGE;
    fake.most_tokens = FAKE_BATCH;
    return (hx_runner){.sequences = sequences,
                       .context = FAKE_CONTEXT,
                       .batch = FAKE_BATCH,
                       .hidden_size = 1,
                       .rewinds = kind == FAKE_PLAIN,
                       .reusable = reusable,
                       .copy = copy,
                       .room = room,
                       .cost = cost};
}

void fake_fail_next_step(hx_status status) {
    fake.failure = status;
}

void fake_refuse_steps_over(int64_t tokens) {
    fake.most_tokens = tokens;
}
