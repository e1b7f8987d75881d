bitmill_layer(grammar USES text COLD)
target_link_libraries(bitmill_grammar PRIVATE xgrammar)
