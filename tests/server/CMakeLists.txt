# For `make races`: the program with no other command and no GPU layer, which halves the build.
find_package(CLI11 REQUIRED)
set(borrowed apps/command_line.cpp apps/commands/serve.cpp apps/input.cpp apps/main.cpp apps/model_options.cpp
  apps/options.cpp apps/output.cpp)
list(TRANSFORM borrowed PREPEND ${PROJECT_SOURCE_DIR}/)
add_executable(serve_only EXCLUDE_FROM_ALL serve_only/parts.cpp ${borrowed})
set_target_properties(serve_only PROPERTIES OUTPUT_NAME bitmill)
target_include_directories(serve_only PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(serve_only PRIVATE BITMILL_VERSION="${PROJECT_VERSION}")
target_link_libraries(serve_only PRIVATE bitmill_server bitmill_cpu CLI11::CLI11)
bitmill_cold(serve_only)
