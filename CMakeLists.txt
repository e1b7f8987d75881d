cmake_minimum_required(VERSION 3.22)
if(SKBUILD)
  include(cmake/CheckPackages.cmake)
endif()
project(bitmill VERSION 0.2.0 LANGUAGES C CXX)

option(BITMILL_PYTHON "Build the Python package, for a Python_EXECUTABLE that has nanobind" OFF)
option(BITMILL_TESTS "Build the tests" OFF)
set(BITMILL_TEST_FILTER "*" CACHE STRING "The C++ tests that CTest runs, as a GoogleTest filter")
option(BITMILL_CPU_TESTS_ONLY "Build the tests of the CPU back end and nothing else" OFF)
option(BITMILL_FUZZ "Build the fuzzers and nothing else; needs Clang" OFF)

include(cmake/Layers.cmake)
find_package(Threads REQUIRED)
if(BITMILL_CPU_TESTS_ONLY)
  include(cmake/CpuTestsOnly.cmake)
  return()
endif()
include(cmake/Dependencies.cmake)
if(BITMILL_FUZZ)
  add_subdirectory(fuzz)
  return()
endif()
include(cmake/Notices.cmake)
bitmill_precompile(bitmill_headers)

foreach(folder
    src/base src/quant src/io src/ops src/text src/media cmake/xgrammar src/grammar
    src/gpu/ir src/gpu/lang src/gpu/ptx src/gpu/msl src/gpu/checker src/gpu/kernels
    src/backends src/models src/convert src/engine src/placement src/shards src/session src/api src/server src/selftest apps bench)
  add_subdirectory(${folder})
endforeach()

include(cmake/Install.cmake)
if(BITMILL_PYTHON)
  add_subdirectory(python)
endif()

if(BITMILL_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(fuzz)
endif()
