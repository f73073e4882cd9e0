# A project of its own, which uses an installed bitroof:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(bitroof_example LANGUAGES C)

find_package(bitroof 0.2 REQUIRED)

add_executable(linear linear.c)
target_link_libraries(linear PRIVATE bitroof::bitroof)
