# Runs at install time, and has the program write its man pages. `program` is its command, after any
# emulator, and `man_folder` is as CMAKE_INSTALL_MANDIR.

cmake_path(ABSOLUTE_PATH man_folder BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
file(INSTALL DESTINATION "${man_folder}/man1" TYPE DIRECTORY FILES "")

macro(install_page name)
    set(page "${man_folder}/man1/${name}.1")
    message(STATUS "Installing: $ENV{DESTDIR}${page}")
    execute_process(COMMAND ${program} --man ${ARGN} OUTPUT_FILE "$ENV{DESTDIR}${page}"
        COMMAND_ERROR_IS_FATAL ANY)
    file(CHMOD "$ENV{DESTDIR}${page}" PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${page}")
endmacro()

install_page(hexpert)
execute_process(COMMAND ${program} --complete OUTPUT_VARIABLE commands COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE "\t[^\n]*\n" ";" commands "${commands}")
foreach(command ${commands})
    install_page(hexpert-${command} ${command})
endforeach()
