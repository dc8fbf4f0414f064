# lorabake-merge, the native command. It holds the library, so that an app ships one file.

file(GLOB command_sources CONFIGURE_DEPENDS *.cpp)
add_executable(lorabake-merge ${command_sources})
target_link_libraries(lorabake-merge PRIVATE lorabake-static lorabake-settings)
if(MINGW)
  target_link_options(lorabake-merge PRIVATE -static -municode)
endif()

if(LORABAKE_INSTALL)
  install(TARGETS lorabake-merge)
else()
  set_target_properties(lorabake-merge PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
