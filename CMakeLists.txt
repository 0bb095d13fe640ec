cmake_minimum_required(VERSION 3.22)
project(hexpert VERSION 0.2.0 LANGUAGES C
    DESCRIPTION "Kernels and an inference engine for quantized mixture-of-experts models")

if(SKBUILD) # `pip install` should suit the machine without being told
    set(cuda_default AUTO)
else()
    set(cuda_default OFF)
endif()
set(HX_CUDA ${cuda_default} CACHE STRING
    "Build the CUDA back end: ON, OFF, or AUTO if there is a GPU and nvcc")
option(HX_HIP "Build the GPU back end for AMD cards, with ROCm" OFF)
option(HX_TESTS "Build the tests and benchmarks" OFF)
option(HX_FUZZ "Build the libFuzzer targets (needs clang)" OFF)
option(HX_KERNELS_ONLY "Build only the kernel library and, with HX_TESTS, its harness" OFF)
option(HX_WERROR "Treat warnings as errors" OFF)
set(HX_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

include(cmake/Options.cmake)
include(cmake/Libraries.cmake)

add_subdirectory(src)
if(NOT HX_KERNELS_ONLY)
    add_subdirectory(tools)
endif()
include(cmake/Install.cmake)
if(HX_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
if(HX_FUZZ)
    add_subdirectory(tests/fuzz)
endif()
