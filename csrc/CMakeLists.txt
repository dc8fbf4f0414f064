option(LORABAKE_TEST_HOOKS "Let environment variables steer the core, for the optional tests and the benchmark" OFF)

find_package(Threads REQUIRED)

add_library(lorabake-settings INTERFACE)
target_compile_features(lorabake-settings INTERFACE cxx_std_20)
target_include_directories(lorabake-settings INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(lorabake-settings INTERFACE LORABAKE_VERSION="${PROJECT_VERSION}")
target_compile_options(lorabake-settings INTERFACE -Wall -Wextra -Wshadow)

# Five folders handle names, not weights. Each is compiled as one unit, which takes a third of the time, except for
# tools that need a command for every file.
function(lorabake_add_folders_of_names target)
  foreach(folder IN ITEMS tables models families trainers plan)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${folder}/*.cpp")
    target_sources(${target} PRIVATE ${sources})
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  if(NOT CMAKE_EXPORT_COMPILE_COMMANDS)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  endif()
endfunction()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
     base/*.cpp formats/*.cpp layout/*.cpp quant/*.cpp device/*.cpp adapter/*.cpp checks/*.cpp merge/*.cpp output/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/(quant/kernels/(kernel|feedback|layer)_set|base/no_hooks)\\.cpp$") # compiled below
add_library(lorabake-core STATIC EXCLUDE_FROM_ALL ${core_sources})
target_link_libraries(lorabake-core PUBLIC lorabake-settings lorabake-ggml Threads::Threads)

# Most of a small file's compile time is these.
set(standard_headers <algorithm> <cmath> <functional> <map> <memory> <optional> <set> <sstream> <variant> <vector>)
target_precompile_headers(lorabake-core PRIVATE ${standard_headers})

add_library(lorabake-names OBJECT EXCLUDE_FROM_ALL)
lorabake_add_folders_of_names(lorabake-names)
target_compile_options(lorabake-names PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(lorabake-names PRIVATE lorabake-settings lorabake-ggml)
target_sources(lorabake-core PRIVATE $<TARGET_OBJECTS:lorabake-names>)

add_subdirectory(device/cuda)

# Three sources, compiled once for each instruction set. quant/kernels/dispatch.cpp picks among them at run time.
function(lorabake_add_kernels name)
  add_library(lorabake-kernels-${name} OBJECT EXCLUDE_FROM_ALL quant/kernels/kernel_set.cpp quant/kernels/feedback_set.cpp
              quant/kernels/layer_set.cpp)
  target_link_libraries(lorabake-kernels-${name} PRIVATE lorabake-settings)
  target_compile_definitions(lorabake-kernels-${name} PRIVATE LORABAKE_ISA=${name})
  target_compile_options(lorabake-kernels-${name} PRIVATE -ffp-contract=fast -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(lorabake-core PRIVATE $<TARGET_OBJECTS:lorabake-kernels-${name}>)
endfunction()

lorabake_add_kernels(baseline) # NEON on ARM64, SSE2 on x86-64, and whatever the compiler makes of it elsewhere
set(architecture "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(architecture "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(architecture MATCHES "^(x86_64|AMD64|amd64)$")
  lorabake_add_kernels(avx2 -mavx2 -mfma -mf16c)
  lorabake_add_kernels(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  target_compile_definitions(lorabake-core PRIVATE LORABAKE_X86_KERNELS)
endif()

# Hidden visibility does not cover the standard library's templates, so the linker gets the list as well.
function(lorabake_export_only target pattern)
  if(APPLE)
    target_link_options(${target} PRIVATE "LINKER:-exported_symbol,_${pattern}")
  elseif(MINGW)
    # Only what is marked is exported. The compiler's own libraries go inside, since Windows has none of them.
    target_link_options(${target} PRIVATE -static)
  elseif(NOT WIN32)
    set(script "${CMAKE_CURRENT_BINARY_DIR}/${target}.map")
    file(CONFIGURE OUTPUT "${script}" CONTENT "{ global: ${pattern}; local: *; };\n")
    target_link_options(${target} PRIVATE "LINKER:--version-script=${script}")
  endif()
endfunction()

if(LORABAKE_PYTHON)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
  pybind11_add_module(_core NO_EXTRAS OPT_SIZE ${binding_sources})
  target_precompile_headers(_core PRIVATE ${standard_headers} <pybind11/pybind11.h> <pybind11/stl.h>)
  target_link_libraries(_core PRIVATE lorabake-core)
  if(MINGW AND CMAKE_SIZEOF_VOID_P EQUAL 8)
    target_compile_definitions(_core PRIVATE MS_WIN64=) # older Pythons' headers define it for MSVC alone
  endif()
  lorabake_export_only(_core PyInit__core)
  install(TARGETS _core LIBRARY DESTINATION lorabake COMPONENT python)
  if(SKBUILD)
    lorabake_install_notices("${SKBUILD_METADATA_DIR}/licenses" COMPONENT python)
    # Its code is compiled into the module. pip keeps its licence beside the package.
    file(GLOB notice "${pybind11_DIR}/../../../../pybind11-*.dist-info/licenses/LICENSE")
    install(FILES ${notice} DESTINATION "${SKBUILD_METADATA_DIR}/licenses/pybind11" COMPONENT python)
  endif()
endif()

if(LORABAKE_LIBRARY)
  add_subdirectory(c_api)
  add_subdirectory(command)
endif()

# A target in every build, so that clang-tidy finds its compile command even where it is not linked.
add_library(lorabake-no-hooks OBJECT EXCLUDE_FROM_ALL base/no_hooks.cpp)
target_link_libraries(lorabake-no-hooks PRIVATE lorabake-settings)
if(LORABAKE_TEST_HOOKS)
  add_subdirectory(../tests/hooks hooks)
else()
  target_sources(lorabake-core PRIVATE $<TARGET_OBJECTS:lorabake-no-hooks>)
endif()
