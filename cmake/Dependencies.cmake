# The libraries that more than one layer, or both the program and the fuzzers, need.

find_package(fmt REQUIRED)
if(fmt_VERSION VERSION_GREATER_EQUAL 12)
  add_compile_definitions(FMT_DEPRECATED_HEAVY_CORE)  # keeps fmt::format in fmt/core.h
endif()
find_package(nlohmann_json REQUIRED)

# bitmill_small_library(NAME HEADER)
# Makes bitmill::NAME. The archive comes first, so that a package does not depend on one distribution's shared library.
function(bitmill_small_library name header)
  find_library(${name}_LIBRARY NAMES lib${name}.a ${name} REQUIRED)
  find_path(${name}_INCLUDE_DIR ${header} REQUIRED)
  add_library(bitmill::${name} UNKNOWN IMPORTED GLOBAL)
  set_target_properties(bitmill::${name} PROPERTIES
    IMPORTED_LOCATION ${${name}_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${${name}_INCLUDE_DIR})
endfunction()

bitmill_small_library(md sha2.h)
bitmill_small_library(utf8proc utf8proc.h)
