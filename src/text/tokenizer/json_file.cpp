// A cursor reads the two lists in place. Everything around them goes to the JSON library, which also words the errors.
#include "text/tokenizer/json_file.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/strings.h"
#include "io/limits.h"
#include "text/unicode.h"

namespace bitmill::text {
namespace {

class Cursor {
 public:
  Cursor(const MappedFile& file, std::deque<std::string>& unescaped)
      : text_(file.text()), source_(file.path().string()), unescaped_(unescaped) {
    if (text_.starts_with(kByteOrderMark)) at_ = kByteOrderMark.size();
    if (std::ssize(text_) > limits::kJsonBytes) reject("a smaller file");
  }

  [[nodiscard]] size_t offset() const { return at_; }

  /// The next character that is not white space, or 0 at the end.
  char peek() {
    for (; at_ < text_.size(); ++at_) {
      const char c = text_[at_];
      if (c != ' ' && c != '\n' && c != '\r' && c != '\t') return c;
    }
    return 0;
  }

  bool accept(char c) {
    const bool found = peek() == c;
    at_ += found ? 1 : 0;
    return found;
  }

  void expect(char c) {
    if (!accept(c)) reject(fmt::format("'{}'", c));
  }

  /// `read` consumes one item.
  template <class Read>
  void for_each_item(char open, char close, const Read& read) {
    expect(open);
    if (accept(close)) return;
    do {
      if (++items_ > limits::kJsonValues) reject("fewer values");
      read();
    } while (accept(','));
    expect(close);
  }

  /// `read` gets a key, and consumes its value.
  template <class Read>
  void for_each_member(const Read& read) {
    for_each_item('{', '}', [&] {
      const std::string_view key = string();
      expect(':');
      read(key);
    });
  }

  std::string_view string() {
    const auto [quoted, plain] = quoted_string();
    if (plain && unicode::is_valid(quoted)) return quoted.substr(1, quoted.size() - 2);
    const Json value = Json::parse(quoted, nullptr, /*allow_exceptions=*/false);
    if (!value.is_string()) reject("a valid string");
    return unescaped_.emplace_back(value.get_ref<const std::string&>());
  }

  int64_t integer() {
    peek();
    int64_t value = 0;
    const auto [end, error] = std::from_chars(text_.data() + at_, text_.data() + text_.size(), value);
    if (error != std::errc()) reject("a token id");
    at_ = end - text_.data();
    return value;
  }

  /// Steps over any value without checking it, and returns its text.
  std::string_view skip() {
    const size_t begin = at_;
    for (int64_t depth = 0; at_ < text_.size();) {
      const char c = text_[at_];
      const bool closes = c == '}' || c == ']';
      if (depth == 0 && (closes || c == ',')) break;
      if (c == '"') {
        quoted_string();
      } else {
        depth += c == '{' || c == '[' ? 1 : closes ? -1 : 0;
        ++at_;
      }
    }
    return text_.substr(begin, at_ - begin);
  }

  /// `list` is a JSON list of values that `skip` gave. One call of the library for them all is far quicker than one
  /// each.
  [[nodiscard]] std::vector<double> numbers(std::string_view list, size_t count) const {
    const Json parsed = parse_rest(list);
    const auto is_number = [](const Json& value) { return value.is_number(); };
    if (parsed.size() != count || !std::all_of(parsed.begin(), parsed.end(), is_number))
      reject("a score for each token");
    return parsed.get<std::vector<double>>();
  }

  /// Parses what is left of the file once the lists are cut out.
  [[nodiscard]] Json parse_rest(std::string_view rest) const {
    try {
      return parse_json(rest, source_);
    } catch (const Error&) {
      return parse_json(text_, source_);  // throws the same, with the line number in the whole file
    }
  }

 private:
  struct Quoted {
    std::string_view text;
    bool plain;  // it has no escape and no control character
  };

  Quoted quoted_string() {
    expect('"');
    const size_t begin = at_ - 1;
    bool plain = true;
    for (size_t i = at_; i < text_.size(); ++i) {
      const auto c = static_cast<uint8_t>(text_[i]);
      if (c == '"') {
        at_ = i + 1;
        return {text_.substr(begin, at_ - begin), plain};
      }
      plain &= c != '\\' && c >= ' ';
      i += c == '\\' ? 1 : 0;
    }
    reject("the end of a string");
  }

  [[noreturn]] void reject(std::string_view expected) const {
    parse_json(text_, source_);  // throws if the fault is in the JSON itself
    fail(ErrorKind::bad_file, "{} is malformed: expected {} at byte {}", source_, expected, at_);
  }

  std::string_view text_;
  std::string source_;
  std::deque<std::string>& unescaped_;
  size_t at_ = 0;
  int64_t items_ = 0;
};

/// "left right", or ["left", "right"].
MergeRule read_merge(Cursor& cursor) {
  if (!cursor.accept('[')) return parse_merge(cursor.string());
  const std::string_view left = cursor.string();
  cursor.expect(',');
  const std::string_view right = cursor.string();
  cursor.expect(']');
  return {left, right};
}

/// [["token", score], ...], in the order of their ids.
void read_scored_tokens(Cursor& cursor, TokenizerFile& file) {
  std::string scores = "[";
  file.vocabulary.clear();
  cursor.for_each_item('[', ']', [&] {
    cursor.expect('[');
    if (!file.vocabulary.empty()) scores += ',';
    file.vocabulary.emplace_back(cursor.string(), std::ssize(file.vocabulary));
    cursor.expect(',');
    scores += cursor.skip();
    cursor.expect(']');
  });
  file.scores = cursor.numbers(scores + ']', file.vocabulary.size());
}

}  // namespace

TokenizerFile::TokenizerFile(const std::filesystem::path& path) : file_(path) {
  Cursor cursor(file_, unescaped_);
  std::string rest;
  size_t copied = 0;
  cursor.for_each_member([&](std::string_view section) {
    if (section != "model" || cursor.peek() != '{') return static_cast<void>(cursor.skip());
    cursor.for_each_member([&](std::string_view key) {
      const char open = cursor.peek();
      const size_t content = cursor.offset() + 1;
      if (key == "vocab" && open == '{') {
        cursor.for_each_member([&](std::string_view token) { vocabulary.emplace_back(token, cursor.integer()); });
      } else if (key == "vocab" && open == '[') {
        read_scored_tokens(cursor, *this);
      } else if (key == "merges" && open == '[') {
        cursor.for_each_item('[', ']', [&] { merges.push_back(read_merge(cursor)); });
      } else {
        return static_cast<void>(cursor.skip());
      }
      rest += file_.text().substr(copied, content - copied);
      copied = cursor.offset() - 1;
    });
  });
  tree = cursor.parse_rest(rest.append(file_.text().substr(copied)));
}

}  // namespace bitmill::text
