find_package(GTest REQUIRED)
include(GoogleTest)

bitmill_precompile(bitmill_test_headers <gtest/gtest.h>)
target_link_libraries(bitmill_test_headers PRIVATE GTest::gtest)
target_compile_options(bitmill_test_headers PRIVATE -O0)

# A target, so that the minutes which pip takes on a fresh machine pass beside the compiler's.
add_custom_target(python_packages COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup.sh python
  COMMENT "Installing the tests' Python packages, if they are missing")

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
