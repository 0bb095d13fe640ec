/* A tensor that a checkpoint holds as several: in shards of rows, or as a left and a right half. */
#ifndef HX_CONVERT_PARTS_H
#define HX_CONVERT_PARTS_H

#include "convert/model_file.h"
#include "convert/origins.h"

/* 0 for any other tensor. */
int64_t hx_part_count(const hx_file_tensor *tensor);

/* As hx_find_origin. */
hx_status hx_find_part(const hx_checkpoint *checkpoint, const hx_file_tensor *tensor, int64_t index,
                       hx_origin *origin);

/* As hx_read_piece. It leaves the origin of the last part that it read. */
hx_status hx_read_parts(const hx_checkpoint *checkpoint, const hx_piece *piece, hx_origin *origin);

#endif
