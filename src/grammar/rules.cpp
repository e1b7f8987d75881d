#include "grammar/rules.h"

#include <algorithm>

#include "base/error.h"

namespace bitmill::grammar {
namespace {

std::string joined(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) text.append(&part == parts.data() ? "" : separator).append(part);
  return text;
}

}  // namespace

void check_size(int64_t size) {
  if (size <= kMaxSize) return;
  fail(ErrorKind::invalid_argument,
       "the constraint on the output is too large to compile; use fewer properties, choices or counted repetitions");
}

void check_depth(int64_t depth) {
  if (depth <= kMaxDepth) return;
  fail(ErrorKind::invalid_argument, "the constraint on the output is nested more than {} levels deep", kMaxDepth);
}

int64_t size_of_class(std::string_view text) {
  constexpr int64_t kDigitSize = 5;
  if (text.find_first_not_of("[]0123456789abcdefABCDEF+-.,:_ ") == std::string_view::npos) return kDigitSize;
  const bool ascii = std::ranges::all_of(text, [](char c) { return (c & 0x80) == 0; });
  const bool wide = !ascii || text.starts_with("[^") || text.find_first_of("~DSWU") != std::string_view::npos ||
                    text.find("\\u") != std::string_view::npos || text.find("\\x") != std::string_view::npos;
  return wide ? kAnyCharacterSize : kLetterSize;
}

std::string literal(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    const auto byte = static_cast<uint8_t>(c);
    quoted += byte < ' ' ? fmt::format("\\u{:04x}", byte) : std::string(1, c);
  }
  return quoted += '"';
}

std::string any_of(const std::vector<std::string>& expressions) { return "(" + joined(expressions, " | ") + ")"; }

std::string text_without(const std::vector<std::string>& words) {
  std::vector<std::string> literals;
  for (const std::string& word : words) literals.push_back(literal(word));
  return fmt::format("TagDispatch(loop_after_dispatch=false, excludes=({}))", joined(literals, ", "));
}

std::string repeated(const std::string& expression, int64_t least, int64_t most) {
  if (most == 0) return literal("");
  if (most < 0) return least == 0 ? fmt::format("({})*", expression) : fmt::format("({}){{{},}}", expression, least);
  return fmt::format("({}){{{},{}}}", expression, least, most);
}

std::string Rules::add(const std::string& body, int64_t unrolled) {
  const auto [entry, is_new] = names_.try_emplace(body);
  if (is_new) define(entry->second = reserve(), body, unrolled);
  return entry->second;
}

void Rules::define(const std::string& name, const std::string& body, int64_t unrolled) {
  check_size(size_ += std::ssize(body) + unrolled);
  text_.append(name).append(" ::= ");
  for (const char& c : body) text_ += c == kItself ? std::string_view(name) : std::string_view(&c, 1);
  text_ += '\n';
}

void UnrolledSize::add(int64_t size) { check_size(groups_.back() += last_ = size); }

void UnrolledSize::open_group() {
  groups_.push_back(0);
  check_depth(std::ssize(groups_));
}

void UnrolledSize::close_group() {
  if (!in_group()) return;  // which XGrammar reports
  const int64_t size = groups_.back();
  groups_.pop_back();
  add(size + 1);
}

void UnrolledSize::repeat(std::string_view text) {
  int64_t most = 1;
  int64_t count = 0;
  for (const char c : text.substr(1, text.find_first_not_of("0123456789, ", 1) - 1)) {
    count = c == ',' || c == ' ' ? 0 : std::min(count * 10 + (c - '0'), kUnrolledRepeats);
    most = std::max(most, count);
  }
  groups_.back() -= last_;
  add(last_ * most);
}

}  // namespace bitmill::grammar
