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

set(hopper_code -gencode=arch=compute_90a,code=sm_90a)
set(portable_code)
foreach(architecture IN LISTS HX_CUDA_TARGETS)
    if(architecture MATCHES "^90a?$")
        list(APPEND portable_code ${hopper_code})
    elseif(portable_code)
        list(APPEND portable_code -gencode=arch=compute_${architecture},code=sm_${architecture})
    else()
        list(APPEND portable_code -gencode=arch=compute_${architecture},code=sm_${architecture}
            -gencode=arch=compute_${architecture},code=compute_${architecture})
    endif()
endforeach()

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cu)
foreach(source IN LISTS cuda_sources)
    if(source MATCHES "(hopper|clusters)\\.cu$")
        set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${hopper_code}")
    else()
        set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${portable_code}")
    endif()
endforeach()

add_library(hexpert_cuda OBJECT ${cuda_sources})
set_target_properties(hexpert_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
# Without exceptions and guarded statics, the objects need no C++ library.
target_compile_options(hexpert_cuda PRIVATE
    -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers,-fno-exceptions,-fno-threadsafe-statics)
if(HX_WERROR)
    target_compile_options(hexpert_cuda PRIVATE -Werror=all-warnings -Xcompiler=-Werror)
endif()

hx_add_objects(hexpert_kernels hexpert_cuda)
set_source_files_properties(kernel/queue.c PROPERTIES COMPILE_DEFINITIONS HX_WITH_CUDA)
target_link_libraries(hexpert_kernels PUBLIC CUDA::cudart_static)
target_link_libraries(hexpert_kernels_shared PRIVATE CUDA::cudart_static)
