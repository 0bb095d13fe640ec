# Each fuzz_*.c is a libFuzzer program. docs/testing.md says how to run them.
file(GLOB fuzzers CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS fuzzers)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE hexpert_tools)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
