bitmill_layer(shards USES models COLD)
target_compile_definitions(bitmill_shards PRIVATE BITMILL_VERSION="${PROJECT_VERSION}")
