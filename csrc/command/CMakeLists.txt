# lorabake-merge, the native command. It holds the library, so that an app ships one file.

add_executable(lorabake-merge)
lorabake_add_folders(lorabake-merge command)
target_compile_options(lorabake-merge PRIVATE "${for_size}")
target_link_libraries(lorabake-merge PRIVATE lorabake-static lorabake-settings)
lorabake_drop_unused(lorabake-merge)
if(MINGW)
  target_link_options(lorabake-merge PRIVATE -static -municode)
endif()

if(LORABAKE_INSTALL)
  install(TARGETS lorabake-merge)
else()
  set_target_properties(lorabake-merge PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
