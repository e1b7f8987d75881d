// Log probabilities as OpenAI's two routes spell them.
#pragma once

#include <cstddef>
#include <string>

#include "engine/request.h"
#include "text/tokenizer.h"

namespace bitmill::server {

/// Grows token by token, so that a long answer does not hold up the other streams when it ends.
class LogprobLists {
 public:
  void add_to_chat(const Drawn& drawn, const Tokenizer& tokenizer);
  /// `offset` counts the characters of the answer before the token.
  void add_to_completion(const Drawn& drawn, const Tokenizer& tokenizer, size_t offset);
  [[nodiscard]] std::string json(bool chat) const;

 private:
  // The insides of JSON lists. A chat has only the first.
  std::string tokens_;
  std::string logprobs_;
  std::string top_;
  std::string offsets_;
};

}  // namespace bitmill::server
