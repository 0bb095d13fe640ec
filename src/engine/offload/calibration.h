/* Times the CPU and PCIe on some experts. Both rates differ tenfold between machines. */
#ifndef HX_ENGINE_OFFLOAD_CALIBRATION_H
#define HX_ENGINE_OFFLOAD_CALIBRATION_H

#include "engine/offload/state.h"

/* Fills `costs`, and `stream_from` unless it is set. It needs the staging buffers. */
hx_status hx_measure_costs(hx_offload *offload, bool paged);

#endif
