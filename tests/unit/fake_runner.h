/* Stands in for an engine under the scheduler. It keeps tokens in shared pages, and draws a token
 * from a hash of all that a sequence's pages hold, so any mix-up of the cache changes the text. */
#ifndef HX_TESTS_FAKE_RUNNER_H
#define HX_TESTS_FAKE_RUNNER_H

#include "generate/scheduler.h"

enum { FAKE_CONTEXT = 2048, FAKE_BATCH = 128, FAKE_END_TOKEN = 0 };

typedef enum fake_kind { FAKE_PLAIN, FAKE_WINDOW, FAKE_RECURRENT, FAKE_KINDS } fake_kind;

/* There is one fake engine, which this resets. */
hx_runner fake_runner(fake_kind kind, int64_t sequences, int64_t cache_tokens);

/* The token that follows a text. */
int32_t fake_next_token(const int32_t *tokens, int64_t count, uint64_t seed);

/* Plans a step, runs it and reports back, as a generator does. Gives whether there is more to do.
 */
bool fake_step(hx_scheduler *s);

void fake_fail_next_step(hx_status status);
void fake_refuse_steps_over(int64_t tokens);

#endif
