#include "apps/input.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "apps/output.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/strings.h"
#include "media/image/header.h"
#include "session/conversation_json.h"
#include "text/exact_json.h"
#include "text/unicode.h"

namespace bitmill::cli {

std::string read_text(const std::string& path) {
  std::string text = read_text_file(path);
  require_utf8(text, path);
  return text;
}

std::vector<std::string> read_lines(const std::string& path) {
  const std::string whole = unix_lines(read_text(path));
  std::vector<std::string> lines;
  for (std::string_view text = whole; !text.empty();) {
    const std::string_view line = lines.emplace_back(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
  }
  return lines;
}

std::string read_source(const std::optional<std::string>& path) {
  if (!path) return {};
  std::string source = read_text(*path);
  if (trimmed(source).empty()) fail(ErrorKind::invalid_argument, "{} is empty", *path);
  return source;
}

std::string read_image(const std::string& path) {
  std::string file = read_file(path);
  read_image_header(file, path);
  return file;
}

std::string typed_path(std::string_view typed) {
  if (std::error_code ignored; std::filesystem::exists(typed, ignored)) return std::string(typed);
  const bool is_quoted = typed.starts_with('\'') || typed.starts_with('"');  // or an apostrophe is part of the name
  std::string path;
  char quote = 0;
  for (size_t i = 0; i < typed.size(); ++i) {
    const char c = typed[i];
    if (c == '\\' && quote != '\'' && i + 1 < typed.size()) {
      path += typed[++i];
    } else if (is_quoted && (quote != 0 ? c == quote : c == '\'' || c == '"')) {
      quote = quote != 0 ? '\0' : c;
    } else {
      path += c;
    }
  }
  return path.starts_with("~/") ? environment({"HOME"}) + path.substr(1) : path;
}

std::vector<std::string> read_tool_list(const std::string& path) {
  const OrderedJson list = parse_exact_json(read_text(path), path);
  return read_tools(JsonField(&list, path));
}

std::optional<std::string> read_piped_input() {
  if (isatty(STDIN_FILENO) != 0 || (fcntl(STDIN_FILENO, F_GETFL) & O_ACCMODE) == O_WRONLY) return {};
  constexpr int kPatienceMs = 3000;
  if (pollfd input{STDIN_FILENO, POLLIN, 0}; poll(&input, 1, kPatienceMs) == 0) {
    note("note: waiting for standard input; if none is meant to come, add </dev/null");
  }
  const std::string text = read_standard_input();
  require_utf8(text, "standard input");
  return unix_lines(text);
}

std::string unix_lines(std::string_view text) {
  std::string lines;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") lines += text[i] == '\r' ? '\n' : text[i];
  }
  return lines;
}

}  // namespace bitmill::cli
