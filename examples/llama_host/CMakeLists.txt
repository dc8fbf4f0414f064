# An app on llama.cpp, linked with the installed llama.cpp and lorabake:
#
#   cmake -S examples/llama_host -B build/llama_host -DCMAKE_PREFIX_PATH="path/to/llama.cpp;$HOME/.local"
#   cmake --build build/llama_host

cmake_minimum_required(VERSION 3.24)
project(llama_host LANGUAGES C CXX)

find_package(llama CONFIG REQUIRED)
find_package(lorabake CONFIG REQUIRED)

add_executable(llama_host llama_host.cpp)
target_compile_features(llama_host PRIVATE cxx_std_17)
target_link_libraries(llama_host PRIVATE llama lorabake::lorabake)
