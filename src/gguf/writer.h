/* Writes a GGUF file of version 3, in three phases: keys and tensor declarations, then the tensors'
 * data, then hx_gguf_writer_finish. Until that succeeds, nothing changes at its path.
 *
 * The calls that return nothing remember a failure, and the next one with a status reports it. */
#ifndef HX_GGUF_WRITER_H
#define HX_GGUF_WRITER_H

#include "gguf/gguf.h"

typedef struct hx_gguf_writer hx_gguf_writer;

hx_status hx_gguf_writer_create(const char *path, hx_gguf_writer **writer);

/* A writer of keys alone, which has no file and serves only hx_gguf_writer_read_back. */
hx_status hx_gguf_writer_create_in_memory(hx_gguf_writer **writer);

/* Opens the keys as a reader will find them. Close `file` before destroying the writer. */
hx_status hx_gguf_writer_read_back(hx_gguf_writer *writer, hx_gguf **file);

/* Frees the writer, and removes the temporary file if it was not finished. */
void hx_gguf_writer_destroy(hx_gguf_writer *writer);

/* ---- Keys and declarations ------------------------------------------------------------------ */

void hx_gguf_put_u32(hx_gguf_writer *writer, const char *key, uint32_t value);
void hx_gguf_put_i32(hx_gguf_writer *writer, const char *key, int32_t value);
void hx_gguf_put_f32(hx_gguf_writer *writer, const char *key, float value);
void hx_gguf_put_bool(hx_gguf_writer *writer, const char *key, bool value);
void hx_gguf_put_string(hx_gguf_writer *writer, const char *key, const char *value);
void hx_gguf_put_text(hx_gguf_writer *writer, const char *key, hx_gguf_text value);

void hx_gguf_put_bools(hx_gguf_writer *writer, const char *key, const bool *values, int64_t count);
void hx_gguf_put_i32s(hx_gguf_writer *writer, const char *key, const int32_t *values,
                      int64_t count);
void hx_gguf_put_u64s(hx_gguf_writer *writer, const char *key, const uint64_t *values,
                      int64_t count);
void hx_gguf_put_f32s(hx_gguf_writer *writer, const char *key, const float *values, int64_t count);
void hx_gguf_put_texts(hx_gguf_writer *writer, const char *key, const hx_gguf_text *values,
                       int64_t count);

/* `shape` has the row length first. Tensors are numbered from 0 in the order of these calls. */
void hx_gguf_declare_tensor(hx_gguf_writer *writer, const char *name, hx_type type, int32_t dims,
                            const int64_t *shape);

/* ---- Data ----------------------------------------------------------------------------------- */

/* Writes the header and reserves the file's space, so a full disk shows before the work is done. */
hx_status hx_gguf_writer_begin_data(hx_gguf_writer *writer);

/* Writes a piece of a tensor, `offset` bytes into it. Pieces may come in any order, and from
 * several threads at once; together they must cover every tensor once. */
hx_status hx_gguf_write_data(hx_gguf_writer *writer, int64_t tensor, int64_t offset,
                             const void *data, int64_t bytes);

/* Waits until the data is on the disk, so that a power cut can't leave a named file with holes. */
hx_status hx_gguf_writer_sync(hx_gguf_writer *writer);

/* Gives the file its name. A file with no tensors needs no hx_gguf_writer_begin_data. */
hx_status hx_gguf_writer_finish(hx_gguf_writer *writer);

#endif
