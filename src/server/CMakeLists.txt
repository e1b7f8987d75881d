# Only Boost's headers, and only for http.cpp.
find_path(BEAST_INCLUDE_DIR boost/beast/version.hpp REQUIRED)

# It also needs api/loaded_model.cpp, which the program links: `make races` does without the GPU layers behind it.
bitmill_layer(server USES engine text COLD)
target_include_directories(bitmill_server SYSTEM PRIVATE ${BEAST_INCLUDE_DIR})
