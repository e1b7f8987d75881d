# Compiler settings, and the functions that declare a layer and its tests.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # ccache needs the sloppiness to work with precompiled headers, and takes their checksums from sum_output.sh.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_PCH_EXTSUM=1
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()

# Programs get -fPIC too, so that they can share the layers' precompiled header.
add_compile_options(-fPIC -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")
  add_definitions(-DBITMILL_SANITIZED)
endif()
if(NOT APPLE)
  add_link_options(LINKER:--as-needed)
  find_program(LLD ld.lld)
  if(LLD AND CMAKE_BUILD_TYPE STREQUAL "Sanitize") # whose large objects take the default linker minutes in all
    add_link_options(-fuse-ld=lld)
  endif()
endif()

# bitmill_precompile(TARGET [HEADER...])
# Parsing the standard library is half of a typical file's time. Other targets take TARGET's result with REUSE_FROM.
# The cross build for macOS does without it, and so still sees a missing include.
function(bitmill_precompile target)
  file(CONFIGURE OUTPUT ${target}.cpp CONTENT "")
  add_library(${target} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${target}.cpp)
  target_link_libraries(${target} PRIVATE fmt::fmt)
  set_property(TARGET ${target} PROPERTY CXX_COMPILER_LAUNCHER
    sh ${PROJECT_SOURCE_DIR}/cmake/sum_output.sh ${CMAKE_CXX_COMPILER_LAUNCHER})
  if(CMAKE_BUILD_TYPE STREQUAL "Sanitize") # Clang reads only those parts of the result that a file uses
    target_link_libraries(${target} PRIVATE nlohmann_json::nlohmann_json)
    list(APPEND ARGN <condition_variable> <deque> <fstream> <future> <random> <ranges> <sstream> <thread>
      <unordered_set> <fmt/format.h> <nlohmann/json.hpp>)
  endif()
  target_precompile_headers(${target} PRIVATE
    <algorithm> <array> <atomic> <bit> <charconv> <chrono> <cmath> <cstring> <filesystem> <functional> <map> <memory>
    <mutex> <numeric> <optional> <set> <source_location> <span> <string> <unordered_map> <variant> <vector>
    <fmt/core.h> ${ARGN})
endfunction()

# bitmill_cold(TARGET)
# For code that is never a hot loop. It builds in about half the time: at -O1, or under the sanitizers at -O0, which
# needs a precompiled header of its own.
function(bitmill_cold target)
  set(headers bitmill_headers)
  if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")
    set(headers bitmill_cold_headers)
    if(NOT TARGET ${headers})
      bitmill_precompile(${headers})
      target_compile_options(${headers} PRIVATE -O0)
    endif()
  endif()
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1> $<$<CONFIG:Sanitize>:-O0>)
  target_precompile_headers(${target} REUSE_FROM ${headers})
endfunction()

# bitmill_layer(NAME [USES layer...] [LINKS target...] [COLD])
# Makes the static library bitmill_NAME from every source under the current folder.
function(bitmill_layer name)
  cmake_parse_arguments(ARG "COLD" "" "USES;LINKS" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  add_library(bitmill_${name} STATIC ${sources})
  list(TRANSFORM ARG_USES PREPEND bitmill_)
  target_link_libraries(bitmill_${name} PUBLIC ${ARG_USES} ${ARG_LINKS})
  if(ARG_COLD)
    bitmill_cold(bitmill_${name})
  else()
    target_precompile_headers(bitmill_${name} REUSE_FROM bitmill_headers)
  endif()
endfunction()

# bitmill_test(NAME [USES layer...] [LINKS target...])
# Makes the GoogleTest program NAME_test from every source in the current folder.
function(bitmill_test name)
  cmake_parse_arguments(ARG "" "" "USES;LINKS" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  list(TRANSFORM ARG_USES PREPEND bitmill_)
  target_link_libraries(${name}_test PRIVATE ${ARG_USES} ${ARG_LINKS} GTest::gtest_main)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_options(${name}_test PRIVATE -O0)
  target_precompile_headers(${name}_test REUSE_FROM bitmill_test_headers)
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 TEST_FILTER ${BITMILL_TEST_FILTER}
    PROPERTIES ENVIRONMENT BITMILL_SOURCE_DIR=${PROJECT_SOURCE_DIR})
endfunction()
