// A regular expression in the dialect of tokenizer.json, which is Oniguruma's.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace bitmill::text {

class Pattern {
 public:
  /// Throws `unsupported` for an expression that does not compile.
  explicit Pattern(std::string_view expression);
  static Pattern literal(std::string_view text);

  struct Match {
    size_t begin;
    size_t end;
  };
  /// The first match at or after `offset` that is not an empty one right there. The text must be valid UTF-8.
  [[nodiscard]] std::optional<Match> find(std::string_view text, size_t offset) const;

 private:
  std::shared_ptr<const pcre2_real_code_8> code_;
};

}  // namespace bitmill::text
