bitmill_layer(base LINKS fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(bitmill_base PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
