# Installs the shared library with a CMake package and a pkg-config file. ggml is inside it, so there is nothing else to
# find, and none of ggml's files can clash with another copy's.

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/lorabake")

install(TARGETS lorabake-shared EXPORT lorabake)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/csrc/include/" TYPE INCLUDE)
install(EXPORT lorabake NAMESPACE lorabake:: FILE lorabakeConfig.cmake DESTINATION "${package_dir}")
write_basic_package_version_file(lorabakeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/lorabakeConfigVersion.cmake" DESTINATION "${package_dir}")

# Relative to the file itself, so that `cmake --install --prefix` and a moved folder both work.
file(RELATIVE_PATH headers_from_pkgconfig "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file("${CMAKE_CURRENT_LIST_DIR}/lorabake.pc.in" lorabake.pc @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/lorabake.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

set(notices "${CMAKE_INSTALL_DATADIR}/licenses/lorabake")
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" "${PROJECT_SOURCE_DIR}/third_party/NOTICES.md" DESTINATION "${notices}")
lorabake_install_notices("${notices}")
