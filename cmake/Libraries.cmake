# Each library comes static and shared, from one set of objects.

include(GNUInstallDirs)

# It rises only if a release breaks the recorded interface.
set(HX_ABI_VERSION 0)

set(headers ${PROJECT_SOURCE_DIR}/include/hexpert)
set(HX_HEADERS_kernels ${headers}/kernels.h)
set(HX_HEADERS_engine ${headers}/engine.h ${headers}/generate.h)

# Writes the linker's list of a shared library's symbols. Those of its public headers are a promise.
# The HX_INTERNAL ones carry the number of the release, so the loader refuses to pair an engine with
# the kernels of another. All others, with those of the libraries that it swallows, stay inside.
function(hx_write_version_script path)
    foreach(header IN LISTS ARGN)
        set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
        file(READ ${header} own_text)
        string(APPEND text "${own_text}")
    endforeach()
    string(REGEX MATCHALL "\nHX_API [^(]+" functions "${text}")
    list(TRANSFORM functions REPLACE "^.*[ *]" "")
    file(CONFIGURE OUTPUT ${path} CONTENT
        "HEXPERT_${HX_ABI_VERSION} { global: ${functions}; };
HEXPERT_PRIVATE_${PROJECT_VERSION} { global: hx_*; local: *; };\n")
endfunction()

# Adds the objects of another target to both forms of a library.
function(hx_add_objects library objects)
    target_sources(${library} PRIVATE $<TARGET_OBJECTS:${objects}>)
    target_sources(${library}_shared PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

# Makes the static `library`, and `library`_shared, from the C files of some folders.
function(hx_add_library library)
    string(REPLACE hexpert_ "" name ${library})
    set(shared ${library}_shared)
    add_library(${library} STATIC)
    add_library(${shared} SHARED)
    add_library(${library}_objects OBJECT)
    hx_add_folders(${library}_objects ${ARGN})
    hx_add_objects(${library} ${library}_objects)

    set_target_properties(${library} PROPERTIES EXPORT_NAME ${name}_static)
    set_target_properties(${shared} PROPERTIES EXPORT_NAME ${name} OUTPUT_NAME ${library})
    set_target_properties(${library} ${shared} PROPERTIES LINKER_LANGUAGE C)
    if(NOT SKBUILD) # a wheel would hold a whole copy for each link
        set_target_properties(${shared} PROPERTIES
            VERSION ${PROJECT_VERSION} SOVERSION ${HX_ABI_VERSION})
    endif()

    set(script ${CMAKE_CURRENT_BINARY_DIR}/${name}.map)
    hx_write_version_script(${script} ${HX_HEADERS_${name}})
    set_target_properties(${shared} PROPERTIES LINK_DEPENDS ${script})
    target_link_options(${shared} PRIVATE LINKER:--version-script=${script},-Bsymbolic-functions)
    if(NOT HX_SANITIZE) # clang leaves a sanitizer's own functions to the program
        target_link_options(${shared} PRIVATE LINKER:--no-undefined)
    endif()
endfunction()
