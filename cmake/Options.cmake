# Compiler settings for every target.

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_compile_definitions(_GNU_SOURCE HX_VERSION="${PROJECT_VERSION}")
include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)

# Multiply-adds are fused only where the code says so: results must not depend on the compiler.
set(c_flags -ffp-contract=off -fno-math-errno
    -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2)
if(HX_WERROR)
    list(APPEND c_flags -Werror)
endif()
if(HX_SANITIZE)
    list(APPEND c_flags -O1 -g -fsanitize=${HX_SANITIZE} -fno-sanitize-recover=all)
    add_link_options(-fsanitize=${HX_SANITIZE})
endif()
if(HX_FUZZ)
    list(APPEND c_flags -fsanitize=fuzzer-no-link)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")

find_package(Threads REQUIRED)

include(${CMAKE_CURRENT_LIST_DIR}/Hip.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/Cuda.cmake)

# Adds the C files of some folders to a target.
function(hx_add_folders target)
    foreach(folder IN LISTS ARGN)
        file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
        target_sources(${target} PRIVATE ${sources})
    endforeach()
endfunction()

# Sets HX_LIBRARY_name to a small library, preferring its static archive, so that what we build can
# be copied to another machine. The packages of those archives are listed in HX_SWALLOWED.
function(hx_find_small name package)
    find_library(HX_LIBRARY_${name} NAMES lib${name}.a ${name})
    if(HX_LIBRARY_${name} MATCHES "\\.a$")
        set_property(GLOBAL APPEND PROPERTY HX_SWALLOWED ${package})
    elseif(NOT HX_LIBRARY_${name} AND NOT OPTIONAL IN_LIST ARGN)
        message(FATAL_ERROR "lib${name} is missing: install ${package}, or run `make setup`")
    endif()
endfunction()
