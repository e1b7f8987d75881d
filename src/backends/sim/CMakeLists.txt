if(TARGET bitmill_gpu)
  bitmill_layer(sim USES checker gpu COLD)
  target_compile_definitions(bitmill_sim INTERFACE BITMILL_HAS_SIM)
endif()
