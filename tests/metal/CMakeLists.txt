bitmill_test(metal USES sim msl selftest)

# Takes the place of Metal when it is preloaded. tests/python/test_metal.py does that.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  file(GLOB sources CONFIGURE_DEPENDS stand_in/*.cpp)
  add_library(metal_stand_in MODULE ${sources})
  set_target_properties(metal_stand_in PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_include_directories(metal_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(metal_stand_in PRIVATE STAND_IN_INCLUDE="${CMAKE_CURRENT_SOURCE_DIR}/stand_in")
  target_compile_options(metal_stand_in PRIVATE -O1 -fno-sanitize=all)
  target_link_libraries(metal_stand_in PRIVATE ${CMAKE_DL_LIBS})
endif()
