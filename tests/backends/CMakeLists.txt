add_executable(lorabake-test-server server.cpp)
target_compile_features(lorabake-test-server PRIVATE cxx_std_20)
target_link_libraries(lorabake-test-server PRIVATE ggml)
# It changes the CPU device through ggml's private headers.
target_include_directories(lorabake-test-server SYSTEM PRIVATE "$<TARGET_PROPERTY:ggml-base,SOURCE_DIR>")
