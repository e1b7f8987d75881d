#include "bench/ops/words.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "ops/operands.h"

namespace bitmill::bench {

constexpr ErrorKind kInvalid = ErrorKind::invalid_argument;

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    if (end > start) pieces.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return pieces;
}

std::vector<std::string> expand_lists(std::string_view text) {
  std::vector<std::string> lines{""};
  for (const std::string& word : split(text, ' ')) {
    std::vector<std::string> longer;
    for (const std::string& line : lines) {
      for (const std::string& choice : split(word, ',')) {
        longer.push_back(fmt::format("{}{}{}", line, line.empty() ? "" : " ", choice));
      }
    }
    lines = std::move(longer);
  }
  return lines;
}

int64_t parse_number(std::string_view word, std::string_view what, int64_t least) {
  int32_t number = 0;
  const auto parsed = std::from_chars(word.data(), word.data() + word.size(), number);
  if (parsed.ec != std::errc() || parsed.ptr != word.data() + word.size() || number < least) {
    fail(kInvalid, "{} is '{}', and must be a whole number of at least {}", what, word, least);
  }
  return number;
}

std::string Words::next(std::string_view what) {
  if (words_.empty()) fail(kInvalid, "{} is missing", what);
  std::string word = std::move(words_.front());
  words_.erase(words_.begin());
  return word;
}

int64_t Words::next_number(std::string_view what, int64_t least) { return parse_number(next(what), what, least); }

bool Words::flag(std::string_view name) { return std::erase(words_, name) > 0; }

std::string Words::text(std::string_view name, std::string_view fallback) {
  const std::string prefix = std::string(name) + "=";
  const auto found = std::ranges::find_if(words_, [&](const std::string& word) { return word.starts_with(prefix); });
  if (found == words_.end()) return std::string(fallback);
  std::string value = found->substr(prefix.size());
  words_.erase(found);
  return value;
}

int64_t Words::number(std::string_view name, int64_t fallback) {
  const std::string value = text(name, "");
  return value.empty() ? fallback : parse_number(value, name);
}

DType Words::type(std::string_view name) {
  const std::string value = text(name, "f32");
  for (const DType type : {DType::f32, DType::f16, DType::bf16}) {
    if (value == name_of(type)) return type;
  }
  fail(kInvalid, "{} is '{}', and must be f32, f16 or bf16", name, value);
}

void Words::finish() const {
  if (!words_.empty()) fail(kInvalid, "'{}' means nothing here; see --help", words_.front());
}

}  // namespace bitmill::bench
