hx_add_library(hexpert_kernels base format kernel kernel/ref kernel/self_check)
target_link_libraries(hexpert_kernels PUBLIC Threads::Threads m)
target_link_libraries(hexpert_kernels_shared PRIVATE Threads::Threads m)
include(kernel/cpu/cpu.cmake)
if(HX_CUDA)
    include(kernel/cuda/cuda.cmake)
elseif(HX_HIP)
    include(kernel/cuda/hip.cmake)
endif()
if(HX_KERNELS_ONLY)
    return()
endif()

hx_add_library(hexpert_engine gguf text template grammar model chat engine engine/offload generate
    generate/drafts)
hx_find_small(pcre2-8 libpcre2-dev)
hx_find_small(utf8proc libutf8proc-dev)
target_link_libraries(hexpert_engine PUBLIC hexpert_kernels)
target_link_libraries(hexpert_engine_shared PUBLIC hexpert_kernels_shared PRIVATE Threads::Threads m)
foreach(name pcre2-8 utf8proc)
    target_link_libraries(hexpert_engine
        PUBLIC $<BUILD_INTERFACE:${HX_LIBRARY_${name}}> $<INSTALL_INTERFACE:${name}>)
    target_link_libraries(hexpert_engine_shared PRIVATE ${HX_LIBRARY_${name}})
endforeach()
# A program's later handler of SIGBUS may hold on to the library's, so dlclose must leave its code.
target_link_options(hexpert_engine_shared PRIVATE LINKER:-z,nodelete)
# A program's own search path doesn't reach the libraries of its libraries.
set_target_properties(hexpert_engine_shared PROPERTIES
    INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
