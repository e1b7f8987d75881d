#include "text/markers.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/strings.h"

namespace bitmill::text {
namespace {

constexpr size_t kLongestName = 64;
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kBrackets{{{"<", ">"}, {"[", "]"}, {"◁", "▷"}}};

/// Elements that chat formats also use, such as `summary`, `output` and `search`, are left out. Gemma has `bbox` among
/// its tags.
constexpr std::string_view kHtml =
    " a abbr article aside b bbox blockquote body br button caption center cite code col colgroup dd del div dl dt em"
    " figcaption figure font footer form h1 h2 h3 h4 h5 h6 head header hr html i iframe img ins kbd label li link main"
    " mark math meta nav ol option p pre q s script section select small span strong style sub sup svg table tbody td"
    " textarea tfoot th thead title tr u ul ";

bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c & 0x80) != 0; }

bool is_name(std::string_view name, bool angled) {
  if (name.find_first_of(" \t\r\n<[") != std::string_view::npos) return false;
  if (angled && (name.starts_with('|') || name.ends_with('|'))) return true;
  if (std::ranges::count_if(name, is_letter) < (angled ? 1 : 2)) return false;  // as in `<=>` and `[i]`
  return !angled || kHtml.find(" " + std::string(trimmed(name, "/")) + " ") == std::string_view::npos;
}

}  // namespace

size_t marker_length(std::string_view text) {
  for (const auto& [open, close] : kBrackets) {
    if (!text.starts_with(open)) continue;
    const std::string_view inside = text.substr(open.size(), kLongestName);
    const size_t length = inside.find(close);
    if (length == std::string_view::npos || !is_name(inside.substr(0, length), open == "<")) return 0;
    return open.size() + length + close.size();
  }
  return 0;
}

bool is_marker(std::string_view token) {
  token = trimmed(token);
  if (token.starts_with("<|") || token.starts_with("<｜") || token.ends_with("|>")) return true;
  return !token.empty() && marker_length(token) == token.size();
}

}  // namespace bitmill::text
