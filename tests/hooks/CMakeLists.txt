# What LORABAKE_TEST_HOOKS adds to a build: the hooks of csrc/base/hooks.h.

target_sources(lorabake-core PRIVATE hooks.cpp)

# The fused kernel, compiled for the host. Its addresses are a pretended device's, so sanitizers are left out.
add_library(lorabake-emulator OBJECT EXCLUDE_FROM_ALL emulator.cpp)
target_link_libraries(lorabake-emulator PRIVATE lorabake-settings)
target_compile_definitions(lorabake-emulator PRIVATE LORABAKE_ISA=emulator LORABAKE_ONE_LANE)
set_source_files_properties(emulator.cpp PROPERTIES COMPILE_OPTIONS "-O1;-fno-strict-aliasing;-fno-sanitize=all")
target_sources(lorabake-core PRIVATE $<TARGET_OBJECTS:lorabake-emulator>)

if(LORABAKE_PYTHON)
  set_property(SOURCE "${PROJECT_SOURCE_DIR}/csrc/bindings/module.cpp" TARGET_DIRECTORY _core
               APPEND PROPERTY COMPILE_DEFINITIONS LORABAKE_TEST_HOOKS)
endif()
