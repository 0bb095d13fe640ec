# The harness needs only the kernel library, so that it can be copied to a machine with a GPU.
add_executable(hexpert_harness)
hx_add_folders(hexpert_harness harness)
target_link_libraries(hexpert_harness PRIVATE hexpert_kernels)
# Rows of its case tables leave out the settings that are off.
target_compile_options(hexpert_harness PRIVATE -Wno-missing-field-initializers)
if(HX_SANITIZE)
    set(harness_flags --quick)
endif()
foreach(family closed-form small rope sample attention matmul moe)
    add_test(NAME harness_${family} COMMAND hexpert_harness --filter ${family}/ ${harness_flags})
endforeach()
if(HX_KERNELS_ONLY)
    return()
endif()

find_library(HX_LIBRARY_cmocka cmocka REQUIRED)

# Each unit/test_*.c is a cmocka program; the other files there are helpers that they share.
file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
file(GLOB unit_helpers CONFIGURE_DEPENDS unit/*.c)
list(FILTER unit_helpers EXCLUDE REGEX "/test_[^/]*$")
add_library(test_helpers STATIC ${unit_helpers})
target_link_libraries(test_helpers PUBLIC hexpert_tools ${HX_LIBRARY_cmocka})
foreach(source IN LISTS unit_tests)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE test_helpers)
    add_test(NAME ${name} COMMAND ${name})
endforeach()

add_executable(decode_blocks python/decode_blocks.c)
target_link_libraries(decode_blocks PRIVATE hexpert_kernels)
add_executable(chat_driver python/chat_driver.c)
target_link_libraries(chat_driver PRIVATE hexpert_engine)
add_executable(placement_driver python/placement_driver.c)
target_link_libraries(placement_driver PRIVATE test_helpers)
add_executable(replay_routing ../bench/replay_routing.c)
target_link_libraries(replay_routing PRIVATE hexpert_engine)
add_library(time_masks MODULE ../bench/time_masks.c)
target_link_libraries(time_masks PRIVATE hexpert_engine)
add_executable(time_handoff ../bench/time_handoff.c)
target_link_libraries(time_handoff PRIVATE hexpert_kernels)

# Compiled here too, so that warnings and static analysis reach the examples, and the fuzzers
# without clang.
file(GLOB others CONFIGURE_DEPENDS fuzz/fuzz_*.c ${PROJECT_SOURCE_DIR}/examples/*.c)
add_library(other_objects OBJECT ${others})
target_link_libraries(other_objects PRIVATE hexpert_tools)
