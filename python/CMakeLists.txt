# The Python package: importable from python/ in the build tree, and installed only into a wheel.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE installed OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# pip installs nanobind in a new place for each build. In a copy, its paths are always the same, as ccache needs.
get_filename_component(installed ${installed} DIRECTORY)
file(COPY ${installed}/ DESTINATION nanobind-source PATTERN __pycache__ EXCLUDE)
set(nanobind_DIR ${CMAKE_CURRENT_BINARY_DIR}/nanobind-source/cmake)
find_package(nanobind CONFIG REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/bitmill)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")  # our warnings are not for nanobind's own sources
file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(bitmill_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN bitmill ${sources})
set_target_properties(bitmill_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
target_include_directories(bitmill_python PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(bitmill_python PRIVATE -Wall -Wextra -Wshadow -Wno-missing-field-initializers -O1)
# The library goes inside, and hidden, so that the wheel needs no search path and meets no other copy of it.
target_link_libraries(bitmill_python PRIVATE bitmill_api)
if(NOT APPLE)
  target_link_options(bitmill_python PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  # nanobind brings robin_map, whose notice heads its sources.
  file(GLOB notice ${installed}/LICENSE ${installed}-*.dist-info/licenses/LICENSE)
  bitmill_notice(nanobind ${notice})
  file(READ ${installed}/ext/robin_map/include/tsl/robin_map.h text)
  string(REGEX REPLACE "#ifndef.*" "" text "${text}")
  file(WRITE ${PROJECT_BINARY_DIR}/licenses/robin_map.txt "${text}")
  install(DIRECTORY ${PROJECT_BINARY_DIR}/licenses DESTINATION ${SKBUILD_METADATA_DIR} COMPONENT wheel)
  install(TARGETS bitmill_python LIBRARY DESTINATION bitmill COMPONENT wheel)
  install(TARGETS bitmill_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
else()
  file(MAKE_DIRECTORY ${package})
  file(GLOB files CONFIGURE_DEPENDS bitmill/*.py bitmill/*.pyi bitmill/py.typed)
  foreach(file ${files})
    get_filename_component(name ${file} NAME)
    file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
