/* The GGUF writer and reader on each other, where the command line can't reach. */
#include <dirent.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/common.h"
#include "gguf/writer.h"

#include <cmocka.h>

enum { ROWS = 3, COLUMNS = 8, FILE_CAPACITY = 4096 };

static char folder[] = "/tmp/hexpert-gguf-XXXXXX";
static char path[sizeof folder + 16];
static float matrix[ROWS * COLUMNS];

#define assert_ok(call) assert_int_equal((call), HX_OK)

static void assert_refused(hx_status status, const char *words) {
    assert_int_not_equal(status, HX_OK);
    if (!strstr(hx_last_error(), words)) {
        fail_msg("`%s` lacks `%s`", hx_last_error(), words);
    }
}

static int files_in_folder(void) {
    int count = 0;
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        count += entry->d_name[0] != '.';
    }
    assert_true(listing && closedir(listing) == 0);
    return count;
}

static hx_gguf_writer *start_sample(void) {
    hx_gguf_writer *writer = NULL;
    assert_ok(hx_gguf_writer_create(path, &writer));
    hx_gguf_put_u32(writer, "count", 4000000000U);
    hx_gguf_put_f32(writer, "real", 0.25F);
    hx_gguf_put_f32(writer, "nan", NAN);
    hx_gguf_put_bool(writer, "flag", true);
    hx_gguf_put_string(writer, "name", "tiny");
    hx_gguf_put_i32s(writer, "same", (int32_t[]){-7, -7, -7}, 3);
    hx_gguf_put_i32s(writer, "varied", (int32_t[]){1, 1, 2}, 3);
    hx_gguf_put_i32s(writer, "none", NULL, 0);
    hx_gguf_put_f32s(writer, "scores", (float[]){1.5F, -INFINITY}, 2);
    hx_gguf_put_texts(writer, "words", (hx_gguf_text[]){{"a\0b", 3}, {"", 0}, {"end", 3}}, 3);
    hx_gguf_declare_tensor(writer, "vector", HX_F32, 1, (int64_t[]){3});
    hx_gguf_declare_tensor(writer, "matrix", HX_F32, 2, (int64_t[]){COLUMNS, ROWS});
    assert_ok(hx_gguf_writer_begin_data(writer));
    return writer;
}

static int write_sample(void **state) {
    for (size_t i = 0; i < HX_COUNT_OF(matrix); i++) {
        matrix[i] = (float)i + 1;
    }
    hx_gguf_writer *writer = start_sample();
    const int64_t row_bytes = COLUMNS * sizeof(float);
    for (int64_t row = ROWS - 1; row >= 0; row--) {
        assert_ok(
            hx_gguf_write_data(writer, 1, row * row_bytes, matrix + row * COLUMNS, row_bytes));
    }
    assert_ok(hx_gguf_write_data(writer, 0, 0, matrix, 3 * sizeof(float)));
    assert_ok(hx_gguf_writer_finish(writer));
    hx_gguf_writer_destroy(writer);
    return hx_gguf_open(path, (hx_gguf **)state);
}

static int remove_sample(void **state) {
    hx_gguf_close(*state);
    return unlink(path);
}

static size_t read_sample(uint64_t *words) {
    FILE *stream = fopen(path, "rb");
    assert_non_null(stream);
    const size_t size = fread(words, 1, FILE_CAPACITY, stream);
    fclose(stream);
    return size;
}

static void numbers_convert_between_types(void **state) {
    int64_t integer = 5;
    double real = 0;
    bool flag = false;
    assert_ok(hx_gguf_get_int(*state, "absent", HX_GGUF_OPTIONAL, 0, 1, &integer));
    assert_int_equal(integer, 5);
    assert_ok(hx_gguf_get_int(*state, "count", HX_GGUF_REQUIRED, 0, INT64_MAX, &integer));
    assert_int_equal(integer, 4000000000U);
    assert_ok(hx_gguf_get_int(*state, "same", HX_GGUF_REQUIRED, -9, 9, &integer));
    assert_int_equal(integer, -7);
    assert_ok(hx_gguf_get_float(*state, "same", HX_GGUF_REQUIRED, &real));
    assert_true(real == -7);
    assert_ok(hx_gguf_get_float(*state, "real", HX_GGUF_REQUIRED, &real));
    assert_true(real == 0.25);
    assert_ok(hx_gguf_get_bool(*state, "flag", HX_GGUF_REQUIRED, &flag));
    assert_true(flag);
}

static void arrays_are_read_or_spread_from_one_value(void **state) {
    int32_t integers[3];
    float reals[2];
    hx_gguf_texts words;
    assert_ok(hx_gguf_get_ints(*state, "varied", HX_GGUF_REQUIRED, 3, integers));
    assert_true(integers[0] == 1 && integers[1] == 1 && integers[2] == 2);
    assert_ok(hx_gguf_get_floats(*state, "real", HX_GGUF_REQUIRED, 2, reals));
    assert_true(reals[0] == 0.25F && reals[1] == 0.25F);
    assert_ok(hx_gguf_get_floats(*state, "scores", HX_GGUF_REQUIRED, 2, reals));
    assert_true(reals[0] == 1.5F && reals[1] == -INFINITY);
    assert_ok(hx_gguf_get_texts(*state, "words", HX_GGUF_REQUIRED, &words));
    assert_int_equal(words.count, 3);
    assert_memory_equal(hx_gguf_next_text(&words).data, "a\0b", 3);
    assert_true(hx_gguf_text_is(hx_gguf_next_text(&words), ""));
    assert_true(hx_gguf_text_is(hx_gguf_next_text(&words), "end"));
}

