# What the programs are made of, as a library so that tests and fuzzers can reach it.
add_library(hexpert_tools STATIC)
hx_add_folders(hexpert_tools convert hub)
target_include_directories(hexpert_tools PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
hx_find_small(jansson libjansson-dev)
target_link_libraries(hexpert_tools PUBLIC hexpert_engine ${HX_LIBRARY_jansson} ${CMAKE_DL_LIBS})

# Downloads load these two libraries at run time, so the build needs only their headers.
find_path(HX_CURL_HEADERS curl/curl.h)
find_path(HX_CRYPTO_HEADERS openssl/evp.h)
if(NOT HX_CURL_HEADERS OR NOT HX_CRYPTO_HEADERS)
    message(FATAL_ERROR "Install libcurl4-openssl-dev and libssl-dev, or run `make setup`")
endif()
target_include_directories(hexpert_tools SYSTEM PUBLIC ${HX_CURL_HEADERS} ${HX_CRYPTO_HEADERS})

# It links the static libraries, whose private functions it uses.
add_executable(hexpert)
hx_add_folders(hexpert api cli server)
include(${PROJECT_SOURCE_DIR}/cmake/Page.cmake)
hx_add_page(hexpert page)
hx_find_small(event libevent-dev)
hx_find_small(edit libedit-dev)
target_link_libraries(hexpert PRIVATE hexpert_tools ${HX_LIBRARY_event} ${HX_LIBRARY_edit} resolv)
# Open MPI is loaded only under mpirun, so the program takes no more than its header.
find_package(MPI QUIET COMPONENTS C)
find_file(HX_OPEN_MPI mpi-ext.h PATHS ${MPI_C_INCLUDE_DIRS} NO_DEFAULT_PATH NO_CACHE)
if(MPI_C_FOUND AND HX_OPEN_MPI)
    list(GET MPI_C_LIBRARIES 0 mpi_library)
    list(TRANSFORM MPI_C_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE mpi_headers)
    set_source_files_properties(cli/mpi_transport.c PROPERTIES
        COMPILE_OPTIONS "${mpi_headers}" COMPILE_DEFINITIONS HX_MPI_LIBRARY="${mpi_library}")
endif()
# What libedit's static archive needs, where the system has them.
hx_find_small(tinfo libncurses-dev OPTIONAL)
hx_find_small(bsd libbsd-dev OPTIONAL)
hx_find_small(md libmd-dev OPTIONAL)
foreach(name tinfo bsd md)
    if(HX_LIBRARY_${name})
        target_link_libraries(hexpert PRIVATE ${HX_LIBRARY_${name}})
    endif()
endforeach()
