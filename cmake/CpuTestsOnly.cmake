# Only the CPU back end and its tests, for other processors.
# No installed library is linked: fmt comes from its headers, and GoogleTest from its source.

find_path(FMT_INCLUDE_DIR fmt/core.h REQUIRED)
add_library(fmt::fmt INTERFACE IMPORTED)
target_compile_definitions(fmt::fmt INTERFACE FMT_HEADER_ONLY)
target_compile_options(fmt::fmt INTERFACE -idirafter${FMT_INCLUDE_DIR})

find_path(GTEST_SOURCE_DIR src/gtest-all.cc PATHS /usr/src/googletest/googletest REQUIRED)
add_library(gtest STATIC ${GTEST_SOURCE_DIR}/src/gtest-all.cc ${GTEST_SOURCE_DIR}/src/gtest_main.cc)
target_include_directories(gtest SYSTEM PUBLIC ${GTEST_SOURCE_DIR}/include PRIVATE ${GTEST_SOURCE_DIR})
target_compile_options(gtest PRIVATE -O0)
add_library(GTest::gtest_main ALIAS gtest)
include(GoogleTest)

bitmill_precompile(bitmill_headers)
bitmill_precompile(bitmill_test_headers <gtest/gtest.h>)
target_link_libraries(bitmill_test_headers PRIVATE gtest)
target_compile_options(bitmill_test_headers PRIVATE -O0)

# base, without what needs a library of the other processor's.
file(GLOB base CONFIGURE_DEPENDS src/base/*.cpp)
list(FILTER base EXCLUDE REGEX "/(digest|printable)\\.cpp$")
add_library(bitmill_base STATIC ${base} tests/cpu/cross/printable.cpp)
target_include_directories(bitmill_base PUBLIC src include)
target_link_libraries(bitmill_base PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(bitmill_base REUSE_FROM bitmill_headers)

foreach(folder src/quant src/ops src/backends/ref src/backends/cpu src/selftest tests/cpu)
  add_subdirectory(${folder})
endforeach()