static void errors_name_the_key(void **state) {
    const hx_gguf *file = *state;
    const hx_gguf_need need = HX_GGUF_REQUIRED;
    int64_t integer = 0;
    int32_t integers[2];
    double real = 0;
    hx_gguf_text text;
    assert_refused(hx_gguf_get_int(file, "absent", need, 0, 9, &integer), "absent is missing");
    assert_refused(hx_gguf_get_int(file, "count", need, 0, 9, &integer), "count is 4000000000");
    assert_refused(hx_gguf_get_int(file, "real", need, 0, 9, &integer), "real holds a floating");
    assert_refused(hx_gguf_get_int(file, "varied", need, 0, 9, &integer), "varied differs");
    assert_refused(hx_gguf_get_int(file, "none", need, 0, 9, &integer), "none is an empty");
    assert_refused(hx_gguf_get_ints(file, "varied", need, 2, integers), "varied has 3 values");
    assert_refused(hx_gguf_get_ints(file, "count", need, 2, integers), "count is 4000000000");
    assert_refused(hx_gguf_get_float(file, "nan", need, &real), "nan is nan");
    assert_refused(hx_gguf_get_float(file, "name", need, &real), "name holds a string");
    assert_refused(hx_gguf_get_text(file, "words", need, &text), "words holds an array");
}

static void tensors_outlast_the_release_of_their_pages(void **state) {
    static _Alignas(FILE_CAPACITY) uint64_t bytes[FILE_CAPACITY / sizeof(uint64_t)];
    hx_gguf *files[] = {*state, NULL};
    assert_ok(hx_gguf_open_memory(bytes, read_sample(bytes), &files[1]));
    for (int i = 0; i < 2; i++) {
        const hx_gguf_tensor *tensor = hx_gguf_find_tensor(files[i], "matrix");
        assert_ptr_equal(tensor, hx_gguf_tensor_at(files[i], 0));
        assert_memory_equal(tensor->shape, ((int64_t[]){COLUMNS, ROWS, 1, 1}),
                            sizeof tensor->shape);
        hx_gguf_release_pages(files[i], tensor);
        assert_memory_equal(tensor->data, matrix, sizeof matrix);
        assert_null(hx_gguf_find_tensor(files[i], "matri"));
    }
    hx_gguf_close(files[1]);
}

static void a_file_cut_anywhere_is_refused(void **state) {
    uint64_t bytes[FILE_CAPACITY / sizeof(uint64_t)];
    const size_t size = read_sample(bytes);
    assert_int_equal(size, hx_gguf_file_bytes(*state));
    for (size_t kept = 4; kept < size; kept++) {
        hx_gguf *file = NULL;
        void *exact = malloc(kept); /* so that a sanitizer sees a read past the end */
        assert_non_null(exact);
        assert_refused(hx_gguf_open_memory(memcpy(exact, bytes, kept), kept, &file), "cut off");
        free(exact);
    }
}

static void an_unfinished_file_leaves_the_old_one(void **state) {
    hx_gguf_writer *writer = start_sample();
    assert_refused(hx_gguf_write_data(writer, 0, 4, matrix, 12), "does not fit");
    assert_refused(hx_gguf_write_data(writer, 2, 0, matrix, 4), "not declared");
    assert_refused(hx_gguf_writer_finish(writer), "lacks 108 bytes");
    hx_gguf_writer_destroy(writer);

    assert_ok(hx_gguf_writer_create(path, &writer));
    hx_gguf_declare_tensor(writer, "ragged", HX_Q4_K, 2, (int64_t[]){128, 2});
    assert_refused(hx_gguf_writer_begin_data(writer), "ragged");
    hx_gguf_writer_destroy(writer);

    assert_int_equal(files_in_folder(), 1);
    hx_gguf *again = NULL;
    assert_ok(hx_gguf_open(path, &again));
    assert_int_equal(hx_gguf_file_bytes(again), hx_gguf_file_bytes(*state));
    assert_memory_equal(hx_gguf_find_tensor(again, "matrix")->data, matrix, sizeof matrix);
    hx_gguf_close(again);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numbers_convert_between_types),
        cmocka_unit_test(arrays_are_read_or_spread_from_one_value),
        cmocka_unit_test(errors_name_the_key),
        cmocka_unit_test(tensors_outlast_the_release_of_their_pages),
        cmocka_unit_test(a_file_cut_anywhere_is_refused),
        cmocka_unit_test(an_unfinished_file_leaves_the_old_one),
    };
    if (!mkdtemp(folder)) {
        return EXIT_FAILURE;
    }
    snprintf(path, sizeof path, "%s/sample.gguf", folder);
    const int failures = cmocka_run_group_tests(tests, write_sample, remove_sample);
    rmdir(folder);
    return failures;
}
