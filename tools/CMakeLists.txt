# What the programs are made of, as a library so that tests and fuzzers can reach it.
add_library(hexpert_tools STATIC)
hx_add_folders(hexpert_tools convert hub)
target_include_directories(hexpert_tools PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(hexpert_tools PUBLIC hexpert_engine ${CMAKE_DL_LIBS})
hx_link_small(hexpert_tools jansson libjansson-dev)

add_executable(hexpert)
hx_add_folders(hexpert cli)
target_link_libraries(hexpert PRIVATE hexpert_tools)
