# Makes the target xgrammar: an installed copy, or else one compiled here, since its own CMake files force the Python
# bindings on.

find_library(XGRAMMAR_LIBRARY xgrammar)
find_path(XGRAMMAR_INCLUDE_DIR xgrammar/compiler.h)
if(XGRAMMAR_LIBRARY AND XGRAMMAR_INCLUDE_DIR)
  # It installs no version number.
  file(STRINGS ${XGRAMMAR_INCLUDE_DIR}/xgrammar/compiler.h recent REGEX enable_dynamic_compilation)
  if(recent)
    add_library(xgrammar UNKNOWN IMPORTED GLOBAL)
    set_target_properties(xgrammar PROPERTIES
      IMPORTED_LOCATION ${XGRAMMAR_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${XGRAMMAR_INCLUDE_DIR})
    bitmill_system_notice(xgrammar xgrammar/compiler.h)
    return()
  endif()
endif()

# One copy serves every build folder and checkout, so that ccache compiles it once.
file(STRINGS requirements.txt requirement)
string(REGEX MATCH "[0-9.]+" version "${requirement}")
set(XGRAMMAR_SOURCE "" CACHE PATH "XGrammar's unpacked source package, for a build with no network")
if(XGRAMMAR_SOURCE)
  set(source ${XGRAMMAR_SOURCE})
else()
  set(source $ENV{HOME}/.cache/bitmill/xgrammar-${version})
endif()
if(NOT EXISTS ${source})
  message(STATUS "Fetching XGrammar ${version}")
  execute_process(COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/fetch.sh ${source} RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "pip could not fetch the source of XGrammar ${version}. Install XGrammar, or unpack its source "
      "package and set XGRAMMAR_SOURCE to that folder.")
  endif()
endif()

bitmill_notice(xgrammar ${source}/NOTICE ${source}/LICENSE ${source}/3rdparty/dlpack/LICENSE)
file(READ ${source}/3rdparty/picojson/picojson.h header LIMIT 2000)  # its licence is its first comment
string(REGEX REPLACE "\\*/.*" "*/\n" header "${header}")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/picojson.txt "${header}")
bitmill_notice(picojson ${CMAKE_CURRENT_BINARY_DIR}/picojson.txt)

# The sanitizers' builds take the objects of the release build from ccache, and so need its compiler and its flags.
if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")
  find_program(RELEASE_COMPILER c++)
  list(PREPEND CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_COMPILER=${RELEASE_COMPILER})
  remove_definitions(-DBITMILL_SANITIZED)
  set(CMAKE_CXX_FLAGS "")
  set(CMAKE_CXX_FLAGS_SANITIZE ${CMAKE_CXX_FLAGS_RELEASE})
endif()
file(GLOB sources ${source}/cpp/*.cc ${source}/cpp/converter_ext/*.cc ${source}/cpp/support/*.cc)
add_library(xgrammar STATIC ${sources})
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(xgrammar SYSTEM PUBLIC ${source}/include ${source}/3rdparty/dlpack/include
  PRIVATE ${source}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0)
target_compile_options(xgrammar PRIVATE -w)
target_link_libraries(xgrammar PUBLIC Threads::Threads)

# Only matching is a hot loop.
list(FILTER sources EXCLUDE REGEX "/(earley_parser|grammar_matcher|grammar_compiler)\\.cc$")
set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O1)
