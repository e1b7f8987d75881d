find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET GLOBAL libutf8proc)

bitmill_layer(text USES base io LINKS PkgConfig::PCRE2 PkgConfig::UTF8PROC)

# Only encoding is a hot loop.
file(GLOB cold CONFIGURE_DEPENDS chat.cpp settings.cpp tokenizer/from_*.cpp jinja/*.cpp)
set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
