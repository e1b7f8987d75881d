bitmill_layer(api USES engine text ref cpu cuda metal sim selftest COLD)
set_source_files_properties(c/boundary.cpp PROPERTIES COMPILE_DEFINITIONS BITMILL_VERSION="${PROJECT_VERSION}")
