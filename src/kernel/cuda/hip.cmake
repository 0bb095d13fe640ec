# The basic tier for AMD cards. CMake's own HIP language refuses hipcc, and doesn't find the parts
# of ROCm where Debian puts them, so the objects are made by commands.

include(${CMAKE_CURRENT_LIST_DIR}/sources.cmake)

list(TRANSFORM HX_HIP_TARGETS PREPEND --offload-arch= OUTPUT_VARIABLE hip_flags)
list(APPEND hip_flags -x hip -std=c++17 -O3 ${basic_definitions}
    -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -fPIC -fvisibility=hidden
    -fno-exceptions -fno-threadsafe-statics -fno-strict-aliasing
    -Wall -Wno-cuda-compat -Wno-missing-braces -Wno-pass-failed
    -Wno-unused-command-line-argument -Wno-unused-result
    -Wno-unused-value)
if(HX_WERROR)
    list(APPEND hip_flags -Werror)
endif()

# These have no kernels, and a pass for a card would take a table of host functions for its own.
set(host_only "^(open|device|basic_unfused|attention_(attention|fused_rope)|matmul_(matmul|matvec_plan))\\.cu")

set(objects)
foreach(source IN LISTS basic_sources)
    file(RELATIVE_PATH name ${CMAKE_CURRENT_LIST_DIR} ${source})
    string(REPLACE "/" "_" name ${name})
    set(object ${CMAKE_CURRENT_BINARY_DIR}/hip_${name}.o)
    set(flags ${hip_flags})
    if(name MATCHES ${host_only})
        list(APPEND flags --cuda-host-only)
    endif()
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d
        COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd
            ${HX_HIPCC} ${flags} -MD -MF ${object}.d -c ${source} -o ${object}
        COMMENT "Building HIP object ${name}.o" VERBATIM)
    list(APPEND objects ${object})
endforeach()
add_custom_target(hexpert_hip DEPENDS ${objects})

foreach(library hexpert_kernels hexpert_kernels_shared)
    target_sources(${library} PRIVATE ${objects})
    add_dependencies(${library} hexpert_hip)
endforeach()
target_link_libraries(hexpert_kernels PUBLIC ${HX_HIP_RUNTIME} ${CMAKE_DL_LIBS})
target_link_libraries(hexpert_kernels_shared PRIVATE ${HX_HIP_RUNTIME} ${CMAKE_DL_LIBS})
