bitmill_layer(base LINKS fmt::fmt Threads::Threads ${CMAKE_DL_LIBS} bitmill::md bitmill::utf8proc)
target_include_directories(bitmill_base PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
