// One recursive reader takes all three notations, since models mix them. It repairs only what has a single reading.
#include "text/reply/literal.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/strings.h"
#include "io/limits.h"
#include "text/exact_json.h"
#include "text/unicode.h"

namespace bitmill::reply {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kEndsWord = " \t\r\n,:{}[]()<\"'";
constexpr std::string_view kEndsKey = "\r\n,:{}[]<\"";

/// In JSON's spelling; Python also writes `+1`, `.5` and `5.`. Empty if the word is no number.
std::string number_spelling(std::string_view word) {
  Cursor cursor(word, TextEnd::ended);
  std::string spelling = cursor.take_here("-") ? "-" : "";
  if (spelling.empty()) cursor.take_here("+");
  const std::string_view whole = cursor.skip(kDigits);
  const bool has_point = cursor.take_here(".");
  const std::string_view fraction = cursor.skip(kDigits);
  cursor.insist(whole.size() + fraction.size() > 0 && (whole.size() < 2 || whole[0] != '0'));
  spelling += whole.empty() ? "0" : whole;
  if (has_point) spelling.append(".").append(fraction.empty() ? "0" : fraction);
  const size_t exponent = cursor.position();
  if (cursor.take_here("e") || cursor.take_here("E")) {
    if (!cursor.take_here("-")) cursor.take_here("+");
    cursor.insist(!cursor.skip(kDigits).empty());
  }
  return cursor.ok() && cursor.at_end() ? spelling.append(word.substr(exponent)) : std::string();
}

template <class T>
std::optional<T> whole_number_in(std::string_view text, int base = 10) {
  T number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

class Reader {
 public:
  Reader(Cursor& cursor, const Notation& notation) : cursor_(cursor), notation_(notation) {}

  OrderedJson value(int depth, bool is_member = false) {
    cursor_.insist(depth <= limits::kJsonDepth);
    if (cursor_.take("{")) return object(depth);
    if (cursor_.take("[")) return list(depth, "]");
    if (!notation_.gemma && cursor_.take("(")) return list(depth, ")");
    if (std::optional<std::string> text = string()) return *std::move(text);
    const std::string_view word = notation_.gemma ? bare_text(is_member) : cursor_.skip_to_any(kEndsWord);
    if (std::optional<OrderedJson> constant = scalar(word)) return *std::move(constant);
    cursor_.insist(notation_.gemma && !word.empty());
    return word;
  }

 private:
  [[nodiscard]] std::optional<OrderedJson> scalar(std::string_view word) const {
    if (word == "true" || word == "True") return true;
    if (word == "false" || word == "False") return false;
    if (word == "null" || word == "None") return OrderedJson();
    const std::string spelling = number_spelling(word);
    if (spelling.empty()) return std::nullopt;
    if (const auto number = whole_number_in<uint64_t>(spelling)) return *number;
    if (const auto number = whole_number_in<int64_t>(spelling)) return *number;
    if (!notation_.round_reals || spelling.find_first_of(".eE") == kNowhere) return spelled_number(spelling);
    OrderedJson real = OrderedJson::parse(spelling, nullptr, /*allow_exceptions=*/false);
    if (real.is_discarded()) return std::nullopt;  // too large for a double
    return real;
  }

  bool sees_closer() { return notation_.closer && !notation_.closer->empty() && cursor_.sees(*notation_.closer); }

  OrderedJson object(int depth) {
    std::vector<std::pair<std::string, OrderedJson>> members;
    for (bool more = true; cursor_.ok() && !cursor_.take("}"); more = cursor_.take(",")) {
      if (!more && (sees_closer() || (notation_.closer && depth == 0 && cursor_.at_end_of_turn()))) break;
      cursor_.insist(more);
      std::optional<std::string> key = string();
      if (!key) {
        key = trimmed(cursor_.skip_to_any(notation_.gemma ? kEndsKey : kEndsWord));
        cursor_.insist(!key->empty());
      }
      cursor_.insist(cursor_.take(":"));
      members.emplace_back(*std::move(key), value(depth + 1, /*is_member=*/true));
    }
    return make_object(std::move(members));
  }

  OrderedJson list(int depth, std::string_view close) {
    OrderedJson items = OrderedJson::array();
    bool more = true;
    for (; cursor_.ok() && !cursor_.take(close); more = cursor_.take(",")) {
      cursor_.insist(more);
      items.push_back(value(depth + 1));
    }
    cursor_.insist(close == "]" || items.size() != 1 || more);  // `(1)` is no tuple
    return items;
  }

  /// Steps over white space even if no string follows.
  std::optional<std::string> string() {
    cursor_.skip(kSpace);
    if (notation_.gemma && cursor_.take_here(kGemmaQuote)) return gemma_string();
    for (const std::string_view quote : {R"(""")", "'''", "\"", "'"}) {
      if (cursor_.take_here(quote)) return quoted(quote);
    }
    return std::nullopt;
  }

  /// Line breaks and tabs may stand in it unescaped.
  std::string quoted(std::string_view quote) {
    const bool python = quote[0] == '\'';
    std::string text;
    while (cursor_.ok()) {
      text += cursor_.skip_to_any(python ? "'\\" : "\"\\");
      if (cursor_.take_here(quote)) break;
      const char c = cursor_.next();
      c == '\\' ? append_escape(text, python) : text.push_back(c);
    }
    return text;
  }

  /// A backslash that escapes nothing, as in a path or a pattern, is itself.
  void append_escape(std::string& text, bool python) {
    constexpr std::string_view kLetters = "\"'\\/bfnrt";
    constexpr std::string_view kMeanings = "\"'\\/\b\f\n\r\t";
    if (const size_t known = kLetters.find(cursor_.peek()); known != kNowhere) {
      cursor_.next();
      text += kMeanings[known];
      return;
    }
    std::optional<uint32_t> code = hex_after("u", 4);
    if (python && !code) code = hex_after("x", 2);
    if (python && !code) code = hex_after("U", 8);
    if (!code) return text.push_back('\\');
    if (const size_t after = cursor_.position(); *code >> 10 == 0xD800 >> 10) {
      const uint32_t low = hex_after("\\u", 4).value_or(0);
      if (low >> 10 == 0xDC00 >> 10) {
        code = 0x10000 + ((*code & 0x3FF) << 10) + (low & 0x3FF);
      } else {
        cursor_.move_to(after);
      }
    }
    unicode::append(text, *code > 0x10FFFF || *code >> 11 == 0xD800 >> 11 ? 0xFFFD : *code);
  }

  std::optional<uint32_t> hex_after(std::string_view prefix, size_t count) {
    const size_t start = cursor_.position();
    if (!cursor_.take_here(prefix)) return std::nullopt;
    std::string digits;
    while (digits.size() < count && !cursor_.at_end()) digits += cursor_.next();
    const auto code = digits.size() == count ? whole_number_in<uint32_t>(digits, 16) : std::nullopt;
    if (!code) cursor_.move_to(start);
    return code;
  }

  /// Nothing is escaped in it, so a quote ends it only where a value can end.
  std::string gemma_string() {
    const size_t begin = cursor_.position();
    while (cursor_.ok()) {
      cursor_.skip_to_any("<");
      const size_t end = cursor_.position();
      if (!cursor_.take_here(kGemmaQuote)) {
        cursor_.next();
      } else if (cursor_.sees(",") || cursor_.sees("}") || cursor_.sees("]") || cursor_.sees(":") || sees_closer() ||
                 cursor_.at_end_of_turn()) {
        return std::string(cursor_.between(begin, end));
      }
    }
    return {};
  }

  /// In an object, a comma that no key follows is part of the text.
  std::string_view bare_text(bool is_member) {
    const size_t begin = cursor_.position();
    size_t end = begin;
    while (cursor_.ok()) {
      cursor_.skip_to_any(",]}<");
      end = cursor_.position();
      if (cursor_.take_here(kGemmaQuote) || sees_closer()) break;  // the model left out the opening quote, or the brace
      if (cursor_.peek() != '<' && !(is_member && sees_comma_within_text())) break;
      cursor_.next();
    }
    return trimmed(cursor_.between(begin, end));
  }

  bool sees_comma_within_text() {
    const size_t start = cursor_.position();
    if (!cursor_.take_here(",")) return false;
    cursor_.skip(kSpace);
    const bool within = !cursor_.skip_to_any(kEndsKey).empty() && cursor_.peek() != ':';
    cursor_.move_to(start);
    return within;
  }

  Cursor& cursor_;
  const Notation& notation_;
};

}  // namespace

OrderedJson read_literal(Cursor& cursor, const Notation& notation) { return Reader(cursor, notation).value(0); }

std::optional<OrderedJson> parse_literal(std::string_view text, const Notation& notation) {
  Cursor cursor(text, TextEnd::ended);
  OrderedJson value = read_literal(cursor, notation);
  if (!cursor.at_end_of_turn()) return std::nullopt;
  return value;
}

OrderedJson make_object(std::vector<std::pair<std::string, OrderedJson>> members) {
  OrderedJson object = OrderedJson::object();
  auto& entries = object.get_ref<OrderedJson::object_t&>();
  entries.reserve(members.size());
  std::unordered_map<std::string_view, size_t> places;
  for (auto& [key, value] : members) {
    const auto [place, is_new] = places.emplace(key, entries.size());
    if (is_new) entries.emplace_back(key, nullptr);
    entries.data()[place->second].second = std::move(value);
  }
  return object;
}

}  // namespace bitmill::reply
