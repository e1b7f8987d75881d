find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET GLOBAL libpcre2-8)
# Its shared library changes name from one distribution to the next, so the archive comes first.
find_library(UTF8PROC_LIBRARY NAMES libutf8proc.a utf8proc REQUIRED)
pkg_check_modules(UTF8PROC REQUIRED libutf8proc)

bitmill_layer(text USES base io LINKS PkgConfig::PCRE2 ${UTF8PROC_LIBRARY})
target_include_directories(bitmill_text SYSTEM PRIVATE ${UTF8PROC_INCLUDE_DIRS})

# Only encoding is a hot loop.
file(GLOB cold CONFIGURE_DEPENDS chat.cpp settings.cpp tokenizer/from_*.cpp tokenizer/recipes.cpp jinja/*.cpp reply/*.cpp)
set_source_files_properties(${cold} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
