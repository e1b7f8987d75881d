// Reads a body of the type multipart/form-data (RFC 7578).
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bitmill::server {

constexpr size_t kMaxFormParts = 64;

struct FormPart {
  std::string name;
  std::string_view content;  // within the body
};

/// Throws `invalid_argument` for another type, and for a body that is malformed or cut off.
std::vector<FormPart> read_form(std::string_view content_type, std::string_view body);

}  // namespace bitmill::server
