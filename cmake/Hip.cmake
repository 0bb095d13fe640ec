# Finds ROCm, and sets HX_HIP_TARGETS to the cards to build for.

set(HX_HIP_ARCHITECTURES "" CACHE STRING
    "AMD cards to build for, such as gfx1030. Empty is this machine's, or else a few common ones")

if(HX_HIP)
    find_program(HX_HIPCC hipcc PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin)
    find_library(HX_HIP_RUNTIME amdhip64 PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES lib)
    if(NOT HX_HIPCC OR NOT HX_HIP_RUNTIME)
        message(FATAL_ERROR "ROCm can't be built: install hipcc and libamdhip64-dev, or set "
            "ROCM_PATH to where they are.")
    elseif(HX_CUDA AND NOT HX_CUDA STREQUAL AUTO)
        message(FATAL_ERROR "A build is for CUDA or for ROCm. Leave out CUDA=1 or HIP=1.")
    endif()
    set(HX_CUDA OFF)

    set(HX_HIP_TARGETS ${HX_HIP_ARCHITECTURES})
    if(NOT HX_HIP_TARGETS)
        find_program(rocminfo rocminfo PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES bin NO_CACHE)
        execute_process(COMMAND ${rocminfo} OUTPUT_VARIABLE listing ERROR_QUIET)
        string(REGEX MATCHALL "Name: +gfx[0-9a-f]+" HX_HIP_TARGETS "${listing}")
        list(TRANSFORM HX_HIP_TARGETS REPLACE "Name: +" "")
        list(REMOVE_DUPLICATES HX_HIP_TARGETS)
    endif()
    if(NOT HX_HIP_TARGETS)
        set(HX_HIP_TARGETS gfx906 gfx90a gfx1030)
        message(WARNING "rocminfo shows no card, so this build is for gfx906, gfx90a and gfx1030. "
            "HX_HIP_ARCHITECTURES chooses others.")
    endif()
endif()
