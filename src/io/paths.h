// Names that come from a file or the hub.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace bitmill {

/// Whether `name`, joined to a folder, stays inside it.
inline bool is_inner_path(std::string_view name) {
  const std::string framed = std::string("/").append(name).append("/");
  const auto contains = [&](const char* part) { return framed.find(part) != std::string::npos; };
  const bool odd =
      std::any_of(name.begin(), name.end(), [](unsigned char c) { return c < ' ' || c == 0x7F || c == '\\'; });
  return !odd && !contains("//") && !contains("/./") && !contains("/../");
}

}  // namespace bitmill
