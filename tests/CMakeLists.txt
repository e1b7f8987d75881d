find_package(GTest REQUIRED)
include(GoogleTest)

bitmill_precompile(bitmill_test_headers <gtest/gtest.h>)
target_link_libraries(bitmill_test_headers PRIVATE GTest::gtest)
target_compile_options(bitmill_test_headers PRIVATE -O0)

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
