# The files of the two sets of kernels. Those that need no tensor cores are in both, and the basic
# set has them in a namespace of its own.

set(only_basic "open|basic/[a-z_]+")
string(JOIN "|" in_both backend device handoff "(rope|routing|rows|short_conv)/[a-z_]+"
    "attention/(attention|fused_rope|indexer|merge)" delta_net/delta_net
    "matmul/(matmul|matvec|matvec_plan|small)" "sampling/(logits|sample)" streams/streams)

file(GLOB_RECURSE tensor_core_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu)
set(basic_sources ${tensor_core_sources})
list(FILTER tensor_core_sources EXCLUDE REGEX "/cuda/(${only_basic})\\.cu$")
list(FILTER basic_sources INCLUDE REGEX "/cuda/(${only_basic}|${in_both})\\.cu$")
set(basic_definitions -DHX_BASIC -Dhx=hx_basic)
set_source_files_properties(kernel/no_gpu.c PROPERTIES COMPILE_DEFINITIONS HX_WITH_CUDA)
