# Builds the examples against an installed hexpert, each with the shared and the static library.
cmake_minimum_required(VERSION 3.22)
project(hexpert_examples LANGUAGES C)

find_package(hexpert 0.1 REQUIRED COMPONENTS static) # leave the component out if you link shared

add_executable(moe_layer moe_layer.c)
target_link_libraries(moe_layer PRIVATE hexpert::kernels)
add_executable(moe_layer_static moe_layer.c)
target_link_libraries(moe_layer_static PRIVATE hexpert::kernels_static)

add_executable(chat chat.c)
target_link_libraries(chat PRIVATE hexpert::engine)
add_executable(chat_static chat.c)
target_link_libraries(chat_static PRIVATE hexpert::engine_static)
