/* Hyper-connections: several residual streams, which a mixer joins to each block.
 *
 * The blocks know nothing of them. They read the mixer's output in place of the residual, and the
 * residual that they add to starts at 0, so that the next mixer finds their result in it. */
#ifndef HX_MODEL_STREAMS_H
#define HX_MODEL_STREAMS_H

#include "model/blocks.h"

/* `norm` is the first of the mixer's tensors. The mixer is empty if they have not been loaded. */
hx_stream_mixer hx_bind_mixer(hx_loader *loader, hx_tensor_id norm);

void hx_bind_ngram_table(hx_loader *loader);
void hx_bind_ngram_block(hx_loader *loader, hx_layer *layer); /* after the layer's DeltaNet */

/* What the residual holds for the streams. */
typedef enum hx_residual_use {
    HX_RESIDUAL_STARTS_STREAMS, /* the embedding, which every stream becomes */
    HX_RESIDUAL_JOINS_STREAMS,  /* a block's result */
    HX_RESIDUAL_IS_SPENT,
} hx_residual_use;

/* A mixer without an injection is the last, and leaves the final hidden state in the residual. */
void hx_run_mixer(hx_pass *pass, const hx_stream_mixer *mixer, hx_residual_use use);

/* It spends the residual. */
void hx_add_ngram_embedding(hx_pass *pass, const hx_layer *layer, hx_residual_use use);

/* Narrows the streams as hx_keep_only_outputs has narrowed the residual. */
void hx_keep_output_streams(hx_pass *pass);

#endif
