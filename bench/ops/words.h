// One benchmark case as it is written on the command line: "matmul Q4_K 1 4096 4096 norm x=bf16".
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "bitmill/tensor.h"

namespace bitmill::bench {

std::vector<std::string> split(std::string_view text, char separator);

/// "a 1,2 x,y" stands for "a 1 x", "a 1 y", "a 2 x" and "a 2 y".
std::vector<std::string> expand_lists(std::string_view text);

/// Each call takes its word out, so that a misspelt one is left over for `finish` to report.
class Words {
 public:
  explicit Words(std::string_view text) : words_(split(text, ' ')) {}

  std::string next(std::string_view what);
  int64_t next_number(std::string_view what, int64_t least = 1);
  bool flag(std::string_view name);
  /// For a word "name=value".
  std::string text(std::string_view name, std::string_view fallback);
  int64_t number(std::string_view name, int64_t fallback);
  DType type(std::string_view name);
  void finish() const;

 private:
  std::vector<std::string> words_;
};

int64_t parse_number(std::string_view word, std::string_view what, int64_t least = 1);

}  // namespace bitmill::bench
