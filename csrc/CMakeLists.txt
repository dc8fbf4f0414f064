option(LORABAKE_TEST_HOOKS "Let environment variables steer the core, for the optional tests and the benchmark" OFF)

find_package(Threads REQUIRED)

add_library(lorabake-settings INTERFACE)
target_compile_features(lorabake-settings INTERFACE cxx_std_20)
target_include_directories(lorabake-settings INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_compile_definitions(lorabake-settings INTERFACE LORABAKE_VERSION="${PROJECT_VERSION}")
target_compile_options(lorabake-settings INTERFACE -Wall -Wextra -Wshadow)

# Gives a target the sources of these folders of csrc/, each folder as one unit. Most of a file's compile time is the
# headers that it shares with the others.
function(lorabake_add_folders target)
  foreach(folder IN LISTS ARGN)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/${folder}/*.cpp")
    list(FILTER sources EXCLUDE REGEX "/(quant/kernels/[a-z]+_set|base/no_hooks)\\.cpp$") # compiled below
    target_sources(${target} PRIVATE ${sources})
    # The systems' headers define common words, and the other two have definitions of their own in some builds.
    list(FILTER sources EXCLUDE REGEX "/(base/os_[a-z]+|bindings/module|device/cuda/memory)\\.cpp$")
    set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

# The library is to stay under 5 MB. The loops that matter are vectorised by hand, or simple enough for this.
set(for_speed "$<$<CONFIG:Release>:-O2;-ftree-vectorize>")
set(for_size "$<$<CONFIG:Release>:-Os>")

add_library(lorabake-core STATIC EXCLUDE_FROM_ALL)
lorabake_add_folders(lorabake-core base formats quant device adapter merge)
target_compile_options(lorabake-core PRIVATE "${for_speed}")
target_link_libraries(lorabake-core PUBLIC lorabake-settings lorabake-ggml Threads::Threads)

# These handle names, not weights.
add_library(lorabake-names OBJECT EXCLUDE_FROM_ALL)
lorabake_add_folders(lorabake-names layout checks output tables models families trainers plan)
target_compile_options(lorabake-names PRIVATE "${for_size}")
target_link_libraries(lorabake-names PRIVATE lorabake-settings lorabake-ggml)
target_sources(lorabake-core PRIVATE $<TARGET_OBJECTS:lorabake-names>)

add_subdirectory(device/cuda)

# These sources are compiled once for each instruction set. quant/kernels/dispatch.cpp picks among them at run time.
function(lorabake_add_kernels name)
  set(sets quant/kernels/kernel_set.cpp quant/kernels/feedback_set.cpp quant/kernels/layer_set.cpp)
  add_library(lorabake-kernels-${name} OBJECT EXCLUDE_FROM_ALL ${sets})
  target_link_libraries(lorabake-kernels-${name} PRIVATE lorabake-settings)
  target_compile_definitions(lorabake-kernels-${name} PRIVATE LORABAKE_ISA=${name})
  target_compile_options(lorabake-kernels-${name} PRIVATE -ffp-contract=fast -fno-math-errno -fno-trapping-math ${ARGN}
                         "${for_speed}")
  target_sources(lorabake-core PRIVATE $<TARGET_OBJECTS:lorabake-kernels-${name}>)
endfunction()

# NEON on ARM64, SSE2 on x86-64, and whatever the compiler makes of it elsewhere.
lorabake_add_kernels(baseline)
set(architecture "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(architecture "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(architecture MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
  lorabake_add_kernels(avx2 ${avx2})
  lorabake_add_kernels(avx512 ${avx512})
  target_compile_definitions(lorabake-core PRIVATE LORABAKE_X86_KERNELS)
endif()

# Most of ggml is never called, and much of what the compiler writes for the standard library.
function(lorabake_drop_unused target)
  target_link_options(${target} PRIVATE "LINKER:$<IF:$<PLATFORM_ID:Darwin>,-dead_strip,--gc-sections>")
endfunction()

# Hidden visibility does not cover the standard library's templates, so the linker gets the list as well.
function(lorabake_export_only target pattern)
  lorabake_drop_unused(${target})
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
  pybind11_add_module(_core NO_EXTRAS OPT_SIZE)
  lorabake_add_folders(_core bindings)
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
