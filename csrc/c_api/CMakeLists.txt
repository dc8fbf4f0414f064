# lorabake::lorabake, the C library: shared on its own, and of the same kind as a parent project's libraries.

if(PROJECT_IS_TOP_LEVEL OR BUILD_SHARED_LIBS)
  set(shared_by_default ON)
else()
  set(shared_by_default OFF)
endif()
option(LORABAKE_SHARED "Make lorabake::lorabake a shared library" ${shared_by_default})
option(LORABAKE_INSTALL "Install the shared library, its headers and its package files" ${PROJECT_IS_TOP_LEVEL})

include(GNUInstallDirs)
get_filename_component(headers ../include ABSOLUTE)

add_library(lorabake-api OBJECT EXCLUDE_FROM_ALL)
lorabake_add_folders(lorabake-api c_api)
target_include_directories(lorabake-api PRIVATE "${headers}")
target_link_libraries(lorabake-api PRIVATE lorabake-core)
target_compile_options(lorabake-api PRIVATE "${for_size}")

add_library(lorabake-shared SHARED $<TARGET_OBJECTS:lorabake-api>)
add_library(lorabake-static STATIC EXCLUDE_FROM_ALL $<TARGET_OBJECTS:lorabake-api>)
foreach(library IN ITEMS lorabake-shared lorabake-static)
  target_include_directories(${library} INTERFACE "$<BUILD_INTERFACE:${headers}>"
                                                  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
  target_link_libraries(${library} PRIVATE lorabake-core)
endforeach()
# The interface only ever grows, so the name that programs load never changes.
set_target_properties(lorabake-shared PROPERTIES OUTPUT_NAME lorabake EXPORT_NAME lorabake
                                                 VERSION ${PROJECT_VERSION} SOVERSION 0)
lorabake_export_only(lorabake-shared "lorabake_*")

if(LORABAKE_SHARED)
  add_library(lorabake::lorabake ALIAS lorabake-shared)
else()
  add_library(lorabake::lorabake ALIAS lorabake-static)
  set_target_properties(lorabake-shared PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

if(LORABAKE_INSTALL AND LORABAKE_SHARED)
  include("${PROJECT_SOURCE_DIR}/cmake/install.cmake")
endif()
