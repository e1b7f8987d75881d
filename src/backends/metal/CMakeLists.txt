bitmill_layer(metal USES gpu msl LINKS ${CMAKE_DL_LIBS} COLD)
