#include "server/logprobs.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "server/json_text.h"
#include "text/unicode.h"

namespace bitmill::server {
namespace {

/// The shortest text that reads back as the same float. JSON has no infinity, and OpenAI writes this instead.
std::string logprob_json(float logprob) { return std::isfinite(logprob) ? fmt::format("{}", logprob) : "-9999.0"; }

/// Part of a character is spelled `bytes:\xe2\x80`, which keeps different tokens apart.
std::string token_json(std::string_view piece) {
  if (unicode::is_valid(piece)) return json_string(piece);
  std::string text = "bytes:";
  for (const char byte : piece) text += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
  return json_string(text);
}

std::string chat_fields(std::string_view piece, float logprob) {
  std::string bytes;
  for (const char byte : piece) append_item(bytes, std::to_string(static_cast<unsigned char>(byte)));
  return fmt::format(R"("token":{},"logprob":{},"bytes":[{}])", token_json(piece), logprob_json(logprob), bytes);
}

}  // namespace

void LogprobLists::add_to_chat(const Drawn& drawn, const Tokenizer& tokenizer) {
  std::string top;
  for (const auto& [id, logprob] : drawn.top) append_item(top, "{" + chat_fields(tokenizer.piece(id), logprob) + "}");
  append_item(tokens_, fmt::format(R"({{{},"top_logprobs":[{}]}})",
                                   chat_fields(tokenizer.piece(drawn.token), drawn.logprob), top));
}

void LogprobLists::add_to_completion(const Drawn& drawn, const Tokenizer& tokenizer, size_t offset) {
  std::string top;
  const auto add = [&](int32_t id, float logprob) {
    append_item(top, token_json(tokenizer.piece(id)) + ":" + logprob_json(logprob));
  };
  for (const auto& [id, logprob] : drawn.top) add(id, logprob);
  if (std::ranges::count(drawn.top, drawn.token, &TokenLogprob::token) == 0) add(drawn.token, drawn.logprob);
  append_item(tokens_, token_json(tokenizer.piece(drawn.token)));
  append_item(logprobs_, logprob_json(drawn.logprob));
  append_item(top_, "{" + top + "}");
  append_item(offsets_, std::to_string(offset));
}

std::string LogprobLists::json(bool chat) const {
  if (chat) return fmt::format(R"({{"content":[{}]}})", tokens_);
  return fmt::format(R"({{"tokens":[{}],"token_logprobs":[{}],"top_logprobs":[{}],"text_offset":[{}]}})", tokens_,
                     logprobs_, top_, offsets_);
}

}  // namespace bitmill::server
