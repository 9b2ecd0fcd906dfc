cmake_minimum_required(VERSION 3.25)
project(foldnorm_example LANGUAGES CXX)

find_package(foldnorm 0.1 REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE foldnorm::foldnorm)
