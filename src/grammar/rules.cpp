#include "grammar/rules.h"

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

std::string counts(int64_t least, int64_t most) {
  return fmt::format("{{{},{}}}", least, most < 0 ? "" : std::to_string(most));
}

std::string repeated(const std::string& expression, int64_t least, int64_t most) {
  if (most == 0) return literal("");
  return "(" + expression + ")" + (least == 0 && most < 0 ? "*" : counts(least, most));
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

}  // namespace bitmill::grammar
