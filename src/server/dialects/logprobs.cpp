#include "server/dialects/logprobs.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "server/dialects/json_text.h"
#include "text/unicode.h"

namespace bitmill::server {
namespace {

constexpr size_t kTokensInPiece = 64;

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

using Item = std::string(const ScoredToken&, const Tokenizer&);

std::string chat_item(const ScoredToken& scored, const Tokenizer& tokenizer) {
  std::string top;
  for (const auto& [id, logprob] : scored.top) append_item(top, "{" + chat_fields(tokenizer.piece(id), logprob) + "}");
  return fmt::format(R"({{{},"top_logprobs":[{}]}})", chat_fields(tokenizer.piece(scored.token), *scored.logprob), top);
}

std::string top_item(const ScoredToken& scored, const Tokenizer& tokenizer) {
  if (!scored.logprob) return "null";
  std::string top;
  const auto add = [&](int32_t id, float logprob) {
    append_item(top, token_json(tokenizer.piece(id)) + ":" + logprob_json(logprob));
  };
  for (const auto& [id, logprob] : scored.top) add(id, logprob);
  if (std::ranges::count(scored.top, scored.token, &TokenLogprob::token) == 0) add(scored.token, *scored.logprob);
  return "{" + top + "}";
}

}  // namespace

void add_logprobs(Pieces& pieces, std::vector<ScoredToken> tokens, const Tokenizer& tokenizer, bool chat) {
  const auto all = std::make_shared<const std::vector<ScoredToken>>(std::move(tokens));
  const auto add_list = [&](const char* opening, Item* item) {
    pieces.add(opening);
    for (size_t first = 0; first < all->size(); first += kTokensInPiece) {
      pieces.add_later([all, tokenizer, first, item] {
        std::string text;
        for (size_t i = first; i < std::min(first + kTokensInPiece, all->size()); ++i) {
          text.append(i > 0 ? "," : "").append(item((*all)[i], tokenizer));
        }
        return text;
      });
    }
  };
  if (chat) {
    add_list(R"({"content":[)", chat_item);
  } else {
    add_list(R"({"tokens":[)", [](auto& scored, auto& pieces_of) { return token_json(pieces_of.piece(scored.token)); });
    add_list(R"(],"token_logprobs":[)",
             [](auto& scored, auto&) { return scored.logprob ? logprob_json(*scored.logprob) : "null"; });
    add_list(R"(],"top_logprobs":[)", top_item);
    add_list(R"(],"text_offset":[)", [](auto& scored, auto&) { return std::to_string(scored.offset); });
  }
  pieces.add("]}");
}

}  // namespace bitmill::server
