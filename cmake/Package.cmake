# `cpack` makes a tarball of the installed tree, and a .deb of it where there is dpkg.

set(CPACK_GENERATOR TGZ)
find_program(HX_DPKG dpkg)
if(HX_DPKG)
    list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_FILE_NAME hexpert-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The hexpert authors" CACHE STRING "The maintainer that a package names")
set(CPACK_STRIP_FILES ON)

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "A program that chats with GGUF models and serves them, and its two C libraries,\nwith headers.")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# Downloads load these at run time, which dpkg-shlibdeps can't see.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, libcurl4 | libcurl3-gnutls, libssl3 | libssl1.1")
# To link the static engine, and to run on several machines.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libpcre2-dev, libutf8proc-dev, openmpi-bin")
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
include(CPack)
