bitmill_layer(api USES ref cpu COLD)
if(TARGET bitmill_sim)
  target_link_libraries(bitmill_api PUBLIC bitmill_sim)
endif()
