find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)

bitmill_layer(text USES base io LINKS PkgConfig::PCRE2)

# Only encoding is a hot loop.
file(GLOB cold CONFIGURE_DEPENDS chat.cpp exact_json.cpp settings.cpp tokenizer/from_*.cpp tokenizer/recipes.cpp jinja/*.cpp reply/*.cpp)
set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
