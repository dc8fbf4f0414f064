cmake_minimum_required(VERSION 3.24)
project(consumer LANGUAGES C)

find_package(lorabake 0.1 CONFIG REQUIRED)

add_executable(consumer consumer.c)
target_link_libraries(consumer PRIVATE lorabake::lorabake)
