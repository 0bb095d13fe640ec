cmake_minimum_required(VERSION 3.22)
project(hexpert VERSION 0.1.0 LANGUAGES C)

option(HX_CUDA "Build the CUDA back end" OFF)
option(HX_TESTS "Build the tests and benchmarks" OFF)
option(HX_FUZZ "Build the libFuzzer targets (needs clang)" OFF)
option(HX_WERROR "Treat warnings as errors" OFF)
set(HX_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

include(cmake/Options.cmake)

add_subdirectory(src)
add_subdirectory(tools)
if(HX_TESTS)
    enable_testing()
    add_subdirectory(tests)
endif()
