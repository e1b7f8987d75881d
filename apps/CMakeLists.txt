find_package(CLI11 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(bitmill_cli ${sources})
set_target_properties(bitmill_cli PROPERTIES OUTPUT_NAME bitmill RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(bitmill_cli PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(bitmill_cli PRIVATE BITMILL_VERSION="${PROJECT_VERSION}")
target_compile_options(bitmill_cli PRIVATE $<$<CONFIG:Release>:-O1>)
target_precompile_headers(bitmill_cli REUSE_FROM bitmill_headers)
target_link_libraries(bitmill_cli PRIVATE
  bitmill_base
  bitmill_api
  bitmill_selftest
  bitmill_text
  CLI11::CLI11)
