# libbitmill.so, what `cmake --install` gives, and the tarball.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(bitmill_shared SHARED $<TARGET_OBJECTS:bitmill_api>)
add_library(bitmill::bitmill ALIAS bitmill_shared)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(bitmill_shared PROPERTIES
  OUTPUT_NAME bitmill
  EXPORT_NAME bitmill
  VERSION ${PROJECT_VERSION}
  SOVERSION 0
  LINKER_LANGUAGE CXX
  LINK_DEPENDS ${exports}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(bitmill_shared PRIVATE bitmill_api)
if(NOT APPLE)  # whose linker has neither option
  target_link_options(bitmill_shared PRIVATE LINKER:--version-script=${exports} LINKER:--exclude-libs,libutf8proc.a:libmd.a)
endif()
target_compile_features(bitmill_shared INTERFACE cxx_std_20)
target_include_directories(bitmill_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/bitmill)
install(TARGETS bitmill_cli)
install(TARGETS bitmill_shared EXPORT bitmill)
install(DIRECTORY include/bitmill TYPE INCLUDE)
install(EXPORT bitmill NAMESPACE bitmill:: FILE bitmill-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(bitmill-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/bitmill-config-version.cmake DESTINATION ${package_dir})

# The prefix may change at install time, so the file finds it from its own place.
file(RELATIVE_PATH prefix_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/bitmill.pc.in bitmill.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/bitmill.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# `cpack` packs that same tree as bitmill-VERSION-SYSTEM-PROCESSOR.tar.gz.
install(FILES LICENSE TYPE DOC)
install(DIRECTORY ${PROJECT_BINARY_DIR}/licenses TYPE DOC)
set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
string(TOLOWER bitmill-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR} CPACK_PACKAGE_FILE_NAME)
include(CPack)
