#include "convert/parts.h"

#include "convert/pieces.h"

int64_t hx_part_count(const hx_file_tensor *tensor) {
    if (tensor->right_half) {
        return 2;
    }
    return tensor->shard_rows > 0 ? hx_ceil_div(tensor->shape[1], tensor->shard_rows) : 0;
}

/* A part is a plain tensor. The last shard has the rest of the rows, and may be padded. */
static hx_file_tensor part_of(const hx_file_tensor *whole, int64_t index) {
    hx_file_tensor part = *whole;
    if (whole->right_half) {
        part.shape[0] /= 2;
        part.sources[0].name = index == 0 ? whole->sources[0].name : whole->right_half;
    } else {
        part.shape[1] = hx_min(whole->shard_rows, whole->shape[1] - index * whole->shard_rows);
        part.may_have_more_rows = index == hx_part_count(whole) - 1;
    }
    return part;
}

hx_status hx_find_part(const hx_checkpoint *checkpoint, const hx_file_tensor *tensor, int64_t index,
                       hx_origin *origin) {
    const hx_file_tensor part = part_of(tensor, index);
    return hx_find_origin(checkpoint, &part, tensor->right_half ? 0 : index, origin);
}

static hx_status read_part(const hx_checkpoint *checkpoint, hx_piece piece, int64_t index,
                           hx_origin *origin) {
    const hx_file_tensor part = part_of(piece.tensor, index);
    HX_TRY(hx_find_part(checkpoint, piece.tensor, index, origin));
    piece.tensor = &part;
    return hx_read_piece(origin, &piece);
}

hx_status hx_read_parts(const hx_checkpoint *checkpoint, const hx_piece *piece, hx_origin *origin) {
    const hx_file_tensor *tensor = piece->tensor;
    hx_piece run = *piece;
    for (int64_t done = 0; done < piece->rows; done += run.rows) {
        const int64_t row = piece->first_row + done;
        run.scratch = piece->scratch + done * tensor->shape[0];
        if (tensor->right_half) {
            run.first_row = row;
            run.rows = 1;
            HX_TRY(read_part(checkpoint, run, 0, origin));
            run.scratch += tensor->shape[0] / 2;
            HX_TRY(read_part(checkpoint, run, 1, origin));
        } else {
            run.first_row = row % tensor->shard_rows;
            run.rows = hx_min(piece->rows - done, tensor->shard_rows - run.first_row);
            HX_TRY(read_part(checkpoint, run, row / tensor->shard_rows, origin));
        }
    }
    return HX_OK;
}
