# Developer tools, built on request: `ninja -C build ops_bench`.
add_executable(ops_bench EXCLUDE_FROM_ALL ops_bench.cpp ops/stage.cpp ops/words.cpp ops/workloads.cpp)
set_target_properties(ops_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_include_directories(ops_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(ops_bench PRIVATE $<$<CONFIG:Release>:-O1>)
target_precompile_headers(ops_bench REUSE_FROM bitmill_headers)
target_link_libraries(ops_bench PRIVATE bitmill_devices bitmill_selftest)

add_executable(cpu_limits EXCLUDE_FROM_ALL cpu_limits.cpp)
set_target_properties(cpu_limits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_precompile_headers(cpu_limits REUSE_FROM bitmill_headers)
target_link_libraries(cpu_limits PRIVATE bitmill_cpu)

add_executable(call_cost EXCLUDE_FROM_ALL call_cost.cpp)
set_target_properties(call_cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(call_cost PRIVATE bitmill_api)

add_executable(grammar_bench EXCLUDE_FROM_ALL grammar_bench.cpp)
set_target_properties(grammar_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(grammar_bench PRIVATE bitmill_grammar)
bitmill_cold(grammar_bench)

add_executable(expert_misses EXCLUDE_FROM_ALL expert_misses.cpp)
set_target_properties(expert_misses PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(expert_misses PRIVATE bitmill_sim)
bitmill_cold(expert_misses)
