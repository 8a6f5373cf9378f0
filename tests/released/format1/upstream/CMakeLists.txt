cmake_minimum_required(VERSION 3.20)
project(llama.cpp NONE)
add_custom_target(llama-server)
file(COPY llama-server DESTINATION ${CMAKE_BINARY_DIR}/bin)
