/* The inside of an engine. */
#ifndef HX_ENGINE_STATE_H
#define HX_ENGINE_STATE_H

#include "engine/launcher.h"
#include "engine/outputs.h"

/* From its submission until it is collected. */
typedef struct hx_step {
    bool is_pending;
    hx_batch_shape shape;
    hx_feed *feeds;     /* [sequences] */
    bool *is_fed;       /* [sequences] */
    hx_output *outputs; /* [batch] */
    hx_failure failure; /* of what ran before hx_engine_submit returned */
} hx_step;

struct hx_engine {
    hx_engine_info plan;
    bool no_graphs;
    hx_pages pages;
    hx_stage stage;
    hx_launcher launcher;
    hx_step step;
};

#endif
