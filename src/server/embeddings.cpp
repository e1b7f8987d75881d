#include "server/embeddings.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/error.h"
#include "server/api_error.h"
#include "server/json_text.h"
#include "server/prompts.h"

namespace bitmill::server {
namespace {

constexpr int64_t kTokensAtOnce = 4096;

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

std::string floats_json(std::span<const float> values) {
  std::string items;
  for (const float value : values) append_item(items, fmt::format("{:.9g}", value));
  return "[" + items + "]";
}

}  // namespace

Embeddings::Embeddings(std::string_view text, const ServedModel& model) : model_(&model) {
  if (model.encoder == nullptr) {
    throw ApiError(400, "the model generates text; only an encoder, such as BERT, can embed", "model");
  }
  RequestBody body(text);
  const std::vector<Field> inputs = split_inputs(body["input"]);
  const Field format = body["encoding_format"];
  format.allow_only({R"("float")", R"("base64")"}, "there is no other");
  base64_ = format && format.text() == "base64";
  body["dimensions"].allow_only({std::to_string(model.hidden)}, "the model's vectors have that many");
  for (const char* harmless : {"model", "user"}) body[harmless];
  body.refuse_unread();
  for (const Field& input : inputs) {
    const int64_t count = std::ssize(inputs_.emplace_back(read_tokens(input, model, {.parse_special = false})));
    if (count > model.context) {
      input.refuse(fmt::format("takes {} tokens, but the maximum context length is {} tokens", count, model.context),
                   "context_length_exceeded");
    }
    tokens_ += count;
  }
}

void Embeddings::compute_some() {
  const auto rest = std::span(inputs_).subspan(vectors_.size());
  size_t count = 0;
  for (int64_t tokens = 0; count < rest.size() && tokens < kTokensAtOnce; ++count) tokens += std::ssize(rest[count]);
  for (std::vector<float>& vector : model_->encoder->embed(rest.first(count))) vectors_.push_back(std::move(vector));
}

std::string Embeddings::response() const {
  std::string data;
  for (size_t i = 0; i < vectors_.size(); ++i) {
    if (!std::ranges::all_of(vectors_[i], [](float value) { return std::isfinite(value); })) {
      fail(ErrorKind::bad_file, "an embedding is not finite: check the model's weights");
    }
    append_item(data, fmt::format(R"({{"object":"embedding","index":{},"embedding":{}}})", i,
                                  base64_ ? base64_json(vectors_[i]) : floats_json(vectors_[i])));
  }
  return fmt::format(
      R"({{"object":"list","model":{0},"data":[{1}],"usage":{{"prompt_tokens":{2},"total_tokens":{2}}}}})",
      json_string(model_->name), data, tokens_);
}

}  // namespace bitmill::server
