# What `cmake --install` puts in place. An installed tree may be moved as a whole.

# The licences of the libraries inside ours ask that their notices go along.
function(hx_install_notices folder)
    get_property(packages GLOBAL PROPERTY HX_SWALLOWED)
    foreach(package IN LISTS packages)
        install(FILES /usr/share/doc/${package}/copyright DESTINATION ${folder}/notices
            RENAME ${package}.txt OPTIONAL)
    endforeach()
endfunction()

if(SKBUILD) # the Python wheel
    hx_install_notices(hexpert/lib)
    install(TARGETS hexpert_kernels_shared hexpert_engine_shared DESTINATION hexpert/lib)
    install(TARGETS hexpert DESTINATION ${SKBUILD_SCRIPTS_DIR})
    return()
endif()

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/hexpert)

# Installs both forms of a library, its headers and its pkg-config file.
function(hx_install_library name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "DESCRIPTION;REQUIRES;STATIC_LIBS" "")
    install(TARGETS hexpert_${name}_shared EXPORT shared
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(TARGETS hexpert_${name} EXPORT static INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(FILES ${HX_HEADERS_${name}} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/hexpert)

    file(RELATIVE_PATH to_headers
        ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
    configure_file(cmake/library.pc.in hexpert-${name}.pc @ONLY)
    install(FILES ${PROJECT_BINARY_DIR}/hexpert-${name}.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

# The program writes them while it is being installed, so a build never has to run it.
function(hx_install_man_pages)
    if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
        message(STATUS "No man pages will be installed: that needs CMAKE_CROSSCOMPILING_EMULATOR")
        return()
    endif()
    install(CODE "
        set(program \"${CMAKE_CROSSCOMPILING_EMULATOR};$<TARGET_FILE:hexpert>\")
        set(man_folder \"${CMAKE_INSTALL_MANDIR}\")
        include(\"${PROJECT_SOURCE_DIR}/cmake/InstallManPages.cmake\")")
endfunction()

function(hx_install_completion)
    set(data ${CMAKE_INSTALL_DATADIR})
    install(FILES tools/completion/hexpert.bash RENAME hexpert
        DESTINATION ${data}/bash-completion/completions)
    install(FILES tools/completion/hexpert.fish DESTINATION ${data}/fish/vendor_completions.d)
    # Debian's zsh looks in the first under /usr/local, and only in the second under /usr.
    foreach(folder site-functions vendor-completions)
        install(FILES tools/completion/_hexpert DESTINATION ${data}/zsh/${folder})
    endforeach()
endfunction()

set(kernels_need "-pthread -lm")
if(HX_CUDA)
    get_filename_component(cuda_folder ${CUDA_cudart_static_LIBRARY} DIRECTORY)
    set(kernels_need "-L${cuda_folder} -lcudart_static -ldl -lrt ${kernels_need}")
elseif(HX_HIP)
    set(kernels_need "${HX_HIP_RUNTIME} -ldl ${kernels_need}")
endif()
hx_install_library(kernels STATIC_LIBS ${kernels_need}
    DESCRIPTION "Quantized MoE matmul, attention, RoPE and sampling, on CPUs and GPUs")
if(NOT HX_KERNELS_ONLY)
    hx_install_library(engine STATIC_LIBS "-lpcre2-8 -lutf8proc"
        REQUIRES "hexpert-kernels = ${PROJECT_VERSION}" DESCRIPTION "Runs GGUF language models")
    install(TARGETS hexpert)
    hx_install_man_pages()
    hx_install_completion()
endif()

foreach(form shared static)
    install(EXPORT ${form} NAMESPACE hexpert:: FILE hexpert-${form}.cmake
        DESTINATION ${package_folder})
endforeach()
configure_file(cmake/hexpert-config.cmake.in hexpert-config.cmake @ONLY)
write_basic_package_version_file(hexpert-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/hexpert-config.cmake
    ${PROJECT_BINARY_DIR}/hexpert-config-version.cmake DESTINATION ${package_folder})

install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE)
hx_install_notices(${CMAKE_INSTALL_DOCDIR})
include(cmake/Package.cmake)
