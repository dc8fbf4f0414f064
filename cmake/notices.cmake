# Installs the licences of what is compiled into a binary. third_party/NOTICES.md says what that is.

# Sets `result` to the licence files of MinGW-w64's runtime and thread library, which are linked statically.
function(lorabake_find_mingw_licenses result)
  get_filename_component(prefix "${CMAKE_CXX_COMPILER}/../.." ABSOLUTE)
  # Where Debian, MSYS2 and mingw-builds keep them.
  file(GLOB_RECURSE files "${prefix}/share/doc/mingw-w64-common/copyright" "${prefix}/share/licenses/crt/*"
       "${prefix}/share/licenses/*winpthread*/*" "${prefix}/licenses/mingw-w64/*" "${prefix}/licenses/*winpthread*/*")
  set(${result} "${files}" PARENT_SCOPE)
endfunction()

# Further arguments go to install(FILES).
function(lorabake_install_notices destination)
  if(LORABAKE_GGML_LICENSE)
    install(FILES "${LORABAKE_GGML_LICENSE}" DESTINATION "${destination}/ggml" ${ARGN})
  endif()
  if(MINGW)
    lorabake_find_mingw_licenses(files)
    foreach(file IN LISTS files)
      cmake_path(GET file PARENT_PATH folder)
      cmake_path(GET folder FILENAME part)
      install(FILES "${file}" DESTINATION "${destination}/mingw-w64/${part}" ${ARGN})
    endforeach()
  endif()
endfunction()
