find_package(CLI11 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(bitmill_cli ${sources})
set_target_properties(bitmill_cli PROPERTIES OUTPUT_NAME bitmill RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(bitmill_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(bitmill_cli PRIVATE BITMILL_VERSION="${PROJECT_VERSION}")
bitmill_cold(bitmill_cli)
target_link_libraries(bitmill_cli PRIVATE
  bitmill_base
  bitmill_server
  bitmill_api
  bitmill_convert
  bitmill_selftest
  bitmill_text
  CLI11::CLI11)
