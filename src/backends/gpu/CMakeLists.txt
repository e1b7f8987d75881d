bitmill_layer(gpu USES kernels COLD)
set_source_files_properties(host_tiles.cpp miss_worker.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CONFIG:Release>:-O3;-ffp-contract=fast>" SKIP_PRECOMPILE_HEADERS ON)
