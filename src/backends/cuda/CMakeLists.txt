bitmill_layer(cuda USES gpu ptx LINKS ${CMAKE_DL_LIBS} COLD)
