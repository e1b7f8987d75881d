# With BITMILL_FUZZ, a libFuzzer program for each file in targets/, and of the layers only what reads files.
# Without it, the same sources are merely declared, so that the linter knows their flags.
file(GLOB harness CONFIGURE_DEPENDS harness/*.cpp)
file(GLOB targets CONFIGURE_DEPENDS targets/*.cpp)
set(includes ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
if(NOT BITMILL_FUZZ)
  add_library(fuzz_sources OBJECT EXCLUDE_FROM_ALL ${harness} ${targets})
  target_include_directories(fuzz_sources PRIVATE ${includes})
  return()
endif()

include_directories(${includes})
add_compile_definitions(FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION _GLIBCXX_ASSERTIONS)
set(sanitizers -fsanitize=fuzzer,address,undefined,float-cast-overflow -fno-sanitize=vptr,function)
add_link_options(${sanitizers})
link_libraries(fmt::fmt nlohmann_json::nlohmann_json bitmill::utf8proc)

find_package(PkgConfig REQUIRED)
pkg_check_modules(TEXT REQUIRED IMPORTED_TARGET libpcre2-8)

# fuzz_library(NAME HEADERS GLOB...), from the sources that no earlier call took.
set(taken ${PROJECT_SOURCE_DIR}/src/base/mapped_file.cpp ${PROJECT_SOURCE_DIR}/src/io/hub.cpp)
macro(fuzz_library name headers)
  set(globs ${ARGN})
  list(TRANSFORM globs PREPEND ${PROJECT_SOURCE_DIR}/)
  file(GLOB sources CONFIGURE_DEPENDS ${globs})
  list(REMOVE_ITEM sources ${taken})
  list(APPEND taken ${sources})
  add_library(${name} STATIC ${sources})
  target_precompile_headers(${name} REUSE_FROM ${headers})
endmacro()

# Instrumenting takes most of the compiler's time and of a run's, so what no input reaches goes without.
bitmill_precompile(plain_headers)
bitmill_precompile(checked_headers <nlohmann/json.hpp>)
fuzz_library(fuzz_io checked_headers src/io/*.cpp src/io/packed/*.cpp src/base/error.cpp src/base/printable.cpp
  src/quant/matrix.cpp src/quant/format.cpp)
fuzz_library(fuzz_text checked_headers src/text/tokenizer.cpp src/text/settings.cpp src/text/unicode.cpp
  src/text/marked_text.cpp src/text/markers.cpp src/text/tokenizer/*.cpp src/text/jinja/*.cpp)
fuzz_library(fuzz_models checked_headers src/models/*.cpp src/models/families/*.cpp)
fuzz_library(fuzz_plain plain_headers fuzz/harness/*.cpp src/base/*.cpp src/quant/*.cpp src/quant/lanes/*.cpp)
fuzz_library(fuzz_ops plain_headers src/ops/*.cpp)
fuzz_library(fuzz_forms checked_headers src/server/multipart.cpp)
set(checked checked_headers fuzz_forms fuzz_io fuzz_text fuzz_models)

set(gguf_uses fuzz_io)
set(safetensors_uses fuzz_io)
set(tokenizer_uses fuzz_text fuzz_io PkgConfig::TEXT)
set(jinja_uses ${tokenizer_uses})
set(multipart_uses fuzz_forms fuzz_io)
set(config_uses fuzz_models fuzz_io fuzz_ops)
foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  add_executable(fuzz_${name} ${source})
  target_precompile_headers(fuzz_${name} REUSE_FROM checked_headers)
  # The checked libraries come first, so that theirs are the inline functions that stay.
  target_link_libraries(fuzz_${name} PRIVATE -Wl,--start-group ${${name}_uses} fuzz_plain -Wl,--end-group
    fmt::fmt bitmill::md bitmill::utf8proc)
  list(APPEND checked fuzz_${name})
endforeach()
foreach(target ${checked})
  target_compile_options(${target} PRIVATE -O1 -gline-tables-only ${sanitizers} -fno-sanitize-recover=all
    -fsanitize-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/unchecked.txt
    -fsanitize-coverage-ignorelist=${CMAKE_CURRENT_SOURCE_DIR}/uncovered.txt)
endforeach()
