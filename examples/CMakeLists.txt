# A project of its own, against an installed bitmill: cmake -S examples -B out -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
project(bitmill_examples LANGUAGES C CXX)

find_package(bitmill REQUIRED)

foreach(source matmul.c matmul.cpp generate.c generate.cpp kernel.cpp)
  string(REPLACE . _ program ${source})
  add_executable(${program} ${source})
  target_link_libraries(${program} PRIVATE bitmill::bitmill)
endforeach()
