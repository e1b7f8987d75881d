# Only Boost's headers, and only for http.cpp.
find_path(BEAST_INCLUDE_DIR boost/beast/version.hpp REQUIRED)

bitmill_layer(server USES session COLD)
target_include_directories(bitmill_server SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})

# The chat page is built in.
file(GLOB page_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} page/*)
foreach(file ${page_files})
  file(READ ${file} text)
  file(CONFIGURE OUTPUT ${file}.inc CONTENT "R\"page(@text@)page\"\n" @ONLY)
endforeach()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_files})
target_include_directories(bitmill_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
