# The CUDA back end. The runtime is linked statically and opens the driver only when asked, so the
# program still starts on a machine without one.

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
if(HX_NVCC AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${HX_NVCC} CACHE FILEPATH "CUDA compiler")
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "") # or the C++ library would come along

include(${CMAKE_CURRENT_LIST_DIR}/sources.cmake)

# Adds some files to the kernel library, compiled with the options that follow.
function(hx_add_cuda_objects target sources)
    add_library(${target} OBJECT ${sources})
    set_target_properties(${target} PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
    # Without exceptions and guarded statics, the objects need no C++ library.
    target_compile_options(${target} PRIVATE
        -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-fno-exceptions,-fno-threadsafe-statics)
    if(HX_WERROR)
        target_compile_options(${target} PRIVATE -Werror=all-warnings -Xcompiler=-Werror)
    endif()
    target_compile_options(${target} PRIVATE ${ARGN})
    hx_add_objects(hexpert_kernels ${target})
endfunction()

# Every card gets the basic tier from the PTX of an old one, so that it runs the same source.
list(TRANSFORM HX_CUDA_TARGETS REPLACE "a$" "" OUTPUT_VARIABLE targets)
set(oldest 75 ${targets})
list(SORT oldest COMPARE NATURAL)
list(GET oldest 0 oldest)
list(TRANSFORM targets PREPEND -gencode=arch=compute_${oldest},code=sm_ OUTPUT_VARIABLE basic_code)

# The first target with tensor cores also leaves its PTX, for newer cards.
set(hopper_code -gencode=arch=compute_90a,code=sm_90a)
set(portable_code)
set(cluster_code)
foreach(architecture IN LISTS targets)
    set(code -gencode=arch=compute_${architecture},code=sm_${architecture})
    if(architecture LESS 80)
        continue()
    elseif(architecture EQUAL 90)
        set(code ${hopper_code})
    elseif(NOT portable_code)
        list(APPEND code -gencode=arch=compute_${architecture},code=compute_${architecture})
    endif()
    list(APPEND portable_code ${code})
    if(architecture GREATER_EQUAL 90)
        list(APPEND cluster_code ${code})
    endif()
endforeach()

if(portable_code)
    if(NOT cluster_code) # the others refer to those files all the same
        set(cluster_code ${hopper_code})
    endif()
    foreach(kind hopper clusters)
        set(${kind}_sources ${tensor_core_sources})
        list(FILTER ${kind}_sources INCLUDE REGEX "${kind}\\.cu$")
        list(FILTER tensor_core_sources EXCLUDE REGEX "${kind}\\.cu$")
    endforeach()
    hx_add_cuda_objects(hexpert_cuda "${tensor_core_sources}" ${portable_code})
    hx_add_cuda_objects(hexpert_cuda_clusters "${clusters_sources}" ${cluster_code})
    hx_add_cuda_objects(hexpert_cuda_hopper "${hopper_sources}" ${hopper_code})
    set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/open.cu PROPERTIES
        COMPILE_DEFINITIONS HX_WITH_TENSOR_CORES)
endif()
hx_add_cuda_objects(hexpert_cuda_basic "${basic_sources}" ${basic_definitions} ${basic_code})

target_link_libraries(hexpert_kernels PUBLIC CUDA::cudart_static)
target_link_libraries(hexpert_kernels_shared PRIVATE CUDA::cudart_static)
