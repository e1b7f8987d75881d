// Reads a request for embeddings, and writes its vectors.
#include <fmt/core.h>

#include <algorithm>

#include "server/dialects/json_text.h"
#include "server/dialects/openai.h"

namespace bitmill::server::openai {
namespace {

/// Of the little-endian floats.
std::string base64_json(std::span<const float> values) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const std::span<const std::byte> bytes = std::as_bytes(values);
  std::string text = "\"";
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const size_t count = std::min<size_t>(bytes.size() - at, 3);
    uint32_t group = 0;
    for (size_t i = 0; i < count; ++i) group |= std::to_integer<uint32_t>(bytes[at + i]) << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i) text += i <= count ? kDigits[group >> (18 - 6 * i) & 63U] : '=';
  }
  return text += '"';
}

}  // namespace

Work read_embeddings(RequestBody& body, const Target& target) {
  const JsonField inputs = body["input"];
  const JsonField format = body["encoding_format"];
  format.allow_only({R"("float")", R"("base64")"}, "there is no other");
  body["dimensions"].allow_only({std::to_string(target.session.embedding_width())},
                                "the model's vectors have that many");
  const int64_t keep = body["truncate_prompt_tokens"].integer(-1, INT32_MAX).value_or(INT64_MAX);
  body.ignore({"model", "user", "keep_alive"});
  body.refuse_unread();
  Embedding work = read_embedding_inputs(inputs, keep > 0 ? keep : target.session.context(), target);
  work.respond = [base64 = format.text_or_empty() == "base64", model = target.model,
                  tokens = work.tokens](const Vectors& vectors) {
    std::string data;
    for (size_t i = 0; i < vectors.size(); ++i) {
      append_item(data, fmt::format(R"({{"object":"embedding","index":{},"embedding":{}}})", i,
                                    base64 ? base64_json(vectors[i]) : floats_json(vectors[i])));
    }
    return fmt::format(
        R"({{"object":"list","model":{0},"data":[{1}],"usage":{{"prompt_tokens":{2},"total_tokens":{2}}}}})",
        json_string(model), data, tokens);
  };
  return work;
}

}  // namespace bitmill::server::openai
