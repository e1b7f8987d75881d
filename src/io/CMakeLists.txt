# Only libcurl's headers: the library itself is opened when a download needs it.
find_path(CURL_INCLUDE_DIR curl/curl.h REQUIRED)

bitmill_layer(io USES quant LINKS nlohmann_json::nlohmann_json COLD)
target_include_directories(bitmill_io SYSTEM PRIVATE ${CURL_INCLUDE_DIR})
