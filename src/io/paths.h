// Names that come from a file or the hub.
#pragma once

#include <algorithm>
#include <filesystem>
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

/// A hub name stays whole. A path gives only its last part, which keeps the server's folders private.
inline std::string public_name(std::string_view model) {
  std::error_code error;
  if (!std::filesystem::exists(model, error)) return std::string(model);
  const std::filesystem::path path = std::filesystem::absolute(model).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename().string();
}

}  // namespace bitmill
