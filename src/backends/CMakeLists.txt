foreach(backend ref cpu gpu cuda metal sim)
  add_subdirectory(${backend})
endforeach()

# `open_device`. Layers above only include its header, so that a program can bring fewer back ends, as `make races` does.
add_library(bitmill_devices STATIC devices.cpp)
target_link_libraries(bitmill_devices PUBLIC bitmill_ref bitmill_cpu bitmill_cuda bitmill_metal bitmill_sim)
bitmill_cold(bitmill_devices)
