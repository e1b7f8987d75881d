bitmill_layer(api USES session devices COLD)
set_source_files_properties(c/boundary.cpp PROPERTIES COMPILE_DEFINITIONS BITMILL_VERSION="${PROJECT_VERSION}")
