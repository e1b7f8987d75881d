// The chat page, whose files are built into the program.
#pragma once

#include <string_view>

namespace bitmill::server {

struct PageFile {
  std::string_view path;
  std::string_view type;
  std::string_view text;
};

/// Null for any other path.
const PageFile* find_page_file(std::string_view path);

/// Even a fault in the page could run no script from a model's text, and reach no other host.
constexpr std::string_view kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

}  // namespace bitmill::server
