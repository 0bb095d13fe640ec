/* Reads a piece of a tensor out of a checkpoint, in the order that the file has it. */
#ifndef HX_CONVERT_PIECES_H
#define HX_CONVERT_PIECES_H

#include "convert/model_file.h"
#include "convert/origins.h"

/* Leaves its values in `scratch`. */
hx_status hx_read_piece(const hx_origin *origin, const hx_piece *piece);

/* Repacks it into `blocks`, without loss. */
hx_status hx_read_mxfp4_piece(const hx_origin *origin, const hx_piece *piece);

#endif
