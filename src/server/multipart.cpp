#include "server/multipart.h"

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"

namespace bitmill::server {
namespace {

constexpr size_t kMaxBoundary = 70;
constexpr size_t kMaxHeaderBytes = 8192;  // of one part
constexpr std::string_view kLineEnd = "\r\n";

[[noreturn]] void reject(std::string_view why) { fail(ErrorKind::invalid_argument, "the form {}", why); }

/// Removes the text up to the next `separator` outside quotes, and returns it.
std::string_view take_item(std::string_view& text, char separator) {
  size_t end = 0;
  for (bool quoted = false; end < text.size() && (quoted || text[end] != separator); ++end) {
    if (text[end] == '"') quoted = !quoted;
    if (quoted && text[end] == '\\') ++end;
  }
  const std::string_view item = text.substr(0, end);
  text.remove_prefix(std::min(end + 1, text.size()));
  return trimmed(item);
}

/// Of a header's value such as `form-data; name="file"`. Empty if it is absent.
std::string_view parameter(std::string_view value, std::string_view name) {
  while (!value.empty()) {
    std::string_view item = take_item(value, ';');
    if (lowercase(take_item(item, '=')) == name) return trimmed(item, " \t\"");
  }
  return {};
}

/// `text` starts with the end of the boundary's line.
FormPart read_part(std::string_view text) {
  const size_t blank_line = text.substr(0, kMaxHeaderBytes).find("\r\n\r\n");
  if (blank_line == std::string_view::npos) reject("has a part whose headers do not end within 8 KiB");
  for (std::string_view headers = text.substr(0, blank_line + kLineEnd.size()); !headers.empty();) {
    std::string_view line = headers.substr(0, headers.find(kLineEnd));
    headers.remove_prefix(line.size() + kLineEnd.size());
    if (lowercase(take_item(line, ':')) != "content-disposition") continue;
    if (const std::string_view name = parameter(line, "name"); !name.empty())
      return {std::string(name), text.substr(blank_line + 4)};
  }
  reject("has a part with no name");
}

}  // namespace

std::vector<FormPart> read_form(std::string_view content_type, std::string_view body) {
  const bool is_form = lowercase(take_item(content_type, ';')) == "multipart/form-data";
  const std::string_view boundary = parameter(content_type, "boundary");
  if (!is_form || boundary.empty() || boundary.size() > kMaxBoundary) {
    fail(ErrorKind::invalid_argument,
         "the request must be multipart/form-data with a boundary, as `curl -F file=@FILE` sends it");
  }
  const std::string delimiter = fmt::format("\r\n--{}", boundary);
  const auto take_until_delimiter = [&] {
    const size_t end = body.find(delimiter);
    if (end == std::string_view::npos) reject("is cut off, or has another boundary than its Content-Type says");
    const std::string_view before = body.substr(0, end);
    body.remove_prefix(end + delimiter.size());
    return before;
  };
  if (const std::string_view first = std::string_view(delimiter).substr(kLineEnd.size()); body.starts_with(first)) {
    body.remove_prefix(first.size());
  } else {
    take_until_delimiter();
  }
  std::vector<FormPart> parts;
  while (!body.starts_with("--")) {
    if (parts.size() == kMaxFormParts) reject(fmt::format("has more than {} parts", kMaxFormParts));
    parts.push_back(read_part(take_until_delimiter()));
  }
  return parts;
}

}  // namespace bitmill::server
