/* One case. It builds a call on buffers in host memory, says what the call must leave in them, and
 * has that checked on guarded copies, on every tier. */
#ifndef HX_HARNESS_TRIAL_H
#define HX_HARNESS_TRIAL_H

#include "call.h"
#include "data.h"
#include "session.h"

enum {
    HX_POISON = 0xff, /* a NaN in every float type and scale */
    HX_MAX_BUFFERS = 28,
};

typedef enum hx_role { HX_INPUT, HX_OUTPUT } hx_role;

/* A few equal pieces, far apart. The memory between them is never touched. */
typedef struct hx_extent {
    size_t pieces;
    size_t piece_bytes;
    size_t stride;
} hx_extent;

static inline size_t hx_extent_bytes(hx_extent extent) {
    return (extent.pieces - 1) * extent.stride + extent.piece_bytes;
}

typedef struct hx_buffer {
    const char *name;
    hx_role role;
    hx_extent extent;
    char *initial;
    char *expected; /* these two are for outputs */
    char *actual;
} hx_buffer;

/* What a row of an output must hold. Beyond the rounding of its type, a value may be off by
 * `bound`, or, with `spreads`, by noise with those standard deviations. */
typedef struct hx_expectation {
    const void *where; /* in a buffer's initial memory */
    hx_type type;
    int64_t count;
    double bound;
    const float *spreads;
    const void *source; /* if set, the values that the row stores; otherwise the expected row */
    hx_type source_type;
    bool integers;   /* int32, to be met exactly */
    double distance; /* if set, also a limit on the Euclidean length of the row's error */
} hx_expectation;

typedef struct hx_trial {
    const hx_session *session;
    hx_dice dice; /* seeded from the name, so that --filter changes no data */
    hx_call call;
    bool spare_reference; /* leaves out the reference tier */
    hx_buffer buffers[HX_MAX_BUFFERS];
    int buffer_count;
    hx_expectation *expectations;
    size_t expectation_count;
    /* For results that can't be predicted: looks at them, and complains if they are wrong. */
    void (*judge)(const struct hx_trial *trial, const void *context);
    const void *context;
} hx_trial;

/* False if this run leaves the case out. `quick` cases are the subset for sanitizers. */
bool hx_trial_begin(hx_trial *trial, const hx_session *session, bool quick, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* The names of the set bits, each after a slash. The text lasts until the next call. */
const char *hx_option_names(unsigned options, const char *const *names);

/* Poisoned buffers of exactly the size asked for. */
void *hx_trial_buffer(hx_trial *trial, const char *name, hx_role role, int64_t bytes);
void *hx_trial_sparse_input(hx_trial *trial, const char *name, hx_extent extent);
void *hx_trial_copy(hx_trial *trial, const char *name, hx_role role, const void *data,
                    size_t bytes);

#define HX_TRIAL_ARRAY(trial, name, role, type, count)                                             \
    ((type *)hx_trial_buffer((trial), (name), (role), (int64_t)sizeof(type) * (count)))

/* An input of values between two limits. */
float *hx_trial_floats(hx_trial *trial, const char *name, int64_t count, double low, double high);

typedef enum hx_layout {
    HX_PACKED,
    HX_PADDED,      /* gaps that keep rows aligned */
    HX_SKEWED,      /* gaps and a start that leave only the alignment of an element */
    HX_HEADS_FIRST, /* a tensor as [batch, heads, tokens, size] */
} hx_layout;

extern const char *const hx_layout_names[4];

typedef struct hx_shape {
    int64_t batch;
    int64_t tokens;
    int64_t heads;
    int64_t size;
} hx_shape;

hx_tensor hx_trial_tensor(hx_trial *trial, const char *name, hx_role role, hx_type type,
                          hx_shape shape, hx_layout layout);
hx_matrix hx_trial_matrix(hx_trial *trial, const char *name, hx_role role, hx_type type,
                          int64_t rows, int64_t columns, hx_layout layout);
void hx_trial_fill_tensor(hx_trial *trial, const hx_tensor *tensor, hx_shape shape, double spread);
void hx_trial_fill_matrix(hx_trial *trial, const hx_matrix *matrix, int64_t rows, int64_t columns);

/* Takes the expected results from the reference tier. A case that knows them instead writes them
 * at hx_trial_expected, and so checks the reference too. */
void hx_trial_solve(hx_trial *trial);

/* The index of the buffer whose initial memory holds an address, or -1. */
int hx_trial_find(const hx_trial *trial, uintptr_t address);

/* From an address in an output's initial memory, the same place in its other copies. */
void *hx_trial_expected(const hx_trial *trial, const void *where);
const void *hx_trial_actual(const hx_trial *trial, const void *where);

/* The call, with each address moved from its buffer's initial memory to `bases`. */
hx_call hx_trial_relocated(const hx_trial *trial, char *const *bases);

/* Bytes that no expectation covers must stay as they were. With a judge, the outputs are
 * its business alone. */
void hx_trial_expect(hx_trial *trial, hx_expectation expectation);
void hx_trial_expect_row(hx_trial *trial, const void *where, hx_type type, int64_t count,
                         double bound);

/* The same, once the case is solved, with a bound that is a share of the row's largest value. */
void hx_trial_expect_relative(hx_trial *trial, const void *where, hx_type type, int64_t count,
                              double share);

/* Complains of whatever is wrong in the actual results. */
void hx_trial_compare(const hx_trial *trial);

/* Runs and checks the case on every tier, and frees it. */
void hx_trial_finish(hx_trial *trial);
void hx_trial_free(hx_trial *trial);

#endif
