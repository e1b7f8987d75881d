# Only Boost's headers, and only for http.cpp.
find_path(BEAST_INCLUDE_DIR boost/beast/version.hpp REQUIRED)

bitmill_layer(server USES session COLD)
target_include_directories(bitmill_server SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})
